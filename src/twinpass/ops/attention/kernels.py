import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import next_pow2
from ..kernels_launch import join, launch, prefetch
from . import sizes
from .batch import PagedBatch


@triton.jit
def _load_tile(
    Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor, first: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One head's keys and values `[BN, BD]` from position `first`. If masked, zeros from `end` on."""
    j, d = tl.arange(0, BN), tl.arange(0, BD)[None, :]
    key = first + j
    if PAGE % BN == 0:
        start = tl.load(Pages + first // PAGE).to(tl.int64) * (KV_HEADS * PAGE * D) + first % PAGE * D
        keys, values, at = Keys + start, Values + start, j[:, None] * D + d
    else:
        page = tl.load(Pages + key // PAGE, key < end, 0).to(tl.int64)
        keys, values, at = Keys, Values, (page * (KV_HEADS * PAGE) + key % PAGE)[:, None] * D + d
    if MASKED or D < BD:
        inside = (key[:, None] < end) & (d < D)
        k, v = tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0)
    else:
        k, v = tl.load(keys + at), tl.load(values + at)
    return k, v


@triton.jit
def _attend(
    acc: tl.tensor, den: tl.tensor, top: tl.tensor, q: tl.tensor, last: tl.tensor,
    Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor, start: tl.tensor, end: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Online softmax, in base 2, over keys `start` to `end` of one head. Row r sees the keys up to `last[r]`.

    A row's bits depend on BN alone: the denominator is summed by a dot with ones, whose order is fixed, and masked
    and unmasked tiles share one formula.
    """
    ones = tl.full([BN, 16], 1.0, q.dtype)
    for first in range(start, end, BN):
        k, v = _load_tile(Keys, Values, Pages, first, end, KV_HEADS, D, PAGE, BN, BD, MASKED)
        score = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            score = tl.where(first + tl.arange(0, BN)[None, :] <= last, score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * scale)
        p = tl.exp2(tl.fma(score, scale, -new_top[:, None])).to(q.dtype)
        shrink = tl.exp2(top - new_top)[:, None]
        acc = tl.dot(p, v, acc * shrink, input_precision="ieee")
        den = tl.dot(p, ones, den * shrink, input_precision="ieee")
        top = new_top
    return acc, den, top


@triton.jit
def _prefill(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Out: tl.tensor, Pages: tl.tensor, Tiles: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BM (token, query head) pairs that share a KV head, so no group size wastes rows."""
    head, tile = tl.program_id(0) % KV_HEADS, Tiles + tl.program_id(0) // KV_HEADS * 5
    row, count, length = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    pages, first_pair = Pages + tl.load(tile + 3), tl.load(tile + 4)
    pair, d = first_pair + tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
    token = pair // GROUP
    at, inside = (((row + token) * KV_HEADS + head) * GROUP + pair % GROUP) * D + d, (token < count) & (d < D)
    past = length - count
    diagonal = (past + first_pair // GROUP) // BN * BN
    end = tl.minimum(length, past + (first_pair + BM - 1) // GROUP + 1)
    keys, values = Keys + head * (PAGE * D), Values + head * (PAGE * D)
    join(PDL)
    q = tl.load(Q + at, inside, 0.0)
    acc, den, top = tl.zeros([BM, BD], tl.float32), tl.zeros([BM, 16], tl.float32), tl.full([BM], -1e30, tl.float32)
    acc, den, top = _attend(
        acc, den, top, q, past + token, keys, values, pages, 0, diagonal, scale, KV_HEADS, D, PAGE, BN, BD, False
    )
    acc, den, top = _attend(
        acc, den, top, q, past + token, keys, values, pages, diagonal, end, scale, KV_HEADS, D, PAGE, BN, BD, True
    )
    tl.store(Out + at, acc / tl.max(den, 1)[:, None], inside)


@triton.jit
def _decode(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Out: tl.tensor, Partial: tl.tensor, Weight: tl.tensor,
    Pages: tl.tensor, Parts: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token's query heads that share a KV head, over one part of the keys.

    This is `_attend` transposed, with the keys along the rows: a few queries would leave all warps but one idle.
    """
    head, part = tl.program_id(0) % KV_HEADS, Parts + tl.program_id(0) // KV_HEADS * 5
    row, pages = tl.load(part).to(tl.int64), Pages + tl.load(part + 1)
    start, end, slot = tl.load(part + 2), tl.load(part + 3), tl.load(part + 4).to(tl.int64)
    if end > 0:  # the first part is never padding, so some program always joins
        start = tl.multiple_of(start, BN)
        keys, values = Keys + head * (PAGE * D), Values + head * (PAGE * D)
        if PDL and PAGE % BN == 0:
            ahead = tl.load(pages + start // PAGE).to(tl.int64) * (KV_HEADS * PAGE * D) + start % PAGE * D
            size = tl.minimum(end - start, BN) * (D * Q.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
            prefetch(keys + ahead, size)
            prefetch(values + ahead, size)
        g, d = tl.arange(0, BM)[None, :], tl.arange(0, BD)[:, None]
        at, inside = ((row * KV_HEADS + head) * GROUP + g) * D + d, (g < GROUP) & (d < D)
        join(PDL)
        q = tl.load(Q + at, inside, 0.0)
        acc, den, top = tl.zeros([BD, BM], tl.float32), tl.zeros([BN, BM], tl.float32), tl.full([BM], -1e30, tl.float32)
        ones = tl.full([BN, BN], 1.0, q.dtype)
        for first in range(start, end, BN):
            k, v = _load_tile(keys, values, pages, first, end, KV_HEADS, D, PAGE, BN, BD, True)
            score = tl.dot(k, q, input_precision="ieee")
            score = tl.where(first + tl.arange(0, BN)[:, None] < end, score, float("-inf"))
            new_top = tl.maximum(top, tl.max(score, 0) * scale)
            p = tl.exp2(tl.fma(score, scale, -new_top[None, :])).to(q.dtype)
            shrink = tl.exp2(top - new_top)[None, :]
            acc = tl.dot(tl.trans(v), p, acc * shrink, input_precision="ieee")
            den = tl.dot(ones, p, den * shrink, input_precision="ieee")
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
    HEADS: tl.constexpr, D: tl.constexpr, BP: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Combine one head's partial results by their log-sum-exp."""
    merge, head = Merges + tl.program_id(0) * 3, tl.program_id(1)
    row, first, parts = tl.load(merge).to(tl.int64), tl.load(merge + 1).to(tl.int64), tl.load(merge + 2)
    if parts > 0:
        p, d = tl.arange(0, BP)[:, None], tl.arange(0, BD)[None, :]
        own = (first + p) * HEADS + head
        join(PDL)
        weight = tl.load(Weight + own, p < parts, float("-inf"))
        partial = tl.load(Partial + own * D + d, (p < parts) & (d < D), 0.0)
        weight = tl.exp2(weight - tl.max(weight, 0, keep_dims=True))
        out = tl.sum(partial * weight, 0, keep_dims=True) / tl.sum(weight, 0, keep_dims=True)
        tl.store(Out + (row * HEADS + head) * D + d, out, d < D)
    elif tl.program_id(0) == 0:
        join(PDL)  # the next kernel waits for this one alone, so this one must outlast its predecessor


def paged_attention(q: Tensor, cache: Tensor, batch: PagedBatch, scale: float) -> Tensor:
    q_heads, kv_heads, dim, block_size, dtype = batch.geometry
    group, out, (keys, values) = q_heads // kv_heads, torch.empty_like(q), cache
    scale *= math.log2(math.e)
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "D": dim, "PAGE": block_size}
    shape |= {"BN": sizes.key_tile(dtype.itemsize), "BD": max(16, next_pow2(dim))}

    tiles = sizes.prefill(dim, dtype.itemsize)
    launch(
        _prefill, (len(batch.tiles) * kv_heads,), q, keys, values, out, batch.pages, batch.tiles, scale,
        BM=tiles.rows, num_warps=tiles.warps, num_stages=tiles.stages, **shape,
    )  # fmt: skip
    if slots := len(batch.parts):
        tiles = sizes.decode(group, dim, dtype.itemsize)
        partial = q.new_empty(slots, q_heads, dim, dtype=torch.float32)
        weight = q.new_empty(slots, q_heads, dtype=torch.float32)
        launch(
            _decode, (slots * kv_heads,), q, keys, values, out, partial, weight, batch.pages, batch.parts, scale,
            BM=tiles.rows, num_warps=tiles.warps, num_stages=tiles.stages, **shape,
        )  # fmt: skip
        launch(
            _merge, (len(batch.merges), q_heads), partial, weight, out, batch.merges,
            HEADS=q_heads, D=dim, BP=sizes.MAX_PARTS, BD=shape["BD"], num_warps=4,
        )  # fmt: skip
    return out
