"""Launch sizes of the LoRA kernels. Rows count only by their next power of two, so an engine can compile every size."""

from typing import NamedTuple

from ..runtime.backend import ceil_div, next_pow2

FEW_ROWS = 512  # Up to here the kernels are bound by latency, so they take small tiles and fetch their factors early.
_SPAN_MULTIPLE = 128
_MAX_ROW_KERNEL_ROWS = 64
_MAX_ROW_KERNEL_RANKS = 1024  # summed over the rows, since each reads its factors for itself


class ShrinkTiles(NamedTuple):
    """The launch sizes of the kernel that projects to the rank."""

    block_m: int  # rows of the input
    block_r: int  # rows of a
    block_k: int
    warps: int
    stages: int


class ExpandTiles(NamedTuple):
    """The launch sizes of the kernel that projects to the output."""

    block_m: int
    block_n: int
    warps: int


class RowTiles(NamedTuple):
    """The launch sizes of the kernel that projects one row to the rank."""

    block_r: int
    block_k: int
    warps: int


def suits_row_kernels(rows: int, rank: int) -> bool:
    """Return whether there are so few rows that each should have programs of its own."""
    return rows <= _MAX_ROW_KERNEL_ROWS and next_pow2(rows) * rank <= _MAX_ROW_KERNEL_RANKS


def shrink_row(in_features: int) -> RowTiles:
    """Return the launch sizes for projecting one row to the rank."""
    return RowTiles(block_r=2, block_k=min(next_pow2(in_features), 4096), warps=4)


def expand_row(rank: int, gated: bool) -> ExpandTiles:
    """Return the launch sizes for projecting one row to the output. A program holds 4,096 values of b."""
    return ExpandTiles(block_m=1, block_n=max((2048 if gated else 4096) // next_pow2(rank), 1), warps=4)


def shrink_span(rows: int, in_features: int, exact: bool) -> int:
    """Return how many features one program sums. It changes bits, so if `exact` it does not depend on the rows."""
    splits = 8
    if not exact and _is_full_decode_batch(rows):
        splits = min(ceil_div(in_features, 640), 16)  # Each program of `expand` reads every split.
    elif not exact and rows <= FEW_ROWS:
        splits = 16
    elif not exact and rows > 2048:
        splits = 2
    return ceil_div(in_features, splits * _SPAN_MULTIPLE) * _SPAN_MULTIPLE


def shrink(rows: int, summed_ranks: int, in_features: int, itemsize: int) -> ShrinkTiles:
    """Return the launch sizes for an `a` of `summed_ranks` rows in each slot."""
    block_r = min(next_pow2(summed_ranks), 64)
    if itemsize > 2:  # In fp32 each step of `block_k` is summed apart, so it must be the same for every batch.
        return ShrinkTiles(block_m=16, block_r=block_r, block_k=32, warps=4, stages=2)
    if rows <= 32:
        return ShrinkTiles(max(next_pow2(rows), 16), block_r, block_k=128, warps=4, stages=4)
    if _is_full_decode_batch(rows) and summed_ranks <= 48 and in_features <= 8192:
        return ShrinkTiles(block_m=32, block_r=16, block_k=128, warps=4, stages=4)
    if rows <= FEW_ROWS:
        return ShrinkTiles(block_m=64, block_r=block_r, block_k=128, warps=4, stages=3)
    return ShrinkTiles(block_m=64, block_r=block_r, block_k=128, warps=4, stages=5 if block_r == 16 else 3)


def expand(rows: int, gated: bool, itemsize: int) -> ExpandTiles:
    """Return the launch sizes. If `gated`, a program takes `block_n` columns of the gate and as many of up."""
    if itemsize > 2:
        return ExpandTiles(block_m=16, block_n=64, warps=4)
    if rows <= FEW_ROWS:
        block_m = 16 if rows <= 16 else 32
        return ExpandTiles(block_m, block_n=128 if gated or rows <= 16 else 256, warps=4)
    return ExpandTiles(block_m=32, block_n=128, warps=4)


def slot_lanes(rows: int, num_slots: int) -> int:
    """Return among how many programs the adapters of one tile are dealt. In a long prompt, a tile has only one."""
    if rows > FEW_ROWS:
        return 1
    return min(rows, num_slots, 16 if rows <= 64 else 4)


def _is_full_decode_batch(rows: int) -> bool:
    """Return whether the rows are about the 256 that an engine decodes at once by default."""
    return next_pow2(rows) == 256
