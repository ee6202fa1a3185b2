"""What the mHC kernels share: loading and mixing tiles of the streams.

In all these kernels the streams are `[T, N, C]`, and a token has `M = N * (N + 2)` coefficients. A program holds the
streams as a tuple of N tiles `[BLOCK_T, BLOCK_C]`, so that mixing them moves nothing between threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from .sizes import MHCTile


@triton.jit
def add_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `acc + left @ right`. PRECISION is "native" for 16-bit operands, or an `input_precision` for fp32."""
    if PRECISION == "native":
        acc = tl.dot(left, right, acc)
    else:
        acc = tl.dot(left.to(tl.float32), right.to(tl.float32), acc, input_precision=PRECISION)
    return acc


@triton.jit
def load_tiles(Pointers: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    """Load COUNT tiles that lie STRIDE elements apart, in fp32."""
    tiles = ()  # type: tuple
    for i in tl.static_range(COUNT):
        tiles += (tl.load(Pointers + i * STRIDE, mask, other=0.0).to(tl.float32),)
    return tiles


@triton.jit
def load_coefficient(Pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load one coefficient for each token, as a column `[BLOCK_T, 1]` in fp32.

    The pointers must be flat, `[BLOCK_T]`. Otherwise a thread would load the coefficient once for each of its columns.
    """
    return tl.load(Pointers, mask, other=0.0).to(tl.float32)[:, None]


@triton.jit
def load_coefficients(Pointers: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    """Load COUNT coefficients for each token, STRIDE elements apart, as a tuple of columns `[BLOCK_T, 1]`."""
    coefficients = ()  # type: tuple
    for i in tl.static_range(COUNT):
        coefficients += (load_coefficient(Pointers + i * STRIDE, mask),)
    return coefficients


@triton.jit
def add_weighted(total: tl.tensor, coefficients: tl.tuple, tiles: tl.tuple, FIRST: tl.constexpr = 0) -> tl.tensor:
    """Return `total + sum_i coefficients[FIRST + i] * tiles[i]`."""
    for i in tl.static_range(len(tiles)):
        total += coefficients[FIRST + i] * tiles[i]
    return total


@triton.jit
def tile_from_the_end(tokens: tl.tensor, C: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr) -> tuple:
    """Return this program's tokens `[BLOCK_T]`, its columns `[1, BLOCK_C]` and their mask, counting from the last tile.

    Successive kernels take turns in direction, so that each starts on the tokens that the one before left in L2.
    """
    column_blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    token = (tile // column_blocks).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    column = tile % column_blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    mask = (token[:, None] < tokens) & (column < C)
    return token, column, mask


def streams_shape(x: Tensor) -> tuple[int, int, int]:
    """Return T, N and C of the streams. Under torch.compile N and C become constants, and T stays symbolic."""
    return x.shape[0], int(x.shape[1]), int(x.shape[2])


def count_tiles(tokens: int, width: int, tile: MHCTile) -> int:
    """Return how many tiles cover `[tokens, width]`."""
    return ceil_div(tokens, tile.tokens) * ceil_div(width, tile.columns)


def backward_precision(x: Tensor, phi: Tensor) -> str:
    """Return the precision of `add_dot` in products with the gradient of the projection.

    Beside bf16 operands that gradient may be rounded to bf16. It would not fit the range of fp16.
    """
    if x.itemsize == 4:
        return "ieee"
    if x.dtype == phi.dtype == torch.bfloat16:
        return "native"
    return "tf32x3"
