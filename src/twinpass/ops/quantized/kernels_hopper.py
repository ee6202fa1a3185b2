"""The projection of a decode step's rows by a 4-bit weight on Hopper, in Gluon, with the bits of `_quantized_few_rows`.

It is built like `matmul/kernels_hopper_decode.py`: a producer fills a ring with codes and with pieces of x, and each of
up to three consumers takes 64 rows of the weight. The codes of the ring's first lap are copied while the previous
kernel runs. A consumer goes through a step in slices that each have one scale, and decodes a slice into registers
while the tensor cores multiply the one before. It loads its scales itself, a step ahead.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma

from ..attention.kernels_hopper import (
    Buffer,
    Ring,
    mark_drained,
    stage_of,
    wait_until_drained,
    wait_until_filled,
)
from ..matmul.kernels_hopper_decode import (
    MAX_PIECES,
    PRODUCER_REGISTERS,
    WEIGHT_ROWS,
    Tiles,
    allocate_barriers,
    piece_layout,
    store_piece,
    wait_for_products,
    zero_product,
)
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch, release, touch
from .kernels_tiles import decode_words, layout_constants, quickest_factor, span_columns
from .sizes import HopperFewRowsTiles
from .weight import QuantizedWeight

_MAX_SLICE_COLUMNS = gl.constexpr(64)
_GROUPS_IN_SECTOR = gl.constexpr(8)  # L2 fetches 32 bytes at once, which hold at least this many scales.


class TilePlace(NamedTuple):
    """Where a program's tile lies in the result `[parts, rows, out_features]`, and its steps through the columns."""

    first_row: gl.tensor
    rows: gl.tensor
    first_output: gl.tensor
    out_features: gl.tensor
    part: gl.tensor
    first_column: gl.tensor
    steps: gl.tensor


@gluon.constexpr_function
def _word_layout(slice_columns: int) -> gl.DistributedLinearLayout:
    """Return how a consumer holds the words of a slice, so that each thread decodes its own part of the operand."""
    chunks = [[0, 4]] if slice_columns == 64 else []
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], *chunks],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, slice_columns // 8],
    )


@gluon.jit
def _weight_row(index: gl.tensor, place: TilePlace, CONSUMER: gl.constexpr, GATED: gl.constexpr) -> gl.tensor:
    """Return which row of the weight is at each `index` of a consumer's tile, clamped so that it exists."""
    outputs: gl.constexpr = WEIGHT_ROWS // 2 if GATED else WEIGHT_ROWS
    output = gl.minimum(place.first_output + CONSUMER * outputs + index % outputs, place.out_features - 1)
    return (output + index // outputs * place.out_features).to(gl.int64)


@gluon.jit
def _copy_codes(
    ring: Ring, place: TilePlace, Codes: tma.tensor_descriptor, step: gl.tensor,
    CONSUMERS: gl.constexpr, BLOCK_M: gl.constexpr, GATED: gl.constexpr,
) -> None:  # fmt: skip
    """Announce all of a step's bytes, and copy its codes. If GATED, a tile is gate rows and then their up rows."""
    outputs: gl.constexpr = Codes.block_shape[0]
    words: gl.constexpr = Codes.block_shape[1]
    stage = stage_of(ring, step)
    filled = ring.filled.index(stage)
    mbarrier.expect(filled, (CONSUMERS * WEIGHT_ROWS * 4 + BLOCK_M * 16) * words)
    first_word = place.first_column // 8 + step * words
    for consumer in gl.static_range(CONSUMERS):
        tile = ring.buffers[consumer].index(stage)
        output = place.first_output + consumer * outputs
        if GATED:
            up_row = place.out_features + output
            tma.async_copy_global_to_shared(Codes, [output, first_word], filled, tile.slice(0, outputs))
            tma.async_copy_global_to_shared(Codes, [up_row, first_word], filled, tile.slice(outputs, outputs))
        else:
            tma.async_copy_global_to_shared(Codes, [output, first_word], filled, tile)


@gluon.jit
def _produce(
    ring: Ring, place: TilePlace, Pieces: gl.tuple, Codes: tma.tensor_descriptor,
    CONSUMERS: gl.constexpr, BLOCK_M: gl.constexpr, GATED: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Fill the ring. The consumers write only after they have had x, so they need not wait for earlier kernels too."""
    stages: gl.constexpr = ring.filled.shape[0]
    for step in range(gl.minimum(place.steps, stages)):
        _copy_codes(ring, place, Codes, step, CONSUMERS, BLOCK_M, GATED)
    join(PDL)
    for step in range(place.steps):
        stage = wait_until_drained(ring, step)
        if step >= stages:
            _copy_codes(ring, place, Codes, step, CONSUMERS, BLOCK_M, GATED)
        row = place.first_row
        for piece in gl.static_range(len(ring.buffers) - CONSUMERS):
            tile = ring.buffers[CONSUMERS + piece].index(stage)
            column = place.first_column + step * tile.shape[1]
            tma.async_copy_global_to_shared(Pieces[piece], [row, column], ring.filled.index(stage), tile)
            row += tile.shape[0]


@gluon.jit
def _load_groups(
    Groups: gl.tensor, weight_row: gl.tensor, first_column: gl.tensor,
    COLUMNS: gl.constexpr, GROUP_SIZE: gl.constexpr, BLOCK_K: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Return the scales or the zero points `[WEIGHT_ROWS]` of each span of a step. Past the end, the last recurs."""
    groups: gl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    spans: gl.tuple = ()
    if Groups is not None:
        for offset in gl.static_range(0, BLOCK_K, span_columns(COLUMNS, GROUP_SIZE, BLOCK_K)):
            group = gl.minimum(gl.cast(first_column + offset, gl.uint32) // GROUP_SIZE, groups - 1)
            spans += (gl.load(Groups + weight_row * groups + group),)
    return spans


@gluon.jit
def _store_part(
    product: gl.tensor, Bias: gl.tensor, Y: gl.tensor, place: TilePlace, first_row: gl.tensor, CONSUMER: gl.constexpr
) -> None:
    """Store `product[WEIGHT_ROWS, piece rows]` in this program's fp32 part. The first part has the bias."""
    layout: gl.constexpr = piece_layout(product.shape[1])
    output = place.first_output + CONSUMER * WEIGHT_ROWS + gl.arange(0, WEIGHT_ROWS, gl.SliceLayout(1, layout))[:, None]
    row = first_row + gl.arange(0, product.shape[1], gl.SliceLayout(0, layout))[None, :]
    if Bias is not None:
        product += gl.load(Bias + output, (output < place.out_features) & (place.part == 0), 0.0).to(gl.float32)
    pointers = Y + (place.part * place.rows + row) * place.out_features + output
    gl.store(pointers, product, (row < place.rows) & (output < place.out_features))


@gluon.jit
def _consume(
    ring: Ring, place: TilePlace, Scales: gl.tensor, Zeros: gl.tensor, Bias: gl.tensor, Y: gl.tensor,
    CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr, FORMAT: gl.constexpr, COLUMNS: gl.constexpr,
    GROUP_SIZE: gl.constexpr, GATED: gl.constexpr, ACTIVATION: gl.constexpr,
) -> None:  # fmt: skip
    """Decode this consumer's rows of the weight, multiply them with every piece of x, and store the results."""
    pieces: gl.constexpr = len(ring.buffers) - CONSUMERS
    block_k: gl.constexpr = ring.buffers[CONSUMERS].shape[2]
    span: gl.constexpr = span_columns(COLUMNS, GROUP_SIZE, block_k)
    slice_columns: gl.constexpr = span if span < _MAX_SLICE_COLUMNS else _MAX_SLICE_COLUMNS
    dtype: gl.constexpr = ring.buffers[CONSUMERS].dtype
    factor: gl.constexpr = quickest_factor(FORMAT, dtype, Scales.dtype.element_ty, Zeros is not None)
    layout: gl.constexpr = _word_layout(slice_columns)
    weight_row = _weight_row(gl.arange(0, WEIGHT_ROWS, gl.SliceLayout(1, layout)), place, CONSUMER, GATED)
    next_scales = _load_groups(Scales, weight_row, place.first_column, COLUMNS, GROUP_SIZE, block_k)
    next_zeros = _load_groups(Zeros, weight_row, place.first_column, COLUMNS, GROUP_SIZE, block_k)
    products: gl.tuple = ()
    for piece in gl.static_range(pieces):
        products += (zero_product(ring.buffers[CONSUMERS + piece]),)
    gl.assume(place.steps > 0)
    for step in range(place.steps):
        scales = next_scales
        zeros = next_zeros
        next_column = place.first_column + (step + 1) * block_k
        next_scales = _load_groups(Scales, weight_row, next_column, COLUMNS, GROUP_SIZE, block_k)
        next_zeros = _load_groups(Zeros, weight_row, next_column, COLUMNS, GROUP_SIZE, block_k)
        stage = wait_until_filled(ring, step)
        codes = ring.buffers[CONSUMER].index(stage)
        words: gl.tuple = ()
        for offset in gl.static_range(0, block_k, slice_columns):
            words += (codes.slice(offset // 8, slice_columns // 8, dim=1).load(layout),)
        for offset in gl.static_range(0, block_k, slice_columns):
            weight = decode_words(
                words[offset // slice_columns], scales[offset // span][:, None],
                None if Zeros is None else zeros[offset // span][:, None], FORMAT, dtype, factor,
            )  # fmt: skip
            started: gl.tuple = ()
            for piece in gl.static_range(pieces):
                x = ring.buffers[CONSUMERS + piece].index(stage).slice(offset, slice_columns, dim=1)
                operand = gl.convert_layout(
                    weight, gl.DotOperandLayout(0, piece_layout(x.shape[0]), k_width=2), assert_trivial=True
                )
                started += (warpgroup_mma(operand, x.permute((1, 0)), products[piece], is_async=True),)
            # No product may outlast its step: ptxas guards an operand's registers only within one turn of a loop.
            products = wait_for_products(started, pieces if offset + slice_columns < block_k else 0)
        mark_drained(ring, stage)

    # The producer has finished, so each consumer takes a stage of its own from the ring to store its results.
    free_stage = wait_until_drained(ring, place.steps + CONSUMER)
    row = place.first_row
    output = place.first_output + CONSUMER * (WEIGHT_ROWS // 2 if GATED else WEIGHT_ROWS)
    for piece in gl.static_range(pieces):
        staging = ring.buffers[CONSUMERS + piece].index(free_stage)
        product = products[piece] * (1 / factor)
        if Y.dtype.element_ty == gl.float32:
            _store_part(product, Bias, Y, place, row, CONSUMER)
        else:
            store_piece(product, staging, Bias, Y, row, place.rows, output, place.out_features, GATED, ACTIVATION)
        row += staging.shape[0]


@gluon.jit
def _allocate_tiles(Source: tma.tensor_descriptor, STAGES: gl.constexpr, ROWS: gl.constexpr) -> Buffer:
    """Return shared memory for STAGES tiles of ROWS rows, which a descriptor's copies fill."""
    return gl.allocate_shared_memory(Source.dtype, [STAGES, ROWS, Source.block_shape[1]], Source.layout)


@gluon.jit(do_not_specialize=["rows", "part_k"])
def _hopper_quantized_few_rows(
    Y: gl.tensor,  # [rows, out_features], or fp32 [parts, rows, out_features]
    Piece0: tma.tensor_descriptor, Piece1: tma.tensor_descriptor, Piece2: tma.tensor_descriptor,  # x, or None
    Codes: tma.tensor_descriptor, Scales: gl.tensor, Zeros: gl.tensor, Bias: gl.tensor,
    rows: gl.tensor, out_features: gl.tensor, part_k: gl.tensor,
    FORMAT: gl.constexpr, COLUMNS: gl.constexpr, GROUP_SIZE: gl.constexpr,
    BLOCK_M: gl.constexpr, CONSUMERS: gl.constexpr, STAGES: gl.constexpr, REGISTERS: gl.constexpr,
    GATED: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Project `x[rows, COLUMNS]` into Y. Past the ends, descriptors read zeros.

    The grid is (tiles of x's rows, tiles of the weight's rows, parts), and a part sums over `part_k` columns. REGISTERS
    are those of a consumer's thread.
    """
    release(PDL)
    block_k: gl.constexpr = Piece0.block_shape[1]
    first_column = gl.program_id(2) * part_k
    part_columns = gl.minimum(part_k, COLUMNS - first_column)
    place = TilePlace(
        gl.program_id(0) * BLOCK_M, rows, gl.program_id(1) * (CONSUMERS * Codes.block_shape[0]), out_features,
        gl.program_id(2), first_column, gl.cdiv(part_columns, block_k),
    )  # fmt: skip
    Pieces: gl.tuple = (Piece0,)
    if Piece1 is not None:
        Pieces += (Piece1,)
    if Piece2 is not None:
        Pieces += (Piece2,)
    buffers: gl.tuple = ()
    for _ in gl.static_range(CONSUMERS):
        buffers += (_allocate_tiles(Codes, STAGES, WEIGHT_ROWS),)
    for piece in gl.static_range(len(Pieces)):
        buffers += (_allocate_tiles(Pieces[piece], STAGES, Pieces[piece].block_shape[0]),)
    ring = Ring(buffers, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, CONSUMERS))

    if place.first_row == 0:
        # Two threads for each weight row bring its scales into L2.
        thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        groups: gl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
        last_group = (first_column + part_columns - 1) // GROUP_SIZE
        for consumer in gl.static_range(CONSUMERS):
            weight_row = _weight_row(thread % WEIGHT_ROWS, place, consumer, GATED)
            for first_group in range(first_column // GROUP_SIZE, last_group + 1, 2 * _GROUPS_IN_SECTOR):
                group = gl.minimum(first_group + thread // WEIGHT_ROWS * _GROUPS_IN_SECTOR, last_group)
                group = weight_row * groups + group
                touch(Scales + group, PDL)
                if Zeros is not None:
                    touch(Zeros + group, PDL)

    # fmt: off
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, place, Scales, Zeros, Bias, Y, 0, 1, FORMAT, COLUMNS, GROUP_SIZE, GATED, ACTIVATION)),
                (_produce, (ring, place, Pieces, Codes, CONSUMERS, BLOCK_M, GATED, PDL)),
            ],
            worker_num_warps=[1], worker_num_regs=[PRODUCER_REGISTERS],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, place, Scales, Zeros, Bias, Y, 0, 2, FORMAT, COLUMNS, GROUP_SIZE, GATED, ACTIVATION)),
                (_consume, (ring, place, Scales, Zeros, Bias, Y, 1, 2, FORMAT, COLUMNS, GROUP_SIZE, GATED, ACTIVATION)),
                (_produce, (ring, place, Pieces, Codes, CONSUMERS, BLOCK_M, GATED, PDL)),
            ],
            worker_num_warps=[4, 1], worker_num_regs=[REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, place, Scales, Zeros, Bias, Y, 0, 3, FORMAT, COLUMNS, GROUP_SIZE, GATED, ACTIVATION)),
                (_consume, (ring, place, Scales, Zeros, Bias, Y, 1, 3, FORMAT, COLUMNS, GROUP_SIZE, GATED, ACTIVATION)),
                (_consume, (ring, place, Scales, Zeros, Bias, Y, 2, 3, FORMAT, COLUMNS, GROUP_SIZE, GATED, ACTIVATION)),
                (_produce, (ring, place, Pieces, Codes, CONSUMERS, BLOCK_M, GATED, PDL)),
            ],
            worker_num_warps=[4, 4, 1], worker_num_regs=[REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )
    # fmt: on


def few_rows(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    gated: bool,
    tiles: HopperFewRowsTiles,
    activation: str = "silu",
) -> Tensor:
    """Return the projection `[T, out_features]` of `x[T, K]`, or with split-K, its fp32 parts `[S, T, out_features]`.

    All the tensors are contiguous, and each row of x, which is 16-bit, begins at 16 whole bytes. The weight is at rest,
    has 4 bits and no input order, and passes `products.has_whole_runs`. Split-K cannot be `gated`.
    """
    rows = len(x)
    out_features = len(weight) // 2 if gated else len(weight)
    consumer_outputs = WEIGHT_ROWS.value // 2 if gated else WEIGHT_ROWS.value
    part_k = ceil_div(weight.columns, tiles.split_k * tiles.block_k) * tiles.block_k
    parts = ceil_div(weight.columns, part_k)
    y = x.new_empty(rows, out_features) if parts == 1 else x.new_empty(parts, rows, out_features, dtype=torch.float32)
    piece_rows = [size for size in (256, 128, 64, 32, 16) if tiles.block_m & size]
    pieces = [Tiles(x, size, tiles.block_k) for size in piece_rows] + [None] * (MAX_PIECES - len(piece_rows))
    mean_registers = (
        ceil_div(tiles.consumers * tiles.registers + PRODUCER_REGISTERS.value, 8 * (tiles.consumers + 1)) * 8
    )
    launch(
        _hopper_quantized_few_rows,
        (ceil_div(rows, tiles.block_m), ceil_div(out_features, tiles.consumers * consumer_outputs), parts),
        y, *pieces, Tiles(weight.codes, consumer_outputs, tiles.block_k // 8),
        weight.scales, weight.zeros, bias, rows, out_features, part_k,
        **layout_constants(weight), BLOCK_M=tiles.block_m, CONSUMERS=tiles.consumers, STAGES=tiles.stages,
        REGISTERS=tiles.registers, GATED=gated, ACTIVATION=activation,
        num_warps=4, maxnreg=max(mean_registers, 96 if tiles.block_m >= 128 else 64),
    )  # fmt: skip
    return y
