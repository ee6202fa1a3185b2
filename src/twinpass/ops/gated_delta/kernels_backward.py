"""The backward kernels of the gates, and the scan backward in time. The package's docstring has its equations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from . import sizes
from .arguments import DeltaInputs
from .kernels import GATES_TILE, SolvedChunks, head_constants
from .kernels_tiles import (
    CHUNK,
    CHUNK_DECAY,
    FACTORS_SIZE,
    INVERSE_LOW,
    KEY_FACTORS,
    MATRICES_SIZE,
    MIXING,
    MIXING_LOW,
    SEQUENCE_COLUMNS,
    SEQUENCE_FIRST_BLOCK,
    SEQUENCE_FIRST_CHUNK,
    SEQUENCE_SLOT,
    SEQUENCE_TOKENS,
    WRITE_FACTORS,
    dot,
    dot_both_parts,
    dot_parts,
    exp,
    gates,
    split,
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
    BlockDStates: tl.tensor,  # [blocks, H, PARTS, DV, DK], written: the gradient of the state after each block
    q_stride: tl.tensor, k_stride: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    CHUNKS_PER_BLOCK: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Carry BV rows of the gradient of a head's state back through a sequence. The grid is that of `_delta_scan`."""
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

        rounded, rest = split(dstate, DTYPE)
        if (chunk % CHUNKS_PER_BLOCK == CHUNKS_PER_BLOCK - 1) | (step == 0):
            block = first_block + chunk // CHUNKS_PER_BLOCK
            block_dstate = BlockDStates + (block * H + head) * PARTS * DV * DK + state_offsets
            tl.store(block_dstate, rounded, in_state)
            if PARTS == 2:
                tl.store(block_dstate + DV * DK, rest, in_state)
        dwrites = dot_parts(rounded, rest, tl.trans(k))
        high, low = split_product(dwrites, tl.load(factors + WRITE_FACTORS + t), DTYPE)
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
        _delta_scan_backward, (sequences.shape[0] * heads * ceil_div(value_dim, options.tile),), q, k, doutput, *solved,
        sequences, dfinal, dinitial, x, block_dstates, q.stride(0), k.stride(0),
        **head_constants(k, v), BV=options.tile, CHUNKS_PER_BLOCK=sizes.block_length(k.itemsize) // sizes.CHUNK,
        STAGES=options.stages, num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
    return x
