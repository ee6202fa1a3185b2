"""The gradients of packed attention. Each sum has a fixed order, and none uses atomics.

As in FlashAttention, the probabilities are recomputed from each query's log-sum-exp, and a query's `delta` is the dot
of its output and that output's gradient. The gradient of a score is `probability * (grad_probability - delta)`.
`kernels.py` explains the constants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .batch import PackedBatch
from .kernels import LOG2_E, accumulate, load_kv_tile, scores, shape_constants, skip_padding

LN_2 = tl.constexpr(0.6931471805599453)  # It takes LOG2_E out of the kernels' scale again.


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `total[M, N] + a[M, K] @ b[K, N]`, with `a` first rounded to the dtype of `b`."""
    return accumulate(a.to(b.dtype), b, total, tl.full([1, 1], 1.0, tl.float32))


@triton.jit
def _queries_backward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, GradOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor, Out: tl.tensor,
    GradQ: tl.tensor, Tiles: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `GradQ[T, q_heads, D]`, and `Delta[T, q_heads]` for `_keys_backward`. The grid is `tiles * KV_HEADS`.

    A program takes BLOCK_M pairs that share a KV head, and goes through their keys BLOCK_N at a time.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    tile = Tiles + tl.program_id(0) // KV_HEADS * 5
    row = tl.load(tile).to(tl.int64)
    length = tl.load(tile + 1)
    first_pair = tl.load(tile + 4)
    if length == 0:
        skip_padding(PDL)
        return

    pair = first_pair + tl.arange(0, BLOCK_M)
    channel = tl.arange(0, BLOCK_D)[None, :]
    token = pair // GROUP
    head_row = ((row + token) * KV_HEADS + kv_head) * GROUP + pair % GROUP  # into Q seen as [T * q_heads, D]
    q_offsets = head_row[:, None] * D + channel
    q_mask = (token[:, None] < length) & (channel < D)

    # Every pair of the tile sees the keys before `diagonal`, so only the later ones need the causal mask.
    diagonal = first_pair // GROUP // BLOCK_N * BLOCK_N
    end_key = tl.minimum(length, (first_pair + BLOCK_M - 1) // GROUP + 1)
    key_bounds = 0, diagonal, end_key
    head_start = (row * KV_HEADS + kv_head) * D

    join(PDL)
    q = tl.load(Q + q_offsets, q_mask, 0.0)
    grad_out = tl.load(GradOut + q_offsets, q_mask, 0.0)
    grad_q = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    lse = tl.load(Lse + head_row, token < length, 0.0)
    delta = tl.sum(tl.load(Out + q_offsets, q_mask, 0.0).to(tl.float32) * grad_out.to(tl.float32), 1)
    tl.store(Delta + head_row, delta, token < length)
    for masked in tl.static_range(2):
        for first_key in range(key_bounds[masked], key_bounds[masked + 1], BLOCK_N):
            k, v = load_kv_tile(
                K + head_start, V + head_start, None, first_key, end_key, KV_HEADS, D, PAGE, BLOCK_N, BLOCK_D, masked
            )
            probabilities = tl.exp2(tl.fma(scores(q, tl.trans(k)), scale, -lse[:, None]))
            if masked:
                visible = first_key + tl.arange(0, BLOCK_N)[None, :] <= token[:, None]
                probabilities = tl.where(visible, probabilities, 0.0)
            grad_scores = probabilities * (scores(grad_out, tl.trans(v)) - delta[:, None])
            grad_q = add_product(grad_scores, k, grad_q)
    tl.store(GradQ + q_offsets, grad_q * (scale * LN_2), q_mask)


@triton.jit
def _keys_backward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, GradOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    GradK: tl.tensor, GradV: tl.tensor, Tiles: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `GradK` and `GradV` `[T, KV_HEADS, D]`. The grid is `tiles * KV_HEADS`.

    A program takes BLOCK_M keys of one head, and goes through the pairs from their position on, BLOCK_N at a time.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    tile = Tiles + tl.program_id(0) // KV_HEADS * 3
    row = tl.load(tile).to(tl.int64)
    length = tl.load(tile + 1)
    first_key = tl.load(tile + 2)
    if length == 0:
        skip_padding(PDL)
        return

    key = first_key + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    end_pair = length * GROUP
    kv_offsets = ((row + key) * KV_HEADS + kv_head) * D + channel
    kv_mask = (key < length) & (channel < D)

    # The pairs from `diagonal_end` on see every key of the tile, so only the earlier ones need the causal mask.
    start_pair = first_key * GROUP
    diagonal_end = tl.minimum(start_pair + (BLOCK_M * GROUP + BLOCK_N - 1) // BLOCK_N * BLOCK_N, end_pair)
    pair_bounds = start_pair, diagonal_end, end_pair

    join(PDL)
    k = tl.load(K + kv_offsets, kv_mask, 0.0)
    v = tl.load(V + kv_offsets, kv_mask, 0.0)
    grad_k = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    grad_v = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for unmasked in tl.static_range(2):
        for first_pair in range(pair_bounds[unmasked], pair_bounds[unmasked + 1], BLOCK_N):
            pair = first_pair + tl.arange(0, BLOCK_N)
            head_row = ((row + pair // GROUP) * KV_HEADS + kv_head) * GROUP + pair % GROUP
            q_offsets = head_row[:, None] * D + channel
            q_mask = (pair[:, None] < end_pair) & (channel < D)
            q = tl.load(Q + q_offsets, q_mask, 0.0)
            grad_out = tl.load(GradOut + q_offsets, q_mask, 0.0)
            lse = tl.load(Lse + head_row, pair < end_pair, 0.0)
            delta = tl.load(Delta + head_row, pair < end_pair, 0.0)
            probabilities = tl.exp2(tl.fma(scores(k, tl.trans(q)), scale, -lse[None, :]))
            if not unmasked:
                probabilities = tl.where(key <= pair[None, :] // GROUP, probabilities, 0.0)
            grad_v = add_product(probabilities, grad_out, grad_v)
            grad_scores = probabilities * (scores(v, tl.trans(grad_out)) - delta[None, :])
            grad_k = add_product(grad_scores, q, grad_k)
    tl.store(GradK + kv_offsets, grad_k * (scale * LN_2), kv_mask)
    tl.store(GradV + kv_offsets, grad_v, kv_mask)


def backward(
    q: Tensor, k: Tensor, v: Tensor, *, out: Tensor, lse: Tensor, grad_output: Tensor, batch: PackedBatch, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q[T, q_heads, D]` and of `k` and `v` `[T, kv_heads, D]`, which are all contiguous.

    `out` and `lse[T, q_heads]` are what the forward pass wrote, and `grad_output` is shaped like `out`.
    """
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    delta = torch.empty_like(lse)
    _, kv_heads, head_dim = k.shape
    constants = shape_constants(batch.geometry)
    query_tiles = batch.tables["query_tiles"]
    key_tiles = batch.tables["key_tiles"]

    size = sizes.queries_backward(head_dim, q.itemsize)
    launch(
        _queries_backward, (len(query_tiles) * kv_heads,),
        q, k, v, grad_output, lse, delta, out, grad_q, query_tiles, scale * LOG2_E,
        BLOCK_M=size.held_rows, BLOCK_N=size.loop_rows, **constants, num_warps=size.warps, num_stages=size.stages,
    )  # fmt: skip
    size = sizes.keys_backward(head_dim, q.itemsize)
    launch(
        _keys_backward, (len(key_tiles) * kv_heads,),
        q, k, v, grad_output, lse, delta, grad_k, grad_v, key_tiles, scale * LOG2_E,
        BLOCK_M=size.held_rows, BLOCK_N=size.loop_rows, **constants, num_warps=size.warps, num_stages=size.stages,
    )  # fmt: skip
    return grad_q, grad_k, grad_v
