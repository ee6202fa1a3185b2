"""Launch sizes of the FP8 projection kernels, from sweeps on an H200, which has the H100's multiprocessors.

A projection multiplies `x[rows, in_features]` by the transpose of `weight[weight_rows, in_features]`. A tile takes
`block_m` rows of x and some rows of the weight. Of these sizes, only `split_k` changes the bits of a result.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from ..matmul.sizes import CONSUMER_ROWS, HOPPER_ROW_COUNTS
from ..runtime.backend import ceil_div, next_pow2

STEP_FEATURES = 128  # The tensor cores sum this many features before their sum is added to a total in fp32.
_MAX_TILED_ROWS = 2048  # More rows take the launch sizes of this many.
# An engine runs these counts of rows as it starts, beside the powers of two, to compile every launch size.
ROW_COUNTS_TO_COMPILE = (*HOPPER_ROW_COUNTS, _MAX_TILED_ROWS)
_SHARED_BYTES = 222 << 10  # The rest is room for the next kernel to start.
_MAX_STAGES = 16
_MANY_ROWS = 512  # From here on, only tiles of powers of two are fast, and the kernel for block FP8 can win.
BLOCK_ROWS = 128  # Block FP8 has one scale for this many rows of the weight.
BLOCKS_TILE = (128, 256)  # the rows of x and of the weight in a tile of the kernel for block FP8

# What the kernels for Hopper take, in clock cycles
_COPY_CYCLES = 3  # to copy a step of one row from L2
_MULTIPLY_CYCLES = 2  # for a consumer's step with one row of x
_SCALE_CYCLES = 4.5  # likewise, where each step is scaled by row and column
_PIECE_CYCLES = 60  # to start a product
_WAIT_CYCLES = 200  # for a product to finish, beyond its work
_BLOCKS_STEP_CYCLES = 1400  # for a step of the kernel for block FP8
_BYTES_PER_CYCLE = 2800  # at which the whole weight arrives, given that some is fetched during the previous kernel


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


class HopperRegisters(NamedTuple):
    """How many registers a thread of the kernel for Hopper has."""

    consumer: int
    producer: int
    at_start: int


def pieces(block_m: int, piece_rows: int) -> list[int]:
    """Return the powers of two, largest first and none above `piece_rows`, that add up to a tile's rows."""
    rest = block_m % piece_rows
    return [piece_rows] * (block_m // piece_rows) + [size for size in (64, 32, 16) if rest & size]


def scale_lookahead(tiles: HopperTiles) -> int:
    """Return for how many steps at once a consumer loads the weight's scales ahead, as far as its registers allow."""
    return 1 if tiles.consumers == 3 and tiles.block_m > 64 else 4


def hopper_registers(tiles: HopperTiles, is_grouped: bool) -> HopperRegisters:
    """Return enough registers and no more, so that a program can start while the previous kernel runs."""
    largest_piece = pieces(tiles.block_m, tiles.piece_rows)[0]
    for_scales = largest_piece // 4 + 4 * scale_lookahead(tiles) if is_grouped else 0
    needed = (tiles.block_m + largest_piece) // 2 + for_scales + 48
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
    rows: int,
    weight_rows: int,
    in_features: int,
    is_grouped: bool,
    gated: bool,
    allow_split_k: bool,
    multiprocessors: int,
) -> HopperTiles | None:
    """Return the launch sizes of the kernel for Hopper, or None where the kernel for block FP8 is faster.

    They change only at the counts of rows that engines warm up.
    """
    padded_rows = min(count for count in (max(next_pow2(rows), 16), *HOPPER_ROW_COUNTS) if count >= rows)
    padded_rows = min(padded_rows, _MAX_TILED_ROWS)
    steps = ceil_div(in_features, STEP_FEATURES)
    return _fastest_tiles(padded_rows, weight_rows, steps, is_grouped, gated, allow_split_k, multiprocessors)


@cache
def _fastest_tiles(
    rows: int, weight_rows: int, steps: int, is_grouped: bool, gated: bool, allow_split_k: bool, multiprocessors: int
) -> HopperTiles | None:
    """Return the launch sizes with which a multiprocessor finishes soonest."""

    def waves(block_m: int, block_n: int, split_k: int = 1) -> float:
        """Return how many tiles a program takes. The most rows stand for any more, whose last wave counts little."""
        tile_count = ceil_div(rows, block_m) * ceil_div(weight_rows, block_n) * split_k
        return tile_count / multiprocessors if rows == _MAX_TILED_ROWS else ceil_div(tile_count, multiprocessors)

    def cycles(tiles: HopperTiles) -> float:
        """Return the time of the steps, or if that is longer, of reading the weight, and then that of the results."""
        tile_count = waves(tiles.block_m, tiles.consumers * CONSUMER_ROWS, tiles.split_k)
        stepping = tile_count * (steps // tiles.split_k) * _step_cycles(tiles, is_grouped)
        reading = weight_rows * steps * STEP_FEATURES / _BYTES_PER_CYCLE
        stored_rows = tile_count * tiles.consumers * tiles.block_m
        storing = 4 * stored_rows if tiles.split_k == 1 else (22 + 4 * tiles.split_k) * stored_rows + 1000
        return max(stepping, reading) + min(stepping, reading) / 10 + storing  # The two never overlap fully.

    splits = [split_k for split_k in (1, 2, 4) if split_k == 1 or (allow_split_k and steps % split_k == 0)]
    fastest = min(_possible_tiles(rows, splits, is_grouped), key=cycles)
    has_whole_blocks = is_grouped and weight_rows % (2 * BLOCK_ROWS if gated else BLOCK_ROWS) == 0
    blocks_cycles = waves(*BLOCKS_TILE) * (steps + 3) * _BLOCKS_STEP_CYCLES
    return None if has_whole_blocks and rows >= _MANY_ROWS and blocks_cycles < cycles(fastest) else fastest


def _possible_tiles(rows: int, splits: list[int], is_grouped: bool) -> Iterator[HopperTiles]:
    """Yield the launch sizes whose totals and products fit in the registers."""
    for split_k, consumers, block_m in product(splits, (1, 2, 3), range(16, min(rows, 256) + 1, 16)):
        max_block_m = 128 if is_grouped or split_k == 4 else {1: 256, 2: 256, 3: 192}[consumers]
        piece_rows = 64 if consumers == 3 and block_m > 160 else 128
        has_few_pieces = len(pieces(block_m, piece_rows)) <= 2 or block_m == 192
        if block_m <= max_block_m and has_few_pieces and (rows < _MANY_ROWS or rows % block_m == 0):
            yield HopperTiles(block_m, consumers, piece_rows, hopper_stages(block_m, consumers, split_k), split_k)


def _step_cycles(tiles: HopperTiles, is_grouped: bool) -> float:
    """Return how long a step takes, which is the longest of its copies, all its products, and one consumer's."""
    copying = _COPY_CYCLES * (tiles.consumers * CONSUMER_ROWS + tiles.block_m)
    multiplying = tiles.block_m * (_SCALE_CYCLES if is_grouped else _MULTIPLY_CYCLES)
    piece_count = len(pieces(tiles.block_m, tiles.piece_rows))
    one_consumer = multiplying + tiles.block_m + piece_count * _WAIT_CYCLES
    return max(copying, tiles.consumers * multiplying, one_consumer) + piece_count * _PIECE_CYCLES
