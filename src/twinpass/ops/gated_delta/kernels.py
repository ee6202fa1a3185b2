"""The forward kernels of the gated delta rule, for training and for serving alike.

The package's docstring has the equations, and `batch.py` says what chunks, blocks and pending tokens are. A state is
held transposed, as `[values, keys]`. Every product then has it, or something computed from it, as its left operand,
which a tensor core takes from registers.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from . import sizes
from .arguments import DeltaInputs, DeltaSlots
from .kernels_tiles import (
    CHUNK,
    CHUNK_COLUMNS,
    CHUNK_DECAY,
    CHUNK_PENDING,
    CHUNK_SLOT,
    CHUNK_TOKENS,
    FACTORS_SIZE,
    GATES_SIZE,
    INVERSE_LOW,
    KEPT_BETA,
    KEY_FACTORS,
    MATRICES_SIZE,
    MIXING,
    MIXING_LOW,
    SEQUENCE_COLUMNS,
    SEQUENCE_EARLIER,
    SEQUENCE_FIRST_BLOCK,
    SEQUENCE_FIRST_CHUNK,
    SEQUENCE_SLOT,
    SEQUENCE_TOKENS,
    WRITE_FACTORS,
    decays,
    dot_both_parts,
    gates,
    keep_gates,
    load_chunk,
    read_chunk,
    similarities,
    solve_chunk,
    split,
    within,
    write_chunk,
)

GATES_TILE = 512  # elements


class SolvedChunks(NamedTuple):
    """All that a scan needs of each chunk and head, and that does not depend on the state."""

    matrices: Tensor  # [chunks, H, MATRICES_SIZE] in the inputs' dtype: the parts of the inverse and of mixing
    factors: Tensor  # [chunks, H, FACTORS_SIZE] in fp32: those of each query, key and write, and the chunk's decay


class Saved(NamedTuple):
    """What the forward scan keeps for the backward pass, in the inputs' dtype."""

    errors: Tensor  # [T, H, parts, DV], with one part in fp32, and otherwise a high and a low one
    block_states: Tensor  # [blocks, H, DV, DK], the state before each block


def head_constants(k: Tensor, v: Tensor) -> dict[str, Any]:
    """Return the constants that describe the heads of `k[T, HK, DK]` and `v[T, H, DV]`. BK is DK, padded."""
    key_heads, key_dim = int(k.shape[1]), int(k.shape[2])
    heads, value_dim = int(v.shape[1]), int(v.shape[2])
    return {"H": heads, "GROUP": heads // key_heads, "DK": key_dim, "DV": value_dim, "BK": sizes.padded(key_dim)}


@triton.jit(do_not_specialize=["tokens"])
def _delta_gates(
    A: tl.tensor, B: tl.tensor,  # [T, H]
    LogRate: tl.tensor, Bias: tl.tensor,  # [H]
    G: tl.tensor, Beta: tl.tensor,  # [T, H], written
    tokens: tl.tensor, a_stride: tl.tensor, b_stride: tl.tensor,
    H: tl.constexpr, BH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gates of ROWS tokens."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.arange(0, BH)[None, :]
    mask = (row < tokens) & (head < H)
    join(PDL)
    a = tl.load(A + row * a_stride + head, mask, 0.0)
    b = tl.load(B + row * b_stride + head, mask, 0.0)
    g, beta = gates(a, b, tl.load(LogRate + head, head < H, 0.0), tl.load(Bias + head, head < H, 0.0))
    tl.store(G + row * H + head, g, mask)
    tl.store(Beta + row * H + head, beta, mask)


def gates_forward(a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return g and beta as fp32 `[T, H]`."""
    tokens, heads = a.shape
    g = a.new_empty(a.shape, dtype=torch.float32)
    beta = a.new_empty(a.shape, dtype=torch.float32)
    rows = max(GATES_TILE // next_pow2(heads), 1)
    launch(
        _delta_gates, (ceil_div(tokens, rows),), a, b, log_rate, bias, g, beta, tokens, a.stride(0), b.stride(0),
        H=heads, BH=next_pow2(heads), ROWS=rows,
    )  # fmt: skip
    return g, beta


@triton.jit
def _delta_solve(
    Q: tl.tensor, K: tl.tensor,  # [T, HK, DK]
    G: tl.tensor, Beta: tl.tensor,  # [T, H]
    Keys: tl.tensor, Gates: tl.tensor,  # those of the slots, or None
    Chunks: tl.tensor,  # the batch's table
    Matrices: tl.tensor, Factors: tl.tensor,  # those of `SolvedChunks`, written
    q_stride: tl.tensor, k_stride: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr,
    L2_NORM: tl.constexpr, BACKWARD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write one chunk's records for the GROUP value heads of a key head. The grid is `(chunks * HK,)`.

    With slots, a chunk that is not full must leave the state as it is, and its inverse is not written.
    """
    KEY_HEADS: tl.constexpr = H // GROUP
    DTYPE: tl.constexpr = K.dtype.element_ty
    key_head = tl.program_id(0) % KEY_HEADS
    chunk = (tl.program_id(0) // KEY_HEADS).to(tl.int64)
    token = tl.arange(0, CHUNK)
    t = token[:, None]
    key = tl.arange(0, BK)[None, :]
    entry = Chunks + chunk * CHUNK_COLUMNS
    join(PDL)
    first_row = tl.load(entry).to(tl.int64)
    tokens = tl.load(entry + CHUNK_TOKENS)
    pending = 0
    writes_state = True
    if Keys is not None:
        pending = tl.load(entry + CHUNK_PENDING)
        writes_state = tokens == CHUNK
        slot = tl.load(entry + CHUNK_SLOT).to(tl.int64)
        Keys += (slot * KEY_HEADS + key_head) * CHUNK * DK
    if tokens == 0:
        return
    is_new = (t >= pending) & (t < tokens)
    q = tl.load(Q + first_row * q_stride + key_head * DK + t * q_stride + key, is_new & within(key, DK), 0.0)
    k = load_chunk(K + first_row * k_stride + key_head * DK, Keys, t, key, k_stride, pending, tokens, DK)
    qk, kk, q_factor, k_factor = similarities(q, k, scale, L2_NORM)

    for head in tl.range(key_head * GROUP, (key_head + 1) * GROUP, num_stages=1):
        g_pointers = G + (first_row + token) * H + head
        beta_pointers = Beta + (first_row + token) * H + head
        if Keys is not None:
            kept = Gates + (slot * H + head) * GATES_SIZE + token
            g_pointers = tl.where(token < pending, kept, g_pointers)
            beta_pointers = tl.where(token < pending, kept + KEPT_BETA, beta_pointers)
        g = tl.load(g_pointers, token < tokens, 0.0)
        beta = tl.load(beta_pointers, token < tokens, 0.0)
        decay, from_start, to_end, chunk_decay = decays(g)

        key_factors = from_start * k_factor
        write_factors = to_end * k_factor
        if BACKWARD:
            key_factors *= beta
        else:
            write_factors *= beta
        factors = Factors + (chunk * H + head) * FACTORS_SIZE + token
        tl.store(factors, from_start * q_factor)
        tl.store(factors + KEY_FACTORS, key_factors)
        tl.store(factors + WRITE_FACTORS, write_factors)
        tl.store(factors + CHUNK_DECAY, tl.where(writes_state, chunk_decay, 1.0))

        inverse_high, inverse_low, mixing = solve_chunk(qk, kk, decay, beta, DTYPE, BACKWARD)
        mixing_high, mixing_low = split(mixing, DTYPE)
        matrix = Matrices + (chunk * H + head) * MATRICES_SIZE + t * CHUNK + token[None, :]
        if writes_state:
            tl.store(matrix, inverse_high)
            tl.store(matrix + INVERSE_LOW, inverse_low)
        tl.store(matrix + MIXING, mixing_high, is_new)
        if BACKWARD:
            tl.store(matrix + MIXING_LOW, mixing_low, is_new)


def solve_chunks(
    inputs: DeltaInputs,
    chunks: Tensor,
    scale: float,
    qk_l2norm: bool,
    *,
    slots: DeltaSlots | None = None,
    backward: bool = False,
) -> SolvedChunks:
    """Return the records of the batch's `chunks`, for the forward scan or the backward one."""
    q, k, v, g, beta = inputs
    records = (chunks.shape[0], v.shape[1])
    matrices = q.new_empty(*records, MATRICES_SIZE.value)
    solved = SolvedChunks(matrices, q.new_empty(*records, FACTORS_SIZE.value, dtype=torch.float32))
    keys, kept_gates = (None, None) if slots is None else (slots.keys, slots.gates)
    options = sizes.solve(k.shape[2], k.itemsize)
    launch(
        _delta_solve, (chunks.shape[0] * k.shape[1],), q, k, g, beta, keys, kept_gates, chunks, *solved,
        q.stride(0), k.stride(0), scale,
        **head_constants(k, v), L2_NORM=qk_l2norm, BACKWARD=backward,
        num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
    return solved


@triton.jit
def _delta_scan(
    Q: tl.tensor, K: tl.tensor,  # [T, HK, DK]
    V: tl.tensor,  # [T, H, DV]
    RoundedStates: tl.tensor, Keys: tl.tensor, Values: tl.tensor,  # those of the slots, or None
    Matrices: tl.tensor, Factors: tl.tensor,  # those of `SolvedChunks`
    Sequences: tl.tensor,  # the batch's table
    Initial: tl.tensor,  # [slots, H, DV, DK], or None for zeros
    Final: tl.tensor,  # likewise, written unless None
    Out: tl.tensor,  # [T, H, DV], written
    Errors: tl.tensor, BlockStates: tl.tensor,  # those of `Saved`, written unless None
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    CHUNKS_PER_BLOCK: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Carry BV rows of one head's state through a sequence's chunks. The grid is `(sequences * H * DV / BV,)`.

    With slots, a sequence of one token is left to `_delta_decode`.
    """
    TILES: tl.constexpr = (DV + BV - 1) // BV
    DTYPE: tl.constexpr = K.dtype.element_ty
    PARTS: tl.constexpr = 1 if DTYPE.is_fp32() else 2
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
    pending = 0
    reads_state = in_state
    if Keys is not None:
        if tokens <= 1:
            return
        earlier = tl.load(entry + SEQUENCE_EARLIER)
        pending = earlier % CHUNK
        first_row -= pending
        tokens += pending
        reads_state &= earlier >= CHUNK
        Keys += (slot * (H // GROUP) + key_head) * CHUNK * DK
        Values += (slot * H + head) * CHUNK * DV
    state_offsets = value * DK + key
    if Initial is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        state = tl.load(Initial + (slot * H + head) * DV * DK + state_offsets, reads_state, 0.0)

    for chunk in tl.range(tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        row = first_row + chunk * CHUNK
        chunk_pending = pending - chunk * CHUNK  # which is negative after the first chunk
        chunk_tokens = tokens - chunk * CHUNK
        is_new_row = t_row < chunk_tokens
        is_new = (t < chunk_tokens) & within(value, DV)
        if Keys is not None:
            is_new_row &= t_row >= chunk_pending
            is_new &= t >= chunk_pending
        q_start = Q + row * q_stride + key_head * DK
        q = tl.load(q_start + t_row * q_stride + key, is_new_row & within(key, DK), 0.0)
        k = load_chunk(K + row * k_stride + key_head * DK, Keys, t_row, key, k_stride, chunk_pending, chunk_tokens, DK)
        v = load_chunk(V + row * v_stride + head * DV, Values, t, value, v_stride, chunk_pending, chunk_tokens, DV)
        record = (first_chunk + chunk) * H + head
        matrix = Matrices + record * MATRICES_SIZE + (t_row * CHUNK + t)
        mixing = tl.load(matrix + MIXING, is_new_row, 0.0)
        has_inverse = True if Keys is None else chunk_tokens >= CHUNK
        inverse_high = tl.load(matrix, has_inverse, 0.0)
        inverse_low = tl.load(matrix + INVERSE_LOW, has_inverse, 0.0)
        factors = Factors + record * FACTORS_SIZE
        query_factors = tl.load(factors + t)
        key_factors = tl.load(factors + KEY_FACTORS + t)
        write_factors = tl.load(factors + WRITE_FACTORS + t)
        chunk_decay = tl.load(factors + CHUNK_DECAY + value % CHUNK)  # as a tile, since a scalar is not fetched ahead

        rounded = state.to(DTYPE)
        if BlockStates is not None:  # noqa: SIM102 (this test is made at compile time)
            if chunk % CHUNKS_PER_BLOCK == 0:
                block = first_block + chunk // CHUNKS_PER_BLOCK
                tl.store(BlockStates + (block * H + head) * DV * DK + state_offsets, rounded, in_state)
        output, high, low = read_chunk(rounded, q, k, v, mixing, query_factors, key_factors)
        errors = dot_both_parts(high, low, tl.trans(inverse_high), tl.trans(inverse_low))
        state = write_chunk(state, k, errors, write_factors, chunk_decay)
        tl.store(Out + (row * H + head) * DV + (t * (H * DV) + value), output, is_new)
        if Errors is not None:
            errors_high, errors_low = split(errors, DTYPE)
            saved = Errors + (row * H + head) * PARTS * DV + (t * (H * PARTS * DV) + value)
            tl.store(saved, errors_high, is_new)
            if PARTS == 2:
                tl.store(saved + DV, errors_low, is_new)

    state_start = (slot * H + head) * DV * DK
    if RoundedStates is not None:
        in_state &= tokens >= CHUNK
        tl.store(RoundedStates + state_start + state_offsets, state, in_state)
    if Final is not None:
        tl.store(Final + state_start + state_offsets, state, in_state)


def scan(
    inputs: DeltaInputs,
    solved: SolvedChunks,
    sequences: Tensor,
    output: Tensor,
    *,
    initial: Tensor | None,
    final: Tensor | None,
    slots: DeltaSlots | None = None,
    saved: Saved | None = None,
) -> None:
    """Write `output[T, H, DV]` for these entries of the batch's `sequences`, and `final` and `saved` if they are given.

    `initial` and `final` are fp32 `[slots, H, DV, DK]`, and may be one tensor. With `slots` they hold the states at
    chunk boundaries.
    """
    q, k, v, _, _ = inputs
    _, heads, value_dim = v.shape
    options = sizes.scan(k.shape[2], value_dim, k.itemsize)
    kept = (None, None, None) if slots is None else (slots.rounded_states, slots.keys, slots.values)
    launch(
        _delta_scan, (sequences.shape[0] * heads * ceil_div(value_dim, options.tile),), q, k, v, *kept, *solved,
        sequences, initial, final, output, *(saved or (None, None)), q.stride(0), k.stride(0), v.stride(0),
        **head_constants(k, v), BV=options.tile, CHUNKS_PER_BLOCK=sizes.block_length(k.itemsize) // sizes.CHUNK,
        STAGES=options.stages, num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip


@triton.jit
def _delta_keep_pending(
    K: tl.tensor,  # [T, HK, DK]
    V: tl.tensor,  # [T, H, DV]
    G: tl.tensor, Beta: tl.tensor,  # [T, H]
    Keys: tl.tensor, Values: tl.tensor, Gates: tl.tensor,  # those of the slots, written
    Sequences: tl.tensor,  # the batch's table
    k_stride: tl.tensor, v_stride: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Copy to a slot one head's new inputs after the last chunk boundary. The grid is `(sequences * H,)`.

    A sequence of one token is left to `_delta_decode`.
    """
    head = tl.program_id(0) % H
    key = tl.arange(0, BK)[None, :]
    value = tl.arange(0, BV)[None, :]
    back = tl.arange(0, CHUNK)[:, None] + 1  # tokens from the sequence's end
    entry = Sequences + tl.program_id(0) // H * SEQUENCE_COLUMNS
    join(PDL)
    tokens = tl.load(entry + SEQUENCE_TOKENS)
    slot = tl.load(entry + SEQUENCE_SLOT).to(tl.int64)
    row = tl.load(entry).to(tl.int64) + tokens - back
    t = (tl.load(entry + SEQUENCE_EARLIER) + tokens) % CHUNK - back
    is_kept = (t >= 0) & (back <= tokens) & (tokens > 1)
    keeps_key = is_kept & within(key, DK) & (head % GROUP == 0)
    k = tl.load(K + row * k_stride + head // GROUP * DK + key, keeps_key)
    v = tl.load(V + row * v_stride + head * DV + value, is_kept & within(value, DV))
    g = tl.load(G + row * H + head, is_kept)
    beta = tl.load(Beta + row * H + head, is_kept)
    tl.store(Keys + ((slot * H + head) // GROUP * CHUNK + t) * DK + key, k, keeps_key)
    tl.store(Values + ((slot * H + head) * CHUNK + t) * DV + value, v, is_kept & within(value, DV))
    keep_gates(Gates + (slot * H + head) * GATES_SIZE + t, g, beta, is_kept)


def keep_pending(inputs: DeltaInputs, slots: DeltaSlots, sequences: Tensor) -> None:
    """Add to the slots the inputs that their states do not hold yet. The scan must have read the old ones."""
    _, k, v, g, beta = inputs
    launch(
        _delta_keep_pending, (len(sequences) * v.shape[1],), k, v, g, beta, slots.keys, slots.values, slots.gates,
        sequences, k.stride(0), v.stride(0),
        **head_constants(k, v), BV=sizes.padded(v.shape[2]),
    )  # fmt: skip
