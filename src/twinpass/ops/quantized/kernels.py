"""Dequantising a whole weight, for products of so many rows that decoding it once is fastest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes
from .kernels_tiles import layout_constants, load_tile
from .weight import QuantizedWeight


@triton.jit
def _dequantize(
    Out: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor, rows: tl.tensor,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Decode a tile of the weight into `Out[rows, COLUMNS]`. The grid goes through the tiles in the order of memory."""
    column_tiles: tl.constexpr = (COLUMNS + BLOCK_K - 1) // BLOCK_K
    row = (tl.program_id(0) // column_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    first_column = tl.program_id(0) % column_tiles * BLOCK_K
    join(PDL)
    tile = load_tile(
        Codes, Scales, Zeros, tl.minimum(row, rows - 1), first_column,
        FORMAT, COLUMNS, GROUP_SIZE, BLOCK_K, Out.dtype.element_ty,
    )  # fmt: skip
    column = first_column + tl.arange(0, BLOCK_K)[None, :]
    tl.store(Out + row[:, None] * COLUMNS + column, tile, (row[:, None] < rows) & (column < COLUMNS))


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Return the floats of a contiguous weight that has no input order."""
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    rows = weight.shape[:-1].numel()
    tiles = sizes.dequantize(weight.columns)
    launch(
        _dequantize, (ceil_div(rows, tiles.block_n) * ceil_div(weight.columns, tiles.block_k),),
        out, weight.codes, weight.scales, weight.zeros, rows,
        **layout_constants(weight), BLOCK_N=tiles.block_n, BLOCK_K=tiles.block_k, num_warps=tiles.warps,
    )  # fmt: skip
    return out
