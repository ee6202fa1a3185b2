"""Launch sizes of the MoBA kernels, from `python -m benchmarks sweep moba` on an H100."""

from typing import NamedTuple

MAX_HEAD_DIM = 128
MAX_PAST_CHUNKS = 256  # the router holds a query's best chunks in registers


class Tiles(NamedTuple):
    own: int  # rows that a program owns: queries, or for the keys' gradients, keys
    others: int  # rows in a step of its loop
    warps: int
    stages: int


_FP32 = Tiles(32, 32, 8, 2)  # on the CUDA cores


def queries(itemsize: int) -> int:
    """Of a tile in the plan. The kernels' tiles divide it."""
    return 128 if itemsize <= 2 else _FP32.own


def forward(dim: int, itemsize: int) -> Tiles:
    return _FP32 if itemsize > 2 else Tiles(64, 64, 4, 3)


def query_gradients(dim: int, itemsize: int) -> Tiles:
    return _FP32 if itemsize > 2 else Tiles(64, 64, 4, 3) if dim <= 64 else Tiles(128, 64, 8, 3)


def key_gradients(dim: int, itemsize: int) -> Tiles:
    return _FP32 if itemsize > 2 else Tiles(128, 32, 4, 5) if dim <= 64 else Tiles(64, 32, 4, 3)


def route(dim: int, itemsize: int) -> Tiles:
    return _FP32 if itemsize > 2 else Tiles(64, 32, 4, 1)


def decode_parts(tokens: int, heads: int, exact: bool) -> int:
    """Into how many parts a lone query's keys are divided."""
    return 4 if exact else min(max(528 // max(tokens * heads, 1), 1), 32)
