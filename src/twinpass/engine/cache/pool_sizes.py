"""How the memory of the KV cache is divided among groups of layers whose windows differ.

The groups that see furthest get `num_kv_blocks` pages. A group with a shorter window never gets more, since sequences
that fit its window need as many pages in every group, and longer ones need fewer there.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..config import EngineConfig
from ..scheduling.pages import CHUNK_MULTIPLE, pages_per_window

# Beside a sequence's window there is room for a chunk of its prompt: as many tokens as these bytes hold in all the
# windowed groups, but enough to keep a GPU busy.
CHUNK_BYTES = 256 * 2**20
MIN_CHUNK_TOKENS = 2048
_MAX_SHRINKING = 4  # the most by which the shorter windows' pools are divided to make room for one whole context

PoolSizes = tuple[int, ...]  # the pages of each paged group


class PageKind(NamedTuple):
    """The pages of one group of layers."""

    page_bytes: int
    window: int | None


class _Demand(NamedTuple):
    """The pages that a group can use."""

    one_sequence: int  # for one sequence of any length, with a chunk of its prompt
    full_batch: int  # for `max_num_seqs` of them, of which one is in its prompt
    most: int  # with each in its prompt, which at other times is room for the prefix cache


def total_bytes(kinds: Sequence[PageKind], sizes: Sequence[int]) -> int:
    """Return the memory of pools of these sizes, each with its scratch page."""
    return sum(kind.page_bytes * (size + 1) for kind, size in zip(kinds, sizes, strict=True))


def size_pools(config: EngineConfig, kinds: Sequence[PageKind], budget: int) -> PoolSizes:
    """Return the pages of each group. They fit `budget` bytes unless the config's `num_kv_blocks` asks for more."""
    windows = [kind.window for kind in kinds]
    widest = None if None in windows else max(window or 0 for window in windows)
    demands = _demands(config, kinds)

    def sizes(num_kv_blocks: int, limits: Sequence[int]) -> PoolSizes:
        pairs = zip(windows, limits, strict=True)
        return tuple(num_kv_blocks if window == widest else min(num_kv_blocks, limit) for window, limit in pairs)

    def largest_that_fits(most: int, sizes_for: Callable[[int], PoolSizes]) -> int:
        return bisect_right(range(1, most + 1), budget, key=lambda pages: total_bytes(kinds, sizes_for(pages)))

    num_kv_blocks = config.num_kv_blocks
    if num_kv_blocks is None:
        # All pools grow alike, which suits short sequences, until the shorter windows hold a full batch.
        widest_demand = demands[windows.index(widest)]
        full_batch = [demand.full_batch for demand in demands]
        balanced = largest_that_fits(widest_demand.most, lambda pages: sizes(pages, full_batch))
        # If that leaves no room for one whole context, the shorter windows give some up.
        lean = [max(demand.one_sequence, min(balanced, demand.full_batch) // _MAX_SHRINKING) for demand in demands]
        num_kv_blocks = max(balanced, largest_that_fits(widest_demand.one_sequence, lambda pages: sizes(pages, lean)))

    def with_shorter_windows_at(pages: int) -> PoolSizes:
        return sizes(num_kv_blocks, [min(max(pages, demand.one_sequence), demand.most) for demand in demands])

    return with_shorter_windows_at(largest_that_fits(num_kv_blocks, with_shorter_windows_at))


def _demands(config: EngineConfig, kinds: Sequence[PageKind]) -> list[_Demand]:
    windowed_page_bytes = sum(kind.page_bytes for kind in kinds if kind.window is not None)
    affordable_tokens = CHUNK_BYTES * config.block_size // max(windowed_page_bytes, 1)
    chunk_tokens = max(affordable_tokens // CHUNK_MULTIPLE * CHUNK_MULTIPLE, MIN_CHUNK_TOKENS)
    chunk_pages = -(-min(chunk_tokens, config.max_step_tokens) // config.block_size)
    context_pages = config.max_pages_per_sequence
    demands = []
    for _, window in kinds:
        window_pages = context_pages if window is None else pages_per_window(window, config.block_size)
        one_sequence = min(window_pages + chunk_pages, context_pages)
        most = config.max_num_seqs * one_sequence
        demands.append(_Demand(one_sequence, min(config.max_num_seqs * window_pages + chunk_pages, most), most))
    return demands
