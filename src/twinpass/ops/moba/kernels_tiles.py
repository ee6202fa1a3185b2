"""What the MoBA kernels share: finding keys, packed or paged, and a program's queries."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import next_pow2
from .batch import ChunkBatch


@triton.jit
def key_places(
    Pages: tl.tensor, base: tl.tensor, position: tl.tensor, head: tl.tensor, live: tl.tensor,
    H: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As the twin's."""
    if Pages is None:
        return (base.to(tl.int64) + position) * H + head
    else:
        return (tl.load(Pages + base + position // PAGE, live, 0).to(tl.int64) * H + head) * PAGE + position % PAGE


@triton.jit
def mean_places(
    Pages: tl.tensor, base: tl.tensor, first: tl.tensor, size: tl.tensor, live: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    last = first + size - 1
    if Pages is None:
        return ((base + first) // size).to(tl.int64)
    else:
        return tl.load(Pages + base + last // PAGE, live, 0).to(tl.int64) * tl.cdiv(PAGE, size) + last % PAGE // size


@triton.jit
def load_rows(X: tl.tensor, places: tl.tensor, live: tl.tensor, D: tl.constexpr, BD: tl.constexpr) -> tl.tensor:
    """`[len(places), BD]` of `X[-1, D]`, with zeros outside. `live` may be None."""
    d = tl.arange(0, BD)[None, :]
    if live is not None:
        return tl.load(X + places[:, None] * D + d, live[:, None] & (d < D), 0.0)
    elif D < BD:
        return tl.load(X + places[:, None] * D + d, d < D, 0.0)
    else:
        return tl.load(X + places[:, None] * D + d)


@triton.jit
def store_rows(X: tl.tensor, places: tl.tensor, live: tl.tensor, x: tl.tensor, D: tl.constexpr) -> None:
    d = tl.arange(0, x.shape[1])[None, :]
    tl.store(X + places[:, None] * D + d, x, live[:, None] & (d < D))


@triton.jit
def load_keys(
    K: tl.tensor, V: tl.tensor, Pages: tl.tensor, base: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, EVEN: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """BN keys and values from position `first`, which if EVEN is a multiple of BN. If masked, zeros from `end` on."""
    j = tl.arange(0, BN)
    if Pages is None or (EVEN and PAGE % BN == 0):
        start, places = key_places(Pages, base, first, head, True, H, PAGE) * D, j * (H if Pages is None else 1)
    else:
        start, places = 0, key_places(Pages, base, first + j, head, first + j < end, H, PAGE)
    if MASKED:
        return load_rows(K + start, places, first + j < end, D, BD), load_rows(
            V + start, places, first + j < end, D, BD
        )
    else:
        return load_rows(K + start, places, None, D, BD), load_rows(V + start, places, None, D, BD)


@triton.jit
def own_tile(Tiles: tl.tensor, H: tl.constexpr, TILE: tl.constexpr, BM: tl.constexpr) -> tuple:
    """BM rows of a tile in the plan: its entry, the head, the rows' places, the first position and the count."""
    head, part = tl.program_id(0) // (TILE // BM) % H, tl.program_id(0) % (TILE // BM) * BM
    entry = Tiles + tl.program_id(0) // (TILE // BM * H) * 6
    places = (tl.load(entry).to(tl.int64) + part + tl.arange(0, BM)) * H + head
    return entry, head, places, tl.load(entry + 2) + part, tl.minimum(tl.load(entry + 1) - part, BM)


@triton.jit
def find_queries(
    Tiles: tl.tensor, Order: tl.tensor, Chunks: tl.tensor, size: tl.tensor,
    H: tl.constexpr, PAST: tl.constexpr, TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> tuple:  # fmt: skip
    """BM queries that attend to one chunk with one head: their own, or given an Order, one that they chose.

    Returns the head; the places of the queries and of their results; which exist; the sequence's base; the positions
    at which the keys start, begin to need a mask, and end; the last that each query sees; and its number of picks.
    """
    m = tl.arange(0, BM)
    if Order is None:
        entry, head, places, position, count = own_tile(Tiles, H, TILE, BM)
        results, base, first, end = places, tl.load(entry + 3), position // size * size, position + count
        middle, seen, picked = first + (position - first) // BN * BN, position + m, tl.minimum(position // size, PAST)
    else:
        entry = Tiles + tl.program_id(0) // (TILE // BM) * 3
        group, start = tl.load(entry), tl.load(entry + 1) + tl.program_id(0) % (TILE // BM) * BM
        head, count = group % H, tl.load(entry + 2) - start
        results = tl.load(Order + start + m, m < count, 0)
        base, first = tl.load(Chunks + group // H * 2), tl.load(Chunks + group // H * 2 + 1)
        places, middle, end = results // PAST, first + size // BN * BN, first + size
        seen, picked = end - 1 + 0 * m, 0
    return head, places, results, m < count, base, (first, middle, tl.where(count > 0, end, 0)), seen, picked


def shape_constants(q: Tensor, batch: ChunkBatch) -> dict[str, Any]:
    return {"H": q.shape[1], "D": q.shape[2], "BD": max(next_pow2(q.shape[2]), 16), "PAGE": batch.chunking.page}
