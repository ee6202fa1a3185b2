"""Which pages each sequence holds, and the prefix cache through which sequences share them."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from .request import TokenSequence


class PageCopy(NamedTuple):
    """A page that is copied before a step, so that a forked sequence can write on in a copy of its sibling's."""

    group: int  # counted among the paged groups
    source: int
    target: int


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Name a full page by every token up to its end. A collision would serve another prompt's KV, hence SHA-256."""
    return sha256(previous + array("i", tokens).tobytes()).digest()


class PagePool:
    """Reference-counted pages. A free page keeps its published content until the pool has no blank one left."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * size
        self._blank = list(range(size - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free and published, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """The number of pages that no sequence holds."""
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        """Return a free page for one writer, evicting the oldest cached one if none is blank."""
        if self._blank:
            page = self._blank.pop()
        else:
            page = self._idle.popitem(last=False)[0]
            del self._page_of[self._key_of.pop(page)]
        self.references[page] = 1
        return page

    def share(self, page: int) -> int:
        """Count one more reader of a full page, and return it."""
        self._idle.pop(page, None)
        self.references[page] += 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        """Count one reader less of each page."""
        # Last page first: the start of a sequence is the part most likely to be asked for again.
        for page in reversed(pages):
            self.references[page] -= 1
            if self.references[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Enter a full page in the prefix cache, unless its content is there already."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def find(self, key: bytes) -> int | None:
        """Return the page that is published under this key, if there is one."""
        return self._page_of.get(key)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._idle
        self._idle = OrderedDict()
        self._page_of = {}
        self._key_of = {}


class PageManager:
    """A pool for each group of layers whose state is paged. A running sequence has a page table in each.

    A model whose layers are all recurrent has no pools, and then every sequence fits.
    """

    def __init__(self, pool_sizes: Sequence[int], block_size: int, prefix_caching: bool) -> None:
        self.pools = [PagePool(size) for size in pool_sizes]
        self.block_size = block_size
        self.prefix_caching = prefix_caching

    @property
    def num_pages(self) -> int:
        """The size of the largest pool."""
        return max((pool.size for pool in self.pools), default=0)

    @property
    def num_held_pages(self) -> int:
        """The most pages that sequences hold in any one pool."""
        return max((pool.size - pool.free for pool in self.pools), default=0)

    def reset(self) -> None:
        """Free every page and empty the prefix cache, whatever state the pools are in."""
        self.pools = [PagePool(pool.size) for pool in self.pools]

    def forget_prefixes(self) -> None:
        """Empty the prefix cache."""
        for pool in self.pools:
            pool.forget()

    def try_allocate(
        self, sequence: TokenSequence, sibling: TokenSequence | None, num_running: int
    ) -> list[PageCopy] | None:
        """Give a waiting sequence pages for all its tokens, and set `num_computed` to the tokens that they hold.

        It shares the pages of the prefix cache, or those of a `sibling` that has run the prompt if they reach further.
        The result lists the pages to copy, and is None if the sequence does not fit.
        """
        shared_pages = self._cached_prefix(sequence)
        num_computed = min(map(len, shared_pages), default=0) * self.block_size
        fork_position = len(sequence.request.prompt) - 1
        may_publish = True
        if sibling is not None and fork_position > num_computed:
            may_publish = sibling.may_publish
            num_computed = fork_position
            shared_pages = [table.tolist() for table in sibling.page_tables]
        num_shared = num_computed // self.block_size
        shared_pages = [pages[:num_shared] for pages in shared_pages]
        num_new = -(-len(sequence.token_ids) // self.block_size) - num_shared

        for pool, pages in zip(self.pools, shared_pages, strict=True):
            num_revived = sum(pool.references[page] == 0 for page in pages)
            # Some pages stay free for running sequences to grow into, or this one would be preempted at once.
            headroom = min(num_running, pool.size // 32)
            if num_new + num_revived + headroom > pool.free:
                return None

        sequence.page_tables = [
            array("i", [pool.share(page) for page in pages] + [pool.take() for _ in range(num_new)])
            for pool, pages in zip(self.pools, shared_pages, strict=True)
        ]
        sequence.num_computed = num_computed
        sequence.num_published_pages = num_shared
        sequence.may_publish = may_publish
        if sibling is None or num_computed % self.block_size == 0:
            return []
        tables = zip(sibling.page_tables, sequence.page_tables, strict=True)
        return [
            PageCopy(group, source[num_shared], target[num_shared]) for group, (source, target) in enumerate(tables)
        ]

    def try_grow(self, sequence: TokenSequence) -> bool:
        """See that a running sequence has a page for its next token in every pool. Return False if one has run out."""
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            if sequence.num_computed >= len(table) * self.block_size:
                if not pool.free:
                    return False
                table.append(pool.take())
        return True

    def publish(self, sequence: TokenSequence) -> None:
        """Offer the prefix cache those of a sequence's pages that have become full of tokens that the host knows."""
        num_full = min(sequence.num_computed, len(sequence.token_ids)) // self.block_size
        if self.prefix_caching and sequence.may_publish:
            for index in range(sequence.num_published_pages, num_full):
                for pool, table in zip(self.pools, sequence.page_tables, strict=True):
                    pool.publish(table[index], self._key(sequence, index))
        sequence.num_published_pages = max(sequence.num_published_pages, num_full)

    def release(self, sequence: TokenSequence) -> None:
        """Take back all the pages of a sequence. The full ones stay in the prefix cache until they are needed."""
        self.publish(sequence)
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.release(table)
        sequence.page_tables = []
        sequence.num_computed = 0

    def _cached_prefix(self, sequence: TokenSequence) -> list[list[int]]:
        """Return, for each pool, the leading pages of the sequence that its prefix cache has."""
        max_pages = sequence.max_cached_tokens // self.block_size if self.prefix_caching else 0
        prefixes: list[list[int]] = [[] for _ in self.pools]
        for pool, pages in zip(self.pools, prefixes, strict=True):
            for index in range(max_pages):
                page = pool.find(self._key(sequence, index))
                if page is None:
                    break
                pages.append(page)
        return prefixes

    def _key(self, sequence: TokenSequence, index: int) -> bytes:
        """Return the name of a sequence's page in the prefix cache, which depends on its adapter too."""
        keys = sequence.page_keys
        lora = sequence.request.lora
        root_key = b"" if lora is None else lora.key
        while len(keys) <= index:
            start = len(keys) * self.block_size
            previous_key = keys[-1] if keys else root_key
            keys.append(page_key(previous_key, sequence.token_ids[start : start + self.block_size]))
        return keys[index]
