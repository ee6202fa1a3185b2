"""The projection of one row by a quantised weight, with all that `matmul/kernels.py` fuses for a float one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..fp8.kernels_tiles import round_groups
from ..matmul.kernels import load_row, store_tile, tile_weight_rows
from ..norm.arguments import ResidualTransform, RowNorm
from ..norm.kernels import touch_weight, transform_arguments
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, prefetch, release
from .kernels_tiles import layout_constants
from .kernels_vector import columns_by_thread, in_column_order, load_runs, multiply_runs, prepare_vector
from .sizes import OneRowTiles
from .weight import QuantizedWeight


@triton.jit
def _round_input(x: tl.tensor, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Return the values of `x[1, padded columns]` once it is rounded to FP8."""
    group_size: tl.constexpr = x.shape[1] if GROUP_SIZE == COLUMNS else GROUP_SIZE
    codes, scales = round_groups(x.reshape(x.shape[1] // group_size, group_size))
    return (codes.to(tl.float32) * scales).reshape(1, x.shape[1])


@triton.jit(do_not_specialize=["out_features", "steps", "prefetch_rows"])
def _quantized_one_row(
    X: tl.tensor, Residual: tl.tensor, ResidualWeight: tl.tensor, NormWeight: tl.tensor,
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor, InputOrder: tl.tensor, Bias: tl.tensor,
    Y: tl.tensor, Total: tl.tensor, out_features: tl.tensor, eps: tl.tensor, steps: tl.tensor, prefetch_rows: tl.tensor,
    K: tl.constexpr, FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, ROUNDS_INPUT: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LOOPS: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    RESIDUAL_EPS: tl.constexpr, RESIDUAL_ZERO_CENTERED: tl.constexpr, RESIDUAL_SCALE: tl.constexpr,
    THREADS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Project `X[1, K]` into `Y[1, out_features]`. `load_row` says what is done to X first.

    A program loads a tile of BLOCK_N whole rows while the previous kernel runs. If it LOOPS, it takes `steps` tiles,
    loads each while it multiplies the one before, and first brings `prefetch_rows` of them into L2.
    """
    first_tile = tl.program_id(0) * steps
    index = tl.arange(0, BLOCK_N)[:, None]
    if NormWeight is not None:
        touch_weight(NormWeight, K, PDL)
    if ResidualWeight is not None:
        touch_weight(ResidualWeight, K, PDL)
    release(PDL)
    weight_row = tile_weight_rows(first_tile, index, out_features, BLOCK_N, GATED)
    pieces = load_runs(Codes, Scales, Zeros, weight_row, FORMAT, COLUMNS, GROUP_SIZE, BLOCK_K)
    if InputOrder is not None:
        column = columns_by_thread(InputOrder, PADDED_COLUMNS, FORMAT, BLOCK_K).reshape(PADDED_COLUMNS)
        column_feature = tl.load(InputOrder + column, column < COLUMNS, 0)
    if PDL and LOOPS:
        thread = tl.arange(0, THREADS)
        thread_row = tile_weight_rows(
            first_tile + 1 + thread // BLOCK_N, thread % BLOCK_N, out_features, BLOCK_N, GATED
        )
        row_bytes: tl.constexpr = COLUMNS if Codes.dtype.element_ty == tl.uint8 else (COLUMNS + 31) // 32 * 16
        prefetch(Codes.to(tl.pointer_type(tl.uint8)) + thread_row * row_bytes, (thread < prefetch_rows) * row_bytes)

    join(PDL)
    feature = columns_by_thread(X, PADDED_COLUMNS, FORMAT, BLOCK_K)
    x = load_row(
        X, Residual, ResidualWeight, NormWeight, Total, feature, eps,
        K, ZERO_CENTERED, RESIDUAL_EPS, RESIDUAL_ZERO_CENTERED, RESIDUAL_SCALE,
    )  # fmt: skip
    x = in_column_order(x, X, FORMAT, BLOCK_K)
    if InputOrder is not None:
        x = tl.where(column < COLUMNS, tl.gather(x.reshape(PADDED_COLUMNS), column_feature, 0), 0.0)
        x = in_column_order(x.reshape(1, PADDED_COLUMNS), InputOrder, FORMAT, BLOCK_K)
    if ROUNDS_INPUT:
        x = _round_input(x, COLUMNS, GROUP_SIZE)
    vector = prepare_vector(x, FORMAT, BLOCK_K, X.dtype.element_ty)
    row = tl.zeros([1, 1], tl.int32)
    for step in tl.range(steps if LOOPS else 1, num_stages=1):
        tile_n = first_tile + step
        current = pieces
        if LOOPS:
            next_row = tile_weight_rows(tile_n + 1, index, out_features, BLOCK_N, GATED)
            pieces = load_runs(Codes, Scales, Zeros, next_row, FORMAT, COLUMNS, GROUP_SIZE, BLOCK_K, step + 1 < steps)
        product = multiply_runs(current, vector, FORMAT)
        if Bias is not None:
            product += tl.load(Bias + tile_weight_rows(tile_n, index, out_features, BLOCK_N, GATED)).to(tl.float32)
        store_tile(product, Y + row, row == 0, tile_n, out_features, 1, BLOCK_N, GATED, ACTIVATION)


def one_row(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    gated: bool,
    tiles: OneRowTiles,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
    transform: ResidualTransform | None = None,
    norm: RowNorm | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the projection `[1, out_features]` of `x[1, K]`, and `x + residual`, or without a residual, `x`."""
    weight_rows = len(weight)
    out_features = weight_rows // 2 if gated else weight_rows
    y = x.new_empty(1, out_features)
    total = x if residual is None else torch.empty_like(x)
    norm_weight, eps, zero_centered = (None, 0.0, False) if norm is None else norm
    residual_weight, transform_constants = transform_arguments(transform)
    padded_columns = max(next_pow2(max(weight.columns, weight.in_features)), tiles.block_k)
    launch(
        _quantized_one_row, (ceil_div(weight_rows, tiles.block_n * tiles.steps),),
        x, residual, residual_weight, norm_weight, weight.codes, weight.scales, weight.zeros, weight.input_order, bias,
        y, total, out_features, eps, tiles.steps, tiles.block_n * min(tiles.prefetch_steps, tiles.steps - 1),
        K=weight.in_features, **layout_constants(weight), ROUNDS_INPUT=weight.rounds_input,
        PADDED_COLUMNS=padded_columns, BLOCK_N=tiles.block_n, BLOCK_K=tiles.block_k, LOOPS=tiles.steps > 1,
        GATED=gated, ACTIVATION=activation, ZERO_CENTERED=zero_centered, **transform_constants,
        THREADS=32 * tiles.warps, num_warps=tiles.warps,
    )  # fmt: skip
    return y, total
