"""Choosing each query's chunks without storing their scores, and listing the queries of each chunk."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import next_pow2
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels_tiles import key_places, load_rows, mean_places, own_tile, shape_constants


@triton.jit(do_not_specialize=["size"])
def _close(
    K: tl.tensor, Pages: tl.tensor, Closing: tl.tensor, Means: tl.tensor, size: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, entry, d = tl.program_id(0) % H, Closing + tl.program_id(0) // H * 2, tl.arange(0, BD)
    join(PDL)
    base, first = tl.load(entry), tl.load(entry + 1)
    if first >= 0:
        total = tl.zeros([BN, BD], tl.float32)
        for start in range(0, size, BN):
            j = start + tl.arange(0, BN)
            total += load_rows(K, key_places(Pages, base, first + j, head, j < size, H, PAGE), j < size, D, BD)
        place = mean_places(Pages, base, first, size, True, PAGE) * H + head
        tl.store(Means + place * D + d, tl.sum(total, 0) / size, d < D)


@triton.jit(do_not_specialize=["size"])
def _route(
    Q: tl.tensor, Means: tl.tensor, Pages: tl.tensor, Tiles: tl.tensor, Picks: tl.tensor, size: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr, BP: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Keeps each query's best chunks in falling order. A later chunk goes after those that it ties with."""
    join(PDL)
    entry, head, places, position, count = own_tile(Tiles, H, TILE, BM)
    live, slot, base = tl.arange(0, BM) < count, tl.arange(0, BP)[None, :], tl.load(entry + 3)
    q, earlier = load_rows(Q, places, live, D, BD).to(tl.float32), position // size
    best, picks = tl.full([BM, BP], -float("inf"), tl.float32), slot + tl.zeros([BM, BP], tl.int32)
    for first in range(0, tl.where((earlier > PAST) & (count > 0), earlier, 0), BN):
        chunk = first + tl.arange(0, BN)
        at = mean_places(Pages, base, chunk * size, size, chunk < earlier, PAGE) * H + head
        means = tl.trans(load_rows(Means, at, chunk < earlier, D, BD))
        score = tl.dot(q, means, input_precision="ieee" if Q.dtype.element_ty.is_fp32() else "tf32x3")
        score = tl.where((chunk < earlier)[None, :] & (score == score), score, -float("inf"))
        for _ in range(PAST if PAST < BN else BN):
            top = tl.max(score, 1, keep_dims=True)
            pick = tl.min(tl.where(score == top, chunk[None, :], 1 << 30), 1, keep_dims=True)
            score = tl.where(chunk[None, :] == pick, -float("inf"), score)
            place = tl.sum((best >= top).to(tl.int32), 1, keep_dims=True)
            before = tl.maximum(slot - 1, 0) + tl.zeros([BM, BP], tl.int32)
            best = tl.where(slot < place, best, tl.where(slot == place, top, tl.gather(best, before, 1)))
            picks = tl.where(slot < place, picks, tl.where(slot == place, pick, tl.gather(picks, before, 1)))
    tl.store(Picks + places[:, None] * PAST + slot, picks, live[:, None] & (slot < PAST))


def close(keys: Tensor, means: Tensor, q: Tensor, batch: ChunkBatch) -> None:
    grid, shape = (len(batch.closing) * q.shape[1],), shape_constants(q, batch)
    launch(_close, grid, keys, batch.pages, batch.closing, means, batch.chunking.size, BN=64, **shape)


def route(q: Tensor, means: Tensor, batch: ChunkBatch) -> Tensor:
    (size, past, _), many = batch.chunking, sizes.route(q.shape[2], q.itemsize)
    picks = q.new_empty(*q.shape[:2], past, dtype=torch.int32)
    for table, tile, own in ((batch.tiles, sizes.queries(q.itemsize), many.own), (batch.singles, 16, 16)):
        launch(
            _route, (len(table) * q.shape[1] * (tile // own),), q, means, batch.pages, table, picks, size, PAST=past,
            BP=max(next_pow2(past), 2), TILE=tile, BM=own, BN=many.others, num_warps=many.warps, num_stages=many.stages,
            **shape_constants(q, batch),
        )  # fmt: skip
    return picks


class Gathered(NamedTuple):
    """A pair is a place in the picks, and a group is an entry of the batch's `chunks` with a head."""

    order: Tensor  # the pairs, sorted by group
    offsets: Tensor  # group g has those from `offsets[g]` to `offsets[g + 1]`
    work: Tensor  # (group, first, end) for each tile of pairs, then empty ones


def gather(picks: Tensor, batch: ChunkBatch, tile: int) -> Gathered:
    """The host does not wait: it launches as many tiles as there can be."""
    heads, (_, position, first) = picks.shape[1], batch.rows.T[:, :, None, None]
    groups, tiles = len(batch.chunks) * heads, picks.numel() // tile + len(batch.chunks) * heads
    numbers = torch.arange(tiles + 1, device=picks.device, dtype=torch.int32)
    real = (picks < position // batch.chunking.size) & (first >= 0)
    ranked, order = (
        torch.where(real, (first + picks) * heads + numbers[:heads, None], groups).flatten().sort(stable=True)
    )
    offsets = torch.searchsorted(ranked, numbers[: groups + 1], out_int32=True)
    counts = (offsets.diff() + (tile - 1)) // tile
    ends = counts.cumsum(0, dtype=torch.int32)
    group = torch.searchsorted(ends, numbers, out_int32=True, right=True).clamp_(max=groups - 1)
    start = (offsets[:-1] - (ends - counts) * tile)[group] + numbers * tile
    return Gathered(order, offsets, torch.stack([group, start, offsets[1:][group]], 1))
