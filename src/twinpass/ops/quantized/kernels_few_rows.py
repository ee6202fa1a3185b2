"""The projection of a few rows by a quantised weight, which is decoded on its way into the tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..matmul.kernels import store_tile, tile_weight_rows
from ..matmul.sizes import FewRowsTiles
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch, prefetch, touch
from .kernels_tiles import finish_product, layout_constants, load_tile, quickest_factor
from .weight import QuantizedWeight


@triton.jit(do_not_specialize=["rows"])
def _quantized_few_rows(
    X: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
    rows: tl.tensor, out_features: tl.tensor, part_k: tl.tensor, prefetch_k: tl.tensor,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, THREADS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Project a 16-bit `X[rows, COLUMNS]` into `Y[parts, rows, out_features]`, as `_few_rows` does with floats.

    The grid is (tiles of X's rows, tiles of the weight's rows, parts), and a part sums over `part_k` columns.
    """
    first_row = tl.program_id(0) * BLOCK_M
    tile_n = tl.program_id(1)
    part = tl.program_id(2)
    start_k = part * part_k
    row = first_row + tl.arange(0, BLOCK_M)
    weight_row = tile_weight_rows(tile_n, tl.arange(0, BLOCK_N), out_features, BLOCK_N, GATED)
    if PDL:  # noqa: SIM102 (this test is made at compile time)
        if (first_row == 0) & (prefetch_k > 0):
            # While the previous kernel runs, one thread for each weight row asks for its first codes and scales.
            thread = tl.arange(0, THREADS)
            thread_row = tile_weight_rows(tile_n, thread % BLOCK_N, out_features, BLOCK_N, GATED)
            codes_in_byte: tl.constexpr = 1 if Codes.dtype.element_ty == tl.uint8 else 2
            first_byte = (thread_row * COLUMNS + start_k) // codes_in_byte
            prefetch_bytes = tl.where(thread < BLOCK_N, tl.minimum(prefetch_k, COLUMNS - start_k) // codes_in_byte, 0)
            prefetch(Codes.to(tl.pointer_type(tl.uint8)) + first_byte, prefetch_bytes)
            touch(Scales + thread_row * tl.cdiv(COLUMNS, GROUP_SIZE) + start_k // GROUP_SIZE, PDL)

    join(PDL)
    factor: tl.constexpr = quickest_factor(FORMAT, X.dtype.element_ty, Scales.dtype.element_ty, Zeros is not None)
    product = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    column = tl.arange(0, BLOCK_K)[None, :]
    x_pointers = X + row[:, None] * COLUMNS + start_k + column
    for first_k in range(start_k, tl.minimum(start_k + part_k, COLUMNS), BLOCK_K):
        if COLUMNS % BLOCK_K == 0:
            x = tl.load(x_pointers, row[:, None] < rows, 0.0)
        else:
            x = tl.load(x_pointers, (row[:, None] < rows) & (column < COLUMNS - first_k), 0.0)
        weight = load_tile(
            Codes, Scales, Zeros, weight_row, first_k, FORMAT, COLUMNS, GROUP_SIZE, BLOCK_K, x.dtype, factor
        )
        product = finish_product(tl.dot(weight, tl.trans(x), product))
        x_pointers += BLOCK_K
    product *= 1 / factor
    if Bias is not None:
        product += tl.load(Bias + weight_row, part == 0, 0.0).to(tl.float32)[:, None]
    y_rows = Y + (part * rows + row[None, :]) * out_features
    store_tile(product, y_rows, row[None, :] < rows, tile_n, out_features, BLOCK_M, BLOCK_N, GATED, ACTIVATION)


def few_rows(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gated: bool, tiles: FewRowsTiles, activation: str = "silu"
) -> Tensor:
    """Return the projection `[T, out_features]` of `x[T, K]`, or with split-K, its fp32 parts `[S, T, out_features]`.

    All the tensors are contiguous, x is 16-bit, and the weight has no input order. Split-K cannot be `gated`.
    """
    rows = len(x)
    weight_rows = len(weight)
    out_features = weight_rows // 2 if gated else weight_rows
    part_k = ceil_div(weight.columns, tiles.split_k * tiles.block_k) * tiles.block_k
    parts = ceil_div(weight.columns, part_k)
    y = x.new_empty(rows, out_features) if parts == 1 else x.new_empty(parts, rows, out_features, dtype=torch.float32)
    rows_are_aligned = weight.columns % 32 == 0 and weight.codes.data_ptr() % 16 == 0  # as a prefetch needs
    prefetch_k = min(tiles.prefetch_k, part_k) if rows_are_aligned else 0
    launch(
        _quantized_few_rows, (ceil_div(rows, tiles.block_m), ceil_div(weight_rows, tiles.block_n), parts),
        x, weight.codes, weight.scales, weight.zeros, bias, y, rows, out_features, part_k, prefetch_k,
        **layout_constants(weight), BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, BLOCK_K=tiles.block_k,
        GATED=gated, ACTIVATION=activation, THREADS=32 * tiles.warps, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
