"""The exact projection of many rows on cards that copy whole tiles by tensor descriptors (TMA)."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation.kernels import activate_and_mul
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch, multiprocessors
from . import sizes
from .kernels_prefill import locate_tile


@triton.jit(do_not_specialize=["rows"])
def _many_rows_by_descriptors(
    X: tl.tensor_descriptor,  # [rows, in_features]
    Weight: tl.tensor_descriptor,  # [out_features, in_features], or if GATED, [2, out_features, in_features]
    Bias: tl.tensor,
    Y: tl.tensor_descriptor,  # [rows, out_features]
    rows: tl.tensor, out_features: tl.tensor, in_features: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, PROGRAMS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute what `_many_rows` does, with the same bits. Past the ends, descriptors read zeros and write nothing.

    Up to PROGRAMS programs take the tiles in turn, so that each fetches its next tile while it stores the last.
    """
    tile_outputs: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tiles_m = tl.cdiv(rows, BLOCK_M)
    tiles_n = tl.cdiv(out_features, tile_outputs)
    join(PDL)
    # The store counts the tiles by itself. Sharing the loads' count would tie it to a stage of their pipeline.
    stored_tile = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, PROGRAMS, flatten=True):
        tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n)
        product = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(tl.cdiv(in_features, BLOCK_K)):
            x = X.load([tile_m * BLOCK_M, step * BLOCK_K])
            if GATED:
                weight = Weight.load([0, tile_n * tile_outputs, step * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
            else:
                weight = Weight.load([tile_n * tile_outputs, step * BLOCK_K])
            product = tl.dot(x, weight.T, product)

        stored_tile += PROGRAMS
        tile_m, tile_n = locate_tile(stored_tile, tiles_m, tiles_n)
        if Bias is not None:
            index_n = tl.arange(0, BLOCK_N)
            output = tl.minimum(tile_n * tile_outputs + index_n % tile_outputs, out_features - 1)
            product += tl.load(Bias + output + index_n // tile_outputs * out_features).to(tl.float32)[None, :]
        y = product.to(Y.dtype)
        if GATED:
            gate, up = tl.split(y.reshape(BLOCK_M, 2, tile_outputs).permute(0, 2, 1))
            y = activate_and_mul(gate, up, ACTIVATION).to(Y.dtype)
        Y.store([tile_m * BLOCK_M, tile_n * tile_outputs], y)


def many_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tiles: sizes.ManyRowsTiles, activation: str = "silu"
) -> Tensor:
    """Return the projection `[T, N]` of `x[T, K]`, or if `gated`, `[T, N / 2]`.

    All the tensors are contiguous and 16-bit, and each row of the operands and the result begins at 16 whole bytes.
    """
    rows = len(x)
    weight_rows, in_features = weight.shape
    out_features = weight_rows // 2 if gated else weight_rows
    tile_outputs = tiles.block_n // 2 if gated else tiles.block_n
    y = x.new_empty(rows, out_features)
    if gated:
        halves = weight.view(2, out_features, in_features)
        weight_tiles = TensorDescriptor.from_tensor(halves, [2, tile_outputs, tiles.block_k])
    else:
        weight_tiles = TensorDescriptor.from_tensor(weight, [tile_outputs, tiles.block_k])
    x_tiles = TensorDescriptor.from_tensor(x, [tiles.block_m, tiles.block_k])
    y_tiles = TensorDescriptor.from_tensor(y, [tiles.block_m, tile_outputs])
    num_tiles = ceil_div(rows, tiles.block_m) * ceil_div(out_features, tile_outputs)
    programs = multiprocessors(x.device)
    launch(
        _many_rows_by_descriptors, (min(num_tiles, programs),),
        x_tiles, weight_tiles, bias, y_tiles, rows, out_features, in_features,
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, BLOCK_K=tiles.block_k,
        GATED=gated, ACTIVATION=activation, PROGRAMS=programs, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
