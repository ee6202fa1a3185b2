"""The gradient of RoPE and of the norm before it, in one pass. `kernels.py` explains how a head is held."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from .kernels import HEADS_PER_PROGRAM, NUM_WARPS

MAX_SUMMING_PROGRAMS = 1056  # for each tile of heads, where they sum the weights' gradients; an H100 has 132 SMs


@triton.jit
def _load_halves(Low: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the halves of some heads in fp32, given the pointers to the low ones."""
    return tl.load(Low, mask, 0.0).to(tl.float32), tl.load(Low + D // 2, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _rope_backward(
    GradQ: tl.tensor,  # [tokens, Q_HEADS, D]
    GradK: tl.tensor, GradV: tl.tensor,  # [tokens, KV_HEADS, D]
    Cos: tl.tensor, Sin: tl.tensor,  # [tokens, D], of which the first half is read
    QKV: tl.tensor,  # [tokens, Q_HEADS + 2 * KV_HEADS, D], or None for no norm
    QWeight: tl.tensor, KWeight: tl.tensor,  # [D], or both None for no norm
    GradQKV: tl.tensor,  # shaped like QKV
    PartialSums: tl.tensor,  # fp32 [tiles of heads, programs, D], or None if the weights need no gradient
    tokens: tl.tensor, eps: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of the stacked q, k and v, and each program's partial sum of its weight's gradient.

    The grid is (programs, tiles of query heads + tiles of KV heads). The programs of a tile take turns at the tokens.
    """
    tile = tl.program_id(1)
    query_tiles: tl.constexpr = (Q_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    is_query = tile < query_tiles
    num_heads = tl.where(is_query, Q_HEADS, KV_HEADS)
    heads = tl.where(is_query, tile, tile - query_tiles) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    stacked_heads = tl.where(is_query, 0, Q_HEADS) + heads
    channels = tl.arange(0, BLOCK_HALF)[None, :]
    channel_mask = channels < D // 2
    mask = (heads < num_heads) & channel_mask
    value_mask = mask & (tile >= query_tiles)
    GradRotated = GradQ if is_query else GradK
    join(PDL)
    if QKV is not None:
        Weight = QWeight if is_query else KWeight
        weight_low, weight_high = _load_halves(Weight + channels, channel_mask, D)
    grad_weight_low = tl.zeros([BLOCK_HEADS, BLOCK_HALF], tl.float32)
    grad_weight_high = tl.zeros([BLOCK_HEADS, BLOCK_HALF], tl.float32)
    for token_number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(token_number, tl.int64)
        offsets = (token * num_heads + heads) * D + channels
        stacked_offsets = (token * (Q_HEADS + 2 * KV_HEADS) + stacked_heads) * D + channels
        cos = tl.load(Cos + token * D + channels, channel_mask, 0.0).to(tl.float32)
        sin = tl.load(Sin + token * D + channels, channel_mask, 0.0).to(tl.float32)
        rotated_low, rotated_high = _load_halves(GradRotated + offsets, mask, D)
        value_low, value_high = _load_halves(GradV + offsets, value_mask, D)
        # The transpose of a rotation is the rotation by the opposite angle.
        grad_low = tl.fma(rotated_low, cos, rotated_high * sin)
        grad_high = tl.fma(rotated_high, cos, -rotated_low * sin)
        if QKV is not None:
            low, high = _load_halves(QKV + stacked_offsets, mask, D)
            mean_square = tl.sum(tl.fma(low, low, high * high), 1, keep_dims=True) / D
            # With an eps of 0, a head past the end would have an infinite scale, and put NaN into the weight's sums.
            scale = tl.where(heads < num_heads, tl.rsqrt(mean_square + eps), 0.0)
            low *= scale
            high *= scale
            grad_weight_low += grad_low * low
            grad_weight_high += grad_high * high
            grad_low *= weight_low
            grad_high *= weight_high
            along_head = tl.sum(tl.fma(grad_low, low, grad_high * high), 1, keep_dims=True) / D
            grad_low = scale * tl.fma(-low, along_head, grad_low)
            grad_high = scale * tl.fma(-high, along_head, grad_high)
        Destination = GradQKV + stacked_offsets
        tl.store(Destination, grad_low, mask)
        tl.store(Destination + D // 2, grad_high, mask)
        tl.store(Destination + KV_HEADS * D, value_low, value_mask)
        tl.store(Destination + KV_HEADS * D + D // 2, value_high, value_mask)
    if PartialSums is not None:
        ProgramSums = PartialSums + (tile * tl.num_programs(0) + tl.program_id(0)) * D + channels
        tl.store(ProgramSums, tl.sum(grad_weight_low, 0, keep_dims=True), channel_mask)
        tl.store(ProgramSums + D // 2, tl.sum(grad_weight_high, 0, keep_dims=True), channel_mask)


def rope_backward(
    grad_q: Tensor,
    grad_k: Tensor | None,
    grad_v: Tensor | None,
    *,
    cos: Tensor,
    sin: Tensor,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    is_frozen: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradient of `qkv[T, q_heads + 2 * kv_heads, D]`, and in fp32 those of the norms' weights `[D]`.

    All tensors are contiguous. Without `grad_k` and `grad_v` there are only queries. `qkv` is given if and only if the
    weights are. If they are absent or the norm `is_frozen`, their gradients are None.
    """
    tokens, q_heads, head_dim = grad_q.shape
    kv_heads = 0 if grad_k is None else grad_k.shape[1]
    if grad_k is None:  # The kernel needs pointers of the right types, which it will not follow.
        grad_k = grad_v = grad_q
        k_weight = q_weight
    query_tiles = ceil_div(q_heads, HEADS_PER_PROGRAM)
    tiles = query_tiles + ceil_div(kv_heads, HEADS_PER_PROGRAM)
    grad_qkv = grad_q.new_empty(tokens, q_heads + 2 * kv_heads, head_dim)
    programs = tokens
    partial_sums = None
    if q_weight is not None and not is_frozen:
        programs = min(tokens, MAX_SUMMING_PROGRAMS)
        partial_sums = grad_q.new_empty(tiles, programs, head_dim, dtype=torch.float32)
    launch(
        _rope_backward, (programs, tiles),
        grad_q, grad_k, grad_v, cos, sin, qkv, q_weight, k_weight,  # inputs
        grad_qkv, partial_sums,  # outputs
        tokens, eps,
        Q_HEADS=q_heads, KV_HEADS=kv_heads, D=head_dim,
        BLOCK_HEADS=HEADS_PER_PROGRAM, BLOCK_HALF=next_pow2(head_dim // 2), num_warps=NUM_WARPS,
    )  # fmt: skip
    if partial_sums is None:
        return grad_qkv, None, None
    grad_k_weight = partial_sums[query_tiles:].sum((0, 1)) if kv_heads else None
    return grad_qkv, partial_sums[:query_tiles].sum((0, 1)), grad_k_weight
