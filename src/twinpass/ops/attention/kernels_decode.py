"""Attention for sequences with one query."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import next_pow2
from ..runtime.launch import join, launch, prefetch
from . import sizes
from .batch import PagedBatch
from .kernels import LOG2_E, accumulate, load_tile, scores, shape_constants


@triton.jit
def _decode(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Out: tl.tensor, Partial: tl.tensor, Weight: tl.tensor,
    Pages: tl.tensor, Parts: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token's query heads that share a KV head, over one part of the keys.

    This is prefill's loop transposed, with the keys along the rows: a few queries would leave all warps but one idle.
    """
    head, part = tl.program_id(0) % KV_HEADS, Parts + tl.program_id(0) // KV_HEADS * 5
    row, pages = tl.load(part).to(tl.int64), Pages + tl.load(part + 1)
    start, end, slot = tl.load(part + 2), tl.load(part + 3), tl.load(part + 4).to(tl.int64)
    if end > 0:  # the first part is never padding, so some program always joins
        start = tl.multiple_of(start, BN)
        keys, values = Keys + head * (PAGE * D), Values + head * (PAGE * D)
        if PDL and PAGE % BN == 0 and D % 8 == 0:
            ahead = tl.load(pages + start // PAGE).to(tl.int64) * (KV_HEADS * PAGE * D) + start % PAGE * D
            size = tl.minimum(end - start, BN) * D * (Q.dtype.element_ty.primitive_bitwidth // 8)
            thread = tl.arange(0, 128)
            prefetch(tl.where(thread == 0, keys, values) + ahead, tl.where(thread < 2, size, 0))
        g, d = tl.arange(0, BM)[None, :], tl.arange(0, BD)[:, None]
        at, inside = ((row * KV_HEADS + head) * GROUP + g) * D + d, (g < GROUP) & (d < D)
        join(PDL)
        q = tl.load(Q + at, inside, 0.0)
        acc, den, top = tl.zeros([BD, BM], tl.float32), tl.zeros([BN, BM], tl.float32), tl.full([BM], -1e30, tl.float32)
        ones = tl.full([BN, BN], 1.0, q.dtype)
        for first in range(start, end, BN):
            k, v = load_tile(keys, values, pages, first, end, KV_HEADS, D, PAGE, BN, BD, True)
            score = scores(k, q)
            score = tl.where(first + tl.arange(0, BN)[:, None] < end, score, float("-inf"))
            new_top = tl.maximum(top, tl.max(score, 0) * scale)
            p = tl.exp2(tl.fma(score, scale, -new_top[None, :])).to(q.dtype)
            shrink = tl.exp2(top - new_top)[None, :]
            acc = accumulate(tl.trans(v), p, acc, shrink)
            den = accumulate(ones, p, den, shrink)
            top = new_top
        total = tl.max(den, 0)[None, :]
        if slot < 0:
            tl.store(Out + at, acc / total, inside)
        else:
            own = (slot * KV_HEADS + head) * GROUP + g
            tl.store(Partial + own * D + d, acc / total, inside)
            tl.store(Weight + own, top[None, :] + tl.log2(total), g < GROUP)


@triton.jit
def _merge(
    Partial: tl.tensor, Weight: tl.tensor, Out: tl.tensor, Merges: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, BP: tl.constexpr, BD: tl.constexpr, HOLD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Combine one head's partial results by their log-sum-exp."""
    merge, head = Merges + tl.program_id(0) * 3, tl.program_id(1)
    row, first, parts = tl.load(merge).to(tl.int64), tl.load(merge + 1).to(tl.int64), tl.load(merge + 2)
    if parts > 0:
        p, d = tl.arange(0, BP)[:, None], tl.arange(0, BD)[None, :]
        own = (first + p) * HEADS + head
        join(PDL, HOLD)
        weight = tl.load(Weight + own, p < parts, float("-inf"))
        partial = tl.load(Partial + own * D + d, (p < parts) & (d < D), 0.0)
        weight = tl.exp2(weight - tl.max(weight, 0, keep_dims=True))
        out = tl.sum(partial * weight, 0, keep_dims=True) / tl.sum(weight, 0, keep_dims=True)
        tl.store(Out + (row * HEADS + head) * D + d, out, d < D)
    elif tl.program_id(0) == 0:
        join(PDL)  # the next kernel waits for this one alone, so this one must outlast its predecessor


def decode(q: Tensor, cache: Tensor, batch: PagedBatch, scale: float, out: Tensor) -> None:
    (q_heads, kv_heads, dim, _, dtype), slots = batch.geometry, len(batch.parts)
    if not slots:
        return
    shape, alone = shape_constants(batch.geometry), len(q) == 1
    tiles = sizes.decode(q_heads // kv_heads, dim, dtype.itemsize, alone)
    partial = q.new_empty(slots, q_heads, dim, dtype=torch.float32)
    weight = q.new_empty(slots, q_heads, dtype=torch.float32)
    launch(
        _decode, (slots * kv_heads,), q, cache[0], cache[1], out, partial, weight, batch.pages, batch.parts,
        scale * LOG2_E, BM=tiles.rows, num_warps=tiles.warps, num_stages=tiles.stages, **shape,
    )  # fmt: skip
    merge(partial, weight, batch.merges, out)


def merge(partial: Tensor, weight: Tensor, merges: Tensor, out: Tensor) -> None:
    rows, heads, dim = out.shape
    launch(
        _merge, (len(merges), heads), partial, weight, out, merges, HEADS=heads, D=dim, BP=sizes.MAX_PARTS,
        BD=max(16, next_pow2(dim)), HOLD=rows == 1 and heads * dim > sizes.HOLD_ABOVE, num_warps=4,
    )  # fmt: skip
