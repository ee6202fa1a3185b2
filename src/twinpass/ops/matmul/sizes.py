"""Launch sizes of the projection kernels, from `python -m benchmarks sweep` on an H100.

A projection multiplies `x[rows, in_features]` by the transpose of `weight[weight_rows, in_features]`. A tile takes
`block_m` rows of x and `block_n` rows of the weight, and goes through their features `block_k` at a time.
"""

from typing import NamedTuple

from ..runtime.backend import ceil_div, next_pow2

MULTIPROCESSORS = 132
CONSUMER_ROWS = 64  # Each consumer of the Hopper kernel takes this many rows of the weight.
MAX_ONE_ROW_FEATURES = 32768  # The one-row kernel holds whole rows of the weight in registers.
_HEAD_ROWS = 65536  # A weight with more rows than this is taken for a language model's head.
_SMALL_WEIGHT_ELEMENTS = 12 << 20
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


def one_row(weight_rows: int, in_features: int, gated: bool) -> OneRowTiles:
    """Return the launch sizes for a single row."""
    padded_features = next_pow2(in_features)
    if padded_features <= 1024:
        tile_elements = 4096 if gated or weight_rows > _HEAD_ROWS else 2048
        return OneRowTiles(block_n=tile_elements // max(padded_features, 256), warps=2)
    if padded_features == 2048:
        return OneRowTiles(block_n=2, warps=8)
    if padded_features == 4096:
        return OneRowTiles(block_n=2, warps=4)
    return OneRowTiles(block_n=2, warps=16)


def few_rows(rows: int, weight_rows: int, in_features: int, allow_split_k: bool) -> FewRowsTiles | None:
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
    return _few_rows_tiles(padded_rows, weight_rows, allow_split_k)


def exact(rows: int, weight_rows: int, in_features: int, itemsize: int) -> FewRowsTiles | ManyRowsTiles:
    """Return the exact back end's launch sizes, whose type says which kernel runs. They never split the features."""
    if itemsize > 2:
        # In fp32 each step of `block_k` is summed apart, so it changes bits and must be the same for every batch.
        return ManyRowsTiles(block_m=32, block_n=64, block_k=32, warps=4, stages=2)
    padded_rows = max(next_pow2(rows), 16)
    max_few_rows = 128 if weight_rows > _HEAD_ROWS else 256
    if padded_rows <= max_few_rows:
        return _few_rows_tiles(padded_rows, weight_rows, allow_split_k=False)
    block_k = min(max(next_pow2(in_features), 16), 64)
    if padded_rows // 128 * (weight_rows // 256) >= MULTIPROCESSORS:
        return ManyRowsTiles(block_m=128, block_n=256, block_k=block_k, warps=8, stages=3)
    block_m = 128 if weight_rows > 64 else 64
    block_n = min(max(next_pow2(weight_rows), 16), 128)
    return ManyRowsTiles(block_m, block_n, block_k, warps=4, stages=3)


def exact_by_descriptors(rows: int, weight_rows: int, in_features: int) -> ManyRowsTiles | None:
    """Return the exact back end's sizes for the kernel with tensor descriptors, or None where another is faster."""
    padded_rows = next_pow2(rows)
    if padded_rows < 256 or weight_rows < 256:
        return None
    if padded_rows == 256 and weight_rows * in_features <= _SMALL_WEIGHT_ELEMENTS:
        return None
    wide_tiles = padded_rows // 128 * ceil_div(weight_rows, 256)
    if wide_tiles * 4 <= MULTIPROCESSORS:
        return ManyRowsTiles(block_m=64, block_n=128, block_k=128, warps=4, stages=4)
    if wide_tiles * 2 <= MULTIPROCESSORS or (padded_rows == 256 and weight_rows <= _HEAD_ROWS):
        return ManyRowsTiles(block_m=128, block_n=128, block_k=64, warps=4, stages=6)
    return ManyRowsTiles(block_m=128, block_n=256, block_k=64, warps=8, stages=3)


def _few_rows_tiles(padded_rows: int, weight_rows: int, allow_split_k: bool) -> FewRowsTiles:
    """Return the few-rows kernel's launch sizes, for a count of rows that is a power of two from 16 up."""
    if weight_rows > _HEAD_ROWS:
        block_n = 64 if padded_rows <= 32 else 128
        warps = 8 if padded_rows == 128 else 4
        return FewRowsTiles(padded_rows, block_n, block_k=128, warps=warps, stages=3, prefetch_k=0, split_k=1)

    def tile_count(block_m: int, block_n: int) -> int:
        return padded_rows // block_m * ceil_div(weight_rows, block_n)

    multiprocessors_per_tile = MULTIPROCESSORS // tile_count(min(padded_rows, 64), 64)
    if not allow_split_k or multiprocessors_per_tile < 2:
        split_k = 1
    elif multiprocessors_per_tile < 4:
        split_k = 2
    else:
        split_k = 4

    # Take the smallest tiles that run as one wave, since each multiprocessor then reads the least, or else the largest.
    for block_m, block_n in [shape for shape in _FEW_ROWS_SHAPES if shape[0] <= padded_rows]:
        is_one_wave = tile_count(block_m, block_n) * split_k <= MULTIPROCESSORS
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
