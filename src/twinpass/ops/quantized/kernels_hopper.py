"""The projection of one row by a quantised weight on Hopper, in Gluon. It computes what `kernels_one_row.py` does.

That kernel holds its next tile in registers, which leaves the memory idle while a program waits for its input and
normalises it, and four programs on each multiprocessor repeat that work. Here one program shares it among all its
warps, and the copy engine keeps a ring of tiles in shared memory full from the moment at which the program starts.

A tile is two halves of HALF rows each. If GATED, they are gate rows and the matching up rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..activation.kernels import activate_and_mul
from ..attention.kernels_hopper import Buffer
from ..matmul.kernels import load_row
from ..matmul.kernels_hopper_decode import Tiles, allocate_barriers
from ..norm.arguments import ResidualTransform, RowNorm
from ..norm.kernels import transform_arguments
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, release, touch
from .kernels_one_row import round_input
from .kernels_tiles import layout_constants
from .kernels_vector import prepare_vector, products_by_thread, run_columns, split_words
from .sizes import HopperOneRowTiles
from .weight import QuantizedWeight

_UNSWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)


class Shape(NamedTuple):
    """The constants of a launch that its helper functions need."""

    run: int  # the columns of a run
    runs: int  # in a piece
    pieces: int
    row_runs: int
    groups: int
    group_size: int
    half: int
    gated: bool
    warps: int


@gluon.constexpr_function
def _run_layout(shape: Shape, elements: int) -> gl.BlockedLayout:
    """Return how a program holds `[HALF, runs of a piece * elements]`, so that a run's elements are in one thread."""
    row_warps = shape.runs // 32
    return gl.BlockedLayout([1, elements], [1, 32], [shape.warps // row_warps, row_warps], [1, 0])


@gluon.constexpr_function
def _sum_layout(shape: Shape) -> gl.BlockedLayout:
    """Return how a program holds `[HALF, runs of a piece, 2]`, so that one warp has all the terms of two rows."""
    row_lanes = max(shape.half // shape.warps, 1)
    lanes = 32 // row_lanes
    return gl.BlockedLayout([1, min(shape.runs // lanes, 2), 2], [row_lanes, lanes, 1], [shape.warps, 1, 1], [2, 1, 0])


@gluon.jit
def _in_run_layout(tiles: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """Return tiles that have an element for each run, with the one name of their layout that lets them meet."""
    named: gl.tuple = ()
    for index in gl.static_range(len(tiles)):
        named += (gl.convert_layout(tiles[index], _run_layout(SHAPE, 1), assert_trivial=True),)
    return named


@gluon.jit
def _first_row(tile: gl.tensor, half: gl.tensor, out_features: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """Return the weight's row with which the first or the second half of a tile begins."""
    if SHAPE.gated:
        return tile * SHAPE.half + half * out_features
    else:
        return (2 * tile + half) * SHAPE.half


@gluon.jit
def _copy_tile(
    Codes: tma.tensor_descriptor, Scales: gl.tensor, Zeros: gl.tensor, ring: Buffer, filled: Buffer,
    stage: gl.tensor, tile: gl.tensor, out_features: gl.tensor, SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """Start to copy a tile's codes into a stage of the ring, and to bring its scales and zero points into L2."""
    mbarrier.expect(filled.index(stage), 2 * SHAPE.half * SHAPE.pieces * SHAPE.runs * 16)
    for half in gl.static_range(2):
        row = _first_row(tile, half, out_features, SHAPE)
        for piece in gl.static_range(gl.constexpr(SHAPE.pieces)):
            buffer = ring.index((2 * stage + half) * SHAPE.pieces + piece)
            tma.async_copy_global_to_shared(Codes, [row, piece * SHAPE.runs * 4], filled.index(stage), buffer)

    # The scales of a half lie together, and are touched at even distances.
    thread = gl.arange(0, 32 * SHAPE.warps, gl.BlockedLayout([1], [32], [SHAPE.warps], [0]))
    first_group = _first_row(tile, thread // (16 * SHAPE.warps), out_features, SHAPE) * SHAPE.groups
    group = first_group + thread % (16 * SHAPE.warps) * (SHAPE.half * SHAPE.groups) // (16 * SHAPE.warps)
    group = gl.minimum(group, out_features * (2 if SHAPE.gated else 1) * SHAPE.groups - 1)
    touch(Scales + group, True)
    if Zeros is not None:
        touch(Zeros + group, True)


@gluon.jit
def _load_groups(Groups: gl.tensor, tile: gl.tensor, out_features: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """Return the scales or the zero points `[HALF, runs]` of each half of a tile and each piece, if there are any."""
    values: gl.tuple = ()
    if Groups is not None:
        layout: gl.constexpr = _run_layout(SHAPE, 1)
        for half in gl.static_range(2):
            row = _first_row(tile, half, out_features, SHAPE) + gl.arange(0, SHAPE.half, gl.SliceLayout(1, layout))
            row = gl.minimum(row, out_features * (2 if SHAPE.gated else 1) - 1)
            for piece in gl.static_range(gl.constexpr(SHAPE.pieces)):
                run = piece * SHAPE.runs + gl.arange(0, SHAPE.runs, gl.SliceLayout(0, layout))
                group = gl.minimum(run, SHAPE.row_runs - 1) * SHAPE.run // SHAPE.group_size
                values += (gl.load(Groups + (row[:, None] * SHAPE.groups + group[None, :])),)
    return values


@gluon.jit
def _store_tile(
    terms: gl.tensor, Bias: gl.tensor, Y: gl.tensor, tile: gl.tensor, out_features: gl.tensor,
    SHAPE: gl.constexpr, ACTIVATION: gl.constexpr,
) -> None:  # fmt: skip
    """Add up `terms[HALF, runs, 2]` and any bias, round the sums, apply the gate if there is one, and store them."""
    layout: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(1, _sum_layout(SHAPE)))
    sums = gl.split(gl.sum(terms, 1))
    index = gl.arange(0, SHAPE.half, layout)
    results: gl.tuple = ()
    for half in gl.static_range(2):
        row = _first_row(tile, half, out_features, SHAPE) + index
        result = gl.convert_layout(sums[half], layout, assert_trivial=True)
        if Bias is not None:
            result += gl.load(Bias + row, row < out_features * (2 if SHAPE.gated else 1), 0.0).to(gl.float32)
        results += (result.to(Y.dtype.element_ty),)
        if not SHAPE.gated:
            gl.store(Y + row, results[half], row < out_features)
    if SHAPE.gated:
        output = tile * SHAPE.half + index
        gl.store(Y + output, activate_and_mul(results[0], results[1], ACTIVATION), output < out_features)


@gluon.jit(do_not_specialize=["out_features"])
def _hopper_decoding_one_row(
    X: gl.tensor, Residual: gl.tensor, ResidualWeight: gl.tensor, NormWeight: gl.tensor,
    Codes: tma.tensor_descriptor, Scales: gl.tensor, Zeros: gl.tensor, InputOrder: gl.tensor, Bias: gl.tensor,
    Y: gl.tensor, Total: gl.tensor, out_features: gl.tensor, eps: gl.tensor,
    K: gl.constexpr, FORMAT: gl.constexpr, COLUMNS: gl.constexpr, GROUP_SIZE: gl.constexpr, ROUNDS_INPUT: gl.constexpr,
    PADDED_COLUMNS: gl.constexpr, SHAPE: gl.constexpr, STAGES: gl.constexpr,
    ACTIVATION: gl.constexpr, ZERO_CENTERED: gl.constexpr,
    RESIDUAL_EPS: gl.constexpr, RESIDUAL_ZERO_CENTERED: gl.constexpr, RESIDUAL_SCALE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Project `X[1, K]` into `Y[1, out_features]`. `load_row` says what is done to X first. Programs take turns."""
    release(PDL)
    first_tile = gl.program_id(0)
    programs = gl.num_programs(0)
    steps = gl.cdiv(gl.cdiv(out_features, SHAPE.half if SHAPE.gated else 2 * SHAPE.half) - first_tile, programs)
    ring = gl.allocate_shared_memory(gl.int32, [STAGES * 2 * SHAPE.pieces, SHAPE.half, 4 * SHAPE.runs], Codes.layout)
    filled = allocate_barriers(STAGES, 1)
    row_layout: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [1, SHAPE.warps], [1, 0])
    feature = gl.arange(0, PADDED_COLUMNS, gl.SliceLayout(0, row_layout))[None, :]
    if first_tile == 0:
        line = gl.arange(0, 32 * SHAPE.warps, gl.BlockedLayout([1], [32], [SHAPE.warps], [0])) * K // (32 * SHAPE.warps)
        if NormWeight is not None:
            touch(NormWeight + line, PDL)
        if ResidualWeight is not None:
            touch(ResidualWeight + line, PDL)
    if InputOrder is not None:
        column_feature = gl.load(InputOrder + feature, feature < COLUMNS, 0)
    for step in range(gl.minimum(steps, STAGES)):
        _copy_tile(Codes, Scales, Zeros, ring, filled, step, first_tile + step * programs, out_features, SHAPE)

    join(PDL)
    next_scales = _load_groups(Scales, first_tile, out_features, SHAPE)
    next_zeros = _load_groups(Zeros, first_tile, out_features, SHAPE)
    x = load_row(
        X, Residual, ResidualWeight, NormWeight, Total, feature, eps,
        K, ZERO_CENTERED, RESIDUAL_EPS, RESIDUAL_ZERO_CENTERED, RESIDUAL_SCALE,
    ).to(X.dtype.element_ty)  # fmt: skip
    if InputOrder is not None:
        x = gl.where(feature < COLUMNS, gl.gather(x, column_feature, 1), 0.0)
    x = gl.convert_layout(x, _run_layout(SHAPE, SHAPE.run)).to(gl.float32)
    if ROUNDS_INPUT:
        x = round_input(x, COLUMNS, GROUP_SIZE)
    prepared = prepare_vector(x, FORMAT, SHAPE.runs * SHAPE.run, X.dtype.element_ty)
    vector: gl.tuple = ()
    for index in gl.static_range(len(prepared)):
        vector += (_in_run_layout(prepared[index], SHAPE),)

    for step in range(steps):
        tile = first_tile + step * programs
        scales = next_scales
        zeros = next_zeros
        next_tile = tile + programs * gl.cast(step + 1 < steps, gl.int32)
        next_scales = _load_groups(Scales, next_tile, out_features, SHAPE)
        next_zeros = _load_groups(Zeros, next_tile, out_features, SHAPE)
        stage = step % STAGES
        mbarrier.wait(filled.index(stage), step // STAGES & 1)
        halves: gl.tuple = ()
        for half in gl.static_range(2):
            pieces: gl.tuple = ()
            for piece in gl.static_range(half * SHAPE.pieces, (half + 1) * SHAPE.pieces):
                words = ring.index(2 * stage * SHAPE.pieces + piece).load(_run_layout(SHAPE, 4))
                words = _in_run_layout(split_words(words), SHAPE)
                pieces += ((words, scales[piece]) if Zeros is None else (words, scales[piece], zeros[piece]),)
            halves += (products_by_thread(pieces, vector, FORMAT),)
        terms = gl.convert_layout(gl.join(halves[0], halves[1]), _sum_layout(SHAPE))
        # Triton joins all warps before it starts a copy over what they have read.
        if step + STAGES < steps:
            _copy_tile(Codes, Scales, Zeros, ring, filled, stage, tile + STAGES * programs, out_features, SHAPE)
        _store_tile(terms, Bias, Y, tile, out_features, SHAPE, ACTIVATION)


def one_row(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    gated: bool,
    tiles: HopperOneRowTiles,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
    transform: ResidualTransform | None = None,
    norm: RowNorm | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the projection `[1, out_features]` of `x[1, K]`, and `x + residual`, or without a residual, `x`."""
    out_features = len(weight) // 2 if gated else len(weight)
    y = x.new_empty(1, out_features)
    total = x if residual is None else torch.empty_like(x)
    norm_weight, eps, zero_centered = (None, 0.0, False) if norm is None else norm
    residual_weight, transform_constants = transform_arguments(transform)
    run = run_columns(weight.format)
    shape = Shape(
        run=run, runs=tiles.block_k // run, pieces=ceil_div(weight.columns, tiles.block_k),
        row_runs=ceil_div(weight.columns, run), groups=weight.scales.shape[1], group_size=weight.group_size,
        half=tiles.block_n // 2, gated=gated, warps=tiles.warps,
    )  # fmt: skip
    codes = Tiles(weight.codes.view(torch.int32), shape.half, 4 * shape.runs)
    codes.layout = _UNSWIZZLED
    launch(
        _hopper_decoding_one_row, (tiles.programs,),
        x, residual, residual_weight, norm_weight, codes, weight.scales, weight.zeros, weight.input_order, bias,
        y, total, out_features, eps,
        K=weight.in_features, **layout_constants(weight), ROUNDS_INPUT=weight.rounds_input,
        PADDED_COLUMNS=max(next_pow2(max(weight.columns, weight.in_features)), tiles.block_k),
        SHAPE=shape, STAGES=tiles.stages, ACTIVATION=activation, ZERO_CENTERED=zero_centered, **transform_constants,
        num_warps=tiles.warps, maxnreg=128,
    )  # fmt: skip
    return y, total
