"""Launch sizes of the attention kernels, from `python -m benchmarks.sweep` on an H100."""

from typing import NamedTuple

from ..backend import next_pow2

MAX_PARTS = 32  # of one sequence's keys in a decode step


class Tiles(NamedTuple):
    rows: int  # (token, query head) pairs per program
    warps: int
    stages: int


def key_tile(itemsize: int) -> int:
    """Keys per step of the online softmax. It changes result bits, so prefill and decode share it at every size."""
    return 64 if itemsize <= 2 else 32


def prefill(dim: int, itemsize: int) -> Tiles:
    if itemsize > 2:
        return Tiles(32 if dim <= 128 else 16, 8, 2)
    return Tiles(64, 4, 2) if dim <= 128 else Tiles(64, 8, 2)


def decode(group: int, dim: int, itemsize: int) -> Tiles:
    return Tiles(max(16, next_pow2(group)), 4, 5 if itemsize <= 2 and dim <= 128 else 2)


def decode_programs(sequences: int) -> int:
    """How many programs a decode step's keys are spread over, by splitting the longer sequences."""
    return 264 if sequences < 16 else 132


def decode_ahead(sequences: int) -> int:
    """Key tiles that a program brings into L2 while the previous kernel runs."""
    return 1
