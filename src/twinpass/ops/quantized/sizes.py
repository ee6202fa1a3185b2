"""Launch sizes of the kernels that decode a weight, as timed on an H200. `matmul/sizes.py` explains the names."""

from functools import cache
from itertools import product
from typing import NamedTuple

from ..matmul.sizes import CONSUMER_ROWS, FewRowsTiles
from ..runtime.backend import ceil_div, next_pow2

RUN_BITS = 128  # Each thread of the one-row kernel takes a run of this many bits of codes at a time.
# An engine runs these counts of rows as it starts, beside the powers of two, to compile every launch size.
ROW_COUNTS_TO_COMPILE = (96, 160, 192, 224, 320, 384)
_HOPPER_ROW_COUNTS = sorted((16, 32, 64, 128, 256, 512, *ROW_COUNTS_TO_COMPILE))  # It pads the rows to one of these.
_HOPPER_RING_BYTES = 226 << 10
_MAX_HOPPER_ROWS_BY_WIDE_WEIGHT = 2048  # Beyond this, dequantising first adds less than a tenth.
_MAX_FEW_ROWS_BY_BITS = {4: 256, 8: 128}
_ONE_ROW_RESIDENT_WARPS = 16  # on a multiprocessor, at 128 registers a thread
_WARP_BITS = 32 * RUN_BITS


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


class HopperFewRowsTiles(NamedTuple):
    """The launch sizes of the few-rows kernel for Hopper."""

    block_m: int  # a multiple of 16 that is the sum of at most three powers of two
    consumers: int  # 1 to 3
    block_k: int  # 128 or 256
    stages: int  # at least 2, and one for each consumer
    split_k: int
    registers: int  # of a consumer's thread


def dequantize(columns: int) -> DequantizeTiles:
    """Return the launch sizes for dequantising, with tiles that divide the rows where they can."""
    block_k = next((size for size in (512, 256) if columns % size == 0), 128)
    return DequantizeTiles(block_n=8192 // block_k, block_k=block_k, warps=4)


def one_row(weight_rows: int, columns: int, bits: int, multiprocessors: int) -> OneRowTiles:
    """Return the launch sizes for a single row. Each thread takes one run of each piece of a row.

    The programs just fill the chip. Fewer would crowd on the multiprocessors that the previous kernel leaves first.
    """
    warps_in_all_pieces = ceil_div(columns * bits, _WARP_BITS)
    warps = min(next_pow2(warps_in_all_pieces), 4 if warps_in_all_pieces <= 12 else 8)
    block_k = warps * _WARP_BITS // bits
    block_n = max(8 // next_pow2(ceil_div(columns, block_k)), 2)
    programs = multiprocessors * _ONE_ROW_RESIDENT_WARPS // warps
    steps = ceil_div(weight_rows, block_n * programs)
    # Bytes are bound by memory, which would idle during the norm. With 4 bits a prefetch only delays the input.
    return OneRowTiles(block_n, block_k, warps, steps, prefetch_steps=1 if bits == 8 else 0)


def few_rows(rows: int, weight_rows: int, bits: int, allow_split_k: bool, multiprocessors: int) -> FewRowsTiles | None:
    """Return the launch sizes for a 16-bit input, or None where it is faster to dequantise first."""
    if rows > _MAX_FEW_ROWS_BY_BITS[bits]:
        return None
    block_m = min(max(next_pow2(rows), 16), 128)
    tiles = ceil_div(next_pow2(rows), block_m) * ceil_div(weight_rows, 64)
    split_k = min(max(2 * multiprocessors // tiles, 1), 4) if allow_split_k else 1
    block_n = 128 if block_m >= 64 and tiles * split_k >= 2 * multiprocessors else 64
    stages = 3 if block_m == 128 else 4
    return FewRowsTiles(block_m, block_n, 128, warps=block_n // 16, stages=stages, prefetch_k=512, split_k=split_k)


def hopper_few_rows(
    rows: int, weight_rows: int, columns: int, allow_split_k: bool, multiprocessors: int
) -> HopperFewRowsTiles | None:
    """Return the launch sizes of the few-rows kernel for Hopper, or None where it is faster to dequantise first."""
    if rows > _HOPPER_ROW_COUNTS[-1]:
        # The kernel multiplies as fast as cuBLAS, but only a wide weight gives it enough programs for every count.
        is_wide = weight_rows >= 2 * CONSUMER_ROWS * multiprocessors
        return hopper_tiles(256, 2, 128, split_k=1) if is_wide and rows <= _MAX_HOPPER_ROWS_BY_WIDE_WEIGHT else None
    padded_rows = next(count for count in _HOPPER_ROW_COUNTS if count >= rows)
    return _fastest_hopper_tiles(padded_rows, weight_rows, columns, allow_split_k, multiprocessors)


@cache
def _fastest_hopper_tiles(
    padded_rows: int, weight_rows: int, columns: int, allow_split_k: bool, multiprocessors: int
) -> HopperFewRowsTiles:
    """Return the Hopper kernel's launch sizes with which a multiprocessor finishes soonest."""

    def cycles(shape: tuple[int, int, int]) -> float:
        consumers, block_m, split_k = shape
        programs = padded_rows // block_m * ceil_div(weight_rows, consumers * CONSUMER_ROWS) * split_k
        computing = consumers * (1 + max(block_m, 36) / 30) + 0.7  # Decoding and multiplying hardly overlap.
        copying = (consumers * CONSUMER_ROWS / 2 + 2 * block_m) / 40
        program = columns / split_k * max(computing, copying) + 2000
        adding_parts = 0 if split_k == 1 else split_k * padded_rows * weight_rows / 250
        return ceil_div(programs, multiprocessors) * program + adding_parts

    row_tiles = [padded_rows // parts for parts in (1, 2, 4) if padded_rows % (16 * parts) == 0]
    shapes = product((1, 2, 3), row_tiles, (1, 2, 4) if allow_split_k else (1,))
    consumers, block_m, split_k = min(
        (shape for shape in shapes if shape[1] <= (256 if shape[0] < 3 else 160)), key=cycles
    )
    return hopper_tiles(block_m, consumers, 256 if block_m <= 64 else 128, split_k)


def hopper_tiles(block_m: int, consumers: int, block_k: int, split_k: int) -> HopperFewRowsTiles:
    """Return the Hopper kernel's launch sizes, with the ring and the registers that suit these."""
    stage_bytes = (consumers * CONSUMER_ROWS // 2 + 2 * block_m) * block_k
    # A ring that fills a multiprocessor also keeps two programs from crowding on one while others stay idle.
    stages = min(_HOPPER_RING_BYTES // stage_bytes, 12)
    registers = min(block_m // 2 + 104, 160 if consumers == 3 else 232)
    return HopperFewRowsTiles(block_m, consumers, block_k, stages, split_k=split_k, registers=registers)
