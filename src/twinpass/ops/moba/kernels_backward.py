"""The gradients of packed MoBA. Each sum has a fixed order, and none uses atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.kernels import scores
from ..attention.kernels_backward import LN_2, add_product
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels import passes
from .kernels_route import Gathered
from .kernels_tiles import find_queries, load_keys, load_rows, own_tile, shape_constants, store_rows


@triton.jit(do_not_specialize=["rows"])
def _expected(
    Out: tl.tensor, DOut: tl.tensor, Expected: tl.tensor, rows: tl.tensor, D: tl.constexpr, BD: tl.constexpr,
    BM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The mean, under a query's probabilities, of their gradients."""
    places = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    join(PDL)
    out, dout = load_rows(Out, places, places < rows, D, BD), load_rows(DOut, places, places < rows, D, BD)
    tl.store(Expected + places, tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1), places < rows)


@triton.jit(do_not_specialize=["size"])
def _query_gradients(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Sums: tl.tensor, Expected: tl.tensor,
    Partial: tl.tensor, DQ: tl.tensor, Tiles: tl.tensor, Order: tl.tensor, Chunks: tl.tensor, size: tl.tensor,
    scale: tl.tensor, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """In the two passes of `_moba_forward`."""
    join(PDL)
    head, places, results, live, base, bounds, seen, picked = find_queries(
        Tiles, Order, Chunks, size, H, PAST, TILE, BM, BN
    )
    if bounds[0] >= bounds[2]:
        return
    q, dout = load_rows(Q, places, live, D, BD), load_rows(DOut, places, live, D, BD)
    dq = tl.zeros([BM, BD], tl.float32)
    sums, expected = tl.load(Sums + places, live, 0.0)[:, None], tl.load(Expected + places, live, 0.0)[:, None]
    for masked in tl.static_range(1 if EVEN and Order is not None else 2):
        for first in range(bounds[masked], bounds[masked + 1], BN):
            k, v = load_keys(K, V, None, base, first, bounds[2], head, H, D, PAGE, BN, BD, EVEN, masked)
            p = tl.exp2(tl.fma(scores(q, tl.trans(k)), scale, -sums))
            if masked:
                p = tl.where(first + tl.arange(0, BN)[None, :] <= seen[:, None], p, 0.0)
            dq = add_product(p * (scores(dout, tl.trans(v)) - expected), k, dq)
    dq *= scale * LN_2
    if Partial is not None:
        for slot in range(picked):
            dq += load_rows(Partial, places * PAST + slot, live, D, BD)
    store_rows(DQ, results, live, dq, D)


@triton.jit(do_not_specialize=["size"])
def _key_gradients(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Sums: tl.tensor, Expected: tl.tensor,
    DK: tl.tensor, DV: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, Tiles: tl.tensor, size: tl.tensor,
    scale: tl.tensor, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """BM keys meet the later queries of their own chunk, and then those that chose it."""
    join(PDL)
    entry, head, places, position, count = own_tile(Tiles, H, TILE, BM)
    if count <= 0:
        return
    base, length, chunk, m = tl.load(entry + 3).to(tl.int64), tl.load(entry + 5), position // size, tl.arange(0, BM)
    k, v = load_rows(K, places, m < count, D, BD), load_rows(V, places, m < count, D, BD)
    dk, dv = tl.zeros([BM, BD], tl.float32), tl.zeros([BM, BD], tl.float32)
    start, end = position, tl.minimum((chunk + 1) * size, length)
    for chosen in tl.static_range(1 if Order is None else 2):
        if chosen:
            group, whole = Offsets + (tl.load(entry + 4) + chunk) * H + head, (chunk + 1) * size <= length
            start, end = tl.load(group, whole, 0), tl.load(group + 1, whole, 0)
        for first in range(start, end, BN):
            j = first + tl.arange(0, BN)
            queries = tl.load(Order + j, j < end, 0) // PAST if chosen else (base + j) * H + head
            q, dout = load_rows(Q, queries, j < end, D, BD), load_rows(DOut, queries, j < end, D, BD)
            sums, expected = tl.load(Sums + queries, j < end, 0.0), tl.load(Expected + queries, j < end, 0.0)
            p = tl.exp2(tl.fma(scores(k, tl.trans(q)), scale, -sums[None, :]))
            if not chosen:
                p = tl.where(position + m[:, None] <= j[None, :], p, 0.0)
            dv = add_product(p, dout, dv)
            dk = add_product(p * (scores(v, tl.trans(dout)) - expected[None, :]), q, dk)
    store_rows(DK, places, m < count, dk * (scale * LN_2), D)
    store_rows(DV, places, m < count, dv, D)


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, dout: Tensor, batch: ChunkBatch,
    gathered: Gathered | None,
) -> tuple[Tensor | None, Tensor, Tensor]:  # fmt: skip
    expected, dim, dq = torch.empty_like(sums), q.shape[2], None
    width = shape_constants(q, batch)["BD"]
    launch(_expected, (ceil_div(sums.numel(), 32),), out, dout, expected, sums.numel(), D=dim, BD=width, BM=32)
    given = q, k, v, dout, sums, expected
    for grid, args, constants in passes(q, batch, gathered, sizes.query_gradients(dim, q.itemsize)):
        partial = dq
        dq = torch.empty_like(q) if args[1] is None else sums.new_empty(sums.numel() * batch.chunking.past, dim)
        launch(_query_gradients, grid, *given, partial, dq, *args, **constants)
    del partial
    dk, dv, lists = torch.empty_like(k), torch.empty_like(v), (None, None) if gathered is None else gathered[:2]
    [(grid, args, constants)] = passes(q, batch, None, sizes.key_gradients(dim, q.itemsize))
    launch(_key_gradients, grid, *given, dk, dv, *lists, batch.tiles, *args[3:], **constants)
    return dq, dk, dv
