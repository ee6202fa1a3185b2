"""The gradients of r, log_w, k, a and b, a block at a time, from what the forward and the reverse scan left.

With u and du known, the recurrence is gated linear attention. It has two queries, the **readers** a and r, whose
results have the gradients du and dy. It has two keys, the **writers** b and k, whose values are u and v. So a block
needs no inverse, and can be longer than a chunk.

Let S be the state before a block, dS the gradient of the state after it, and `g_t` the sum of log_w from the block's
first token through token t. A capital letter is the block's rows of a tensor, with readers and writers scaled:

    A_t = a_t * exp(g_{t-1})      R_t = r_t * exp(g_t)      B_t = b_t * exp(-g_t)      K_t = k_t * exp(-g_t)

`_wkv7_reader_gradients` computes the first two lines, and `_wkv7_writer_gradients` the others:

    dR = dY @ S + tril(dY @ U.T) @ B + tril(dY @ V.T) @ K
    dA = dU @ S + tril(dU @ U.T, -1) @ B + tril(dU @ V.T, -1) @ K
    dB = U @ dS * exp(g_end) + triu(U @ dU.T, 1) @ A + triu(U @ dY.T) @ R
    dK = V @ dS * exp(g_end) + triu(V @ dU.T, 1) @ A + triu(V @ dY.T) @ R

A token's log_w is a term of g from that token on, so its gradient is a sum over the rest of the block:

    dlog_w_t = sum(dR_s * R_s for s >= t) + sum(dA_s * A_s for s > t)
             - sum(dB_s * B_s + dK_s * K_s for s >= t) + (dS * S_end).sum(values)

The readers' kernel runs first, and leaves the first line in `ReaderDLogW`. A reader and a writer that both come after
t add the same term to the first line and to the second. Both kernels form it from the same rounded operands, so that
it cancels.

Where a block decays so far that `exp(-g)` would overflow, both kernels leave it and mark it in `Overflows`, and
`_wkv7_gradients_by_token` takes it. RWKV-7's decays are never that strong.

On Hopper, one kernel of `kernels_hopper_backward.py` takes the place of the two for bf16 heads of 64.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch, touch
from . import sizes
from .kernels_tiles import (
    BLOCK_COLUMNS,
    BLOCK_END,
    MAX_LOG_DECAY,
    PRECISIONS,
    exp,
    masked_sums,
    ones_where,
    operand,
)


@triton.jit
def _locate_block(
    Blocks: tl.tensor, H: tl.constexpr, N: tl.constexpr, BK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return where this program's block starts in a tensor `[T, H, N]` and in the states, its tokens and first key."""
    block_head = (tl.program_id(0) // (N // BK)).to(tl.int64)
    entry = Blocks + block_head // H * BLOCK_COLUMNS
    first_row = tl.load(entry)
    start = (first_row.to(tl.int64) * H + block_head % H) * N
    return start, block_head * N * N, tl.load(entry + BLOCK_END) - first_row, tl.program_id(0) % (N // BK) * BK


@triton.jit
def _prefetch(
    tiles: tl.tuple, State: tl.tensor, tokens: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Bring a state `[N, N]`, and a block's rows at each of the pointers `tiles`, into L2, by touching half rows.

    The loads that follow wait for each other, so each would otherwise wait for memory in turn.
    """
    for i in tl.static_range(len(tiles)):
        half_row = tl.arange(0, 2 * BLOCK)
        touch(tiles[i] + tl.minimum(half_row // 2, tokens - 1) * (H * N) + half_row % 2 * (N // 2), PDL)
    half_row = tl.arange(0, 2 * N)
    touch(State + half_row // 2 * N + half_row % 2 * (N // 2), PDL)


@triton.jit
def _load_scaled(pointers: tl.tensor, mask: tl.tensor, log_scale: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Load a tile, multiply it by `exp(log_scale)`, and round it as an operand."""
    return operand(tl.load(pointers, mask, 0.0) * exp(log_scale), PRECISION)


@triton.jit
def _load_fp32(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.float32)


@triton.jit
def _dot_transposed(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `left @ right.T` in fp32. Tiles of one 16-bit dtype are multiplied as they are, which loses nothing."""
    if left.dtype == right.dtype and not left.dtype.is_fp32():
        return tl.dot(left, tl.trans(right))
    else:
        return tl.dot(left.to(tl.float32), tl.trans(right.to(tl.float32)), input_precision=PRECISION)


@triton.jit
def _add_attention(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, causal: tl.tensor, rows: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """Return `total + where(causal, left @ right.T, 0) @ rows`, which is linear attention within the block."""
    weights = operand(tl.where(causal, _dot_transposed(left, right, PRECISION), 0.0), PRECISION)
    return tl.dot(weights, rows, total, input_precision=PRECISION)


@triton.jit
def _reverse_cumsum(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return the sum of each row of `x[BLOCK, BK]` with all later rows.

    For bf16 inputs it is a product with a mask on the tensor cores, with x as a high and a low bf16 part.
    """
    if PRECISION == "tf32":
        later = (tl.arange(0, x.shape[0])[:, None] <= tl.arange(0, x.shape[0])[None, :]).to(tl.bfloat16)
        high = x.to(tl.bfloat16)
        low = (x - high.to(tl.float32)).to(tl.bfloat16)
        return tl.dot(later, high, tl.dot(later, low))
    else:
        return tl.cumsum(x, 0, reverse=True)


@triton.jit
def _wkv7_reader_gradients(
    LogW: tl.tensor, A: tl.tensor, R: tl.tensor, DU: tl.tensor, DY: tl.tensor,  # [T, H, N]
    States: tl.tensor,  # [blocks, H, N keys, N values], the state before each block
    B: tl.tensor, K: tl.tensor, U: tl.tensor, V: tl.tensor,  # [T, H, N]
    DA: tl.tensor, DR: tl.tensor, ReaderDLogW: tl.tensor,  # [T, H, N], written
    Blocks: tl.tensor,  # the batch's table
    Overflows: tl.tensor,  # a flag for each program, written
    H: tl.constexpr, N: tl.constexpr, BK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write da, dr and the readers' part of dlog_w, for BK key channels of one block and head.

    The grid is `(blocks * H * N // BK,)`.
    """
    t = tl.arange(0, BLOCK)[:, None]
    s = tl.arange(0, BLOCK)[None, :]
    join(PDL)
    start, state_start, tokens, first_key = _locate_block(Blocks, H, N, BK)
    if tokens == 0:  # padding
        tl.store(Overflows + tl.program_id(0), False)
        return
    key = first_key + tl.arange(0, BK)[None, :]
    mask = t < tokens

    # From here on, every pointer is at this block and head.
    LogW, A, R, DU, DY = LogW + start, A + start, R + start, DU + start, DY + start
    DA, DR = DA + start, DR + start
    B, K, U, V = B + start, K + start, U + start, V + start
    State = States + state_start
    ReaderDLogW += start
    keys = t * (H * N) + key
    values = t * (H * N) + tl.arange(0, N)[None, :]
    _prefetch((B, K, DU, DY, U, V, A, R), State, tokens, H, N, BLOCK, PDL)
    state_offsets = (first_key + tl.arange(0, BK)[:, None]) * N + tl.arange(0, N)[None, :]
    log_w = tl.load(LogW + keys, mask, 0.0)
    overflows = tl.max(tl.sum(tl.abs(log_w.to(tl.float32)), 0)) >= MAX_LOG_DECAY
    tl.store(Overflows + tl.program_id(0), overflows)
    if overflows:
        return

    log_decay = masked_sums(ones_where(t >= s, log_w), log_w, PRECISION)  # g_t
    b = _load_scaled(B + keys, mask, -log_decay, PRECISION)
    k = _load_scaled(K + keys, mask, -log_decay, PRECISION)
    dy = tl.load(DY + values, mask, 0.0)
    state = tl.load(State + state_offsets)
    u = tl.load(U + values, mask, 0.0)

    dr = _dot_transposed(dy, state, PRECISION)
    dr = _add_attention(dr, dy, u, t >= s, b, PRECISION)
    dr = _add_attention(dr, dy, tl.load(V + values, mask, 0.0), t >= s, k, PRECISION)
    tl.store(DR + keys, dr * exp(log_decay), mask)
    r_terms = dr * _load_scaled(R + keys, mask, log_decay, PRECISION)

    du = tl.load(DU + values, mask, 0.0)
    da = _dot_transposed(du, state, PRECISION)
    da = _add_attention(da, du, u, t > s, b, PRECISION)
    da = _add_attention(da, du, tl.load(V + values, mask, 0.0), t > s, k, PRECISION)
    log_decay_before = log_decay - tl.load(LogW + keys, mask, 0.0).to(tl.float32)  # g_{t-1}
    tl.store(DA + keys, da * exp(log_decay_before), mask)
    a_terms = da * _load_scaled(A + keys, mask, log_decay_before, PRECISION)

    tl.store(ReaderDLogW + keys, _reverse_cumsum(r_terms + a_terms, PRECISION) - a_terms, mask)


@triton.jit
def _wkv7_writer_gradients(
    LogW: tl.tensor, B: tl.tensor, K: tl.tensor, U: tl.tensor, V: tl.tensor,  # [T, H, N]
    DStates: tl.tensor,  # [blocks, H, N keys, N values], the gradient of the state after each block
    A: tl.tensor, R: tl.tensor, DU: tl.tensor, DY: tl.tensor,  # [T, H, N]
    States: tl.tensor,  # [blocks, H, N keys, N values], the state before each block
    DB: tl.tensor, DK: tl.tensor,  # [T, H, N], written
    ReaderDLogW: tl.tensor,  # [T, H, N], from `_wkv7_reader_gradients`
    DLogW: tl.tensor,  # [T, H, N], written
    Blocks: tl.tensor,  # the batch's table
    Overflows: tl.tensor,  # a flag for each program
    H: tl.constexpr, N: tl.constexpr, BK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write db, dk and dlog_w, for BK key channels of one block and head. The grid is `(blocks * H * N // BK,)`."""
    t = tl.arange(0, BLOCK)[:, None]
    s = tl.arange(0, BLOCK)[None, :]
    join(PDL)
    start, state_start, tokens, first_key = _locate_block(Blocks, H, N, BK)
    if (tokens == 0) | tl.load(Overflows + tl.program_id(0)):
        return
    key = first_key + tl.arange(0, BK)[None, :]
    mask = t < tokens

    # From here on, every pointer is at this block and head.
    LogW, B, K, U, V = LogW + start, B + start, K + start, U + start, V + start
    DB, DK = DB + start, DK + start
    A, R, DU, DY = A + start, R + start, DU + start, DY + start
    DState, State = DStates + state_start, States + state_start
    ReaderDLogW, DLogW = ReaderDLogW + start, DLogW + start
    keys = t * (H * N) + key
    values = t * (H * N) + tl.arange(0, N)[None, :]
    _prefetch((A, R, U, V, DU, DY, B, K), DState, tokens, H, N, BLOCK, PDL)
    state_offsets = (first_key + tl.arange(0, BK)[:, None]) * N + tl.arange(0, N)[None, :]
    log_w = tl.load(LogW + keys, mask, 0.0)

    log_decay = masked_sums(ones_where(t >= s, log_w), log_w, PRECISION)  # g_t
    a = _load_scaled(A + keys, mask, log_decay - log_w, PRECISION)
    r = _load_scaled(R + keys, mask, log_decay, PRECISION)
    block_decay = exp(tl.sum(log_w.to(tl.float32), 0, keep_dims=True))  # exp(g_end)
    # (dS * S_end).sum(values) has a part from the state before the block, and below, a part from each writer.
    end_term = tl.sum(tl.load(DState + state_offsets) * tl.load(State + state_offsets), 1)[None, :] * block_decay
    writer_terms = tl.zeros_like(log_decay)
    for i in tl.static_range(2):  # b, which writes u, and then k, which writes v
        written = tl.load((U, V)[i] + values, mask, 0.0)
        dwriter = _dot_transposed(written, tl.load(DState + state_offsets), PRECISION) * block_decay
        end_term += tl.sum(dwriter * _load_scaled((B, K)[i] + keys, mask, -log_decay, PRECISION), 0, keep_dims=True)
        dwriter = _add_attention(dwriter, written, tl.load(DU + values, mask, 0.0), t < s, a, PRECISION)
        dwriter = _add_attention(dwriter, written, tl.load(DY + values, mask, 0.0), t <= s, r, PRECISION)
        tl.store((DB, DK)[i] + keys, dwriter * exp(-log_decay), mask)
        writer_terms += dwriter * _load_scaled((B, K)[i] + keys, mask, -log_decay, PRECISION)
    dlog_w_pointers = DLogW + keys
    dlog_w = tl.load(ReaderDLogW + keys, mask, 0.0) - _reverse_cumsum(writer_terms, PRECISION) + end_term
    tl.store(dlog_w_pointers, dlog_w, mask)


@triton.jit
def _wkv7_gradients_by_token(
    R: tl.tensor, LogW: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor,  # [T, H, N]
    U: tl.tensor, DU: tl.tensor, DY: tl.tensor,  # [T, H, N]
    States: tl.tensor, DStates: tl.tensor,  # [blocks, H, N keys, N values]: before each block, and the gradient after
    DR: tl.tensor, DLogW: tl.tensor, DK: tl.tensor, DA: tl.tensor, DB: tl.tensor,  # [T, H, N], written
    Blocks: tl.tensor,  # the batch's table
    Overflows: tl.tensor,  # a flag for each program
    H: tl.constexpr, N: tl.constexpr, BK: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of BK key channels of a block that decays too far to be scaled. The grid is the others'.

    It replays the recurrence on `state[N, BK]` for the readers, and carries its gradient back in time for the writers.
    """
    join(PDL)
    if not tl.load(Overflows + tl.program_id(0)):
        return
    start, state_start, tokens, first_key = _locate_block(Blocks, H, N, BK)
    t = tl.arange(0, BLOCK)[:, None]
    key = first_key + tl.arange(0, BK)[None, :]
    value = tl.arange(0, N)[:, None]

    state = tl.load(States + state_start + key * N + value)
    reader_terms = tl.zeros([BLOCK, BK], tl.float32)  # row t is `dr_t * r_t + da_{t+1} * a_{t+1}`
    for token in range(tokens):
        keys = start + token * (H * N) + key
        values = start + token * (H * N) + value
        da = tl.sum(state * _load_fp32(DU + values), 0, keep_dims=True)
        state *= exp(_load_fp32(LogW + keys))
        state += _load_fp32(U + values) * _load_fp32(B + keys) + _load_fp32(V + values) * _load_fp32(K + keys)
        dr = tl.sum(state * _load_fp32(DY + values), 0, keep_dims=True)
        tl.store(DA + keys, da)
        tl.store(DR + keys, dr)
        reader_terms += tl.where(t == token - 1, da * _load_fp32(A + keys), 0.0)
        reader_terms += tl.where(t == token, dr * _load_fp32(R + keys), 0.0)

    dstate = tl.load(DStates + state_start + key * N + value)
    dlog_w = tl.sum(state * dstate, 0, keep_dims=True)
    for step in range(tokens):
        token = tokens - 1 - step
        keys = start + token * (H * N) + key
        values = start + token * (H * N) + value
        dstate += _load_fp32(DY + values) * _load_fp32(R + keys)
        db = tl.sum(dstate * _load_fp32(U + values), 0, keep_dims=True)
        dk = tl.sum(dstate * _load_fp32(V + values), 0, keep_dims=True)
        dstate = dstate * exp(_load_fp32(LogW + keys)) + _load_fp32(DU + values) * _load_fp32(A + keys)
        dlog_w += tl.sum(tl.where(t == token, reader_terms, 0.0), 0, keep_dims=True)
        dlog_w -= db * _load_fp32(B + keys) + dk * _load_fp32(K + keys)
        tl.store(DB + keys, db)
        tl.store(DK + keys, dk)
        tl.store(DLogW + keys, dlog_w)


def block_gradients(
    inputs: list[Tensor],
    blocks: Tensor,
    *,
    u: Tensor,
    du: Tensor,
    dy: Tensor,
    block_states: Tensor,
    block_dstates: Tensor,
    on_hopper: bool = False,
) -> list[Tensor]:
    """Return the gradients of r, log_w, k, a and b.

    `inputs` are r, log_w, k, v, a and b. Each of them, and u, du and dy, is `[T, H, N]`. `block_states` and
    `block_dstates` are `[blocks, H, N, N]`, as the forward and the reverse `scan` left them. `on_hopper` chooses
    the kernel for Hopper, and needs `suits_hopper`.
    """
    r, log_w, k, v, a, b = inputs
    heads, dim = int(r.shape[1]), int(r.shape[2])
    grads = [tensor.new_empty(tensor.shape) for tensor in (r, log_w, k, a, b)]
    precision = PRECISIONS[r.dtype]
    keys = dim if on_hopper else sizes.gradient_keys(dim, one_product=precision == "tf32")
    grid = (blocks.shape[0] * heads * (dim // keys),)
    overflows = r.new_empty(grid, dtype=torch.bool)
    tensors = (*inputs, u, du, dy, block_states, block_dstates, *grads, blocks, overflows)
    constants: dict[str, Any] = {"H": heads, "N": dim, "BK": keys, "BLOCK": sizes.block_length(r.itemsize)}
    constants["num_warps"] = sizes.gradients(dim).warps
    if on_hopper:
        from . import kernels_hopper_backward

        kernels_hopper_backward.block_gradients(tensors, grid, heads)
    else:
        dr, dlog_w, dk, da, db = grads
        reader_dlog_w = r.new_empty(r.shape, dtype=torch.float32)
        readers = (a, r, du, dy, block_states)
        writers = (b, k, u, v)
        launch(
            _wkv7_reader_gradients, grid, log_w, *readers, *writers, da, dr, reader_dlog_w, blocks, overflows,
            PRECISION=precision, **constants,
        )  # fmt: skip
        launch(
            _wkv7_writer_gradients, grid, log_w, *writers, block_dstates, *readers,
            db, dk, reader_dlog_w, dlog_w, blocks, overflows,
            PRECISION=precision, **constants,
        )  # fmt: skip
    launch(_wkv7_gradients_by_token, grid, *tensors, **constants)
    return grads
