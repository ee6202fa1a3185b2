from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide
from ..runtime.packing import starts
from .batch import ChunkBatch

AT_ONCE = 1 << 24  # elements of gathered keys or of scores


def key_places(batch: ChunkBatch, heads: int, base: Tensor, position: Tensor, head: Tensor) -> Tensor:
    """Rows of the keys seen as `[-1, D]`."""
    if batch.pages is None:
        return (base + position) * heads + head
    page = batch.chunking.page
    return (batch.pages[base + position // page].long() * heads + head) * page + position % page


def mean_places(batch: ChunkBatch, base: Tensor | int, first: Tensor) -> Tensor:
    """Rows of the means seen as `[-1, H, D]`, for the chunks that start at position `first`."""
    size, _, page = batch.chunking
    last = first + size - 1
    if batch.pages is None:
        return (base + first) // size
    return batch.pages[base + last // page].long() * batch.chunking.means_per_page + last % page // size


def close(keys: Tensor, means: Tensor, batch: ChunkBatch) -> None:
    base, first = batch.closing[batch.closing[:, 1] >= 0].long().T
    within, head = (torch.arange(n, device=keys.device) for n in (batch.chunking.size, means.shape[1]))
    places = key_places(batch, len(head), base[:, None, None], first[:, None, None] + within, head[:, None])
    means[mean_places(batch, base, first)] = keys[places].to(means.dtype).mean(2)


def scores(q: Tensor, means: Tensor, batch: ChunkBatch) -> Iterator[Tensor]:
    """Pieces of `[T, H, chunks]`: each query's product with the mean keys, or -inf from its own chunk on."""
    size, past, _ = batch.chunking
    chunks = torch.arange(max((int(batch.lengths.max()) - 1) // size, past), device=q.device)
    for row, count, length in zip(
        starts(batch.counts).tolist(), batch.counts.tolist(), batch.lengths.tolist(), strict=True
    ):
        own, step = chunks[: max(length - 1, 0) // size], max(AT_ONCE // (q.shape[1] * len(chunks)), 1)
        for first in range(row, row + count, step):
            rows = slice(first, min(first + step, row + count))
            found = torch.einsum(
                "thd,chd->thc", wide(q[rows]), means[mean_places(batch, batch.rows[row, 0], own * size)]
            )
            late = chunks >= batch.rows[rows, 1, None, None] // size
            yield F.pad(found, (0, len(chunks) - len(own))).masked_fill(late, -torch.inf)


def route(q: Tensor, means: Tensor, batch: ChunkBatch) -> Tensor:
    """`[T, H, past]`. A pick that is not before the query's own chunk is void."""
    size, past, _ = batch.chunking
    pieces = []
    for piece in scores(q, means, batch):
        picks = []
        for _ in range(past):
            picks.append(piece.argmax(2, keepdim=True))
            piece.scatter_(2, picks[-1], -torch.inf)
        pieces.append(torch.cat(picks, 2))
    return torch.where(
        batch.rows[:, 1, None, None] // size > past, torch.cat(pieces), torch.arange(past, device=q.device)
    )


def attend(q: Tensor, keys: Tensor, values: Tensor, picks: Tensor, batch: ChunkBatch) -> Tensor:
    """Pairs of a query and a chunk are sorted by chunk and head, attended in tiles, and merged by log-sum-exp."""
    (_, heads, dim), size, longest = q.shape, batch.chunking.size, int(batch.lengths.max())
    base, position, _ = batch.rows.long().T
    own = (position // size)[:, None, None].expand(-1, heads, 1)
    chunks = torch.cat([own, picks.long()], 2)
    row, head, slot = torch.cat([own >= 0, picks < own], 2).nonzero().T
    group, order = ((base[row] * (longest // size + 1) + chunks[row, head, slot]) * heads + head).sort(stable=True)
    row, head, slot, counts = row[order], head[order], slot[order], group.unique_consecutive(return_counts=True)[1]
    width, ends = min(-(-len(row) // len(counts)), 128), counts.cumsum(0)
    rank = torch.arange(len(row), device=q.device) - (ends - counts).repeat_interleave(counts)
    pairs = (rank % width == 0).nonzero() + torch.arange(width, device=q.device)
    end = ends.repeat_interleave(-(-counts // width))[:, None]
    within, ys, weights = torch.arange(min(size, longest), device=q.device), [], []
    q, keys, values = wide(q) * dim**-0.5, wide(keys), wide(values)
    for tile in pairs.minimum(end - 1).split(max(AT_ONCE // (len(within) * max(dim, width)), 1)):
        t, h, seen = row[tile], head[tile], position[row[tile]]
        at = chunks[t, h, slot[tile]][:, :1] * size + within
        places = key_places(batch, heads, base[t[:, :1]], at.minimum(seen[:, -1:]), h[:, :1])  # later ones may be NaN
        score = (q[t, h] @ keys[places].mT).masked_fill(at[:, None] > seen[:, :, None], -torch.inf)
        ys.append(score.softmax(2) @ values[places])
        weights.append(score.logsumexp(2))
    y = q.new_zeros(*chunks.shape, dim).index_put((row, head, slot), torch.cat(ys)[pairs < end])
    weight = q.new_full(chunks.shape, -torch.inf).index_put((row, head, slot), torch.cat(weights)[pairs < end])
    return (y * weight.softmax(2)[..., None]).sum(2)
