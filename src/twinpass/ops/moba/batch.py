"""Sequences cut into MoBA's chunks, and the tables that divide them into work for the kernels.

The queries of all sequences are packed as the **rows** of `[T, H, D]`. A token's **position** counts from the start of
its sequence. The keys lie in one of two ways, and a sequence's **base** says where its keys begin:

    keys     shape                    base                             the key at a position is in
    packed   [T, H, D]                the sequence's first row         row `base + position`
    paged    [pages, H, page, D]      its start in the page table      page `pages[base + position // page]`

With paged keys, a sequence that brings one query is a **single**. Singles are left to the decode kernel, and all other
sequences take the past and the current pass. In exact mode singles take those two passes as well, as tiles of one
query, so that a query's bits do not depend on whether it is decoded, prefilled or trained on.

`plan` makes six tables of integers:

    table     an entry for each                  columns
    rows      query                              base, position, first chunk
    tiles     tile of queries, singles aside     first row, queries, first position, base, first chunk, length
    singles   single                             those of `tiles`
    merges    single                             row, first partial result, parts
    chunks    whole chunk, singles' aside        base, first position
    closing   chunk that this batch completes    base, first position

- "First chunk" is the sequence's first entry in `chunks`, or -1 for a single. So a query's pick j is the entry
  `first chunk + j`, and the past pass sorts the picks by that. "Length" is that of the whole sequence.
- No tile crosses into a new chunk, so its queries share their current chunk.
- A single's keys are divided into parts (split-K), whose results dense attention's `merge` finds by `merges`.
- `closing` lists the chunks whose mean keys must be computed. Every single has an entry, with the position -1 if it
  completes no chunk. So in a decode step the tables' sizes depend on the number of rows alone, as CUDA graphs need.

For example, take chunks and pages of 4 tokens, and one past chunk. A sequence of 8 tokens brings its last one, and a
sequence of 10 brings its last 4, at the positions 6 to 9:

    rows     (0, 7, -1)  (2, 6, 0)  (2, 7, 0)  (2, 8, 0)  (2, 9, 0)
    tiles    (1, 2, 6, 2, 0, 10)  (3, 2, 8, 2, 0, 10)
    singles  (0, 1, 7, 0, -1, 8)
    chunks   (2, 0)  (2, 4)
    closing  (2, 4)  (0, 4)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention.batch import PagedBatch
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.packing import Ints, spread, starts
from . import sizes

# In the order of `plan`'s result and of `ChunkBatch`'s fields.
TABLES = ("rows", "tiles", "singles", "merges", "chunks", "closing")
ROW_COLUMNS = 3
TILE_COLUMNS = 6  # of `tiles` and `singles`
MERGE_COLUMNS = 3
CHUNK_COLUMNS = 2  # of `chunks` and `closing`

_ANY_LENGTH = 2**31  # no position reaches it


class Chunking(NamedTuple):
    """How sequences are cut into chunks, and how their keys are stored."""

    size: int  # tokens in a chunk
    past: int  # earlier chunks that a query picks
    page: int = 0  # tokens in a page, or 0 if the keys are packed as the queries are

    @classmethod
    def of(cls, chunk_size: int, past_chunks: int, longest: int, page: int = 0, exact: bool = False) -> "Chunking":
        """Check the settings, and return the chunking for sequences of up to `longest` tokens.

        If no sequence has more chunks than a query sees, MoBA is dense causal attention. The result is then one chunk
        that holds any sequence, with no routing. That sums in another order, so if `exact` the chunks stay, and only
        picks that would be void for every query are dropped. That keeps the bits, because a query with no more earlier
        chunks than picks takes them all in order, however many picks there are.
        """
        for name, value, minimum in (("chunk_size", chunk_size, 1), ("past_chunks", past_chunks, 0)):
            if type(value) is not int or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        if exact:
            earlier_chunks = max(longest - 1, 0) // chunk_size
            useful_picks = next_pow2(earlier_chunks) if earlier_chunks else 0  # rounded, as each count is compiled
            return cls(size=chunk_size, past=min(past_chunks, useful_picks), page=page)
        if longest <= chunk_size * (past_chunks + 1):
            whole_tiles = ceil_div(max(longest, 1), sizes.LARGEST_PLAN_TILE)
            return cls(size=whole_tiles * sizes.LARGEST_PLAN_TILE, past=0, page=page)
        return cls(size=chunk_size, past=past_chunks, page=page)

    @property
    def means_per_page(self) -> int:
        """How many mean keys a page needs room for.

        A chunk's mean key is kept with the page in which the chunk ends, so it is shared and freed with that page.
        """
        return ceil_div(self.page, self.size) if self.past else 0


@dataclass(frozen=True)
class ChunkBatch:
    """The sequences of one call of MoBA. Make one for `paged_moba` with `build`.

    Sequence i brings the last `counts[i]` of its `lengths[i]` tokens as queries, packed in order. The tensors from
    `rows` to `closing` are the int32 tables of `plan`, on the inputs' device.
    """

    chunking: Chunking
    counts: Ints
    lengths: Ints
    pages: Tensor | None  # the page table, which lists the pages of every sequence in turn, or None for packed keys
    rows: Tensor
    tiles: Tensor
    singles: Tensor
    merges: Tensor
    chunks: Tensor
    closing: Tensor
    exact: bool = False  # whether it was planned for the exact back end

    @classmethod
    def build(
        cls,
        q: Tensor,
        cache: Tensor,
        counts: list[int],
        lengths: list[int],
        pages: list[list[int]],
        *,
        chunk_size: int,
        past_chunks: int,
        exact: bool = False,
    ) -> "ChunkBatch":
        """Check and plan a batch for `paged_moba` on `q[T, H, D]` and `cache[2, pages, H, block_size, D]`.

        Sequence i brings the last `counts[i]` of its `lengths[i]` tokens, and has the cache's pages `pages[i]`.
        """
        paged = PagedBatch.build(q, cache, counts, lengths, pages)
        # Later steps may be longer and will need the mean keys, so short sequences do not make this dense attention.
        chunking = Chunking.of(chunk_size, past_chunks, longest=_ANY_LENGTH, page=cache.shape[3])
        tables = plan(chunking, paged.counts, paged.lengths, heads=q.shape[1], itemsize=q.itemsize)
        return cls(chunking, paged.counts, paged.lengths, paged.pages, **_on_device(tables, q.device), exact=exact)

    @classmethod
    def whole(
        cls,
        counts: Sequence[int],
        chunk_size: int,
        past_chunks: int,
        itemsize: int,
        device: torch.device,
        exact: bool = False,
    ) -> "ChunkBatch":
        """Plan a batch of whole sequences with packed keys. Sequence i has `counts[i]` tokens, which may be 0."""
        lengths = np.array(counts, np.int64)
        chunking = Chunking.of(chunk_size, past_chunks, longest=max(counts), exact=exact)
        tables = plan(chunking, lengths, lengths, heads=1, itemsize=itemsize)  # heads matter only to singles
        return cls(chunking, counts=lengths, lengths=lengths, pages=None, **_on_device(tables, device), exact=exact)

    @cached_property
    def tokens(self) -> int:
        """The number of queries of all sequences together."""
        return int(self.counts.sum())


@torch.inference_mode(False)  # a plan is cached, and may serve a later call that autograd records
def _on_device(tables: list[Ints], device: torch.device) -> dict[str, Tensor]:
    """Copy `plan`'s tables to the device as int32, and return them by name."""
    return {name: torch.tensor(table, dtype=torch.int32).to(device) for name, table in zip(TABLES, tables, strict=True)}


def plan(chunking: Chunking, counts: Ints, lengths: Ints, heads: int, itemsize: int) -> list[Ints]:
    """Return the tables in the order of `TABLES`. The module's docstring has their columns.

    Sequence i brings the last `counts[i]` of its `lengths[i]` tokens. `itemsize` is that of the queries' dtype.
    """
    size, past, page = chunking
    bases = starts((lengths + (page - 1)) // page if page else counts)
    first_rows = starts(counts)
    cached_lengths = lengths - counts
    is_single = (counts == 1) & (page > 0)

    chunk_counts = np.where(is_single | (past == 0), 0, lengths // size)
    first_chunks = np.where(is_single, -1, starts(chunk_counts))
    sequence, rank = spread(chunk_counts)
    chunks = np.stack([bases[sequence], rank * size], 1)

    sequence, rank = spread(counts)
    rows = np.stack([bases[sequence], cached_lengths[sequence] + rank, first_chunks[sequence]], 1)

    def tile_table(sequence: Ints, start: Ints, end: Ints) -> Ints:
        """Return an entry for each run of queries, from position `start` to `end` of `sequence`."""
        first_row = first_rows[sequence] + start - cached_lengths[sequence]
        return np.stack([first_row, end - start, start, bases[sequence], first_chunks[sequence], lengths[sequence]], 1)

    # Cut the queries of each sequence but the singles into spans, one for each chunk that they touch.
    first_touched = cached_lengths // size
    touched_counts = np.where(is_single | (counts == 0), 0, (lengths + (size - 1)) // size - first_touched)
    span_sequences, rank = spread(touched_counts)
    chunk_starts = (first_touched[span_sequences] + rank) * size
    span_starts = np.maximum(chunk_starts, cached_lengths[span_sequences])
    span_ends = np.minimum(chunk_starts + size, lengths[span_sequences])
    span_closes = (span_ends == chunk_starts + size) & (past > 0)
    closed_by_spans = np.stack([bases[span_sequences], chunk_starts], 1)[span_closes]

    # Cut each span into tiles.
    tile_size = sizes.plan_tile(itemsize)
    span, rank = spread((span_ends - span_starts + (tile_size - 1)) // tile_size)
    tile_starts = span_starts[span] + rank * tile_size
    tile_ends = np.minimum(tile_starts + tile_size, span_ends[span])
    tiles = tile_table(span_sequences[span], tile_starts, tile_ends)

    single = np.flatnonzero(is_single)
    singles = tile_table(single, cached_lengths[single], lengths[single])
    parts = sizes.decode_parts(len(single), heads)
    merges = np.stack([first_rows[single], np.arange(len(single)) * parts, np.full(len(single), parts)], 1)
    single_closes = (lengths[single] % size == 0) & (past > 0)
    closed_by_singles = np.stack([bases[single], np.where(single_closes, lengths[single] - size, -1)], 1)

    closing = np.concatenate([closed_by_spans, closed_by_singles])
    return [rows, tiles, singles, merges, chunks, closing]


def plan_size(chunking: Chunking, tokens: int, sequences: int) -> int:
    """Return an upper bound on the integers in a batch's tables, without `chunks`, which grows with the context."""
    per_single = TILE_COLUMNS + MERGE_COLUMNS + CHUNK_COLUMNS
    max_spans = tokens // chunking.size + 2 * sequences
    max_tiles = max_spans + tokens // sizes.SMALLEST_PLAN_TILE
    return ROW_COLUMNS * tokens + per_single * sequences + (TILE_COLUMNS + CHUNK_COLUMNS) * max_tiles
