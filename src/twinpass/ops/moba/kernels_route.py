"""MoBA's routing: the chunks' mean keys, each query's picks, and the picks sorted by chunk for the past pass.

`kernels_tiles.py` explains places and the kernels' constants.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import next_pow2
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels_tiles import (
    CHUNK_COLUMNS,
    CHUNK_POSITION,
    TILE_BASE,
    key_places,
    load_rows,
    locate_rows,
    mean_places,
    shape_constants,
)

_SINGLE_ROWS = 16  # the fewest rows that `tl.dot` takes, of which a single uses one


@triton.jit(do_not_specialize=["chunk_size"])
def _moba_mean_keys(
    K: tl.tensor,  # packed or paged
    Pages: tl.tensor, Closing: tl.tensor,  # the batch's tables
    Means: tl.tensor,  # [-1, H, D], written
    chunk_size: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write one head's mean key of one chunk of `Closing`. The grid is `(entries * H,)`."""
    head = tl.program_id(0) % H
    entry = Closing + tl.program_id(0) // H * CHUNK_COLUMNS
    channel = tl.arange(0, BD)
    join(PDL)
    base = tl.load(entry)
    first_position = tl.load(entry + CHUNK_POSITION)
    if first_position >= 0:
        total = tl.zeros([BN, BD], tl.float32)
        for start in range(0, chunk_size, BN):
            key = start + tl.arange(0, BN)
            places = key_places(Pages, base, first_position + key, head, key < chunk_size, H, PAGE)
            total += load_rows(K, places, key < chunk_size, D, BD)
        mean_place = mean_places(Pages, base, first_position, chunk_size, True, PAGE) * H + head
        tl.store(Means + mean_place * D + channel, tl.sum(total, 0) / chunk_size, channel < D)


@triton.jit
def _insert(ranked: tl.tensor, item: tl.tensor, item_rank: tl.tensor, rank: tl.tensor, above: tl.tensor) -> tl.tensor:
    """Insert `item[BM, 1]` into each row of `ranked[BM, BP]` at `item_rank[BM, 1]`. The row's last item drops out.

    `rank` is each column's number, and `above` that of the column before it.
    """
    return tl.where(rank < item_rank, ranked, tl.where(rank == item_rank, item, tl.gather(ranked, above, 1)))


@triton.jit(do_not_specialize=["chunk_size"])
def _moba_route(
    Q: tl.tensor,  # [T, H, D]
    Means: tl.tensor,  # [-1, H, D]
    Pages: tl.tensor, Tiles: tl.tensor,  # the batch's page table, and its `tiles` or its `singles`
    Picks: tl.tensor,  # [T, H, PAST], written
    chunk_size: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr, BP: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the picks of BM queries of one head, by a running top-k. The grid is `(tiles * H * TILE // BM,)`.

    It scores BN mean keys at a time, and keeps each query's best BP >= PAST chunks in falling order, so the scores are
    never stored. A later chunk goes after those that it ties with. Queries with no more than PAST earlier chunks skip
    the loop, and pick 0, 1, 2 and so on.
    """
    join(PDL)
    entry, head, places, first_position, count = locate_rows(Tiles, H, TILE, BM)
    mask = tl.arange(0, BM) < count
    rank = tl.arange(0, BP)[None, :]
    base = tl.load(entry + TILE_BASE)
    q = load_rows(Q, places, mask, D, BD).to(tl.float32)
    earlier_chunks = first_position // chunk_size
    pick_scores = tl.full([BM, BP], -float("inf"), tl.float32)
    picks = rank + tl.zeros([BM, BP], tl.int32)
    chunks_to_score = tl.where((earlier_chunks > PAST) & (count > 0), earlier_chunks, 0)
    for first_chunk in range(0, chunks_to_score, BN):
        chunk = first_chunk + tl.arange(0, BN)
        mean_rows = mean_places(Pages, base, chunk * chunk_size, chunk_size, chunk < earlier_chunks, PAGE) * H + head
        is_earlier = chunk < earlier_chunks
        means = tl.trans(load_rows(Means, mean_rows, is_earlier, D, BD))
        score = tl.dot(q, means, input_precision="ieee" if Q.dtype.element_ty.is_fp32() else "tf32x3")
        score = tl.where(is_earlier[None, :] & (score == score), score, -float("inf"))  # a NaN is never picked
        for _ in range(PAST if PAST < BN else BN):
            best_score = tl.max(score, 1, keep_dims=True)
            best_chunk = tl.min(tl.where(score == best_score, chunk[None, :], 1 << 30), 1, keep_dims=True)
            score = tl.where(chunk[None, :] == best_chunk, -float("inf"), score)
            best_rank = tl.sum((pick_scores >= best_score).to(tl.int32), 1, keep_dims=True)
            above = tl.maximum(rank - 1, 0) + tl.zeros([BM, BP], tl.int32)
            pick_scores = _insert(pick_scores, best_score, best_rank, rank, above)
            picks = _insert(picks, best_chunk, best_rank, rank, above)
    tl.store(Picks + places[:, None] * PAST + rank, picks, mask[:, None] & (rank < PAST))


def write_means(keys: Tensor, means: Tensor, q: Tensor, batch: ChunkBatch) -> None:
    """Write to `means[-1, H, D]` the mean key of each chunk that the batch completes. `q[T, H, D]` gives the shape."""
    grid = (len(batch.closing) * q.shape[1],)
    launch(
        _moba_mean_keys, grid, keys, batch.pages, batch.closing, means, batch.chunking.size,
        BN=64, **shape_constants(q, batch),
    )  # fmt: skip


def route(q: Tensor, means: Tensor, batch: ChunkBatch) -> Tensor:
    """Return the int32 picks `[T, H, past]` of `q[T, H, D]`, given `means[-1, H, D]`."""
    tokens, heads, dim = q.shape
    chunk_size, past, _ = batch.chunking
    tiles = sizes.route(dim, q.itemsize)
    picks = q.new_empty(tokens, heads, past, dtype=torch.int32)
    single_rows = tiles.program_rows if batch.exact else _SINGLE_ROWS  # equal tiles give equal scores
    for table, plan_tile, program_rows in (
        (batch.tiles, sizes.plan_tile(q.itemsize), tiles.program_rows),
        (batch.singles, single_rows, single_rows),
    ):
        grid = (len(table) * heads * (plan_tile // program_rows),)
        launch(
            _moba_route, grid, q, means, batch.pages, table, picks, chunk_size,
            PAST=past, BP=max(next_pow2(past), 2), TILE=plan_tile, BM=program_rows, BN=tiles.step_rows,
            num_warps=tiles.warps, num_stages=tiles.stages, **shape_constants(q, batch),
        )  # fmt: skip
    return picks


class SortedPicks(NamedTuple):
    """The picks turned around: for each chunk and head, the queries that picked it.

    A **pair** is a query's head with one of its picks, numbered by its place in the flattened picks `[T, H, past]`.
    The pairs that picked one chunk with one head are a **group**. Its number is `chunk * H + head`, where `chunk` is
    the chunk's entry in the batch's `chunks`.
    """

    order: Tensor  # [T * H * past], the pairs sorted by group. Void picks and those of singles come last.
    offsets: Tensor  # [groups + 1]. Group g has `order[offsets[g] : offsets[g + 1]]`.
    tiles: Tensor  # [tiles, 3]: a group, the tile's start in `order`, and the group's end. The last tiles are empty.


def sort_picks(q: Tensor, picks: Tensor, batch: ChunkBatch) -> SortedPicks | None:
    """Sort the `picks[T, H, past]` of `q[T, H, D]` for the past pass, or return None if the batch needs no such pass.

    The number of tiles depends on the picks. So that the host need not wait for them, it is the most that there can be.
    """
    if not len(batch.chunks):
        return None
    picks = picks.int()
    heads = picks.shape[1]
    tile_size = sizes.plan_tile(q.itemsize)
    groups = len(batch.chunks) * heads
    max_tiles = picks.numel() // tile_size + groups
    numbers = torch.arange(max_tiles + 1, device=picks.device, dtype=torch.int32)  # of tiles, groups and heads

    _, position, first_chunk = batch.rows.T[:, :, None, None]
    is_pair = (picks < position // batch.chunking.size) & (first_chunk >= 0)
    pair_groups = torch.where(is_pair, (first_chunk + picks) * heads + numbers[:heads, None], groups)
    sorted_groups, order = pair_groups.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_groups, numbers[: groups + 1], out_int32=True)

    tiles_per_group = (offsets.diff() + (tile_size - 1)) // tile_size
    end_tiles = tiles_per_group.cumsum(0, dtype=torch.int32)
    # The spare tiles go to the last group, and start beyond its end.
    tile_groups = torch.searchsorted(end_tiles, numbers, out_int32=True, right=True).clamp_(max=groups - 1)
    first_tiles = end_tiles - tiles_per_group
    tile_starts = (offsets[:-1] - first_tiles * tile_size)[tile_groups] + numbers * tile_size
    group_ends = offsets[1:][tile_groups]
    return SortedPicks(order, offsets, torch.stack([tile_groups, tile_starts, group_ends], 1))
