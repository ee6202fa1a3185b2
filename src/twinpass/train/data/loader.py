"""An endless, shuffled stream of rows that can be resumed at any point."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ...models.batches import IGNORED_LABEL
from .encoding import Example
from .packing import DataCursor, PackedRow, pack

_MAX_HELD_OUT = 1000  # records
_MIN_RECORDS_TO_HOLD_OUT = 10

Row = TypeVar("Row")  # what `batch_size` counts


class Examples(Protocol):
    """Examples, or preference pairs, that can be fetched in any order."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class AnyBlock(Protocol):
    """Examples or prompts that are shuffled together. All the data is one block, unless it is streamed."""

    @property
    def examples(self) -> Examples:
        """What is trained on."""

    @property
    def digest(self) -> str:
        """A hash of the block's records."""

    @property
    def is_last(self) -> bool:
        """Whether the data ends with this block."""


BlockType = TypeVar("BlockType", bound=AnyBlock)


class Block(NamedTuple):
    """A block of tokenised examples or preference pairs."""

    examples: Examples
    held_out: Examples
    num_held_out: int  # records
    digest: str  # of the records
    has_conversations: bool
    is_last: bool


class DataLoader(ABC, Generic[Row]):
    """Shuffles each block, and makes rows of its examples, epoch after epoch.

    The first block is kept, so data of one block is read once. `read_later_blocks` reads the rest, anew at each
    call. With `whole_epochs`, no row and no batch reaches from one epoch into the next.

    The order depends on the seed alone, so `cursor` is all that a checkpoint needs in order to resume.
    """

    def __init__(
        self,
        first_block: Block,
        read_later_blocks: Callable[[], Iterator[Block]],
        *,
        seq_len: int,
        seed: int,
        whole_epochs: bool,
    ) -> None:
        self._first_block = first_block
        self._read_later_blocks = read_later_blocks
        self._seq_len = seq_len
        self._seed = seed
        self._whole_epochs = whole_epochs
        self.seek(DataCursor())

    @abstractmethod
    def make_rows(
        self, examples: Iterator[tuple[DataCursor, Any]], end: DataCursor | None = None
    ) -> Iterator[tuple[Row, DataCursor]]:
        """Yield the rows of these examples, each with the place where the next begins, or the last with `end`."""

    @abstractmethod
    def _has_target(self, example: Any) -> bool:
        """Return whether some row will have a token of this example to learn."""

    def seek(self, cursor: DataCursor) -> None:
        """Make the next batch begin at `cursor`."""
        self.cursor = cursor
        starts = chain([cursor], (DataCursor(epoch) for epoch in count(cursor.epoch + 1)))
        if self._whole_epochs:
            self._rows: Iterator[tuple[Row, DataCursor]] = chain.from_iterable(map(self._epoch_rows, starts))
        else:
            self._rows = self.make_rows(chain.from_iterable(map(self._epoch_examples, starts)))

    def next_batch(self, batch_size: int) -> list[Row]:
        """Return the next rows, and move `cursor` to where the row after them begins."""
        batch = []
        epoch = self.cursor.epoch
        for row, cursor in islice(self._rows, batch_size):
            batch.append(row)
            self.cursor = cursor
            if self._whole_epochs and cursor.epoch != epoch:
                break
        return batch

    def count_steps(self, epochs: float, batch_size: int) -> int:
        """Return the number of batches in `epochs` epochs. Each epoch's order packs into another number of rows."""
        num_steps = 0
        for epoch in range(math.ceil(epochs)):
            num_rows = sum(1 for _ in self._epoch_rows(DataCursor(epoch)))
            share = min(epochs - epoch, 1)
            num_steps += math.ceil(round(share * math.ceil(num_rows / batch_size), 9))  # 1.1 - 1 exceeds 0.1
        return max(num_steps, 1)

    def _epoch_rows(self, start: DataCursor) -> Iterator[tuple[Row, DataCursor]]:
        """Yield the rows from `start` to the end of its epoch, each with the place where the next begins."""
        next_epoch = DataCursor(start.epoch + 1, digest=self._first_block.digest)
        return self.make_rows(self._epoch_examples(start), end=next_epoch)

    def _epoch_examples(self, start: DataCursor) -> Iterator[tuple[DataCursor, Any]]:
        """Yield the examples from `start` to the end of its epoch, each with its place."""
        # An epoch without a target would make `pack` spin for ever. The rest of a resumed epoch may have none.
        has_target = start.digest != ""
        for place, _, example in shuffle_epoch(self._blocks(), start, self._seed):
            has_target = has_target or self._has_target(example)
            yield place, example
        if not has_target:
            raise ValueError(f"no record has a token to learn among its first {self._seq_len}; raise seq_len")

    def _blocks(self) -> Iterator[Block]:
        yield self._first_block
        if not self._first_block.is_last:
            yield from self._read_later_blocks()


class PackedDataLoader(DataLoader[PackedRow]):
    """A loader that packs examples end to end into rows of `seq_len` tokens."""

    def make_rows(
        self, examples: Iterator[tuple[DataCursor, Example]], end: DataCursor | None = None
    ) -> Iterator[tuple[PackedRow, DataCursor]]:
        """Yield packed rows, each with the place where the next begins."""
        return pack(examples, self._seq_len, end)

    def _has_target(self, example: Example) -> bool:
        return bool((example.labels[1 : self._seq_len] != IGNORED_LABEL).any())


def shuffle_epoch(
    blocks: Iterator[BlockType], start: DataCursor, seed: int
) -> Iterator[tuple[DataCursor, BlockType, Any]]:
    """Yield the examples from `start` to the end of its epoch, each after its place and its block."""
    remaining = islice(blocks, start.block, None)
    block = next(remaining, None)
    if start.digest and (block is None or block.digest != start.digest):
        raise ValueError("the data has changed since the checkpoint; restore it, or start another run")
    place = start
    while block is not None:
        order = np.random.default_rng([seed, start.epoch, place.block]).permutation(len(block.examples))
        for index in order[place.document :]:
            yield place._replace(digest=block.digest), block, block.examples[index]
            place = DataCursor(start.epoch, place.block, place.document + 1)
        place = DataCursor(start.epoch, place.block + 1)
        block = next(remaining, None)


def choose_held_out(num_records: int, share: float, seed: int) -> set[int]:
    """Return the indices of the records to hold out. A small share still gets one, unless the data is tiny."""
    num_held_out = min(int(share * num_records), _MAX_HELD_OUT)
    if share > 0 and num_records >= _MIN_RECORDS_TO_HOLD_OUT:
        num_held_out = max(num_held_out, 1)
    return set(np.random.default_rng(seed).choice(num_records, num_held_out, replace=False).tolist())
