"""The projection of a decode step's rows on Hopper, in Gluon, with the bits of `_few_rows` without split-K.

Triton's tiles are powers of two, which fit neither a batch of 160 rows nor a weight of 24,576 rows on 132
multiprocessors. Here a tile takes any multiple of 16 rows of x, as up to three pieces that are powers of two, and 64
rows of the weight for each of up to three warpgroups, the consumers. So a projection runs as one full wave.

One more warp, the producer, copies the operands into a ring by tensor descriptors (TMA). The ring's buffers are a tile
of the weight for each consumer, and then the pieces of x. `attention/kernels_hopper.py` describes rings.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..activation.kernels import activate_and_mul
from ..attention.kernels_hopper import (
    Buffer,
    Ring,
    mark_drained,
    product_layout,
    stage_of,
    tile_layout,
    wait_until_drained,
    wait_until_filled,
)
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch, prefetch
from . import sizes

WEIGHT_ROWS = gl.constexpr(sizes.CONSUMER_ROWS)
PRODUCER_REGISTERS = gl.constexpr(32)
MAX_PIECES = 3


class Place(NamedTuple):
    """Where a program's tile lies in the result `[rows, out_features]`, and its steps through the features."""

    first_row: gl.tensor
    rows: gl.tensor
    first_output: gl.tensor
    out_features: gl.tensor
    steps: gl.tensor


@gluon.jit
def _produce(
    ring: Ring, place: Place, Pieces: gl.tuple, Weight: tma.tensor_descriptor,
    CONSUMERS: gl.constexpr, BLOCK_M: gl.constexpr, GATED: gl.constexpr,
) -> None:  # fmt: skip
    """Fill the ring. If GATED, a consumer's tile is gate rows and then the matching up rows."""
    block_k: gl.constexpr = Weight.block_shape[1]
    outputs: gl.constexpr = Weight.block_shape[0]
    for step in range(place.steps):
        stage = wait_until_drained(ring, step)
        filled = ring.filled.index(stage)
        mbarrier.expect(filled, (CONSUMERS * WEIGHT_ROWS + BLOCK_M) * block_k * 2)
        first_k = step * block_k
        for consumer in gl.static_range(CONSUMERS):
            tile = ring.buffers[consumer].index(stage)
            output = place.first_output + consumer * outputs
            if GATED:
                up_row = place.out_features + output
                tma.async_copy_global_to_shared(Weight, [output, first_k], filled, tile.slice(0, outputs))
                tma.async_copy_global_to_shared(Weight, [up_row, first_k], filled, tile.slice(outputs, outputs))
            else:
                tma.async_copy_global_to_shared(Weight, [output, first_k], filled, tile)
        row = place.first_row
        for piece in gl.static_range(len(ring.buffers) - CONSUMERS):
            tile = ring.buffers[CONSUMERS + piece].index(stage)
            tma.async_copy_global_to_shared(Pieces[piece], [row, first_k], filled, tile)
            row += tile.shape[0]


@gluon.constexpr_function
def piece_layout(rows: int) -> gl.NVMMADistributedLayout:
    """Return how a consumer holds its product with a piece of this many rows.

    One instruction takes at most 128, because ptxas must fit it in the registers that a thread starts with.
    """
    return product_layout(min(rows, 128))


@gluon.jit
def zero_product(tiles: Buffer) -> gl.tensor:
    """Return zeros `[WEIGHT_ROWS, rows]` for a piece's `tiles[stages, rows, block_k]`."""
    rows: gl.constexpr = tiles.shape[1]
    return gl.zeros([WEIGHT_ROWS, rows], gl.float32, piece_layout(rows))


@gluon.jit
def wait_for_products(products: gl.tuple, PENDING: gl.constexpr) -> gl.tuple:
    """Return the products as a tuple, once at most PENDING of those that were started are unfinished."""
    if len(products) == 1:
        return (warpgroup_mma_wait(PENDING, deps=products),)
    else:
        return warpgroup_mma_wait(PENDING, deps=products)


@gluon.jit
def store_piece(
    product: gl.tensor, staging: Buffer, Bias: gl.tensor, Y: gl.tensor,
    first_row: gl.tensor, rows: gl.tensor, first_output: gl.tensor, out_features: gl.tensor,
    GATED: gl.constexpr, ACTIVATION: gl.constexpr,
) -> None:  # fmt: skip
    """Add the bias to `product[WEIGHT_ROWS, piece rows]`, round it, apply the gate if GATED, and store it in Y.

    It is transposed on the way through `staging[piece rows, block_k]`.
    """
    outputs: gl.constexpr = WEIGHT_ROWS // 2 if GATED else WEIGHT_ROWS
    piece_rows: gl.constexpr = staging.shape[0]
    if Bias is not None:
        index = gl.arange(0, WEIGHT_ROWS, gl.SliceLayout(1, piece_layout(piece_rows)))
        output = gl.minimum(first_output + index % outputs, out_features - 1)
        product += gl.load(Bias + output + index // outputs * out_features).to(gl.float32)[:, None]
    staging.slice(0, WEIGHT_ROWS, dim=1).permute((1, 0)).store(product.to(Y.dtype.element_ty))

    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // outputs, outputs // 8], [4, 1], [1, 0])
    y = staging.slice(0, outputs, dim=1).load(layout)
    if GATED:
        y = activate_and_mul(y, staging.slice(outputs, outputs, dim=1).load(layout), ACTIVATION)
    row = first_row + gl.arange(0, piece_rows, gl.SliceLayout(1, layout))[:, None]
    column = first_output + gl.arange(0, outputs, gl.SliceLayout(0, layout))[None, :]
    gl.store(Y + row * out_features + column, y, (row < rows) & (column < out_features))


@gluon.jit
def _consume(
    ring: Ring, place: Place, Bias: gl.tensor, Y: gl.tensor,
    CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr, GATED: gl.constexpr, ACTIVATION: gl.constexpr,
) -> None:  # fmt: skip
    """Multiply this consumer's rows of the weight with every piece of x, and store the results."""
    outputs: gl.constexpr = WEIGHT_ROWS // 2 if GATED else WEIGHT_ROWS
    pieces: gl.constexpr = len(ring.buffers) - CONSUMERS
    products: gl.tuple = ()
    for piece in gl.static_range(pieces):
        products += (zero_product(ring.buffers[CONSUMERS + piece]),)
    for step in range(place.steps):
        stage = wait_until_filled(ring, step)
        weight = ring.buffers[CONSUMER].index(stage)
        started: gl.tuple = ()
        for piece in gl.static_range(pieces):
            x = ring.buffers[CONSUMERS + piece].index(stage)
            started += (warpgroup_mma(weight, x.permute((1, 0)), products[piece], is_async=True),)
        products = wait_for_products(started, pieces)  # Those of the step before have finished.
        mbarrier.arrive(ring.drained.index(stage_of(ring, step - 1)), pred=step > 0)
    products = wait_for_products(products, 0)
    mark_drained(ring, stage_of(ring, place.steps - 1))

    # The producer has finished, so each consumer takes a stage of its own from the ring to store its results.
    free_stage = wait_until_drained(ring, place.steps + CONSUMER)
    row = place.first_row
    output = place.first_output + CONSUMER * outputs
    for piece in gl.static_range(pieces):
        staging = ring.buffers[CONSUMERS + piece].index(free_stage)
        store_piece(products[piece], staging, Bias, Y, row, place.rows, output, place.out_features, GATED, ACTIVATION)
        row += staging.shape[0]


@gluon.jit
def _allocate_tiles(Source: tma.tensor_descriptor, STAGES: gl.constexpr) -> Buffer:
    """Return shared memory for STAGES of a descriptor's tiles."""
    rows: gl.constexpr = Source.block_shape[0]
    block_k: gl.constexpr = Source.block_shape[1]
    return gl.allocate_shared_memory(Source.dtype, [STAGES, rows, block_k], tile_layout())


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Buffer:
    """Return a barrier for each stage, which opens after this many arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["rows", "prefetch_k"])
def _hopper_few_rows(
    Y: gl.tensor,  # [rows, out_features]
    Piece0: tma.tensor_descriptor, Piece1: tma.tensor_descriptor, Piece2: tma.tensor_descriptor,  # x, or None
    Weight: tma.tensor_descriptor, WeightStart: gl.tensor, Bias: gl.tensor,
    rows: gl.tensor, out_features: gl.tensor, in_features: gl.tensor, prefetch_k: gl.tensor,
    BLOCK_M: gl.constexpr, CONSUMERS: gl.constexpr, STAGES: gl.constexpr, REGISTERS: gl.constexpr,
    GATED: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Project `x[rows, in_features]` by `Weight[N, in_features]` into Y. Past the ends, descriptors read zeros.

    The grid is (tiles of x's rows, tiles of the weight's rows). REGISTERS are those of a consumer's thread.
    """
    outputs: gl.constexpr = Weight.block_shape[0]  # for each consumer
    block_k: gl.constexpr = Weight.block_shape[1]
    first_row = gl.program_id(0) * BLOCK_M
    first_output = gl.program_id(1) * (CONSUMERS * outputs)
    Pieces: gl.tuple = (Piece0,)
    if Piece1 is not None:
        Pieces += (Piece1,)
    if Piece2 is not None:
        Pieces += (Piece2,)
    buffers: gl.tuple = ()
    for _ in gl.static_range(CONSUMERS):
        buffers += (gl.allocate_shared_memory(Weight.dtype, [STAGES, WEIGHT_ROWS, block_k], tile_layout()),)
    for piece in gl.static_range(len(Pieces)):
        buffers += (_allocate_tiles(Pieces[piece], STAGES),)
    ring = Ring(buffers, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, CONSUMERS))

    if first_row == 0:
        # While the previous kernel runs, one thread for each weight row asks for that row's first features.
        thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        prefetch_bytes = (thread < WEIGHT_ROWS).to(gl.int32) * (prefetch_k * 2)
        for consumer in gl.static_range(CONSUMERS):
            output = gl.minimum(first_output + consumer * outputs + thread % outputs, out_features - 1)
            weight_row = output + thread % WEIGHT_ROWS // outputs * out_features
            prefetch(WeightStart + weight_row.to(gl.int64) * in_features, prefetch_bytes)

    join(PDL)
    place = Place(first_row, rows, first_output, out_features, gl.cdiv(in_features, block_k))
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, place, Bias, Y, 0, CONSUMERS, GATED, ACTIVATION)),
                (_produce, (ring, place, Pieces, Weight, CONSUMERS, BLOCK_M, GATED)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[PRODUCER_REGISTERS],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, place, Bias, Y, 0, CONSUMERS, GATED, ACTIVATION)),
                (_consume, (ring, place, Bias, Y, 1, CONSUMERS, GATED, ACTIVATION)),
                (_produce, (ring, place, Pieces, Weight, CONSUMERS, BLOCK_M, GATED)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, place, Bias, Y, 0, CONSUMERS, GATED, ACTIVATION)),
                (_consume, (ring, place, Bias, Y, 1, CONSUMERS, GATED, ACTIVATION)),
                (_consume, (ring, place, Bias, Y, 2, CONSUMERS, GATED, ACTIVATION)),
                (_produce, (ring, place, Pieces, Weight, CONSUMERS, BLOCK_M, GATED)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )


class _Memory(NamedTuple):
    """What Triton reads of a descriptor's tensor. Unlike that tensor, it keeps no memory alive."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


class Tiles(TensorDescriptor):
    """A descriptor of a tensor's tiles. It goes into `launch`'s keys, so two are equal if they compile alike.

    The tiles of a matrix lie in shared memory as the tensor cores want them, and those of a vector as they are.
    """

    def __init__(self, tensor: Tensor, *tile_shape: int) -> None:
        memory = _Memory(tensor.dtype, tensor.data_ptr())
        layout = _shared_layout(tensor.itemsize, tensor.ndim, tile_shape[-1])
        super().__init__(memory, list(tensor.shape), list(tensor.stride()), list(tile_shape), layout)

    def __hash__(self) -> int:
        return hash((self.base.dtype, *self.block_shape))

    def __eq__(self, other: Any) -> bool:
        return type(other) is Tiles and (self.base.dtype, self.block_shape) == (other.base.dtype, other.block_shape)


@cache
def _shared_layout(itemsize: int, ndim: int, tile_columns: int) -> gl.NVMMASharedLayout:
    swizzle_bytes = min(tile_columns * itemsize, 128) if ndim == 2 else 0
    return gl.NVMMASharedLayout(swizzle_byte_width=swizzle_bytes, element_bitwidth=8 * itemsize, rank=ndim)


def few_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tiles: sizes.HopperTiles, activation: str = "silu"
) -> Tensor:
    """Return the projection `[T, N]` of `x[T, K]`, or if `gated`, `[T, N / 2]`.

    All the tensors are contiguous and 16-bit, and each row of the operands begins at 16 whole bytes.
    """
    rows = len(x)
    weight_rows, in_features = weight.shape
    out_features = weight_rows // 2 if gated else weight_rows
    consumer_outputs = sizes.CONSUMER_ROWS // 2 if gated else sizes.CONSUMER_ROWS
    y = x.new_empty(rows, out_features)
    piece_rows = [size for size in (256, 128, 64, 32, 16) if tiles.block_m & size]
    pieces = [Tiles(x, size, tiles.block_k) for size in piece_rows] + [None] * (MAX_PIECES - len(piece_rows))
    # Few registers leave room for the program to start while the previous kernel runs.
    registers = min(max(tiles.block_m // 2 + 40, 72), 160)
    mean_registers = ceil_div(tiles.consumers * registers + PRODUCER_REGISTERS.value, 8 * (tiles.consumers + 1)) * 8
    launch(
        _hopper_few_rows, (ceil_div(rows, tiles.block_m), ceil_div(out_features, tiles.consumers * consumer_outputs)),
        y, *pieces, Tiles(weight, consumer_outputs, tiles.block_k), weight, bias,
        rows, out_features, in_features, min(tiles.prefetch_k, in_features),
        BLOCK_M=tiles.block_m, CONSUMERS=tiles.consumers, STAGES=tiles.stages, REGISTERS=registers,
        GATED=gated, ACTIVATION=activation, num_warps=4, maxnreg=max(mean_registers, 96),
    )  # fmt: skip
    return y
