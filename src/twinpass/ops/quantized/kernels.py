"""Dequantising a whole weight, for products of so many rows that decoding it once is fastest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from .kernels_tiles import layout_constants, load_tile
from .weight import QuantizedWeight


@triton.jit
def _dequantize(
    Out: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor, rows: tl.tensor,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Decode a tile of the weight into `Out[rows, COLUMNS]`."""
    row = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), rows - 1).to(tl.int64)
    first_column = tl.program_id(1) * BLOCK_K
    join(PDL)
    tile = load_tile(
        Codes, Scales, Zeros, row, first_column, FORMAT, COLUMNS, GROUP_SIZE, BLOCK_K, Out.dtype.element_ty
    )
    column = first_column + tl.arange(0, BLOCK_K)[None, :]
    tl.store(Out + row[:, None] * COLUMNS + column, tile, column < COLUMNS)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Return the floats of a contiguous weight that has no input order."""
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    rows = weight.shape[:-1].numel()
    launch(
        _dequantize, (ceil_div(rows, 32), ceil_div(weight.columns, 128)),
        out, weight.codes, weight.scales, weight.zeros, rows, **layout_constants(weight), BLOCK_N=32, BLOCK_K=128,
    )  # fmt: skip
    return out
