"""The grouped products that decode a quantised weight `[E, N, K]` as they read it.

`passes.py` describes the pairs, the rows and the tensors, and `kernels_tiles.py` the grid. In the forward pass the
weight is the left operand, which tensor cores take from registers, so the sums are held transposed. They have the bits
of the float kernels' sums with the dequantised weight.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantized.kernels_tiles import finish_product, load_tile, quickest_factor
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_fp8 import add_fp8_product
from .kernels_tiles import (
    SortedPairs,
    accumulate,
    count_experts,
    find_tile,
    gate_up_columns,
    grouped_grid,
    grouped_options,
    in_bounds,
    load_routing_weights,
    lora_expand,
    lora_rank,
    store_activations,
    tile_rows,
)


class FlatWeight(NamedTuple):
    """A contiguous `QuantizedWeight` without an input order, as six arguments of a launcher."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    format: str
    columns: int
    group_size: int

    def constants(self) -> dict[str, Any]:
        """Return the constants that describe the weight to a kernel."""
        return {"N": int(self.codes.shape[1]), "K": self.columns, "FORMAT": self.format, "GROUP_SIZE": self.group_size}


@triton.jit
def _moe_quantized_forward(
    X: tl.tensor,  # input: [rows, K], or if GATED, [T, K]
    XScales: tl.tensor,  # input: [*, groups] if X is FP8, or None
    Order: tl.tensor, Offsets: tl.tensor,
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor,  # the weight [E, N, K]
    Bias: tl.tensor,  # input: [E, N], or None
    Shrunk: tl.tensor, LoraB: tl.tensor,  # inputs: [rows, R] and [E, N, R], or None
    TopkWeights: tl.tensor,  # input: [T, TOPK]
    Out: tl.tensor, Projected: tl.tensor,  # outputs: [pairs, N] and None, or if GATED, those of `store_activations`
    N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, R: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, TAIL_M: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute what the float kernel for gate and up does if GATED, and otherwise the down projection."""
    column_blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    join(PDL)
    expert, first_row, end_row = find_tile(Offsets, tl.program_id(0) // column_blocks, E, BLOCK_M)
    block = tl.program_id(0) % column_blocks
    if end_row - first_row > TAIL_M:
        _forward_tile(
            X, XScales, Order, Codes, Scales, Zeros, Bias, Shrunk, LoraB, TopkWeights, Out, Projected,
            expert, first_row, end_row, block,
            N, K, FORMAT, GROUP_SIZE, R, GATED, INTERLEAVED, ALPHA, LIMIT, TOPK, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    elif TAIL_M > 0:  # noqa: SIM102 (this test is made at compile time)
        if end_row > first_row:
            _forward_tile(
                X, XScales, Order, Codes, Scales, Zeros, Bias, Shrunk, LoraB, TopkWeights, Out, Projected,
                expert, first_row, end_row, block,
                N, K, FORMAT, GROUP_SIZE, R, GATED, INTERLEAVED, ALPHA, LIMIT, TOPK, TAIL_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip


@triton.jit
def _forward_tile(
    X: tl.tensor, XScales: tl.tensor, Order: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor,
    Bias: tl.tensor, Shrunk: tl.tensor, LoraB: tl.tensor, TopkWeights: tl.tensor, Out: tl.tensor, Projected: tl.tensor,
    expert: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, block: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, R: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, TOPK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one block of columns of one tile for `_moe_quantized_forward`."""
    row, pair, row_mask = tile_rows(Order, first_row, end_row, BLOCK_M)
    column, column_mask = _outputs(block, tl.arange(0, BLOCK_N)[None, :], N, GATED, INTERLEAVED, BLOCK_N)
    routing_weights = load_routing_weights(TopkWeights, Order, first_row, end_row, BLOCK_M)
    acc = lora_expand(Shrunk, LoraB, None, row, None, expert, column, column_mask, N, R, TRANSPOSED=False)
    if Bias is not None:
        bias = tl.load(Bias + expert * N + column, column_mask, other=0.0).to(tl.float32)
        acc = tl.fma(bias, 1.0, acc) if GATED else tl.fma(routing_weights, bias, acc)

    output, _ = _outputs(block, tl.arange(0, BLOCK_N), N, GATED, INTERLEAVED, BLOCK_N)
    weight_row = expert * N + tl.minimum(output, N - 1)
    x_mask = first_row + tl.arange(0, BLOCK_M) < end_row
    x_row = tl.minimum(first_row + tl.arange(0, BLOCK_M), end_row - 1).to(tl.int64)
    if GATED:
        x_row = (tl.load(Order + x_row) // TOPK).to(tl.int64)
    acc = tl.trans(acc)
    if XScales is None:
        dtype: tl.constexpr = X.dtype.element_ty
        factor: tl.constexpr = quickest_factor(FORMAT, dtype, Scales.dtype.element_ty, Zeros is not None)
        acc *= factor
        for first_k in range(0, K, BLOCK_K):
            k = first_k + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(X + x_row[:, None] * K + k, x_mask[:, None] & in_bounds(k, K, BLOCK_K), other=0.0)
            weight = load_tile(Codes, Scales, Zeros, weight_row, first_k, FORMAT, K, GROUP_SIZE, BLOCK_K, dtype, factor)
            acc = finish_product(accumulate(acc, weight, tl.trans(x)))
        acc *= 1 / factor
    else:
        widen: tl.constexpr = Out.dtype.element_ty == tl.float32
        acc = add_fp8_product(acc, Codes, Scales, weight_row, X, XScales, x_row, x_mask, K, GROUP_SIZE, widen)
    acc = tl.trans(acc)

    if GATED:
        store_activations(acc, routing_weights, Out, Projected, row, row_mask, block, N // 2, ALPHA, LIMIT, BLOCK_N)
    else:
        tl.store(Out + pair * N + column, acc, row_mask & column_mask)


@triton.jit
def _outputs(
    block: tl.tensor, tile_column: tl.tensor,
    N: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return which of the N outputs lie in these columns of a block, and which of them exist."""
    if GATED:
        return gate_up_columns(block, tile_column, N // 2, INTERLEAVED, BLOCK_N)
    else:
        column = block * BLOCK_N + tile_column
        return column, in_bounds(column, N, BLOCK_N)


@triton.jit
def _moe_quantized_backward(
    Grad: tl.tensor,  # input: [rows, N], or if GATHER, [T, N]
    Order: tl.tensor, Offsets: tl.tensor,
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor,  # the weight [E, N, K]
    GradShrunk: tl.tensor, LoraA: tl.tensor, Keep: tl.tensor,  # the adapter, as `lora_expand` takes it
    Out: tl.tensor,  # output: [pairs, K], or if GATHER, [rows, K]
    N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, R: tl.constexpr,
    GATHER: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take the gradient of a projection's output to its input. The loop takes BLOCK_K of the weight's rows a step."""
    column_blocks: tl.constexpr = (K + BLOCK_N - 1) // BLOCK_N
    join(PDL)
    expert, first_row, end_row = find_tile(Offsets, tl.program_id(0) // column_blocks, E, BLOCK_M)
    if first_row == end_row:
        return
    row, pair, row_mask = tile_rows(Order, first_row, end_row, BLOCK_M)
    token = pair // TOPK
    first_column = tl.program_id(0) % column_blocks * BLOCK_N
    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    column_mask = in_bounds(column, K, BLOCK_N)
    acc = lora_expand(GradShrunk, LoraA, Keep, row, token, expert, column, column_mask, K, R, TRANSPOSED=True)
    Rows = Grad + (token if GATHER else row) * N
    dtype: tl.constexpr = Grad.dtype.element_ty
    factor: tl.constexpr = quickest_factor(FORMAT, dtype, Scales.dtype.element_ty, Zeros is not None)
    acc *= factor
    for first_output in range(0, N, BLOCK_K):
        output = first_output + tl.arange(0, BLOCK_K)
        grad = tl.load(Rows + output[None, :], in_bounds(output, N, BLOCK_K)[None, :], other=0.0)
        weight_row = expert * N + (output if N % BLOCK_K == 0 else tl.minimum(output, N - 1))
        weight = load_tile(
            Codes, Scales, Zeros, weight_row, first_column, FORMAT, K, GROUP_SIZE, BLOCK_N, dtype, factor
        )
        acc = accumulate(acc, grad, weight)
    tl.store(Out + (row if GATHER else pair) * K + column, acc * (1 / factor), row_mask & column_mask)


@triton.jit
def _moe_reorder(
    X: tl.tensor,  # input: [rows, FEATURES], or if GATHER, [T, FEATURES]
    Order: tl.tensor, Offsets: tl.tensor,
    InputOrder: tl.tensor,  # input: [E, COLUMNS]
    Out: tl.tensor,  # output: [rows, COLUMNS], or if GATHER, [pairs, COLUMNS]
    FEATURES: tl.constexpr, COLUMNS: tl.constexpr, GATHER: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Copy each row's input with its features in the order of its expert's columns."""
    column_blocks: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    join(PDL)
    expert, first_row, end_row = find_tile(Offsets, tl.program_id(0) // column_blocks, E, BLOCK_M)
    if first_row == end_row:
        return
    row, pair, row_mask = tile_rows(Order, first_row, end_row, BLOCK_M)
    column = tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    feature = tl.load(InputOrder + expert * COLUMNS + column, column < COLUMNS, other=0)
    mask = row_mask & (column < COLUMNS)
    values = tl.load(X + (pair // TOPK if GATHER else row) * FEATURES + feature, mask)
    tl.store(Out + (pair if GATHER else row) * COLUMNS + column, values, mask)


@compilable
def moe_quantized_gate_up(
    x: Tensor, x_scales: Tensor | None,
    order: Tensor, offsets: Tensor, k: int,
    codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, columns: int, group_size: int,
    bias: Tensor | None, shrunk: Tensor | None, lora_b: Tensor | None, topk_weights: Tensor,
    interleaved: bool, alpha: float | None, limit: float | None, for_backward: bool, dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    """Return what `kernels.moe_gate_up` does, in `dtype`. With `x_scales`, x and the codes are FP8."""
    rows = order.shape[0]
    outputs = int(codes.shape[1])
    activations = x.new_empty(rows, outputs // 2, dtype=dtype)
    projected = x.new_empty(rows, outputs, dtype=dtype) if for_backward else None
    _launch_forward(
        x, x_scales, SortedPairs(order, offsets, k), FlatWeight(codes, scales, zeros, format, columns, group_size),
        (bias, shrunk, lora_b, topk_weights), activations, projected,
        GATED=True, INTERLEAVED=interleaved, ALPHA=alpha, LIMIT=limit, R=lora_rank(shrunk),
    )  # fmt: skip
    return [activations] if projected is None else [activations, projected]


@compilable
def moe_quantized_down(
    x: Tensor, x_scales: Tensor | None,
    order: Tensor, offsets: Tensor, k: int,
    codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, columns: int, group_size: int,
    bias: Tensor | None, shrunk: Tensor | None, lora_b: Tensor | None, topk_weights: Tensor, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Return what `kernels.moe_down` does, in `dtype`. With `x_scales`, x and the codes are FP8."""
    pair_outputs = x.new_empty(order.shape[0], codes.shape[1], dtype=dtype)
    _launch_forward(
        x, x_scales, SortedPairs(order, offsets, k), FlatWeight(codes, scales, zeros, format, columns, group_size),
        (bias, shrunk, lora_b, topk_weights), pair_outputs, None,
        GATED=False, INTERLEAVED=False, ALPHA=None, LIMIT=None, R=lora_rank(shrunk),
    )  # fmt: skip
    return pair_outputs


def _launch_forward(
    x: Tensor,
    x_scales: Tensor | None,
    pairs: SortedPairs,
    weight: FlatWeight,
    terms: tuple[Tensor | None, ...],
    out: Tensor,
    projected: Tensor | None,
    **constants: Any,
) -> None:
    """Launch either projection. `terms` are the bias, the adapter's shrunk input and its b, and the routing weights."""
    order, offsets, k = pairs
    outputs = int(weight.codes.shape[1])
    rows_per_expert = sizes.rows_per_expert(order.shape[0] // k, k, count_experts(offsets))
    if x_scales is None:
        tile = sizes.quantized_forward(rows_per_expert, weight.format, weight.columns)
        tile = sizes.fit_groups(tile, weight.columns, weight.group_size)
        # With fewer than 64 columns, Hopper would take other instructions, whose bits differ.
        tile = sizes.fit(tile, columns=max(outputs, 64), depth=max(weight.columns, 32), itemsize=out.itemsize)
    else:
        tile = sizes.fp8_forward(rows_per_expert)
    launch(
        _moe_quantized_forward, grouped_grid(order, offsets, outputs, tile),
        x, x_scales, order, offsets, weight.codes, weight.scales, weight.zeros, *terms, out, projected,
        **weight.constants(), **constants, TAIL_M=tile.tail_rows, **grouped_options(offsets, k, tile),
    )  # fmt: skip


@compilable
def moe_quantized_backward(
    grad: Tensor,
    order: Tensor, offsets: Tensor, k: int,
    codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, columns: int, group_size: int,
    grad_shrunk: Tensor | None, lora_a: Tensor | None, keep: Tensor | None, gather: bool,
) -> Tensor:  # fmt: skip
    """Return `grad[rows, N] @ weight + (grad_shrunk @ lora_a) * keep`, in the order of the pairs.

    With `gather`, the gradient has a row for each token, and the result is in the order of the rows.
    """
    weight = FlatWeight(codes, scales, zeros, format, columns, group_size)
    rows_per_expert = sizes.rows_per_expert(order.shape[0] // k, k, count_experts(offsets))
    tile = sizes.quantized_backward(rows_per_expert, columns, group_size)
    tile = sizes.fit(tile, columns=max(columns, 32), depth=int(codes.shape[1]), itemsize=grad.itemsize)
    out = grad.new_empty(order.shape[0], columns)
    launch(
        _moe_quantized_backward, grouped_grid(order, offsets, columns, tile),
        grad, order, offsets, codes, scales, zeros, grad_shrunk, lora_a, keep, out,
        **weight.constants(), R=lora_rank(grad_shrunk), GATHER=gather, **grouped_options(offsets, k, tile),
    )  # fmt: skip
    return out


@compilable
def moe_reorder(x: Tensor, order: Tensor, offsets: Tensor, k: int, input_order: Tensor, gather: bool) -> Tensor:
    """Return `x[rows, features]` as `[rows, columns]`, with each row in its expert's `input_order[E, columns]`.

    With `gather`, x has a row for each token, and the result one for each pair.
    """
    columns = int(input_order.shape[1])
    tile = sizes.reorder()
    out = x.new_empty(order.shape[0], columns)
    launch(
        _moe_reorder, grouped_grid(order, offsets, columns, tile),
        x, order, offsets, input_order, out,
        FEATURES=int(x.shape[1]), COLUMNS=columns, GATHER=gather, **grouped_options(offsets, k, tile),
    )  # fmt: skip
    return out
