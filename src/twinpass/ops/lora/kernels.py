"""The forward kernels of dense LoRA.

The rows of a tile may be in different slots. A program goes through those slots in turn, and each time masks out the
rows of the others. With few rows, the slots are dealt among several programs: the lanes, on the grid's last axis.
A row's bits depend on that row, its adapter and SPAN alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import activate_and_mul
from ..moe.kernels_tiles import accumulate, in_bounds
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, touch
from . import sizes
from .arguments import MAX_PARTS, DenseLora

_NO_ROW = tl.constexpr(-2)  # the slot of a tile's rows that lie past the end
_CACHE_LINE_BYTES = 128
_WIDTH_NAMES = tuple(f"WIDTH_{part}" for part in range(MAX_PARTS))


@triton.jit
def _slots_of_tile(Slots: tl.tensor, row: tl.tensor, rows: tl.tensor, LOWEST: tl.constexpr) -> tuple:
    """Return the slot of each `row[BLOCK_M]`, and the first and last slot, from LOWEST up, of this program's lane."""
    if Slots is None:
        return tl.where(row < rows, 0, _NO_ROW), 0, 0
    else:
        row_slot = tl.load(Slots + row, row < rows, _NO_ROW)
        first_slot = tl.min(tl.where(row_slot >= LOWEST, row_slot, 1 << 20)) + tl.program_id(2)
        return row_slot, first_slot, tl.max(row_slot)


@triton.jit
def _has_rows(row_mask: tl.tensor, Slots: tl.tensor) -> tl.tensor:
    """Return whether any row of the tile is in the slot whose mask this is."""
    if Slots is None:
        return True
    else:
        return tl.max(row_mask.to(tl.int32)) > 0


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    X: tl.tensor,  # [rows, K]
    A: tl.tensor,  # [slots, R, K]
    Slots: tl.tensor,  # [rows], or None
    LowRank: tl.tensor,  # fp32 [rows, splits, R]
    rows: tl.tensor, a_slot_stride: tl.tensor,
    K: tl.constexpr, R: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
    EARLY_LINES: tl.constexpr, LINE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's product with its adapter's A, summed over SPAN features at a time.

    The grid is (tiles of rows times tiles of R, splits, lanes). While the previous kernel runs, a program brings up to
    EARLY_LINES cache lines, of LINE features, from each of its rows of A into L2.
    """
    tiles_r: tl.constexpr = (R + BLOCK_R - 1) // BLOCK_R
    row = tl.program_id(0) // tiles_r * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(0) % tiles_r * BLOCK_R + tl.arange(0, BLOCK_R)
    column_mask = in_bounds(column, R, BLOCK_R)[None, :]
    split = tl.program_id(1)
    start_k = split * SPAN
    end_k = tl.minimum(start_k + SPAN, K)
    row_slot, first_slot, last_slot = _slots_of_tile(Slots, row, rows, LOWEST=0)
    if EARLY_LINES > 0:  # noqa: SIM102 (this test is made at compile time)
        if first_slot <= last_slot:
            line_start = tl.minimum(start_k + tl.arange(0, EARLY_LINES) * LINE, end_k - 1)
            touch(
                A + tl.cast(first_slot, tl.int64) * a_slot_stride + column[:, None] % R * K + line_start[None, :], PDL
            )

    join(PDL)
    x_rows = X + row.to(tl.int64)[:, None] * K
    low_rank_rows = LowRank + (row.to(tl.int64)[:, None] * ((K + SPAN - 1) // SPAN) + split) * R
    for slot in range(first_slot, last_slot + 1, tl.num_programs(2)):
        row_mask = row_slot == slot
        if _has_rows(row_mask, Slots):
            a_rows = A + tl.cast(slot, tl.int64) * a_slot_stride + column[None, :] * K
            product = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
            for first_k in range(start_k, end_k, BLOCK_K):
                feature = tl.multiple_of(first_k, BLOCK_K) + tl.arange(0, BLOCK_K)
                feature_mask = in_bounds(feature, K, BLOCK_K)
                x = tl.load(x_rows + feature[None, :], row_mask[:, None] & feature_mask[None, :], 0.0)
                a = tl.load(a_rows + feature[:, None], feature_mask[:, None] & column_mask, 0.0)
                product = accumulate(product, x, a)
            tl.store(low_rank_rows + column[None, :], product, row_mask[:, None] & column_mask)


def shrink(x: Tensor, lora: DenseLora, exact: bool = False) -> Tensor:
    """Return fp32 partial sums `[T, S, parts * r]` of each row of a contiguous `x[T, K]` times its adapter's `a.T`.

    They are not yet scaled. Those of a row without an adapter are left unwritten.
    """
    rows, in_features = x.shape
    summed_ranks = lora.a.shape[1]
    span = sizes.shrink_span(rows, in_features, exact)
    tiles = sizes.shrink(rows, summed_ranks, in_features, x.itemsize)
    splits = ceil_div(in_features, span)
    low_rank = x.new_empty(rows, splits, summed_ranks, dtype=torch.float32)
    line_features = _CACHE_LINE_BYTES // x.itemsize
    early_lines = min(next_pow2(span // line_features), 32) if rows <= sizes.FEW_ROWS else 0
    num_tiles = ceil_div(rows, tiles.block_m) * ceil_div(summed_ranks, tiles.block_r)
    launch(
        _shrink, (num_tiles, splits, _lanes(rows, lora)),
        x, lora.a, lora.slots, low_rank, rows, lora.a.stride(0),
        K=in_features, R=summed_ranks, SPAN=span, BLOCK_M=tiles.block_m, BLOCK_R=tiles.block_r, BLOCK_K=tiles.block_k,
        EARLY_LINES=early_lines, LINE=line_features, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return low_rank


@triton.jit
def locate_columns(
    tile_n: tl.tensor,
    WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, WIDTH_3: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return a tile's part, its number within that part, its columns `[BLOCK_N]`, and the end of the part's columns.

    No tile has columns of two parts.
    """
    end_tile_0: tl.constexpr = (WIDTH_0 + BLOCK_N - 1) // BLOCK_N
    end_tile_1: tl.constexpr = end_tile_0 + (WIDTH_1 + BLOCK_N - 1) // BLOCK_N
    end_tile_2: tl.constexpr = end_tile_1 + (WIDTH_2 + BLOCK_N - 1) // BLOCK_N
    part = (tile_n >= end_tile_0).to(tl.int32) + (tile_n >= end_tile_1).to(tl.int32)
    first_tile = tl.where(part == 0, 0, tl.where(part == 1, end_tile_0, end_tile_1))
    part_start = tl.where(part == 0, 0, tl.where(part == 1, WIDTH_0, WIDTH_0 + WIDTH_1))
    part_end = tl.where(part == 0, WIDTH_0, tl.where(part == 1, WIDTH_0 + WIDTH_1, WIDTH_0 + WIDTH_1 + WIDTH_2))
    if WIDTH_3 > 0:
        is_last = tile_n >= end_tile_2
        part = tl.where(is_last, 3, part)
        first_tile = tl.where(is_last, end_tile_2, first_tile)
        part_start = tl.where(is_last, part_end, part_start)
        part_end = tl.where(is_last, part_end + WIDTH_3, part_end)
    tile_in_part = tile_n - first_tile
    return part, tile_in_part, part_start + tile_in_part * BLOCK_N + tl.arange(0, BLOCK_N), part_end


def count_column_tiles(lora: DenseLora, gated: bool, block_n: int) -> int:
    """Return how many tiles `locate_columns` has. If `gated`, each takes the same columns of gate and up."""
    return sum(ceil_div(width, block_n) for width in ((lora.gated_width,) if gated else lora.widths))


def width_constants(lora: DenseLora, gated: bool = False) -> dict[str, int]:
    """Return the constants that describe the adapters' parts. An absent part has a width of 0.

    If `gated`, the widths are those of the gate and up projections, even where one part adapts both.
    """
    widths = (lora.gated_width, lora.gated_width) if gated else lora.widths
    return dict(zip(_WIDTH_NAMES, (*widths, 0, 0, 0), strict=False), PARTS=len(lora.widths), RANK=lora.rank)


@triton.jit
def _load_factors(
    LowRankRows: tl.tensor, row_mask: tl.tensor,  # [BLOCK_M, 1]: where each row's first partial sums start
    Scale: tl.tensor,
    BRows: tl.tensor, column_mask: tl.tensor,  # [1, BLOCK_N]: where each column's row of B starts
    first_rank: tl.tensor, SUMMED_RANKS: tl.constexpr, SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return 16 ranks of the scaled low-rank rows `[BLOCK_M, 16]`, and of B's transpose `[16, BLOCK_N]`."""
    rank = first_rank + tl.arange(0, 16)
    b = tl.load(BRows + rank[:, None], column_mask, 0.0)
    scale = tl.load(Scale)
    first_sums = LowRankRows + rank[None, :]
    low_rank = tl.load(first_sums, row_mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        low_rank += tl.load(first_sums + split * SUMMED_RANKS, row_mask, 0.0)
    return (low_rank * scale).to(b.dtype), b


@triton.jit
def _add_rounded(y: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Return `y + term` in the dtype of y. Triton would fold a plain addition into the product, for some ranks only."""
    return tl.fma(term, 1.0, y.to(tl.float32)).to(y.dtype)


@triton.jit(do_not_specialize=["rows", "scales_slot_stride"])
def _expand(
    Y: tl.tensor,  # [rows, N]
    LowRank: tl.tensor,  # [rows, SPLITS, PARTS * RANK]
    B: tl.tensor, Scales: tl.tensor,  # [slots, N, RANK] and [slots, PARTS]
    Slots: tl.tensor,  # [rows], or None
    Gated: tl.tensor,  # [rows, N / 2], or None
    rows: tl.tensor, b_slot_stride: tl.tensor, scales_slot_stride: tl.tensor,
    WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, WIDTH_3: tl.constexpr,  # 0 for an absent part
    PARTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, EARLY: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add each row's LoRA term to Y in place, or if there is a `Gated`, write that sum's gated activation there.

    The grid is (tiles of columns times tiles of rows, 1, lanes). If EARLY, a program brings its rows of B into L2
    while the previous kernel runs.
    """
    N: tl.constexpr = WIDTH_0 + WIDTH_1 + WIDTH_2 + WIDTH_3
    up_part: tl.constexpr = PARTS - 1  # with a `Gated`, whose gate is in part 0
    first_part_tiles: tl.constexpr = (WIDTH_0 + BLOCK_N - 1) // BLOCK_N
    other_tiles: tl.constexpr = (
        (WIDTH_1 + BLOCK_N - 1) // BLOCK_N + (WIDTH_2 + BLOCK_N - 1) // BLOCK_N + (WIDTH_3 + BLOCK_N - 1) // BLOCK_N
    )
    tiles_n: tl.constexpr = first_part_tiles + other_tiles if Gated is None else first_part_tiles
    part, _, column, part_end = locate_columns(tl.program_id(0) % tiles_n, WIDTH_0, WIDTH_1, WIDTH_2, WIDTH_3, BLOCK_N)
    column_mask = (column < part_end)[None, :]
    row = tl.program_id(0) // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M)
    # Rows without an adapter, whose slot is -1, need work only for their activation.
    row_slot, first_slot, last_slot = _slots_of_tile(Slots, row, rows, LOWEST=0 if Gated is None else -1)
    if EARLY:  # noqa: SIM102 (this test is made at compile time)
        if (first_slot >= 0) & (first_slot <= last_slot):
            first_b_rows = B + tl.cast(first_slot, tl.int64) * b_slot_stride + tl.minimum(column, part_end - 1) * RANK
            touch(first_b_rows, PDL)
            if Gated is not None:
                touch(first_b_rows + WIDTH_0 * RANK, PDL)

    join(PDL)
    wide_row = row.to(tl.int64)[:, None]
    y_tile = Y + wide_row * N + column[None, :]
    low_rank_rows = LowRank + wide_row * (SPLITS * PARTS * RANK) + part * RANK
    for slot in tl.range(first_slot, last_slot + 1, tl.num_programs(2), num_stages=1):
        in_slot = row_slot == slot
        if _has_rows(in_slot, Slots):
            mask = in_slot[:, None] & column_mask
            is_adapted = in_slot[:, None] & (slot >= 0)
            stored_slot = tl.maximum(slot, 0).to(tl.int64)
            b_rows = B + stored_slot * b_slot_stride + column[None, :] * RANK
            scale = Scales + stored_slot * scales_slot_stride + part
            # Every load comes before the first product, whose barriers would make them wait for each other.
            y = tl.load(y_tile, mask, 0.0)
            term = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            if Gated is not None:
                up = tl.load(y_tile + WIDTH_0, mask, 0.0)
                up_term = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for first_rank in tl.range(0, RANK, 16, num_stages=1):
                low_rank, b = _load_factors(
                    low_rank_rows, is_adapted, scale, b_rows, column_mask, first_rank, PARTS * RANK, SPLITS
                )
                if Gated is not None:
                    up_low_rank, up_b = _load_factors(
                        low_rank_rows + up_part * RANK, is_adapted, scale + up_part, b_rows + WIDTH_0 * RANK,
                        column_mask, first_rank, PARTS * RANK, SPLITS,
                    )  # fmt: skip
                    up_term = accumulate(up_term, up_low_rank, up_b)
                term = accumulate(term, low_rank, b)
            if Gated is None:
                tl.store(y_tile, _add_rounded(y, term), mask)
            else:
                activated = activate_and_mul(_add_rounded(y, term), _add_rounded(up, up_term), ACTIVATION)
                tl.store(Gated + wide_row * WIDTH_0 + column[None, :], activated, mask)


def expand(y: Tensor, low_rank: Tensor, lora: DenseLora, gated: bool, activation: str = "silu") -> Tensor:
    """Add to y the LoRA term whose `low_rank[T, S, parts * r]` came from `shrink`, in place, and return y.

    y is contiguous, and is `[T, N]` or split-K parts, of which the first gets the term. If `gated`, y stays as it is,
    and the result is the gated activation of the sum, `[T, N / 2]`.
    """
    rows = y.shape[-2]
    tiles = sizes.expand(rows, gated, lora.b.itemsize)
    activations = y.new_empty(rows, lora.gated_width) if gated else None
    tiles_n = count_column_tiles(lora, gated, tiles.block_n)
    launch(
        _expand, (tiles_n * ceil_div(rows, tiles.block_m), 1, _lanes(rows, lora)),
        y, low_rank, lora.b, lora.scales, lora.slots, activations, rows, lora.b.stride(0), lora.scales.stride(0),
        **width_constants(lora, gated), SPLITS=low_rank.shape[1], ACTIVATION=activation,
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, EARLY=rows <= sizes.FEW_ROWS, num_warps=tiles.warps,
    )  # fmt: skip
    return y if activations is None else activations


def _lanes(rows: int, lora: DenseLora) -> int:
    return 1 if lora.slots is None else sizes.slot_lanes(rows, len(lora.a))
