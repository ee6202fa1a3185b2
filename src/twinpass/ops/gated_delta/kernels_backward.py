"""The backward kernels of the gated delta rule: the scan backward in time, and then each block's gradients at once.

The package's docstring has the scan's equations. Given its X and the forward scan's errors E, a block is linear
attention in which q and k read, and k writes `beta * e`. With D over the whole block, `S_0` before it and `dS` after:

    dP = D * (dO @ E.T) * beta.T                     on and below the diagonal: a query reads an earlier write
    dA = -beta * D * (X @ E.T) * beta.T              below the diagonal: a key does
    dQ = dP @ K + exp(G) * dO @ S_0.T
    dK = (dA + dA.T) @ K + dP.T @ Q - beta * exp(G) * X @ S_0.T + beta * exp(G_end - G) * E @ dS.T

`dg_t` is the sum of those terms in which something written before token t is read at t or later. The block's first
state counts as written before all its tokens, and its last state as read after them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from . import sizes
from .arguments import DeltaInputs
from .kernels import GATES_TILE, Saved, SolvedChunks, head_constants
from .kernels_tiles import (
    BLOCK_COLUMNS,
    BLOCK_TOKENS,
    CHUNK,
    CHUNK_DECAY,
    FACTORS_SIZE,
    INVERSE_LOW,
    KEY_FACTORS,
    MATRICES_SIZE,
    MIN_LOG_DECAY,
    MIXING,
    MIXING_LOW,
    SEQUENCE_COLUMNS,
    SEQUENCE_FIRST_BLOCK,
    SEQUENCE_FIRST_CHUNK,
    SEQUENCE_SLOT,
    SEQUENCE_TOKENS,
    WRITE_FACTORS,
    decays,
    diagonal,
    dot,
    dot_both_parts,
    dot_parts,
    exp,
    gates,
    similarities,
    split_product,
    within,
)


@triton.jit(do_not_specialize=["tokens"])
def _delta_gates_backward(
    A: tl.tensor, B: tl.tensor,  # [T, H]
    LogRate: tl.tensor, Bias: tl.tensor,  # [H]
    DG: tl.tensor, DBeta: tl.tensor,  # [T, H]
    DA: tl.tensor, DB: tl.tensor,  # [T, H], written
    Sums: tl.tensor,  # [programs, 2, H], written: these rows' share of the gradients of the log rate and the bias
    tokens: tl.tensor, a_stride: tl.tensor, b_stride: tl.tensor,
    H: tl.constexpr, BH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of the gates' inputs for ROWS tokens."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.arange(0, BH)[None, :]
    mask = (row < tokens) & (head < H)
    join(PDL)
    a = tl.load(A + row * a_stride + head, mask, 0.0).to(tl.float32)
    b = tl.load(B + row * b_stride + head, mask, 0.0).to(tl.float32)
    log_rate = tl.load(LogRate + head, head < H, 0.0)
    bias = tl.load(Bias + head, head < H, 0.0).to(tl.float32)
    dg = tl.load(DG + row * H + head, mask, 0.0)
    dbeta = tl.load(DBeta + row * H + head, mask, 0.0)
    g, beta = gates(a, b, log_rate, bias)
    da = -dg * exp(log_rate) * tl.sigmoid(a + bias)
    tl.store(DA + row * H + head, da, mask)
    tl.store(DB + row * H + head, dbeta * beta * tl.sigmoid(-b), mask)
    sums = Sums + tl.program_id(0).to(tl.int64) * 2 * H + head
    tl.store(sums, tl.sum(dg * g, 0, keep_dims=True), head < H)
    tl.store(sums + H, tl.sum(da, 0, keep_dims=True), head < H)


def gates_backward(
    a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor, dg: Tensor, dbeta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of a and b, and fp32 `[parts, 2, H]` that sum to those of `log_rate` and `bias`."""
    tokens, heads = a.shape
    rows = max(GATES_TILE // next_pow2(heads), 1)
    programs = ceil_div(tokens, rows)
    da = a.new_empty(a.shape)
    db = b.new_empty(b.shape)
    sums = a.new_empty(programs, 2, heads, dtype=torch.float32)
    launch(
        _delta_gates_backward, (programs,), a, b, log_rate, bias, dg, dbeta, da, db, sums,
        tokens, a.stride(0), b.stride(0), H=heads, BH=next_pow2(heads), ROWS=rows,
    )  # fmt: skip
    return da, db, sums


@triton.jit
def _delta_scan_backward(
    Q: tl.tensor, K: tl.tensor,  # [T, HK, DK]
    DOut: tl.tensor,  # [T, H, DV]
    Matrices: tl.tensor, Factors: tl.tensor,  # those of `SolvedChunks`
    Sequences: tl.tensor,  # the batch's table
    DFinal: tl.tensor,  # [sequences, H, DV, DK], or None for zeros
    DInitial: tl.tensor,  # likewise, written unless None
    X: tl.tensor,  # [T, H, DV], written
    BlockDStates: tl.tensor,  # [blocks, H, DV, DK], written: the gradient of the state after each block
    q_stride: tl.tensor, k_stride: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    CHUNKS_PER_BLOCK: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Carry BV rows of the gradient of a head's state back through a sequence. The grid is that of `_delta_scan`."""
    TILES: tl.constexpr = (DV + BV - 1) // BV
    DTYPE: tl.constexpr = K.dtype.element_ty
    head = tl.program_id(0) // TILES % H
    key_head = head // GROUP
    value = tl.program_id(0) % TILES * BV + tl.arange(0, BV)[:, None]
    key = tl.arange(0, BK)[None, :]
    t_row = tl.arange(0, CHUNK)[:, None]
    t = tl.arange(0, CHUNK)[None, :]
    in_state = within(value, DV) & within(key, DK)
    entry = Sequences + tl.program_id(0) // (TILES * H) * SEQUENCE_COLUMNS
    join(PDL)
    first_row = tl.load(entry).to(tl.int64)
    tokens = tl.load(entry + SEQUENCE_TOKENS)
    slot = tl.load(entry + SEQUENCE_SLOT).to(tl.int64)
    first_chunk = tl.load(entry + SEQUENCE_FIRST_CHUNK).to(tl.int64)
    first_block = tl.load(entry + SEQUENCE_FIRST_BLOCK).to(tl.int64)
    state_offsets = value * DK + key
    if DFinal is None:
        dstate = tl.zeros([BV, BK], tl.float32)
    else:
        dstate = tl.load(DFinal + (slot * H + head) * DV * DK + state_offsets, in_state, 0.0)

    chunks = tl.cdiv(tokens, CHUNK)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        row = first_row + chunk * CHUNK
        has_row = t_row < tokens - chunk * CHUNK
        has_value = (t < tokens - chunk * CHUNK) & within(value, DV)
        value_start = (row * H + head) * DV
        value_offsets = t * (H * DV) + value
        q = tl.load(Q + row * q_stride + key_head * DK + (t_row * q_stride + key), has_row & within(key, DK), 0.0)
        k = tl.load(K + row * k_stride + key_head * DK + (t_row * k_stride + key), has_row & within(key, DK), 0.0)
        doutput = tl.load(DOut + value_start + value_offsets, has_value, 0.0)
        record = (first_chunk + chunk) * H + head
        matrix = Matrices + record * MATRICES_SIZE + (t_row * CHUNK + t)
        factors = Factors + record * FACTORS_SIZE

        rounded = dstate.to(DTYPE)
        if (chunk % CHUNKS_PER_BLOCK == CHUNKS_PER_BLOCK - 1) | (step == 0):
            block = first_block + chunk // CHUNKS_PER_BLOCK
            tl.store(BlockDStates + (block * H + head) * DV * DK + state_offsets, rounded, in_state)
        high, low = split_product(dot(rounded, tl.trans(k)), tl.load(factors + WRITE_FACTORS + t), DTYPE)
        x = dot_both_parts(high, low, tl.load(matrix), tl.load(matrix + INVERSE_LOW))
        if not DTYPE.is_fp32():
            x = dot(doutput, tl.load(matrix + MIXING_LOW, has_row, 0.0), x)
        x = dot(doutput, tl.load(matrix + MIXING, has_row, 0.0), x)

        dstate *= tl.load(factors + CHUNK_DECAY + value % CHUNK)
        high, low = split_product(doutput.to(tl.float32), tl.load(factors + t), DTYPE)
        dstate = dot_parts(high, low, q, dstate)
        high, low = split_product(x, -tl.load(factors + KEY_FACTORS + t), DTYPE)
        dstate = dot_parts(high, low, k, dstate)
        tl.store(X + value_start + value_offsets, x, has_value)

    if DInitial is not None:
        tl.store(DInitial + (slot * H + head) * DV * DK + state_offsets, dstate, in_state)


def scan_backward(
    inputs: DeltaInputs,
    solved: SolvedChunks,
    sequences: Tensor,
    doutput: Tensor,
    *,
    dfinal: Tensor | None,
    dinitial: Tensor | None,
    block_dstates: Tensor,
) -> Tensor:
    """Return X `[T, H, DV]`, and write `block_dstates`, and `dinitial` if it is given."""
    q, k, v, _, _ = inputs
    _, heads, value_dim = v.shape
    x = v.new_empty(v.shape)
    options = sizes.scan(k.shape[2], value_dim, k.itemsize)
    launch(
        _delta_scan_backward, (sequences.shape[0] * heads * ceil_div(value_dim, options.rows),), q, k, doutput, *solved,
        sequences, dfinal, dinitial, x, block_dstates, q.stride(0), k.stride(0),
        **head_constants(k, v), BV=options.rows, CHUNKS_PER_BLOCK=sizes.block_length(k.itemsize) // sizes.CHUNK,
        STAGES=options.stages, num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
    return x


@triton.jit
def _times_state(
    Rows: tl.tensor,  # the head's first channel in the block's first row
    State: tl.tensor,  # [DV, DK]
    tokens: tl.tensor,
    STRIDE: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the product `[BLOCK, BK]` of a block's rows of value channels with a state."""
    t = tl.arange(0, BLOCK)[:, None]
    key = tl.arange(0, BK)[None, :]
    product = tl.zeros([BLOCK, BK], tl.float32)
    for first in tl.range(0, DV, BV, num_stages=STAGES):
        value = first + tl.arange(0, BV)
        rows = tl.load(Rows + (t * STRIDE + value[None, :]), (t < tokens) & within(value[None, :], DV), 0.0)
        state = tl.load(State + (value[:, None] * DK + key), within(value[:, None], DV) & within(key, DK), 0.0)
        product = dot(rows, state, product)
    return product


@triton.jit
def _before_normalising(
    gradient: tl.tensor, x: tl.tensor, factor: tl.tensor, inverse_norm: tl.tensor, L2_NORM: tl.constexpr
) -> tl.tensor:
    """Return the gradient of the rows x, given that of `x * factor`, where `factor` has the `inverse_norm` in it."""
    if L2_NORM:
        x = x.to(tl.float32)
        gradient -= x * (tl.sum(gradient * x, 1) * inverse_norm * inverse_norm)[:, None]
    return gradient * factor[:, None]


@triton.jit
def _delta_block_gradients(
    Q: tl.tensor, K: tl.tensor,  # [T, HK, DK]
    G: tl.tensor, Beta: tl.tensor,  # [T, H]
    Errors: tl.tensor, BlockStates: tl.tensor,  # those of `Saved`
    DOut: tl.tensor, X: tl.tensor,  # [T, H, DV]
    BlockDStates: tl.tensor,  # [blocks, H, DV, DK]
    Blocks: tl.tensor,  # the batch's table
    DQ: tl.tensor, DKeys: tl.tensor, DValues: tl.tensor, DG: tl.tensor, DBeta: tl.tensor,  # contiguous, written
    q_stride: tl.tensor, k_stride: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    BG: tl.constexpr, BLOCK: tl.constexpr, L2_NORM: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a block's gradients for one key head and its GROUP value heads. The grid is `(blocks * HK,)`.

    It goes through those heads once for the pairs of tokens, once for dK and once for dQ, so that few accumulators are
    live at a time. The terms of dg gather in tiles `[BLOCK, BG]`, with a column for each head.
    """
    KEY_HEADS: tl.constexpr = H // GROUP
    DTYPE: tl.constexpr = K.dtype.element_ty
    ERROR_WIDTH: tl.constexpr = DV if DTYPE.is_fp32() else 2 * DV
    key_head = tl.program_id(0) % KEY_HEADS
    block = (tl.program_id(0) // KEY_HEADS).to(tl.int64)
    token = tl.arange(0, BLOCK)
    t = token[:, None]
    s = token[None, :]
    key = tl.arange(0, BK)[None, :]
    column = tl.arange(0, BG)[None, :]
    join(PDL)
    first_row = tl.load(Blocks + block * BLOCK_COLUMNS).to(tl.int64)
    tokens = tl.load(Blocks + block * BLOCK_COLUMNS + BLOCK_TOKENS)
    if tokens == 0:
        return
    first_head = first_row * H + key_head * GROUP  # of the first token, among those of all tokens
    first_state = (block * H + key_head * GROUP) * DV * DK
    has_key = (t < tokens) & within(key, DK)
    q = tl.load(Q + first_row * q_stride + key_head * DK + (t * q_stride + key), has_key, 0.0)
    k = tl.load(K + first_row * k_stride + key_head * DK + (t * k_stride + key), has_key, 0.0)
    qk, kk, q_inverse_norm, k_factor = similarities(q, k, 1.0, L2_NORM)
    q_factor = q_inverse_norm * scale

    dscores = tl.zeros([BLOCK, BLOCK], tl.float32)  # dP and dA, summed over the heads
    derasures = tl.zeros([BLOCK, BLOCK], tl.float32)
    dg_from = tl.zeros([BLOCK, BG], tl.float32)  # what a token adds to dg of itself and of all before it
    dg_after = tl.zeros([BLOCK, BG], tl.float32)  # and to dg of all after it
    for member in tl.range(GROUP, num_stages=1):
        g = tl.load(G + first_head + member + token * H, token < tokens, 0.0)
        beta = tl.load(Beta + first_head + member + token * H, token < tokens, 0.0)
        query_reads = tl.zeros([BLOCK, BLOCK], tl.float32)
        key_reads = tl.zeros([BLOCK, BLOCK], tl.float32)
        for first in tl.range(0, DV, BV, num_stages=STAGES):
            value = first + tl.arange(0, BV)[None, :]
            has_value = (t < tokens) & within(value, DV)
            value_offsets = t * (H * DV) + value
            doutput = tl.load(DOut + (first_head + member) * DV + value_offsets, has_value, 0.0)
            x = tl.load(X + (first_head + member) * DV + value_offsets, has_value, 0.0)
            saved = Errors + (first_head + member) * ERROR_WIDTH + (t * (H * ERROR_WIDTH) + value)
            for part in tl.static_range(ERROR_WIDTH // DV):
                errors = tl.trans(tl.load(saved + part * DV, has_value, 0.0))
                query_reads = dot(doutput, errors, query_reads)
                key_reads = dot(x, errors, key_reads)
            tl.store(DValues + (first_head + member) * DV + value_offsets, x * beta[:, None], has_value)
        tl.store(DBeta + first_head + member + token * H, diagonal(key_reads), token < tokens)
        decay, _, _, _ = decays(g)
        decay *= beta[None, :]
        query_reads *= decay
        key_reads = tl.where(t > s, -key_reads * decay * beta[:, None], 0.0)
        dscores += query_reads
        derasures += key_reads
        pairs = tl.where(t > s, query_reads * qk * scale + key_reads * kk, 0.0)
        dg_from += tl.where(column == member, (tl.sum(pairs, 1) - tl.sum(pairs, 0))[:, None], 0.0)

    high, low = split_product(dscores, k_factor[None, :], DTYPE)
    dk = dot((derasures * k_factor[None, :]).to(DTYPE), k)
    dk = dot(tl.trans((derasures * k_factor[:, None]).to(DTYPE)), k, dk)
    dk = dot(tl.trans((dscores * q_factor[:, None]).to(DTYPE)), q, dk)
    for member in tl.range(GROUP, num_stages=1):
        g = tl.load(G + first_head + member + token * H, token < tokens, 0.0)
        beta = tl.load(Beta + first_head + member + token * H, token < tokens, 0.0)
        _, from_start, to_end, block_decay = decays(g)
        state = BlockStates + first_state + member * DV * DK
        dstate = BlockDStates + first_state + member * DV * DK
        term = _times_state(X + (first_head + member) * DV, state, tokens, H * DV, DK, DV, BK, BV, BLOCK, STAGES)
        term *= (-beta * from_start)[:, None]
        dk += term
        reads = tl.sum(term * k, 1) * k_factor
        saved = Errors + (first_head + member) * ERROR_WIDTH
        term = _times_state(saved, dstate, tokens, H * ERROR_WIDTH, DK, DV, BK, BV, BLOCK, STAGES)
        term *= (beta * to_end)[:, None]
        dk += term
        dg_after += tl.where(column == member, (tl.sum(term * k, 1) * k_factor)[:, None], 0.0)
        carried = tl.zeros([BV], tl.float32)
        for first in tl.range(0, DV, BV, num_stages=STAGES):
            value = first + tl.arange(0, BV)[:, None]
            in_state = within(value, DV) & within(key, DK)
            product = tl.load(state + (value * DK + key), in_state, 0.0).to(tl.float32)
            carried += tl.sum(product * tl.load(dstate + (value * DK + key), in_state, 0.0), 1)
        reads += tl.where(token == BLOCK - 1, block_decay * tl.sum(carried, 0), 0.0)
        dg_from += tl.where(column == member, reads[:, None], 0.0)
    key_start = (first_row * KEY_HEADS + key_head) * DK
    key_offsets = t * (KEY_HEADS * DK) + key
    tl.store(DKeys + key_start + key_offsets, _before_normalising(dk, k, k_factor, k_factor, L2_NORM), has_key)

    dq = dot_parts(high, low, k)
    for member in tl.range(GROUP, num_stages=1):
        g = tl.load(G + first_head + member + token * H, token < tokens, 0.0)
        _, from_start, _, _ = decays(g)
        state = BlockStates + first_state + member * DV * DK
        term = _times_state(DOut + (first_head + member) * DV, state, tokens, H * DV, DK, DV, BK, BV, BLOCK, STAGES)
        term *= from_start[:, None]
        dq += term
        later = tl.sum(tl.where(column == member, dg_from, 0.0), 1) + tl.sum(term * q, 1) * q_factor
        earlier = tl.sum(tl.where(column == member, dg_after, 0.0), 1)
        dg = tl.sum(tl.where(s >= t, later[None, :], earlier[None, :]), 1)
        tl.store(DG + first_head + member + token * H, tl.where(g < MIN_LOG_DECAY, 0.0, dg), token < tokens)
    tl.store(DQ + key_start + key_offsets, _before_normalising(dq, q, q_factor, q_inverse_norm, L2_NORM), has_key)


def block_gradients(
    inputs: DeltaInputs,
    saved: Saved,
    blocks: Tensor,
    scale: float,
    qk_l2norm: bool,
    *,
    doutput: Tensor,
    x: Tensor,
    block_dstates: Tensor,
) -> list[Tensor]:
    """Return the gradients of q, k, v, g and beta."""
    q, k, v, g, beta = inputs
    gradients = [tensor.new_empty(tensor.shape) for tensor in inputs]
    constants = head_constants(k, v)
    options = sizes.gradients(k.shape[2], v.shape[2], k.itemsize)
    launch(
        _delta_block_gradients, (blocks.shape[0] * k.shape[1],), q, k, g, beta, *saved, doutput, x, block_dstates,
        blocks, *gradients, q.stride(0), k.stride(0), scale,
        **constants, BV=options.rows, BG=next_pow2(constants["GROUP"]), BLOCK=sizes.block_length(k.itemsize),
        L2_NORM=qk_l2norm, STAGES=options.stages, num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
    return gradients
