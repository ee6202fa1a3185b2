"""Preference pairs on disk, and shuffled batches of them."""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from ..blocks import BlockReader
from ..loader import DataLoader, Examples
from ..packing import DataCursor
from ..store import StoredExamples
from ..training_data import TrainingData
from .layouts import PairReader
from .pairs import Pair, PairEncoder


class _StoredPairs:
    """Some of the stored records, each as a pair, numbered from 0."""

    def __init__(self, examples: StoredExamples, record_numbers: NDArray[np.int64]) -> None:
        self._examples = examples
        self._starts = np.searchsorted(examples.record_numbers, record_numbers, side="left")
        self._stops = np.searchsorted(examples.record_numbers, record_numbers, side="right")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Pair:
        return Pair.from_stored([self._examples[place] for place in range(self._starts[index], self._stops[index])])


class _PairBlockReader(BlockReader):
    """Reads blocks whose examples are pairs, so that the two sides are shuffled and held out together."""

    reader_class = PairReader
    encoder_class = PairEncoder

    def _select(self, stored: StoredExamples, is_selected: NDArray[np.bool_]) -> Examples:
        return _StoredPairs(stored, np.flatnonzero(is_selected))


class _PairLoader(DataLoader[Pair]):
    """A loader in which each pair is a row to itself."""

    def make_rows(
        self, examples: Iterator[tuple[DataCursor, Pair]], end: DataCursor | None = None
    ) -> Iterator[tuple[Pair, DataCursor]]:
        """Yield each pair with the place of the next."""
        after_last = (end or DataCursor(), Pair([], []))
        for (_, pair), (next_cursor, _) in pairwise(chain(examples, [after_last])):
            yield pair, next_cursor

    def _has_target(self, example: Pair) -> bool:
        return True  # the encoder has dropped any other


class PreferenceData(TrainingData[Pair]):
    """Batches of preference pairs in an order that depends on the seed alone, and the pairs to evaluate on."""

    block_reader_class = _PairBlockReader
    loader_class = _PairLoader
