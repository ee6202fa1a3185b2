"""Multiplying whole rows of a quantised weight with one vector, for the kernels that serve one token.

A thread takes a run of each row: 16 bytes of codes, which share a scale. It sums `level * x` over the run and scales
the sum, so no element is rounded, and the result is nearer the truth than the twin's. Rows go in pieces of BLOCK_K
columns, so that their length need not be a power of two. A piece must have one run for each thread of the program:
with fewer, a run lies in lanes that are not neighbours, and Triton 3.6 sums over the wrong ones.

A kernel calls `load_runs` as early as it may. It loads the vector at `columns_by_thread`, passes that through
`in_column_order` and `prepare_vector`, and then calls `multiply_runs` for any number of rows.

Levels that are whole numbers meet a 16-bit vector in integer dot products, which take two columns an instruction. For
those, each run of the vector becomes 16-bit integers times a power of two. That is exact for elements near the run's
largest, and otherwise wrong by at most 2 ** -15 of it.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .formats import FORMATS
from .kernels_tiles import HAS_PTX, levels_of, split_pairs, widen_scales
from .sizes import RUN_BITS

_FP4_ZERO = tl.constexpr(12)  # Twice a level of fp4, plus this, is a byte.


@triton.constexpr_function
def run_columns(format: str) -> int:
    """Return how many columns a run has."""
    return RUN_BITS // FORMATS[format].bits


@triton.constexpr_function
def _uses_integers(format: str, dtype: tl.dtype) -> bool:
    return format in ("int4", "int8", "fp4") and dtype.primitive_bitwidth == 16


@triton.constexpr_function
def _nibble_column(word: int, nibble: int) -> int:
    """Return which column of a run lies in a nibble of one of its words."""
    return nibble % 4 * 8 + 2 * word + nibble // 4


@triton.constexpr_function
def _byte_column(format: str, byte: int) -> int:
    """Return which column of a run is in a byte of its `_level_bytes`, counted through all their words."""
    word, index = divmod(byte, 8)
    if format == "int8":
        return byte
    return _nibble_column(word, index if format == "fp4" else index % 4 * 2 + index // 4)


@triton.jit
def _unstack(tile: tl.tensor) -> tl.tuple:
    """Return the slices `[rows, runs]` of `tile[rows, runs, count]`."""
    slices: tl.tuple = (tile,)
    for _ in tl.static_range(8):
        if slices[0].shape[2] > 1:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for index in tl.static_range(len(slices)):
                even, odd = slices[index].reshape(tile.shape[0], tile.shape[1], slices[0].shape[2] // 2, 2).split()
                evens += (even,)
                odds += (odd,)
            slices = evens + odds
    matrices: tl.tuple = ()
    for index in tl.static_range(len(slices)):
        matrices += (slices[index].reshape(tile.shape[0], tile.shape[1]),)
    return matrices


@triton.jit
def _by_piece(x: tl.tensor, BLOCK_K: tl.constexpr, RUN: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Return slices `[1, runs of a piece]` of `x[runs, COUNT]`, at the index `piece * COUNT + element`."""
    runs: tl.constexpr = BLOCK_K // RUN
    pieces: tl.constexpr = x.shape[0] // runs
    return _unstack(x.reshape(pieces, runs, COUNT).permute(1, 0, 2).reshape(1, runs, pieces * COUNT))


@triton.jit
def columns_by_thread(
    Like: tl.tensor, PADDED_COLUMNS: tl.constexpr, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return the columns `[1, PADDED_COLUMNS]` in the order in which a load from `Like` gives each thread its runs.

    Triton deals 16 bytes to each thread in turn. With any other order it would move tiles between threads.
    """
    run: tl.constexpr = run_columns(FORMAT)
    dealt: tl.constexpr = 128 // Like.dtype.element_ty.primitive_bitwidth
    tl.static_assert(BLOCK_K // run >= 32, "a piece needs a run for each thread")
    turn: tl.constexpr = BLOCK_K // run * dealt
    index = tl.arange(0, PADDED_COLUMNS)[None, :]
    column = index // BLOCK_K * BLOCK_K + index % turn // dealt * run + index % BLOCK_K // turn * dealt + index % dealt
    return tl.max_contiguous(tl.multiple_of(column, [1, dealt]), [1, dealt])


@triton.jit
def in_column_order(values: tl.tensor, Like: tl.tensor, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Return `values[1, padded columns]`, which are in the order of `columns_by_thread`, in their columns' order."""
    run: tl.constexpr = run_columns(FORMAT)
    dealt: tl.constexpr = 128 // Like.dtype.element_ty.primitive_bitwidth
    turns = values.reshape(values.shape[1] // BLOCK_K, run // dealt, BLOCK_K // run, dealt)
    return turns.permute(0, 2, 1, 3).reshape(1, values.shape[1])


@triton.jit
def load_runs(
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor, row: tl.tensor,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
    is_needed: tl.tensor = True,
) -> tl.tuple:  # fmt: skip
    """Return the words, the scales and any zero points of each piece of the int64 rows `row[rows, 1]`, which exist.

    The weight must pass `products.has_whole_runs`. Unless `is_needed`, nothing is read.
    """
    run: tl.constexpr = run_columns(FORMAT)
    row_runs: tl.constexpr = (COLUMNS + run - 1) // run
    groups: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    runs: tl.constexpr = BLOCK_K // run
    Words = Codes.to(tl.pointer_type(tl.int32)) + row * (4 * row_runs)
    pieces: tl.tuple = ()
    for first_run in tl.static_range(0, row_runs, runs):
        word = 4 * first_run + tl.arange(0, 4 * runs)[None, :]
        words = tl.load(Words + word, (word < 4 * row_runs) & is_needed, 0, eviction_policy="evict_first")
        # Loaded flat and clamped, the scales are not dealt in vectors, so each goes to the thread that has its run.
        run_number = tl.minimum(first_run + tl.arange(0, runs)[None, :], row_runs - 1)
        group = (row * groups + run_number * run // GROUP_SIZE).reshape(row.shape[0] * runs)
        piece: tl.tuple = (words, tl.load(Scales + group, is_needed, 0).reshape(row.shape[0], runs))
        if Zeros is not None:
            piece += (tl.load(Zeros + group, is_needed, 0).reshape(row.shape[0], runs),)
        pieces += (piece,)
    return pieces


@triton.jit
def prepare_vector(x: tl.tensor, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Return what `multiply_runs` needs of fp32 `x[1, padded columns]`, whose values are of DTYPE and padding zeros."""
    run: tl.constexpr = run_columns(FORMAT)
    x = x.reshape(x.shape[1] // run, run)
    if _uses_integers(FORMAT, DTYPE):
        exponent = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, 1, keep_dims=True)
        exponent = tl.maximum(exponent, 16 << 23)
        leading_bit = exponent.to(tl.float32, bitcast=True)
        # The second term is NaN where a run holds an infinity or a NaN.
        units = leading_bit * (2.0**-15 if FORMAT == "fp4" else 2.0**-14) + (leading_bit - leading_bit)
        inverse_units = ((254 << 23) - exponent + (14 << 23)).to(tl.float32, bitcast=True)
        # Adding 1.5 * 2 ** 23 rounds to a whole number, and leaves it in the lowest bits.
        integers = tl.fma(x, inverse_units, 1.5 * 2.0**23).to(tl.int32, bitcast=True) - 0x4B400000
        sums = tl.sum(integers, 1, keep_dims=True)
        elements = _by_piece(integers.to(tl.uint16), BLOCK_K, run, run)
        pairs: tl.tuple = ()
        for first in tl.static_range(0, len(elements), 2):
            low = elements[first // run * run + _byte_column(FORMAT, first % run)]
            high = elements[first // run * run + _byte_column(FORMAT, first % run + 1)]
            pairs += (low.to(tl.int32) | high.to(tl.int32) << 16,)
        return pairs, _by_piece(sums, BLOCK_K, run, 1), _by_piece(units, BLOCK_K, run, 1)
    else:
        return (_by_piece(x, BLOCK_K, run, run),)


@triton.jit
def _add_products(total: tl.tensor, levels: tl.tensor, first_pair: tl.tensor, second_pair: tl.tensor) -> tl.tensor:
    """Return `total` plus the dot product of the four bytes of `levels` with two pairs of signed 16-bit integers."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "{ .reg .s32 t; dp2a.lo.s32.u32 t, $3, $2, $1; dp2a.hi.s32.u32 $0, $4, $2, t; }", "=r,r,r,r,r",
            [total, levels, first_pair, second_pair], tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        total += (levels & 255) * (first_pair << 16 >> 16) + (levels >> 8 & 255) * (first_pair >> 16)
        return total + (levels >> 16 & 255) * (second_pair << 16 >> 16) + (levels >> 24 & 255) * (second_pair >> 16)


@triton.jit
def _fp4_magnitudes(codes: tl.tensor) -> tl.tensor:
    """Return a byte for each of the lowest four nibbles: twice its level, or 0 if it has the sign bit."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, 0x03020100, 0x0C080604, $1;", "=r,r", [codes], tl.int32, is_pure=True, pack=1
        )
    else:
        magnitudes = tl.zeros_like(codes)
        for nibble in tl.static_range(4):
            code = codes >> 4 * nibble & 15
            magnitude = tl.where(code < 4, 0x03020100, 0x0C080604) >> code % 4 * 8 & 255
            magnitudes |= tl.where(code < 8, magnitude, 0) << 8 * nibble
        return magnitudes


@triton.jit
def _integer_sums(
    piece: tl.tuple, pairs: tl.tuple, x_sums: tl.tensor, FIRST_PAIR: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return the int32 sums `[rows, runs]` of `(level - zero) * x` over the runs of a piece. Levels of fp4 double."""
    words = _unstack(piece[0].reshape(piece[1].shape[0], piece[1].shape[1], 4))
    if len(piece) == 3:
        sums = piece[2].to(tl.int32) * -x_sums
    else:
        sums = x_sums * -(8 if FORMAT == "int4" else 128 if FORMAT == "int8" else _FP4_ZERO)
    sums_times_16 = tl.zeros_like(words[0])  # of int4's high nibbles, which stay where they are
    for word in tl.static_range(4):
        codes = words[word]
        if FORMAT == "int8":
            sums = _add_products(sums, codes, pairs[FIRST_PAIR + 2 * word], pairs[FIRST_PAIR + 2 * word + 1])
        else:
            x = pairs[FIRST_PAIR + 4 * word : FIRST_PAIR + 4 * word + 4]
            if FORMAT == "int4":
                sums = _add_products(sums, codes & 0x0F0F0F0F, x[0], x[1])
                sums_times_16 = _add_products(sums_times_16, codes & ~0x0F0F0F0F, x[2], x[3])
            else:
                negated = codes ^ ~0x77777777
                for half in tl.static_range(2):
                    levels = _fp4_magnitudes(codes >> 16 * half) - _fp4_magnitudes(negated >> 16 * half)
                    sums = _add_products(sums, levels + _FP4_ZERO * 0x01010101, x[2 * half], x[2 * half + 1])
    return sums + (sums_times_16 >> 4)


@triton.jit
def _byte_levels(codes: tl.tensor, zeros: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """Return `level - zero` in fp32 for each of the four bytes of `codes`."""
    levels: tl.tuple = ()
    if FORMAT == "fp8" and HAS_PTX and cuda_capability_geq(8, 9):
        pairs = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
            "=r,=r,r", [codes], (tl.int32, tl.int32), is_pure=True, pack=1,
        )  # fmt: skip
        for half in tl.static_range(2):
            first, second = split_pairs(pairs[half], tl.float16)
            levels += (first.to(tl.float32), second.to(tl.float32))
    else:
        for byte in tl.static_range(4):
            levels += (levels_of((codes >> 8 * byte).to(tl.uint8), zeros, FORMAT),)
    return levels


@triton.jit
def _float_sums(piece: tl.tuple, x: tl.tuple, FIRST: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Return the fp32 sums `[rows, runs]` of `(level - zero) * x` over the runs of a piece."""
    words = _unstack(piece[0].reshape(piece[1].shape[0], piece[1].shape[1], 4))
    zeros = piece[2] if len(piece) == 3 else None
    sums = tl.zeros(words[0].shape, tl.float32)
    for word in tl.static_range(4):
        if run_columns(FORMAT) == 16:
            levels = _byte_levels(words[word], zeros, FORMAT)
            for byte in tl.static_range(4):
                sums += levels[byte] * x[FIRST + 4 * word + byte]
        else:
            for nibble in tl.static_range(8):
                sums += levels_of(words[word], zeros, FORMAT, 4 * nibble) * x[FIRST + _nibble_column(word, nibble)]
    return sums


@triton.jit
def multiply_runs(pieces: tl.tuple, vector: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    """Return the fp32 products `[rows, 1]` of the results of `load_runs` and `prepare_vector`."""
    run: tl.constexpr = run_columns(FORMAT)
    total = tl.zeros(pieces[0][1].shape, tl.float32)
    for piece in tl.static_range(len(pieces)):
        if len(vector) == 3:
            sums = _integer_sums(pieces[piece], vector[0], vector[1][piece], piece * run // 2, FORMAT)
            sums = sums.to(tl.float32) * vector[2][piece]
        else:
            sums = _float_sums(pieces[piece], vector[0], piece * run, FORMAT)
        total += sums * widen_scales(pieces[piece][1])
    return tl.sum(total, 1, keep_dims=True)
