"""The grouped products that only the backward pass has.

`passes.py` describes the pairs, the rows and the tensors. INNER is the intermediate size I, and R is an adapter's rank.
Every sum has a fixed order and none uses atomics, so the gradients have the same bits on every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import silu_and_mul, silu_and_mul_backward
from ..runtime.backend import ceil_div
from ..runtime.launch import compilable, join, launch, touch
from . import sizes
from .kernels_tiles import (
    SortedPairs,
    accumulate,
    add_product,
    count_experts,
    expert_load,
    find_tile,
    grouped_grid,
    grouped_options,
    in_bounds,
    load_routing_weights,
    lora_expand,
    lora_rank,
    tile_rows,
)


@triton.jit
def _split_columns(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """Cut a tile into a tuple of tiles of WIDTH columns, from left to right, by halving it up to four times."""
    slices = (tile,)  # type: tuple
    for _ in tl.static_range(4):
        if slices[0].shape[1] > WIDTH:
            halves = ()  # type: tuple
            for i in tl.static_range(len(slices)):
                both_halves = tl.reshape(slices[i], [tile.shape[0], 2, slices[i].shape[1] // 2])
                left, right = tl.split(tl.permute(both_halves, 0, 2, 1))
                halves += (left, right)
            slices = halves
    return slices


@triton.jit
def _moe_activations_backward(
    GradOutput: tl.tensor,  # input: [T, H]
    Order: tl.tensor, Offsets: tl.tensor,
    Down: tl.tensor,  # input: [E, H, INNER]
    GradShrunk: tl.tensor, LoraA: tl.tensor, Keep: tl.tensor,  # inputs: [rows, R], [E, R, INNER], [T, INNER], or None
    Projected: tl.tensor, TopkWeights: tl.tensor,  # inputs: [rows, 2 * INNER] and [T, TOPK]
    GradProjected: tl.tensor,  # output: [rows, 2 * INNER]
    TopkWeightPartials: tl.tensor,  # output: [pairs, slices], with a column for each slice of each block of columns
    Activations: tl.tensor,  # output: [rows, INNER], or None
    H: tl.constexpr, INNER: tl.constexpr, R: tl.constexpr, SLICE_N: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take the output's gradient back through the down projection, the routing weights and SwiGLU.

    The grid is that of a grouped product. After the product a program takes SLICE_N columns at a time, since its whole
    tile would not fit the registers beside gate and up.
    """
    column_blocks: tl.constexpr = (INNER + BLOCK_N - 1) // BLOCK_N
    SLICES: tl.constexpr = BLOCK_N // SLICE_N
    join(PDL)
    expert, first_row, end_row = find_tile(Offsets, tl.program_id(0) // column_blocks, E, BLOCK_M)
    if first_row == end_row:
        return
    row, pair, row_mask = tile_rows(Order, first_row, end_row, BLOCK_M)
    block = tl.program_id(0) % column_blocks
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column_mask = in_bounds(column, INNER, BLOCK_N)
    routing_weights = load_routing_weights(TopkWeights, Order, first_row, end_row, BLOCK_M)

    # Four cache lines of each row's gate, and four of its up, are fetched into L2 while the product runs.
    line = tl.arange(0, 8)[None, :]
    line_column = line // 4 * INNER + tl.minimum(block * BLOCK_N + line % 4 * (BLOCK_N // 4), INNER - 1)
    touch(Projected + row * (2 * INNER) + line_column, PDL)

    acc = lora_expand(
        GradShrunk, LoraA, Keep, row, pair // TOPK, expert, column, column_mask, INNER, R, TRANSPOSED=True
    )
    Rows = GradOutput + pair // TOPK * H
    acc = add_product(acc, Rows, Down, expert, column, column_mask, INNER, H, BLOCK_K, TRANSPOSED=True)

    slices = _split_columns(acc.to(GradOutput.dtype.element_ty), SLICE_N)
    for i in tl.static_range(SLICES):
        channel = block * BLOCK_N + i * SLICE_N + tl.arange(0, SLICE_N)[None, :]
        gate_offsets = row * (2 * INNER) + channel
        channel_mask = in_bounds(channel, INNER, BLOCK_N)
        grad_activations = slices[i].to(tl.float32)
        gate = tl.load(Projected + gate_offsets, channel_mask, other=0.0).to(tl.float32)
        up = tl.load(Projected + gate_offsets + INNER, channel_mask, other=0.0)
        grad_gate, grad_up = silu_and_mul_backward(grad_activations * routing_weights, gate, up)
        tl.store(GradProjected + gate_offsets, grad_gate, row_mask & channel_mask)
        tl.store(GradProjected + gate_offsets + INNER, grad_up, row_mask & channel_mask)
        swiglu = silu_and_mul(gate, up)
        if Activations is not None:
            tl.store(Activations + row * INNER + channel, swiglu * routing_weights, row_mask & channel_mask)
        Partial = TopkWeightPartials + (pair * column_blocks + block) * SLICES + i
        tl.store(Partial, tl.sum(grad_activations * swiglu, 1, keep_dims=True), row_mask)


@triton.jit
def _moe_weight_backward(
    Left: tl.tensor, Right: tl.tensor,  # inputs: [rows, M], or if GATHER, [T, M]; and [rows, N]
    Order: tl.tensor, Offsets: tl.tensor,
    Keep: tl.tensor,  # input: [T, M], or None
    Out: tl.tensor,  # output: [E, M, N], or if TRANSPOSE, [E, N, M]
    M: tl.constexpr, N: tl.constexpr, TOPK: tl.constexpr, GATHER: tl.constexpr, TRANSPOSE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum `(left * keep).T @ right` over each expert's rows, BLOCK_K at a time. The grid is (tiles of `[M, N]`, E)."""
    n_blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    m = tl.program_id(0) // n_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) % n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.program_id(1)
    join(PDL)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    end_row = tl.load(Offsets + expert + 1)
    for first_row in range(tl.load(Offsets + expert), end_row, BLOCK_K):
        flat_row = first_row + tl.arange(0, BLOCK_K)
        row_mask = (flat_row < end_row)[:, None]
        pair = tl.load(Order + flat_row, flat_row < end_row, other=0)
        token = (pair // TOPK).to(tl.int64)[:, None]
        row = flat_row.to(tl.int64)[:, None]
        left_mask = row_mask & in_bounds(m, M, BLOCK_M)[None, :]
        left = tl.load(Left + (token if GATHER else row) * M + m[None, :], left_mask, other=0.0)
        if Keep is not None:
            keep = tl.load(Keep + token * M + m[None, :], left_mask, other=False)
            left = tl.where(keep, left, tl.zeros_like(left))
        left_transposed = tl.trans(left)
        right = tl.load(Right + row * N + n[None, :], row_mask & in_bounds(n, N, BLOCK_N)[None, :], other=0.0)
        acc = accumulate(acc, left_transposed, right)
    out_offsets = n[None, :] * M + m[:, None] if TRANSPOSE else m[:, None] * N + n[None, :]
    OutTile = Out + expert.to(tl.int64) * (M * N) + out_offsets
    tl.store(OutTile, acc, in_bounds(m, M, BLOCK_M)[:, None] & in_bounds(n, N, BLOCK_N)[None, :])


@compilable
def moe_activations_backward(
    grad_output: Tensor,
    order: Tensor,
    offsets: Tensor,
    k: int,
    down: Tensor,
    grad_shrunk: Tensor | None,
    lora_a: Tensor | None,
    keep: Tensor | None,
    projected: Tensor,
    topk_weights: Tensor,
    needs_activations: bool,
) -> list[Tensor]:
    """Return the gradient `[rows, 2 * I]` of gate and up, and partial sums `[pairs, *]` of the routing weights'.

    With `needs_activations` there follows `activations[rows, I]`, which the forward pass did not save. The adapter is
    that of the down projection.
    """
    rows = order.shape[0]
    hidden_size = int(down.shape[1])
    intermediate_size = int(down.shape[2])
    load = expert_load(order, offsets, k)
    tile = sizes.fit(sizes.product(load), columns=intermediate_size, depth=hidden_size, itemsize=grad_output.itemsize)
    slice_columns = min(tile.columns, sizes.SWIGLU_BACKWARD_COLUMNS)
    slices = ceil_div(intermediate_size, tile.columns) * (tile.columns // slice_columns)
    grad_projected = grad_output.new_empty(rows, 2 * intermediate_size)
    topk_weight_partials = grad_output.new_empty(rows, slices, dtype=torch.float32)
    activations = grad_output.new_empty(rows, intermediate_size) if needs_activations else None
    launch(
        _moe_activations_backward, grouped_grid(order, offsets, intermediate_size, tile),
        grad_output, order, offsets, down, grad_shrunk, lora_a, keep, projected, topk_weights,
        grad_projected, topk_weight_partials, activations,
        H=hidden_size, INNER=intermediate_size, R=lora_rank(grad_shrunk), SLICE_N=slice_columns,
        **grouped_options(offsets, k, tile),
    )  # fmt: skip
    results = [grad_projected, topk_weight_partials]
    return results if activations is None else [*results, activations]


def weight_gradient(
    weight: Tensor | None,
    left: Tensor | None,
    right: Tensor | None,
    pairs: SortedPairs,
    *,
    gather: bool = False,
    keep: Tensor | None = None,
    transpose: bool = False,
) -> Tensor:
    """Return the gradient of a weight or a factor, in its dtype: `(left * keep).T @ right` over each expert's rows.

    `left` is `[rows, M]`, or with `gather`, `[T, M]`. `right` is `[rows, N]`, and `keep` is `[T, M]`. The result is
    `[E, M, N]`, or with `transpose`, `[E, N, M]`.
    """
    # An absent adapter's tensors are None, but nothing asks for its gradients.
    assert weight is not None
    assert left is not None
    assert right is not None
    return moe_weight_backward(left, right, *pairs, gather, keep, transpose, weight.dtype)


@compilable
def moe_weight_backward(
    left: Tensor,
    right: Tensor,
    order: Tensor,
    offsets: Tensor,
    k: int,
    gather: bool,
    keep: Tensor | None,
    transpose: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Launch the kernel of `weight_gradient`. A launcher takes no keywords, so call that function instead."""
    left_width = int(left.shape[1])
    right_width = int(right.shape[1])
    experts = count_experts(offsets)
    load = expert_load(order, offsets, k)
    is_factor = right_width <= 64 or keep is not None
    tile = sizes.factor_backward(load) if is_factor else sizes.weight_backward(load)
    # The depth is an expert's rows, which the host does not know. 1024 stands for enough to leave the tile's alone.
    tile = sizes.fit(tile, columns=right_width, depth=1024, itemsize=left.itemsize)
    stages = 2 * tile.stages - 1 if gather else tile.stages  # Triton spends every other stage on the gather's indices
    shape = (right_width, left_width) if transpose else (left_width, right_width)
    out = left.new_empty(experts, *shape, dtype=dtype)
    tiles = ceil_div(left_width, tile.rows) * ceil_div(right_width, tile.columns)
    launch(
        _moe_weight_backward, (tiles, experts),
        left, right, order, offsets, keep, out,
        M=left_width, N=right_width, TOPK=k, GATHER=gather, TRANSPOSE=transpose,
        BLOCK_M=tile.rows, BLOCK_N=tile.columns, BLOCK_K=tile.depth,
        num_warps=tile.warps, maxnreg=tile.registers, num_stages=stages,
    )  # fmt: skip
    return out
