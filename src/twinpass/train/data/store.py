"""Tokenised examples on disk, so that a dataset of any size can be shuffled whole."""

import tempfile
from array import array
from collections.abc import Iterator, Sequence
from io import RawIOBase

import numpy as np
from numpy.typing import NDArray

from .encoding import Example


class StoredExamples:
    """Examples in a memory-mapped scratch file. Only their places in it are in memory.

    The file has no name, so the system frees it when this object is collected, and even if the process is killed.
    """

    def __init__(self, examples_by_record: Iterator[Sequence[Example]]) -> None:
        offsets = array("q", [0])  # of each example in the file, and of the file's end, counted in int32 values
        splittable = array("b")  # a text's labels are its ids, and are not stored
        record_numbers = array("q")
        self.num_records = 0  # that have an example
        with tempfile.TemporaryFile(prefix="twinpass-", buffering=0) as file:
            for examples in filter(None, examples_by_record):
                for example in examples:
                    parts = [example.token_ids] if example.splittable else [example.token_ids, example.labels]
                    values = np.concatenate(parts).astype(np.int32)
                    _write(file, values.tobytes())
                    offsets.append(offsets[-1] + len(values))
                    splittable.append(example.splittable)
                    record_numbers.append(self.num_records)
                self.num_records += 1
            # The map outlives the descriptor. An empty file cannot be mapped.
            self._values = (
                np.asarray(np.memmap(file, np.int32, mode="r")) if self.num_records else np.empty(0, np.int32)
            )
        self._offsets = offsets
        self._splittable = splittable
        self.record_numbers = np.asarray(record_numbers)  # [examples]: the record that each comes from

    def __getitem__(self, index: int) -> Example:
        values = self._values[self._offsets[index] : self._offsets[index + 1]].astype(np.int64)
        if self._splittable[index]:
            return Example(values, labels=values, splittable=True)
        length = len(values) // 2
        return Example(values[:length], labels=values[length:], splittable=False)


class Selection:
    """Some of the stored examples, numbered from 0."""

    def __init__(self, examples: StoredExamples, indices: NDArray[np.int64]) -> None:
        self._examples = examples
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        return self._examples[self._indices[index]]


def _write(file: RawIOBase, data: bytes) -> None:
    """Write all of `data`. The file is unbuffered, so that a full disk is noticed here."""
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise OSError(
            f"the tokenised data cannot be written to {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a folder with more room"
        ) from None
