"""Attention for sequences with one query."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import next_pow2
from ..kernels_launch import join, launch, prefetch, touch
from ..norm.kernels import inverse_rms
from . import sizes
from .batch import PagedBatch
from .kernels import LOG2_E, load_tile, shape_constants


@triton.jit
def _prefetch_tiles(
    Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor, start: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    thread = tl.arange(0, 128)
    first = start + thread // 2 * BN
    at = tl.load(Pages + first // PAGE, first < end, 0).to(tl.int64) * (KV_HEADS * PAGE * D) + first % PAGE * D
    size = tl.minimum(end - first, BN) * (D * Keys.dtype.element_ty.primitive_bitwidth // 8)
    prefetch(tl.where(thread % 2 == 0, Keys, Values) + at, size)


@triton.jit
def _load_pairs(Heads: tl.tensor, d: tl.tensor, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each channel, and the one that RoPE turns it with."""
    x, other = tl.load(Heads + d, d < D, 0.0), tl.load(Heads + (d + D // 2) % D, d < D, 0.0)
    return x.to(tl.float32), other.to(tl.float32)


@triton.jit
def _new_token(
    Q: tl.tensor, K: tl.tensor, Cos: tl.tensor, Sin: tl.tensor, QScale: tl.tensor, KScale: tl.tensor, eps: tl.tensor,
    GROUP: tl.constexpr, D: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A group's fp32 queries and, in every row, its rounded key, after QK-norm and RoPE. Both are `[BG, BD]`."""
    dtype: tl.constexpr = Q.dtype.element_ty
    g, d = tl.broadcast(tl.arange(0, BG)[:, None], tl.arange(0, BD)[None, :])
    q, q_other = _load_pairs(Q + tl.minimum(g, GROUP - 1) * D, d, D)
    k, k_other = _load_pairs(K, d, D)
    cos = tl.load(Cos + d % (D // 2), d < D, 0.0).to(tl.float32)
    sin = tl.load(Sin + d % (D // 2), d < D, 0.0).to(tl.float32) * tl.where(d < D // 2, -1.0, 1.0)
    if QScale is not None:
        q_scale, q_other_scale = _load_pairs(QScale, d, D)
        k_scale, k_other_scale = _load_pairs(KScale, d, D)
        q_unit, k_unit = inverse_rms(q, D, eps), inverse_rms(k, D, eps)
        q, q_other = (q * q_unit * q_scale).to(dtype), (q_other * q_unit * q_other_scale).to(dtype)
        k, k_other = (k * k_unit * k_scale).to(dtype), (k_other * k_unit * k_other_scale).to(dtype)
    return q * cos + q_other * sin, (k * cos + k_other * sin).to(dtype)


@triton.jit
def _decode(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Out: tl.tensor, Partial: tl.tensor, Weight: tl.tensor,
    Pages: tl.tensor, Parts: tl.tensor, scale: tl.tensor,
    Cos: tl.tensor, Sin: tl.tensor, QScale: tl.tensor, KScale: tl.tensor, eps: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token's query heads that share a KV head, over one part of the keys.

    This is prefill's loop transposed, with the keys along the rows: a few queries would leave all warps but one idle.
    Given `Cos`, `Q` is the raw projection of q, k and v. The last part then writes the token's key and value to the
    cache, and starts its softmax from them.
    """
    head, part = tl.program_id(0) % KV_HEADS, Parts + tl.program_id(0) // KV_HEADS * 6
    row, pages = tl.load(part).to(tl.int64), Pages + tl.load(part + 1)
    start, end, slot, length = tl.load(part + 2), tl.load(part + 3), tl.load(part + 4).to(tl.int64), tl.load(part + 5)
    if end > 0:  # the first part is never padding, so some program always joins
        start = tl.multiple_of(start, BN)
        keys, values = Keys + head * (PAGE * D), Values + head * (PAGE * D)
        if PDL and PAGE % BN == 0 and D % 8 == 0:
            _prefetch_tiles(keys, values, pages, start, tl.minimum(end, start + AHEAD * BN), KV_HEADS, D, PAGE, BN)
        g, d = tl.arange(0, BM)[None, :], tl.arange(0, BD)[:, None]
        at, inside = ((row * KV_HEADS + head) * GROUP + g) * D + d, (g < GROUP) & (d < D)
        acc, den, top = tl.zeros([BD, BM], tl.float32), tl.zeros([BN, BM], tl.float32), tl.full([BM], -1e30, tl.float32)
        if Cos is None:
            join(PDL)
            q = tl.load(Q + at, inside, 0.0)
        else:
            last, source = end == length, Q + row * (KV_HEADS * (GROUP + 2) * D)
            end = tl.minimum(end, length - 1)
            place = (tl.load(pages + end // PAGE).to(tl.int64) * (KV_HEADS * PAGE) + end % PAGE) * D
            new, cos, sin = source + (KV_HEADS * GROUP + head) * D, Cos + row * D, Sin + row * D
            if QScale is not None:
                touch(QScale + tl.arange(0, 16) * D // 16, PDL)
                touch(KScale + tl.arange(0, 16) * D // 16, PDL)
            join(PDL)
            new_v = tl.load(new + KV_HEADS * D + d, last & (d < D), 0.0)
            qs, ks = _new_token(source + head * (GROUP * D), new, cos, sin, QScale, KScale, eps, GROUP, D, BG, BD)
            copy, channel = tl.broadcast(tl.arange(0, BG)[:, None], tl.arange(0, BD)[None, :])
            tl.store(keys + place + channel, ks, last & (copy == 0) & (channel < D))
            tl.store(values + place + d, new_v, last & (d < D))
            own_score = tl.sum(qs.to(ks.dtype).to(tl.float32) * ks, 1)[None, :].broadcast_to(BM // BG, BG).reshape(BM)
            q = qs[None, :, :].broadcast_to(BM // BG, BG, BD).reshape(BM, BD).to(ks.dtype).trans()
            acc, den, top = acc + new_v, den + last.to(tl.float32), tl.where(last, own_score * scale, top)
        ones = tl.full([BN, BN], 1.0, q.dtype)
        for first in range(start, end, BN):
            k, v = load_tile(keys, values, pages, first, end, KV_HEADS, D, PAGE, BN, BD, True)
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


def decode(
    q: Tensor, cache: Tensor, batch: PagedBatch, scale: float, out: Tensor, cos: Tensor | None = None,
    sin: Tensor | None = None, q_weight: Tensor | None = None, k_weight: Tensor | None = None, eps: float = 0.0,
) -> None:  # fmt: skip
    """Given `cos`, `q` is the `qkv` of `rope_attention`."""
    (q_heads, kv_heads, dim, _, dtype), slots = batch.geometry, len(batch.parts)
    if not slots:
        return
    group, shape = q_heads // kv_heads, shape_constants(batch.geometry)
    tiles = sizes.decode(group, dim, dtype.itemsize)
    partial = q.new_empty(slots, q_heads, dim, dtype=torch.float32)
    weight = q.new_empty(slots, q_heads, dtype=torch.float32)
    launch(
        _decode, (slots * kv_heads,), q, cache[0], cache[1], out, partial, weight, batch.pages, batch.parts,
        scale * LOG2_E, cos, sin, q_weight, k_weight, eps, AHEAD=sizes.decode_ahead(len(batch.counts)),
        BG=max(4, next_pow2(group)), BM=tiles.rows, num_warps=tiles.warps, num_stages=tiles.stages, **shape,
    )  # fmt: skip
    launch(
        _merge, (len(batch.merges), q_heads), partial, weight, out, batch.merges,
        HEADS=q_heads, D=dim, BP=sizes.MAX_PARTS, BD=shape["BD"], num_warps=4,
    )  # fmt: skip
