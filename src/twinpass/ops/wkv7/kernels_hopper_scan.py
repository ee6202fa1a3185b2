"""The scan of WKV-7 on Hopper, in either direction. `kernels_hopper.py` explains tiles and factors.

Factors in two parts are accurate enough for a step of the scan to be a whole block, and not a chunk. The kernel
computes the intra-block matrices as it goes, and only the inverse is kept for the backward pass.

It scales readers and writers as `kernels_backward.py` does, and holds the state as `Z[keys, values]`. With `D` as
`exp(g_end)` for each key, a step forward is

    U = inverse(I - tril(A @ B.T, -1)) @ (A @ Z + tril(A @ K.T, -1) @ V)
    Y = R @ Z + tril(R @ B.T) @ U + tril(R @ K.T) @ V
    Z = D * (Z + B.T @ U + K.T @ V)

Backward, A and B change places, as do R and K, each triangle is transposed, and D is applied first.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..runtime.launch import join, launch, touch
from . import sizes
from .kernels_hopper import (
    FP32_ROWS,
    PRODUCT,
    V_INDEX,
    N,
    attend,
    decay_over_block,
    join_warps,
    left_factor,
    log2_decays,
    multiply,
    new_tiles,
    new_zero,
    overflows,
    publish,
    read_tile,
    start_copy,
    start_product,
    store_bf16,
    store_fp32,
    thread_numbers,
    tile_indices,
    triangle,
    views,
    write_factor,
)
from .kernels_tiles import (
    LOG2_E,
    PIECE_COLUMNS,
    PIECE_END,
    PIECE_FIRST_BLOCK,
    PIECE_FRESH,
    PIECE_RANK,
    PIECE_SIBLINGS,
    PIECE_SLOT,
)

LEVELS = gl.constexpr(N.value.bit_length() - 1)  # the doublings from one token to a block

# The inverses lie in a tensor from `kernels.new_intra`, since torch.compile needs one shape whichever kernels run.
assert sizes.block_length(itemsize=2) == N.value, "a block must be one tile"
assert N.value // sizes.CHUNK * (4 * sizes.CHUNK**2 + N.value) >= N.value**2, "a block's records must hold its inverse"


@gluon.jit
def _corners(values: gl.tensor, level: gl.tensor) -> gl.tensor:
    """Return the corners that join a product's diagonal blocks of size `2 ** level` in pairs, and zeros elsewhere."""
    row, column = tile_indices(PRODUCT)
    # `row ^ column` is `by_thread ^ fixed`, so that few registers hold all of its values.
    by_thread = (row & ~8) ^ (column & 6) ^ new_zero()
    fixed = (row & 8) ^ (column & ~6)
    return gl.where((by_thread ^ fixed) >> level == 1, values, 0.0)


@gluon.jit
def _invert(system: gl.tensor, system_tiles: gl.tuple, inverse_tiles: gl.tuple) -> gl.tensor:
    """Return the inverse of `I - system`, by doubling as `kernels._invert` does. It overwrites four free tiles."""
    row, column = tile_indices(PRODUCT)
    write_factor(system_tiles, system)
    inverse = gl.where(row == column + new_zero(), 1.0, _corners(system, 0))
    for level in range(1, LEVELS):
        left = left_factor(inverse)
        for part in gl.static_range(2):
            inverse_tiles[part].index(0).store(gl.convert_layout(left[part], PRODUCT, assert_trivial=True))
        publish()
        corners = left_factor(_corners(multiply(left, views(system_tiles), None), level))
        inverse = multiply(corners, views(inverse_tiles), inverse)
        join_warps()
    return inverse


@gluon.jit
def _lower_sectors(LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the offsets of an fp32 tile in memory, and the mask of those sectors that reach its lower triangle."""
    row, column = tile_indices(LAYOUT)
    row += new_zero()
    return row * N + column, column // 8 * 8 <= row


@gluon.jit
def _scan_by_token(
    state: gl.tensor, inputs: gl.tuple, Y: gl.tensor, U: gl.tensor, start: gl.tensor, tokens: gl.tensor,
    has_values: gl.tensor, STRIDE: gl.constexpr, REVERSE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Take the state through a block that decays too far to be scaled, and write its rows of Y and U, unless None."""
    R, LogW, K, V, A, B = inputs
    key, value = tile_indices(PRODUCT)
    for step in range(tokens):
        token_start = start + (tokens - 1 - step if REVERSE else step) * STRIDE
        r = gl.load(R + token_start + key).to(gl.float32)
        decay = gl.exp2(gl.load(LogW + token_start + key).to(gl.float32) * LOG2_E)
        k = gl.load(K + token_start + key).to(gl.float32)
        v = gl.load(V + token_start + value, has_values, 0.0).to(gl.float32)
        a = gl.load(A + token_start + key).to(gl.float32)
        b = gl.load(B + token_start + key).to(gl.float32)
        if REVERSE:
            state = state + r * v
            u = gl.sum(state * b, 0)[None, :]
            y = gl.sum(state * k, 0)[None, :]
            state = state * decay + a * u
        else:
            u = gl.sum(state * a, 0)[None, :]
            state = state * decay + b * u + k * v
            y = gl.sum(state * r, 0)[None, :]
        if Y is not None:
            gl.store(Y + token_start + value, y)
        if U is not None:
            gl.store(U + token_start + value, u)
    return state


@gluon.jit
def _locate_slot(entry: gl.tensor, H: gl.constexpr, REVERSE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return where the state of a piece's sequence starts in the slots, and whether the scan ends with this piece."""
    head = (gl.program_id(0) + new_zero()) % H
    slot_start = (gl.load(entry + PIECE_SLOT).to(gl.int64) * H + head) * (N * N)
    return slot_start, gl.load(entry + PIECE_RANK) == (0 if REVERSE else gl.load(entry + PIECE_SIBLINGS) - 1)


@gluon.jit
def _locate_step(step: gl.tensor, tokens: gl.tensor, REVERSE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return which block of a piece of `tokens` a step takes, and its tokens. After the last step there are none."""
    blocks = gl.cdiv(tokens, N)
    block = blocks - 1 - step if REVERSE else step
    return block, gl.where(step < blocks, gl.minimum(tokens - block * N, N), 0)


@gluon.jit(do_not_specialize=["split"])
def _wkv7_hopper_scan(
    R: gl.tensor, LogW: gl.tensor, K: gl.tensor, V: gl.tensor, A: gl.tensor, B: gl.tensor,  # [T, H, N]
    Inverses: gl.tensor,  # [blocks, H, N, N], written forward and read backward, or None
    Pieces: gl.tensor,  # the batch's table
    Initial: gl.tensor,  # [slots, H, N values, N keys], or None for zeros
    Transitions: gl.tensor,  # [split, H, 2 * N, N], each addend above its multiplier
    Final: gl.tensor,  # [slots, H, N values, N keys], written unless None
    Y: gl.tensor, U: gl.tensor,  # [T, H, N], each written unless None
    BlockStates: gl.tensor,  # [blocks, H, N keys, N values], written unless None
    split: gl.tensor,
    H: gl.constexpr, REVERSE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Carry one head's state through the blocks of a piece. The grid is `(pieces * H, 1)`.

    Without Y it writes the piece's transition, which `kernels.py` explains, and the grid is `(split * H, 2)`.
    """
    STRIDE: gl.constexpr = H * N
    HAS_INVERSES: gl.constexpr = REVERSE and Inverses is not None
    inputs = (R, LogW, K, V, A, B)
    tiles = new_tiles()
    input_tiles = (tiles[0], tiles[1], tiles[2], tiles[3], tiles[4], tiles[5])
    log_w, v = tiles[1], (tiles[3],)
    r, k, a, b = (tiles[0], tiles[6]), (tiles[2], tiles[7]), (tiles[4], tiles[8]), (tiles[5], tiles[9])
    state_tiles, inverse_tiles = (tiles[10], tiles[11]), (tiles[12], tiles[13])
    u_reader, y_reader, u_writer, v_writer = (b, k, a, r) if REVERSE else (a, r, b, k)
    u = u_reader  # whose tiles are free by then

    head = gl.program_id(0) % H
    piece = (gl.program_id(0) // H).to(gl.int64)
    has_values = gl.program_id(1) == 0  # the rows of a multiplier take zeros as their values
    key, value = tile_indices(PRODUCT)
    join(PDL)
    entry = Pieces + piece * PIECE_COLUMNS
    piece_start = (gl.load(entry).to(gl.int64) * H + head) * N
    piece_tokens = gl.load(entry + PIECE_END) - gl.load(entry)
    first_state = gl.load(entry + PIECE_FIRST_BLOCK).to(gl.int64) * H + head
    transition_start = ((piece * H + head) * 2 + gl.program_id(1)) * (N * N)
    slot_start, is_last = _locate_slot(entry, H, REVERSE)

    if Y is None:
        state = gl.where((key == value) & ~has_values, 1.0, 0.0)
        piece_tokens = gl.where(is_last, 0, piece_tokens)  # no piece starts where the last one ends
    elif piece < split:
        state = gl.load(Transitions + transition_start + (value * N + key))
    elif Initial is None:
        state = gl.zeros([N, N], gl.float32, PRODUCT)
    else:
        state = gl.load(Initial + slot_start + (value * N + key), gl.load(entry + PIECE_FRESH) == 0, 0.0)

    for step in range(gl.cdiv(piece_tokens, N)):
        block, tokens = _locate_step(step, piece_tokens, REVERSE)
        start = piece_start + gl.cast(block, gl.int64) * (N * STRIDE)
        state_start = (first_state + block * H) * (N * N)
        for i in gl.static_range(len(inputs)):
            start_copy(input_tiles[i], inputs[i] + start, gl.where(has_values | (i != V_INDEX), tokens, 0), STRIDE)
        async_copy.commit_group()
        if HAS_INVERSES:
            offsets, mask = _lower_sectors(FP32_ROWS)
            stored_inverse = gl.load(Inverses + state_start + offsets, mask, 0.0)
        if BlockStates is not None:
            store_fp32(BlockStates + state_start, state, N, N)

        # The next block's inputs come into L2 meanwhile.
        next_block, next_tokens = _locate_step(step + 1, piece_tokens, REVERSE)
        if next_tokens > 0:
            row = gl.minimum((thread_numbers() + new_zero()) // 2, next_tokens - 1)
            half = thread_numbers() % 2
            for i in gl.static_range(len(inputs)):
                touch(inputs[i] + start + ((next_block - block) * N + row) * STRIDE + half * (N // 2), PDL)
            if HAS_INVERSES:
                lower_half = gl.where(row < N // 2, 0, half)  # the upper right quarter is not stored
                touch(Inverses + (state_start - H * N * N) + row * N + lower_half * (N // 2), PDL)

        if HAS_INVERSES:
            write_factor(inverse_tiles, stored_inverse)
        async_copy.wait_group(0)
        publish()
        log2_decay = log2_decays(log_w)
        if overflows(log2_decay):
            state = _scan_by_token(state, inputs, Y, U, start, tokens, has_values, STRIDE, REVERSE)
        else:
            block_decay = decay_over_block(log_w)
            write_factor(a, read_tile(a[0]) * gl.exp2(log2_decay - read_tile(log_w) * LOG2_E))
            write_factor(r, read_tile(r[0]) * gl.exp2(log2_decay))
            inverse_decay = gl.exp2(-log2_decay)
            write_factor(b, read_tile(b[0]) * inverse_decay)
            write_factor(k, read_tile(k[0]) * inverse_decay)

            if not HAS_INVERSES:
                publish()
                scores = multiply(views(u_reader), views(u_writer, True), None)
                inverse = _invert(triangle(scores, not REVERSE, False), state_tiles, inverse_tiles)
                write_factor(inverse_tiles, inverse)
            if REVERSE:
                state = state * block_decay
            write_factor(state_tiles, state)
            publish()
            if Inverses is not None and not REVERSE:
                inverse_offsets, inverse_mask = _lower_sectors(PRODUCT)
                gl.store(Inverses + state_start + inverse_offsets, inverse, inverse_mask)

            right_side = attend(u_reader, views(state_tiles), (v_writer,), (v,), not REVERSE, (REVERSE,))
            join_warps()
            write_factor(u, right_side)
            publish()
            u_values = multiply(views(inverse_tiles, HAS_INVERSES), views(u), None)
            join_warps()
            write_factor(u, u_values)
            publish()
            if U is not None:
                store_fp32(U + start, u_values, tokens, STRIDE)

            if Y is not None:
                y = attend(y_reader, views(state_tiles), (u_writer, v_writer), (u, v), not REVERSE, (not REVERSE, True))
                store_bf16(Y + start, y, tokens, STRIDE, scratch=log_w)
            state = start_product(views(u_writer, True), views(u), state)
            state = multiply(views(v_writer, True), views(v), state)
            if not REVERSE:
                state = state * block_decay
        join_warps()

    if Y is None:
        gl.store(Transitions + transition_start + (value * N + key), state)
    elif Final is not None:
        slot_start, is_last = _locate_slot(entry, H, REVERSE)  # again, since the loop has no registers to keep them
        if is_last:
            gl.store(Final + slot_start + ((value + new_zero()) * N + key), state)


def launch_scan(grid: tuple[int, int], *args: Any, heads: int, reverse: bool) -> None:
    """Launch the kernel on the arguments that `kernels.scan` has gathered."""
    launch(_wkv7_hopper_scan, grid, *args, H=heads, REVERSE=reverse, num_warps=4)
