"""Launch sizes of the MoBA kernels, from `python -m benchmarks sweep moba` on an H100.

`dim` is the head size, and `itemsize` the bytes in an element of the queries.
"""

from typing import NamedTuple

MAX_HEAD_DIM = 128
MAX_PAST_CHUNKS = 256  # the router holds a query's best chunks in registers
SMALLEST_PLAN_TILE = 32
LARGEST_PLAN_TILE = 128

_DECODE_PROGRAMS = 528  # four for each of an H100's multiprocessors
_MAX_DECODE_PARTS = 32


class MobaTiles(NamedTuple):
    """The tile sizes and compiler options of one kernel."""

    program_rows: int  # BM, the rows that a program holds: queries, or for the keys' gradients, keys
    step_rows: int  # BN, the rows in a step of its loop: keys, mean keys, or for the keys' gradients, queries
    warps: int
    stages: int


_FP32_TILES = MobaTiles(program_rows=32, step_rows=32, warps=8, stages=2)  # fp32 products run on the CUDA cores


def plan_tile(itemsize: int) -> int:
    """Return the queries in a full tile of the batch's tables. Every kernel's `program_rows` divides it."""
    return LARGEST_PLAN_TILE if itemsize <= 2 else SMALLEST_PLAN_TILE


def forward(dim: int, itemsize: int) -> MobaTiles:
    """Return the tiles of both forward passes."""
    if itemsize > 2:
        return _FP32_TILES
    return MobaTiles(program_rows=64, step_rows=64, warps=4, stages=3)


def query_gradients(dim: int, itemsize: int) -> MobaTiles:
    """Return the tiles of the kernel that computes dq."""
    if itemsize > 2:
        return _FP32_TILES
    if dim <= 64:
        return MobaTiles(program_rows=64, step_rows=64, warps=4, stages=3)
    return MobaTiles(program_rows=128, step_rows=64, warps=8, stages=3)


def key_gradients(dim: int, itemsize: int) -> MobaTiles:
    """Return the tiles of the kernel that computes dk and dv."""
    if itemsize > 2:
        return _FP32_TILES
    if dim <= 64:
        return MobaTiles(program_rows=128, step_rows=32, warps=4, stages=5)
    return MobaTiles(program_rows=64, step_rows=32, warps=4, stages=3)


def route(dim: int, itemsize: int) -> MobaTiles:
    """Return the tiles of the router."""
    if itemsize > 2:
        return _FP32_TILES
    return MobaTiles(program_rows=64, step_rows=32, warps=4, stages=1)


def decode_parts(singles: int, heads: int) -> int:
    """Return into how many parts split-K divides the keys of each of `singles` decoding queries.

    It is as many as fill the GPU.
    """
    parts = _DECODE_PROGRAMS // max(singles * heads, 1)
    return min(max(parts, 1), _MAX_DECODE_PARTS)
