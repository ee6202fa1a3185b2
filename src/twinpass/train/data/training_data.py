"""The data of a run, as the training loop sees it."""

import logging
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Generic

from ..settings import Settings
from . import format_1
from .blocks import BlockReader
from .loader import Block, DataLoader, Examples, PackedDataLoader, Row
from .packing import DataCursor, PackedRow
from .report import DataReport, counted
from .sources import Source, SourceOptions, list_sources, open_sources

logger = logging.getLogger(__name__)


class TrainingData(Generic[Row]):
    """Batches of rows in an order that depends on the seed alone, and the rows to evaluate on.

    The rows are packed ones, unless a subclass names another reader and loader.
    """

    block_reader_class = BlockReader
    loader_class: type[DataLoader[Any]] = PackedDataLoader

    def __init__(
        self, settings: Settings, tokenizer: Any, seq_len: int, run_format: int, vocab_size: int | None
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        self._is_format_1 = run_format == 1
        self._report = DataReport()
        self._eval_report = DataReport()
        self._eval_block: Block | None = None
        self._sources = open_sources(settings.data, training_options(settings), self._report)
        self._first_block = self._read_format_1() if self._is_format_1 else self._read_first_blocks()
        self._loader: DataLoader[Row] = self.loader_class(
            self._first_block,
            self._read_later_blocks,
            seq_len=seq_len,
            seed=settings.seed,
            whole_epochs=settings.epochs is not None,
        )
        self.has_conversations = self._first_block.has_conversations
        # The same records have the same fingerprint in every file format. Of a stream it covers the first block.
        self.fingerprint = self._first_block.digest
        if settings.quiet or not logger.isEnabledFor(logging.INFO):  # nobody will see the summary
            for line in (*self._report.warnings(), *self._eval_report.warnings()):
                logger.warning("%s", line)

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
        if self._eval_block is None:
            lines.append(f"Held out: {counted(self._first_block.num_held_out, 'record')}.")
        else:
            lines += ["For evaluation:", *(f"  {line}" for line in self._eval_report.lines())]
        return "\n".join(lines)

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
            may_stream=self._settings.epochs is None,
        )

    def _read_first_blocks(self) -> Block:
        """Read the evaluation data if there is any, and return the first block of the training data."""
        settings = self._settings
        eval_sources = open_eval_sources(settings, self._eval_report)
        reader = self._block_reader(self._sources, self._report)
        block = reader.read_block(0 if eval_sources else settings.held_out, settings.seed)
        _check_not_empty(block, self._report, "the data")
        if not block.is_last:
            self._report.note(
                "The data is streamed and shuffled in blocks, and these counts are of the first. With epochs in place "
                "of steps it is read whole."
            )
        fields_found = set(reader.fields_found)
        if eval_sources:
            reader = self._block_reader(eval_sources, self._eval_report)
            self._eval_block = reader.read_block()
            _check_not_empty(self._eval_block, self._eval_report, "the evaluation data")
            fields_found |= reader.fields_found
            if not self._eval_block.is_last:
                self._eval_report.note("Left out: the rest of the stream.")
            if self._eval_block.digest == block.digest:
                self._eval_report.note("These are the very records that the run trains on.")
        for field, column in settings.column.items():
            if field not in fields_found:
                raise ValueError(f"no record has the column {column!r}, which was named for {field!r}")
        return block

    def _read_format_1(self) -> Block:
        for name in ("epochs", "eval_data", "eval_split", "column"):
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
        """Yield the blocks after the first, and log the omissions so far after each."""
        report = DataReport()
        if self._is_format_1:
            yield from islice(self._format_1_blocks(report), 1, None)
            return
        reader = self._block_reader(self._sources, report)
        reader.skip_block()
        while not reader.is_finished:
            block = reader.read_block()
            for line in report.warnings():
                logger.warning("Further on in the stream: %s", line)
            yield block


def open_training_data(
    settings: Settings, tokenizer: Any, seq_len: int, *, run_format: int, vocab_size: int | None = None
) -> TrainingData[PackedRow]:
    """Read and check the data that the settings name. A run of format 1 gets the order of rows that it began with.

    `vocab_size` is the model's, which may lack some of the tokenizer's added tokens.
    """
    return TrainingData(settings, tokenizer, seq_len, run_format, vocab_size)


def training_options(settings: Settings) -> SourceOptions:
    """Return how to read the training data. A folder's files do not include the run's own, nor the evaluation's."""
    eval_paths = [Path(source).expanduser() for source in _names(settings.eval_data)]
    excluded = [path.resolve() for path in eval_paths]
    if settings.out:
        excluded.append(Path(settings.out).expanduser().resolve())
    data_paths = [Path(source).expanduser().resolve() for source in _names(settings.data)]
    excluded = [path for path in excluded if not any(data_path.is_relative_to(path) for data_path in data_paths)]
    return SourceOptions(settings.subset, (settings.split,), settings.delimiter, excluded)


def _names(data: Any) -> list[Any]:
    return [source for source in list_sources(data) if isinstance(source, str | os.PathLike)]


def open_eval_sources(settings: Settings, report: DataReport) -> list[Source]:
    """Return the sources of the evaluation data, or none if the settings ask for no such data."""
    if settings.eval_data is None and settings.eval_split is None:
        return []
    data = settings.data if settings.eval_data is None else settings.eval_data
    splits = ("validation", "test", "train") if settings.eval_split is None else (settings.eval_split,)
    return open_sources(data, SourceOptions(settings.subset, splits, settings.delimiter), report)


def _check_not_empty(block: Block, report: DataReport, name: str) -> None:
    if len(block.examples):
        return
    advice = "; raise seq_len" if report.num_lost_targets else ""
    raise ValueError(" ".join([f"{name} has no records with a token to learn{advice}.", *report.omissions()]))


def _in_order(examples: Examples) -> Iterator[Any]:
    return (examples[index] for index in range(len(examples)))
