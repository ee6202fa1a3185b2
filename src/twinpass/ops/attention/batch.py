"""One step's sequences, and their division into equal pieces of work for the attention kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.backend import ceil_div, wide_dtype
from ..runtime.packing import Ints, spread, starts, upload
from . import sizes


class AttentionShape(NamedTuple):
    q_heads: int
    kv_heads: int
    dim: int
    block_size: int
    dtype: torch.dtype


class Group(NamedTuple):
    """Sequences that the twin attends to in one padded call."""

    rows: Tensor  # [sequences, queries] into q
    keys: Tensor  # [sequences, kv_heads, length] into the cache seen as [-1, D]
    visible: Tensor  # [sequences, 1, queries, length]


@dataclass(frozen=True)
class PagedBatch:
    """Sequence s brings the last `counts[s]` of its `lengths[s]` tokens as queries, packed in order.

    `pages` lists the `ceil(length / block_size)` pages of every sequence in turn. The other tensors come from `plan`.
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
    ) -> "PagedBatch":
        """Check and plan a batch for `q[T, q_heads, D]` and a cache. `pages[s]` are the pages of sequence s."""
        _, total, kv_heads, block_size, dim = cache.shape
        used: list[int] = []
        for count, length, own in zip(counts, lengths, pages, strict=True):
            needed = ceil_div(length, block_size)
            if not 1 <= count <= length or len(own) < needed or not all(0 <= page < total for page in own):
                raise ValueError(f"{count} queries on {length} tokens do not fit pages {own} of a cache of {total}")
            used += own[:needed]
        geometry = AttentionShape(q.shape[1], kv_heads, dim, block_size, q.dtype)
        host = np.array(counts, dtype=np.int64), np.array(lengths, dtype=np.int64)
        tables = (torch.tensor(a, dtype=torch.int32, device=q.device) for a in (*plan(geometry, *host, exact), used))
        return cls(geometry, *host, *tables)

    @cached_property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def groups(self) -> list[Group]:
        """Sequences with one query count and lengths within a factor of two. Every layer of a step reuses them."""
        kv_heads, page, device = self.geometry.kv_heads, self.geometry.block_size, self.pages.device
        columns = np.stack([starts(self.counts), starts(-(-self.lengths // page)), self.lengths], 1)
        members: dict[tuple[int, int], list[int]] = {}
        for s, (count, length) in enumerate(zip(self.counts.tolist(), self.lengths.tolist(), strict=True)):
            members.setdefault((count, length.bit_length()), []).append(s)
        groups = []
        for (count, _), chosen in members.items():
            row, first_page, length = torch.tensor(columns[chosen], device=device).T[:, :, None]
            query, key = torch.arange(count, device=device), torch.arange(self.lengths[chosen].max(), device=device)
            held = key.minimum(length - 1)  # padding repeats the last key, because unwritten slots may hold NaN
            pages = self.pages[first_page + held // page].long()
            head = torch.arange(kv_heads, device=device)[:, None]
            keys = (pages[:, None] * kv_heads + head) * page + held[:, None] % page
            groups.append(Group(row + query, keys, key <= (length - count + query)[:, None, :, None]))
        return groups


class PackedBatch(NamedTuple):
    """Whole sequences whose keys are packed as the queries are."""

    geometry: AttentionShape
    tiles: Tensor  # as in `plan`
    queries: Tensor  # the same for the backward pass
    keys: Tensor  # (first row, length, first key)

    @classmethod
    @torch.inference_mode(False)
    def build(cls, geometry: AttentionShape, lengths: tuple[int, ...], device: torch.device) -> "PackedBatch":
        counts, shape = np.array(lengths), (geometry.dim, geometry.dtype.itemsize)
        rows, keys = starts(counts), sizes.keys_backward(*shape).own
        pairs = sizes.prefill(*shape).rows, sizes.queries_backward(*shape).own
        tables = [_plan_prefill(geometry, size, rows, counts, counts, rows) for size in pairs]
        s, rank = spread(-(-counts // keys))
        tables.append(np.stack([rows[s], counts[s], rank * keys], 1)[np.argsort(rank * keys - counts[s])])
        return cls(geometry, *(upload(table, device) for table in tables))


class Window(NamedTuple):
    """`count` queries from `row`, and `keys` keys in `pages`. Query i sees those up to number `position + i`."""

    row: int
    count: int  # type: ignore[assignment]
    position: int
    keys: int
    pages: Ints


class WindowBatch(NamedTuple):
    """No two of its windows have a query in common."""

    geometry: AttentionShape
    windows: Sequence[Window]
    rows_needed: int
    tiles: Tensor  # as in `plan`, and then the number of keys
    pages: Tensor

    @classmethod
    def build(cls, q: Tensor, cache: Tensor, windows: Sequence[tuple[int, int, int, int, list[int]]]) -> "WindowBatch":
        """Check and plan a batch for `q[T, q_heads, D]` and a cache. Each window has the fields of a `Window`."""
        (_, total, kv_heads, block_size, dim), checked, end = cache.shape, [], 0
        for row, count, position, keys, pages in sorted(windows, key=lambda own: own[0]):
            fits = len(pages) * block_size >= keys and all(0 <= page < total for page in pages)
            if row < end or count < 1 or position < 0 or keys < 1 or not fits:
                raise ValueError(f"the window at row {row} is empty, overlaps another, or does not fit its pages")
            checked.append(Window(row, count, position, keys, np.array(pages)))
            end = row + count
        if not checked:
            raise ValueError("give at least one window")
        return cls.plan(AttentionShape(q.shape[1], kv_heads, dim, block_size, q.dtype), checked, q.device)

    @classmethod
    def plan(cls, geometry: AttentionShape, windows: Sequence[Window], device: torch.device) -> "WindowBatch":
        rows, counts, positions, keys, owned = np.array([(*own[:4], len(own.pages)) for own in windows]).T
        pairs = sizes.prefill(geometry.dim, geometry.dtype.itemsize).rows
        tiles = _plan_prefill(geometry, pairs, rows, counts, positions + counts, starts(owned), keys)
        pages = np.concatenate([own.pages for own in windows])
        return cls(geometry, windows, int((rows + counts).max()), upload(tiles, device), upload(pages, device))


class Partial(NamedTuple):
    """Attention to the keys that have been seen so far, in at least fp32."""

    out: Tensor  # [T, q_heads, D]
    sums: Tensor  # [T, q_heads], the log-sum-exp of their scores in base 2

    @classmethod
    def blank(cls, q: Tensor) -> "Partial":
        dtype = wide_dtype(q.dtype)
        return cls(q.new_zeros(q.shape, dtype=dtype), q.new_full(q.shape[:2], -1e30, dtype=dtype))


def plan(geometry: AttentionShape, counts: Ints, lengths: Ints, exact: bool = False) -> tuple[Ints, Ints, Ints]:
    """The kernels' work lists, costliest first so that no long program starts last.

    tiles: (first row, queries, length, first page, first (token, head) pair), for sequences with several queries.
    parts: (row, first page, first key, end key, slot of the partial result or -1), for those with one.
    merges: (row, first slot, parts), for sequences split into several parts. With `exact` none is.
    The last two are padded with zeros to a size set by the number of sequences, as CUDA graphs need.
    """
    rows, first_pages = starts(counts), starts(-(-lengths // geometry.block_size))
    single = counts == 1
    if single.all():
        return np.zeros((0, 5), np.int32), *_plan_decode(geometry, rows, lengths, first_pages, exact)
    pairs = sizes.prefill(geometry.dim, geometry.dtype.itemsize).rows
    tiles = _plan_prefill(geometry, pairs, rows[~single], counts[~single], lengths[~single], first_pages[~single])
    return tiles, *_plan_decode(geometry, rows[single], lengths[single], first_pages[single], exact)


def plan_size(geometry: AttentionShape, tokens: int, sequences: int) -> int:
    """An upper bound on the integers in a plan."""
    pairs = sizes.prefill(geometry.dim, geometry.dtype.itemsize).rows
    tiles = tokens * (geometry.q_heads // geometry.kv_heads) // pairs + sequences
    return 5 * tiles + 8 * max(n + _splits(geometry, n) for n in range(1, sequences + 1))


def _plan_prefill(
    geometry: AttentionShape, pairs: int, rows: Ints, counts: Ints, lengths: Ints, first_pages: Ints, *more: Ints
) -> Ints:
    group = geometry.q_heads // geometry.kv_heads
    s, rank = spread(-(-counts * group // pairs))
    tiles = np.stack([rows[s], counts[s], lengths[s], first_pages[s], rank * pairs, *(own[s] for own in more)], 1)
    return tiles[np.argsort((counts - lengths)[s] - rank * pairs // group)]


def _splits(geometry: AttentionShape, sequences: int) -> int:
    return min(ceil_div(sizes.decode_programs(), geometry.kv_heads), sequences * sizes.MAX_PARTS)


def _plan_decode(
    geometry: AttentionShape, rows: Ints, lengths: Ints, first_pages: Ints, exact: bool
) -> tuple[Ints, Ints]:
    n = len(rows)
    if exact or n == 0:
        whole = np.stack([rows, first_pages, 0 * rows, lengths, 0 * rows - 1], 1)
        return whole[np.argsort(-lengths)], np.zeros((0, 3), np.int32)
    splits, tile = _splits(geometry, n), sizes.key_tile(geometry.dtype.itemsize)
    span = max(ceil_div(int(lengths.sum()), splits), ceil_div(int(lengths.max()), sizes.MAX_PARTS))
    span = ceil_div(span, tile) * tile
    pieces = (lengths + (span - 1)) // span
    s, rank = spread(pieces)
    split, start = pieces > 1, rank * span
    end = np.minimum(start + span, lengths[s])
    work = np.array([rows[s], first_pages[s], start, end, np.where(split[s], np.arange(len(s)), -1)]).T
    parts, merges = np.zeros((n + splits, 5), np.int32), np.zeros((min(n, splits), 3), np.int32)
    parts[: len(s)] = work[(start - end).argsort()]
    merged = np.array([rows, starts(pieces), pieces]).T[split]
    merges[: len(merged)] = merged
    return parts, merges
