"""The kernel that does all of a decode step between a layer's projections, where the bits of training are not needed.

It solves no triangular system. Instead it keeps each pending token's **write**, the vector whose outer product with the
token's raw key was added to the state. The state that a new token sees is then the slot's state plus those products,
each with its decay. So a step reads the state once, rounded, and only the token that ends a chunk updates it.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch, touch
from . import sizes
from .arguments import DeltaSlots, DeltaWeights
from .kernels_tiles import (
    CHUNK,
    GATES_SIZE,
    HAS_WRITE,
    KEPT_BETA,
    L2_NORM_EPS,
    SEQUENCE_COLUMNS,
    SEQUENCE_EARLIER,
    SEQUENCE_SLOT,
    dot,
    exp,
    gates,
    split,
    within,
    write_chunk,
)

LINE_BYTES = tl.constexpr(128)


@triton.jit
def _touch_all(Start: tl.tensor, count: tl.tensor, MAX_COUNT: tl.constexpr, PDL: tl.constexpr) -> None:
    """Bring `count` elements into L2. MAX_COUNT is a power of two."""
    PER_LINE: tl.constexpr = min(LINE_BYTES * 8 // Start.dtype.element_ty.primitive_bitwidth, MAX_COUNT)
    offsets = tl.arange(0, MAX_COUNT // PER_LINE) * PER_LINE
    touch(Start + tl.where(offsets < count, offsets, 0), PDL)


@triton.jit
def _convolve(
    x: tl.tensor,  # the token's input in these channels
    Weight: tl.tensor,  # [CHANNELS, WIDTH]
    ConvState: tl.tensor,  # the slot's [WIDTH, CHANNELS]
    channel: tl.tensor, mask: tl.tensor, position: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `short_conv` of one token's channels."""
    total = x.to(tl.float32) * tl.load(Weight + channel * WIDTH + WIDTH - 1, mask, 0.0).to(tl.float32)
    for back in tl.static_range(1, WIDTH):
        row = (position + WIDTH - back) % WIDTH
        before = tl.load(ConvState + row * CHANNELS + channel, mask & (position >= back), 0.0).to(tl.float32)
        total += before * tl.load(Weight + channel * WIDTH + WIDTH - 1 - back, mask, 0.0).to(tl.float32)
    return (total * tl.sigmoid(total)).to(x.dtype)


@triton.jit
def _decays_to(Gates: tl.tensor, t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the decays up to token t of a chunk: from each token before it, and from the chunk's start."""
    token = tl.arange(0, CHUNK)
    g = tl.load(Gates + token, token <= t, 0.0)
    return exp(tl.sum(tl.where(token[None, :] > token[:, None], g[None, :], 0.0), 1)), exp(tl.sum(g, 0))


@triton.jit
def _column(tile: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Return one column of a tile."""
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == INDEX, tile, 0.0), 1)


@triton.jit
def _take_token(
    Query: tl.tensor, q_factor: tl.tensor,  # the raw query [DK], and what scales and normalises it
    RoundedStates: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Gates: tl.tensor, Writes: tl.tensor,  # one head's
    t: tl.tensor, has_state: tl.tensor,
    DK: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the write of token t, given those before it. Return what the query then reads, in fp32 `[BV]`."""
    value = tl.arange(0, BV)
    token = tl.arange(0, CHUNK)
    column = tl.arange(0, 16)[None, :]  # A tensor core takes no fewer. The first is the key's, the second the query's.
    has_value = within(value, DV)
    v = tl.load(Values + t * DV + value, has_value, 0.0)
    beta = tl.load(Gates + KEPT_BETA + t)
    writes = tl.load(Writes + token[None, :] * DV + value[:, None], (token[None, :] < t) & has_value[:, None], 0.0)
    from_tokens, from_start = _decays_to(Gates, t)

    Readers = tl.where(column == 0, Keys + t * DK, Query)
    reads = tl.zeros([BV, 16], tl.float32)
    scores = tl.zeros([CHUNK, 16], tl.float32)
    for first in tl.range(0, DK, TILE, num_stages=STAGES):
        key = first + tl.arange(0, TILE)
        has_key = within(key, DK)
        in_state = has_value[:, None] & has_key[None, :] & has_state
        state = tl.load(RoundedStates + (value[:, None] * DK + key[None, :]), in_state, 0.0)
        keys = tl.load(Keys + (token[:, None] * DK + key[None, :]), (token[:, None] <= t) & has_key[None, :], 0.0)
        readers = tl.load(Readers + key[:, None], (column < 2) & has_key[:, None], 0.0)
        reads = dot(state, readers, reads)
        scores = dot(keys, readers, scores)
    token_scores = tl.sum(tl.where(token[:, None] == t, scores, 0.0), 0, keep_dims=True)
    k_factor = tl.rsqrt(tl.sum(_column(token_scores, 0), 0) + L2_NORM_EPS)
    factors = tl.where(column == 0, k_factor, q_factor)
    high, low = split(scores * factors * from_tokens[:, None], writes.dtype)
    reads = dot(writes, high, reads * factors * from_start)
    if not writes.dtype.is_fp32():
        reads = dot(writes, low, reads)

    write = (v.to(tl.float32) - _column(reads, 0)) * (beta * k_factor)
    tl.store(Writes + t * DV + value, write, has_value)
    return _column(reads, 1) + tl.sum(_column(token_scores, 1), 0) * q_factor * write


@triton.jit
def _end_chunk(
    States: tl.tensor, RoundedStates: tl.tensor, Keys: tl.tensor, Gates: tl.tensor, Writes: tl.tensor,  # one head's
    has_state: tl.tensor,
    DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Add a full chunk's writes to the state, ROWS rows at a time."""
    key = tl.arange(0, BK)[None, :]
    token = tl.arange(0, CHUNK)
    keys = tl.load(Keys + token[:, None] * DK + key, within(key, DK), 0.0)
    to_end, chunk_decay = _decays_to(Gates, CHUNK - 1)
    for first in tl.range(0, DV, ROWS, num_stages=1):
        value = first + tl.arange(0, ROWS)[:, None]
        in_state = within(value, DV) & within(key, DK)
        state = tl.load(States + value * DK + key, in_state & has_state, 0.0)
        writes = tl.load(Writes + token[None, :] * DV + value, within(value, DV), 0.0)
        state = write_chunk(state, keys, writes.to(tl.float32), to_end[None, :], chunk_decay)
        tl.store(States + value * DK + key, state, in_state)
        tl.store(RoundedStates + value * DK + key, state, in_state)


@triton.jit
def _delta_step(
    Stacked: tl.tensor,  # [T, the channels of q, k, v and z]
    Ba: tl.tensor,  # [T, the channels of b and a]
    ConvWeight: tl.tensor, LogRate: tl.tensor, Bias: tl.tensor, NormWeight: tl.tensor,  # those of `DeltaWeights`
    ConvState: tl.tensor,  # the convolution's slots
    States: tl.tensor, RoundedStates: tl.tensor,  # the slots
    Keys: tl.tensor, Values: tl.tensor, Gates: tl.tensor, Writes: tl.tensor,
    Sequences: tl.tensor,  # the batch's table
    Queries: tl.tensor,  # [T, H, DK], scratch
    Out: tl.tensor,  # [T, H, DV], written
    stride: tl.tensor, ba_stride: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take one value head of a sequence through its token. The grid is `(sequences * H,)`.

    The heads of a group each compute its q and k, and all store the same k, so none waits for another.
    """
    KEY_WIDTH: tl.constexpr = H // GROUP * DK
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + H * DV
    DTYPE: tl.constexpr = Stacked.dtype.element_ty
    head = tl.program_id(0) % H
    key_head = head // GROUP
    member = head % GROUP
    key = tl.arange(0, BK)
    value = tl.arange(0, BV)
    token = tl.arange(0, CHUNK)
    has_key = within(key, DK)
    has_value = within(value, DV)
    q_channel = key_head * DK
    k_channel = KEY_WIDTH + key_head * DK
    v_channel = 2 * KEY_WIDTH + head * DV
    if INTERLEAVED:
        q_column = key_head * 2 * (DK + GROUP * DV)
        k_column = q_column + DK
        v_column = k_column + DK + member * DV
        z_column = v_column + GROUP * DV
        b_column = key_head * 2 * GROUP + member
        a_column = b_column + GROUP
    else:
        q_column, k_column, v_column = q_channel, k_channel, v_channel
        z_column = CHANNELS + head * DV
        b_column = head
        a_column = b_column + H

    # No kernel writes the table, so the slot and the weights can be fetched while the projections still run.
    entry = Sequences + tl.program_id(0) // H * SEQUENCE_COLUMNS
    row = tl.load(entry).to(tl.int64)
    position = tl.load(entry + SEQUENCE_EARLIER)
    slot = tl.load(entry + SEQUENCE_SLOT).to(tl.int64)
    pending = position % CHUNK
    Stacked += row * stride
    Ba += row * ba_stride
    Queries += (row * H + head) * DK
    ConvState += slot * WIDTH * CHANNELS
    RoundedStates += (slot * H + head) * DV * DK
    States += (slot * H + head) * DV * DK
    Keys += (slot * (H // GROUP) + key_head) * CHUNK * DK
    Values += (slot * H + head) * CHUNK * DV
    Writes += (slot * H + head) * CHUNK * DV
    Gates += (slot * H + head) * GATES_SIZE
    _touch_all(RoundedStates, DV * DK, BV * BK, PDL)
    _touch_all(Keys, pending * DK, CHUNK * BK, PDL)
    _touch_all(Writes, pending * DV, CHUNK * BV, PDL)
    _touch_all(Gates, GATES_SIZE, 4 * CHUNK, PDL)
    if pending == CHUNK - 1:
        _touch_all(States, DV * DK, BV * BK, PDL)
    _touch_all(ConvWeight + q_channel * WIDTH, DK * WIDTH, 8 * BK, PDL)
    _touch_all(ConvWeight + k_channel * WIDTH, DK * WIDTH, 8 * BK, PDL)
    _touch_all(ConvWeight + v_channel * WIDTH, DV * WIDTH, 8 * BV, PDL)
    for conv_row in tl.static_range(WIDTH):
        _touch_all(ConvState + conv_row * CHANNELS + q_channel, DK, BK, PDL)
        _touch_all(ConvState + conv_row * CHANNELS + k_channel, DK, BK, PDL)
        _touch_all(ConvState + conv_row * CHANNELS + v_channel, DV, BV, PDL)
    _touch_all(NormWeight, DV, BV, PDL)
    _touch_all(LogRate + head, 1, 1, PDL)
    _touch_all(Bias + head, 1, 1, PDL)
    join(PDL)

    q_input = tl.load(Stacked + q_column + key, has_key, 0.0)
    k_input = tl.load(Stacked + k_column + key, has_key, 0.0)
    v_input = tl.load(Stacked + v_column + value, has_value, 0.0)
    z = tl.load(Stacked + z_column + value, has_value, 0.0).to(tl.float32)
    gain = tl.load(NormWeight + value, has_value, 0.0).to(tl.float32)
    has_write = tl.load(Gates + HAS_WRITE + token, token < pending, 0.0)
    g, beta = gates(tl.load(Ba + a_column), tl.load(Ba + b_column), tl.load(LogRate + head), tl.load(Bias + head))
    q = _convolve(q_input, ConvWeight, ConvState, q_channel + key, has_key, position, CHANNELS, WIDTH)
    k = _convolve(k_input, ConvWeight, ConvState, k_channel + key, has_key, position, CHANNELS, WIDTH)
    v = _convolve(v_input, ConvWeight, ConvState, v_channel + value, has_value, position, CHANNELS, WIDTH)

    ConvState += position % WIDTH * CHANNELS
    tl.store(ConvState + q_channel + key, q_input, has_key & (member == 0))
    tl.store(ConvState + k_channel + key, k_input, has_key & (member == 0))
    tl.store(ConvState + v_channel + value, v_input, has_value)
    tl.store(Queries + key, q, has_key)
    tl.store(Keys + pending * DK + key, k, has_key)
    tl.store(Values + pending * DV + value, v, has_value)
    tl.store(Gates + pending, g)
    tl.store(Gates + KEPT_BETA + pending, beta)
    q_factor = tl.rsqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), 0) + L2_NORM_EPS) * scale

    # This takes one turn, for the new token, unless the other kernels have left tokens whose writes are unknown.
    has_state = position >= CHUNK
    output = tl.zeros([BV], tl.float32)
    for t in tl.range(tl.sum((has_write != 0.0).to(tl.int32), 0), pending + 1, num_stages=1):
        tl.debug_barrier()  # for what other threads have stored
        output = _take_token(
            Queries, q_factor, RoundedStates, Keys, Values, Gates, Writes, t, has_state, DK, DV, BV, TILE, STAGES
        )

    output = output.to(DTYPE).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(output * output, 0) / DV + eps)
    tl.store(Out + (row * H + head) * DV + value, output * inverse_rms * (gain * z * tl.sigmoid(z)), has_value)
    tl.store(Gates + HAS_WRITE + token, 1.0, token <= pending)
    if pending == CHUNK - 1:
        tl.debug_barrier()
        _end_chunk(States, RoundedStates, Keys, Gates, Writes, has_state, DK, DV, BK, min(BV, 32))


def step(
    stacked: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    slots: DeltaSlots,
    sequences: Tensor,
    *,
    interleaved: bool,
) -> Tensor:
    """Return the result of `gated_delta_step`. Of `stacked` it reads the channels of q, k, v and z alone."""
    _, heads, value_dim, key_dim = slots.states.shape
    output = stacked.new_empty(len(stacked), heads * value_dim)
    queries = stacked.new_empty(len(stacked), heads, key_dim)
    options = sizes.step(key_dim, value_dim, stacked.itemsize)
    tensors = [tensor.contiguous() for tensor in weights.tensors]
    launch(
        _delta_step, (len(sequences) * heads,), stacked, ba, *tensors, conv_state, *slots, sequences, queries, output,
        stacked.stride(0), ba.stride(0), key_dim**-0.5, weights.eps,
        H=heads, GROUP=heads // slots.keys.shape[1], DK=key_dim, DV=value_dim, BK=sizes.padded(key_dim),
        BV=sizes.padded(value_dim), WIDTH=conv_state.shape[1], INTERLEAVED=interleaved,
        TILE=options.tile, STAGES=options.stages, num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
    return output
