"""Sequences divided into chunks, whose keys lie packed or in pages, and the kernels' work lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention.batch import PagedBatch
from ..runtime.backend import ceil_div
from ..runtime.packing import Ints, spread, starts
from . import sizes

TABLES = ("rows", "tiles", "singles", "merges", "chunks", "closing")


class Chunking(NamedTuple):
    size: int
    past: int
    page: int = 0  # tokens in a page, or 0 if the keys are packed as the queries are

    @classmethod
    def of(cls, chunk_size: int, past_chunks: int, longest: int, page: int = 0) -> "Chunking":
        """Where no sequence has more chunks than a query sees, one chunk does the same."""
        for name, value, least in (("chunk_size", chunk_size, 1), ("past_chunks", past_chunks, 0)):
            if type(value) is not int or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if longest <= chunk_size * (past_chunks + 1):
            return cls(ceil_div(max(longest, 1), 128) * 128, 0, page)
        return cls(chunk_size, past_chunks, page)

    @property
    def means_per_page(self) -> int:
        """A chunk's mean key is kept with the page in which the chunk ends, so it is shared and freed with that."""
        return ceil_div(self.page, self.size) if self.past else 0


@dataclass(frozen=True)
class ChunkBatch:
    """Sequence s brings the last `counts[s]` of its `lengths[s]` tokens as queries. The tables come from `plan`."""

    chunking: Chunking
    counts: Ints
    lengths: Ints
    pages: Tensor | None  # as in `PagedBatch`
    rows: Tensor
    tiles: Tensor
    singles: Tensor
    merges: Tensor
    chunks: Tensor
    closing: Tensor
    exact: bool = False

    @classmethod
    def build(
        cls, q: Tensor, cache: Tensor, counts: list[int], lengths: list[int], pages: list[list[int]], *,
        chunk_size: int, past_chunks: int, exact: bool = False,
    ) -> "ChunkBatch":  # fmt: skip
        """Check and plan a batch for `paged_moba`. The first arguments are those of `PagedBatch.build`."""
        paged = PagedBatch.build(q, cache, counts, lengths, pages)
        chunking = Chunking.of(chunk_size, past_chunks, 2**31, cache.shape[3])
        return cls._planned(chunking, paged.counts, paged.lengths, paged.pages, q.shape[1], q.itemsize, q.device, exact)

    @classmethod
    def whole(
        cls, counts: Sequence[int], chunk_size: int, past_chunks: int, itemsize: int, device: torch.device
    ) -> "ChunkBatch":
        own = np.array(counts, np.int64)
        return cls._planned(Chunking.of(chunk_size, past_chunks, max(counts)), own, own, None, 1, itemsize, device)

    @classmethod
    @torch.inference_mode(False)
    def _planned(
        cls, chunking: Chunking, counts: Ints, lengths: Ints, pages: Tensor | None, heads: int, itemsize: int,
        device: torch.device, exact: bool = False,
    ) -> "ChunkBatch":  # fmt: skip
        tables = plan(chunking, counts, lengths, heads, itemsize, exact)
        rows, tiles, singles, merges, chunks, closing = (torch.tensor(t, dtype=torch.int32).to(device) for t in tables)
        return cls(chunking, counts, lengths, pages, rows, tiles, singles, merges, chunks, closing, exact)

    @cached_property
    def tokens(self) -> int:
        return int(self.counts.sum())


def plan(chunking: Chunking, counts: Ints, lengths: Ints, heads: int, itemsize: int, exact: bool = False) -> list[Ints]:
    """The tables. A sequence's base is its first row, or the place of its first page in the list of pages.

    rows: (base, position, the sequence's first entry in `chunks` or -1), for each query.
    tiles: (first row, queries, first position, base, first entry in `chunks`, length). None crosses into a new chunk.
    singles, merges: the same, and as in `PagedBatch`, for the sequences in pages that have one query.
        With `exact`, every query is such a sequence.
    chunks: (base, first position), for the whole chunks of the other sequences.
    closing: the same for the chunks that end among the queries. Each single has an entry, at position -1 if idle.
    """
    (size, past, page), tile = chunking, sizes.queries(itemsize)
    bases = starts(-(-lengths // page) if page else counts)
    if exact:
        s, rank = spread(counts)
        bases, counts, lengths = bases[s], 0 * s + 1, (lengths - counts)[s] + rank + 1
    rows, known, single = starts(counts), lengths - counts, (counts == 1) & (page > 0)
    whole = np.where(single | (past == 0), 0, lengths // size)
    firsts = np.where(single, -1, starts(whole))
    s, rank = spread(counts)
    per_row = np.stack([bases[s], known[s] + rank, firsts[s]], 1)

    def described(s: Ints, start: Ints, end: Ints) -> Ints:
        return np.stack([rows[s] + start - known[s], end - start, start, bases[s], firsts[s], lengths[s]], 1)

    s, rank = spread(np.where(single | (counts == 0), 0, -(-lengths // size) - known // size))
    chunk = (known[s] // size + rank) * size
    start, end = np.maximum(chunk, known[s]), np.minimum(chunk + size, lengths[s])
    closed = np.stack([bases[s], chunk], 1)[(end == chunk + size) & (past > 0)]
    part, rank = spread(-(-(end - start) // tile))
    start = start[part] + rank * tile
    tiles = described(s[part], start, np.minimum(start + tile, end[part]))
    s, rank = spread(whole)
    chunks, s = np.stack([bases[s], rank * size], 1), np.flatnonzero(single)
    parts, idle = sizes.decode_parts(len(s), heads, exact), (lengths[s] % size > 0) | (past == 0)
    merges = np.stack([rows[s], np.arange(len(s)) * parts, np.full(len(s), parts)], 1)
    closing = np.concatenate([closed, np.stack([bases[s], np.where(idle, -1, lengths[s] - size)], 1)])
    return [per_row, tiles, described(s, known[s], lengths[s]), merges, chunks, closing]


def plan_size(chunking: Chunking, tokens: int, sequences: int) -> int:
    """An upper bound on the integers in a plan, without `chunks`."""
    touched = tokens // chunking.size + 2 * sequences
    return 14 * tokens + 8 * (touched + tokens // 32)
