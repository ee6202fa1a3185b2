"""Attention over the chosen chunks, in dense tiles of gathered queries, and then over each query's own chunk."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.kernels import LOG2_E, accumulate, scores
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels_route import Gathered
from .kernels_tiles import find_queries, load_keys, load_rows, shape_constants, store_rows


@triton.jit(do_not_specialize=["size"])
def _moba_forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Pages: tl.tensor, Partial: tl.tensor, Weights: tl.tensor,
    Out: tl.tensor, Sums: tl.tensor, Tiles: tl.tensor, Order: tl.tensor, Chunks: tl.tensor, size: tl.tensor,
    scale: tl.tensor, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Online softmax in base 2. The pass over gathered queries leaves each pair's result and log-sum-exp in Out and
    Sums, and the other pass starts from those as Partial and Weights."""
    join(PDL)
    head, places, results, live, base, bounds, seen, picked = find_queries(
        Tiles, Order, Chunks, size, H, PAST, TILE, BM, BN
    )
    if bounds[0] >= bounds[2]:
        return
    q, acc = load_rows(Q, places, live, D, BD), tl.zeros([BM, BD], tl.float32)
    den, top = tl.zeros([BM], tl.float32), tl.full([BM], -1e30, tl.float32)
    if Partial is not None:
        for slot in range(picked):
            weight = tl.load(Weights + places * PAST + slot, live, 0.0)
            new_top = tl.maximum(top, weight)
            shrink, share = tl.exp2(top - new_top), tl.exp2(weight - new_top)
            acc = acc * shrink[:, None] + load_rows(Partial, places * PAST + slot, live, D, BD) * share[:, None]
            den, top = den * shrink + share, new_top
    for masked in tl.static_range(1 if EVEN and Order is not None else 2):
        for first in range(bounds[masked], bounds[masked + 1], BN):
            k, v = load_keys(K, V, Pages, base, first, bounds[2], head, H, D, PAGE, BN, BD, EVEN, masked)
            score = scores(q, tl.trans(k))
            if masked:
                score = tl.where(first + tl.arange(0, BN)[None, :] <= seen[:, None], score, -float("inf"))
            new_top = tl.maximum(top, tl.max(score, 1) * scale)
            p, shrink = tl.exp2(tl.fma(score, scale, -new_top[:, None])), tl.exp2(top - new_top)
            acc = accumulate(p.to(q.dtype), v, acc, shrink[:, None])
            den, top = den * shrink + tl.sum(p, 1), new_top
    store_rows(Out, results, live, acc / den[:, None], D)
    tl.store(Sums + results, top + tl.log2(den), live)


def passes(q: Tensor, batch: ChunkBatch, gathered: Gathered | None, tiles: sizes.Tiles) -> list[tuple[Any, ...]]:
    """For the gathered pass, if there is one, and for the own: the grid, the last arguments and the constants."""
    (size, past, _), tile = batch.chunking, sizes.queries(q.itemsize)
    numbers, split = (size, q.shape[2] ** -0.5 * LOG2_E), tile // tiles.own
    constants = shape_constants(q, batch) | {"PAST": past, "TILE": tile, "BM": tiles.own, "BN": tiles.others}
    constants |= {"EVEN": size % tiles.others == 0, "num_warps": tiles.warps, "num_stages": tiles.stages}
    own = (len(batch.tiles) * q.shape[1] * split,), (batch.tiles, None, None, *numbers), constants
    if gathered is None:
        return [own]
    return [((len(gathered.work) * split,), (gathered.work, gathered.order, batch.chunks, *numbers), constants), own]


def forward(
    q: Tensor, k: Tensor, v: Tensor, batch: ChunkBatch, gathered: Gathered | None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The result in `dtype`, and each query's log-sum-exp in base 2. The batch's singles are left unwritten."""
    results: tuple[Any, Any] = None, None
    for grid, args, constants in passes(q, batch, gathered, sizes.forward(q.shape[2], q.itemsize)):
        shape = q.shape[:2] if args[1] is None else (*q.shape[:2], batch.chunking.past)
        out = q.new_empty(*shape, q.shape[2], dtype=dtype)
        earlier, results = results, (out, q.new_empty(shape, dtype=torch.float32))
        launch(_moba_forward, grid, q, k, v, batch.pages, *earlier, *results, *args, **constants)
    return results
