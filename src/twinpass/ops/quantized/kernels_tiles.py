"""Decoding a tile of a quantised weight, for every kernel that reads one. Each element gets the twin's bits.

To keep up with memory, a kernel has about three instructions for a code of 4 bits. So such codes stay in their words,
which are what a thread holds of a tensor core's left operand, and are decoded two at a time where that rounds only
once. A pair is an int32 with the 16-bit floats of two neighbouring columns.

A span is a stretch of a tile's columns that surely has one scale.

The kernels rely on what the readers of files ensure: no FP8 code or exponent is NaN, and int4's zero points are small.
"""

# ruff: noqa: SIM300 (it takes DTYPE for a literal)

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ..runtime.launch import INTERPRETED
from .formats import FP4_LEVELS, NF4_LEVELS
from .weight import QuantizedWeight

HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)
# The levels are held as their bits, since Triton drops the sign of a constant -0.0.
_NF4_LEVELS = tl.constexpr(tuple(np.array(NF4_LEVELS, np.float32).view(np.int32).tolist()))
_FP4_LEVELS = tl.constexpr(tuple(np.array(FP4_LEVELS, np.float32).view(np.int32).tolist()))


def layout_constants(weight: QuantizedWeight) -> dict[str, Any]:
    """Return the constants that `load_tile` needs of a weight."""
    return {"FORMAT": weight.format, "COLUMNS": weight.columns, "GROUP_SIZE": weight.group_size}


@triton.constexpr_function
def span_columns(columns: int, group_size: int, block_k: int) -> int:
    """Return the length of a span in tiles of `block_k` columns."""
    return block_k if group_size >= columns else math.gcd(group_size, block_k)


@triton.constexpr_function
def quickest_factor(format: str, dtype: tl.dtype, scales_dtype: tl.dtype, has_zeros: bool) -> float:
    """Return a power of two by which to multiply the weight as it is decoded. The caller divides its sums by it.

    The bits of some codes are already a bf16, which saves instructions, but so tiny a one that no scale could make up
    for it. The factor changes no rounding while scales are below 2 ** 27, and elements and sums above 2 ** -93.
    """
    is_plain_int4 = format == "int4" and scales_dtype == tl.bfloat16 and not has_zeros
    is_mxfp4 = format == "fp4" and scales_dtype == tl.uint8
    return 2.0**-33 if dtype == tl.bfloat16 and (is_plain_int4 or is_mxfp4) else 1.0


# ---- Instructions that Triton would not choose, each with a plain equivalent


@triton.jit
def _mask_and_set(bits: tl.tensor, MASK: tl.constexpr, SET: tl.constexpr) -> tl.tensor:
    """Return `bits & MASK | SET`."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [bits, MASK, SET], tl.int32, is_pure=True, pack=1
        )
    else:
        return bits & MASK | SET


@triton.jit
def split_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and the second float of each pair."""
    if HAS_PTX:
        first, second = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    else:
        first = pairs.to(tl.int16)
        second = (pairs >> 16).to(tl.int16)
    return first.to(DTYPE, bitcast=True), second.to(DTYPE, bitcast=True)


@triton.jit
def _fma_half(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return the bits of `a * b + c` for 16-bit floats whose result is exact in fp32."""
    if a.dtype == tl.float16:
        bits = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(tl.float16).to(tl.uint16, bitcast=True)
    else:  # The interpreter cannot convert bf16.
        a = (a.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        b = (b.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        c = (c.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        bits = (a * b + c).to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return bits.to(tl.int32)


@triton.jit
def _fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return `a * b + c` for pairs."""
    if HAS_PTX:
        asm: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if DTYPE == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(asm, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)
    else:
        a_first, a_second = split_pairs(a, DTYPE)
        b_first, b_second = split_pairs(tl.cast(b, tl.int32), DTYPE)
        c_first, c_second = split_pairs(tl.cast(c, tl.int32), DTYPE)
        return _fma_half(a_first, b_first, c_first) | _fma_half(a_second, b_second, c_second) << 16


@triton.jit
def _select_level(codes: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    bits = codes
    for code in tl.static_range(16):
        bits = tl.where(codes == code, LEVELS[code], bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _look_up(words: tl.tensor, SHIFT: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Return the fp32 levels of the codes that lie SHIFT bits up in `words`."""
    if HAS_PTX:
        # Each lane of a warp holds one level, and a shuffle reads the lane that a code names. The unused argument makes
        # the lane's number a tile: with a scalar, Triton would send the levels through shared memory.
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,r", [words], tl.int32, is_pure=True, pack=1)
        return tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [_select_level(lane & 15, LEVELS), words >> SHIFT],
            tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        return _select_level(words >> SHIFT & 15, LEVELS)


# ---- Decoding


@triton.jit
def widen_scales(scales: tl.tensor) -> tl.tensor:
    """Return stored scales in fp32. A byte is an exponent."""
    if scales.dtype == tl.uint8:
        return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)


@triton.jit
def levels_of(codes: tl.tensor, zeros: tl.tensor, FORMAT: tl.constexpr, SHIFT: tl.constexpr = 0) -> tl.tensor:
    """Return `level - zero` in fp32, for bytes, or for the 4-bit codes that lie SHIFT bits up in int32 `codes`."""
    if FORMAT == "fp8":
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x407F  # the sign, and seven bits one place down
        return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif FORMAT == "nf4" or FORMAT == "fp4":
        return _look_up(codes, SHIFT, _NF4_LEVELS if FORMAT == "nf4" else _FP4_LEVELS)
    else:
        tl.static_assert(FORMAT == "int4" or FORMAT == "int8", "the kernels cannot decode this format")
        # Under the right exponent, a code's bits read as the float `offset + code`.
        place: tl.constexpr = SHIFT % 16
        offset: tl.constexpr = 2.0 ** (23 - place)
        if FORMAT == "int8":
            bits = codes.to(tl.int32) | 150 << 23
        else:
            bits = _mask_and_set(codes >> (SHIFT - place), 15 << place, (150 - place) << 23)
        if zeros is None:
            return bits.to(tl.float32, bitcast=True) - (offset + (8 if FORMAT == "int4" else 128))
        else:
            return bits.to(tl.float32, bitcast=True) - (offset + zeros.to(tl.float32))


@triton.jit
def _decode_pairs(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, J: tl.constexpr,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, FACTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `[..., 2]`, the elements of the columns in the nibbles J and J + 4 of each word, times FACTOR."""
    minus_zero: tl.constexpr = ~0x7FFF7FFF  # Adding this pair changes no product, not even the sign of a zero.
    exponents: tl.constexpr = 0x00800080  # This times 127 + n is a pair of bf16 that are 2 ** n.
    if FORMAT == "int4" and FACTOR != 1:
        # Where it lies, a code reads as itself times 2 ** -133, or in a byte's high nibble, times 2 ** -129.
        codes = words >> J // 2 * 8 & 0x000F000F << J % 2 * 4
        scale_pairs = scales.to(tl.uint16, bitcast=True).to(tl.int32) * 0x00010001
        # One fma then gives `(code - 8) * scale * 2 ** -33`, since its slope and its intercept are exact.
        slopes = _fma_pairs(scale_pairs, (127 + 133 - 33 - J % 2 * 4) * exponents, minus_zero, DTYPE)
        intercepts = _fma_pairs(scale_pairs, (127 + 3 - 33) * exponents + minus_zero, minus_zero, DTYPE)
        first, second = split_pairs(_fma_pairs(codes, slopes, intercepts, DTYPE), DTYPE)
    elif FORMAT == "int4" and DTYPE.primitive_bitwidth == 16 and scales.dtype == DTYPE:
        one: tl.constexpr = 0x3C003C00 if DTYPE == tl.float16 else 0x3F803F80
        offset: tl.constexpr = 0x64006400 if DTYPE == tl.float16 else 0x43004300  # Its last bit is worth 1.
        if zeros is None:
            subtrahend = offset + minus_zero + 0x00080008
        else:
            subtrahend = zeros.to(tl.int32) * 0x00010001 + (offset + minus_zero)
        levels = _fma_pairs(_mask_and_set(words >> 4 * J, 0x000F000F, offset), one, subtrahend, DTYPE)
        scale_pairs = scales.to(tl.uint16, bitcast=True).to(tl.int32) * 0x00010001
        first, second = split_pairs(_fma_pairs(levels, scale_pairs, minus_zero, DTYPE), DTYPE)
    elif FORMAT == "fp4" and DTYPE == tl.bfloat16 and scales.dtype == tl.uint8:
        # One product copies a code to the sign and to the exponent's end, where it reads as its level times 2 ** -126.
        codes = words >> J // 2 * 8 & 0x000F000F << J % 2 * 4
        levels = codes * ((1 << 12 | 1 << 6) >> J % 2 * 4) & (minus_zero | 0x01C001C0)
        if FACTOR == 1:
            levels = _fma_pairs(levels, (127 + 126) * exponents, minus_zero, DTYPE)
            scale_pairs = tl.maximum(scales.to(tl.int32) << 7, 1 << 6) * 0x00010001
        else:
            scale_pairs = tl.minimum(scales.to(tl.int32) + (126 - 33), 255) * exponents
        first, second = split_pairs(_fma_pairs(levels, scale_pairs, minus_zero, DTYPE), DTYPE)
    else:
        first = levels_of(words, zeros, FORMAT, 4 * J) * widen_scales(scales)
        second = levels_of(words, zeros, FORMAT, 4 * J + 16) * widen_scales(scales)
    return tl.join(first, second).to(DTYPE)


@triton.jit
def decode_words(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, FACTOR: tl.constexpr = 1.0,
) -> tl.tensor:  # fmt: skip
    """Return the elements `[rows, 8 * W]` of `words[rows, W]`, given scales and any zero points that broadcast.

    They are multiplied by FACTOR, which is 1 or the `quickest_factor`.
    """
    rows: tl.constexpr = words.shape[0]
    width: tl.constexpr = words.shape[1]
    pairs_0 = _decode_pairs(words, scales, zeros, 0, FORMAT, DTYPE, FACTOR)
    pairs_1 = _decode_pairs(words, scales, zeros, 1, FORMAT, DTYPE, FACTOR)
    pairs_2 = _decode_pairs(words, scales, zeros, 2, FORMAT, DTYPE, FACTOR)
    pairs_3 = _decode_pairs(words, scales, zeros, 3, FORMAT, DTYPE, FACTOR)
    tile = tl.join(tl.join(pairs_0, pairs_1), tl.join(pairs_2, pairs_3))
    tile = tile.reshape(rows, width // 4, 4, 2, 2, 2)  # row, chunk, word, half, low bit of J, high bit of J
    return tile.permute(0, 1, 5, 4, 2, 3).reshape(rows, 8 * width)


# ---- Loading


@triton.jit
def _load_columns(Rows: tl.tensor, index: tl.tensor, LENGTH: tl.constexpr, IS_INSIDE: tl.constexpr) -> tl.tensor:
    """Return `[rows, indices]` of the rows of LENGTH elements that begin at `Rows`, and zeros past their ends."""
    if IS_INSIDE:
        return tl.load(Rows[:, None] + index[None, :])
    else:
        return tl.load(Rows[:, None] + index[None, :], index[None, :] < LENGTH, 0)


@triton.jit
def _load_groups(
    Groups: tl.tensor, row: tl.tensor, first_column: tl.tensor,
    COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the scales or the zero points of a tile, repeated to `[rows, WIDTH]`."""
    groups: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    span: tl.constexpr = span_columns(COLUMNS, GROUP_SIZE, BLOCK_K)
    spans: tl.constexpr = BLOCK_K // span
    if groups == 1:
        group = tl.arange(0, 1)
    elif span == GROUP_SIZE:
        group = first_column // BLOCK_K * spans + tl.arange(0, spans)
    else:
        group = (first_column + span * tl.arange(0, spans)) // GROUP_SIZE
    values = _load_columns(Groups + row * groups, group, groups, groups == 1 or COLUMNS % BLOCK_K == 0)
    return values[:, :, None].broadcast_to(row.shape[0], spans, WIDTH // spans).reshape(row.shape[0], WIDTH)


@triton.jit
def load_tile(
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor, row: tl.tensor, first_column: tl.tensor,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
    FACTOR: tl.constexpr = 1.0,
) -> tl.tensor:  # fmt: skip
    """Return `[rows, BLOCK_K]` elements of a weight in DTYPE, with the twin's bits, and zeros past its last column.

    `row[rows]` are int64 numbers of rows that exist, counted through all experts. BLOCK_K is at least 32, and divides
    `first_column`, which exists too. The tile is fastest as the left operand of a product. FACTOR is as for
    `decode_words`.
    """
    is_inside: tl.constexpr = COLUMNS % BLOCK_K == 0
    has_bytes: tl.constexpr = Codes.dtype.element_ty.primitive_bitwidth == 8
    span: tl.constexpr = span_columns(COLUMNS, GROUP_SIZE, BLOCK_K)
    width: tl.constexpr = BLOCK_K if has_bytes or span < 32 else BLOCK_K // 8
    row_words: tl.constexpr = (COLUMNS + 31) // 32 * 4
    column = first_column // BLOCK_K * BLOCK_K + tl.arange(0, BLOCK_K)
    scales = _load_groups(Scales, row, first_column, COLUMNS, GROUP_SIZE, BLOCK_K, width)
    zeros = None if Zeros is None else _load_groups(Zeros, row, first_column, COLUMNS, GROUP_SIZE, BLOCK_K, width)
    if has_bytes:
        codes = _load_columns(Codes + row * COLUMNS, column, COLUMNS, is_inside)
        tile = (levels_of(codes, zeros, FORMAT) * widen_scales(scales)).to(DTYPE)
    elif span >= 32:
        word = first_column // BLOCK_K * width + tl.arange(0, width)
        words = _load_columns(Codes + row * row_words, word, row_words, is_inside)
        tile = decode_words(words, scales, zeros, FORMAT, DTYPE, FACTOR)
    else:  # A word has columns of several groups, so each column loads its word.
        words = _load_columns(Codes + row * row_words, column // 32 * 4 + column % 8 // 2, row_words, is_inside)
        codes = words >> (column % 32 // 8 * 4 + column % 2 * 16)[None, :]
        tile = (levels_of(codes, zeros, FORMAT) * widen_scales(scales) * FACTOR).to(DTYPE)
    # Further groups would read a scale of 0, or as an exponent, a level of 0. Only the last one can overhang.
    if not is_inside and (COLUMNS % GROUP_SIZE != 0 or GROUP_SIZE == COLUMNS):
        tile = tl.where(column[None, :] < COLUMNS, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def finish_product(product: tl.tensor) -> tl.tensor:
    """Return a product whose left operand was a decoded tile, once the tensor cores have finished with that tile.

    On Hopper, Triton would let it run on into the loop's next step, which decodes into the same registers. It waits
    only if something else reads the sum, so a copy that costs nothing does.
    """
    if HAS_PTX:
        product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], tl.float32, is_pure=False, pack=1)
    return product
