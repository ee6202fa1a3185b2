"""The gradients of the experts' weights, of their biases and of their adapters' factors.

`passes.py` describes the pairs, the rows and the tensors. Every sum has a fixed order and none uses atomics, so the
gradients have the same bits on every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantized.kernels_tiles import finish_product
from ..runtime.backend import ceil_div
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_tiles import SortedPairs, accumulate, count_experts, expert_load, in_bounds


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
        if Keep is not None:
            acc = finish_product(acc)
    out_offsets = n[None, :] * M + m[:, None] if TRANSPOSE else m[:, None] * N + n[None, :]
    OutTile = Out + expert.to(tl.int64) * (M * N) + out_offsets
    tl.store(OutTile, acc, in_bounds(m, M, BLOCK_M)[:, None] & in_bounds(n, N, BLOCK_N)[None, :])


@triton.jit
def _moe_bias_backward(
    Grad: tl.tensor,  # input: [rows, N], or with `TopkWeights`, [T, N]
    Order: tl.tensor, Offsets: tl.tensor,
    TopkWeights: tl.tensor,  # input: [T, TOPK], or None
    GradBias: tl.tensor,  # output: [E, N]
    N: tl.constexpr, TOPK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum each expert's rows, or their tokens' rows times the routing weights. The grid is (blocks of N, E)."""
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    column_mask = in_bounds(column, N, BLOCK_N)
    expert = tl.program_id(1)
    join(PDL)
    terms = tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
    end_row = tl.load(Offsets + expert + 1)
    for first_row in tl.range(tl.load(Offsets + expert), end_row, BLOCK_K, num_stages=STAGES):
        row = first_row + tl.arange(0, BLOCK_K)
        mask = (row < end_row)[:, None] & column_mask[None, :]
        if TopkWeights is None:
            terms += tl.load(Grad + row.to(tl.int64)[:, None] * N + column[None, :], mask, other=0.0)
        else:
            pair = tl.load(Order + row, row < end_row, other=0)
            routing_weights = tl.load(TopkWeights + pair, row < end_row, other=0.0).to(tl.float32)
            grad = tl.load(Grad + (pair // TOPK).to(tl.int64)[:, None] * N + column[None, :], mask, other=0.0)
            terms += routing_weights[:, None] * grad
    tl.store(GradBias + expert * N + column, tl.sum(terms, 0), column_mask)


@compilable
def moe_bias_backward(grad: Tensor, order: Tensor, offsets: Tensor, k: int, topk_weights: Tensor | None) -> Tensor:
    """Return the gradient `[E, N]` of a bias, given `grad[rows, N]` of the projection that it is added to.

    With `topk_weights[T, k]`, `grad` is `[T, N]`, and the bias was multiplied by those weights.
    """
    columns = int(grad.shape[1])
    experts = count_experts(offsets)
    tile = sizes.bias_backward()
    grad_bias = grad.new_empty(experts, columns)
    launch(
        _moe_bias_backward, (ceil_div(columns, tile.columns), experts),
        grad, order, offsets, topk_weights, grad_bias,
        N=columns, TOPK=k, BLOCK_N=tile.columns, BLOCK_K=tile.depth, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return grad_bias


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
