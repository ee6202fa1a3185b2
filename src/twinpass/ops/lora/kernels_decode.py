"""Dense LoRA for a few rows, each of which has programs of its own.

Such a step is bound by latency. A program knows its row's adapter before the previous kernel has finished, so it holds
its part of the factors by then, and needs no shared memory. The sums are not those of `kernels.py`, so the exact back
end does not come here.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import activate_and_mul
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, release
from . import sizes
from .arguments import DenseLora
from .kernels import count_column_tiles, locate_columns, width_constants


@triton.jit
def _shrink_row(
    X: tl.tensor,  # [rows, K]
    A: tl.tensor,  # [slots, R, K]
    Slots: tl.tensor,  # [rows]
    LowRank: tl.tensor,  # fp32 [rows, SPLITS, R]
    a_slot_stride: tl.tensor,
    K: tl.constexpr, R: tl.constexpr, SPLITS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write BLOCK_K features' share of a row's product with BLOCK_R rows of its A.

    The grid is (R / BLOCK_R, rows, SPLITS).
    """
    column = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    row = tl.program_id(1)
    split = tl.program_id(2)
    feature = split * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    slot = tl.load(Slots + row).to(tl.int64)
    release(PDL)
    a = tl.load(A + slot * a_slot_stride + column * K + feature, (feature < K) & (slot >= 0), 0.0)
    join(PDL)
    x = tl.load(X + row * K + feature, feature < K, 0.0).to(tl.float32)
    tl.store(LowRank + (row * SPLITS + split) * R + column, tl.sum(a.to(tl.float32) * x, 1, keep_dims=True))


def shrink(x: Tensor, lora: DenseLora) -> Tensor:
    """Return what `kernels.shrink` does, for a few rows that have `slots`."""
    rows, in_features = x.shape
    summed_ranks = lora.a.shape[1]
    tiles = sizes.shrink_row(in_features)
    splits = ceil_div(in_features, tiles.block_k)
    low_rank = x.new_empty(rows, splits, summed_ranks, dtype=torch.float32)
    launch(
        _shrink_row, (summed_ranks // tiles.block_r, rows, splits),
        x, lora.a, lora.slots, low_rank, lora.a.stride(0),
        K=in_features, R=summed_ranks, SPLITS=splits, BLOCK_R=tiles.block_r, BLOCK_K=tiles.block_k,
        num_warps=tiles.warps,
    )  # fmt: skip
    return low_rank


@triton.jit
def _add_row_term(
    y: tl.tensor, b: tl.tensor, scale: tl.tensor,  # [BLOCK_N, 1], [BLOCK_N, BLOCK_RANK] and a number
    FirstSums: tl.tensor, rank_mask: tl.tensor,  # [1, BLOCK_RANK]: the row's first partial sums of this part
    SUMMED_RANKS: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return some of a row's outputs plus their LoRA term, in the dtype of y."""
    low_rank = tl.load(FirstSums, rank_mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        low_rank += tl.load(FirstSums + split * SUMMED_RANKS, rank_mask, 0.0)
    term = tl.sum(b.to(tl.float32) * (low_rank * scale), 1, keep_dims=True)
    return (y.to(tl.float32) + term).to(y.dtype)


@triton.jit(do_not_specialize=["scales_slot_stride"])
def _expand_row(
    Y: tl.tensor,  # [rows, N]
    LowRank: tl.tensor,  # [rows, SPLITS, PARTS * RANK]
    B: tl.tensor, Scales: tl.tensor,  # [slots, N, RANK] and [slots, PARTS]
    Slots: tl.tensor,  # [rows]
    Gated: tl.tensor,  # [rows, N / 2], or None
    b_slot_stride: tl.tensor, scales_slot_stride: tl.tensor,
    WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, WIDTH_3: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_RANK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Do what `kernels._expand` does, for BLOCK_N columns of one row. The grid is (tiles of columns, rows)."""
    up_part: tl.constexpr = PARTS - 1  # with a `Gated`, whose gate is in part 0
    row = tl.program_id(1)
    part, _, columns, part_end = locate_columns(tl.program_id(0), WIDTH_0, WIDTH_1, WIDTH_2, WIDTH_3, BLOCK_N)
    column = columns[:, None]
    column_mask = (column < part_end) | ((WIDTH_0 | WIDTH_1 | WIDTH_2 | WIDTH_3) % BLOCK_N == 0)
    rank = tl.arange(0, BLOCK_RANK)[None, :]
    slot = tl.load(Slots + row)
    stored_slot = tl.maximum(slot, 0).to(tl.int64)
    b_tile = B + stored_slot * b_slot_stride + column * RANK + rank
    b_mask = column_mask & (rank < RANK)
    release(PDL)
    b = tl.load(b_tile, b_mask, 0.0)
    scale = tl.load(Scales + stored_slot * scales_slot_stride + part)
    if Gated is not None:
        up_b = tl.load(b_tile + WIDTH_0 * RANK, b_mask, 0.0)
        up_scale = tl.load(Scales + stored_slot * scales_slot_stride + up_part)

    join(PDL)
    y_tile = Y + row * (WIDTH_0 + WIDTH_1 + WIDTH_2 + WIDTH_3) + column
    y = tl.load(y_tile, column_mask, 0.0)
    if Gated is not None:
        up = tl.load(y_tile + WIDTH_0, column_mask, 0.0)
    first_sums = LowRank + row * (SPLITS * PARTS * RANK) + part * RANK + rank
    rank_mask = (rank < RANK) & (slot >= 0)
    y = _add_row_term(y, b, scale, first_sums, rank_mask, PARTS * RANK, SPLITS)
    if Gated is None:
        tl.store(y_tile, y, column_mask)
    else:
        up = _add_row_term(up, up_b, up_scale, first_sums + up_part * RANK, rank_mask, PARTS * RANK, SPLITS)
        tl.store(Gated + row * WIDTH_0 + column, activate_and_mul(y, up, ACTIVATION), column_mask)


def expand(y: Tensor, low_rank: Tensor, lora: DenseLora, gated: bool, activation: str = "silu") -> Tensor:
    """Do what `kernels.expand` does, for a few rows that have `slots`."""
    rows = y.shape[-2]
    tiles = sizes.expand_row(lora.rank, gated)
    activations = y.new_empty(rows, lora.gated_width) if gated else None
    launch(
        _expand_row, (count_column_tiles(lora, gated, tiles.block_n), rows),
        y, low_rank, lora.b, lora.scales, lora.slots, activations, lora.b.stride(0), lora.scales.stride(0),
        **width_constants(lora, gated), SPLITS=low_rank.shape[1], ACTIVATION=activation,
        BLOCK_N=tiles.block_n, BLOCK_RANK=next_pow2(lora.rank), num_warps=tiles.warps,
    )  # fmt: skip
    return y if activations is None else activations
