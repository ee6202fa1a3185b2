"""The data of a run, as the training loop sees it."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Generic

from ..settings import Settings
from . import format_1
from .blocks import BlockReader
from .loader import Block, DataLoader, Examples, PackedDataLoader, Row
from .packing import DataCursor, PackedRow
from .report import DataReport, counted
from .run_data import RunData
from .sources import Source

logger = logging.getLogger(__name__)


class TrainingData(RunData[Block], Generic[Row]):
    """Batches of rows in an order that depends on the seed alone, and the rows to evaluate on.

    The rows are packed ones, unless a subclass names another reader and loader.
    """

    block_reader_class = BlockReader
    loader_class: type[DataLoader[Any]] = PackedDataLoader

    def __init__(
        self, settings: Settings, tokenizer: Any, seq_len: int, run_format: int, vocab_size: int | None
    ) -> None:
        super().__init__(settings)
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        self._is_format_1 = run_format == 1
        self._first_block = self._read_format_1() if self._is_format_1 else self._read_first_blocks()
        self._loader: DataLoader[Row] = self.loader_class(
            self._first_block,
            self._read_later_blocks,
            seq_len=seq_len,
            seed=settings.seed,
            whole_epochs=settings.epochs is not None,
        )
        self.num_held_out = self._first_block.num_held_out  # records, which is 0 if there is evaluation data
        self.has_conversations = self._first_block.has_conversations
        # The same records have the same fingerprint in every file format. Of a stream it covers the first block.
        self.fingerprint = self._first_block.digest
        self._warn_if_summary_is_unseen()

    def next_batch(self, batch_size: int) -> list[Row]:
        """Return the next rows. In a run with `epochs`, the last batch of each epoch may have as few as one."""
        return self._loader.next_batch(batch_size)

    @property
    def cursor(self) -> dict[str, Any]:
        """Where the next batch begins, ready for JSON."""
        return self._loader.cursor._asdict()

    def seek(self, cursor: dict[str, Any]) -> None:
        """Make the next batch begin at a place that `cursor` has given."""
        self._loader.seek(DataCursor(**cursor))

    def count_steps(self, epochs: float, batch_size: int) -> int:
        """Return how many batches the first `epochs` passes over the data come to."""
        return self._loader.count_steps(epochs, batch_size)

    def examples(self) -> Iterator[Any]:
        """Yield the examples to learn from, in the data's order. Of a stream these are the first block's."""
        return _in_order(self._first_block.examples)

    def held_out_rows(self, max_rows: int) -> list[Row]:
        """Return the rows to evaluate on: all of the evaluation data, or up to `max_rows` of the held-out share."""
        examples = self._first_block.held_out if self._eval_block is None else self._eval_block.examples
        rows = [row for row, _ in self._loader.make_rows((DataCursor(), example) for example in _in_order(examples))]
        if self._eval_block is None and len(rows) > max_rows:
            logger.info("An evaluation reads %d of the %d held-out rows.", max_rows, len(rows))
            return rows[:max_rows]
        return rows

    def summary(self) -> str:
        """Return a few lines on what was read, and on all that is cut, dropped or not used."""
        lines = self._report.warnings() if self._is_format_1 else self._report.lines()  # the first has no token counts
        held_out = counted(self._first_block.num_held_out, "record")
        return "\n".join([*lines, *self._evaluation_lines(held_out, DataReport.lines)])

    def close(self) -> None:
        """Free the scratch files now. That also happens when this object is collected."""
        del self._loader, self._first_block, self._eval_block

    def _block_reader(self, sources: Sequence[Source], report: DataReport) -> BlockReader:
        return self.block_reader_class(
            sources,
            self._tokenizer,
            report,
            seq_len=self._seq_len,
            vocab_size=self._vocab_size,
            named_columns=self._settings.column,
            system=self._settings.system,
            is_streamed=self._is_streamed(sources),
        )

    def _check_block(self, block: Block, report: DataReport, name: str) -> None:
        if len(block.examples):
            return
        advice = "; raise seq_len" if report.num_lost_targets else ""
        raise ValueError(" ".join([f"{name} has no records with a token to learn{advice}.", *report.omissions()]))

    def _read_format_1(self) -> Block:
        for name in ("epochs", "eval_data", "eval_split", "column", "system"):
            if getattr(self._settings, name):
                raise ValueError(f"the run is of format 1, which has no {name}; resume it as it began")
        block = next(self._format_1_blocks(self._report), None)
        if block is None:
            raise ValueError("the data has no records")
        self._report.note("The run is of format 1, and keeps the order of rows and the labels that it began with.")
        return block

    def _format_1_blocks(self, report: DataReport) -> Iterator[Block]:
        return format_1.read_blocks(self._sources, self._settings, self._tokenizer, self._seq_len, report)

    def _read_later_blocks(self) -> Iterator[Block]:
        if self._is_format_1:
            return islice(self._format_1_blocks(DataReport()), 1, None)
        return super()._read_later_blocks()


def open_training_data(
    settings: Settings, tokenizer: Any, seq_len: int, *, run_format: int, vocab_size: int | None = None
) -> TrainingData[PackedRow]:
    """Read and check the data that the settings name. A run of format 1 gets the order of rows that it began with.

    `vocab_size` is the model's, which may lack some of the tokenizer's added tokens.
    """
    return TrainingData(settings, tokenizer, seq_len, run_format, vocab_size)


def _in_order(examples: Examples) -> Iterator[Any]:
    return (examples[index] for index in range(len(examples)))
