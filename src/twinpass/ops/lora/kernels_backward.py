"""The kernels with which dense LoRA trains, beside `shrink` and `expand`.

An adapter adds `low_rank @ b.T` to a projection, where `low_rank = scale * x @ a.T`. Its gradients are thin products
with the activations, and are bound by reading those, so each kernel takes all that it needs from one read. A program
holds a tile of columns and goes down a span of rows. Sums over rows stay in its registers, and sums over columns are
written as a partial sum for each tile. There are no atomics, so the results are deterministic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import activate_and_mul, activate_and_mul_backward
from ..moe.arguments import Factors
from ..moe.kernels_tiles import accumulate, in_bounds
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from . import sizes_backward as sizes
from .arguments import MAX_PARTS, DenseLora
from .kernels import locate_columns, width_constants

_CAST_BLOCK = 2048
_SUM_BLOCK_PARTIALS = 8
_SUM_BLOCK_M = 32


@triton.jit
def _cast_factors(
    A: tl.tensor, B: tl.tensor,  # [RANK, K] and [N, RANK]
    PaddedA: tl.tensor, PaddedB: tl.tensor,  # [PADDED_RANK, K] and [N, PADDED_RANK]
    Scales: tl.tensor, scale: tl.tensor,
    PART: tl.constexpr, K: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Round and pad both factors, and write `Scales[PART]`. A program takes BLOCK elements of each padded factor."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    b_row = offsets // PADDED_RANK
    b_column = offsets % PADDED_RANK
    join(PDL)
    a = tl.load(A + offsets, offsets < RANK * K, 0.0)
    b = tl.load(B + b_row * RANK + b_column, (b_row < N) & (b_column < RANK), 0.0)
    tl.store(PaddedA + offsets, a, offsets < PADDED_RANK * K)
    tl.store(PaddedB + offsets, b, offsets < N * PADDED_RANK)
    if tl.program_id(0) == 0:
        tl.store(Scales + PART, scale)


def cast_factors(factors: Factors | None, lora: DenseLora, part: int) -> None:
    """Write one part's `a[r, K]`, `b[N, r]` and scale into slot 0 of `lora`. A part with no factors gets zeros."""
    target = lora.part(part)
    in_features = lora.a.shape[2]
    out_features = lora.widths[part]
    if factors is None:  # With a rank of 0 the kernel reads nothing.
        a, b, rank, scale = target.a, target.b, 0, 0.0
    else:
        a, b, rank, scale = factors.a.contiguous(), factors.b.contiguous(), len(factors.a), float(factors.scale)
    launch(
        _cast_factors, (ceil_div(lora.rank * max(in_features, out_features), _CAST_BLOCK),),
        a, b, target.a, target.b, lora.scales, scale,
        PART=part, K=in_features, N=out_features, RANK=rank, PADDED_RANK=lora.rank, BLOCK=_CAST_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _sum_partials(
    Partials: tl.tensor,  # [partials, rows, PARTS, RANK], with the strides below
    Scales: tl.tensor,  # [PARTS]
    Total: tl.tensor,  # [rows, PARTS, RANK]
    rows: tl.tensor, partial_stride: tl.tensor, row_stride: tl.tensor, part_stride: tl.tensor,
    COUNT_0: tl.constexpr, COUNT_1: tl.constexpr, COUNT_2: tl.constexpr, COUNT_3: tl.constexpr,  # of each part's sums
    PARTS: tl.constexpr, RANK: tl.constexpr, BLOCK_PARTIALS: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write each part's sum times its scale. The grid is (tiles of rows, parts, tiles of 16 ranks)."""
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    part = tl.program_id(1)
    rank = tl.program_id(2) * 16 + tl.arange(0, 16)[None, :]
    count = tl.where(part == 0, COUNT_0, tl.where(part == 1, COUNT_1, COUNT_2))
    if PARTS > 3:
        count = tl.where(part == 3, COUNT_3, count)
    Tile = Partials + part.to(tl.int64) * part_stride + row * row_stride + rank
    sums = tl.zeros([BLOCK_PARTIALS, BLOCK_M, 16], tl.float32)
    join(PDL)
    for first_partial in range(0, count, BLOCK_PARTIALS):
        partial = (first_partial + tl.arange(0, BLOCK_PARTIALS)).to(tl.int64)[:, None, None]
        mask = (partial < count) & (row < rows)[None, :, :]
        sums += tl.load(Tile[None, :, :] + partial * partial_stride, mask, 0.0).to(tl.float32)
    tl.store(Total + (row * PARTS + part) * RANK + rank, tl.sum(sums, 0) * tl.load(Scales + part), row < rows)


def sum_partials(partials: Tensor, counts: tuple[int, ...], lora: DenseLora) -> Tensor:
    """Return `[T, parts * r]` in the adapter's dtype: each part's scale times the sum of its partial sums.

    `partials` is `[S, T, parts, r]`, and only the first `counts[p]` partial sums of part p are read.
    """
    _, rows, parts, rank = partials.shape
    total = lora.a.new_empty(rows, parts * rank)
    count_0, count_1, count_2, count_3 = (*counts, 0, 0, 0)[:MAX_PARTS]
    partial_stride, row_stride, part_stride, _ = partials.stride()
    launch(
        _sum_partials, (ceil_div(rows, _SUM_BLOCK_M), parts, rank // 16),
        partials, lora.scales, total, rows, partial_stride, row_stride, part_stride,
        COUNT_0=count_0, COUNT_1=count_1, COUNT_2=count_2, COUNT_3=count_3, PARTS=parts, RANK=rank,
        BLOCK_PARTIALS=_SUM_BLOCK_PARTIALS, BLOCK_M=_SUM_BLOCK_M,
    )  # fmt: skip
    return total


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return `left @ right` in fp32."""
    return tl.dot(left, right, input_precision="ieee")


@triton.jit(do_not_specialize=["rows", "span"])
def _expand_backward(
    GradY: tl.tensor,  # [rows, N]
    LowRank: tl.tensor,  # [rows, PARTS * RANK]
    B: tl.tensor,  # [N, RANK]
    GradLowRank: tl.tensor,  # [PARTS, MAX_TILES, rows, RANK]: a partial sum for each tile of columns, not yet scaled
    GradB: tl.tensor,  # fp32 [spans, N, RANK]: a partial sum for each span of rows
    rows: tl.tensor, span: tl.tensor,
    WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, WIDTH_3: tl.constexpr,  # 0 for an absent part
    PARTS: tl.constexpr, RANK: tl.constexpr, MAX_TILES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write partial sums of `GradY @ B` and `GradY.T @ LowRank` by part. The grid is (tiles of columns, spans)."""
    N: tl.constexpr = WIDTH_0 + WIDTH_1 + WIDTH_2 + WIDTH_3
    part, tile, column, part_end = locate_columns(tl.program_id(0), WIDTH_0, WIDTH_1, WIDTH_2, WIDTH_3, BLOCK_N)
    column_mask = column < part_end
    rank = tl.arange(0, RANK)[None, :]
    start_row = tl.program_id(1) * span
    TilePartials = GradLowRank + (part * MAX_TILES + tile).to(tl.int64) * rows * RANK + rank

    join(PDL)
    b = tl.load(B + column[:, None] * RANK + rank, column_mask[:, None], 0.0)
    grad_b = tl.zeros([BLOCK_N, RANK], tl.float32)
    for first_row in range(start_row, tl.minimum(start_row + span, rows), BLOCK_M):
        row = first_row + tl.arange(0, BLOCK_M)[:, None]
        row_mask = row < rows
        grad_y = tl.load(GradY + row.to(tl.int64) * N + column[None, :], row_mask & column_mask[None, :], 0.0)
        low_rank = tl.load(LowRank + (row * PARTS + part) * RANK + rank, row_mask, 0.0)
        tl.store(TilePartials + row * RANK, _product(grad_y, b), row_mask)
        grad_b = accumulate(grad_b, tl.trans(grad_y), low_rank)
    tl.store(GradB + (tl.program_id(1) * N + column[:, None]) * RANK + rank, grad_b, column_mask[:, None])


def expand_backward(grad_y: Tensor, low_rank: Tensor, lora: DenseLora) -> tuple[Tensor, Tensor]:
    """Return the gradient of `x @ a.T`, `[T, parts * r]`, and in fp32 that of b, `[N, r]`.

    `grad_y[T, N]` and the scaled `low_rank[T, parts * r]` are contiguous.
    """
    rows, out_features = grad_y.shape
    parts = len(lora.widths)
    tiles = sizes.expand_backward(grad_y.itemsize)
    tile_counts = tuple(ceil_div(width, tiles.block_n) for width in lora.widths)
    span = tiles.span(rows, sum(tile_counts))
    grad_low_rank = grad_y.new_empty(parts, max(tile_counts), rows, lora.rank)
    grad_b = grad_y.new_empty(ceil_div(rows, span), out_features, lora.rank, dtype=torch.float32)
    launch(
        _expand_backward, (sum(tile_counts), len(grad_b)),
        grad_y, low_rank, lora.b,  # inputs
        grad_low_rank, grad_b,  # outputs
        rows, span,
        **width_constants(lora), MAX_TILES=max(tile_counts),
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return sum_partials(grad_low_rank.permute(1, 2, 0, 3), tile_counts, lora), grad_b.sum(0)


@triton.jit(do_not_specialize=["rows", "span"])
def _shrink_backward(
    GradLowRank: tl.tensor,  # [rows, R]
    X: tl.tensor,  # [rows, K]
    A: tl.tensor,  # [R, K]
    GradX: tl.tensor,  # [rows, K], or None
    GradA: tl.tensor,  # fp32 [spans, R, K]: a partial sum for each span of rows
    rows: tl.tensor, span: tl.tensor,
    K: tl.constexpr, R: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `GradLowRank @ A`, and partial sums of `GradLowRank.T @ X`. The grid is (tiles of columns, spans)."""
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    column_mask = in_bounds(column, K, BLOCK_N)
    rank = tl.arange(0, BLOCK_R)
    rank_mask = in_bounds(rank, R, BLOCK_R)
    start_row = tl.program_id(1) * span

    join(PDL)
    a = tl.load(A + rank[:, None] * K + column[None, :], rank_mask[:, None] & column_mask[None, :], 0.0)
    grad_a = tl.zeros([BLOCK_N, BLOCK_R], tl.float32)  # transposed, since tensor cores want the longer side first
    for first_row in range(start_row, tl.minimum(start_row + span, rows), BLOCK_M):
        row = first_row + tl.arange(0, BLOCK_M)[:, None]
        offsets = row.to(tl.int64) * K + column[None, :]
        mask = (row < rows) & column_mask[None, :]
        grad_low_rank = tl.load(GradLowRank + row * R + rank[None, :], (row < rows) & rank_mask[None, :], 0.0)
        x = tl.load(X + offsets, mask, 0.0)
        if GradX is not None:
            tl.store(GradX + offsets, _product(grad_low_rank, a), mask)
        grad_a = accumulate(grad_a, tl.trans(x), grad_low_rank)
    SpanSums = GradA + (tl.program_id(1) * R + rank[None, :]) * K + column[:, None]
    tl.store(SpanSums, grad_a, column_mask[:, None] & rank_mask[None, :])


def shrink_backward(grad_low_rank: Tensor, x: Tensor, lora: DenseLora, grad_x: Tensor | None) -> Tensor:
    """Return the fp32 gradient of a, `[parts * r, K]`, and write the adapter's share of that of x into any `grad_x`.

    `grad_low_rank[T, parts * r]`, `x[T, K]` and `grad_x[T, K]` are contiguous.
    """
    rows, in_features = x.shape
    summed_ranks = lora.a.shape[1]
    tiles = sizes.shrink_backward(summed_ranks, x.itemsize)
    tiles_n = ceil_div(in_features, tiles.block_n)
    span = tiles.span(rows, tiles_n)
    grad_a = x.new_empty(ceil_div(rows, span), summed_ranks, in_features, dtype=torch.float32)
    launch(
        _shrink_backward, (tiles_n, len(grad_a)),
        grad_low_rank, x, lora.a,  # inputs
        grad_x, grad_a,  # outputs
        rows, span,
        K=in_features, R=summed_ranks, BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, BLOCK_R=next_pow2(summed_ranks),
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return grad_a.sum(0)


@triton.jit(do_not_specialize=["rows", "span"])
def _gated_backward(
    GradActivations: tl.tensor,  # [rows, WIDTH], through the down projection's base weight alone
    GateUp: tl.tensor,  # [rows, 2 * WIDTH], from the base weights alone
    LowRank: tl.tensor, B: tl.tensor,  # [rows, PARTS * RANK] and [2 * WIDTH, RANK], of the gate and up projections
    GradDownLowRank: tl.tensor, DownA: tl.tensor,  # [rows, DOWN_RANK] and [DOWN_RANK, WIDTH], of the down projection
    GradGateUp: tl.tensor,  # [rows, 2 * WIDTH]
    GradLowRank: tl.tensor,  # [2, tiles, rows, RANK]: a partial sum for each tile of columns, not yet scaled
    GradFactors: tl.tensor,  # fp32 [spans, (2 * RANK + DOWN_RANK) * WIDTH]: partial sums for B and then for DownA
    rows: tl.tensor, span: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, DOWN_RANK: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take the activation's gradient, between the down projection's `_shrink_backward` and an `_expand_backward`.

    The grid is (tiles of columns, spans). The adapters' terms and the activation are computed again, and never stored.
    The gate and up projections have an adapter each, or if PARTS is 1, they share one.
    """
    dtype: tl.constexpr = GateUp.dtype.element_ty
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    column_mask = in_bounds(column, WIDTH, BLOCK_N)
    rank = tl.arange(0, RANK)[None, :]
    down_rank = tl.arange(0, DOWN_RANK)
    b_offsets = column[:, None] * RANK + rank
    start_row = tl.program_id(1) * span
    GatePartials = GradLowRank + tl.program_id(0).to(tl.int64) * rows * RANK + rank
    UpPartials = GatePartials + tl.num_programs(0).to(tl.int64) * rows * RANK

    join(PDL)
    gate_b = tl.load(B + b_offsets, column_mask[:, None], 0.0)
    up_b = tl.load(B + WIDTH * RANK + b_offsets, column_mask[:, None], 0.0)
    down_a = tl.load(DownA + down_rank[:, None] * WIDTH + column[None, :], column_mask[None, :], 0.0)
    grad_gate_b = tl.zeros([BLOCK_N, RANK], tl.float32)
    grad_up_b = tl.zeros([BLOCK_N, RANK], tl.float32)
    grad_down_a = tl.zeros([BLOCK_N, DOWN_RANK], tl.float32)  # transposed
    for first_row in tl.range(start_row, tl.minimum(start_row + span, rows), BLOCK_M, num_stages=STAGES):
        row = first_row + tl.arange(0, BLOCK_M)[:, None]
        row_mask = row < rows
        mask = row_mask & column_mask[None, :]
        gate_offsets = row.to(tl.int64) * (2 * WIDTH) + column[None, :]
        gate_low_rank = tl.load(LowRank + row * (PARTS * RANK) + rank, row_mask, 0.0)
        up_low_rank = gate_low_rank if PARTS == 1 else tl.load(LowRank + row * (2 * RANK) + RANK + rank, row_mask, 0.0)
        grad_down_low_rank = tl.load(GradDownLowRank + row * DOWN_RANK + down_rank[None, :], row_mask, 0.0)
        gate = tl.load(GateUp + gate_offsets, mask, 0.0).to(tl.float32)
        up = tl.load(GateUp + WIDTH + gate_offsets, mask, 0.0).to(tl.float32)
        grad_activations = tl.load(GradActivations + row.to(tl.int64) * WIDTH + column[None, :], mask, 0.0)

        # These two are rounded as they were in the forward pass.
        gate = accumulate(gate, gate_low_rank, tl.trans(gate_b)).to(dtype).to(tl.float32)
        up = accumulate(up, up_low_rank, tl.trans(up_b)).to(dtype).to(tl.float32)
        grad_activations = accumulate(grad_activations.to(tl.float32), grad_down_low_rank, down_a)
        activations = activate_and_mul(gate, up, ACTIVATION).to(dtype)
        grad_gate, grad_up = activate_and_mul_backward(grad_activations, gate, up, ACTIVATION)
        grad_gate = grad_gate.to(dtype)
        grad_up = grad_up.to(dtype)

        tl.store(GradGateUp + gate_offsets, grad_gate, mask)
        tl.store(GradGateUp + WIDTH + gate_offsets, grad_up, mask)
        tl.store(GatePartials + row * RANK, _product(grad_gate, gate_b), row_mask)
        tl.store(UpPartials + row * RANK, _product(grad_up, up_b), row_mask)
        grad_gate_b = accumulate(grad_gate_b, tl.trans(grad_gate), gate_low_rank)
        grad_up_b = accumulate(grad_up_b, tl.trans(grad_up), up_low_rank)
        grad_down_a = accumulate(grad_down_a, tl.trans(activations), grad_down_low_rank)
    SpanSums = GradFactors + tl.program_id(1) * ((2 * RANK + DOWN_RANK) * WIDTH)
    tl.store(SpanSums + b_offsets, grad_gate_b, column_mask[:, None])
    tl.store(SpanSums + WIDTH * RANK + b_offsets, grad_up_b, column_mask[:, None])
    tl.store(SpanSums + (2 * RANK + down_rank[None, :]) * WIDTH + column[:, None], grad_down_a, column_mask[:, None])


class GatedGradients(NamedTuple):
    """The gradients in the middle of an MLP of width I. All but the last belong to the gate and up projections."""

    gate_up: Tensor  # [T, 2 * I]
    low_rank: Tensor  # [T, parts * r], of `x @ a.T`
    b: Tensor  # fp32 [2 * I, r]
    down_a: Tensor  # fp32 [down r, I]


def gated_backward(
    grad_activations: Tensor,
    gate_up: Tensor,
    *,
    low_rank: Tensor,
    lora: DenseLora,
    grad_down_low_rank: Tensor,
    down_lora: DenseLora,
    activation: str,
) -> GatedGradients:
    """Return the gradients in the middle of an MLP whose projections are all adapted. All tensors are contiguous.

    `grad_activations[T, I]` and `gate_up[T, 2 * I]` lack their adapters' terms.
    """
    rows, width = grad_activations.shape
    tiles = sizes.gated_backward(max(lora.rank, down_lora.rank), gate_up.itemsize)
    tiles_n = ceil_div(width, tiles.block_n)
    span = tiles.span(rows, tiles_n)
    parts = len(lora.widths)
    factor_sizes = [lora.b.numel(), down_lora.a.numel()]
    grad_gate_up = torch.empty_like(gate_up)
    grad_low_rank = gate_up.new_empty(2, tiles_n, rows, lora.rank)
    grad_factors = gate_up.new_empty(ceil_div(rows, span), sum(factor_sizes), dtype=torch.float32)
    launch(
        _gated_backward, (tiles_n, len(grad_factors)),
        grad_activations, gate_up, low_rank, lora.b, grad_down_low_rank, down_lora.a,  # inputs
        grad_gate_up, grad_low_rank, grad_factors,  # outputs
        rows, span,
        WIDTH=width, PARTS=parts, RANK=lora.rank, DOWN_RANK=down_lora.rank, ACTIVATION=activation,
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, STAGES=tiles.stages, num_warps=tiles.warps,
    )  # fmt: skip
    partials_per_part = 2 * tiles_n // parts  # An only part has those of both the gate and the up projection.
    by_part = grad_low_rank.view(parts, partials_per_part, rows, lora.rank)
    grad_low_rank = sum_partials(by_part.permute(1, 2, 0, 3), (partials_per_part,) * parts, lora)
    grad_b, grad_down_a = grad_factors.sum(0).split(factor_sizes)
    return GatedGradients(grad_gate_up, grad_low_rank, grad_b.view(2 * width, -1), grad_down_a.view(-1, width))
