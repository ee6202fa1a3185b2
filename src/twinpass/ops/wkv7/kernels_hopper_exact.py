"""The exact back end's forward pass on Hopper. It has the bits of `kernels_decode.advance`, operation for operation.

The loop over tokens is bound by the number of instructions. So a program converts each input once and keeps it in
shared memory, where the plain kernel converts it in every thread. And a thread holds 8 keys of a row in place of 4, so
that a row's sum needs fewer exchanges between threads.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime.launch import join, launch
from . import sizes
from .kernels_hopper import LOG_W_INDEX, V_INDEX, Buffer, N
from .kernels_tiles import LOG2_E, SEQUENCE_COLUMNS, SEQUENCE_FRESH, SEQUENCE_SLOT, SEQUENCE_TOKENS

HALVINGS = gl.constexpr(N.value.bit_length() - 1)  # that bring a head's keys down to one
KEYS = gl.constexpr(8)  # of a row, in one thread
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0]))
SEQUENCES_AT_ONCE = gl.constexpr(128)  # entries of the table in a step of `_count_earlier_blocks`


@gluon.jit
def _load_rows(
    Start: gl.tensor, rows: gl.tensor, GROUP: gl.constexpr, WIDTH: gl.constexpr, STRIDE: gl.constexpr
) -> gl.tensor:
    """Return GROUP rows of WIDTH elements end to end, with zeros after the first `rows`."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([GROUP * WIDTH // (32 * gl.num_warps())], [32], [gl.num_warps()], [0])
    index = gl.arange(0, GROUP * WIDTH, LAYOUT)
    return gl.load(Start + (index // WIDTH * STRIDE + index % WIDTH), index // WIDTH < rows, 0.0)


@gluon.jit
def _load_group(
    inputs: gl.tuple, start: gl.tensor, tokens: gl.tensor, GROUP: gl.constexpr, BV: gl.constexpr, STRIDE: gl.constexpr
) -> tuple:
    """Load GROUP tokens of r, log_w, k, v, a and b, with zeros after the first `tokens`. v has BV channels."""
    group = ()  # type: tuple
    for i in gl.static_range(len(inputs)):
        group += (_load_rows(inputs[i] + start, tokens, GROUP, BV if i == V_INDEX else N, STRIDE),)
    return group


@gluon.jit
def _key_vector(buffer: Buffer, TOKEN: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return a token's row `[1, N]` of a buffer."""
    return buffer.slice(TOKEN * N, N).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _read_state(state: gl.tensor, reader: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the sums `[BV]` of `state[BV, N] * reader[1, N]`, in the order of `kernels_decode._read_state`."""
    sums = gl.fma(state, reader, gl.zeros_like(state))
    for _ in gl.static_range(HALVINGS - 1):
        sums = gl.sum(sums.reshape(sums.shape[0], sums.shape[1] // 2, 2), 2)
    return gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, LAYOUT), assert_trivial=True)


@gluon.jit
def _count_earlier_blocks(Sequences: gl.tensor, sequence: gl.tensor) -> gl.tensor:
    """Return how many blocks the sequences before this one have, which is the number of its first block."""
    blocks = 0
    for first in range(0, sequence, SEQUENCES_AT_ONCE):
        earlier = first + gl.arange(0, SEQUENCES_AT_ONCE, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        tokens = gl.load(Sequences + earlier * SEQUENCE_COLUMNS + SEQUENCE_TOKENS, earlier < sequence, 0)
        blocks += gl.sum(gl.cdiv(tokens, N), 0)
    return blocks


@gluon.jit(do_not_specialize=["has_initial"])
def _wkv7_hopper_recurrent(
    R: gl.tensor, LogW: gl.tensor, K: gl.tensor, V: gl.tensor, A: gl.tensor, B: gl.tensor,  # [T, H, N]
    Sequences: gl.tensor,  # the batch's table
    Initial: gl.tensor,  # [slots, H, N values, N keys], read if `has_initial`
    Final: gl.tensor,  # [slots, H, N values, N keys], written
    Y: gl.tensor,  # [T, H, N], written
    U: gl.tensor, BlockStates: gl.tensor,  # [T, H, N] and [blocks, H, N keys, N values], written unless None
    has_initial: gl.tensor,
    H: gl.constexpr, BV: gl.constexpr, GROUP: gl.constexpr, SKIP_SINGLES: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Take BV rows of one head's state through all of a sequence's tokens. The grid is `(sequences * H * N // BV,)`."""
    STRIDE: gl.constexpr = H * N
    # Neighbouring threads have the same keys, which lets shared memory serve them together.
    LANES: gl.constexpr = 32 * KEYS // N  # the threads of a warp that have different rows
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [BV // (LANES * gl.num_warps()), KEYS], [LANES, N // KEYS], [gl.num_warps(), 1], [0, 1]
    )
    buffers = ()  # type: tuple
    for i in gl.static_range(6):
        buffers += (gl.allocate_shared_memory(gl.float32, [GROUP * (BV if i == V_INDEX else N)], UNSWIZZLED),)
    r_rows, decay_rows, k_rows, v_rows, a_rows, b_rows = buffers

    sequence = gl.program_id(0) // (N // BV) // H
    head = gl.program_id(0) // (N // BV) % H
    first_value = gl.program_id(0) % (N // BV) * BV
    value = first_value + gl.arange(0, BV, gl.SliceLayout(1, LAYOUT))
    key = gl.arange(0, N, gl.SliceLayout(0, LAYOUT))[None, :]
    inputs = (R, LogW, K, V + first_value, A, B)
    entry = Sequences + sequence * SEQUENCE_COLUMNS
    join(PDL)
    start = (gl.load(entry).to(gl.int64) * H + head) * N
    tokens = gl.load(entry + SEQUENCE_TOKENS)
    slot = gl.load(entry + SEQUENCE_SLOT)
    if (slot < 0) | ((tokens == 1) & SKIP_SINGLES):  # padding has no slot
        return
    group = _load_group(inputs, start, tokens, GROUP, BV, STRIDE)
    slot_start = (slot.to(gl.int64) * H + head) * (N * N)
    continues = (has_initial != 0) & (gl.load(entry + SEQUENCE_FRESH) == 0)
    state = gl.load(Initial + slot_start + (value[:, None] * N + key), continues, 0.0)
    if BlockStates is not None:
        first_block = gl.cast(_count_earlier_blocks(Sequences, sequence), gl.int64)

    for done in range(0, tokens, GROUP):
        for i in gl.static_range(len(buffers)):
            rows = group[i].to(gl.float32)
            buffers[i].store(gl.exp2(rows * LOG2_E) if i == LOG_W_INDEX else rows)
        # The next group comes from memory while this one is computed.
        group = _load_group(inputs, start + GROUP * STRIDE, tokens - done - GROUP, GROUP, BV, STRIDE)
        if BlockStates is not None:  # noqa: SIM102 (this test is made at compile time)
            if done % N == 0:
                block_start = ((first_block + done // N) * H + head) * (N * N)
                gl.store(BlockStates + block_start + (key * N + value[:, None]), state)
        for token in gl.static_range(GROUP):
            u = _read_state(state, _key_vector(a_rows, token, LAYOUT), LAYOUT)
            v = v_rows.slice(token * BV, BV).load(gl.SliceLayout(1, LAYOUT))
            written = v[:, None] * _key_vector(k_rows, token, LAYOUT)
            written = gl.fma(u[:, None], _key_vector(b_rows, token, LAYOUT), written)
            state = gl.fma(state, _key_vector(decay_rows, token, LAYOUT), written)
            y = _read_state(state, _key_vector(r_rows, token, LAYOUT), LAYOUT)
            gl.store(Y + start + value + token * STRIDE, y, token < tokens - done)
            if U is not None:
                gl.store(U + start + value + token * STRIDE, u, token < tokens - done)
        start += GROUP * STRIDE
    gl.store(Final + slot_start + (value[:, None] * N + key), state)


def recurrent(sequences: int, *args: Any, heads: int, skip_singles: bool) -> None:
    """Launch the kernel for this many sequences, on the arguments that `kernels_exact.recurrent` has gathered."""
    options = sizes.hopper_recurrent()
    launch(
        _wkv7_hopper_recurrent, (sequences * heads * (N.value // options.state_rows),), *args,
        H=heads, BV=options.state_rows, GROUP=options.group, SKIP_SINGLES=skip_singles,
        num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
