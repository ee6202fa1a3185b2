"""Launch sizes of the kernels that decode a weight. `matmul/sizes.py` explains the names."""

from typing import NamedTuple

from ..matmul.sizes import FewRowsTiles
from ..runtime.backend import ceil_div, next_pow2

# An engine runs these counts of rows as it starts, beside the powers of two, to compile every launch size.
ROW_COUNTS_TO_COMPILE: tuple[int, ...] = ()
_MAX_FEW_ROWS = 256


class DequantizeTiles(NamedTuple):
    """The launch sizes of the kernel that dequantises a whole weight."""

    block_n: int
    block_k: int
    warps: int


class OneRowTiles(NamedTuple):
    """The launch sizes of the one-row kernel."""

    block_n: int
    block_k: int
    warps: int
    steps: int  # how many tiles of `block_n` rows a program takes
    prefetch_steps: int  # how many of them, after the first, it brings into L2 while the previous kernel runs


class HopperTiles(NamedTuple):
    """The launch sizes of the few-rows kernel for Hopper."""

    block_m: int  # a multiple of 16 that is the sum of at most three powers of two
    consumers: int  # 1 to 3
    block_k: int  # 64, 128 or 256
    stages: int  # at least 2, and one for each consumer
    prefetch_k: int  # how many columns past the ring's first lap are brought into L2 while the previous kernel runs
    split_k: int
    registers: int  # of a consumer's thread


def dequantize(columns: int) -> DequantizeTiles:
    """Return the launch sizes for dequantising, with tiles that divide the rows where they can."""
    block_k = next((size for size in (512, 256) if columns % size == 0), 128)
    return DequantizeTiles(block_n=8192 // block_k, block_k=block_k, warps=4)


def one_row(weight_rows: int, columns: int, bits: int, multiprocessors: int) -> OneRowTiles:
    """Return the launch sizes for a single row. A thread takes one run of each piece of a row."""
    warp_columns = 32 * 128 // bits
    warps = min(next_pow2(ceil_div(columns, warp_columns)), 4 if columns * bits <= 1 << 15 else 8)
    if bits == 4 and columns == 12288:
        warps = 4
    block_k = warps * warp_columns
    block_n = max(8 // next_pow2(ceil_div(columns, block_k)), 2)
    programs = multiprocessors * max(8 // warps, 1)
    steps = ceil_div(weight_rows, block_n * programs)
    return OneRowTiles(block_n, block_k, warps, steps, prefetch_steps=4)


def few_rows(rows: int, weight_rows: int, allow_split_k: bool, multiprocessors: int) -> FewRowsTiles | None:
    """Return the launch sizes for a 16-bit input, or None where it is faster to dequantise first."""
    if rows > _MAX_FEW_ROWS:
        return None
    block_m = min(max(next_pow2(rows), 16), 128)
    tiles = ceil_div(next_pow2(rows), block_m) * ceil_div(weight_rows, 64)
    split_k = min(max(2 * multiprocessors // tiles, 1), 4) if allow_split_k else 1
    block_n = 128 if block_m >= 64 and tiles * split_k >= 2 * multiprocessors else 64
    return FewRowsTiles(block_m, block_n, 128, warps=block_n // 16, stages=4, prefetch_k=1024, split_k=split_k)
