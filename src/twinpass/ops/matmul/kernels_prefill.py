"""The projection of many rows, which stands in for cuBLAS where a row's bits must not depend on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import activate_and_mul
from ..moe.kernels_tiles import accumulate
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes

GROUP_M = tl.constexpr(8)  # This many tiles of rows go through the weight together, so both operands stay in L2.


@triton.jit
def locate_tile(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's place along the rows and along the outputs. GROUP_M tiles of rows take the weight together."""
    tiles_per_group = GROUP_M * tiles_n
    first_tile_m = tile // tiles_per_group * GROUP_M
    group_size = tl.minimum(tiles_m - first_tile_m, GROUP_M)
    tile_in_group = tile % tiles_per_group
    return first_tile_m + tile_in_group % group_size, tile_in_group // group_size


@triton.jit(do_not_specialize=["rows"])
def _many_rows(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
    rows: tl.tensor, out_features: tl.tensor, in_features: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, EVEN_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Project `X[rows, in_features]` by `Weight[N, in_features]` into `Y[rows, out_features]`, a tile for each program.

    Each sum runs through all the features in order, so its bits are those of `_few_rows` without split-K. If GATED,
    `out_features` is N / 2, and gate and up rows alternate in a tile. EVEN_K says that BLOCK_K divides `in_features`.
    """
    tile_outputs: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    rows_per_output: tl.constexpr = BLOCK_N // tile_outputs
    index_n = tl.arange(0, BLOCK_N)
    feature = tl.arange(0, BLOCK_K)
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.cdiv(out_features, tile_outputs))
    row = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    first_output = tile_n * tile_outputs

    # Rows past the end of either operand are clamped, so that the loads need no mask for them.
    output = tl.minimum(first_output + index_n // rows_per_output, out_features - 1)
    weight_row = output + index_n % rows_per_output * out_features
    x_pointers = X + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * in_features + feature[None, :]
    weight_pointers = Weight + weight_row.to(tl.int64)[None, :] * in_features + feature[:, None]
    product = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)

    join(PDL)
    for first_k in range(0, in_features, BLOCK_K):
        if EVEN_K:
            x = tl.load(x_pointers)
            weight = tl.load(weight_pointers)
        else:
            x = tl.load(x_pointers, feature[None, :] < in_features - first_k, 0.0)
            weight = tl.load(weight_pointers, feature[:, None] < in_features - first_k, 0.0)
        product = accumulate(product, x, weight)
        x_pointers += BLOCK_K
        weight_pointers += BLOCK_K
    if Bias is not None:
        product += tl.load(Bias + weight_row).to(tl.float32)[None, :]
    y = product.to(Y.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [BLOCK_M, tile_outputs, 2]))
        y = activate_and_mul(gate, up, ACTIVATION)
    column = first_output + tl.arange(0, tile_outputs)[None, :]
    y_pointers = Y + row.to(tl.int64)[:, None] * out_features + column
    tl.store(y_pointers, y, (row[:, None] < rows) & (column < out_features))


def many_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tiles: sizes.ManyRowsTiles, activation: str = "silu"
) -> Tensor:
    """Return the projection `[T, N]` of `x[T, K]`, or if `gated`, `[T, N / 2]`. All the tensors are contiguous."""
    rows = len(x)
    weight_rows, in_features = weight.shape
    out_features = weight_rows // 2 if gated else weight_rows
    y = x.new_empty(rows, out_features)
    launch(
        _many_rows, (ceil_div(rows, tiles.block_m) * ceil_div(weight_rows, tiles.block_n),),
        x, weight, bias, y, rows, out_features, in_features,
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, BLOCK_K=tiles.block_k,
        GATED=gated, ACTIVATION=activation, EVEN_K=in_features % tiles.block_k == 0,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
