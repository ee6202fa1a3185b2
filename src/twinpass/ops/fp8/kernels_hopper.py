"""The FP8 projection on Hopper, in Gluon, for any number of rows. It has the bits of `_fp8_product`.

A tile takes any multiple of 16 rows of x, as up to three pieces that are powers of two, and 64 rows of the weight for
each of up to three warpgroups, the consumers. A consumer waits for each step's product and adds it to its totals, and
meanwhile the tensor cores work for another. Programs are persistent: each takes tiles in turn.

One more warp, the producer, copies the operands into a ring by tensor descriptors (TMA). The ring's buffers are a tile
of the weight for each consumer, then the pieces of x, and last the scales of x. `attention/kernels_hopper.py` describes
rings. The weight is frozen, so the producer fills the ring with it while the previous kernel still runs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ..activation.kernels import activate_and_mul
from ..attention.kernels_hopper import Buffer, Ring, mark_drained, stage_of, wait_until_drained, wait_until_filled
from ..matmul.kernels_hopper_decode import MAX_PIECES, WEIGHT_ROWS, Tiles, allocate_barriers
from ..matmul.kernels_prefill import locate_tile
from ..quantized import QuantizedWeight
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, multiprocessors, release, touch
from . import sizes
from .kernels_tiles import STEP_FEATURES, load_scales
from .reference import RoundedInput


class Plan(NamedTuple):
    """All that is known of a projection when its kernel compiles."""

    out_features: int
    gated: bool
    activation: str
    groups: int
    group_steps: int  # how many steps through the features a group takes
    parts: int
    part_steps: int
    block_m: int
    consumers: int
    outputs: int  # of each consumer
    tiles_n: int
    stages: int
    early_steps: int  # for how many steps the weight is copied while the previous kernel runs
    lookahead: int  # for how many steps at once the weight's scales are loaded


class Place(NamedTuple):
    """Where a tile lies in the result `[parts, rows, out_features]`."""

    part: gl.tensor
    first_row: gl.tensor
    first_output: gl.tensor


@gluon.jit
def _count_tiles(rows: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    return gl.cdiv(rows, PLAN.block_m) * (PLAN.tiles_n * PLAN.parts)


@gluon.jit
def _locate(tile: gl.tensor, rows: gl.tensor, PLAN: gl.constexpr) -> Place:
    """Return the place of the tile with this number."""
    tile_m, tile_n = locate_tile(tile // PLAN.parts, gl.cdiv(rows, PLAN.block_m), PLAN.tiles_n)
    return Place(tile % PLAN.parts, tile_m * PLAN.block_m, tile_n * (PLAN.consumers * PLAN.outputs))


@gluon.constexpr_function
def _piece_start(piece: int, rows: int, largest_rows: int, block_m: int) -> int:
    """Return where in its tile the piece with this number and this many rows begins."""
    return piece * rows if rows == largest_rows else block_m - block_m % (2 * rows)


# ---- The producer


@gluon.jit
def _copy_weight(
    ring: Ring, stage: gl.tensor, place: Place, step: gl.tensor, Weight: tma.tensor_descriptor, PLAN: gl.constexpr
) -> None:
    """Announce all of a step's copies, and start the weight's. With a gate, a consumer gets gate rows, then up rows."""
    code_bytes: gl.constexpr = (PLAN.consumers * WEIGHT_ROWS + PLAN.block_m) * STEP_FEATURES
    scale_bytes: gl.constexpr = 4 * ring.buffers[len(ring.buffers) - 1].shape[1]
    filled = ring.filled.index(stage)
    if PLAN.groups > 1 or step == PLAN.part_steps - 1:
        mbarrier.expect(filled, code_bytes + scale_bytes)
    else:
        mbarrier.expect(filled, code_bytes)
    first_k = (place.part * PLAN.part_steps + step) * STEP_FEATURES
    for consumer in gl.static_range(gl.constexpr(PLAN.consumers)):
        tile = ring.buffers[consumer].index(stage)
        output = place.first_output + consumer * PLAN.outputs
        if PLAN.gated:
            up_row = PLAN.out_features + output
            tma.async_copy_global_to_shared(Weight, [output, first_k], filled, tile.slice(0, PLAN.outputs))
            tma.async_copy_global_to_shared(Weight, [up_row, first_k], filled, tile.slice(PLAN.outputs, PLAN.outputs))
        else:
            tma.async_copy_global_to_shared(Weight, [output, first_k], filled, tile)


@gluon.jit
def _copy_input(
    ring: Ring, stage: gl.tensor, place: Place, step: gl.tensor,
    Pieces: gl.tuple, XScales: tma.tensor_descriptor, scale_stride: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    """Start a step's copies of x. Where a row is one group, its scale comes with the last step alone."""
    filled = ring.filled.index(stage)
    step_in_row = place.part * PLAN.part_steps + step
    row = place.first_row
    for piece in gl.static_range(len(Pieces)):
        tile = ring.buffers[PLAN.consumers + piece].index(stage)
        tma.async_copy_global_to_shared(Pieces[piece], [row, step_in_row * STEP_FEATURES], filled, tile)
        row = row + tile.shape[0]
    scales = ring.buffers[len(ring.buffers) - 1].index(stage)
    if PLAN.groups > 1:
        first_scale = step_in_row // PLAN.group_steps * scale_stride + place.first_row
        tma.async_copy_global_to_shared(XScales, [first_scale], filled, scales)
    elif step == PLAN.part_steps - 1:
        tma.async_copy_global_to_shared(XScales, [place.first_row], filled, scales)


@gluon.jit
def _produce(
    ring: Ring, Pieces: gl.tuple, XScales: tma.tensor_descriptor, Weight: tma.tensor_descriptor,
    rows: gl.tensor, scale_stride: gl.tensor, PLAN: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Fill the ring with every step of this program's tiles."""
    place = _locate(gl.program_id(0), rows, PLAN)
    for step in range(PLAN.early_steps):
        _copy_weight(ring, step, place, step, Weight, PLAN)
    join(PDL)
    ring_step = 0
    for tile in range(gl.program_id(0), _count_tiles(rows, PLAN), gl.num_programs(0)):
        place = _locate(tile, rows, PLAN)
        for step in range(PLAN.part_steps):
            stage = wait_until_drained(ring, ring_step)
            if ring_step >= PLAN.early_steps:
                _copy_weight(ring, stage, place, step, Weight, PLAN)
            _copy_input(ring, stage, place, step, Pieces, XScales, scale_stride, PLAN)
            ring_step += 1


# ---- The consumers


@gluon.constexpr_function
def product_layout(rows: int) -> gl.NVMMADistributedLayout:
    """Return how a consumer holds a product whose right operand has this many rows."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, rows, 32])


@gluon.jit
def _weight_rows(index: gl.tensor, first_output: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """Return which row of the weight is at each `index` of a consumer's tile, clamped so that loads need no mask."""
    output = gl.minimum(first_output + index % PLAN.outputs, PLAN.out_features - 1)
    return output + index // PLAN.outputs * PLAN.out_features


@gluon.jit
def _zero_product(tiles: Buffer) -> gl.tensor:
    """Return zeros `[WEIGHT_ROWS, rows]` for a piece's `tiles[stages, rows, STEP_FEATURES]`."""
    rows: gl.constexpr = tiles.shape[1]
    return gl.zeros([WEIGHT_ROWS, rows], gl.float32, product_layout(rows))


@gluon.jit
def _as_column(values: gl.tensor, product: gl.tensor) -> gl.tensor:
    """Return a value for each of the weight's rows as fp32 `[WEIGHT_ROWS, 1]`, in the layout of a product."""
    layout: gl.constexpr = gl.SliceLayout(1, product_layout(product.shape[1]))
    return gl.convert_layout(values, layout, assert_trivial=True).to(gl.float32)[:, None]


@gluon.jit
def _load_input_scales(ring: Ring, stage: gl.tensor, PIECE: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """Return the scales `[1, rows]` of a piece of x."""
    rows: gl.constexpr = ring.buffers[PLAN.consumers + PIECE].shape[1]
    start: gl.constexpr = _piece_start(PIECE, rows, ring.buffers[PLAN.consumers].shape[1], PLAN.block_m)
    scales = ring.buffers[len(ring.buffers) - 1].index(stage).slice(start, rows)
    return scales.load(gl.SliceLayout(0, product_layout(rows)))[None, :]


@gluon.jit
def _add_step(
    totals: gl.tuple, ring: Ring, ring_step: gl.tensor, step: gl.tensor, weight_scales: gl.tensor,
    CONSUMER: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Return each piece's total with one more step's product. The step's stage is handed back during the next."""
    stage = wait_until_filled(ring, ring_step)
    weight = ring.buffers[CONSUMER].index(stage)
    new_totals: gl.tuple = ()
    for piece in gl.static_range(len(totals)):
        tiles = ring.buffers[PLAN.consumers + piece]
        x = tiles.index(stage).permute((1, 0))
        started = warpgroup_mma(weight, x, _zero_product(tiles), use_acc=False, is_async=True)
        if piece == 0:
            mbarrier.arrive(ring.drained.index(stage_of(ring, ring_step - 1)), pred=step > 0)
        product = warpgroup_mma_wait(0, deps=(started,))
        if PLAN.groups > 1:
            scales = _load_input_scales(ring, stage, piece, PLAN) * _as_column(weight_scales, product)
            new_totals += (gl.fma(product, scales, totals[piece]),)
        else:
            new_totals += (totals[piece] + product,)
    return new_totals


@gluon.jit
def _load_weight_scales(RowScales: gl.tensor, first_step: gl.tensor, PLAN: gl.constexpr) -> gl.tuple:
    """Return the scales of the weight's rows for each of the next `lookahead` steps."""
    if PLAN.groups == 1:
        return (load_scales(RowScales),)
    else:
        scales: gl.tuple = ()
        for step in gl.static_range(gl.constexpr(PLAN.lookahead)):
            group = gl.minimum((first_step + step) // PLAN.group_steps, PLAN.groups - 1)
            scales += (load_scales(RowScales + group),)
        return scales


@gluon.jit
def _store_piece(
    y: gl.tensor, YTile: gl.tensor, rows_left: gl.tensor, outputs_left: gl.tensor, PLAN: gl.constexpr
) -> None:
    """Store `y[WEIGHT_ROWS, piece rows]` transposed at `YTile`, after any gate."""
    piece_rows: gl.constexpr = y.shape[1]
    if PLAN.parts > 1:  # In fp32, eight threads hold a whole sector of a row as it is.
        row = gl.arange(0, piece_rows, gl.SliceLayout(0, product_layout(piece_rows)))[None, :]
        column = gl.arange(0, WEIGHT_ROWS, gl.SliceLayout(1, product_layout(piece_rows)))[:, None]
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // PLAN.outputs, PLAN.outputs // 8], [4, 1], [1, 0])
        y = gl.convert_layout(y.permute(1, 0), layout)
        if PLAN.gated:
            gate, up = gl.split(y.reshape(piece_rows, 2, PLAN.outputs).permute(0, 2, 1))
            y = gl.convert_layout(
                activate_and_mul(gate, up, gl.constexpr(PLAN.activation)), layout, assert_trivial=True
            )
        row = gl.arange(0, piece_rows, gl.SliceLayout(1, layout))[:, None]
        column = gl.arange(0, PLAN.outputs, gl.SliceLayout(0, layout))[None, :]
    gl.store(YTile + column + row * PLAN.out_features, y, (row < rows_left) & (column < outputs_left))


@gluon.jit
def _consume(
    ring: Ring, Scales: gl.tensor, Bias: gl.tensor, Y: gl.tensor, rows: gl.tensor,
    CONSUMER: gl.constexpr, PLAN: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Multiply this consumer's rows of the weight with every piece of x, and store the results, tile after tile."""
    pieces: gl.constexpr = len(ring.buffers) - PLAN.consumers - 1
    index = gl.arange(0, WEIGHT_ROWS, gl.SliceLayout(1, product_layout(ring.buffers[PLAN.consumers].shape[1])))
    ring_step = 0
    for tile in range(gl.program_id(0), _count_tiles(rows, PLAN), gl.num_programs(0)):
        place = _locate(tile, rows, PLAN)
        first_output = place.first_output + CONSUMER * PLAN.outputs
        first_step = place.part * PLAN.part_steps
        RowScales = Scales + _weight_rows(index, first_output, PLAN) * PLAN.groups
        if PLAN.groups > 1:
            # The loop loads scales ahead, which hides the latency of L2 but not that of memory.
            first_group = first_step // PLAN.group_steps
            thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
            ThreadScales = Scales + _weight_rows(thread // 2, first_output, PLAN) * PLAN.groups
            for group in range(0, PLAN.part_steps // PLAN.group_steps, 16):
                touch(ThreadScales + gl.minimum(first_group + group + thread % 2 * 8, PLAN.groups - 1), PDL)
        weight_scales = _load_weight_scales(RowScales, first_step, PLAN)
        join(PDL)
        if Bias is not None:
            bias = gl.load(Bias + _weight_rows(index, first_output, PLAN), place.part == 0, 0.0)

        totals: gl.tuple = ()
        for piece in gl.static_range(pieces):
            totals += (_zero_product(ring.buffers[PLAN.consumers + piece]),)
        for step in range(0, PLAN.part_steps, PLAN.lookahead):
            step_scales = weight_scales
            if PLAN.groups > 1:
                weight_scales = _load_weight_scales(RowScales, first_step + step + PLAN.lookahead, PLAN)
            for ahead in gl.static_range(len(step_scales)):
                totals = _add_step(totals, ring, ring_step, step + ahead, step_scales[ahead], CONSUMER, PLAN)
                ring_step += 1

        last_stage = stage_of(ring, ring_step - 1)
        results: gl.tuple = ()
        for piece in gl.static_range(pieces):
            total = totals[piece]
            if PLAN.groups == 1:
                scales = _load_input_scales(ring, last_stage, piece, PLAN) * _as_column(weight_scales[0], total)
                total = total * scales if Bias is None else gl.fma(total, scales, _as_column(bias, total))
            elif Bias is not None:
                total += _as_column(bias, total)
            results += (total.to(Y.dtype.element_ty),)
        mark_drained(ring, last_stage)

        row = place.first_row
        for piece in gl.static_range(pieces):
            YTile = Y + gl.cast(place.part * rows + row, gl.int64) * PLAN.out_features + first_output
            _store_piece(results[piece], YTile, rows - row, PLAN.out_features - first_output, PLAN)
            row = row + results[piece].shape[1]


@gluon.jit
def allocate_codes(Source: tma.tensor_descriptor, STAGES: gl.constexpr, ROWS: gl.constexpr) -> Buffer:
    """Return shared memory for STAGES tiles of codes."""
    return gl.allocate_shared_memory(Source.dtype, [STAGES, ROWS, STEP_FEATURES], Source.layout)


@gluon.jit(do_not_specialize=["rows"])
def _hopper_fp8_product(
    Y: gl.tensor,  # [parts, rows, out_features]
    Piece0: tma.tensor_descriptor, Piece1: tma.tensor_descriptor, Piece2: tma.tensor_descriptor,  # x's codes, or None
    XScales: tma.tensor_descriptor,  # [groups * scale_stride]
    Weight: tma.tensor_descriptor, Scales: gl.tensor,  # [N, K] and [N, groups]
    Bias: gl.tensor,  # [N], or None
    rows: gl.tensor, scale_stride: gl.tensor,
    PLAN: gl.constexpr, REGISTERS: gl.constexpr, PRODUCER_REGISTERS: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Project the rounded x by the weight into Y. Past the ends, descriptors read zeros.

    The grid has at most one program for each tile. REGISTERS are those of a consumer's thread.
    """
    release(PDL)
    Pieces: gl.tuple = (Piece0,)
    if Piece1 is not None:
        Pieces += (Piece1,)
    if Piece2 is not None:
        Pieces += (Piece2,)
    buffers: gl.tuple = ()
    for _ in gl.static_range(gl.constexpr(PLAN.consumers)):
        buffers += (allocate_codes(Weight, PLAN.stages, WEIGHT_ROWS),)
    for piece in gl.static_range(len(Pieces)):
        buffers += (allocate_codes(Pieces[piece], PLAN.stages, Pieces[piece].block_shape[0]),)
    buffers += (gl.allocate_shared_memory(gl.float32, [PLAN.stages, XScales.block_shape[0]], XScales.layout),)
    ring = Ring(buffers, allocate_barriers(PLAN.stages, 1), allocate_barriers(PLAN.stages, PLAN.consumers))

    if PLAN.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, Scales, Bias, Y, rows, 0, PLAN, PDL)),
                (_produce, (ring, Pieces, XScales, Weight, rows, scale_stride, PLAN, PDL)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[PRODUCER_REGISTERS],
        )
    elif PLAN.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, Scales, Bias, Y, rows, 0, PLAN, PDL)),
                (_consume, (ring, Scales, Bias, Y, rows, 1, PLAN, PDL)),
                (_produce, (ring, Pieces, XScales, Weight, rows, scale_stride, PLAN, PDL)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, Scales, Bias, Y, rows, 0, PLAN, PDL)),
                (_consume, (ring, Scales, Bias, Y, rows, 1, PLAN, PDL)),
                (_consume, (ring, Scales, Bias, Y, rows, 2, PLAN, PDL)),
                (_produce, (ring, Pieces, XScales, Weight, rows, scale_stride, PLAN, PDL)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )


def scale_tiles(x: RoundedInput, block_m: int) -> Tiles:
    """Return a descriptor of all of x's scales as one vector, from which a copy takes at least `block_m`."""
    rows, groups = x.scales.shape
    all_scales = x.scales.as_strided(((groups - 1) * x.scales.stride(1) + rows,), (1,))
    return Tiles(all_scales, max(next_pow2(block_m), 32))  # A copy's target begins at 128 whole bytes.


def _plan(weight: QuantizedWeight, tiles: sizes.HopperTiles, gated: bool, activation: str) -> Plan:
    weight_rows, groups = weight.scales.shape
    outputs = sizes.CONSUMER_ROWS // 2 if gated else sizes.CONSUMER_ROWS
    part_steps = ceil_div(weight.in_features, sizes.STEP_FEATURES) // tiles.split_k
    return Plan(
        out_features=weight_rows // 2 if gated else weight_rows,
        gated=gated,
        activation=activation,
        groups=groups,
        group_steps=ceil_div(weight.group_size, sizes.STEP_FEATURES),
        parts=tiles.split_k,
        part_steps=part_steps,
        block_m=tiles.block_m,
        consumers=tiles.consumers,
        outputs=outputs,
        tiles_n=ceil_div(weight_rows, tiles.consumers * sizes.CONSUMER_ROWS),
        stages=tiles.stages,
        early_steps=min(tiles.stages, part_steps),
        lookahead=math.gcd(part_steps, sizes.scale_lookahead(tiles)) if groups > 1 else 1,
    )


def product(
    x: RoundedInput,
    weight: QuantizedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiles: sizes.HopperTiles,
    *,
    gated: bool = False,
    activation: str = "silu",
) -> Tensor:
    """Return what `kernels.product` does, in a 16-bit dtype.

    Rows of codes begin at 16 whole bytes, a group is a whole row or whole steps, and the parts have equal steps.
    """
    rows = len(x.codes)
    plan = _plan(weight, tiles, gated, activation)
    if plan.parts == 1:
        y = x.codes.new_empty(rows, plan.out_features, dtype=dtype)
    else:
        y = x.codes.new_empty(plan.parts, rows, plan.out_features, dtype=torch.float32)
    piece_rows = sizes.pieces(tiles.block_m, tiles.piece_rows)
    pieces = [Tiles(x.codes, size, sizes.STEP_FEATURES) for size in piece_rows]
    weight_tiles = Tiles(weight.codes.view(torch.float8_e4m3fn), plan.outputs, sizes.STEP_FEATURES)
    num_tiles = ceil_div(rows, tiles.block_m) * plan.tiles_n * plan.parts
    registers = sizes.hopper_registers(tiles, plan.groups > 1)
    launch(
        _hopper_fp8_product, (min(num_tiles, multiprocessors(y.device)),),
        y, *pieces, *[None] * (MAX_PIECES - len(pieces)), scale_tiles(x, tiles.block_m),
        weight_tiles, weight.scales, bias, rows, x.scales.stride(1),
        PLAN=plan, REGISTERS=registers.consumer, PRODUCER_REGISTERS=registers.producer,
        num_warps=4, maxnreg=registers.at_start,
    )  # fmt: skip
    return y
