"""Decoding a tile of a quantised weight, for every kernel that reads one."""

from typing import Any

import triton
import triton.language as tl

from .formats import FP4_LEVELS, NF4_LEVELS
from .weight import QuantizedWeight

_NF4_LEVELS = tl.constexpr(NF4_LEVELS)
_FP4_LEVELS = tl.constexpr(FP4_LEVELS)


def layout_constants(weight: QuantizedWeight) -> dict[str, Any]:
    """Return the constants that `load_tile` needs of a weight."""
    return {"FORMAT": weight.format, "COLUMNS": weight.columns, "GROUP_SIZE": weight.group_size}


@triton.jit
def _look_up(codes: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    values = tl.zeros(codes.shape, tl.float32)
    for code in tl.static_range(16):
        values = tl.where(codes == code, LEVELS[code], values)
    return values


@triton.jit
def load_tile(
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor, row: tl.tensor, first_column: tl.tensor,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `[rows, BLOCK_K]` elements of a weight in DTYPE, with the twin's bits, and zeros past its last column.

    `row[rows]` are int64 numbers of rows that exist, counted through all experts. BLOCK_K is at least 32, and divides
    `first_column`.
    """
    column = first_column + tl.arange(0, BLOCK_K)[None, :]
    is_inside = column < COLUMNS
    if FORMAT == "fp8" or FORMAT == "int8":
        codes = tl.load(Codes + row[:, None] * COLUMNS + column, is_inside, 0).to(tl.int32)
    else:
        word = column // 32 * 4 + column % 8 // 2
        nibble = column % 32 // 8 + column % 2 * 4
        codes = tl.load(Codes + row[:, None] * ((COLUMNS + 31) // 32 * 4) + word, is_inside, 0) >> (4 * nibble) & 15
    group = row[:, None] * ((COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE) + column // GROUP_SIZE
    if FORMAT == "fp8":
        bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif FORMAT == "nf4":
        values = _look_up(codes, _NF4_LEVELS)
    elif FORMAT == "fp4":
        values = _look_up(codes, _FP4_LEVELS)
    elif Zeros is None:
        values = (codes - (8 if FORMAT == "int4" else 128)).to(tl.float32)
    else:
        values = (codes - tl.load(Zeros + group, is_inside, 0).to(tl.int32)).to(tl.float32)
    scales = tl.load(Scales + group, is_inside, 0)
    if Scales.dtype.element_ty == tl.uint8:
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return tl.where(is_inside, values * scales.to(tl.float32), 0.0).to(DTYPE)
