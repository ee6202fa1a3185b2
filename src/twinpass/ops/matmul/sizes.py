"""Launch sizes of the projection kernels, from `python -m benchmarks.sweep` on an H100."""

from typing import NamedTuple

from ..backend import next_pow2

MAX_ROW_WIDTH = 32768  # the one-row kernel holds whole rows of the weight in registers


class RowSizes(NamedTuple):
    outputs: int  # weight rows per program
    warps: int


class Tiles(NamedTuple):
    rows: int
    outputs: int  # weight rows per program
    depth: int
    warps: int
    stages: int
    prefetch: bool  # bring the weight into L2 while the previous kernel runs


def one_row(outputs: int, width: int, gated: bool) -> RowSizes:
    block = next_pow2(width)
    return RowSizes(max(2 if gated else 1, min(16384 // block, 8)), 4 if block <= 4096 else 8)


def tiles(rows: int, outputs: int, width: int, gated: bool) -> Tiles | None:
    """Tiles for 16-bit operands, or None where cuBLAS is faster."""
    if rows > 64 or outputs > 65536:
        return None
    small = outputs * width <= 12 << 20
    return Tiles(max(16, next_pow2(rows)), 32 if outputs > 2048 else 16, 128, 4, 5, small)
