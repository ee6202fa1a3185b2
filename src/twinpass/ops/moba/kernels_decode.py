"""What only paged MoBA has: writing the cache, and attention for sequences with one query."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.kernels import LOG2_E
from ..attention.kernels_decode import merge
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels_tiles import key_places, load_rows, shape_constants, store_rows


@triton.jit(do_not_specialize=["rows"])
def _write(
    K: tl.tensor, V: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor, Rows: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, BM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    entry, live = Rows + own // H * 3, own < rows
    join(PDL)
    places = key_places(Pages, tl.load(entry, live, 0), tl.load(entry + 1, live, 0), own % H, live, H, PAGE)
    store_rows(Keys, places, live, load_rows(K, own, live, D, BD), D)
    store_rows(Values, places, live, load_rows(V, own, live, D, BD), D)


@triton.jit(do_not_specialize=["size"])
def _look_up(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor, Singles: tl.tensor, Picks: tl.tensor,
    Partial: tl.tensor, Weights: tl.tensor, size: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr, BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One part of a query's keys, counted through its chosen chunks and then its own. Each row of the tile has a
    softmax of its own until the end."""
    single, head, d = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, BD)
    join(PDL)
    entry = Singles + single * 6
    query, position, base = tl.load(entry).to(tl.int64) * H + head, tl.load(entry + 2), tl.load(entry + 3)
    picked = tl.minimum(position // size, PAST)
    total = picked * size + position % size + 1
    span = tl.cdiv(total, BN * tl.num_programs(1)) * BN
    q, end = tl.load(Q + query * D + d, d < D, 0.0).to(tl.float32), tl.minimum((tl.program_id(1) + 1) * span, total)
    acc, den, top = tl.zeros([BN, BD], tl.float32), tl.zeros([BN], tl.float32), tl.full([BN], -1e30, tl.float32)
    for first in range(tl.program_id(1) * span, end, BN):
        j, chunk = first + tl.arange(0, BN), tl.zeros([BN], tl.int32) + position // size
        if PAST:
            chunk = tl.load(Picks + query * PAST + j // size, j // size < picked, chunk)
        places = key_places(Pages, base, chunk * size + j % size, head, j < end, H, PAGE)
        k, v = load_rows(Keys, places, j < end, D, BD), load_rows(Values, places, j < end, D, BD)
        score = tl.where(j < end, tl.sum(k * q[None, :], 1) * scale, -float("inf"))
        new_top = tl.maximum(top, score)
        p, shrink = tl.exp2(score - new_top), tl.exp2(top - new_top)
        acc, den, top = acc * shrink[:, None] + v * p[:, None], den * shrink + p, new_top
    shrink, place = tl.exp2(top - tl.max(top)), (single.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * H + head
    whole = tl.sum(den * shrink)
    whole = tl.where(whole == 0, 1.0, whole)  # a part without keys keeps a weight of -1e30
    tl.store(Partial + place * D + d, tl.sum(acc * shrink[:, None], 0) / whole, d < D)
    tl.store(Weights + place, tl.max(top) + tl.log2(whole))


def write(k: Tensor, v: Tensor, cache: Tensor, batch: ChunkBatch) -> None:
    rows, shape = k.shape[0] * k.shape[1], shape_constants(k, batch)
    launch(_write, (ceil_div(rows, 16),), k, v, cache[0], cache[1], batch.pages, batch.rows, rows, BM=16, **shape)


def decode(q: Tensor, cache: Tensor, picks: Tensor, batch: ChunkBatch, out: Tensor) -> None:
    (_, heads, dim), (size, past, _), count = q.shape, batch.chunking, len(batch.singles)
    parts = sizes.decode_parts(count, heads, batch.exact)
    partial, weights = (q.new_empty(count * parts, heads, *last, dtype=torch.float32) for last in ((dim,), ()))
    launch(
        _look_up, (count * heads, parts), q, cache[0], cache[1], batch.pages, batch.singles, picks, partial, weights,
        size, dim**-0.5 * LOG2_E, PAST=past, BN=64, **shape_constants(q, batch),
    )  # fmt: skip
    merge(partial, weights, batch.merges, out)
