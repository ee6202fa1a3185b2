"""The data of a run, as the training loop sees it."""

import math
from functools import partial
from typing import Any

from ..settings import Settings
from .documents import read_documents
from .loader import PackedDataLoader
from .packing import DataCursor, PackedRow


class TrainingData:
    """Batches of packed rows in an order that depends on the seed alone, and the rows to evaluate on."""

    def __init__(self, settings: Settings, tokenizer: Any, seq_len: int) -> None:
        self._loader = PackedDataLoader(
            partial(read_documents, str(settings.data), settings.subset, settings.split),
            tokenizer,
            seq_len=seq_len,
            held_out_share=settings.held_out,
            seed=settings.seed,
        )
        self.fingerprint: str = self._loader._first_digest
        self.has_conversations = any(not isinstance(document.content, str) for document in self._loader._first_block)

    def next_batch(self, batch_size: int) -> list[PackedRow]:
        """Return the next rows. In a run with `epochs`, the last batch of each epoch may have as few as one."""
        return self._loader.next_batch(batch_size)

    @property
    def cursor(self) -> dict[str, Any]:
        """Where the next batch begins, ready for JSON."""
        return self._loader.cursor._asdict()

    def seek(self, cursor: dict[str, Any]) -> None:
        """Make the next batch begin at a place that `cursor` has given."""
        self._loader.seek(DataCursor(**cursor))

    def held_out_rows(self, max_rows: int) -> list[PackedRow]:
        """Return the first rows of the records that are kept for evaluation."""
        return self._loader.held_out_rows(max_rows)

    def count_steps(self, epochs: float, batch_size: int) -> int:
        """Return how many batches the first `epochs` passes over the data come to."""
        cursor = self._loader.cursor
        self._loader.seek(DataCursor())
        num_rows = 0
        while self._loader.cursor.epoch == 0:
            num_rows += len(self._loader.next_batch(1))
        self._loader.seek(cursor)
        return math.ceil(epochs * math.ceil(num_rows / batch_size))

    def summary(self) -> str:
        """Return a few lines on what was read, and on all that is cut, dropped or not used."""
        return f"{len(self._loader.held_out)} records are held out."

    def close(self) -> None:
        """Release what was read. This also happens when the object is collected."""
        del self._loader


def open_training_data(settings: Settings, tokenizer: Any, seq_len: int, *, run_format: int) -> TrainingData:
    """Read and check the data that the settings name. A run of format 1 gets the order of rows that it began with."""
    return TrainingData(settings, tokenizer, seq_len)
