"""The PyTorch twin of MoBA, for packed and for paged keys. Like the kernels, it never forms a `[T, T]` matrix.

A **place** is an index into a tensor's flattened leading axes: a key's into the keys seen as `[-1, D]`, and a mean
key's into the means seen as `[-1, H, D]`. `batch.py` says what a base and a position are.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import ceil_div, wide
from ..runtime.packing import starts
from .batch import ChunkBatch

MAX_ELEMENTS = 1 << 24  # of the gathered keys, or of the scores, that are computed at once
MAX_TILE = 128  # queries that share one gathered copy of a chunk's keys


def key_places(batch: ChunkBatch, heads: int, base: Tensor, position: Tensor, head: Tensor) -> Tensor:
    """Return the places of keys, or of values. `base`, `position` and `head` broadcast against each other."""
    if batch.pages is None:
        return (base + position) * heads + head
    page_size = batch.chunking.page
    page = batch.pages[base + position // page_size].long()
    return (page * heads + head) * page_size + position % page_size


def mean_places(batch: ChunkBatch, base: Tensor | int, first: Tensor) -> Tensor:
    """Return the places of the mean keys of the chunks that start at the positions `first`.

    With pages, a mean is kept with the page of its chunk's last key. Packed whole chunks never overlap, so there the
    first row divided by the chunk size is a place that no other chunk has.
    """
    size, _, page_size = batch.chunking
    if batch.pages is None:
        return (base + first) // size
    last = first + size - 1
    page = batch.pages[base + last // page_size].long()
    return page * batch.chunking.means_per_page + last % page_size // size


def write_cache(k: Tensor, v: Tensor, cache: Tensor, batch: ChunkBatch) -> None:
    """Write the new k and v `[T, H, D]` to their pages of `cache[2, pages, H, block_size, D]`."""
    _, heads, dim = k.shape
    base, position, _ = batch.rows.long().T[:, :, None]
    places = key_places(batch, heads, base, position, torch.arange(heads, device=k.device))
    cache.view(2, -1, dim)[:, places] = torch.stack([k, v])


def write_means(keys: Tensor, means: Tensor, batch: ChunkBatch) -> None:
    """Write to `means[-1, H, D]` the mean of `keys[-1, D]` over each chunk that the batch completes."""
    heads = means.shape[1]
    is_chunk = batch.closing[:, 1] >= 0
    base, first = batch.closing[is_chunk].long().T
    positions = first[:, None, None] + torch.arange(batch.chunking.size, device=keys.device)
    head = torch.arange(heads, device=keys.device)[:, None]
    places = key_places(batch, heads, base[:, None, None], positions, head)  # [chunks, H, size]
    means[mean_places(batch, base, first)] = keys[places].to(means.dtype).mean(2)


def routing_scores(q: Tensor, means: Tensor, batch: ChunkBatch) -> Iterator[Tensor]:
    """Yield the products of `q[T, H, D]` with the mean keys, as consecutive slices of `[T, H, chunks]`.

    A query's scores are -inf from its current chunk on. There are at least as many columns as picks.
    """
    size, past, _ = batch.chunking
    columns = max((int(batch.lengths.max()) - 1) // size, past)
    chunk_numbers = torch.arange(columns, device=q.device)
    rows_at_once = max(MAX_ELEMENTS // (q.shape[1] * columns), 1)
    sequences = zip(starts(batch.counts).tolist(), batch.counts.tolist(), batch.lengths.tolist(), strict=True)
    for first_row, count, length in sequences:
        end_row = first_row + count
        candidates = chunk_numbers[: max(length - 1, 0) // size]  # the chunks before that of the last query
        for start in range(first_row, end_row, rows_at_once):
            rows = slice(start, min(start + rows_at_once, end_row))
            base = batch.rows[first_row, 0]
            scores = torch.einsum("thd,chd->thc", wide(q[rows]), means[mean_places(batch, base, candidates * size)])
            current_chunk = batch.rows[rows, 1, None, None] // size
            scores = F.pad(scores, (0, columns - len(candidates)))
            yield scores.masked_fill(chunk_numbers >= current_chunk, -torch.inf)


def route(q: Tensor, means: Tensor, batch: ChunkBatch) -> Tensor:
    """Return the picks `[T, H, past]` of `q[T, H, D]`, the best first.

    A query with no more than `past` earlier chunks picks 0, 1, 2 and so on. A pick that is not before the query's
    current chunk is void.
    """
    size, past, _ = batch.chunking
    picks_by_slice = []
    for scores in routing_scores(q, means, batch):
        picks = []
        for _ in range(past):  # argmax takes the earliest of equal scores, which topk does not promise
            best = scores.argmax(2, keepdim=True)
            scores.scatter_(2, best, -torch.inf)
            picks.append(best)
        picks_by_slice.append(torch.cat(picks, 2))
    current_chunk = batch.rows[:, 1, None, None] // size
    return torch.where(current_chunk > past, torch.cat(picks_by_slice), torch.arange(past, device=q.device))


def attend(q: Tensor, keys: Tensor, values: Tensor, picks: Tensor, batch: ChunkBatch) -> Tensor:
    """Return attention `[T, H, D]` in at least fp32, for keys and values `[-1, D]` and `picks[T, H, past]`.

    A pair is a query of one head with one of its chunks, the current one included. Pairs are sorted by chunk and head,
    attended in tiles that share their keys, and merged by their log-sum-exp.
    """
    _, heads, dim = q.shape
    size = batch.chunking.size
    longest = int(batch.lengths.max())
    base, position, _ = batch.rows.long().T

    # List the pairs. A pair's column is 0 for the current chunk, and then counts through the picks.
    current_chunk = (position // size)[:, None, None].expand(-1, heads, 1)
    chunks = torch.cat([current_chunk, picks.long()], 2)  # [T, H, 1 + past]
    is_pair = torch.cat([torch.ones_like(current_chunk, dtype=torch.bool), picks < current_chunk], 2)
    row, head, column = is_pair.nonzero().T

    # Sort them into groups of one sequence, chunk and head. The sort is stable, so positions rise within a group.
    max_chunks = longest // size + 1
    group, order = ((base[row] * max_chunks + chunks[row, head, column]) * heads + head).sort(stable=True)
    row, head, column = row[order], head[order], column[order]
    _, group_sizes = group.unique_consecutive(return_counts=True)
    tiles, in_group = _tile_groups(group_sizes, len(row))

    key_numbers = torch.arange(min(size, longest), device=q.device)
    q = wide(q) * dim**-0.5
    keys, values = wide(keys), wide(values)
    tiles_at_once = max(MAX_ELEMENTS // (len(key_numbers) * max(dim, tiles.shape[1])), 1)
    tile_outs = []
    tile_lses = []
    for pairs in tiles.split(tiles_at_once):  # [tiles, width]
        rows, pair_heads = row[pairs], head[pairs]
        query_positions = position[rows]
        key_positions = chunks[rows, pair_heads, column[pairs]][:, :1] * size + key_numbers
        # Keys after a tile's last query may be unwritten, and NaN, so that query's key is read in their place.
        read_positions = key_positions.minimum(query_positions[:, -1:])
        places = key_places(batch, heads, base[rows[:, :1]], read_positions, pair_heads[:, :1])
        scores = q[rows, pair_heads] @ keys[places].mT
        scores = scores.masked_fill(key_positions[:, None] > query_positions[:, :, None], -torch.inf)
        tile_outs.append(scores.softmax(2) @ values[places])
        tile_lses.append(scores.logsumexp(2))

    outs = q.new_zeros(*chunks.shape, dim).index_put((row, head, column), torch.cat(tile_outs)[in_group])
    lses = q.new_full(chunks.shape, -torch.inf).index_put((row, head, column), torch.cat(tile_lses)[in_group])
    return (outs * lses.softmax(2)[..., None]).sum(2)


def _tile_groups(group_sizes: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
    """Cut consecutive groups, which hold `pairs` pairs in all, into tiles as wide as the mean group or `MAX_TILE`.

    Returns the numbers `[tiles, width]` of the pairs, and a mask of those that are not padding. A group's last tile is
    padded by repeating its last pair.
    """
    device = group_sizes.device
    width = min(ceil_div(pairs, len(group_sizes)), MAX_TILE)
    group_ends = group_sizes.cumsum(0)
    rank_in_group = torch.arange(pairs, device=device) - (group_ends - group_sizes).repeat_interleave(group_sizes)
    tile_starts = (rank_in_group % width == 0).nonzero()
    tiles = tile_starts + torch.arange(width, device=device)
    tiles_per_group = (group_sizes + (width - 1)) // width
    ends = group_ends.repeat_interleave(tiles_per_group)[:, None]
    return tiles.minimum(ends - 1), tiles < ends
