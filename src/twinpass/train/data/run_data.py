"""What the data of every kind of run has in common: its sources, its first block, its evaluation data and reports."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ..settings import Settings
from .loader import AnyBlock, BlockType
from .report import DataReport
from .sources import Source, SourceOptions, list_sources, open_sources

logger = logging.getLogger(__name__)

BlockType_co = TypeVar("BlockType_co", bound=AnyBlock, covariant=True)


class AnyBlockReader(Protocol[BlockType_co]):
    """One pass over the sources."""

    @property
    def fields_found(self) -> set[str]:
        """The fields whose named column some record has had."""

    def skip_block(self) -> None:
        """Pass over a block."""

    def read_block(self, held_out_share: float = 0, seed: int = 0) -> BlockType_co:
        """Return the next block, with this share of its records held out."""


class RunData(ABC, Generic[BlockType]):
    """Opens the data that a run's settings name. A subclass says how records are read, and makes batches of them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._report = DataReport()
        self._eval_report = DataReport()
        self._eval_block: BlockType | None = None
        self._sources = open_sources(settings.data, training_options(settings), self._report)

    @abstractmethod
    def _block_reader(self, sources: Sequence[Source], report: DataReport) -> AnyBlockReader[BlockType]:
        """Return a reader that counts in `report` what it leaves out."""

    @abstractmethod
    def _check_block(self, block: BlockType, report: DataReport, name: str) -> None:
        """Raise `ValueError` if a first block has nothing to use. `name` is what the message calls its data."""

    def _is_streamed(self, sources: Sequence[Source]) -> bool:
        """Return whether sources are read in several blocks. A run that counts epochs must know their length."""
        return self._settings.epochs is None and any(source.is_streamed for source in sources)

    def _read_first_blocks(self) -> BlockType:
        """Read the evaluation data if there is any, and return the first block of the training data."""
        settings = self._settings
        eval_sources = open_eval_sources(settings, self._eval_report)
        reader = self._block_reader(self._sources, self._report)
        block = reader.read_block(0 if eval_sources else settings.held_out, settings.seed)
        self._check_block(block, self._report, "the data")
        if not block.is_last:
            self._report.note(
                "The data is streamed and shuffled in blocks, and these counts are of the first. With epochs in place "
                "of steps it is read whole."
            )
        fields_found = set(reader.fields_found)
        if eval_sources:
            reader = self._block_reader(eval_sources, self._eval_report)
            self._eval_block = reader.read_block()
            self._check_block(self._eval_block, self._eval_report, "the evaluation data")
            fields_found |= reader.fields_found
            if not self._eval_block.is_last:
                self._eval_report.note("Left out: the rest of the stream.")
            if self._eval_block.digest == block.digest:
                self._eval_report.note("These are the very records that the run trains on.")
        for field, column in settings.column.items():
            if field not in fields_found:
                raise ValueError(f"no record has the column {column!r}, which was named for {field!r}")
        return block

    def _read_later_blocks(self) -> Iterator[BlockType]:
        """Yield the blocks after a first one that is not the last, and log the omissions so far after each."""
        report = DataReport()
        reader = self._block_reader(self._sources, report)
        reader.skip_block()
        is_finished = False
        while not is_finished:
            block = reader.read_block()
            is_finished = block.is_last
            for line in report.warnings():
                logger.warning("Further on in the stream: %s", line)
            yield block

    def _warn_if_summary_is_unseen(self) -> None:
        if self._settings.quiet or not logger.isEnabledFor(logging.INFO):
            for line in (*self._report.warnings(), *self._eval_report.warnings()):
                logger.warning("%s", line)

    def _evaluation_lines(self, held_out: str, describe: Callable[[DataReport], list[str]]) -> list[str]:
        """Return the end of the summary: the report of the evaluation data, or without any, how much is held out."""
        if self._eval_block is None:
            return [f"Held out: {held_out}."]
        return ["For evaluation:", *(f"  {line}" for line in describe(self._eval_report))]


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
