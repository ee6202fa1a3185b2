"""Attention for sequences with several queries."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .batch import AttentionShape
from .kernels import LOG2_E, accumulate, load_tile, scores, shape_constants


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
        k, v = load_tile(Keys, Values, Pages, first, end, KV_HEADS, D, PAGE, BN, BD, MASKED)
        score = scores(q, tl.trans(k))
        if MASKED:
            score = tl.where(first + tl.arange(0, BN)[None, :] <= last, score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * scale)
        p = tl.exp2(tl.fma(score, scale, -new_top[:, None])).to(q.dtype)
        shrink = tl.exp2(top - new_top)[:, None]
        acc = accumulate(p, v, acc, shrink)
        den = accumulate(p, ones, den, shrink)
        top = new_top
    return acc, den, top


@triton.jit
def _prefill(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Out: tl.tensor, Pages: tl.tensor, Tiles: tl.tensor,
    Sums: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, RESUMES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BM (token, query head) pairs that share a KV head, so no group size wastes rows.

    `Sums` takes each pair's log-sum-exp, in base 2. With RESUMES the keys may end before the queries do, and the
    softmax goes on from what `Out` and `Sums` hold.
    """
    head, tile = tl.program_id(0) % KV_HEADS, Tiles + tl.program_id(0) // KV_HEADS * (6 if RESUMES else 5)
    row, count, length = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    pages, first_pair = None if Pages is None else Pages + tl.load(tile + 3), tl.load(tile + 4)
    pair, d = first_pair + tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
    token = pair // GROUP
    at, inside = (((row + token) * KV_HEADS + head) * GROUP + pair % GROUP) * D + d, (token < count) & (d < D)
    past = length - count
    diagonal = (past + first_pair // GROUP) // BN * BN
    end = tl.minimum(length, past + (first_pair + BM - 1) // GROUP + 1)
    last, own = past + token, ((row + token) * KV_HEADS + head) * GROUP + pair % GROUP
    if RESUMES:
        held = tl.load(tile + 5)
        diagonal, end, last = tl.minimum(diagonal, held // BN * BN), tl.minimum(end, held), tl.minimum(last, held - 1)
    start = (row * KV_HEADS + head) * D if Pages is None else head * (PAGE * D)
    keys, values = Keys + start, Values + start
    join(PDL)
    q = tl.load(Q + at, inside, 0.0)
    acc, den, top = tl.zeros([BM, BD], tl.float32), tl.zeros([BM, 16], tl.float32), tl.full([BM], -1e30, tl.float32)
    if RESUMES:
        acc, den = tl.load(Out + at, inside, 0.0), den + 1.0
        top = tl.max(tl.load(Sums + own, token < count, -1e30), 1)
    acc, den, top = _attend(
        acc, den, top, q, last, keys, values, pages, 0, diagonal, scale, KV_HEADS, D, PAGE, BN, BD, False
    )
    acc, den, top = _attend(
        acc, den, top, q, last, keys, values, pages, diagonal, end, scale, KV_HEADS, D, PAGE, BN, BD, True
    )
    tl.store(Out + at, acc / tl.max(den, 1)[:, None], inside)
    if Sums is not None:
        tl.store(Sums + own, (top + tl.log2(tl.max(den, 1)))[:, None], token < count)


def prefill(
    q: Tensor, keys: Tensor, values: Tensor, pages: Tensor | None, table: Tensor, geometry: AttentionShape,
    scale: float,
    out: Tensor, sums: Tensor | None = None, resumes: bool = False,
) -> None:  # fmt: skip
    grid, tiles = (len(table) * geometry.kv_heads,), sizes.prefill(geometry.dim, q.element_size())
    launch(
        _prefill, grid, q, keys, values, out, pages, table, sums, scale * LOG2_E,
        BM=tiles.rows, RESUMES=resumes, num_warps=tiles.warps, num_stages=tiles.stages, **shape_constants(geometry),
    )  # fmt: skip
