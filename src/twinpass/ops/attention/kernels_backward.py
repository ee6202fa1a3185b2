"""The gradients of packed attention. Each sum has a fixed order, and none uses atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .batch import PackedBatch
from .kernels import LOG2_E, accumulate, load_tile, scores, shape_constants

LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return accumulate(a.to(b.dtype), b, total, tl.full([1, 1], 1.0, tl.float32))


@triton.jit
def _queries_backward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Sums: tl.tensor, Expected: tl.tensor, Out: tl.tensor,
    DQ: tl.tensor, Tiles: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """On tiles like `_prefill`'s. Also leaves the mean, under each query's probabilities, of their gradients."""
    head, tile = tl.program_id(0) % KV_HEADS, Tiles + tl.program_id(0) // KV_HEADS * 5
    row, length, first_pair = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 4)
    pair, d = first_pair + tl.arange(0, BM), tl.arange(0, BD)[None, :]
    token = pair // GROUP
    own = ((row + token) * KV_HEADS + head) * GROUP + pair % GROUP
    at, inside = own[:, None] * D + d, (token[:, None] < length) & (d < D)
    bounds = 0, first_pair // GROUP // BN * BN, tl.minimum(length, (first_pair + BM - 1) // GROUP + 1)
    start = (row * KV_HEADS + head) * D
    join(PDL)
    q, dout, dq = tl.load(Q + at, inside, 0.0), tl.load(DOut + at, inside, 0.0), tl.zeros([BM, BD], tl.float32)
    sums = tl.load(Sums + own, token < length, 0.0)
    expected = tl.sum(tl.load(Out + at, inside, 0.0).to(tl.float32) * dout.to(tl.float32), 1)
    tl.store(Expected + own, expected, token < length)
    for masked in tl.static_range(2):
        for first in range(bounds[masked], bounds[masked + 1], BN):
            k, v = load_tile(K + start, V + start, None, first, bounds[2], KV_HEADS, D, PAGE, BN, BD, masked)
            p = tl.exp2(tl.fma(scores(q, tl.trans(k)), scale, -sums[:, None]))
            if masked:
                p = tl.where(first + tl.arange(0, BN)[None, :] <= token[:, None], p, 0.0)
            dq = add_product(p * (scores(dout, tl.trans(v)) - expected[:, None]), k, dq)
    tl.store(DQ + at, dq * (scale * LN_2), inside)


@triton.jit
def _keys_backward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Sums: tl.tensor, Expected: tl.tensor,
    DK: tl.tensor, DV: tl.tensor, Tiles: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """BM keys of one head meet the (token, query head) pairs from their own position on."""
    head, tile = tl.program_id(0) % KV_HEADS, Tiles + tl.program_id(0) // KV_HEADS * 3
    row, length, first_key = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    key, d, end = first_key + tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :], length * GROUP
    at, inside = ((row + key) * KV_HEADS + head) * D + d, (key < length) & (d < D)
    bounds = first_key * GROUP, tl.minimum(first_key * GROUP + (BM * GROUP + BN - 1) // BN * BN, end), end
    join(PDL)
    k, v = tl.load(K + at, inside, 0.0), tl.load(V + at, inside, 0.0)
    dk, dv = tl.zeros([BM, BD], tl.float32), tl.zeros([BM, BD], tl.float32)
    for far in tl.static_range(2):
        for first in range(bounds[far], bounds[far + 1], BN):
            pair = first + tl.arange(0, BN)
            own = ((row + pair // GROUP) * KV_HEADS + head) * GROUP + pair % GROUP
            places, live = own[:, None] * D + d, (pair[:, None] < end) & (d < D)
            q, dout = tl.load(Q + places, live, 0.0), tl.load(DOut + places, live, 0.0)
            sums, expected = tl.load(Sums + own, pair < end, 0.0), tl.load(Expected + own, pair < end, 0.0)
            p = tl.exp2(tl.fma(scores(k, tl.trans(q)), scale, -sums[None, :]))
            if not far:
                p = tl.where(key <= pair[None, :] // GROUP, p, 0.0)
            dv = add_product(p, dout, dv)
            dk = add_product(p * (scores(v, tl.trans(dout)) - expected[None, :]), q, dk)
    tl.store(DK + at, dk * (scale * LN_2), inside)
    tl.store(DV + at, dv, inside)


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, dout: Tensor, batch: PackedBatch, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    (dq, dk, dv), given = map(torch.empty_like, (q, k, v)), (q, k, v, dout, sums, torch.empty_like(sums))

    def constants(tiles: sizes.Backward) -> dict[str, Any]:
        own = {"BM": tiles.own, "BN": tiles.others, "num_warps": tiles.warps, "num_stages": tiles.stages}
        return shape_constants(batch.geometry) | own

    shape, heads, scale = (q.shape[2], q.itemsize), k.shape[1], scale * LOG2_E
    queries, keys = constants(sizes.queries_backward(*shape)), constants(sizes.keys_backward(*shape))
    launch(_queries_backward, (len(batch.queries) * heads,), *given, out, dq, batch.queries, scale, **queries)
    launch(_keys_backward, (len(batch.keys) * heads,), *given, dk, dv, batch.keys, scale, **keys)
    return dq, dk, dv
