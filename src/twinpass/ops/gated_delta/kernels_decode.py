"""The kernels that take each sequence of the slots through one token.

`_delta_decode` takes the scan's place, and has its bits. `_delta_step` does all that lies between a layer's
projections, for a step of few sequences, which is bound by the latency of its kernels. Both read the state rounded, and
only the token that ends a chunk reads and writes it in fp32.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch, touch
from . import sizes
from .arguments import DeltaInputs, DeltaSlots
from .kernels import SolvedChunks, head_constants
from .kernels_tiles import (
    CHUNK,
    CHUNK_DECAY,
    FACTORS_SIZE,
    INVERSE_LOW,
    KEY_FACTORS,
    MATRICES_SIZE,
    MIXING,
    SEQUENCE_COLUMNS,
    SEQUENCE_EARLIER,
    SEQUENCE_FIRST_CHUNK,
    SEQUENCE_SLOT,
    SEQUENCE_TOKENS,
    WRITE_FACTORS,
    decays,
    dot_both_parts,
    gates,
    load_chunk,
    read_chunk,
    similarities,
    solve_chunk,
    within,
    write_chunk,
)

LINE_BYTES = tl.constexpr(128)


@triton.jit
def _delta_decode(
    Q: tl.tensor, K: tl.tensor,  # [T, HK, DK]
    V: tl.tensor,  # [T, H, DV]
    G: tl.tensor, Beta: tl.tensor,  # [T, H]
    States: tl.tensor, RoundedStates: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Gates: tl.tensor,  # the slots
    Matrices: tl.tensor, Factors: tl.tensor,  # those of `SolvedChunks`
    Sequences: tl.tensor,  # the batch's table
    Out: tl.tensor,  # [T, H, DV], written
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Do `_delta_scan`'s work, on its grid, for the sequences that have one token, and keep that token's inputs."""
    TILES: tl.constexpr = (DV + BV - 1) // BV
    head = tl.program_id(0) // TILES % H
    key_head = head // GROUP
    value = tl.program_id(0) % TILES * BV + tl.arange(0, BV)[:, None]
    key = tl.arange(0, BK)[None, :]
    t_row = tl.arange(0, CHUNK)[:, None]
    t = tl.arange(0, CHUNK)[None, :]
    in_state = within(value, DV) & within(key, DK)
    entry = Sequences + tl.program_id(0) // (TILES * H) * SEQUENCE_COLUMNS
    join(PDL)
    row = tl.load(entry).to(tl.int64)
    earlier = tl.load(entry + SEQUENCE_EARLIER)
    slot = tl.load(entry + SEQUENCE_SLOT).to(tl.int64)
    record = tl.load(entry + SEQUENCE_FIRST_CHUNK).to(tl.int64) * H + head
    if tl.load(entry + SEQUENCE_TOKENS) != 1:
        return
    pending = earlier % CHUNK
    first_row = row - pending
    Keys += (slot * (H // GROUP) + key_head) * CHUNK * DK
    Values += (slot * H + head) * CHUNK * DV
    States += (slot * H + head) * DV * DK
    RoundedStates += (slot * H + head) * DV * DK
    state_offsets = value * DK + key
    matrix = Matrices + record * MATRICES_SIZE + (t_row * CHUNK + t)
    factors = Factors + record * FACTORS_SIZE

    is_new_key = (t_row == pending) & within(key, DK)
    rounded = tl.load(RoundedStates + state_offsets, in_state & (earlier >= CHUNK), 0.0, eviction_policy="evict_first")
    q = tl.load(Q + first_row * q_stride + key_head * DK + (t_row * q_stride + key), is_new_key, 0.0)
    k = load_chunk(K + first_row * k_stride + key_head * DK, Keys, t_row, key, k_stride, pending, pending + 1, DK)
    v = load_chunk(V + first_row * v_stride + head * DV, Values, t, value, v_stride, pending, pending + 1, DV)
    mixing = tl.load(matrix + MIXING, t_row == pending, 0.0)
    query_factors = tl.load(factors + t)
    key_factors = tl.load(factors + KEY_FACTORS + t)
    g = tl.load(G + row * H + head)
    beta = tl.load(Beta + row * H + head)
    output, high, low = read_chunk(rounded, q, k, v, mixing, query_factors, key_factors)
    is_new_value = (t == pending) & within(value, DV)
    tl.store(Out + (first_row * H + head) * DV + (t * (H * DV) + value), output, is_new_value)

    if pending == CHUNK - 1:
        errors = dot_both_parts(high, low, tl.trans(tl.load(matrix)), tl.trans(tl.load(matrix + INVERSE_LOW)))
        state = tl.load(States + state_offsets, in_state & (earlier >= CHUNK), 0.0)
        state = write_chunk(state, k, errors, tl.load(factors + WRITE_FACTORS + t), tl.load(factors + CHUNK_DECAY))
        tl.store(States + state_offsets, state, in_state)
        tl.store(RoundedStates + state_offsets, state, in_state)
    else:
        # No program reads this row of the slot.
        is_first_tile = tl.program_id(0) % TILES == 0
        tl.store(Keys + (t_row * DK + key), k, is_new_key & is_first_tile & (head % GROUP == 0))
        tl.store(Values + (t * DV + value), v, is_new_value)
        tl.store(Gates + (slot * H + head) * 2 * CHUNK + pending, g, is_first_tile)
        tl.store(Gates + (slot * H + head) * 2 * CHUNK + CHUNK + pending, beta, is_first_tile)


def decode(inputs: DeltaInputs, solved: SolvedChunks, slots: DeltaSlots, sequences: Tensor, output: Tensor) -> None:
    """Advance the sequences that have one token, and write their rows of `output[T, H, DV]`."""
    q, k, v, _, _ = inputs
    _, heads, value_dim = v.shape
    options = sizes.decode(k.shape[2], value_dim, k.itemsize)
    launch(
        _delta_decode, (len(sequences) * heads * ceil_div(value_dim, options.rows),), *inputs, *slots, *solved,
        sequences, output, q.stride(0), k.stride(0), v.stride(0),
        **head_constants(k, v), BV=options.rows, num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip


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
def _delta_step(
    Stacked: tl.tensor,  # [T, the channels of q, k, v, z, b and a]
    ConvWeight: tl.tensor, LogRate: tl.tensor, Bias: tl.tensor, NormWeight: tl.tensor,  # those of `DeltaWeights`
    ConvState: tl.tensor,  # the convolution's slots
    States: tl.tensor, RoundedStates: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Gates: tl.tensor,  # the slots
    Sequences: tl.tensor,  # the batch's table
    Out: tl.tensor,  # [T, H, DV], written
    stride: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take one value head of a sequence through its token. The grid is `(sequences * H,)`.

    The heads of a group each compute its q and k, and the first stores them. No program reads what another stores.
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
        b_column = CHANNELS + H * DV + key_head * 2 * GROUP + member
        a_column = b_column + GROUP
    else:
        q_column, k_column, v_column = q_channel, k_channel, v_channel
        z_column = CHANNELS + head * DV
        b_column = CHANNELS + H * DV + head
        a_column = b_column + H

    # No kernel writes the table, so the slot and the weights can be fetched while the projections still run.
    entry = Sequences + tl.program_id(0) // H * SEQUENCE_COLUMNS
    row = tl.load(entry).to(tl.int64)
    position = tl.load(entry + SEQUENCE_EARLIER)
    slot = tl.load(entry + SEQUENCE_SLOT).to(tl.int64)
    pending = position % CHUNK
    Stacked += row * stride
    ConvState += slot * WIDTH * CHANNELS
    RoundedStates += (slot * H + head) * DV * DK
    States += (slot * H + head) * DV * DK
    Keys += (slot * (H // GROUP) + key_head) * CHUNK * DK
    Values += (slot * H + head) * CHUNK * DV
    Gates += (slot * H + head) * 2 * CHUNK
    _touch_all(RoundedStates, DV * DK, BV * BK, PDL)
    _touch_all(Keys, pending * DK, CHUNK * BK, PDL)
    _touch_all(Values, pending * DV, CHUNK * BV, PDL)
    _touch_all(Gates, 2 * CHUNK, 2 * CHUNK, PDL)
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

    # All loads come first, so that they wait for memory together.
    q_input = tl.load(Stacked + q_column + key, has_key, 0.0)
    k_input = tl.load(Stacked + k_column + key, has_key, 0.0)
    v_input = tl.load(Stacked + v_column + value, has_value, 0.0)
    z = tl.load(Stacked + z_column + value, has_value, 0.0).to(tl.float32)
    gain = tl.load(NormWeight + value, has_value, 0.0).to(tl.float32)
    g = tl.load(Gates + token, token < pending, 0.0)
    beta = tl.load(Gates + CHUNK + token, token < pending, 0.0)
    k = tl.load(Keys + token[:, None] * DK + key[None, :], (token[:, None] < pending) & has_key[None, :], 0.0)
    v = tl.load(Values + token[None, :] * DV + value[:, None], (token[None, :] < pending) & has_value[:, None], 0.0)
    state_offsets = value[:, None] * DK + key[None, :]
    in_state = has_value[:, None] & has_key[None, :]
    rounded = tl.load(RoundedStates + state_offsets, in_state & (position >= CHUNK), 0.0)
    new_g, new_beta = gates(
        tl.load(Stacked + a_column), tl.load(Stacked + b_column), tl.load(LogRate + head), tl.load(Bias + head)
    )
    new_q = _convolve(q_input, ConvWeight, ConvState, q_channel + key, has_key, position, CHANNELS, WIDTH)
    new_k = _convolve(k_input, ConvWeight, ConvState, k_channel + key, has_key, position, CHANNELS, WIDTH)
    new_v = _convolve(v_input, ConvWeight, ConvState, v_channel + value, has_value, position, CHANNELS, WIDTH)

    is_new = token == pending
    q = tl.where(is_new[:, None], new_q[None, :], 0.0)
    k = tl.where(is_new[:, None], new_k[None, :], k)
    v = tl.where(is_new[None, :], new_v[:, None], v)
    beta = tl.where(is_new, new_beta, beta)
    decay, from_start, to_end, chunk_decay = decays(tl.where(is_new, new_g, g))
    qk, kk, q_factor, k_factor = similarities(q, k, scale, True)
    inverse_high, inverse_low, mixing = solve_chunk(qk, kk, decay, beta, DTYPE, False)
    query_factors = (from_start * q_factor)[None, :]
    key_factors = (from_start * k_factor)[None, :]
    outputs, high, low = read_chunk(rounded, q, k, v, mixing.to(DTYPE), query_factors, key_factors)
    output = tl.sum(tl.where(is_new[None, :], outputs, 0.0), 1).to(DTYPE).to(tl.float32)
    output *= tl.rsqrt(tl.sum(output * output, 0) / DV + eps)
    tl.store(Out + (row * H + head) * DV + value, output * gain * z * tl.sigmoid(z), has_value)

    ConvState += position % WIDTH * CHANNELS
    tl.store(ConvState + q_channel + key, q_input, has_key & (member == 0))
    tl.store(ConvState + k_channel + key, k_input, has_key & (member == 0))
    tl.store(ConvState + v_channel + value, v_input, has_value)
    if pending == CHUNK - 1:
        errors = dot_both_parts(high, low, tl.trans(inverse_high), tl.trans(inverse_low))
        state = tl.load(States + state_offsets, in_state & (position >= CHUNK), 0.0)
        state = write_chunk(state, k, errors, (to_end * k_factor * beta)[None, :], chunk_decay)
        tl.store(States + state_offsets, state, in_state)
        tl.store(RoundedStates + state_offsets, state, in_state)
    else:
        tl.store(Keys + pending * DK + key, new_k, has_key & (member == 0))
        tl.store(Values + pending * DV + value, new_v, has_value)
        tl.store(Gates + pending, new_g)
        tl.store(Gates + CHUNK + pending, new_beta)


def step(
    stacked: Tensor,
    weights: list[Tensor],
    eps: float,
    conv_state: Tensor,
    slots: DeltaSlots,
    sequences: Tensor,
    interleaved: bool,
) -> Tensor:
    """Return the result of `gated_delta_step`. `weights` are the tensors of its `DeltaWeights`."""
    _, heads, value_dim, key_dim = slots.states.shape
    output = stacked.new_empty(len(stacked), heads * value_dim)
    launch(
        _delta_step, (len(sequences) * heads,), stacked, *weights, conv_state, *slots, sequences, output,
        stacked.stride(0), key_dim**-0.5, eps,
        H=heads, GROUP=heads // slots.keys.shape[1], DK=key_dim, DV=value_dim, BK=sizes.padded(key_dim),
        BV=sizes.padded(value_dim), WIDTH=conv_state.shape[1], INTERLEAVED=interleaved,
        num_warps=sizes.step_warps(key_dim, value_dim),
    )  # fmt: skip
    return output
