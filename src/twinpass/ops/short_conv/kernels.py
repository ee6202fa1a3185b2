"""The kernels of the short convolution. A program takes a tile of rows, whichever sequences they belong to."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gated_delta.batch import DeltaBatch
from ..gated_delta.kernels_tiles import SEQUENCE_COLUMNS, SEQUENCE_EARLIER, SEQUENCE_SLOT, SEQUENCE_TOKENS
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch

TILE = (8, 256)  # tokens and channels
BACKWARD_TILE = (64, 64)  # Each tile writes a share of the weight's gradient, so it has more tokens.


@triton.jit
def _tile(C: tl.constexpr, ROWS: tl.constexpr, BC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's rows `[ROWS, 1]` and channels `[1, BC]`."""
    TILES: tl.constexpr = (C + BC - 1) // BC
    row = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, tl.program_id(0) % TILES * BC + tl.arange(0, BC)[None, :]


@triton.jit
def _tap(Weight: tl.tensor, channel: tl.tensor, back: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Return in fp32 the weights of the token that is `back` before the output's."""
    return tl.load(Weight + channel * WIDTH + (WIDTH - 1 - back), channel < C, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _short_conv(
    X: tl.tensor,  # [T, C]
    Weight: tl.tensor,  # [C, WIDTH]
    ConvState: tl.tensor,  # [slots, WIDTH, C], or None
    Owners: tl.tensor, Sequences: tl.tensor,  # the batch's tables
    Out: tl.tensor,  # [T, C], written
    tokens: tl.tensor, stride: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the result. A sequence's only token is stored in its slot too, in the row that none reads."""
    row, channel = _tile(C, ROWS, BC)
    mask = (row < tokens) & (channel < C)
    join(PDL)
    entry = Sequences + tl.load(Owners + row, row < tokens, 0) * SEQUENCE_COLUMNS
    new_before = row.to(tl.int32) - tl.load(entry)  # tokens of the sequence that come before this one in X
    position = new_before
    if ConvState is not None:
        position += tl.load(entry + SEQUENCE_EARLIER)
        slot_rows = ConvState + tl.load(entry + SEQUENCE_SLOT).to(tl.int64) * WIDTH * C
    x = tl.load(X + row * stride + channel, mask, 0.0)
    total = tl.zeros([ROWS, BC], tl.float32)
    for back in tl.static_range(WIDTH):
        source = X + (row - back) * stride
        if ConvState is not None:
            source = tl.where(new_before >= back, source, slot_rows + (position + WIDTH - back) % WIDTH * C)
        before = x if back == 0 else tl.load(source + channel, mask & (position >= back), 0.0)
        total = tl.fma(before.to(tl.float32), tl.broadcast_to(_tap(Weight, channel, back, C, WIDTH), ROWS, BC), total)
    tl.store(Out + row * C + channel, total * tl.sigmoid(total), mask)
    if ConvState is not None:
        tl.store(slot_rows + position % WIDTH * C + channel, x, mask & (tl.load(entry + SEQUENCE_TOKENS) == 1))


@triton.jit
def _short_conv_keep_inputs(
    X: tl.tensor,  # [T, C]
    ConvState: tl.tensor,  # [slots, WIDTH, C], written
    Sequences: tl.tensor,  # the batch's table
    stride: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Store the last inputs of a sequence that has several new ones. The grid is `(prompts, C / BC)`."""
    channel = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    back = tl.arange(0, ROWS)[:, None] + 1  # tokens from the sequence's end
    entry = Sequences + tl.program_id(0) * SEQUENCE_COLUMNS
    join(PDL)
    tokens = tl.load(entry + SEQUENCE_TOKENS)
    if tokens > 1:
        mask = (back <= tl.minimum(tokens, WIDTH)) & (channel < C)
        row = tl.load(entry).to(tl.int64) + tokens - back
        position = tl.load(entry + SEQUENCE_EARLIER) + tokens - back
        slot_row = tl.load(entry + SEQUENCE_SLOT).to(tl.int64) * WIDTH + position % WIDTH
        tl.store(ConvState + slot_row * C + channel, tl.load(X + row * stride + channel, mask), mask)


def forward(x: Tensor, weight: Tensor, batch: DeltaBatch, conv_state: Tensor | None) -> Tensor:
    """Return the result of `short_conv`, and update `conv_state` if it is given."""
    tokens, channels = x.shape
    width = weight.shape[1]
    output = x.new_empty(x.shape)
    rows, tile_channels = TILE
    launch(
        _short_conv, (ceil_div(tokens, rows) * ceil_div(channels, tile_channels),), x, weight, conv_state,
        batch.owners, batch.sequences, output, tokens, x.stride(0),
        C=channels, WIDTH=width, ROWS=rows, BC=tile_channels,
    )  # fmt: skip
    if conv_state is not None:
        launch(
            _short_conv_keep_inputs, (batch.prompts, ceil_div(channels, 1024)), x, conv_state, batch.sequences,
            x.stride(0), C=channels, WIDTH=width, ROWS=next_pow2(width), BC=1024,
        )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _short_conv_activation_backward(
    X: tl.tensor,  # [T, C]
    Weight: tl.tensor,  # [C, WIDTH]
    DOut: tl.tensor,  # [T, C]
    Owners: tl.tensor, Sequences: tl.tensor,  # the batch's tables
    DTotal: tl.tensor,  # [T, C], written: the gradient of SiLU's input
    DWeights: tl.tensor,  # [T / ROWS, WIDTH, C], written unless None: each tile's share of the weight's gradient
    tokens: tl.tensor, stride: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a tile of the convolution again, and take the gradient through SiLU and to the weight."""
    row, channel = _tile(C, ROWS, BC)
    mask = (row < tokens) & (channel < C)
    join(PDL)
    position = row.to(tl.int32) - tl.load(Sequences + tl.load(Owners + row, row < tokens, 0) * SEQUENCE_COLUMNS)
    doutput = tl.load(DOut + row * C + channel, mask, 0.0).to(tl.float32)
    total = tl.zeros([ROWS, BC], tl.float32)
    for back in tl.static_range(WIDTH):
        before = tl.load(X + (row - back) * stride + channel, mask & (position >= back), 0.0)
        total += before.to(tl.float32) * _tap(Weight, channel, back, C, WIDTH)
    sigmoid = tl.sigmoid(total)
    dtotal = doutput * sigmoid * (1.0 + total * (1.0 - sigmoid))
    if DWeights is not None:
        share = DWeights + (tl.program_id(0) // tl.cdiv(C, BC)).to(tl.int64) * WIDTH * C + channel
        for back in tl.static_range(WIDTH):
            before = tl.load(X + (row - back) * stride + channel, mask & (position >= back), 0.0)
            tl.store(share + (WIDTH - 1 - back) * C, tl.sum(dtotal * before, 0, keep_dims=True), channel < C)
    tl.store(DTotal + row * C + channel, dtotal, mask)


@triton.jit(do_not_specialize=["tokens"])
def _short_conv_input_backward(
    DTotal: tl.tensor,  # [T, C]
    Weight: tl.tensor,  # [C, WIDTH]
    Owners: tl.tensor, Sequences: tl.tensor,  # the batch's tables
    DX: tl.tensor,  # [T, C], written
    tokens: tl.tensor,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the input's gradient, which is the same convolution backward in time."""
    row, channel = _tile(C, ROWS, BC)
    mask = (row < tokens) & (channel < C)
    join(PDL)
    entry = Sequences + tl.load(Owners + row, row < tokens, 0) * SEQUENCE_COLUMNS
    remaining = tl.load(entry) + tl.load(entry + SEQUENCE_TOKENS) - row.to(tl.int32)
    dx = tl.zeros([ROWS, BC], tl.float32)
    for ahead in tl.static_range(WIDTH):
        dtotal = tl.load(DTotal + (row + ahead) * C + channel, mask & (remaining > ahead), 0.0)
        dx += dtotal.to(tl.float32) * _tap(Weight, channel, ahead, C, WIDTH)
    tl.store(DX + row * C + channel, dx, mask)


def backward(
    x: Tensor, weight: Tensor, batch: DeltaBatch, doutput: Tensor, is_frozen: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of x, and that of the weight unless it is frozen."""
    tokens, channels = x.shape
    width = weight.shape[1]
    dtotal = x.new_empty(x.shape)
    dx = x.new_empty(x.shape)
    rows, tile_channels = BACKWARD_TILE
    shares = None if is_frozen else x.new_empty(ceil_div(tokens, rows), width, channels, dtype=torch.float32)
    launch(
        _short_conv_activation_backward, (ceil_div(tokens, rows) * ceil_div(channels, tile_channels),), x, weight,
        doutput, batch.owners, batch.sequences, dtotal, shares, tokens, x.stride(0),
        C=channels, WIDTH=width, ROWS=rows, BC=tile_channels,
    )  # fmt: skip
    rows, tile_channels = TILE
    launch(
        _short_conv_input_backward, (ceil_div(tokens, rows) * ceil_div(channels, tile_channels),), dtotal, weight,
        batch.owners, batch.sequences, dx, tokens, C=channels, WIDTH=width, ROWS=rows, BC=tile_channels,
    )  # fmt: skip
    return dx, None if shares is None else shares.sum(0).T.to(weight.dtype)
