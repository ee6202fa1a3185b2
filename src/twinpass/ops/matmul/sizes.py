"""Launch sizes of the projection kernels, from `python -m benchmarks sweep` on an H100.

A projection multiplies `x[rows, in_features]` by the transpose of `weight[weight_rows, in_features]`. A tile takes
`block_m` rows of x and `block_n` rows of the weight, and goes through their features `block_k` at a time.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

from ..runtime.backend import ceil_div, next_pow2

CONSUMER_ROWS = 64  # Each consumer of the Hopper kernel takes this many rows of the weight.
HOPPER_ROW_COUNTS = (96, 128, 160, 192, 224, 256, 320, 384, 448)  # The Hopper kernel pads the rows to one of these.
_MIN_FUSED_PREFILL_ROWS = 2048
# An engine runs these counts of rows as it starts, beside the powers of two, to compile every launch size.
ROW_COUNTS_TO_COMPILE = (*HOPPER_ROW_COUNTS, _MIN_FUSED_PREFILL_ROWS)
MAX_ONE_ROW_FEATURES = 32768  # The one-row kernel holds whole rows of the weight in registers.
_MIN_SHARED_NORM_ROWS = 1024  # With fewer rows, as in an adapter, wider tiles would leave multiprocessors idle.
_HEAD_ROWS = 65536  # A weight with more rows than this is taken for a language model's head.
_SMALL_WEIGHT_ELEMENTS = 12 << 20
_HOPPER_RING_BYTES = 226 << 10
_FEW_ROWS_SHAPES = ((16, 64), (32, 64), (64, 64), (128, 64), (128, 128))  # (block_m, block_n), smallest first


class OneRowTiles(NamedTuple):
    """The launch sizes of the one-row kernel."""

    block_n: int
    warps: int


class FewRowsTiles(NamedTuple):
    """The launch sizes of the few-rows kernel."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    prefetch_k: int  # how many features of its weight rows a program brings into L2 while the previous kernel runs
    split_k: int  # into how many parts the features are split, each summed by other programs


class ManyRowsTiles(NamedTuple):
    """The launch sizes of the many-rows kernel."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


class HopperTiles(NamedTuple):
    """The launch sizes of the few-rows kernel for Hopper."""

    block_m: int  # a multiple of 16 that is the sum of at most three powers of two
    consumers: int  # 1 to 3
    block_k: int  # 64, or unless the projection is gated, a larger power of two
    stages: int  # at least 2, and one for each consumer
    prefetch_k: int


def one_row(weight_rows: int, in_features: int, gated: bool, norms: int) -> OneRowTiles:
    """Return the launch sizes for a single row, which first goes through 0, 1 or 2 norms.

    Every program repeats those norms. Where they cost much beside its share of the weight, it takes more rows.
    """
    padded_features = next_pow2(in_features)
    if norms and weight_rows >= _MIN_SHARED_NORM_ROWS:
        if padded_features == 2048 and (norms == 2 or in_features < 2048 or weight_rows > 8192):
            return OneRowTiles(block_n=8, warps=4)
        if padded_features == 8192 or (padded_features == 4096 and norms == 2):
            return OneRowTiles(block_n=4, warps=4)
    if weight_rows > _HEAD_ROWS and (1024 < in_features < 2048 or padded_features == 8192):
        return OneRowTiles(block_n=4, warps=4)  # The sizes below would leave each thread too little of a head.
    if padded_features <= 1024:
        tile_elements = 4096 if gated or weight_rows > _HEAD_ROWS else 2048
        return OneRowTiles(block_n=tile_elements // max(padded_features, 256), warps=2)
    if padded_features == 2048:
        return OneRowTiles(block_n=2, warps=8)
    if padded_features == 4096:
        return OneRowTiles(block_n=2, warps=4)
    return OneRowTiles(block_n=2, warps=16)


def few_rows(
    rows: int, weight_rows: int, in_features: int, allow_split_k: bool, multiprocessors: int
) -> FewRowsTiles | None:
    """Return the launch sizes for 16-bit operands, or None where cuBLAS is faster.

    Rows count only by their next power of two, so that an engine can compile every size as it starts.
    """
    padded_rows = max(next_pow2(rows), 16)
    if weight_rows > _HEAD_ROWS:
        max_rows = 128
    elif weight_rows * in_features <= _SMALL_WEIGHT_ELEMENTS:
        max_rows = 256
    else:
        max_rows = 64
    if padded_rows > max_rows:
        return None
    return _few_rows_tiles(padded_rows, weight_rows, allow_split_k, multiprocessors)


def exact(
    rows: int, weight_rows: int, in_features: int, itemsize: int, multiprocessors: int
) -> FewRowsTiles | ManyRowsTiles:
    """Return the exact back end's launch sizes, whose type says which kernel runs. They never split the features."""
    if itemsize > 2:
        # In fp32 each step of `block_k` is summed apart, so it changes bits and must be the same for every batch.
        return ManyRowsTiles(block_m=32, block_n=64, block_k=32, warps=4, stages=2)
    padded_rows = max(next_pow2(rows), 16)
    max_few_rows = 128 if weight_rows > _HEAD_ROWS else 256
    if padded_rows <= max_few_rows:
        return _few_rows_tiles(padded_rows, weight_rows, allow_split_k=False, multiprocessors=multiprocessors)
    block_k = min(max(next_pow2(in_features), 16), 64)
    if padded_rows // 128 * (weight_rows // 256) >= multiprocessors:
        return ManyRowsTiles(block_m=128, block_n=256, block_k=block_k, warps=8, stages=3)
    block_m = 128 if weight_rows > 64 else 64
    block_n = min(max(next_pow2(weight_rows), 16), 128)
    return ManyRowsTiles(block_m, block_n, block_k, warps=4, stages=3)


def exact_by_descriptors(rows: int, weight_rows: int, multiprocessors: int) -> ManyRowsTiles | None:
    """Return the exact back end's sizes for the kernel with tensor descriptors, or None where another is faster."""
    padded_rows = next_pow2(rows)
    if padded_rows <= 256 or weight_rows < 256:  # A descriptor is slow on rows past the end, so those must be few.
        return None
    wide_tiles = padded_rows // 128 * ceil_div(weight_rows, 256)
    if wide_tiles * 4 <= multiprocessors:
        return ManyRowsTiles(block_m=64, block_n=128, block_k=128, warps=4, stages=4)
    if wide_tiles * 2 <= multiprocessors:
        return ManyRowsTiles(block_m=128, block_n=128, block_k=64, warps=4, stages=6)
    return ManyRowsTiles(block_m=128, block_n=256, block_k=64, warps=8, stages=3)


def hopper_few_rows(
    rows: int, weight_rows: int, in_features: int, gated: bool, multiprocessors: int
) -> HopperTiles | None:
    """Return the launch sizes of the few-rows kernel for Hopper, or None where another exact kernel is faster."""
    max_plain_rows = 128 if weight_rows > _HEAD_ROWS else 64
    if not max_plain_rows < rows <= HOPPER_ROW_COUNTS[-1] or weight_rows * in_features <= _SMALL_WEIGHT_ELEMENTS:
        return None
    padded_rows = next(count for count in HOPPER_ROW_COUNTS if count >= rows)
    return _hopper_tiles(padded_rows, weight_rows, gated, multiprocessors)


def fused_swiglu_beats_cublas(rows: int, weight_rows: int, in_features: int) -> bool:
    """Return whether on Hopper an exact kernel takes less time for a gated projection than cuBLAS and SwiGLU do."""
    if rows >= _MIN_FUSED_PREFILL_ROWS:
        return weight_rows >= 6144 and in_features >= 1024  # Smaller weights have not been timed.
    return 64 < rows <= 256 and weight_rows * in_features > _SMALL_WEIGHT_ELEMENTS


@cache
def _hopper_tiles(padded_rows: int, weight_rows: int, gated: bool, multiprocessors: int) -> HopperTiles:
    """Return the Hopper kernel's launch sizes with which a multiprocessor finishes soonest."""

    def cost(shape: tuple[int, int]) -> tuple[int, int]:
        """Return the time of all waves, and to break ties, that of their copies. A row's copy is the unit of time."""
        consumers, block_m = shape
        programs = ceil_div(padded_rows, block_m) * ceil_div(weight_rows, consumers * CONSUMER_ROWS)
        copying = consumers * CONSUMER_ROWS + block_m
        multiplying = consumers * block_m * 3 // 4
        waves = ceil_div(programs, multiprocessors)
        return waves * max(copying, multiplying), waves * copying

    row_tiles = [padded_rows // parts for parts in (1, 2, 4)]
    row_tiles = [block_m for block_m in row_tiles if block_m % 16 == 0 and block_m <= 256]
    consumers, block_m = min(product((1, 2, 3), row_tiles), key=cost)
    block_k = 128 if consumers == 1 and block_m <= 128 and not gated else 64
    stage_bytes = (consumers * CONSUMER_ROWS + block_m) * block_k * 2
    prefetch_k = 0 if weight_rows > _HEAD_ROWS else 256
    return HopperTiles(block_m, consumers, block_k, _HOPPER_RING_BYTES // stage_bytes, prefetch_k)


def _few_rows_tiles(padded_rows: int, weight_rows: int, allow_split_k: bool, multiprocessors: int) -> FewRowsTiles:
    """Return the few-rows kernel's launch sizes, for a count of rows that is a power of two from 16 up."""
    if weight_rows > _HEAD_ROWS:
        block_n = 64 if padded_rows <= 32 else 128
        warps = 8 if padded_rows == 128 else 4
        return FewRowsTiles(padded_rows, block_n, block_k=128, warps=warps, stages=3, prefetch_k=0, split_k=1)

    def tile_count(block_m: int, block_n: int) -> int:
        return padded_rows // block_m * ceil_div(weight_rows, block_n)

    multiprocessors_per_tile = multiprocessors // tile_count(min(padded_rows, 64), 64)
    if not allow_split_k or multiprocessors_per_tile < 2:
        split_k = 1
    elif multiprocessors_per_tile < 4:
        split_k = 2
    else:
        split_k = 4

    # Take the smallest tiles that run as one wave, since each multiprocessor then reads the least, or else the largest.
    for block_m, block_n in [shape for shape in _FEW_ROWS_SHAPES if shape[0] <= padded_rows]:
        is_one_wave = tile_count(block_m, block_n) * split_k <= multiprocessors
        if is_one_wave:
            break

    if padded_rows <= 32:
        prefetch_k = 512
    elif padded_rows <= 128:
        prefetch_k = 256
    else:
        prefetch_k = 0
    block_k = 128 if block_m <= 64 else 64
    warps = block_n // 16
    stages = 6 if is_one_wave else 4
    return FewRowsTiles(block_m, block_n, block_k, warps, stages, prefetch_k, split_k)
