"""The pool of KV pages and the prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by every token up to its end. A collision would serve another prompt's KV, hence SHA-256."""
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
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        """A page for one writer."""
        if self._blank:
            page = self._blank.pop()
        else:
            page = self._idle.popitem(last=False)[0]
            del self._page_of[self._key_of.pop(page)]
        self.references[page] = 1
        return page

    def share(self, page: int) -> int:
        """One more reader of a full page."""
        self._idle.pop(page, None)
        self.references[page] += 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: the start of a sequence is the part most likely to be asked for again.
        for page in reversed(pages):
            self.references[page] -= 1
            if self.references[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._idle
        self._idle, self._page_of, self._key_of = OrderedDict(), {}, {}
