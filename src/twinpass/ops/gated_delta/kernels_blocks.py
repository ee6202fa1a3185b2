"""The gradients of the gated delta rule's inputs, a block at a time, once the backward scan has run.

Given that scan's X and the forward scan's errors E, a block is linear attention in which q and k read, and k writes
`beta * e`. With D over the whole block, `S_0` before it and `dS` after it:

    dP = D * (dO @ E.T) * beta.T                     on and below the diagonal: a query reads an earlier write
    dA = -beta * D * (X @ E.T) * beta.T              below the diagonal: a key does
    dQ = dP @ K + exp(G) * dO @ S_0.T
    dK = (dA + dA.T) @ K + dP.T @ Q - beta * exp(G) * X @ S_0.T + beta * exp(G_end - G) * E @ dS.T

`dg_t` is the sum of those terms in which something written before token t is read at t or later. The block's first
state counts as written before all its tokens, and its last state as read after them.

Two small kernels around the main one do the sums along tokens. They talk to it through `Vectors`, which has for each
block and head some vectors with a number for each token.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from . import sizes
from .arguments import DeltaInputs
from .kernels import Saved, head_constants
from .kernels_tiles import (
    BLOCK_COLUMNS,
    BLOCK_TOKENS,
    L2_NORM_EPS,
    MIN_LOG_DECAY,
    decays_between,
    diagonal,
    dot,
    dot_parts,
    exp,
    running_sums,
    split,
    within,
)

# The first four vectors are the main kernel's inputs. It writes dbeta, and the terms of dg by the token that reads or
# writes: those of the pairs within the block, and those that involve the block's states.
VECTORS = tl.constexpr(10)
G_HIGH, G_LOW, TO_END, BETA, DBETA, QUERY_PAIRS, KEY_PAIRS, KEY_READS, QUERY_READS, WRITES = map(
    tl.constexpr, range(VECTORS.value)
)
HEADS_AT_ONCE = 8  # in a program of the small kernels


@triton.jit
def _block_tile(
    Blocks: tl.tensor, H: tl.constexpr, BH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a small kernel's tile `[BLOCK, BH]` as offsets into `[T, H]` and into `Vectors`, each with its mask."""
    block = tl.program_id(0).to(tl.int64)
    t = tl.arange(0, BLOCK)[:, None]
    head = tl.program_id(1) * BH + tl.arange(0, BH)[None, :]
    row = tl.load(Blocks + block * BLOCK_COLUMNS).to(tl.int64) + t
    has_token = (t < tl.load(Blocks + block * BLOCK_COLUMNS + BLOCK_TOKENS)) & (head < H)
    return row * H + head, has_token, (block * H + head) * VECTORS * BLOCK + t, head < H


@triton.jit
def _delta_block_decays(
    G: tl.tensor, Beta: tl.tensor,  # [T, H]
    Blocks: tl.tensor,  # the batch's table
    Vectors: tl.tensor,  # [blocks, H, VECTORS, BLOCK]
    H: tl.constexpr, BH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the main kernel's vectors for BH heads of a block. The grid is `(blocks, H / BH)`."""
    join(PDL)
    offsets, has_token, vector_offsets, has_head = _block_tile(Blocks, H, BH, BLOCK)
    high, low, to_end, _ = running_sums(tl.load(G + offsets, has_token, 0.0))
    vectors = Vectors + vector_offsets
    tl.store(vectors + G_HIGH * BLOCK, high, has_head)
    tl.store(vectors + G_LOW * BLOCK, low, has_head)
    tl.store(vectors + TO_END * BLOCK, to_end, has_head)
    tl.store(vectors + BETA * BLOCK, tl.load(Beta + offsets, has_token, 0.0), has_head)


@triton.jit
def _delta_gate_gradients(
    G: tl.tensor,  # [T, H]
    Blocks: tl.tensor,  # the batch's table
    Vectors: tl.tensor,  # [blocks, H, VECTORS, BLOCK]
    DG: tl.tensor, DBeta: tl.tensor,  # [T, H], written
    H: tl.constexpr, BH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the terms of dg for BH heads of a block, and copy dbeta. The grid is `(blocks, H / BH)`."""
    t = tl.arange(0, BLOCK)[:, None]
    join(PDL)
    offsets, has_token, vector_offsets, _ = _block_tile(Blocks, H, BH, BLOCK)
    vectors = Vectors + vector_offsets
    reads = tl.load(vectors + QUERY_PAIRS * BLOCK, has_token, 0.0)
    reads += tl.load(vectors + KEY_PAIRS * BLOCK, has_token, 0.0)
    reads += tl.load(vectors + QUERY_READS * BLOCK, has_token, 0.0)
    reads += tl.load(vectors + KEY_READS * BLOCK, has_token, 0.0)
    # These come from the token before. The first state's is in the last place, where no token's is needed.
    writes = tl.load(vectors + WRITES * BLOCK + tl.where(t == 0, BLOCK - 1, -1), has_token, 0.0)
    dg = tl.cumsum(reads, 0, reverse=True) + tl.cumsum(writes, 0)
    is_cut_off = tl.load(G + offsets, has_token, 0.0) < MIN_LOG_DECAY  # Rounding errors would be all that dg has.
    tl.store(DG + offsets, tl.where(is_cut_off, 0.0, dg), has_token)
    tl.store(DBeta + offsets, tl.load(vectors + DBETA * BLOCK, has_token), has_token)


@triton.jit
def _load_rows(
    Start: tl.tensor, STRIDE: tl.constexpr, tokens: tl.tensor, first: tl.tensor,
    TILE: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return TILE channels of one head from `first` on, in a block's rows, with zeros after its last token."""
    t = tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, TILE)[None, :]
    return tl.load(Start + first + (t * STRIDE + channel), (t < tokens) & within(first + channel, DIM), 0.0)


@triton.jit
def _inverse_norms(x: tl.tensor, L2_NORM: tl.constexpr) -> tl.tensor:
    """Return the factors that normalise the rows of x, which are ones without L2_NORM."""
    if L2_NORM:
        return tl.rsqrt(diagonal(dot(x, tl.trans(x))) + L2_NORM_EPS)
    else:
        return tl.full([x.shape[0]], 1.0, tl.float32)


@triton.jit
def _pair_gradients(
    Rows: tl.tensor, Errors: tl.tensor, DValues: tl.tensor, Vectors: tl.tensor, Pairs: tl.tensor,
    scores: tl.tensor, reader_factors: tl.tensor, writer_factors: tl.tensor, tokens: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, KEYS_READ: tl.constexpr,
) -> None:  # fmt: skip
    """Store in `Pairs` the parts of dP, given dO as `Rows`, or with KEYS_READ those of `dA + dA.T`, given X.

    They are summed over the group's heads, and are gradients of `scores`, the products of the raw readers and keys.
    """
    DTYPE: tl.constexpr = Rows.dtype.element_ty
    PARTS: tl.constexpr = 1 if DTYPE.is_fp32() else 2
    token = tl.arange(0, BLOCK)
    t = token[:, None]
    s = token[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for member in tl.range(GROUP, num_stages=1):
        vectors = Vectors + member * VECTORS * BLOCK
        gradient = tl.zeros([BLOCK, BLOCK], tl.float32)
        for first in tl.range(0, DV, BV, num_stages=STAGES):
            rows = _load_rows(Rows + member * DV, H * DV, tokens, first, BV, DV, BLOCK)
            for part in tl.static_range(PARTS):
                errors = _load_rows(Errors + (member * PARTS + part) * DV, H * PARTS * DV, tokens, first, BV, DV, BLOCK)
                gradient = dot(rows, tl.trans(errors), gradient)
            if KEYS_READ:
                value = first + tl.arange(0, BV)[None, :]
                dv = rows * tl.load(vectors + BETA * BLOCK + t)
                tl.store(DValues + member * DV + (t * (H * DV) + value), dv, (t < tokens) & within(value, DV))
        if KEYS_READ:
            tl.store(vectors + DBETA * BLOCK + token, diagonal(gradient))
            gradient = tl.where(t > s, -gradient * tl.load(vectors + BETA * BLOCK + t), 0.0)
        high, low = vectors + G_HIGH * BLOCK, vectors + G_LOW * BLOCK
        gradient *= decays_between(tl.load(high + t), tl.load(low + t), tl.load(high + s), tl.load(low + s))
        gradient *= reader_factors[:, None] * (tl.load(vectors + BETA * BLOCK + s) * writer_factors[None, :])
        total += gradient
        terms = tl.where(t > s, gradient * scores, 0.0)
        tl.store(
            vectors + (KEY_PAIRS if KEYS_READ else QUERY_PAIRS) * BLOCK + token, tl.sum(terms, 1) - tl.sum(terms, 0)
        )
    if KEYS_READ:
        total += tl.trans(total)
    high, low = split(total, DTYPE)
    tl.store(Pairs + (t * BLOCK + s), high)
    tl.store(Pairs + BLOCK * BLOCK + (t * BLOCK + s), low)


@triton.jit
def _times_pairs(Pairs: tl.tensor, x: tl.tensor, total: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Return `total` plus the product of a matrix that `_pair_gradients` has stored with the rows x."""
    BLOCK: tl.constexpr = x.shape[0]
    offsets = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    high = tl.load(Pairs + offsets)
    low = tl.load(Pairs + BLOCK * BLOCK + offsets)
    if TRANSPOSED:
        high, low = tl.trans(high), tl.trans(low)
    return dot_parts(high, low, x, total)


@triton.jit
def _times_state(
    Rows: tl.tensor,  # the head's first channel in the block's first row
    State: tl.tensor,  # [DV, DK]
    STRIDE: tl.constexpr, tokens: tl.tensor,
    DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the product `[BLOCK, BK]` of a block's rows with a state."""
    value = tl.arange(0, BV)[:, None]
    key = tl.arange(0, BK)[None, :]
    product = tl.zeros([BLOCK, BK], tl.float32)
    for first in tl.range(0, DV, BV, num_stages=STAGES):
        state = tl.load(State + first * DK + (value * DK + key), within(first + value, DV) & within(key, DK), 0.0)
        product = dot(_load_rows(Rows, STRIDE, tokens, first, BV, DV, BLOCK), state, product)
    return product


@triton.jit
def _through_last_state(
    Errors: tl.tensor,  # the head's first channel in the block's first row
    DState: tl.tensor,  # [PARTS, DV, DK], the gradient of the state after the block
    State: tl.tensor,  # [DV, DK], the state before it
    tokens: tl.tensor,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, BLOCK: tl.constexpr,
    PARTS: tl.constexpr, STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return `E @ dS.T` as `[BLOCK, BK]`, and the inner product of dS with `S_0`.

    With little decay, dg is a small sum of these large terms, so they take the low parts of E and dS too.
    """
    value = tl.arange(0, BV)[:, None]
    key = tl.arange(0, BK)[None, :]
    product = tl.zeros([BLOCK, BK], tl.float32)
    inner = tl.zeros([BV], tl.float32)
    TILES: tl.constexpr = (DV + BV - 1) // BV
    # One loop takes the high parts, then dS's low part, then E's, since unrolling it would spill more registers.
    for step in tl.range((2 * PARTS - 1) * TILES, num_stages=STAGES):
        first = step % TILES * BV
        dstate_part = step // TILES % 2
        errors_part = step // TILES // 2
        in_state = within(first + value, DV) & within(key, DK)
        offsets = first * DK + (value * DK + key)
        dstate = tl.load(DState + dstate_part * DV * DK + offsets, in_state, 0.0)
        errors = _load_rows(Errors + errors_part * DV, H * PARTS * DV, tokens, first, BV, DV, BLOCK)
        product = dot(errors, dstate, product)
        state = tl.load(State + offsets, in_state & (errors_part == 0), 0.0)
        inner += tl.sum(dstate.to(tl.float32) * state, 1)
    return product, tl.sum(inner, 0)


@triton.jit
def _through_norms(gradient: tl.tensor, x: tl.tensor, inverse_norms: tl.tensor, L2_NORM: tl.constexpr) -> tl.tensor:
    """Return the gradient of the rows x, given what it would be if their norms were constants."""
    if L2_NORM:
        gradient -= x * (tl.sum(gradient * x, 1) * inverse_norms * inverse_norms)[:, None]
    return gradient


@triton.jit
def _delta_block_gradients(
    Q: tl.tensor, K: tl.tensor,  # [T, HK, DK]
    Errors: tl.tensor, BlockStates: tl.tensor,  # those of `Saved`
    DOut: tl.tensor, X: tl.tensor,  # [T, H, DV]
    BlockDStates: tl.tensor,  # [blocks, H, PARTS, DV, DK]
    Blocks: tl.tensor,  # the batch's table
    Vectors: tl.tensor,  # [blocks, H, VECTORS, BLOCK]
    Pairs: tl.tensor,  # [blocks, HK, 4, BLOCK, BLOCK], scratch
    DQ: tl.tensor, DKeys: tl.tensor, DValues: tl.tensor,  # contiguous, written
    scale: tl.tensor, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    BLOCK: tl.constexpr, L2_NORM: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a block's gradients for one key head and its GROUP value heads. The grid is `(blocks * HK,)`.

    Registers are scarce. So it goes through those heads once each for dP, dA, dQ and dK, leaves the first two in
    memory, and loads q and k again wherever it needs them.
    """
    KEY_HEADS: tl.constexpr = H // GROUP
    PARTS: tl.constexpr = 1 if K.dtype.element_ty.is_fp32() else 2
    key_head = tl.program_id(0) % KEY_HEADS
    block = (tl.program_id(0) // KEY_HEADS).to(tl.int64)
    token = tl.arange(0, BLOCK)
    t = token[:, None]
    key = tl.arange(0, BK)[None, :]
    join(PDL)
    first_row = tl.load(Blocks + block * BLOCK_COLUMNS).to(tl.int64)
    tokens = tl.load(Blocks + block * BLOCK_COLUMNS + BLOCK_TOKENS)
    if tokens == 0:
        return
    # From here on, each pointer is at the block's first row and at the key head or its first value head.
    Q += first_row * Q_STRIDE + key_head * DK
    K += first_row * K_STRIDE + key_head * DK
    DQ += (first_row * KEY_HEADS + key_head) * DK
    DKeys += (first_row * KEY_HEADS + key_head) * DK
    DOut += (first_row * H + key_head * GROUP) * DV
    X += (first_row * H + key_head * GROUP) * DV
    DValues += (first_row * H + key_head * GROUP) * DV
    Errors += (first_row * H + key_head * GROUP) * PARTS * DV
    BlockStates += (block * H + key_head * GROUP) * DV * DK
    BlockDStates += (block * H + key_head * GROUP) * PARTS * DV * DK
    Vectors += (block * H + key_head * GROUP) * VECTORS * BLOCK
    QueryPairs = Pairs + (block * KEY_HEADS + key_head) * 4 * BLOCK * BLOCK
    KeyPairs = QueryPairs + 2 * BLOCK * BLOCK

    q = _load_rows(Q, Q_STRIDE, tokens, 0, BK, DK, BLOCK)
    k = _load_rows(K, K_STRIDE, tokens, 0, BK, DK, BLOCK)
    q_inverse_norms = _inverse_norms(q, L2_NORM)
    q_factor = q_inverse_norms * scale
    k_factor = _inverse_norms(k, L2_NORM)
    _pair_gradients(
        DOut, Errors, DValues, Vectors, QueryPairs, dot(q, tl.trans(k)), q_factor, k_factor, tokens,
        H, GROUP, DV, BV, BLOCK, STAGES, False,
    )  # fmt: skip
    k = _load_rows(K, K_STRIDE, tokens, 0, BK, DK, BLOCK)
    _pair_gradients(
        X, Errors, DValues, Vectors, KeyPairs, dot(k, tl.trans(k)), k_factor, k_factor, tokens,
        H, GROUP, DV, BV, BLOCK, STAGES, True,
    )  # fmt: skip
    tl.debug_barrier()

    key_offsets = t * (KEY_HEADS * DK) + key
    has_key = (t < tokens) & within(key, DK)
    dq = _times_pairs(QueryPairs, _load_rows(K, K_STRIDE, tokens, 0, BK, DK, BLOCK), None, False)
    for member in tl.range(GROUP, num_stages=1):
        vectors = Vectors + member * VECTORS * BLOCK
        state = BlockStates + member * DV * DK
        term = _times_state(DOut + member * DV, state, H * DV, tokens, DK, DV, BK, BV, BLOCK, STAGES)
        factors = (q_factor * exp(tl.load(vectors + G_HIGH * BLOCK + token)))[:, None]
        dq += term * factors
        reads = tl.sum(term * _load_rows(Q, Q_STRIDE, tokens, 0, BK, DK, BLOCK), 1, keep_dims=True)
        tl.store(vectors + QUERY_READS * BLOCK + t, reads * factors)
    q = _load_rows(Q, Q_STRIDE, tokens, 0, BK, DK, BLOCK)
    tl.store(DQ + key_offsets, _through_norms(dq, q, q_inverse_norms, L2_NORM), has_key)

    dk = _times_pairs(QueryPairs, _load_rows(Q, Q_STRIDE, tokens, 0, BK, DK, BLOCK), None, True)
    dk = _times_pairs(KeyPairs, _load_rows(K, K_STRIDE, tokens, 0, BK, DK, BLOCK), dk, False)
    for member in tl.range(GROUP, num_stages=1):
        vectors = Vectors + member * VECTORS * BLOCK
        state = BlockStates + member * DV * DK
        beta = tl.load(vectors + BETA * BLOCK + token) * k_factor
        term = _times_state(X + member * DV, state, H * DV, tokens, DK, DV, BK, BV, BLOCK, STAGES)
        factors = (-beta * exp(tl.load(vectors + G_HIGH * BLOCK + token)))[:, None]
        dk += term * factors
        reads = tl.sum(term * _load_rows(K, K_STRIDE, tokens, 0, BK, DK, BLOCK), 1, keep_dims=True)
        tl.store(vectors + KEY_READS * BLOCK + t, reads * factors)
        term, carried = _through_last_state(
            Errors + member * PARTS * DV, BlockDStates + member * PARTS * DV * DK, state, tokens,
            H, DK, DV, BK, BV, BLOCK, PARTS, STAGES,
        )  # fmt: skip
        factors = (beta * tl.load(vectors + TO_END * BLOCK + token))[:, None]
        dk += term * factors
        writes = tl.sum(term * _load_rows(K, K_STRIDE, tokens, 0, BK, DK, BLOCK), 1, keep_dims=True)
        carried *= exp(tl.load(vectors + G_HIGH * BLOCK + BLOCK - 1))
        tl.store(vectors + WRITES * BLOCK + t, tl.where(t == BLOCK - 1, carried, writes * factors))
    k = _load_rows(K, K_STRIDE, tokens, 0, BK, DK, BLOCK)
    tl.store(DKeys + key_offsets, _through_norms(dk, k, k_factor, L2_NORM), has_key)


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
    dq, dk, dv, dg, dbeta = (tensor.new_empty(tensor.shape) for tensor in inputs)
    heads = v.shape[1]
    block_length = sizes.block_length(k.itemsize)
    vectors = g.new_empty(len(blocks), heads, VECTORS.value, block_length)
    pairs = k.new_empty(len(blocks), k.shape[1], 4, block_length, block_length)
    tile_heads = min(next_pow2(heads), HEADS_AT_ONCE)
    small_grid = (len(blocks), ceil_div(heads, tile_heads))
    options = sizes.gradients(k.shape[2], v.shape[2], k.itemsize)
    launch(_delta_block_decays, small_grid, g, beta, blocks, vectors, H=heads, BH=tile_heads, BLOCK=block_length)
    launch(
        _delta_block_gradients, (len(blocks) * k.shape[1],), q, k, *saved, doutput, x, block_dstates, blocks, vectors,
        pairs, dq, dk, dv, scale, Q_STRIDE=q.stride(0), K_STRIDE=k.stride(0),
        **head_constants(k, v), BV=options.tile, BLOCK=block_length, L2_NORM=qk_l2norm, STAGES=options.stages,
        num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
    launch(_delta_gate_gradients, small_grid, g, blocks, vectors, dg, dbeta, H=heads, BH=tile_heads, BLOCK=block_length)
    return [dq, dk, dv, dg, dbeta]
