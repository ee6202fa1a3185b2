"""The token shift's kernels, which read the input once for all mixes.

A program takes a tile of BR rows and BC channels, and the grid is `(ceil(T / BR) * ceil(C / BC),)`. A kernel has six
pointers for the mixes and six for their results, of which it uses the first MIXES.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from ..wkv7.batch import StateBatch
from ..wkv7.kernels_tiles import SEQUENCE_COLUMNS, SEQUENCE_FRESH, SEQUENCE_SLOT, SEQUENCE_TOKENS
from . import MAX_MIXES


class ShiftTile(NamedTuple):
    """The part of `[T, C]` that one program takes."""

    rows: int
    channels: int


FORWARD_TILE = ShiftTile(rows=4, channels=256)
BACKWARD_TILE = ShiftTile(rows=32, channels=64)  # taller, since each tile of rows leaves partial sums for the mixes


@triton.jit
def _locate_tile(C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the number of this program's tile of rows, its rows `[BR, 1]` and its channels `[1, BC]`."""
    row_tile = (tl.program_id(0) // tl.cdiv(C, BC)).to(tl.int64)
    channel_tile = tl.program_id(0) % tl.cdiv(C, BC)
    row = row_tile * BR + tl.arange(0, BR)[:, None]
    channel = channel_tile * BC + tl.arange(0, BC)[None, :]
    return row_tile, row, channel


@triton.jit(do_not_specialize=["tokens"])
def _shift_forward(
    X: tl.tensor,  # [tokens, C]
    Firsts: tl.tensor, Sequences: tl.tensor,  # the batch's tables
    States: tl.tensor,  # [slots, C], updated in place, or None
    Mix0: tl.tensor, Mix1: tl.tensor, Mix2: tl.tensor, Mix3: tl.tensor, Mix4: tl.tensor, Mix5: tl.tensor,  # [C]
    Y0: tl.tensor, Y1: tl.tensor, Y2: tl.tensor, Y3: tl.tensor, Y4: tl.tensor, Y5: tl.tensor,  # [tokens, C], written
    tokens: tl.tensor,
    C: tl.constexpr, MIXES: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of `x + (previous - x) * mix` for each mix.

    The program that has a sequence's first row both reads the sequence's slot and writes its last row there, so no
    other program can overwrite the slot too early.
    """
    _, row, channel = _locate_tile(C, BR, BC)
    offsets = row * C + channel
    mask = (row < tokens) & (channel < C)
    mixes = ()  # type: tuple
    join(PDL)
    for i in tl.static_range(MIXES):
        mixes += (tl.load((Mix0, Mix1, Mix2, Mix3, Mix4, Mix5)[i] + channel, mask, 0.0).to(tl.float32),)
    sequence = tl.load(Firsts + row, row < tokens, -1)  # the one that begins at this row, or -1
    x = tl.load(X + offsets, mask, 0.0).to(tl.float32)
    previous = tl.where(sequence < 0, tl.load(X + offsets - C, mask & (row > 0), 0.0).to(tl.float32), 0.0)
    if States is not None:
        entry = Sequences + sequence * SEQUENCE_COLUMNS
        is_first = sequence >= 0
        state_pointers = States + tl.load(entry + SEQUENCE_SLOT, is_first, 0).to(tl.int64) * C + channel
        rows_to_last = tl.load(entry + SEQUENCE_TOKENS, is_first, 1).to(tl.int64) - 1
        last_x = tl.load(X + offsets + rows_to_last * C, mask & is_first, 0.0)
        has_state = tl.load(entry + SEQUENCE_FRESH, is_first, 1) == 0
        previous += tl.load(state_pointers, mask & has_state, 0.0).to(tl.float32)
        tl.debug_barrier()  # every thread has read the slot before any overwrites it
        tl.store(state_pointers, last_x, mask & is_first)
    for i in tl.static_range(MIXES):
        tl.store((Y0, Y1, Y2, Y3, Y4, Y5)[i] + offsets, x + (previous - x) * mixes[i], mask)


@triton.jit(do_not_specialize=["tokens"])
def _shift_backward(
    X: tl.tensor,  # [tokens, C]
    Firsts: tl.tensor,  # the batch's table
    DX: tl.tensor,  # [tokens, C], written
    PartialDMixes: tl.tensor,  # [ceil(tokens / BR), MIXES, C], written
    Mix0: tl.tensor, Mix1: tl.tensor, Mix2: tl.tensor, Mix3: tl.tensor, Mix4: tl.tensor, Mix5: tl.tensor,  # [C]
    DY0: tl.tensor, DY1: tl.tensor, DY2: tl.tensor, DY3: tl.tensor, DY4: tl.tensor, DY5: tl.tensor,  # [tokens, C]
    tokens: tl.tensor,
    C: tl.constexpr, MIXES: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of dx, and the tile's partial sums of the mixes' gradients.

    A token is used by its row of each result and by the next row, so `dx = sum(dy + (next_dy - dy) * mix)` over the
    mixes, and `dmix = sum(dy * (previous - x))` over the tokens.
    """
    row_tile, row, channel = _locate_tile(C, BR, BC)
    offsets = row * C + channel
    mask = (row < tokens) & (channel < C)
    partial_dmixes = ()  # type: tuple
    join(PDL)
    has_previous = mask & (tl.load(Firsts + row, row < tokens, 0) < 0)
    has_next = mask & (tl.load(Firsts + row + 1, row + 1 < tokens, 0) < 0)
    previous = tl.load(X + offsets - C, has_previous, 0.0).to(tl.float32)
    difference = previous - tl.load(X + offsets, mask, 0.0).to(tl.float32)
    dx = tl.zeros([BR, BC], tl.float32)
    for i in tl.static_range(MIXES):
        dy_pointers = (DY0, DY1, DY2, DY3, DY4, DY5)[i] + offsets
        mix = tl.load((Mix0, Mix1, Mix2, Mix3, Mix4, Mix5)[i] + channel, mask, 0.0)
        dy = tl.load(dy_pointers, mask, 0.0).to(tl.float32)
        next_dy = tl.load(dy_pointers + C, has_next, 0.0).to(tl.float32)
        dx += dy + (next_dy - dy) * mix.to(tl.float32)
        partial_dmixes += (tl.sum(dy * difference, 0, keep_dims=True),)
    tl.store(DX + offsets, dx, mask)
    for i in tl.static_range(MIXES):
        tl.store(PartialDMixes + (row_tile * MIXES + i) * C + channel, partial_dmixes[i], channel < C)


def _padded(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return a tensor for each of a kernel's six pointers. The unused ones repeat the first."""
    return [*tensors] + [tensors[0]] * (MAX_MIXES - len(tensors))


def forward(h: Tensor, mixes: Sequence[Tensor], batch: StateBatch, states: Tensor | None) -> list[Tensor]:
    """Return a result `[T, C]` for each `mix[C]`, and update `states[slots, C]` if given. All are contiguous."""
    tokens, channels = h.shape
    tile = FORWARD_TILE
    outputs = [torch.empty_like(h) for _ in mixes]
    grid = (ceil_div(tokens, tile.rows) * ceil_div(channels, tile.channels),)
    launch(
        _shift_forward, grid, h, batch.firsts, batch.sequences, states, *_padded(mixes), *_padded(outputs), tokens,
        C=channels, MIXES=len(mixes), BR=tile.rows, BC=tile.channels,
    )  # fmt: skip
    return outputs


def backward(
    grad_outputs: Sequence[Tensor], h: Tensor, mixes: Sequence[Tensor], firsts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `h[T, C]` and of the mixes, `[mixes, C]`, given that of each result `[T, C]`."""
    tokens, channels = h.shape
    tile = BACKWARD_TILE
    row_tiles = ceil_div(tokens, tile.rows)
    dh = torch.empty_like(h)
    partial_dmixes = h.new_empty(row_tiles, len(mixes), channels, dtype=torch.float32)
    grid = (row_tiles * ceil_div(channels, tile.channels),)
    launch(
        _shift_backward, grid, h, firsts, dh, partial_dmixes, *_padded(mixes), *_padded(grad_outputs), tokens,
        C=channels, MIXES=len(mixes), BR=tile.rows, BC=tile.channels,
    )  # fmt: skip
    return dh, partial_dmixes.sum(0).to(torch.promote_types(h.dtype, mixes[0].dtype))
