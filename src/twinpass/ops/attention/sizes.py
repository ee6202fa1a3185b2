"""Launch sizes of the attention kernels, from `python -m benchmarks.sweep` on an H100."""

from typing import NamedTuple

from ..runtime.backend import next_pow2

MAX_PARTS = 32  # of one sequence's keys in a decode step
HOLD_ABOVE = 2048  # query channels. A wider output projection, fetched early, starves a lone token's attention.


class Tiles(NamedTuple):
    rows: int  # (token, query head) pairs per program
    warps: int
    stages: int


class Backward(NamedTuple):
    own: int  # rows that a program owns: pairs, or for the keys' gradients, keys
    others: int  # rows in a step of its loop
    warps: int
    stages: int


def key_tile(itemsize: int) -> int:
    """Keys per step of the online softmax. It changes result bits, so prefill and decode share it at every size."""
    return 64 if itemsize <= 2 else 32


def prefill(dim: int, itemsize: int) -> Tiles:
    if itemsize > 2:
        return Tiles(32 if dim <= 128 else 16, 8, 2)
    return Tiles(64, 4, 2) if dim <= 128 else Tiles(64, 8, 2)


def queries_backward(dim: int, itemsize: int) -> Backward:
    return _small(dim) if itemsize > 2 or dim > 128 else Backward(128, 64, 8, 3)


def keys_backward(dim: int, itemsize: int) -> Backward:
    return _small(dim) if itemsize > 2 or dim > 128 else Backward(64, 32, 4, 3)


def _small(dim: int) -> Backward:
    return Backward(32, 32, 8, 2) if dim <= 128 else Backward(16, 16, 8, 1)


def decode(group: int, dim: int, itemsize: int, alone: bool) -> Tiles:
    """Five stages leave room for two programs on a processor. A lone token is faster with a processor for each."""
    return Tiles(max(16, next_pow2(group)), 4, 2 if itemsize > 2 or dim > 128 else 7 if alone else 5)


def decode_programs() -> int:
    """How many programs a decode step's keys are spread over, by splitting the longer sequences."""
    return 264
