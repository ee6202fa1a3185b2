"""The chunked form of WKV-7: the intra-chunk matrices, and the scan over chunks in either direction.

The package's docstring has the equations, and `batch.py` says what chunks, blocks and pieces are.

A split sequence is scanned in parallel. The state after a piece is an affine function of the state before it,

    S_after = S_before @ multiplier + addend

which is the piece's **transition**. `scan` makes three launches:

1. `_wkv7_scan` computes the transitions of all pieces of split sequences. The addend is the result of scanning from
   zeros, and the multiplier that of scanning from the identity with the values set to zero.
2. `_wkv7_chain_pieces` applies a sequence's transitions in turn, which gives the state before each piece.
3. `_wkv7_scan` scans every piece from the state before it, and writes the results.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .kernels_tiles import (
    BLOCK_COLUMNS,
    BLOCK_END,
    CHUNK,
    MAX_LOG_DECAY,
    PIECE_COLUMNS,
    PIECE_END,
    PIECE_FIRST_BLOCK,
    PIECE_FRESH,
    PIECE_RANK,
    PIECE_SIBLINGS,
    PIECE_SLOT,
    PRECISIONS,
    exp,
    masked_sums,
    ones_where,
    operand,
)

# `Intra` has a record for each chunk and head. It holds inverse(I - ab), ak, rb and rk, each [CHUNK, CHUNK], and then
# the decay [N] over the whole chunk. The inverse is at 0, and these are where the others start.
AK_OFFSET, RB_OFFSET, RK_OFFSET, DECAY_OFFSET = (tl.constexpr(matrices * sizes.CHUNK**2) for matrices in (1, 2, 3, 4))
CHAIN_ROWS = tl.constexpr(16)  # rows of a state that one program of `_wkv7_chain_pieces` carries


@triton.jit
def _invert(ab: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return the inverse of `I - ab` for a strictly lower-triangular `ab[16, 16]`.

    It inverts the diagonal blocks of size 2, and doubles their size three times. If X inverts the blocks so far, and E
    holds the corners of ab that join them in pairs, then `X + X @ E @ X` inverts the doubled blocks. A power series
    would cancel where a key repeats.
    """
    t = tl.arange(0, CHUNK)[:, None]
    s = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, ab, 0.0))
    for level in tl.static_range(1, 4):
        rounded = operand(inverse, PRECISION)
        corners = tl.where((t ^ s) >> level == 1, ab, 0.0)
        product = operand(tl.dot(rounded, corners, input_precision=PRECISION), PRECISION)
        inverse = tl.dot(product, rounded, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _wkv7_intra_chunk(
    R: tl.tensor, LogW: tl.tensor, K: tl.tensor, A: tl.tensor, B: tl.tensor,  # [T, H, N]
    Blocks: tl.tensor,  # the batch's table
    Intra: tl.tensor,  # [chunks, H, 4 * CHUNK * CHUNK + N], written
    H: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write one chunk's and head's record of `Intra`. The grid is `(blocks * BLOCK // CHUNK * H,)`.

    In a matrix, row t is the token that reads and column s the token that wrote.
    """
    CHUNKS_PER_BLOCK: tl.constexpr = BLOCK // CHUNK
    head = tl.program_id(0) % H
    chunk = tl.program_id(0) // H
    t = tl.arange(0, CHUNK)[:, None]
    s = tl.arange(0, CHUNK)[None, :]
    key = tl.arange(0, N)[None, :]
    join(PDL)
    entry = Blocks + chunk // CHUNKS_PER_BLOCK * BLOCK_COLUMNS
    first_row = tl.load(entry) + chunk % CHUNKS_PER_BLOCK * CHUNK
    end_row = tl.load(entry + BLOCK_END)
    if first_row >= end_row:
        return
    start = (first_row.to(tl.int64) * H + head) * N
    offsets = t * (H * N) + key
    mask = t < end_row - first_row
    record = Intra + tl.program_id(0).to(tl.int64) * (DECAY_OFFSET + N)
    log_w = tl.load(LogW + start + offsets, mask, 0.0)
    r = tl.load(R + start + offsets, mask, 0.0).to(tl.float32)
    a = tl.load(A + start + offsets, mask, 0.0).to(tl.float32)
    k = tl.load(K + start + offsets, mask, 0.0).to(tl.float32)
    b = tl.load(B + start + offsets, mask, 0.0).to(tl.float32)
    log_decay = masked_sums(ones_where(t >= s, log_w), log_w, PRECISION)  # g_t
    tl.store(record + DECAY_OFFSET + key + 0 * t, exp(log_decay), t == CHUNK - 1)
    if tl.max(tl.abs(log_decay)) < MAX_LOG_DECAY:
        # exp(g_t - g_s) is factored into exp(g_t) on the readers and exp(-g_s) on the writers.
        r = operand(r * exp(log_decay), PRECISION)
        a = operand(a * exp(log_decay - log_w.to(tl.float32)), PRECISION)
        k_columns = tl.trans(operand(k * exp(-log_decay), PRECISION))
        b_columns = tl.trans(operand(b * exp(-log_decay), PRECISION))
        ab = tl.dot(a, b_columns, input_precision=PRECISION)
        ak = tl.dot(a, k_columns, input_precision=PRECISION)
        rb = tl.dot(r, b_columns, input_precision=PRECISION)
        rk = tl.dot(r, k_columns, input_precision=PRECISION)
    else:
        # Those factors would overflow, so each column is computed from the decays since its token.
        ab = tl.zeros([CHUNK, CHUNK], tl.float32)
        ak, rb, rk = ab, ab, ab
        for writer in range(tl.minimum(end_row - first_row, CHUNK)):
            writer_offsets = start + writer * (H * N) + key
            writer_k = tl.load(K + writer_offsets).to(tl.float32)
            writer_b = tl.load(B + writer_offsets).to(tl.float32)
            decayed_r = r * exp(masked_sums(ones_where((t >= s) & (s > writer), log_w), log_w, PRECISION))
            decayed_a = a * exp(masked_sums(ones_where((t > s) & (s > writer), log_w), log_w, PRECISION))
            ab = tl.where(s == writer, tl.sum(decayed_a * writer_b, 1, keep_dims=True), ab)
            ak = tl.where(s == writer, tl.sum(decayed_a * writer_k, 1, keep_dims=True), ak)
            rb = tl.where(s == writer, tl.sum(decayed_r * writer_b, 1, keep_dims=True), rb)
            rk = tl.where(s == writer, tl.sum(decayed_r * writer_k, 1, keep_dims=True), rk)
    matrix = record + (t * CHUNK + s)
    inverse = _invert(operand(tl.where(t > s, ab, 0.0), PRECISION), PRECISION)
    tl.store(matrix, operand(inverse, PRECISION))
    tl.store(matrix + AK_OFFSET, operand(tl.where(t > s, ak, 0.0), PRECISION))
    tl.store(matrix + RB_OFFSET, operand(tl.where(t >= s, rb, 0.0), PRECISION))
    tl.store(matrix + RK_OFFSET, operand(tl.where(t >= s, rk, 0.0), PRECISION))


@triton.jit(do_not_specialize=["split"])
def _wkv7_scan(
    R: tl.tensor, LogW: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor,  # [T, H, N]
    Intra: tl.tensor,  # from `_wkv7_intra_chunk`
    Pieces: tl.tensor,  # the batch's table
    Initial: tl.tensor,  # [slots, H, N values, N keys], or None for zeros
    Transitions: tl.tensor,  # [split, H, 2 * N, N], each addend above its multiplier
    Final: tl.tensor,  # [slots, H, N values, N keys], written unless None
    Y: tl.tensor, U: tl.tensor,  # [T, H, N], each written unless None
    BlockStates: tl.tensor,  # [blocks, H, N keys, N values], written unless None
    split: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BV: tl.constexpr, BLOCK: tl.constexpr, REVERSE: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Carry BV rows of one head's state through the chunks of a piece. The grid is `(pieces * H, N // BV)`.

    Every equation is transposed, so that a tile is `[channels, CHUNK]` and the state's rows fill a tensor core. In an
    intra-chunk matrix, s is the row and t the column.

    Without Y it writes the piece's transition, and the grid is `(split * H, 2 * N // BV)`. The state then has 2 * N
    rows. The first N start as zeros and become the addend, and the others start as the identity and become the
    multiplier.
    """
    CHUNKS_PER_BLOCK: tl.constexpr = BLOCK // CHUNK
    head = tl.program_id(0) % H
    piece = (tl.program_id(0) // H).to(tl.int64)
    value = tl.program_id(1) * BV + tl.arange(0, BV)[:, None]
    key = tl.arange(0, N)[None, :]
    t = tl.arange(0, CHUNK)[None, :]
    s = tl.arange(0, CHUNK)[:, None]
    key_row = tl.arange(0, N)[:, None]
    join(PDL)
    entry = Pieces + piece * PIECE_COLUMNS
    first_row = tl.load(entry).to(tl.int64)
    tokens = tl.load(entry + PIECE_END) - tl.load(entry)
    first_block = tl.load(entry + PIECE_FIRST_BLOCK).to(tl.int64)
    slot_start = (tl.load(entry + PIECE_SLOT).to(tl.int64) * H + head) * N * N
    transition_start = (piece * H + head) * 2 * N * N
    is_last = tl.load(entry + PIECE_RANK) == (0 if REVERSE else tl.load(entry + PIECE_SIBLINGS) - 1)

    if Y is None:
        state = tl.where(value == N + key, 1.0, 0.0)
        tokens = tl.where(is_last, 0, tokens)  # no piece starts where the last one ends
    elif piece < split:
        state = tl.load(Transitions + transition_start + value * N + key)  # left by `_wkv7_chain_pieces`
    elif Initial is None:
        state = tl.zeros([BV, N], tl.float32)
    else:
        state = tl.load(Initial + slot_start + value * N + key, tl.load(entry + PIECE_FRESH) == 0, 0.0)

    chunks = tl.cdiv(tokens, CHUNK)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step if REVERSE else step
        start = ((first_row + chunk * CHUNK) * H + head) * N
        mask = t < tokens - chunk * CHUNK
        key_offsets = t * (H * N) + key_row
        value_offsets = t * (H * N) + value
        record = Intra + ((first_block * CHUNKS_PER_BLOCK + chunk) * H + head) * (DECAY_OFFSET + N)
        matrix = record + (s * CHUNK + t if REVERSE else t * CHUNK + s)
        log_w = tl.load(LogW + start + key_offsets, mask, 0.0)
        # The rows of a multiplier, from N on, take zeros as their values.
        v = tl.load(V + start + value_offsets, mask & (tl.program_id(1) < N // BV), 0.0).to(tl.float32)

        # Decay the readers a and r from the chunk's start, and the writers b and k to its end.
        decay_to_end = exp(masked_sums(log_w, ones_where(s > t, log_w), PRECISION))
        a = tl.load(A + start + key_offsets, mask, 0.0)
        a = a * exp(masked_sums(log_w, ones_where(s < t, log_w), PRECISION))
        r = tl.load(R + start + key_offsets, mask, 0.0)
        r = operand(r * exp(masked_sums(log_w, ones_where(s <= t, log_w), PRECISION)), PRECISION)
        b = tl.load(B + start + key_offsets, mask, 0.0) * decay_to_end
        k = operand(tl.load(K + start + key_offsets, mask, 0.0) * decay_to_end, PRECISION)
        ak = tl.load(matrix + AK_OFFSET)
        rb = tl.load(matrix + RB_OFFSET)
        if REVERSE:
            a, b = b, a
            r, k = k, r
            ak, rb = rb, ak

        old_state = operand(state, PRECISION)
        if BlockStates is not None:  # noqa: SIM102 (this test is made at compile time)
            # The scan enters a block here. Backward, its first step may enter one that is not full.
            if (chunk % CHUNKS_PER_BLOCK == (CHUNKS_PER_BLOCK - 1 if REVERSE else 0)) | (step == 0):
                block = first_block + chunk // CHUNKS_PER_BLOCK
                tl.store(BlockStates + (block * H + head) * N * N + key * N + value, old_state)

        # U = inverse(I - ab) @ (A @ S.T + ak @ V)
        rounded_a = operand(a, PRECISION)
        u = tl.dot(v, ak, input_precision=PRECISION)
        u = tl.dot(old_state, rounded_a, u, input_precision=PRECISION)
        if PRECISION == "tf32":  # a repeated key leaves u far smaller than the state, so a's rounding error counts
            u = tl.dot(old_state, a - rounded_a, u, input_precision=PRECISION)
        u = operand(u, PRECISION)
        inverse = tl.load(matrix)
        u = operand(tl.dot(u, inverse, input_precision=PRECISION), PRECISION)

        # Y = R @ S.T + rb @ U + rk @ V
        if Y is not None:
            rk = tl.load(matrix + RK_OFFSET)
            y = tl.dot(v, rk, input_precision=PRECISION)
            y = tl.dot(old_state, r, y, input_precision=PRECISION)
            y = tl.dot(u, rb, y, input_precision=PRECISION)
            tl.store(Y + start + value_offsets, y, mask)
        if U is not None:
            tl.store(U + start + value_offsets, u, mask)

        # S = S * decay + U.T @ B + V.T @ K
        state *= tl.load(record + DECAY_OFFSET + key)
        state = tl.dot(v, tl.trans(k), state, input_precision=PRECISION)
        state = tl.dot(u, tl.trans(operand(b, PRECISION)), state, input_precision=PRECISION)

    if Y is None:
        tl.store(Transitions + transition_start + value * N + key, state)
    elif Final is not None:
        tl.store(Final + slot_start + value * N + key, state, is_last)


@triton.jit
def _wkv7_chain_pieces(
    Transitions: tl.tensor,  # [split, H, 2 * N, N], each addend above its multiplier. The addends are overwritten.
    Pieces: tl.tensor,  # the batch's table
    Initial: tl.tensor,  # [slots, H, N values, N keys], or None for zeros
    H: tl.constexpr, N: tl.constexpr, REVERSE: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Apply a split sequence's transitions in turn, and replace each addend with the state before its piece.

    The grid is `(split * H, N // CHAIN_ROWS)`. Only the programs of a sequence's first piece have work.
    """
    head = tl.program_id(0) % H
    first_piece = (tl.program_id(0) // H).to(tl.int64)
    key = tl.arange(0, N)[None, :]
    value = tl.program_id(1) * CHAIN_ROWS + tl.arange(0, CHAIN_ROWS)[:, None]
    offsets = value * N + key
    entry = Pieces + first_piece * PIECE_COLUMNS
    join(PDL)
    pieces = tl.where(tl.load(entry + PIECE_RANK) == 0, tl.load(entry + PIECE_SIBLINGS), 0)
    state = tl.zeros([CHAIN_ROWS, N], tl.float32)
    if Initial is not None:
        slot_start = (tl.load(entry + PIECE_SLOT).to(tl.int64) * H + head) * N * N
        state = tl.load(Initial + slot_start + offsets, tl.load(entry + PIECE_FRESH) == 0, 0.0)
    for step in range(pieces):
        piece = first_piece + (pieces - 1 - step if REVERSE else step)
        transition = Transitions + (piece * H + head) * 2 * N * N
        addend = tl.load(transition + offsets)
        multiplier = tl.load(transition + (N + tl.arange(0, N)[:, None]) * N + key)
        next_state = tl.dot(state, multiplier, addend, input_precision=PRECISION)
        tl.debug_barrier()  # every thread has read the addend before any overwrites it
        tl.store(transition + offsets, state)
        state = next_state


def new_intra(r: Tensor, blocks: Tensor) -> Tensor:
    """Allocate fp32 `[chunks, H, 4 * CHUNK * CHUNK + N]` for inputs like r. Every block has the room of a full one."""
    chunks = blocks.shape[0] * (sizes.block_length(r.itemsize) // sizes.CHUNK)
    return r.new_empty(chunks, r.shape[1], DECAY_OFFSET.value + r.shape[2], dtype=torch.float32)


def intra_chunk(inputs: list[Tensor], blocks: Tensor) -> Tensor:
    """Return the intra-chunk matrices and the decay of every chunk, in a tensor from `new_intra`.

    `inputs` are r, log_w, k, v, a and b, each `[T, H, N]`.
    """
    r, log_w, k, _, a, b = inputs
    heads, dim = int(r.shape[1]), int(r.shape[2])
    intra = new_intra(r, blocks)
    options = sizes.intra_chunk(dim)
    launch(
        _wkv7_intra_chunk, (intra.shape[0] * heads,), r, log_w, k, a, b, blocks, intra,
        H=heads, N=dim, BLOCK=sizes.block_length(r.itemsize), PRECISION=PRECISIONS[r.dtype],
        num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
    return intra


def scan(
    inputs: list[Tensor],
    intra: Tensor | None,
    pieces: Tensor,
    split: int,
    *,
    initial: Tensor | None,
    final: Tensor | None,
    y: Tensor,
    u: Tensor | None = None,
    block_states: Tensor | None = None,
    reverse: bool = False,
    on_hopper: bool = False,
) -> None:
    """Scan every piece, and write `y` and those of `final`, `u` and `block_states` that are given.

    Args:
        inputs: r, log_w, k, v, a and b, each `[T, H, N]`.
        intra: The result of `intra_chunk`.
        pieces, split: Those of the `StateBatch`.
        initial, final: States `[slots, H, N, N]`. They may be one tensor. Without `initial`, sequences start at zero.
        y, u: Each is `[T, H, N]`.
        block_states: `[blocks, H, N, N]`, for the transposed state with which the scan enters each block.
        reverse: Scan the gradients, backward in time. Then dy takes the place of v, and the gradient of the final
            states that of `initial`. `y` receives dv, `u` receives du, and `final` the gradient of the initial states.
        on_hopper: Use the kernel for Hopper, which needs no `intra_chunk`. `intra` is then None or from `new_intra`,
            and the forward scan keeps the blocks' inverses there for the reverse one.
    """
    r = inputs[0]
    heads, dim = int(r.shape[1]), int(r.shape[2])
    precision = PRECISIONS[r.dtype]
    state_rows = dim if on_hopper else sizes.scan_rows(dim, r.itemsize)
    options = sizes.scan(dim)
    constants: dict[str, Any] = {
        "H": heads,
        "N": dim,
        "BV": state_rows,
        "BLOCK": sizes.block_length(r.itemsize),
        "REVERSE": reverse,
        "STAGES": options.stages,
        "PRECISION": precision,
        "num_warps": options.warps,
        "maxnreg": options.registers,
    }
    transitions = r.new_empty(max(split, 1), heads, 2 * dim, dim, dtype=torch.float32)

    def launch_scan(grid: tuple[int, int], intra: Tensor | None, *tensors: Tensor | None) -> None:
        if on_hopper:
            from . import kernels_hopper_scan

            kernels_hopper_scan.launch_scan(grid, *inputs, intra, pieces, *tensors, split, heads=heads, reverse=reverse)
        else:
            launch(_wkv7_scan, grid, *inputs, intra, pieces, *tensors, split, **constants)

    # Where no sequence is split, the first two grids are empty.
    launch_scan(
        (split * heads, 2 * dim // state_rows),
        None if on_hopper and not reverse else intra,  # only the last launch writes the inverses
        None, transitions, None,  # Initial, Transitions, Final
        None, None, None,  # Y, U, BlockStates
    )  # fmt: skip
    launch(
        _wkv7_chain_pieces, (split * heads, dim // CHAIN_ROWS.value), transitions, pieces, initial,
        H=heads, N=dim, REVERSE=reverse, PRECISION="ieee" if precision == "ieee" else "tf32x3", num_stages=1,
    )  # fmt: skip
    launch_scan((pieces.shape[0] * heads, dim // state_rows), intra, initial, transitions, final, y, u, block_states)
