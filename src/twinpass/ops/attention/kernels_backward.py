"""The gradients of packed attention. Each sum has a fixed order, and none uses atomics.

As in FlashAttention, the probabilities are recomputed from each query's log-sum-exp, and a query's `delta` is the dot
of its output and that output's gradient. The gradient of a score is `probability * (grad_probability - delta)`.
A soft cap multiplies that by the slope of its tanh. `kernels.py` explains the constants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes
from .batch import PackedBatch
from .kernels import (
    accumulate,
    bound_keys,
    capped_scores,
    find_share,
    is_visible,
    load_kv_tile,
    score_factors,
    scores,
    shape_constants,
    skip_padding,
)

LN_2 = tl.constexpr(0.6931471805599453)  # It takes LOG2_E out of the kernels' scale again.
DELTA_ROWS = 16  # for each program of `_deltas`


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `total[M, N] + a[M, K] @ b[K, N]`, with `a` first rounded to the dtype of `b`."""
    return accumulate(a.to(b.dtype), b, total, tl.full([1, 1], 1.0, tl.float32))


@triton.jit
def gradient_scale(scale: tl.tensor, CAP_SCALE: tl.constexpr) -> tl.tensor:
    """Return the model's own scale of the scores, by which the sums for the gradients of q and k are multiplied."""
    return scale * LN_2 if CAP_SCALE is None else scale * (LN_2 * CAP_SCALE)


@triton.jit
def _queries_backward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, GradOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor, Out: tl.tensor,
    GradQ: tl.tensor, Tiles: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CAP_SCALE: tl.constexpr, SHARES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `GradQ[T, q_heads, D]`, and `Delta[T, q_heads]` for `_keys_backward`.

    The grid is `tiles * KV_HEADS * SHARES`. A program takes BLOCK_M pairs that share a KV head, and goes through their
    keys BLOCK_N at a time.
    """
    table_row, kv_head, share = find_share(KV_HEADS, SHARES)
    tile = Tiles + table_row * 5
    row = tl.load(tile).to(tl.int64)
    count = tl.load(tile + 1)
    length = tl.load(tile + 2)
    key_row = tl.load(tile + 3).to(tl.int64)
    first_pair = tl.load(tile + 4) + share * BLOCK_M
    if first_pair >= count * GROUP:
        skip_padding(PDL)
        return

    pair = first_pair + tl.arange(0, BLOCK_M)
    channel = tl.arange(0, BLOCK_D)[None, :]
    token = pair // GROUP
    head_row = ((row + token) * KV_HEADS + kv_head) * GROUP + pair % GROUP  # into Q seen as [T * q_heads, D]
    q_offsets = head_row[:, None] * D + channel
    q_mask = (token[:, None] < count) & (channel < D)

    # The keys before `diagonal` precede every pair of the tile, so only the later ones need the causal mask.
    earlier_keys = length - count
    first_position = earlier_keys + first_pair // GROUP
    diagonal = first_position // BLOCK_N * BLOCK_N
    end_key = tl.minimum(length, earlier_keys + (first_pair + BLOCK_M - 1) // GROUP + 1)
    key_bounds, _ = bound_keys(first_position, diagonal, end_key, WINDOW, BLOCK_N)
    last_visible = earlier_keys + token[:, None]
    head_start = (key_row * KV_HEADS + kv_head) * D

    join(PDL)
    q = tl.load(Q + q_offsets, q_mask, 0.0)
    grad_out = tl.load(GradOut + q_offsets, q_mask, 0.0)
    grad_q = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    lse = tl.load(Lse + head_row, token < count, 0.0)
    delta = tl.sum(tl.load(Out + q_offsets, q_mask, 0.0).to(tl.float32) * grad_out.to(tl.float32), 1)
    tl.store(Delta + head_row, delta, token < count)
    for loop in tl.static_range(1 if WINDOW is None else 0, 3):
        for first_key in range(key_bounds[loop], key_bounds[loop + 1], BLOCK_N):
            k, v = load_kv_tile(
                K + head_start, V + head_start, None, first_key, None, end_key,
                KV_HEADS, D, PAGE, BLOCK_N, BLOCK_D, MASKED=loop != 1,
            )  # fmt: skip
            score = capped_scores(q, tl.trans(k), CAP_SCALE)
            probabilities = tl.exp2(tl.fma(score, scale, -lse[:, None]))
            if loop != 1:
                visible = is_visible(first_key + tl.arange(0, BLOCK_N)[None, :], last_visible, WINDOW)
                probabilities = tl.where(visible, probabilities, 0.0)
            if CAP_SCALE is not None:
                probabilities *= 1.0 - score * score
            grad_scores = probabilities * (scores(grad_out, tl.trans(v)) - delta[:, None])
            grad_q = add_product(grad_scores, k, grad_q)
    tl.store(GradQ + q_offsets, grad_q * gradient_scale(scale, CAP_SCALE), q_mask)


@triton.jit
def _keys_backward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, GradOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    GradK: tl.tensor, GradV: tl.tensor, Tiles: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CAP_SCALE: tl.constexpr, SHARES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `GradK` and `GradV` `[T, KV_HEADS, D]`. The grid is `tiles * KV_HEADS * SHARES`.

    A program takes BLOCK_M keys of one head, and goes through the pairs from their position on, BLOCK_N at a time.
    """
    table_row, kv_head, share = find_share(KV_HEADS, SHARES)
    tile = Tiles + table_row * 5
    row = tl.load(tile).to(tl.int64)
    count = tl.load(tile + 1)
    length = tl.load(tile + 2)
    key_row = tl.load(tile + 3).to(tl.int64)
    first_key = tl.load(tile + 4) + share * BLOCK_M
    if first_key >= length:
        skip_padding(PDL)
        return

    key = first_key + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    kv_offsets = ((key_row + key) * KV_HEADS + kv_head) * D + channel
    kv_mask = (key < length) & (channel < D)

    # A key's token is its place among the queries, which is negative if it precedes them all.
    key_token = key - (length - count)
    first_token = first_key - (length - count)
    start_pair = tl.maximum(first_token, 0) * GROUP
    end_pair = count * GROUP
    if WINDOW is not None:
        end_pair = tl.minimum(count, tl.maximum(first_token + BLOCK_M - 1 + WINDOW, 0)) * GROUP
    # The pairs from `diagonal_end` on follow every key of the tile, so only the earlier ones need the causal mask.
    diagonal_pairs = tl.maximum(first_token + BLOCK_M, 0) * GROUP - start_pair
    diagonal_end = tl.minimum(start_pair + tl.cdiv(diagonal_pairs, BLOCK_N) * BLOCK_N, end_pair)
    seeing_all_end = end_pair
    if WINDOW is not None:  # The windows of the pairs from here on may begin after the tile's first key.
        seeing_pairs = tl.minimum(tl.maximum(first_token + WINDOW, 0), count) * GROUP - start_pair
        seeing_all_end = tl.maximum(start_pair + seeing_pairs // BLOCK_N * BLOCK_N, diagonal_end)
    pair_bounds = start_pair, diagonal_end, seeing_all_end, end_pair

    join(PDL)
    k = tl.load(K + kv_offsets, kv_mask, 0.0)
    v = tl.load(V + kv_offsets, kv_mask, 0.0)
    grad_k = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    grad_v = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for loop in tl.static_range(2 if WINDOW is None else 3):
        for first_pair in range(pair_bounds[loop], pair_bounds[loop + 1], BLOCK_N):
            pair = first_pair + tl.arange(0, BLOCK_N)
            head_row = ((row + pair // GROUP) * KV_HEADS + kv_head) * GROUP + pair % GROUP
            q_offsets = head_row[:, None] * D + channel
            q_mask = (pair[:, None] < end_pair) & (channel < D)
            q = tl.load(Q + q_offsets, q_mask, 0.0)
            grad_out = tl.load(GradOut + q_offsets, q_mask, 0.0)
            lse = tl.load(Lse + head_row, pair < end_pair, 0.0)
            delta = tl.load(Delta + head_row, pair < end_pair, 0.0)
            score = capped_scores(k, tl.trans(q), CAP_SCALE)
            probabilities = tl.exp2(tl.fma(score, scale, -lse[None, :]))
            if loop != 1:
                probabilities = tl.where(is_visible(key_token, pair[None, :] // GROUP, WINDOW), probabilities, 0.0)
            grad_v = add_product(probabilities, grad_out, grad_v)
            if CAP_SCALE is not None:
                probabilities *= 1.0 - score * score
            grad_scores = probabilities * (scores(v, tl.trans(grad_out)) - delta[None, :])
            grad_k = add_product(grad_scores, q, grad_k)
    tl.store(GradK + kv_offsets, grad_k * gradient_scale(scale, CAP_SCALE), kv_mask)
    tl.store(GradV + kv_offsets, grad_v, kv_mask)


@triton.jit(do_not_specialize=["rows"])
def _deltas(
    Out: tl.tensor, GradOut: tl.tensor, Delta: tl.tensor, rows: tl.tensor,
    D: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write to `Delta[rows]` the dots of `Out` and `GradOut` `[rows, D]`. A program takes BLOCK_M rows."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offsets = row[:, None] * D + tl.arange(0, D)[None, :]
    join(PDL)
    out = tl.load(Out + offsets, row[:, None] < rows, 0.0).to(tl.float32)
    grad_out = tl.load(GradOut + offsets, row[:, None] < rows, 0.0).to(tl.float32)
    tl.store(Delta + row, tl.sum(out * grad_out, 1), row < rows)


def write_deltas(out: Tensor, grad_output: Tensor, delta: Tensor) -> None:
    """Write `delta[T, q_heads]` in a pass of its own, for contiguous tensors whose D is a power of two."""
    rows = delta.numel()
    grid = (ceil_div(rows, DELTA_ROWS),)
    launch(_deltas, grid, out, grad_output, delta, rows, D=out.shape[2], BLOCK_M=DELTA_ROWS, num_warps=4)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    batch: PackedBatch,
    scale: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of `q[T, q_heads, D]` and of `k` and `v` `[T, kv_heads, D]`, and `delta[T, q_heads]`.

    `out` and `lse[T, q_heads]` are what the forward pass wrote, `grad_output` is shaped like `out`, and all tensors are
    contiguous.
    """
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    delta = torch.empty_like(lse)
    _, kv_heads, head_dim = k.shape
    softmax_scale, cap_scale = score_factors(scale, softcap)
    constants = {**shape_constants(batch.geometry), "CAP_SCALE": cap_scale}
    query_tiles = batch.tables["query_tiles"]
    key_tiles = batch.tables["key_tiles"]
    tile_pairs, tile_keys = sizes.planned_backward_rows(head_dim, q.itemsize)

    size = sizes.queries_backward(head_dim, q.itemsize)
    shares = tile_pairs // size.held_rows
    launch(
        _queries_backward, (len(query_tiles) * kv_heads * shares,),
        q, k, v, grad_output, lse, delta, out, grad_q, query_tiles, softmax_scale, SHARES=shares,
        BLOCK_M=size.held_rows, BLOCK_N=size.loop_rows, **constants, num_warps=size.warps, num_stages=size.stages,
    )  # fmt: skip
    size = sizes.keys_backward(head_dim, q.itemsize)
    shares = tile_keys // size.held_rows
    launch(
        _keys_backward, (len(key_tiles) * kv_heads * shares,),
        q, k, v, grad_output, lse, delta, grad_k, grad_v, key_tiles, softmax_scale, SHARES=shares,
        BLOCK_M=size.held_rows, BLOCK_N=size.loop_rows, **constants, num_warps=size.warps, num_stages=size.stages,
    )  # fmt: skip
    return grad_q, grad_k, grad_v, delta
