"""What the grouped products share: finding a program's rows, its loop over the depth, and the grid.

A pair is a token with one of its TOPK experts, and the rows are the pairs sorted by expert. Each expert's rows are cut
into tiles of BLOCK_M, so that a tile has one expert. A program computes BLOCK_N columns of one tile, and takes BLOCK_K
of the product's depth at a time. If an expert's last tile has at most TAIL_M rows, its programs run the same code with
TAIL_M for BLOCK_M. That costs far less than a full tile and gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..quantized.kernels_tiles import finish_product
from ..runtime.backend import ceil_div
from . import sizes
from .kernels_activation import activate


class SortedPairs(NamedTuple):
    """The pairs sorted by expert. A launcher takes the three fields as three arguments, in this order."""

    order: Tensor  # int32 [T * k]: the pair of each row
    offsets: Tensor  # int32 [E + 1]: expert e has the rows from `offsets[e]` up to `offsets[e + 1]`
    k: int  # the experts of each token


@triton.jit
def find_tile(Offsets: tl.tensor, tile: tl.tensor, E: tl.constexpr, BLOCK_M: tl.constexpr) -> tuple:
    """Return a tile's expert, its first row and the end of that expert's rows. Past the last tile, all three are 0."""
    experts = tl.arange(0, triton.next_power_of_2(E))
    starts = tl.load(Offsets + experts, experts < E, other=0)
    ends = tl.load(Offsets + experts + 1, experts < E, other=0)
    tile_counts = tl.cdiv(ends - starts, BLOCK_M)
    tile_in_expert = tile - (tl.cumsum(tile_counts, 0) - tile_counts)
    has_tile = (tile_in_expert >= 0) & (tile_in_expert < tile_counts)  # true of one expert at most
    expert = tl.sum(tl.where(has_tile, experts, 0))
    first_row = tl.sum(tl.where(has_tile, starts + tile_in_expert * BLOCK_M, 0))
    return expert.to(tl.int64), first_row, tl.sum(tl.where(has_tile, ends, 0))


@triton.jit
def tile_rows(Order: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, BLOCK_M: tl.constexpr) -> tuple:
    """Return a tile's rows, their pairs and the mask of the rows that exist, each `[BLOCK_M, 1]`.

    Rows past the end repeat the last one, so that only stores need the mask.
    """
    unclamped_row = first_row + tl.arange(0, BLOCK_M)
    flat_row = tl.minimum(unclamped_row, end_row - 1)
    row = flat_row.to(tl.int64)[:, None]
    pair = tl.load(Order + flat_row).to(tl.int64)[:, None]
    return row, pair, (unclamped_row < end_row)[:, None]


@triton.jit
def load_routing_weights(
    TopkWeights: tl.tensor, Order: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Load the routing weights of a tile's rows, as a column `[BLOCK_M, 1]` in fp32.

    The pointers are flat. Otherwise a thread would load a weight once for each of its columns.
    """
    pair = tl.load(Order + tl.minimum(first_row + tl.arange(0, BLOCK_M), end_row - 1))
    return tl.load(TopkWeights + pair).to(tl.float32)[:, None]


@triton.jit
def in_bounds(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the mask `index < SIZE`, in a form that the compiler drops if BLOCK divides SIZE."""
    return (index < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def accumulate(acc: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return `acc + left @ right`, with `right` converted to the dtype of `left`. fp32 is never rounded to TF32."""
    if left.dtype == tl.float32:
        # Each block is summed apart, or errors would grow along the depth. A plain addition would be folded back in.
        acc = tl.fma(tl.dot(left, right.to(tl.float32), input_precision="ieee"), 1.0, acc)
    else:
        acc = tl.dot(left, right.to(left.dtype), acc)
    return acc


@triton.jit
def add_product(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N]
    Rows: tl.tensor,  # [BLOCK_M, 1]: where each row of K values starts
    Weight: tl.tensor, expert: tl.tensor,  # [E, N, K], or if TRANSPOSED, [E, K, N]
    column: tl.tensor, column_mask: tl.tensor,  # [1, BLOCK_N], of the N outputs
    N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
    KeepRows: tl.tensor = None,  # [BLOCK_M, 1]: where each row's dropout mask starts
) -> tl.tensor:  # fmt: skip
    """Return `acc` plus the product of the rows with these columns of the expert's weight."""
    k = tl.arange(0, BLOCK_K)
    RowsTile = Rows + k[None, :]
    WeightTile = Weight + expert * (N * K) + (k[:, None] * N + column if TRANSPOSED else column * K + k[:, None])
    for first_k in range(0, K, BLOCK_K):
        k_mask = in_bounds(first_k + k, K, BLOCK_K)
        x = tl.load(RowsTile, k_mask[None, :], other=0.0)
        if KeepRows is not None:
            keep = tl.load(KeepRows + first_k + k[None, :], k_mask[None, :], other=False)
            x = tl.where(keep, x, tl.zeros_like(x))
        weight = tl.load(WeightTile, k_mask[:, None] & column_mask, other=0.0)
        acc = accumulate(acc, x, weight)
        if KeepRows is not None:
            acc = finish_product(acc)
        RowsTile += BLOCK_K
        WeightTile += BLOCK_K * N if TRANSPOSED else BLOCK_K
    return acc


@triton.jit
def lora_expand(
    Shrunk: tl.tensor,  # [rows, R], or None
    Factor: tl.tensor,  # [E, N, R], or if TRANSPOSED, [E, R, N]
    Keep: tl.tensor,  # [T, N], or None
    row: tl.tensor, token: tl.tensor, expert: tl.tensor, column: tl.tensor, column_mask: tl.tensor,
    N: tl.constexpr, R: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the adapter's term of a tile, from which the accumulator starts, or zeros if there is no adapter.

    `Keep` masks the result. The backward pass needs that, where the result is the gradient of a dropped-out input.
    """
    acc = tl.zeros([row.shape[0], column.shape[1]], tl.float32)
    if Shrunk is not None:
        Rows = Shrunk + row * R
        acc = add_product(acc, Rows, Factor, expert, column, column_mask, N, K=R, BLOCK_K=16, TRANSPOSED=TRANSPOSED)
        if Keep is not None:
            acc = tl.where(tl.load(Keep + token * N + column, column_mask, other=False), acc, 0.0)
    return acc


@triton.jit
def gate_up_columns(
    block: tl.tensor, tile_column: tl.tensor, INNER: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple:
    """Return which of the 2 * INNER outputs of gate and up lie in these columns of a block, and which of them exist.

    Gate and up alternate in a tile's columns, so that one thread holds both of a channel. If INTERLEAVED, they also
    alternate in the weight.
    """
    if INTERLEAVED:
        column = block * BLOCK_N + tile_column
        column_mask = in_bounds(column, 2 * INNER, BLOCK_N)
    else:
        channel = block * (BLOCK_N // 2) + tile_column // 2
        column = channel + tile_column % 2 * INNER
        column_mask = in_bounds(channel, INNER, BLOCK_N // 2)
    return column, column_mask


@triton.jit
def store_activations(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N], in the order of `gate_up_columns`
    routing_weights: tl.tensor,  # [BLOCK_M, 1]
    Activations: tl.tensor, Projected: tl.tensor,  # [rows, INNER], and [rows, 2 * INNER] or None
    row: tl.tensor, row_mask: tl.tensor, block: tl.tensor,
    INNER: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Round a tile of gate and up, and store their activation times the routing weight."""
    CHANNELS: tl.constexpr = BLOCK_N // 2
    gate, up = tl.split(tl.reshape(acc.to(Activations.dtype.element_ty), [acc.shape[0], CHANNELS, 2]))
    channel = block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    mask = row_mask & in_bounds(channel, INNER, CHANNELS)
    if Projected is not None:
        tl.store(Projected + row * (2 * INNER) + channel, gate, mask)
        tl.store(Projected + row * (2 * INNER) + INNER + channel, up, mask)
    tl.store(Activations + row * INNER + channel, activate(gate, up, ALPHA, LIMIT) * routing_weights, mask)


def expert_load(order: Tensor, offsets: Tensor, k: int) -> int:
    """Return the load by which `sizes` chooses tiles. It follows from shapes, so nothing waits for the device."""
    return sizes.expert_load(order.shape[0] // k, k, count_experts(offsets))


def count_experts(offsets: Tensor) -> int:
    """Return E for `offsets[E + 1]`."""
    return int(offsets.shape[0]) - 1


def lora_rank(shrunk: Tensor | None) -> int:
    """Return r for `shrunk[rows, r]`, or 0 if there is no adapter."""
    return 0 if shrunk is None else int(shrunk.shape[1])


def max_tiles(order: Tensor, offsets: Tensor, tile_rows: int) -> int:
    """Return a number of tiles that suffices for any routing, which the host does not know.

    Each expert may end in a partly filled tile, and no tile is empty.
    """
    rows = order.shape[0]
    experts = count_experts(offsets)
    return rows // tile_rows + experts if rows > experts else rows


def grouped_grid(order: Tensor, offsets: Tensor, columns: int, tile: sizes.MoETile) -> tuple[int]:
    """Return the grid of a grouped product with these columns. Spare programs return at once."""
    return (max_tiles(order, offsets, tile.rows) * ceil_div(columns, tile.columns),)


def grouped_options(offsets: Tensor, k: int, tile: sizes.MoETile) -> dict[str, int | None]:
    """Return the constants and the launch options that every grouped product takes."""
    return {
        "E": count_experts(offsets),
        "TOPK": k,
        "BLOCK_M": tile.rows,
        "BLOCK_N": tile.columns,
        "BLOCK_K": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
    }
