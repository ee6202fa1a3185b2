"""Which pages each sequence holds, and the prefix cache through which sequences share them."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .pool import Pool
from .prefixes import Prefixes
from .request import TokenSequence

# A chunk that is cut to what a windowed pool holds is a multiple of this, which fills matmul tiles and prompt graphs.
CHUNK_MULTIPLE = 256


class PageCopy(NamedTuple):
    """A page that is copied before a step, so that a forked sequence can write on in a copy of its sibling's."""

    group: int  # counted among the paged groups
    source: int
    target: int


def pages_per_window(window: int, block_size: int) -> int:
    """Return the most pages that a token and the `window - 1` before it lie in."""
    return -(-(window - 1) // block_size) + 1


class PagePool(Pool):
    """The pages of one group of layers, whose tokens see the newest `window` tokens, or with None, all."""

    def __init__(self, size: int, block_size: int, window: int | None) -> None:
        super().__init__(size)
        self.block_size = block_size
        self.window = window
        self.scratch_page = size  # stands in a page table for each page that has left the window

    def first_visible_page(self, position: int) -> int:
        """Return the index in a page table of the first page that the token at this position reads."""
        return 0 if self.window is None else max(position - self.window + 1, 0) // self.block_size

    def first_table_length(self, position: int, num_tokens: int) -> int:
        """Return the length of the page table with which a sequence of `num_tokens` starts at `position`.

        It reaches the last token, or if that is further, the end of one window's pages.
        """
        num_pages = -(-num_tokens // self.block_size)
        if self.window is None:
            return num_pages
        return min(num_pages, self.first_visible_page(position) + pages_per_window(self.window, self.block_size))

    def headroom(self, num_running: int) -> int:
        """Return how many pages a prompt leaves for running sequences to grow into, lest one be preempted at once."""
        return min(num_running, self.size // 32)


class PageManager:
    """A pool for each group of layers whose state is paged. A running sequence has a page table in each.

    In a pool without a window, a sequence gets pages for all its tokens when it starts. In one with a window, it gets
    them chunk by chunk, and gives back those that it can no longer see. A model whose layers are all recurrent has no
    pools, and then every sequence fits.
    """

    def __init__(self, pools: Sequence[PagePool], prefixes: Prefixes) -> None:
        self.pools = list(pools)
        self.prefixes = prefixes
        self.block_size = prefixes.block_size
        self.windowed_pools = {group: pool for group, pool in enumerate(pools) if pool.window is not None}

    @property
    def num_pages(self) -> int:
        """The size of the largest pool."""
        return max((pool.size for pool in self.pools), default=0)

    @property
    def num_held_pages(self) -> int:
        """The most pages that sequences hold in any one pool."""
        return max((pool.size - pool.free for pool in self.pools), default=0)

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max((1 - pool.free / pool.size for pool in self.pools), default=0.0)

    def count_cached_tokens(self, sequence: TokenSequence, has_snapshot: Callable[[bytes], bool] | None) -> int:
        """Return the furthest position from which the prefix cache lets a waiting sequence start.

        That takes all earlier pages in a pool without a window, and the window's pages in one with. A model with
        recurrent layers also needs `has_snapshot` to be true of the last page's key.
        """
        if not self.pools and has_snapshot is None:
            return 0
        key = self.prefixes.key
        num_pages = self.prefixes.max_cached_pages(sequence)
        for pool in self.pools:
            if pool.window is None:
                missing = (index for index in range(num_pages) if pool.find(key(sequence, index)) is None)
                num_pages = next(missing, num_pages)
        while num_pages:
            if has_snapshot is not None and not has_snapshot(key(sequence, num_pages - 1)):
                num_pages -= 1
            elif (missing_page := self._missing_window_page(sequence, num_pages)) is not None:
                num_pages = missing_page  # the window of every position in between needs that page too
            else:
                break
        return num_pages * self.block_size

    def try_allocate(
        self, sequence: TokenSequence, position: int, sibling: TokenSequence | None, num_running: int
    ) -> list[PageCopy] | None:
        """Give a waiting sequence its page tables, with the state of its first `position` tokens in them.

        That state is shared with `sibling`, or without one, with the prefix cache. The result lists the pages to copy,
        and is None if the sequence does not fit.
        """
        num_full = position // self.block_size
        demands = []
        for group, pool in enumerate(self.pools):
            indices = range(pool.first_visible_page(position), num_full)
            if sibling is None:
                shared_pages = [self._cached_page(pool, sequence, index) for index in indices]
            else:
                shared_pages = sibling.page_tables[group][indices.start : indices.stop].tolist()
            num_new = pool.first_table_length(position, len(sequence.token_ids)) - num_full
            num_revived = sum(pool.references[page] == 0 for page in shared_pages)
            if num_new + num_revived + pool.headroom(num_running) > pool.free:
                return None
            demands.append((pool, shared_pages, num_new))

        sequence.page_tables = []
        for pool, shared_pages, num_new in demands:
            table = array("i", [pool.scratch_page]) * (num_full - len(shared_pages))
            table.extend([pool.share(page) for page in shared_pages])
            table.extend([pool.take() for _ in range(num_new)])
            sequence.page_tables.append(table)
        sequence.num_published_pages = num_full
        if sibling is None or position % self.block_size == 0:
            return []
        tables = zip(sibling.page_tables, sequence.page_tables, strict=True)
        return [PageCopy(group, source[num_full], target[num_full]) for group, (source, target) in enumerate(tables)]

    def try_grow(self, sequence: TokenSequence) -> bool:
        """See that a running sequence has a page for its next token in every pool. Return False if one has run out."""
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            if sequence.num_computed >= len(table) * self.block_size:
                if not pool.free:
                    return False
                table.append(pool.take())
        return True

    def grow_windows(self, sequence: TokenSequence, end: int, num_others: int) -> int:
        """Give a sequence windowed pages for a chunk up to `end`, or as far as they last. Return where that is."""
        start = sequence.num_computed
        for group, pool in self.windowed_pools.items():
            num_spare = max(pool.free - pool.headroom(num_others), 0)
            room = (len(sequence.page_tables[group]) + num_spare) * self.block_size - start
            if start + room < end:
                end = start + (room // CHUNK_MULTIPLE * CHUNK_MULTIPLE or room)
        for group, pool in self.windowed_pools.items():
            table = sequence.page_tables[group]
            table.extend([pool.take() for _ in range(len(table), -(-end // self.block_size))])
        return end

    def slide_windows(self, sequences: Sequence[TokenSequence]) -> None:
        """Take back the pages that running sequences' next tokens cannot see. No step may be half scheduled."""
        for group, pool in self.windowed_pools.items():
            for sequence in sequences:
                table = sequence.page_tables[group]
                first_visible = pool.first_visible_page(sequence.num_computed)
                if first_visible and table[first_visible - 1] != pool.scratch_page:
                    self._release_passed_pages(sequence, pool, table, first_visible)

    def holds_window_of(self, sequence: TokenSequence, position: int) -> bool:
        """Return whether a running sequence still has the pages that its token at this earlier position read."""
        return not any(
            pool.scratch_page in sequence.page_tables[group][pool.first_visible_page(position) :]
            for group, pool in self.windowed_pools.items()
        )

    def publish(self, sequence: TokenSequence) -> None:
        """Offer the prefix cache those of a sequence's pages that have become full of tokens that the host knows."""
        num_full = min(sequence.num_computed, len(sequence.token_ids)) // self.block_size
        if self.prefixes.may_publish(sequence):
            for index in range(sequence.num_published_pages, num_full):
                for pool, table in zip(self.pools, sequence.page_tables, strict=True):
                    pool.publish(table[index], self.prefixes.key(sequence, index))
        sequence.num_published_pages = max(sequence.num_published_pages, num_full)

    def release(self, sequence: TokenSequence) -> None:
        """Take back all the pages of a sequence. The full ones stay in the prefix cache until they are needed."""
        self.publish(sequence)
        self.slide_windows([sequence])
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            if pool.window is None:
                pool.release(table)
                continue
            for index in reversed(range(pool.first_visible_page(sequence.num_computed), len(table))):
                self._release_and_keep(sequence, pool, table[index], index)
        sequence.page_tables = []

    def _release_passed_pages(
        self, sequence: TokenSequence, pool: PagePool, table: "array[int]", first_visible: int
    ) -> None:
        """Release the pages of a table before `first_visible`, and put the scratch page in their place."""
        self.publish(sequence)
        passed = range(table.count(pool.scratch_page), first_visible)
        worth_keeping = self._pages_before_resume_points(sequence, pool, passed)
        for index in passed:
            if index in worth_keeping:
                self._release_and_keep(sequence, pool, table[index], index)
            else:  # or one long prompt would push the last window of every conversation out of the prefix cache
                pool.release([table[index]])
                pool.evict_first(table[index])
            table[index] = pool.scratch_page

    def _release_and_keep(self, sequence: TokenSequence, pool: PagePool, page: int, index: int) -> None:
        """Release a windowed page, and see that the prefix cache keeps its content for as long as it can.

        The page may have been refused when it was offered, for an equal one that is gone by now or is the next to go.
        """
        if index < sequence.num_published_pages and self.prefixes.may_publish(sequence):
            key = self.prefixes.key(sequence, index)
            pool.publish(page, key)
            pool.evict_last(self._cached_page(pool, sequence, index))
        pool.release([page])

    def _cached_page(self, pool: PagePool, sequence: TokenSequence, index: int) -> int:
        page = pool.find(self.prefixes.key(sequence, index))
        assert page is not None
        return page

    def _missing_window_page(self, sequence: TokenSequence, num_pages: int) -> int | None:
        """Return the index of a page that a window needs after `num_pages` pages and that is not cached, if any."""
        for pool in self.windowed_pools.values():
            for index in range(pool.first_visible_page(num_pages * self.block_size), num_pages):
                if pool.find(self.prefixes.key(sequence, index)) is None:
                    return index
        return None

    def _pages_before_resume_points(self, sequence: TokenSequence, pool: PagePool, pages: range) -> set[int]:
        """Return which of these pages a prompt needs that resumes at a branch point or at the end of this prompt."""
        if not self.prefixes.may_publish(sequence):
            return set()
        prompt_ends = self.prefixes.prompt_ends(sequence.request)
        needed: set[int] = set()
        for num_pages in range(pages.start + 1, len(sequence.request.prompt) // self.block_size + 1):
            first_visible = pool.first_visible_page(num_pages * self.block_size)
            if first_visible >= pages.stop:
                break
            if num_pages in prompt_ends or self.prefixes.is_branch_point(sequence, num_pages - 1):
                needed.update(range(first_visible, num_pages))
        return needed
