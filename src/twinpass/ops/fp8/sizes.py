"""Launch sizes of the FP8 projection kernels, from sweeps on an H100.

A projection multiplies `x[rows, in_features]` by the transpose of `weight[weight_rows, in_features]`. A tile takes
`block_m` rows of x and some rows of the weight. Of these sizes, only `split_k` changes the bits of a result.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

from ..matmul.sizes import CONSUMER_ROWS, HOPPER_ROW_COUNTS
from ..runtime.backend import ceil_div, next_pow2

STEP_FEATURES = 128  # The tensor cores sum this many features before their sum is added to a total in fp32.
_MAX_TILED_ROWS = 2048  # More rows take the launch sizes of this many.
# An engine runs these counts of rows as it starts, beside the powers of two, to compile every launch size.
ROW_COUNTS_TO_COMPILE = (*HOPPER_ROW_COUNTS, _MAX_TILED_ROWS)
_SHARED_BYTES = 226 << 10
_MAX_STAGES = 16


class PlainTiles(NamedTuple):
    """The launch sizes of the plain kernel."""

    block_m: int
    block_n: int  # at least 64, which Hopper's FP8 instructions take
    warps: int
    stages: int
    prefetch_k: int  # how many features of its weight rows a program brings into L2 while the previous kernel runs
    split_k: int  # into how many parts the features are split, each summed by other programs


class HopperTiles(NamedTuple):
    """The launch sizes of the kernel for Hopper."""

    block_m: int  # a multiple of 16 that makes at most three `pieces`
    consumers: int  # 1 to 3
    piece_rows: int  # the most rows that one instruction takes: 64 or 128
    stages: int  # at least 2
    split_k: int  # It divides the number of steps.
    early_steps: int = 99
    variant: int = 0


class HopperRegisters(NamedTuple):
    """How many registers a thread of the kernel for Hopper has."""

    consumer: int
    producer: int
    at_start: int


def pieces(block_m: int, piece_rows: int) -> list[int]:
    """Return the powers of two, largest first and none above `piece_rows`, that add up to a tile's rows."""
    rest = block_m % piece_rows
    return [piece_rows] * (block_m // piece_rows) + [size for size in (64, 32, 16) if rest & size]


def hopper_registers(tiles: HopperTiles, is_grouped: bool) -> HopperRegisters:
    """Return enough registers and no more, so that a program can start while the previous kernel runs."""
    largest_piece = pieces(tiles.block_m, tiles.piece_rows)[0]
    needed = (tiles.block_m + largest_piece) // 2 + 48 + (largest_piece // 4 if is_grouped else 0)
    needed += 16 * (tiles.variant & 1)
    consumer = min(ceil_div(needed, 8) * 8, 160 if tiles.consumers == 3 else 240)
    producer = 24 if consumer == 240 else 32
    at_start = ceil_div(tiles.consumers * consumer + producer, 8 * (tiles.consumers + 1)) * 8
    return HopperRegisters(consumer, producer, max(at_start, 96))


def hopper_stages(block_m: int, consumers: int, split_k: int) -> int:
    """Return how many stages fit in shared memory, beside the buffers in which consumers transpose their results."""
    stage_bytes = (consumers * CONSUMER_ROWS + block_m) * STEP_FEATURES + 4 * next_pow2(block_m)
    transposing_bytes = 0 if split_k > 1 else consumers * 4096
    return min((_SHARED_BYTES - transposing_bytes) // stage_bytes, _MAX_STAGES)


def plain(rows: int, weight_rows: int, itemsize: int, allow_split_k: bool, multiprocessors: int) -> PlainTiles:
    """Return the plain kernel's launch sizes. Rows count only by their next power of two."""
    block_m = min(max(next_pow2(rows), 16), 64)
    tile_count = ceil_div(min(next_pow2(rows), _MAX_TILED_ROWS), block_m) * max(ceil_div(weight_rows, 64), 1)
    if itemsize > 2:
        return PlainTiles(block_m, block_n=64, warps=4, stages=2, prefetch_k=0, split_k=1)
    if block_m == 64 and tile_count > 4 * multiprocessors:
        return PlainTiles(block_m, block_n=128, warps=4, stages=4, prefetch_k=0, split_k=1)
    split_k = min(1 << (max(multiprocessors // tile_count, 1).bit_length() - 1), 4) if allow_split_k else 1
    stages = 6 if tile_count * split_k <= multiprocessors else 4
    return PlainTiles(block_m, block_n=64, warps=4, stages=stages, prefetch_k=512, split_k=split_k)


def hopper(
    rows: int, weight_rows: int, in_features: int, is_grouped: bool, allow_split_k: bool, multiprocessors: int
) -> HopperTiles:
    """Return the launch sizes of the kernel for Hopper. They change only at the counts of rows that engines warm up."""
    padded_rows = min(count for count in (max(next_pow2(rows), 16), *HOPPER_ROW_COUNTS) if count >= rows)
    steps = ceil_div(in_features, STEP_FEATURES)
    padded_rows = min(padded_rows, _MAX_TILED_ROWS)
    return _hopper_tiles(padded_rows, weight_rows, steps, is_grouped, allow_split_k, multiprocessors)


@cache
def _hopper_tiles(
    padded_rows: int, weight_rows: int, steps: int, is_grouped: bool, allow_split_k: bool, multiprocessors: int
) -> HopperTiles:
    """Return the launch sizes with which a multiprocessor finishes soonest."""

    def cost(shape: tuple[int, int, int]) -> tuple[float, int]:
        """Return the clock cycles of all waves, and to break ties, the rows that they copy."""
        block_m, consumers, split_k = shape
        tiles = ceil_div(padded_rows, block_m) * ceil_div(weight_rows, consumers * CONSUMER_ROWS) * split_k
        waves = ceil_div(tiles, multiprocessors)
        copied_rows = consumers * CONSUMER_ROWS + block_m
        step_cycles = max(copied_rows * 8 / 3, consumers * block_m * 2, block_m * 3 + 120)
        storing_cycles = consumers * block_m * (4 if split_k == 1 else 12 + 2 * split_k)
        return waves * (steps // split_k * step_cycles + storing_cycles), waves * copied_rows

    row_tiles = [padded_rows // count for count in (1, 2, 4, 8, 16) if padded_rows % (16 * count) == 0]
    splits = [split_k for split_k in (1, 2, 4) if split_k == 1 or (allow_split_k and steps % split_k == 0)]
    max_block_m = {1: 192, 2: 192 if is_grouped else 256, 3: 128}  # by the consumers, whose registers hold the totals
    shapes = [shape for shape in product(row_tiles, (1, 2, 3), splits) if shape[0] <= max_block_m[shape[1]]]
    block_m, consumers, split_k = min(shapes, key=cost)
    piece_rows = 64 if is_grouped and consumers == 3 else 128
    return HopperTiles(block_m, consumers, piece_rows, hopper_stages(block_m, consumers, split_k), split_k)
