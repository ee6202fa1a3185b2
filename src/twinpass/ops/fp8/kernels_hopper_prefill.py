"""The projection of many rows by a block FP8 weight on Hopper, in Gluon. It has the bits of `_fp8_product`.

Scaling each step's product by row and by column takes longer than the product does. But block FP8 repeats a scale for
128 rows of the weight. So here x is the left operand, and a thread scales its two rows of a block by one number each.

A weight does not say whether its rows share scales, and can be overwritten while CUDA graphs hold this kernel. So each
tile looks at its scales first, and where they differ it takes a slower loop.

A tile is 64 rows of x for each of two consumers, and two blocks of the weight: with a gate, one of the gate's and the
matching up rows. The ring's buffers are those four, and the scales of x. The rest is as in `kernels_hopper.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ..activation.kernels import activate_and_mul
from ..attention.kernels_hopper import Ring, mark_drained, stage_of, wait_until_drained, wait_until_filled
from ..matmul.kernels_hopper_decode import Tiles, allocate_barriers
from ..matmul.kernels_prefill import locate_tile
from ..quantized import QuantizedWeight
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch, multiprocessors
from . import sizes
from .kernels_hopper import allocate_codes, product_layout, scale_tiles
from .kernels_tiles import STEP_FEATURES, load_scales
from .reference import RoundedInput

ROWS = gl.constexpr(sizes.CONSUMER_ROWS)  # of x, for each consumer
BLOCK_ROWS = gl.constexpr(sizes.BLOCK_ROWS)
STAGES = gl.constexpr(4)
_CHECKED_GROUPS = gl.constexpr(32)  # This many scales of each row are compared at a time.


class BlocksPlan(NamedTuple):
    """All that is known of a projection when its kernel compiles."""

    out_features: int
    gated: bool
    activation: str
    groups: int
    group_steps: int  # how many steps through the features a group takes
    steps: int
    tile_outputs: int
    tiles_n: int


class Operands(NamedTuple):
    """What a consumer reads and writes outside the ring, but for a bias."""

    Scales: gl.tensor
    Y: gl.tensor
    rows: gl.tensor


@gluon.jit
def _weight_row(first_output: gl.tensor, INDEX: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """Return which row of the weight is at an INDEX of a tile. A block past the end repeats the last."""
    block: gl.constexpr = INDEX // BLOCK_ROWS
    if PLAN.gated:
        first_row = first_output + block * PLAN.out_features
    else:
        first_row = gl.minimum(first_output + block * BLOCK_ROWS, PLAN.out_features - BLOCK_ROWS)
    return first_row + INDEX % BLOCK_ROWS


@gluon.jit
def _produce(
    ring: Ring, X: tma.tensor_descriptor, XScales: tma.tensor_descriptor, Weight: tma.tensor_descriptor,
    rows: gl.tensor, scale_stride: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    """Fill the ring with every step of this program's tiles."""
    tiles_m = gl.cdiv(rows, 2 * ROWS)
    ring_step = 0
    for tile in range(gl.program_id(0), tiles_m * PLAN.tiles_n, gl.num_programs(0)):
        tile_m, tile_n = locate_tile(tile, tiles_m, PLAN.tiles_n)
        for step in range(PLAN.steps):
            stage = wait_until_drained(ring, ring_step)
            filled = ring.filled.index(stage)
            mbarrier.expect(filled, 2 * (ROWS + BLOCK_ROWS) * STEP_FEATURES + 2 * ROWS * 4)
            first_scale = step // PLAN.group_steps * scale_stride + 2 * tile_m * ROWS
            tma.async_copy_global_to_shared(XScales, [first_scale], filled, ring.buffers[4].index(stage))
            for half in gl.static_range(2):
                x_corner = [(2 * tile_m + half) * ROWS, step * STEP_FEATURES]
                tma.async_copy_global_to_shared(X, x_corner, filled, ring.buffers[half].index(stage))
                weight_corner = [_weight_row(tile_n * PLAN.tile_outputs, half * BLOCK_ROWS, PLAN), step * STEP_FEATURES]
                tma.async_copy_global_to_shared(Weight, weight_corner, filled, ring.buffers[2 + half].index(stage))
            ring_step += 1


@gluon.jit
def _blocks_share_scales(Scales: gl.tensor, first_output: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """Return whether, in both blocks of a tile, every row has the scales of the block's first."""
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    index = gl.arange(0, BLOCK_ROWS, gl.SliceLayout(1, layout))[:, None]
    differs = gl.zeros([BLOCK_ROWS, _CHECKED_GROUPS], gl.int32, layout)
    for first_group in range(0, PLAN.groups, _CHECKED_GROUPS):
        group = first_group + gl.arange(0, _CHECKED_GROUPS, gl.SliceLayout(0, layout))[None, :]
        for block in gl.static_range(2):
            FirstRow = Scales + _weight_row(first_output, block * BLOCK_ROWS, PLAN) * PLAN.groups + group
            # Only the first row stays in L1, for the loop. There a load from L2 would queue behind the copies.
            scales = gl.load(FirstRow + index * PLAN.groups, group < PLAN.groups, 0, cache_modifier=".cg")
            differs |= (scales != gl.load(FirstRow, group < PLAN.groups, 0)).to(gl.int32)
    return gl.max(gl.max(differs, 1), 0) == 0


@gluon.jit
def _store(y: gl.tensor, operands: Operands, first_row: gl.tensor, first_output: gl.tensor, PLAN: gl.constexpr) -> None:
    """Store `y[ROWS, outputs]` in Y, 16 bytes from each thread at a time."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    y = gl.convert_layout(y.to(operands.Y.dtype.element_ty), layout)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, y.shape[1], gl.SliceLayout(0, layout))[None, :]
    YTile = operands.Y + gl.cast(first_row, gl.int64) * PLAN.out_features + first_output
    is_inside = (row < operands.rows - first_row) & (column < PLAN.out_features - first_output)
    gl.store(YTile + column + row * PLAN.out_features, y, is_inside)


@gluon.jit
def _load_weight_scales(
    Scales: gl.tensor, first_output: gl.tensor, group: gl.tensor, PIECE_ROWS: gl.constexpr, PLAN: gl.constexpr
) -> gl.tuple:
    """Return a group's scales for each piece of the weight: one for a whole block, and otherwise one for each row."""
    scales: gl.tuple = ()
    for index in gl.static_range(0, 2 * BLOCK_ROWS, PIECE_ROWS):
        PieceScales = Scales + _weight_row(first_output, index, PLAN) * PLAN.groups + group
        if PIECE_ROWS == BLOCK_ROWS:
            scales += (load_scales(PieceScales),)
        else:
            row = gl.arange(0, PIECE_ROWS, gl.BlockedLayout([1], [32], [4], [0]))
            scales += (load_scales(PieceScales + row * PLAN.groups),)
    return scales


@gluon.jit
def _compute_tile(
    ring: Ring, first_ring_step: gl.tensor, operands: Operands, Bias: gl.tensor,
    first_row: gl.tensor, first_output: gl.tensor, CONSUMER: gl.constexpr, PIECE_ROWS: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    """Multiply a consumer's rows of x with a tile of the weight, PIECE_ROWS at a time, and store the result.

    A piece is a block that shares its scales, or else half a block, which leaves registers for a scale for each row.
    """
    pieces: gl.constexpr = 2 * BLOCK_ROWS // PIECE_ROWS
    piece_layout: gl.constexpr = gl.SliceLayout(0, product_layout(PIECE_ROWS))
    row_layout: gl.constexpr = gl.SliceLayout(1, product_layout(PIECE_ROWS))
    zeros = gl.zeros([ROWS, PIECE_ROWS], gl.float32, product_layout(PIECE_ROWS))
    totals: gl.tuple = ()
    for _ in gl.static_range(pieces):
        totals += (zeros,)
    for step in range(PLAN.steps):
        weight_scales = _load_weight_scales(operands.Scales, first_output, step // PLAN.group_steps, PIECE_ROWS, PLAN)
        stage = wait_until_filled(ring, first_ring_step + step)
        x = ring.buffers[CONSUMER].index(stage)
        new_totals: gl.tuple = ()
        for piece in gl.static_range(pieces):
            block = ring.buffers[2 + piece * PIECE_ROWS // BLOCK_ROWS].index(stage)
            weight = block.slice(piece * PIECE_ROWS % BLOCK_ROWS, PIECE_ROWS)
            started = warpgroup_mma(x, weight.permute((1, 0)), zeros, use_acc=False, is_async=True)
            if piece == 0:
                mbarrier.arrive(ring.drained.index(stage_of(ring, first_ring_step + step - 1)), pred=step > 0)
                input_scales = ring.buffers[4].index(stage).slice(CONSUMER * ROWS, ROWS).load(row_layout)[:, None]
            if PIECE_ROWS == BLOCK_ROWS:
                scales = input_scales * weight_scales[piece]
            else:
                scales = input_scales * gl.convert_layout(weight_scales[piece], piece_layout)[None, :]
            new_totals += (gl.fma(warpgroup_mma_wait(0, deps=(started,)), scales, totals[piece]),)
        totals = new_totals
    mark_drained(ring, stage_of(ring, first_ring_step + PLAN.steps - 1))

    results: gl.tuple = ()
    for piece in gl.static_range(pieces):
        total = totals[piece]
        if Bias is not None:
            PieceBias = Bias + _weight_row(first_output, piece * PIECE_ROWS, PLAN)
            total = total + gl.load(PieceBias + gl.arange(0, PIECE_ROWS, piece_layout)).to(gl.float32)[None, :]
        results += (total.to(operands.Y.dtype.element_ty),)
    for piece in gl.static_range(gl.constexpr(PLAN.tile_outputs // PIECE_ROWS)):
        if PLAN.gated:
            y = activate_and_mul(results[piece], results[pieces // 2 + piece], gl.constexpr(PLAN.activation))
        else:
            y = results[piece]
        _store(y, operands, first_row, first_output + piece * PIECE_ROWS, PLAN)


@gluon.jit
def _consume(ring: Ring, operands: Operands, Bias: gl.tensor, CONSUMER: gl.constexpr, PLAN: gl.constexpr) -> None:
    """Compute this consumer's rows of each of the program's tiles."""
    tiles_m = gl.cdiv(operands.rows, 2 * ROWS)
    ring_step = 0
    for tile in range(gl.program_id(0), tiles_m * PLAN.tiles_n, gl.num_programs(0)):
        tile_m, tile_n = locate_tile(tile, tiles_m, PLAN.tiles_n)
        first_row = (2 * tile_m + CONSUMER) * ROWS
        first_output = tile_n * PLAN.tile_outputs
        if _blocks_share_scales(operands.Scales, first_output, PLAN):
            _compute_tile(ring, ring_step, operands, Bias, first_row, first_output, CONSUMER, BLOCK_ROWS, PLAN)
        else:
            _compute_tile(ring, ring_step, operands, Bias, first_row, first_output, CONSUMER, BLOCK_ROWS // 2, PLAN)
        ring_step += PLAN.steps


@gluon.jit(do_not_specialize=["rows"])
def _hopper_fp8_blocks(
    Y: gl.tensor,  # [rows, out_features]
    X: tma.tensor_descriptor, XScales: tma.tensor_descriptor,  # [rows, K] and [groups * scale_stride]
    Weight: tma.tensor_descriptor, Scales: gl.tensor,  # [N, K] and [N, groups]
    Bias: gl.tensor,  # [N], or None
    rows: gl.tensor, scale_stride: gl.tensor, PLAN: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Project the rounded X by the weight into Y. The grid has at most one program for each tile."""
    buffers = (
        allocate_codes(X, STAGES, ROWS),
        allocate_codes(X, STAGES, ROWS),
        allocate_codes(Weight, STAGES, BLOCK_ROWS),
        allocate_codes(Weight, STAGES, BLOCK_ROWS),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * ROWS], XScales.layout),
    )
    ring = Ring(buffers, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2))
    operands = Operands(Scales, Y, rows)
    join(PDL)
    gl.warp_specialize(
        [
            (_consume, (ring, operands, Bias, 0, PLAN)),
            (_consume, (ring, operands, Bias, 1, PLAN)),
            (_produce, (ring, X, XScales, Weight, rows, scale_stride, PLAN)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def product(
    x: RoundedInput,
    weight: QuantizedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    gated: bool = False,
    activation: str = "silu",
) -> Tensor:
    """Return what `kernels.product` does without split-K, in a 16-bit dtype.

    Rows of codes begin at 16 whole bytes, and have several groups of whole steps. The outputs are whole blocks.
    """
    rows, in_features = x.codes.shape
    weight_rows, groups = weight.scales.shape
    block_m, block_n = sizes.BLOCKS_TILE
    plan = BlocksPlan(
        out_features=weight_rows // 2 if gated else weight_rows,
        gated=gated,
        activation=activation,
        groups=groups,
        group_steps=weight.group_size // sizes.STEP_FEATURES,
        steps=ceil_div(in_features, sizes.STEP_FEATURES),
        tile_outputs=block_n // 2 if gated else block_n,
        tiles_n=ceil_div(weight_rows, block_n),
    )
    y = x.codes.new_empty(rows, plan.out_features, dtype=dtype)
    x_tiles = Tiles(x.codes, sizes.CONSUMER_ROWS, sizes.STEP_FEATURES)
    weight_tiles = Tiles(weight.codes.view(torch.float8_e4m3fn), sizes.BLOCK_ROWS, sizes.STEP_FEATURES)
    launch(
        _hopper_fp8_blocks, (min(ceil_div(rows, block_m) * plan.tiles_n, multiprocessors(y.device)),),
        y, x_tiles, scale_tiles(x, block_m), weight_tiles, weight.scales, bias, rows, x.scales.stride(1),
        PLAN=plan, num_warps=4, maxnreg=168,
    )  # fmt: skip
    return y
