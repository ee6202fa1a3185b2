"""The beginning that several sequences share."""

from collections.abc import Collection, Sequence
from itertools import compress, count
from operator import ne
from typing import Any


def common_prefix_length(sequences: Sequence[Collection[Any]]) -> int:
    """Return how many items, such as tokens, characters or messages, all the sequences begin with."""
    first, *others = sequences
    length = min(map(len, sequences))
    for other in others:
        differing_positions = compress(count(), map(ne, first, other))
        length = min(length, next(differing_positions, length))
    return length
