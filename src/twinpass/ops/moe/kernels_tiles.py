"""What the grouped products share: finding a program's rows, and its loop over the depth."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from . import sizes


@triton.jit
def find_rows(Offsets: tl.tensor, tile: tl.tensor, E: tl.constexpr, BM: tl.constexpr) -> tuple:
    """The expert of a tile, its first row and the end of that expert's rows. Past the last tile, all are 0."""
    e = tl.arange(0, triton.next_power_of_2(E))
    starts, ends = tl.load(Offsets + e, e < E, 0), tl.load(Offsets + e + 1, e < E, 0)
    tiles = tl.cdiv(ends - starts, BM)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (within >= 0) & (within < tiles)
    expert, first = tl.sum(tl.where(own, e, 0)), tl.sum(tl.where(own, starts + within * BM, 0))
    return expert.to(tl.int64), first, tl.sum(tl.where(own, ends, 0))


@triton.jit
def tile_rows(Order: tl.tensor, first: tl.tensor, end: tl.tensor, BM: tl.constexpr) -> tuple:
    """The rows, their pairs and which of them exist, each `[BM, 1]`. The rest repeat the last: loads need no mask."""
    row = first + tl.arange(0, BM)
    own = tl.minimum(row, end - 1)
    return own.to(tl.int64)[:, None], tl.load(Order + own).to(tl.int64)[:, None], (row < end)[:, None]


@triton.jit
def load_shares(Shares: tl.tensor, Order: tl.tensor, first: tl.tensor, end: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """The routing weights `[BM, 1]`. The addresses are flat, or a thread would load one for each of its columns."""
    return tl.load(Shares + tl.load(Order + tl.minimum(first + tl.arange(0, BM), end - 1))).to(tl.float32)[:, None]


@triton.jit
def below(i: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`i < SIZE`, which the compiler drops where blocks divide the size."""
    return (i < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def accumulate(acc: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if left.dtype == tl.float32:
        # Each block is summed apart, or errors would grow along the depth. A plain addition would be folded back in.
        acc = tl.fma(tl.dot(left, right.to(tl.float32), input_precision="ieee"), 1.0, acc)
    else:
        acc = tl.dot(left, right.to(left.dtype), acc)
    return acc


@triton.jit
def product(
    acc: tl.tensor, Rows: tl.tensor, Weight: tl.tensor, expert: tl.tensor, n: tl.tensor, wanted: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, TRANSPOSED: tl.constexpr, Keep: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Adds the rows at `Rows[BM, 1]` times the columns `n[1, BN]` of `[E, N, K]` (TRANSPOSED: `[E, K, N]`)."""
    k = tl.arange(0, BK)
    xs = Rows + k[None, :]
    weights = Weight + expert * (N * K) + (k[:, None] * N + n if TRANSPOSED else n * K + k[:, None])
    for at in range(0, K, BK):
        inside = below(at + k, K, BK)
        x = tl.load(xs, inside[None, :], 0.0)
        if Keep is not None:
            x = tl.where(tl.load(Keep + at + k[None, :], inside[None, :], False), x, tl.zeros_like(x))
        acc = accumulate(acc, x, tl.load(weights, inside[:, None] & wanted, 0.0))
        xs += BK
        weights += BK * N if TRANSPOSED else BK
    return acc


@triton.jit
def adapted(
    Z: tl.tensor, Factor: tl.tensor, Keep: tl.tensor, row: tl.tensor, token: tl.tensor, expert: tl.tensor, n: tl.tensor,
    wanted: tl.tensor, N: tl.constexpr, R: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The adapter's share of a product, with which the accumulator starts."""
    acc = tl.zeros([row.shape[0], n.shape[1]], tl.float32)
    if Z is not None:
        acc = product(acc, Z + row * R, Factor, expert, n, wanted, N, R, 16, TRANSPOSED)
        if Keep is not None:
            acc = tl.where(tl.load(Keep + token * N + n, wanted, False), acc, 0.0)
    return acc


def crowd(order: Tensor, offsets: Tensor, k: int) -> int:
    return sizes.crowd(order.shape[0] // k, k, int(offsets.shape[0]) - 1)


def grouped(
    order: Tensor, offsets: Tensor, k: int, columns: int, tile: sizes.Tile
) -> tuple[tuple[int], dict[str, int | None]]:
    """The grid, which suffices for any routing, and the constants of every grouped product."""
    pairs, experts = order.shape[0], int(offsets.shape[0]) - 1
    tiles = pairs // tile.rows + experts if pairs > experts else pairs
    return (tiles * ceil_div(columns, tile.columns),), {
        **{"E": experts, "TOPK": k, "BM": tile.rows, "BN": tile.columns, "BK": tile.depth},
        **{"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers},
    }


def rank(z: Tensor | None) -> int:
    return 0 if z is None else int(z.shape[1])
