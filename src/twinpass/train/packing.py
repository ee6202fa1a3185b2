"""An endless, shuffled stream of packed rows that can be taken up again at any point."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..models.batches import IGNORED_LABEL
from .documents import Document
from .encoding import Encoded, encode

BLOCK = 1 << 26  # characters that are read, checked and shuffled together
GROUP = 256  # documents that are encoded together
MOST_HELD_OUT = 1000


class Row(NamedTuple):
    """Sequences laid end to end. Each one's positions count from 0."""

    ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    positions: NDArray[np.int64]

    @classmethod
    def join(cls, rows: Sequence["Row"]) -> "Row":
        return cls(*map(np.concatenate, zip(*rows, strict=True)))

    @property
    def targets(self) -> int:
        return int(((self.labels != IGNORED_LABEL) & (self.positions > 0)).sum())


class Cursor(NamedTuple):
    epoch: int = 0
    block: int = 0
    document: int = 0  # in the shuffled block
    offset: int = 0  # of a token in that document
    digest: str = ""  # of the block


def pack(documents: Iterator[tuple[Cursor, Encoded]], length: int) -> Iterator[tuple[Row, Cursor]]:
    """Rows of up to `length` tokens, each with the place where the next begins.

    A text fills the row, and its next piece starts with the same token, so that every token is predicted once. A
    conversation that does not fit waits for the next row, and is cut at `length`.
    """
    pieces: list[Row] = []
    room = length
    for cursor, (ids, labels, divisible) in documents:
        ids, labels, at = (ids, labels, cursor.offset) if divisible else (ids[:length], labels[:length], 0)
        if not divisible and (labels[1:] == IGNORED_LABEL).all():
            continue
        while at < len(ids) - 1:
            if room < (2 if divisible else len(ids)):
                yield Row.join(pieces), cursor._replace(offset=at)
                pieces, room = [], length
            size = min(room, len(ids) - at)
            pieces.append(Row(ids[at : at + size], labels[at : at + size], np.arange(size)))
            at, room = at + size - 1, room - size
    if pieces:
        yield Row.join(pieces), Cursor()


class Rows:
    """Data of one block is read once. Larger data is streamed. Held-out documents come from the first block."""

    def __init__(
        self, read: Callable[[], Iterator[Document]], tokenizer: Any, length: int, share: float, seed: int
    ) -> None:
        self._read, self._tokenizer, self._length, self._seed = read, tokenizer, length, seed
        documents = read()
        first, self._is_small = _block(documents), next(documents, None) is None
        if not first:
            raise ValueError("the data has no records")
        held = min(max(int(share * len(first)), share > 0 and len(first) >= 10), MOST_HELD_OUT)
        chosen = set(np.random.default_rng(seed).choice(len(first), held, replace=False).tolist())
        self.held_out = [first[i] for i in sorted(chosen)]
        self._first = [own for i, own in enumerate(first) if i not in chosen]
        self._first_digest = _digest(self._first)
        self.seek(Cursor())

    def seek(self, cursor: Cursor) -> None:
        self.cursor, self._rows = cursor, pack(self._documents(cursor), self._length)

    def take(self, rows: int) -> list[Row]:
        taken = list(islice(self._rows, rows))
        self.cursor = taken[-1][1]
        return [row for row, _ in taken]

    def held_out_rows(self, most: int) -> list[Row]:
        documents = ((Cursor(), own) for own in encode(self.held_out, self._tokenizer))
        return [row for row, _ in islice(pack(documents, self._length), most)]

    def _blocks(self) -> Iterator[list[Document]]:
        yield self._first
        if not self._is_small:
            documents = self._read()
            yield from islice(iter(lambda: _block(documents), []), 1, None)

    def _documents(self, start: Cursor) -> Iterator[tuple[Cursor, Encoded]]:
        for epoch in count(start.epoch):
            useful = start.digest != ""
            for number, block in islice(enumerate(self._blocks()), start.block, None):
                digest = _digest(block) if number else self._first_digest
                if start.digest not in ("", digest):
                    break
                order = np.random.default_rng([self._seed, epoch, number]).permutation(len(block))
                for first in range(start.document, len(block), GROUP):
                    group = encode([block[i] for i in order[first : first + GROUP]], self._tokenizer)
                    for index, own in enumerate(group, first):
                        useful = useful or bool((own.labels[1 : self._length] != IGNORED_LABEL).any())
                        yield Cursor(epoch, number, index, start.offset, digest), own
                        start = Cursor()
            if start.digest:
                raise ValueError("the data has changed since the checkpoint; restore it, or start another run")
            if not useful:
                raise ValueError(f"no record has a token to learn among its first {self._length}; raise seq_len")


def _block(documents: Iterator[Document]) -> list[Document]:
    block, size = [], 0
    while size < BLOCK and (document := next(documents, None)):
        block.append(document)
        size += document.size + 100  # about what keeping a record costs
    return block


def _digest(block: list[Document]) -> str:
    return hashlib.sha256(json.dumps([own.content for own in block], default=str).encode()).hexdigest()
