"""The grouped products of rows with their experts' weights, and the sum over each token's pairs.

`passes.py` describes the pairs, the rows and the tensors, and `kernels_tiles.py` the grid. INNER is the intermediate
size I, and R is an adapter's rank. A product gathers its input while it loads it, so no sorted copy of x is made.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_tiles import (
    SortedPairs,
    add_product,
    expert_load,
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


@triton.jit
def _moe_lora_shrink(
    X: tl.tensor,  # input: [rows, K], or if GATHER, [T, K]
    Order: tl.tensor, Offsets: tl.tensor,
    Factor: tl.tensor,  # input: [E, R, K], or if TRANSPOSED, [E, K, R]
    Keep: tl.tensor, TokenScales: tl.tensor,  # inputs: [T, K] or None, and [T, R] or None
    Shrunk: tl.tensor,  # output: [rows, R]
    scale: tl.tensor,
    R: tl.constexpr, K: tl.constexpr, GATHER: tl.constexpr, TRANSPOSED: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply each row, after dropout, by its expert's factor, and scale the result."""
    column_blocks: tl.constexpr = (R + BLOCK_N - 1) // BLOCK_N
    join(PDL)
    expert, first_row, end_row = find_tile(Offsets, tl.program_id(0) // column_blocks, E, BLOCK_M)
    if first_row == end_row:
        return
    row, pair, row_mask = tile_rows(Order, first_row, end_row, BLOCK_M)
    token = pair // TOPK
    column = tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column_mask = in_bounds(column, R, BLOCK_N)
    Rows = X + (token if GATHER else row) * K
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if Keep is None:
        acc = add_product(acc, Rows, Factor, expert, column, column_mask, R, K, BLOCK_K, TRANSPOSED)
    else:
        acc = add_product(acc, Rows, Factor, expert, column, column_mask, R, K, BLOCK_K, TRANSPOSED, Keep + token * K)
    if TokenScales is not None:
        acc *= tl.load(TokenScales + token * R + column, column_mask, other=0.0).to(tl.float32)
    tl.store(Shrunk + row * R + column, acc * scale, row_mask & column_mask)


@triton.jit
def _moe_gate_up(
    X: tl.tensor,  # input: [T, H]
    Order: tl.tensor, Offsets: tl.tensor,
    Weight: tl.tensor,  # input: [E, 2 * INNER, H], or if TRANSPOSED, [E, H, 2 * INNER]
    Bias: tl.tensor,  # input: [E, 2 * INNER], or None
    Shrunk: tl.tensor, LoraB: tl.tensor,  # inputs: [rows, R] and [E, 2 * INNER, R], or None
    TopkWeights: tl.tensor,  # input: [T, TOPK]
    Activations: tl.tensor, Projected: tl.tensor,  # outputs: [rows, INNER], and [rows, 2 * INNER] or None
    H: tl.constexpr, INNER: tl.constexpr, R: tl.constexpr, TRANSPOSED: tl.constexpr, INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, TAIL_M: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Project each row's token to gate and up, and store their activation times the routing weight.

    If INTERLEAVED, the weight has gate and up in turn. `Projected` always gets all of gate and then all of up.
    """
    column_blocks: tl.constexpr = (2 * INNER + BLOCK_N - 1) // BLOCK_N
    join(PDL)
    expert, first_row, end_row = find_tile(Offsets, tl.program_id(0) // column_blocks, E, BLOCK_M)
    block = tl.program_id(0) % column_blocks
    if end_row - first_row > TAIL_M:
        _gate_up_tile(
            X, Order, Weight, Bias, Shrunk, LoraB, TopkWeights, Activations, Projected, expert, first_row, end_row,
            block, H, INNER, R, TRANSPOSED, INTERLEAVED, ALPHA, LIMIT, TOPK, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    elif TAIL_M > 0:  # noqa: SIM102 (this test is made at compile time)
        if end_row > first_row:
            _gate_up_tile(
                X, Order, Weight, Bias, Shrunk, LoraB, TopkWeights, Activations, Projected, expert, first_row, end_row,
                block, H, INNER, R, TRANSPOSED, INTERLEAVED, ALPHA, LIMIT, TOPK, TAIL_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip


@triton.jit
def _gate_up_tile(
    X: tl.tensor, Order: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Shrunk: tl.tensor, LoraB: tl.tensor,
    TopkWeights: tl.tensor, Activations: tl.tensor, Projected: tl.tensor,
    expert: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, block: tl.tensor,
    H: tl.constexpr, INNER: tl.constexpr, R: tl.constexpr, TRANSPOSED: tl.constexpr, INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, TOPK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one block of columns of one tile for `_moe_gate_up`."""
    row, pair, row_mask = tile_rows(Order, first_row, end_row, BLOCK_M)
    column, column_mask = gate_up_columns(block, tl.arange(0, BLOCK_N)[None, :], INNER, INTERLEAVED, BLOCK_N)
    routing_weights = load_routing_weights(TopkWeights, Order, first_row, end_row, BLOCK_M)
    acc = lora_expand(Shrunk, LoraB, None, row, None, expert, column, column_mask, 2 * INNER, R, TRANSPOSED=False)
    if Bias is not None:
        # Triton would fold a plain addition into the adapter's product at some ranks only, and that rounds otherwise.
        acc = tl.fma(tl.load(Bias + expert * (2 * INNER) + column, column_mask, other=0.0).to(tl.float32), 1.0, acc)
    Rows = X + pair // TOPK * H
    acc = add_product(acc, Rows, Weight, expert, column, column_mask, 2 * INNER, H, BLOCK_K, TRANSPOSED)
    store_activations(acc, routing_weights, Activations, Projected, row, row_mask, block, INNER, ALPHA, LIMIT, BLOCK_N)


@triton.jit
def _moe_product(
    X: tl.tensor,  # input: [rows, K], or if GATHER, [T, K]
    Order: tl.tensor, Offsets: tl.tensor,
    Weight: tl.tensor,  # input: [E, N, K], or if TRANSPOSED, [E, K, N]
    Bias: tl.tensor, TopkWeights: tl.tensor,  # inputs: [E, N] and [T, TOPK], or None
    Shrunk: tl.tensor, Factor: tl.tensor, Keep: tl.tensor,  # the adapter, as `lora_expand` takes it
    Out: tl.tensor,  # output: [pairs, N], or if GATHER, [rows, N]
    N: tl.constexpr, K: tl.constexpr, R: tl.constexpr, GATHER: tl.constexpr, TRANSPOSED: tl.constexpr,
    FACTOR_TRANSPOSED: tl.constexpr, TAIL_M: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply by each row's expert's weight and add the adapter's term: from rows to pairs, or from tokens to rows.

    The rows already carry their routing weights, so the bias is multiplied by them here.
    """
    column_blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    join(PDL)
    expert, first_row, end_row = find_tile(Offsets, tl.program_id(0) // column_blocks, E, BLOCK_M)
    block = tl.program_id(0) % column_blocks
    if end_row - first_row > TAIL_M:
        _product_tile(
            X, Order, Weight, Bias, TopkWeights, Shrunk, Factor, Keep, Out, expert, first_row, end_row, block,
            N, K, R, GATHER, TRANSPOSED, FACTOR_TRANSPOSED, TOPK, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    elif TAIL_M > 0:  # noqa: SIM102 (this test is made at compile time)
        if end_row > first_row:
            _product_tile(
                X, Order, Weight, Bias, TopkWeights, Shrunk, Factor, Keep, Out, expert, first_row, end_row, block,
                N, K, R, GATHER, TRANSPOSED, FACTOR_TRANSPOSED, TOPK, TAIL_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip


@triton.jit
def _product_tile(
    X: tl.tensor, Order: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, TopkWeights: tl.tensor,
    Shrunk: tl.tensor, Factor: tl.tensor, Keep: tl.tensor, Out: tl.tensor,
    expert: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, block: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, R: tl.constexpr, GATHER: tl.constexpr, TRANSPOSED: tl.constexpr,
    FACTOR_TRANSPOSED: tl.constexpr, TOPK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one block of columns of one tile for `_moe_product`."""
    row, pair, row_mask = tile_rows(Order, first_row, end_row, BLOCK_M)
    token = pair // TOPK
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column_mask = in_bounds(column, N, BLOCK_N)
    acc = lora_expand(Shrunk, Factor, Keep, row, token, expert, column, column_mask, N, R, FACTOR_TRANSPOSED)
    if Bias is not None:
        bias = tl.load(Bias + expert * N + column, column_mask, other=0.0).to(tl.float32)
        acc = tl.fma(load_routing_weights(TopkWeights, Order, first_row, end_row, BLOCK_M), bias, acc)
    Rows = X + (token if GATHER else row) * K
    acc = add_product(acc, Rows, Weight, expert, column, column_mask, N, K, BLOCK_K, TRANSPOSED)
    tl.store(Out + (row if GATHER else pair) * N + column, acc, row_mask & column_mask)


@triton.jit
def _dot_with_biases(
    Vector: tl.tensor, Bias: tl.tensor, experts: tl.tensor,  # [H], [E, H] and [choices, 1]
    E: tl.constexpr, H: tl.constexpr, ELEMENTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the vector's products `[choices, 1]` with the biases of these experts, in tiles of about ELEMENTS."""
    block: tl.constexpr = max(ELEMENTS // experts.shape[0], 16)
    terms = tl.zeros([experts.shape[0], block], tl.float32)
    for first_column in tl.range(0, H, block, loop_unroll_factor=3):
        column = first_column + tl.arange(0, block)[None, :]
        bias = tl.load(Bias + experts * H + column, (column < H) & (experts >= 0) & (experts < E), other=0.0)
        terms += tl.load(Vector + column, column < H, other=0.0).to(tl.float32) * bias
    return tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _moe_combine(
    TopkIds: tl.tensor,  # input: [T, TOPK]
    PairValues: tl.tensor, TokenSums: tl.tensor,  # the input [pairs, H] and the output [T, H], or None
    Partials: tl.tensor, PairSums: tl.tensor,  # the input [pairs, PARTS] and the output [T, TOPK], or None
    GradOutput: tl.tensor, DownBias: tl.tensor,  # inputs: [T, H] and [E, H], or None
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum `PairValues` over each token's pairs, and `Partials` over each pair's parts.

    With a `DownBias`, each pair's sum also gets the product of its expert's bias with its token's `GradOutput`. The
    grid is (T, blocks of H). Nothing was written for a pair without an expert, so its loads are masked.
    """
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    if PairValues is not None:
        total = tl.zeros([BLOCK], tl.float32)
        for choice in tl.static_range(TOPK):
            expert = tl.load(TopkIds + token * TOPK + choice)
            Values = PairValues + (token * TOPK + choice) * H + column
            total += tl.load(Values, (column < H) & (expert >= 0) & (expert < E), other=0.0)
        tl.store(TokenSums + token * H + column, total, column < H)
    if Partials is not None:
        choices = tl.arange(0, triton.next_power_of_2(TOPK))[:, None]
        part = tl.arange(0, triton.next_power_of_2(PARTS))[None, :]
        pair = token * TOPK + choices
        pair_mask = (choices < TOPK) & (tl.program_id(1) == 0)  # the token's first program does all of this
        experts = tl.load(TopkIds + pair, pair_mask, other=-1)
        partials = tl.load(Partials + pair * PARTS + part, (part < PARTS) & (experts >= 0) & (experts < E), other=0.0)
        pair_sums = tl.sum(partials, 1, keep_dims=True)
        if DownBias is not None:  # noqa: SIM102 (this test is made at compile time)
            if tl.program_id(1) == 0:
                pair_sums += _dot_with_biases(GradOutput + token * H, DownBias, experts, E, H, BLOCK)
        tl.store(PairSums + pair, pair_sums, pair_mask)


def lora_shrink(
    x: Tensor,
    pairs: SortedPairs,
    factor: Tensor,
    *,
    gather: bool = False,
    transposed: bool = False,
    keep: Tensor | None = None,
    token_scales: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Return `((x * keep) @ factor.T) * token_scales * scale` as `[rows, r]`, with each row's own expert's factor.

    x is `[rows, K]`, or with `gather`, `[T, K]`. The factor is an adapter's `a[E, r, K]`. With `transposed` it is
    `b[E, K, r]`, for the backward pass. `keep` is `[T, K]`, and `token_scales` is `[T, r]`.
    """
    return moe_lora_shrink(x, *pairs, factor, gather, transposed, keep, token_scales, scale)


@compilable
def moe_lora_shrink(
    x: Tensor,
    order: Tensor,
    offsets: Tensor,
    k: int,
    factor: Tensor,
    gather: bool,
    transposed: bool,
    keep: Tensor | None,
    token_scales: Tensor | None,
    scale: float,
) -> Tensor:
    """Launch the kernel of `lora_shrink`. A launcher takes no keywords, so call that function instead."""
    rank = int(factor.shape[2 if transposed else 1])
    depth = int(x.shape[1])
    load = expert_load(order, offsets, k)
    tile = sizes.fit(sizes.lora_shrink(load), columns=rank, depth=depth, itemsize=x.itemsize)
    shrunk = x.new_empty(order.shape[0], rank)
    launch(
        _moe_lora_shrink, grouped_grid(order, offsets, rank, tile),
        x, order, offsets, factor, keep, token_scales, shrunk, scale,
        R=rank, K=depth, GATHER=gather, TRANSPOSED=transposed, **grouped_options(offsets, k, tile),
    )  # fmt: skip
    return shrunk


@compilable
def moe_gate_up(
    x: Tensor,
    order: Tensor,
    offsets: Tensor,
    k: int,
    gate_up: Tensor,
    bias: Tensor | None,
    shrunk: Tensor | None,
    lora_b: Tensor | None,
    topk_weights: Tensor,
    transposed: bool,
    alpha: float | None,
    limit: float | None,
    for_backward: bool,
    interleaved: bool = False,
) -> list[Tensor]:
    """Return `activations[rows, I]` for the tokens `x[T, H]`, and with `for_backward`, `projected[rows, 2 * I]`.

    Gate and up alternate in a `transposed` weight, and with `interleaved` they do in one that is not transposed.
    """
    rows = order.shape[0]
    columns = int(gate_up.shape[2 if transposed else 1])
    hidden_size = int(x.shape[1])
    intermediate_size = columns // 2
    load = expert_load(order, offsets, k)
    tile = sizes.fit(sizes.product(load), columns=columns, depth=hidden_size, itemsize=x.itemsize)
    activations = x.new_empty(rows, intermediate_size)
    projected = x.new_empty(rows, columns) if for_backward else None
    launch(
        _moe_gate_up, grouped_grid(order, offsets, columns, tile),
        x, order, offsets, gate_up, bias, shrunk, lora_b, topk_weights, activations, projected,
        H=hidden_size, INNER=intermediate_size, R=lora_rank(shrunk), ALPHA=alpha, LIMIT=limit,
        TRANSPOSED=transposed, INTERLEAVED=transposed or interleaved,
        TAIL_M=tile.tail_rows, **grouped_options(offsets, k, tile),
    )  # fmt: skip
    return [activations] if projected is None else [activations, projected]


@compilable
def moe_down(
    activations: Tensor,
    order: Tensor,
    offsets: Tensor,
    k: int,
    down: Tensor,
    bias: Tensor | None,
    shrunk: Tensor | None,
    lora_b: Tensor | None,
    topk_weights: Tensor,
    transposed: bool,
) -> Tensor:
    """Return the down projection of `activations[rows, I]`, in the order of the pairs: `[pairs, H]`."""
    pairs = SortedPairs(order, offsets, k)
    return _launch_product(
        activations, pairs, down, shrunk, lora_b,
        backward=False, transposed=transposed, bias=bias, topk_weights=None if bias is None else topk_weights,
    )  # fmt: skip


@compilable
def moe_down_backward(
    grad_output: Tensor,
    order: Tensor,
    offsets: Tensor,
    k: int,
    down: Tensor,
    grad_shrunk: Tensor | None,
    lora_a: Tensor | None,
    keep: Tensor | None,
    transposed: bool,
) -> Tensor:
    """Return the gradient `[rows, I]` of the activations, given that of the output `[T, H]`."""
    pairs = SortedPairs(order, offsets, k)
    return _launch_product(
        grad_output, pairs, down, grad_shrunk, lora_a, backward=True, transposed=transposed, keep=keep, gather=True
    )


@compilable
def moe_x_backward(
    grad_projected: Tensor,
    order: Tensor,
    offsets: Tensor,
    k: int,
    gate_up: Tensor,
    grad_shrunk: Tensor | None,
    lora_a: Tensor | None,
    keep: Tensor | None,
    transposed: bool,
) -> Tensor:
    """Return each pair's term `[pairs, H]` of the gradient of x, given the gradient `[rows, 2 * I]` of gate and up."""
    pairs = SortedPairs(order, offsets, k)
    return _launch_product(
        grad_projected, pairs, gate_up, grad_shrunk, lora_a, backward=True, transposed=transposed, keep=keep
    )


def _launch_product(
    rows: Tensor,
    pairs: SortedPairs,
    weight: Tensor,
    shrunk: Tensor | None,
    factor: Tensor | None,
    *,
    backward: bool,
    transposed: bool,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    keep: Tensor | None = None,
    gather: bool = False,
) -> Tensor:
    """Return `rows @ weight.T + (shrunk @ factor.T) * keep` by pair, or with `backward`, the same without `.T`.

    With `transposed`, it is the weight's transpose that is given. A bias is added times the pairs' `topk_weights`. With
    `gather`, the input has a row for each token, and the result is in the order of the rows.
    """
    order, offsets, k = pairs
    has_depth_first = backward != transposed
    columns = int(weight.shape[2 if has_depth_first else 1])
    depth = int(rows.shape[1])
    load = expert_load(order, offsets, k)
    tile = sizes.fit(sizes.product(load), columns=columns, depth=depth, itemsize=rows.itemsize)
    out = rows.new_empty(order.shape[0], columns)
    launch(
        _moe_product, grouped_grid(order, offsets, columns, tile),
        rows, order, offsets, weight, bias, topk_weights, shrunk, factor, keep, out,
        N=columns, K=depth, R=lora_rank(shrunk), GATHER=gather, TRANSPOSED=has_depth_first, FACTOR_TRANSPOSED=backward,
        TAIL_M=tile.tail_rows, **grouped_options(offsets, k, tile),
    )  # fmt: skip
    return out


def sum_over_experts(pair_values: Tensor, topk_ids: Tensor, experts: int) -> Tensor:
    """Return `[T, H]`: the sum of `pair_values[pairs, H]` over each token's pairs that have one of the experts."""
    partials = grad_output = down_bias = None
    (sums,) = moe_combine(pair_values, partials, topk_ids, experts, grad_output, down_bias)
    return sums


@compilable
def moe_combine(
    pair_values: Tensor | None,
    partials: Tensor | None,
    topk_ids: Tensor,
    experts: int,
    grad_output: Tensor | None,
    down_bias: Tensor | None,
) -> list[Tensor]:
    """Return a sum for each input that is given: `[T, H]` of `pair_values[pairs, H]`, `[T, k]` of `partials[pairs, *]`.

    The backward pass uses the second for the gradient of the routing weights. If the experts have a `down_bias[E, H]`,
    that gradient also has the bias's product with `grad_output[T, H]`.
    """
    tokens = topk_ids.shape[0]
    k = int(topk_ids.shape[1])
    width = 1 if down_bias is None else int(down_bias.shape[1])
    token_sums = None
    if pair_values is not None:
        width = int(pair_values.shape[1])
        token_sums = pair_values.new_empty(tokens, width)
    parts = 0
    pair_sums = None
    if partials is not None:
        parts = int(partials.shape[1])
        pair_sums = partials.new_empty(tokens, k, dtype=torch.float32)
    block = min(next_pow2(width), 2048)
    launch(
        _moe_combine, (tokens, ceil_div(width, block)),
        topk_ids, pair_values, token_sums, partials, pair_sums, grad_output, down_bias,
        E=experts, TOPK=k, H=width, PARTS=parts, BLOCK=block, num_warps=max(block // 256, 1),
    )  # fmt: skip
    return [sums for sums in (token_sums, pair_sums) if sums is not None]
