"""One step's sequences, and their division into equal pieces of work for the attention kernels.

The host plans the work as tables of int32, and each program of a kernel reads one row. Throughout, a sequence's `row`
is the index in `q` of its first query, its `count` is how many queries it has, and its `length` how many keys. A pair
is one query head of one token. A sequence's pairs for a KV head are numbered token by token. A row of zeros in a table
is padding, and its programs exit at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.backend import ceil_div, wide_dtype
from ..runtime.packing import Ints, spread, starts, upload
from . import sizes

# The columns of the tables that `plan` describes. The kernels repeat these numbers as their strides.
_TILE_COLUMNS = 5
_PART_COLUMNS = 5
_MERGE_COLUMNS = 3

MAX_WINDOW = 1 << 23  # The kernels multiply a sliding window by the group size, in int32.


class AttentionShape(NamedTuple):
    """The sizes of a layer's attention that do not change from step to step."""

    q_heads: int
    kv_heads: int
    dim: int  # the head size, D
    block_size: int  # tokens in a page, or 0 where the keys are not paged
    dtype: torch.dtype
    window: int | None = None  # with a sliding window, a token sees itself and the `window - 1` tokens before it

    def first_visible_key(self, positions: Ints) -> Ints:
        """Return the earliest key that a token at each of these positions sees."""
        if self.window is None:
            return np.zeros_like(positions)
        return np.maximum(positions - (self.window - 1), 0)


class PaddedQueryGroup(NamedTuple):
    """Sequences with one count of queries, which the twin attends to in one call by padding their keys."""

    query_rows: Tensor  # [sequences, count], indices into q
    key_rows: Tensor  # [sequences, kv_heads, most keys], indices into the cache's keys seen as [-1, D]
    visible: Tensor  # [sequences, 1, count, most keys], the mask


@dataclass(frozen=True)
class PagedBatch:
    """A batch for `paged_attention`, in which sequence i brings the last `counts[i]` of its `lengths[i]` tokens.

    The sequences' queries are packed in order. `pages` is the page table: the `ceil(length / block_size)` pages of
    every sequence in turn. `tiles`, `parts` and `merges` come from `plan`. With a sliding window, a page that lies
    wholly before the window of its sequence's first query is never read, so any page may stand in its place.
    """

    geometry: AttentionShape
    counts: Ints
    lengths: Ints
    tiles: Tensor
    parts: Tensor
    merges: Tensor
    pages: Tensor

    @classmethod
    def build(
        cls,
        q: Tensor,
        cache: Tensor,
        counts: list[int],
        lengths: list[int],
        pages: list[list[int]],
        exact: bool = False,
        *,
        window: int | None = None,
    ) -> "PagedBatch":
        """Check and plan a batch for `q[T, q_heads, D]` and `cache[2, pages, kv_heads, block_size, D]`.

        `pages[i]` are the pages of sequence i. With `exact`, the batch suits the exact back end. With a `window`, a
        query sees its own token and the `window - 1` before it.
        """
        check_window(window)
        geometry = _geometry_of(q, cache)._replace(window=window)
        cache_pages = cache.shape[1]
        page_table: list[int] = []
        for count, length, sequence_pages in zip(counts, lengths, pages, strict=True):
            needed = ceil_div(length, geometry.block_size)
            if not 1 <= count <= length or len(sequence_pages) < needed or not _are_in(sequence_pages, cache_pages):
                raise ValueError(
                    f"{count} queries on {length} tokens do not fit pages {sequence_pages} of a cache of {cache_pages}"
                )
            page_table += sequence_pages[:needed]
        count_array = np.array(counts, dtype=np.int64)
        length_array = np.array(lengths, dtype=np.int64)
        tables = (*plan(geometry, count_array, length_array, exact), page_table)
        on_device = (torch.tensor(table, dtype=torch.int32, device=q.device) for table in tables)
        return cls(geometry, count_array, length_array, *on_device)

    @cached_property
    def tokens(self) -> int:
        """The number of queries in the batch, T."""
        return int(self.counts.sum())

    @cached_property
    def groups(self) -> list[PaddedQueryGroup]:
        """The twin's groups of sequences, which every layer of a step reuses.

        A group's numbers of visible keys are within a factor of two, so that little of its work is padding.
        """
        first_pages = starts(ceil_div(self.lengths, self.geometry.block_size))
        first_keys = self.geometry.first_visible_key(self.lengths - self.counts)
        key_counts = self.lengths - first_keys
        sequence_table = np.stack([starts(self.counts), first_pages, first_keys, self.lengths], 1)
        members: dict[tuple[int, int], list[int]] = {}
        for sequence, (count, key_count) in enumerate(zip(self.counts.tolist(), key_counts.tolist(), strict=True)):
            members.setdefault((count, key_count.bit_length()), []).append(sequence)
        return [self._pad(sequence_table[sequences], count) for (count, _), sequences in members.items()]

    def _pad(self, sequence_table: Ints, count: int) -> PaddedQueryGroup:
        """Return the group of sequences with `count` queries, given each one's (row, first page, first key, length)."""
        kv_heads = self.geometry.kv_heads
        block_size = self.geometry.block_size
        device = self.pages.device
        columns = torch.tensor(sequence_table, device=device).T[:, :, None]
        row, first_page, first_key, length = columns  # each [sequences, 1]
        query = torch.arange(count, device=device)
        key = first_key + torch.arange((sequence_table[:, 3] - sequence_table[:, 2]).max(), device=device)
        head = torch.arange(kv_heads, device=device)[:, None]
        stored_key = key.minimum(length - 1)  # Padding repeats the last key, because unwritten slots may hold NaN.
        page = self.pages[first_page + stored_key // block_size].long()
        query_position = length - count + query
        return PaddedQueryGroup(
            query_rows=row + query,
            key_rows=(page[:, None] * kv_heads + head) * block_size + stored_key[:, None] % block_size,
            visible=visibility(query_position, key, self.geometry.window)[:, None],
        )


class PackedBatch(NamedTuple):
    """A batch of whole sequences whose keys are packed as the queries are, with the work tables of both passes.

    `tables` holds those of `plan` on the device. Nothing on the host depends on their values, so a CUDA graph that was
    captured with them serves any lengths whose tables, of the same shapes, are then copied into them.
    """

    geometry: AttentionShape
    tables: Mapping[str, Tensor]

    @classmethod
    @torch.inference_mode(False)  # A batch is cached, so one built during inference may later serve training.
    def build(
        cls,
        geometry: AttentionShape,
        lengths: tuple[int, ...],
        device: torch.device,
        query_counts: tuple[int, ...] | None = None,
    ) -> "PackedBatch":
        """Plan a batch of sequences of these lengths, and put its tables on the device."""
        tables = cls.plan(geometry, lengths, query_counts=query_counts)
        return cls(geometry, {name: upload(table, device) for name, table in tables.items()})

    @staticmethod
    def plan(
        geometry: AttentionShape,
        lengths: Sequence[int],
        max_sequences: int | None = None,
        *,
        query_counts: Sequence[int] | None = None,
    ) -> dict[str, Ints]:
        """Return the int32 work tables for sequences of these lengths, by name.

        - `tiles` is for the forward pass: (row of queries, count of queries, length, row of keys, first pair).
        - `query_tiles` is for the gradient of q, with those columns too.
        - `key_tiles` is for the gradients of k and v, with the first key in place of the first pair.

        With `query_counts`, only that many of each sequence's last tokens have queries.
        With `max_sequences`, the tables are padded to shapes that depend only on it and on the sum of the lengths.
        """
        key_counts = np.array(lengths)
        counts = key_counts if query_counts is None else np.array(query_counts)
        rows = starts(counts)
        key_rows = starts(key_counts)
        itemsize = geometry.dtype.itemsize
        query_tile_pairs, tile_keys = sizes.planned_backward_rows(geometry.dim, itemsize)
        group_size = geometry.q_heads // geometry.kv_heads
        tokens = int(key_counts.sum())
        _check_sequence_count(len(counts), max_sequences)

        def finish(table: Ints, items: int, tile_size: int) -> Ints:
            """Return as int32, with any padding, a table that divides this many pairs or keys into tiles."""
            if max_sequences is None:
                return table.astype(np.int32)
            return _pad_rows(table, _max_tiles(items, tile_size, min(max_sequences, tokens)))

        def plan_pairs(tile_pairs: int) -> Ints:
            tiles = _plan_prefill(
                geometry, tile_pairs, rows=rows, counts=counts, lengths=key_counts, first_pages=key_rows
            )
            return finish(tiles, tokens * group_size, tile_pairs)

        sequence, tile_index = spread(ceil_div(key_counts, tile_keys))
        first_key = tile_index * tile_keys
        later_queries = np.minimum(key_counts[sequence] - first_key, counts[sequence])
        columns = [rows[sequence], counts[sequence], key_counts[sequence], key_rows[sequence], first_key]
        key_tiles = np.stack(columns, 1)[np.argsort(-later_queries)]
        return {
            "tiles": plan_pairs(sizes.planned_pairs(geometry.dim, itemsize)),
            "query_tiles": plan_pairs(query_tile_pairs),
            "key_tiles": finish(key_tiles, tokens, tile_keys),
        }


class Window(NamedTuple):
    """Some queries and one part of their keys. Query i sees the keys of that part up to number `position + i`.

    It has nothing to do with a sliding window.
    """

    row: int  # the index in q of the first query
    count: int  # type: ignore[assignment]  # how many queries there are
    position: int
    keys: int  # how many keys there are
    pages: Ints  # the pages that hold them


class WindowBatch(NamedTuple):
    """A batch for `partial_attention`. No two of its windows have a query in common."""

    geometry: AttentionShape
    windows: Sequence[Window]
    rows_needed: int  # q must have at least this many tokens
    tiles: Tensor  # the columns that `plan` describes, and then the window's number of keys
    pages: Tensor  # the pages of every window in turn

    @classmethod
    def build(cls, q: Tensor, cache: Tensor, windows: Sequence[tuple[int, int, int, int, list[int]]]) -> "WindowBatch":
        """Check and plan a batch for `q[T, q_heads, D]` and `cache[2, pages, kv_heads, block_size, D]`.

        Each window is a tuple with the fields of a `Window`.
        """
        _, cache_pages, _, block_size, _ = cache.shape
        checked = []
        previous_end = 0
        for row, count, position, keys, pages in sorted(windows, key=lambda window: window[0]):
            fits = len(pages) * block_size >= keys and _are_in(pages, cache_pages)
            if row < previous_end or count < 1 or position < 0 or keys < 1 or not fits:
                raise ValueError(f"the window at row {row} is empty, overlaps another, or does not fit its pages")
            checked.append(Window(row, count, position, keys, np.array(pages)))
            previous_end = row + count
        if not checked:
            raise ValueError("give at least one window")
        return cls.plan(_geometry_of(q, cache), checked, q.device)

    @classmethod
    def plan(cls, geometry: AttentionShape, windows: Sequence[Window], device: torch.device) -> "WindowBatch":
        """Plan a batch of windows that are known to fit."""
        if geometry.window is not None:
            raise ValueError(f"partial attention has no sliding window, and the layer has one of {geometry.window}")
        table = np.array([(row, count, position, keys, len(pages)) for row, count, position, keys, pages in windows])
        rows, counts, positions, key_counts, page_counts = table.T
        tiles = _plan_prefill(
            geometry,
            tile_pairs=sizes.partial(geometry.dim, geometry.dtype.itemsize).pairs,
            rows=rows,
            counts=counts,
            lengths=positions + counts,
            first_pages=starts(page_counts),
            key_counts=key_counts,
        )
        page_table = np.concatenate([window.pages for window in windows])
        rows_needed = int((rows + counts).max())
        return cls(geometry, windows, rows_needed, upload(tiles, device), upload(page_table, device))


class Partial(NamedTuple):
    """Attention to the keys that have been seen so far, in at least float32."""

    out: Tensor  # [T, q_heads, D]
    sums: Tensor  # [T, q_heads], the log-sum-exp of those keys' scores, in base 2

    @classmethod
    def blank(cls, q: Tensor) -> "Partial":
        """Return the result for `q[T, q_heads, D]` before any key has been seen."""
        dtype = wide_dtype(q.dtype)
        return cls(q.new_zeros(q.shape, dtype=dtype), q.new_full(q.shape[:2], -1e30, dtype=dtype))


def visibility(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """Return the mask `[..., queries, keys]` of which keys each query sees, given their positions in one sequence."""
    queries = query_positions[..., :, None]
    keys = key_positions[..., None, :]
    visible = keys <= queries
    if window is not None:
        visible &= keys > queries - window
    return visible


def check_window(window: int | None) -> None:
    """Raise unless this is the size of a sliding window, or None."""
    if window is not None and (type(window) is not int or not 1 <= window <= MAX_WINDOW):
        raise ValueError(f"window must be an integer from 1 to {MAX_WINDOW:,}, or None for no window, not {window!r}")


def _geometry_of(q: Tensor, cache: Tensor) -> AttentionShape:
    _, _, kv_heads, block_size, head_dim = cache.shape
    return AttentionShape(q.shape[1], kv_heads, head_dim, block_size, q.dtype)


def _are_in(pages: Sequence[int], cache_pages: int) -> bool:
    """Return whether a cache of `cache_pages` pages has all of these."""
    return all(0 <= page < cache_pages for page in pages)


def plan(
    geometry: AttentionShape, counts: Ints, lengths: Ints, exact: bool = False, max_sequences: int | None = None
) -> tuple[Ints, Ints, Ints]:
    """Return the kernels' three work tables, each with its costliest rows first so that no long program starts last.

    - `tiles` is for sequences with several queries: (row, count, length, first page, first pair).
    - `parts` is for sequences with one query: (row, first page, first key, end key, slot). The slot is where the
      part's result waits to be merged, or -1 if the part is all that its query sees.
    - `merges` is for sequences that were split into several parts: (row, first slot, number of parts).

    A first page is an index into the page table. `parts` and `merges` are padded with zeros to sizes that the number
    of sequences alone sets, as CUDA graphs need. With `exact` no sequence is split, since the split depends on the
    batch and changes bits.

    With `max_sequences`, all three are padded to shapes that depend only on it and on the sum of the counts, so that
    one CUDA graph serves every mix of prompts and decoding sequences.
    """
    if max_sequences is not None:
        _check_sequence_count(len(counts), max_sequences)
        table_rows = _max_table_rows(geometry, int(counts.sum()), max_sequences, exact)
        tiles, parts, merges = map(_pad_rows, plan(geometry, counts, lengths, exact), table_rows)
        return tiles, parts, merges
    rows = starts(counts)
    first_pages = starts(ceil_div(lengths, geometry.block_size))
    decoding = counts == 1
    if decoding.all():
        parts, merges = _plan_decode(geometry, rows, lengths, first_pages, exact)
        return np.zeros((0, _TILE_COLUMNS), np.int32), parts, merges
    prefilling = ~decoding
    tiles = _plan_prefill(
        geometry,
        tile_pairs=sizes.planned_pairs(geometry.dim, geometry.dtype.itemsize),
        rows=rows[prefilling],
        counts=counts[prefilling],
        lengths=lengths[prefilling],
        first_pages=first_pages[prefilling],
    )
    parts, merges = _plan_decode(geometry, rows[decoding], lengths[decoding], first_pages[decoding], exact)
    return tiles, parts, merges


def plan_size(geometry: AttentionShape, tokens: int, sequences: int) -> int:
    """Return an upper bound on the integers in a `plan` of up to this many query tokens and sequences."""
    tiles, parts, merges = _max_table_rows(geometry, tokens, sequences, exact=False)
    return _TILE_COLUMNS * tiles + _PART_COLUMNS * parts + _MERGE_COLUMNS * merges


def _max_table_rows(geometry: AttentionShape, tokens: int, sequences: int, exact: bool) -> tuple[int, int, int]:
    """Return the most rows that `tiles`, `parts` and `merges` need for up to this many query tokens and sequences."""
    tile_pairs = sizes.planned_pairs(geometry.dim, geometry.dtype.itemsize)
    group_size = geometry.q_heads // geometry.kv_heads
    prefilling = min(sequences, tokens // 2)
    tiles = _max_tiles(tokens * group_size, tile_pairs, prefilling) if prefilling else 0
    decoding = min(sequences, tokens)
    if not _splits_keys(geometry, exact):
        return tiles, decoding, 0
    target_parts = _target_parts(geometry, decoding)
    return tiles, decoding + target_parts, min(decoding, target_parts)


def _max_tiles(items: int, tile_size: int, sequences: int) -> int:
    """Return the most tiles that `items` pairs or keys take, if each of the sequences may end in a partial tile."""
    return (items + sequences * (tile_size - 1)) // tile_size


def _pad_rows(table: Ints, rows: int) -> Ints:
    """Return a table as int32, with rows of zeros after its own up to this many."""
    padded = np.zeros((rows, table.shape[1]), np.int32)
    padded[: len(table)] = table
    return padded


def _check_sequence_count(sequences: int, max_sequences: int | None) -> None:
    if max_sequences is not None and sequences > max_sequences:
        raise ValueError(f"the batch has {sequences} sequences, and max_sequences is {max_sequences}")


def _plan_prefill(
    geometry: AttentionShape,
    tile_pairs: int,
    *,
    rows: Ints,
    counts: Ints,
    lengths: Ints,
    first_pages: Ints,
    key_counts: Ints | None = None,
) -> Ints:
    """Return the `tiles` of `plan`, with `tile_pairs` pairs in each. Any `key_counts` become a sixth column."""
    group_size = geometry.q_heads // geometry.kv_heads
    sequence, tile_index = spread(ceil_div(counts * group_size, tile_pairs))
    first_pair = tile_index * tile_pairs
    columns = [rows[sequence], counts[sequence], lengths[sequence], first_pages[sequence], first_pair]
    if key_counts is not None:
        columns.append(key_counts[sequence])
    earlier_keys = (lengths - counts)[sequence] + first_pair // group_size
    return np.stack(columns, 1)[np.argsort(-earlier_keys)]


def _splits_keys(geometry: AttentionShape, exact: bool) -> bool:
    """Return whether the keys of a decoding sequence may be split into several parts."""
    return not exact and (geometry.window is None or geometry.window > sizes.MAX_UNSPLIT_WINDOW)


def _target_parts(geometry: AttentionShape, sequences: int) -> int:
    """Return into how many equal parts the keys of this many decoding sequences should go, to fill the GPU."""
    return min(ceil_div(sizes.decode_programs(geometry.dim), geometry.kv_heads), sequences * sizes.MAX_PARTS)


def _plan_decode(
    geometry: AttentionShape, rows: Ints, lengths: Ints, first_pages: Ints, exact: bool
) -> tuple[Ints, Ints]:
    """Return the `parts` and `merges` of `plan`, for sequences that each have one query."""
    sequences = len(rows)
    first_keys = geometry.first_visible_key(lengths - 1)
    if not _splits_keys(geometry, exact) or sequences == 0:
        no_slots = np.full_like(rows, -1)
        whole_sequences = np.stack([rows, first_pages, first_keys, lengths, no_slots], 1)
        return whole_sequences[np.argsort(first_keys - lengths)], np.zeros((0, _MERGE_COLUMNS), np.int32)

    # Every part but a sequence's last has the same whole number of key tiles, and tiles lie at fixed positions.
    target_parts = _target_parts(geometry, sequences)
    key_tile = sizes.key_tile(geometry.dtype.itemsize)
    origins = first_keys // key_tile * key_tile
    key_counts = lengths - origins
    part_keys = max(ceil_div(int(key_counts.sum()), target_parts), ceil_div(int(key_counts.max()), sizes.MAX_PARTS))
    part_keys = ceil_div(part_keys, key_tile) * key_tile
    part_counts = (key_counts + (part_keys - 1)) // part_keys
    is_split = part_counts > 1

    sequence, part_index = spread(part_counts)
    part_origin = origins[sequence] + part_index * part_keys
    first_key = np.maximum(part_origin, first_keys[sequence])
    end_key = np.minimum(part_origin + part_keys, lengths[sequence])
    slot = np.where(is_split[sequence], np.arange(len(sequence)), -1)
    live_parts = np.array([rows[sequence], first_pages[sequence], first_key, end_key, slot]).T
    parts = np.zeros((sequences + target_parts, _PART_COLUMNS), np.int32)
    parts[: len(live_parts)] = live_parts[(first_key - end_key).argsort()]

    live_merges = np.array([rows, starts(part_counts), part_counts]).T[is_split]
    merges = np.zeros((min(sequences, target_parts), _MERGE_COLUMNS), np.int32)
    merges[: len(live_merges)] = live_merges
    return parts, merges
