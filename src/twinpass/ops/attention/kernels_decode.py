"""Attention for sequences with one query. `kernels.py` explains the constants.

A few sequences would not fill the GPU, so long ones are split along their keys (split-K, as in Flash-Decoding), and a
second kernel merges the parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch, prefetch
from . import sizes
from .batch import PagedBatch
from .kernels import (
    NO_SCORE,
    accumulate,
    capped_scores,
    load_kv_tile,
    load_sinks,
    padded_head_dim,
    score_factors,
    shape_constants,
    skip_padding,
)


@triton.jit
def _decode(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Out: tl.tensor, PartOut: tl.tensor, PartLse: tl.tensor,
    Pages: tl.tensor, Parts: tl.tensor, Sinks: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CAP_SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend one token's query heads that share a KV head to one part of its keys. The grid is `parts * KV_HEADS`.

    A whole sequence's result goes to `Out[T, q_heads, D]`. A part's result goes to its slot in
    `PartOut[slots, q_heads, D]` and `PartLse[slots, q_heads]`, and leaves any sinks to `_merge`.

    This is prefill's loop transposed, with the keys along the rows: a few queries would leave all warps but one idle.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    part = Parts + tl.program_id(0) // KV_HEADS * 5
    row = tl.load(part).to(tl.int64)
    pages = Pages + tl.load(part + 1)
    start_key = tl.load(part + 2)
    end_key = tl.load(part + 3)
    slot = tl.load(part + 4).to(tl.int64)
    if end_key > 0:
        window_start = None if WINDOW is None else start_key
        start_key = tl.multiple_of(start_key, BLOCK_N) if WINDOW is None else start_key // BLOCK_N * BLOCK_N
        keys = Keys + kv_head * (PAGE * D)
        values = Values + kv_head * (PAGE * D)
        if PDL and PAGE % BLOCK_N == 0 and D % 8 == 0:
            # While the previous kernel runs, threads 0 and 1 ask for the first tile of keys and of values.
            first_page = tl.load(pages + start_key // PAGE).to(tl.int64)
            tile_start = first_page * (KV_HEADS * PAGE * D) + start_key % PAGE * D
            tile_bytes = tl.minimum(end_key - start_key, BLOCK_N) * D * (Q.dtype.element_ty.primitive_bitwidth // 8)
            thread = tl.arange(0, 128)
            prefetch(tl.where(thread == 0, keys, values) + tile_start, tl.where(thread < 2, tile_bytes, 0))
        head_in_group = tl.arange(0, BLOCK_M)[None, :]
        channel = tl.arange(0, BLOCK_D)[:, None]
        q_offsets = ((row * KV_HEADS + kv_head) * GROUP + head_in_group) * D + channel
        q_mask = (head_in_group < GROUP) & (channel < D)

        join(PDL)
        q = tl.load(Q + q_offsets, q_mask, 0.0)
        numerator = tl.zeros([BLOCK_D, BLOCK_M], tl.float32)
        denominator = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)  # Its rows are all equal.
        head_max = tl.full([BLOCK_M], NO_SCORE, tl.float32)
        if Sinks is not None:
            heads = tl.arange(0, BLOCK_M)
            denominator += tl.where(slot < 0, 1.0, 0.0)
            head_max = tl.where(slot < 0, load_sinks(Sinks + kv_head * GROUP + heads, heads < GROUP), head_max)
        ones = tl.full([BLOCK_N, BLOCK_N], 1.0, q.dtype)
        for first_key in range(start_key, end_key, BLOCK_N):
            k, v = load_kv_tile(
                keys, values, pages, first_key, window_start, end_key, KV_HEADS, D, PAGE, BLOCK_N, BLOCK_D, True
            )
            score = capped_scores(k, q, CAP_SCALE)
            key = first_key + tl.arange(0, BLOCK_N)[:, None]
            visible = key < end_key if WINDOW is None else (key < end_key) & (key >= window_start)
            score = tl.where(visible, score, float("-inf"))
            new_max = tl.maximum(head_max, tl.max(score, 0) * scale)
            weights = tl.exp2(tl.fma(score, scale, -new_max[None, :])).to(q.dtype)
            rescale = tl.exp2(head_max - new_max)[None, :]
            numerator = accumulate(tl.trans(v), weights, numerator, rescale)
            denominator = accumulate(ones, weights, denominator, rescale)
            head_max = new_max
        weight_sum = tl.max(denominator, 0)[None, :]
        if slot < 0:
            tl.store(Out + q_offsets, numerator / weight_sum, q_mask)
        else:
            slot_row = (slot * KV_HEADS + kv_head) * GROUP + head_in_group
            tl.store(PartOut + slot_row * D + channel, numerator / weight_sum, q_mask)
            tl.store(PartLse + slot_row, head_max[None, :] + tl.log2(weight_sum), head_in_group < GROUP)
    else:
        skip_padding(PDL)


@triton.jit
def _merge(
    PartOut: tl.tensor, PartLse: tl.tensor, Out: tl.tensor, Merges: tl.tensor, Sinks: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, MAX_PARTS: tl.constexpr, BLOCK_D: tl.constexpr,
    HOLD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Average a sequence's `PartOut[slots, HEADS, D]` by their `PartLse[slots, HEADS]`, into `Out[T, HEADS, D]`.

    The grid is `(merges, HEADS)`.
    """
    merge_row = Merges + tl.program_id(0) * 3
    head = tl.program_id(1)
    row = tl.load(merge_row).to(tl.int64)
    first_slot = tl.load(merge_row + 1).to(tl.int64)
    part_count = tl.load(merge_row + 2)
    if part_count > 0:
        part = tl.arange(0, MAX_PARTS)[:, None]
        channel = tl.arange(0, BLOCK_D)[None, :]
        slot_row = (first_slot + part) * HEADS + head
        join(PDL, HOLD)
        part_lse = tl.load(PartLse + slot_row, part < part_count, float("-inf"))
        if Sinks is not None:
            sink = load_sinks(Sinks + head, True)
        part_out = tl.load(PartOut + slot_row * D + channel, (part < part_count) & (channel < D), 0.0)
        max_lse = tl.max(part_lse, 0, keep_dims=True)
        weights = tl.exp2(part_lse - max_lse)
        weight_sum = tl.sum(weights, 0, keep_dims=True)
        if Sinks is not None:  # If this overflows, the sink takes all the weight, and the result is rightly zero.
            weight_sum += tl.exp2(sink - max_lse)
        out = tl.sum(part_out * weights, 0, keep_dims=True) / weight_sum
        tl.store(Out + (row * HEADS + head) * D + channel, out, channel < D)
    else:
        skip_padding(PDL)


def decode(
    q: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    scale: float,
    out: Tensor,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Write to `out[T, q_heads, D]` the attention of those of the batch's sequences that have one query."""
    slots = len(batch.parts)
    if not slots:
        return
    q_heads, kv_heads, head_dim, _, dtype, _ = batch.geometry
    lone_token = len(q) == 1
    size = sizes.decode(q_heads // kv_heads, head_dim, dtype.itemsize, lone_token)
    part_out = q.new_empty(slots, q_heads, head_dim, dtype=torch.float32)
    part_lse = q.new_empty(slots, q_heads, dtype=torch.float32)
    softmax_scale, cap_scale = score_factors(scale, softcap)
    launch(
        _decode, (slots * kv_heads,),
        q, cache[0], cache[1], out, part_out, part_lse, batch.pages, batch.parts, sinks, softmax_scale,
        BLOCK_M=size.pairs, BLOCK_N=sizes.key_tile(dtype.itemsize), CAP_SCALE=cap_scale,
        **shape_constants(batch.geometry), num_warps=size.warps, num_stages=size.stages,
    )  # fmt: skip
    merge(part_out, part_lse, batch.merges, out, sinks)


def merge(partial: Tensor, weight: Tensor, merges: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
    """Merge the parts' results `partial[slots, heads, D]` into `out[T, heads, D]`, as the table `merges` says.

    `weight[slots, heads]` is each part's log-sum-exp, in base 2. Any `sinks[heads]` are in none of the parts.
    """
    tokens, heads, head_dim = out.shape
    hold_next_kernel = tokens == 1 and heads * head_dim > sizes.HOLD_ABOVE
    launch(
        _merge, (len(merges), heads),
        partial, weight, out, merges, sinks,
        HEADS=heads, D=head_dim, MAX_PARTS=sizes.MAX_PARTS, BLOCK_D=padded_head_dim(head_dim), HOLD=hold_next_kernel,
        num_warps=4,
    )  # fmt: skip
