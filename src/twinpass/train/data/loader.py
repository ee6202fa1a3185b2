"""An endless, shuffled stream of packed rows that can be resumed at any point."""

import hashlib
import json
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np

from ...models.batches import IGNORED_LABEL
from .documents import Document
from .encoding import Example, encode
from .packing import DataCursor, PackedRow, pack

BLOCK_CHARACTERS = 1 << 26  # that are read, checked and shuffled together
_RECORD_OVERHEAD = 100  # about what keeping a record in memory costs, in characters
_ENCODE_BATCH = 256  # documents that are tokenised together
_MAX_HELD_OUT = 1000  # documents
_MIN_DOCUMENTS_TO_HOLD_OUT = 10


class PackedDataLoader:
    """Reads the data in blocks, shuffles each block, and packs its documents into rows, epoch after epoch.

    `read_documents` starts a new pass over the data at each call. The first block stays in memory, so data of one block
    is read once, and larger data is streamed in each epoch. The held-out documents come from the first block.

    The order depends on the seed alone, so `cursor` is all that a checkpoint needs in order to resume.
    """

    def __init__(
        self,
        read_documents: Callable[[], Iterator[Document]],
        tokenizer: Any,
        *,
        seq_len: int,
        held_out_share: float,
        seed: int,
    ) -> None:
        self._read_documents = read_documents
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._seed = seed

        documents = read_documents()
        block = _read_block(documents)
        self._has_more_blocks = next(documents, None) is not None
        if not block:
            raise ValueError("the data has no records")
        held_out_indices = _choose_held_out(len(block), held_out_share, seed)
        self.held_out = [block[index] for index in sorted(held_out_indices)]
        self._first_block = [document for index, document in enumerate(block) if index not in held_out_indices]
        self._first_digest = _digest(self._first_block)
        self.seek(DataCursor())

    def seek(self, cursor: DataCursor) -> None:
        """Make the next batch begin at `cursor`."""
        self.cursor = cursor
        self._rows = pack(self._examples_from(cursor), self._seq_len)

    def next_batch(self, batch_size: int) -> list[PackedRow]:
        """Return the next rows, and move `cursor` to where the row after them begins."""
        batch = []
        for row, cursor in islice(self._rows, batch_size):
            batch.append(row)
            self.cursor = cursor
        return batch

    def held_out_rows(self, max_rows: int) -> list[PackedRow]:
        """Return the first rows of the held-out documents."""
        examples = ((DataCursor(), example) for example in encode(self.held_out, self._tokenizer))
        return [row for row, _ in islice(pack(examples, self._seq_len), max_rows)]

    def _examples_from(self, resume_at: DataCursor) -> Iterator[tuple[DataCursor, Example]]:
        """Yield examples without end, each with its place, beginning at `resume_at`."""
        for epoch in count(resume_at.epoch):
            # An epoch without a target would make `pack` spin for ever. The rest of a resumed epoch may have none.
            epoch_has_target = resume_at.digest != ""
            for block_index, block in islice(enumerate(self._blocks()), resume_at.block, None):
                digest = self._first_digest if block_index == 0 else _digest(block)
                if resume_at.digest not in ("", digest):
                    break
                order = np.random.default_rng([self._seed, epoch, block_index]).permutation(len(block))
                remaining = [block[index] for index in order[resume_at.document :]]
                for document_index, example in enumerate(self._encode_lazily(remaining), resume_at.document):
                    epoch_has_target = epoch_has_target or self._has_target(example)
                    yield DataCursor(epoch, block_index, document_index, resume_at.offset, digest), example
                    resume_at = DataCursor()  # so every later document, block and epoch begins at its start
            if resume_at.digest:  # its block is gone or has changed
                raise ValueError("the data has changed since the checkpoint; restore it, or start another run")
            if not epoch_has_target:
                raise ValueError(f"no record has a token to learn among its first {self._seq_len}; raise seq_len")

    def _blocks(self) -> Iterator[list[Document]]:
        """Yield the blocks of one epoch, without the held-out documents."""
        yield self._first_block
        if self._has_more_blocks:
            documents = self._read_documents()
            _read_block(documents)  # skip the first block
            while block := _read_block(documents):
                yield block

    def _encode_lazily(self, documents: list[Document]) -> Iterator[Example]:
        """Tokenise a few documents at a time, so that no step waits for a whole block."""
        for start in range(0, len(documents), _ENCODE_BATCH):
            yield from encode(documents[start : start + _ENCODE_BATCH], self._tokenizer)

    def _has_target(self, example: Example) -> bool:
        """Return whether a token has a loss even if the example is cut at the length of a row."""
        return bool((example.labels[1 : self._seq_len] != IGNORED_LABEL).any())


def _read_block(documents: Iterator[Document]) -> list[Document]:
    """Take the next block from `documents`. It is empty once they have run out."""
    block = []
    num_characters = 0
    for document in documents:
        block.append(document)
        num_characters += document.num_characters + _RECORD_OVERHEAD
        if num_characters >= BLOCK_CHARACTERS:
            break
    return block


def _choose_held_out(num_documents: int, share: float, seed: int) -> set[int]:
    """Return the indices of the documents to hold out. A small share still gets one, unless the data is tiny."""
    num_held_out = min(int(share * num_documents), _MAX_HELD_OUT)
    if share > 0 and num_documents >= _MIN_DOCUMENTS_TO_HOLD_OUT:
        num_held_out = max(num_held_out, 1)
    return set(np.random.default_rng(seed).choice(num_documents, num_held_out, replace=False).tolist())


def _digest(block: list[Document]) -> str:
    contents = json.dumps([document.content for document in block], default=str)
    return hashlib.sha256(contents.encode()).hexdigest()
