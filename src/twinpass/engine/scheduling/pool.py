"""A pool of pages or slots, in which those that nobody holds are the prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence


class Pool:
    """Reference-counted units, which are pages or slots. A free one keeps its published content while any is blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.reset()

    def reset(self) -> None:
        """Free every unit and empty the prefix cache, whatever state the pool is in."""
        self.references = [0] * self.size
        self._blank = list(range(self.size - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free and published, in the order of eviction
        self._unit_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """The number of units that no sequence holds."""
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        """Return a free unit for one writer, evicting the least recently used cached one if none is blank."""
        if self._blank:
            unit = self._blank.pop()
        else:
            unit = self._idle.popitem(last=False)[0]
            del self._unit_of[self._key_of.pop(unit)]
        self.references[unit] = 1
        return unit

    def share(self, unit: int) -> int:
        """Count one more reader of a unit that is written no more, and return it."""
        self._idle.pop(unit, None)
        self.references[unit] += 1
        return unit

    def release(self, units: Sequence[int]) -> None:
        """Count one reader less of each unit."""
        # Last page first: the start of a sequence is the part most likely to be asked for again.
        for unit in reversed(units):
            self.references[unit] -= 1
            if self.references[unit] == 0:
                if unit in self._key_of:
                    self._idle[unit] = None
                else:
                    self._blank.append(unit)

    def publish(self, unit: int, key: bytes) -> None:
        """Enter a unit in the prefix cache, unless its content is there already."""
        if key not in self._unit_of and unit not in self._key_of:
            self._unit_of[key] = unit
            self._key_of[unit] = key

    def find(self, key: bytes) -> int | None:
        """Return the unit that is published under this key, if there is one."""
        return self._unit_of.get(key)

    def evict_first(self, unit: int) -> None:
        """Make a unit the next to be evicted, if it is cached and free."""
        if unit in self._idle:
            self._idle.move_to_end(unit, last=False)

    def evict_last(self, unit: int) -> None:
        """Count a unit as just used, if it is cached and free."""
        if unit in self._idle:
            self._idle.move_to_end(unit)

    def evict(self, unit: int) -> None:
        """Make a cached and free unit blank."""
        del self._idle[unit]
        del self._unit_of[self._key_of.pop(unit)]
        self._blank.append(unit)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._idle
        self._idle = OrderedDict()
        self._unit_of = {}
        self._key_of = {}
