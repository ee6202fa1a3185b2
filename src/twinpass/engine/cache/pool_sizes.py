"""How the memory of the KV cache is divided among groups of layers whose windows differ.

The groups that see furthest get `num_kv_blocks` pages. A group with a shorter window never gets more, since sequences
that fit its window need as many pages in every group, and longer ones need fewer there.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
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
    pools = _Pools(config, kinds, budget)
    num_kv_blocks = config.num_kv_blocks
    if num_kv_blocks is None:
        balanced = pools.grow_alike()
        num_kv_blocks = max(balanced, pools.make_room_for_one_context(balanced))
        num_kv_blocks = min(num_kv_blocks, config.max_kv_blocks or num_kv_blocks)
    return pools.give_rest_to_shorter_windows(num_kv_blocks)


class _Pools:
    """The steps by which a budget is divided. The first two each propose a `num_kv_blocks`."""

    def __init__(self, config: EngineConfig, kinds: Sequence[PageKind], budget: int) -> None:
        self._kinds = kinds
        self._budget = budget
        self._demands = _demands(config, kinds)
        windows = [kind.window for kind in kinds]
        self._widest_window = None if None in windows else max(window or 0 for window in windows)
        self._widest_demand = self._demands[windows.index(self._widest_window)]

    def grow_alike(self) -> int:
        """Grow all pools alike, which suits short sequences. A shorter window's stops once it holds a full batch."""
        limits = [demand.full_batch for demand in self._demands]
        return self._largest_that_fits(self._widest_demand.most, partial(self._sizes, limits=limits))

    def make_room_for_one_context(self, balanced: int) -> int:
        """Shrink the shorter windows' pools from their `balanced` size, and grow the others towards a whole context."""
        limits = [
            max(demand.one_sequence, min(balanced, demand.full_batch) // _MAX_SHRINKING) for demand in self._demands
        ]
        return self._largest_that_fits(self._widest_demand.one_sequence, partial(self._sizes, limits=limits))

    def give_rest_to_shorter_windows(self, num_kv_blocks: int) -> PoolSizes:
        """Grow the shorter windows' pools into what the others leave. Each holds one sequence whatever the budget."""

        def sizes_for(pages: int) -> PoolSizes:
            limits = [min(max(pages, demand.one_sequence), demand.most) for demand in self._demands]
            return self._sizes(num_kv_blocks, limits)

        return sizes_for(self._largest_that_fits(num_kv_blocks, sizes_for))

    def _sizes(self, num_kv_blocks: int, limits: Sequence[int]) -> PoolSizes:
        """Give each group `num_kv_blocks` pages, but a shorter window no more than its limit."""
        return tuple(
            num_kv_blocks if kind.window == self._widest_window else min(num_kv_blocks, limit)
            for kind, limit in zip(self._kinds, limits, strict=True)
        )

    def _largest_that_fits(self, most: int, sizes_for: Callable[[int], PoolSizes]) -> int:
        """Return the largest number of pages up to `most` whose pools fit the budget, or 0."""
        candidates = range(1, most + 1)
        return bisect_right(candidates, self._budget, key=lambda pages: total_bytes(self._kinds, sizes_for(pages)))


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
