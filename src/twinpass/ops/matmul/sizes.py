"""Launch sizes of the projection kernels, from `python -m benchmarks.sweep` on an H100."""

from typing import NamedTuple

from ..runtime.backend import ceil_div, next_pow2

PROCESSORS = 132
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
    ahead: int  # columns of the weight that a program brings into L2 while the previous kernel runs
    parts: int  # of the width, each summed by programs of its own


class Block(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


def one_row(outputs: int, width: int, gated: bool) -> RowSizes:
    block = next_pow2(width)
    if block <= 1024:
        return RowSizes((4096 if gated or outputs > 65536 else 2048) // max(block, 256), 2)
    return RowSizes(2, 8 if block == 2048 else 4 if block == 4096 else 16)


def tiles(rows: int, outputs: int, width: int, gated: bool, divisible: bool) -> Tiles | None:
    """Tiles for 16-bit operands, or None where cuBLAS is faster. Rows count only by their next power of two."""
    rows, head, small = max(next_pow2(rows), 16), outputs > 65536, outputs * width <= 12 << 20
    return None if rows > (128 if head else 256 if small else 64) else _few(rows, outputs, divisible)


def exact(rows: int, outputs: int, width: int, gated: bool, itemsize: int) -> Tiles | Block:
    """In fp32 each step of the depth is summed apart, so there the depth changes bits."""
    rows = max(next_pow2(rows), 16)
    if itemsize > 2:
        return Block(32, 64, 32, 4, 2)
    if rows <= (128 if outputs > 65536 else 256):
        return _few(rows, outputs, False)
    depth = min(max(next_pow2(width), 16), 64)
    if rows // 128 * (outputs // 256) >= PROCESSORS:
        return Block(128, 256, depth, 8, 3)
    return Block(128 if outputs > 64 else 64, min(max(next_pow2(outputs), 16), 128), depth, 4, 3)


def _few(rows: int, outputs: int, divisible: bool) -> Tiles:
    if outputs > 65536:
        return Tiles(rows, 64 if rows <= 32 else 128, 128, 8 if rows == 128 else 4, 3, 0, 1)

    def programs(m: int, n: int) -> int:
        return rows // m * ceil_div(outputs, n)

    # The smallest tiles that run as one wave. Each processor then reads the least.
    room = PROCESSORS // programs(min(rows, 64), 64)
    parts = 1 if not divisible or room < 2 else 2 if room < 4 else 4
    shapes = [(m, n) for m, n in ((16, 64), (32, 64), (64, 64), (128, 64), (128, 128)) if m <= rows]
    m, n = next((shape for shape in shapes if programs(*shape) * parts <= PROCESSORS), shapes[-1])
    stages = 6 if programs(m, n) * parts <= PROCESSORS else 4
    return Tiles(m, n, 128 if m <= 64 else 64, n // 16, stages, 512 if rows <= 32 else 256 if rows <= 128 else 0, parts)
