"""Packing examples end to end into rows, so that a batch needs no padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.batches import IGNORED_LABEL
from .encoding import Example


class PackedRow(NamedTuple):
    """Sequences laid end to end. Each one's positions count from 0, which is how the model tells them apart."""

    token_ids: NDArray[np.int64]  # [tokens]
    labels: NDArray[np.int64]  # [tokens], not shifted
    positions: NDArray[np.int64]  # [tokens]

    @classmethod
    def concatenate(cls, rows: Sequence["PackedRow"]) -> "PackedRow":
        """Return one row with the sequences of all the rows."""
        return cls(
            token_ids=np.concatenate([row.token_ids for row in rows]),
            labels=np.concatenate([row.labels for row in rows]),
            positions=np.concatenate([row.positions for row in rows]),
        )

    @property
    def num_targets(self) -> int:
        """The number of tokens that have a loss. Nothing predicts a sequence's first token, so it has none."""
        return int(((self.labels != IGNORED_LABEL) & (self.positions > 0)).sum())


class DataCursor(NamedTuple):
    """A place in the shuffled data. Checkpoints store these fields by name. The default is the very start."""

    epoch: int = 0
    block: int = 0  # which of the blocks that the loader shuffles one at a time
    document: int = 0  # which example of the shuffled block
    offset: int = 0  # of a token in that example
    digest: str = ""  # of the block, to notice on resuming that the data has changed


def pack(
    examples: Iterator[tuple[DataCursor, Example]], seq_len: int, end: DataCursor | None = None
) -> Iterator[tuple[PackedRow, DataCursor]]:
    """Yield rows of up to `seq_len` tokens, each with the place where the next row begins, or the last with `end`.

    Each example comes with its place, whose offset says where in a text to begin. A text fills the row, and its next
    part starts with the token that ended this one, so that every token is predicted once. A conversation is cut at
    `seq_len`, and waits for the next row if it does not fit.
    """
    sequences: list[PackedRow] = []
    room = seq_len
    for cursor, (token_ids, labels, splittable) in examples:
        if splittable:
            start = cursor.offset
            room_needed = 2  # a token to predict from, and one to predict
        else:
            token_ids = token_ids[:seq_len]
            labels = labels[:seq_len]
            if (labels[1:] == IGNORED_LABEL).all():
                continue
            start = 0
            room_needed = len(token_ids)

        while start < len(token_ids) - 1:
            if room < room_needed:
                yield PackedRow.concatenate(sequences), cursor._replace(offset=start)
                sequences = []
                room = seq_len
            length = min(room, len(token_ids) - start)
            stop = start + length
            sequences.append(PackedRow(token_ids[start:stop], labels[start:stop], positions=np.arange(length)))
            room -= length
            start = stop - 1
    if sequences:
        yield PackedRow.concatenate(sequences), end or DataCursor()
