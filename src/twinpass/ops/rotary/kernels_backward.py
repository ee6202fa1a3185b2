"""The gradient of RoPE and of the norm before it, in one pass. `kernels.py` explains how a head is held."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from .arguments import RopeInputs
from .kernels import (
    launch_constants,
    load_angles,
    load_halves,
    load_norm_weight,
    mean_over_norm,
    stacked_offsets,
    store_halves,
)

MAX_SUMMING_PROGRAMS = 1056  # for each tile of heads, where they sum the weights' gradients; an H100 has 132 SMs


@triton.jit(do_not_specialize=["tokens"])
def _rope_backward(
    GradQ: tl.tensor,  # [tokens, Q_HEADS, D]
    GradK: tl.tensor, GradV: tl.tensor,  # [tokens, KV_HEADS, D]
    Cos: tl.tensor, Sin: tl.tensor,  # [tokens, R], of which the first half is read, or None if R is 0
    Scale: tl.tensor,  # [tokens], or None
    QKV: tl.tensor,  # the forward pass's stack, or None for no norm
    QWeight: tl.tensor, KWeight: tl.tensor,  # [D] or [heads * D], or both None for no norm
    GradQKV: tl.tensor,  # shaped like the stack
    PartialSums: tl.tensor,  # fp32 [tiles of heads, programs, D or BLOCK_HEADS * D], or None for frozen weights
    tokens: tl.tensor, eps: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, R: tl.constexpr,
    GATED: tl.constexpr, ACROSS_HEADS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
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
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    mask = (heads < num_heads) & (pairs < D // 2)
    value_mask = mask & (tile >= query_tiles)
    GradRotated = GradQ if is_query else GradK
    join(PDL)
    if QKV is not None:
        Weight = QWeight if is_query else KWeight
        weight_low, weight_high = load_norm_weight(Weight, heads, pairs, mask, D, R, ACROSS_HEADS, ZERO_CENTERED)
    grad_weight_low = tl.zeros([BLOCK_HEADS, BLOCK_HALF], tl.float32)
    grad_weight_high = tl.zeros([BLOCK_HEADS, BLOCK_HALF], tl.float32)
    for token_number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(token_number, tl.int64)
        offsets = (token * num_heads + heads) * D
        stack_offsets = stacked_offsets(token, heads, is_query, Q_HEADS, KV_HEADS, D, GATED)
        cos, sin = load_angles(Cos, Sin, Scale, token, is_query, pairs, R)
        rotated_low, rotated_high = load_halves(GradRotated + offsets, pairs, mask, D, R)
        value_low, value_high = load_halves(GradV + offsets, pairs, value_mask, D, D)
        # The transpose of a rotation is the rotation by the opposite angle.
        grad_low = tl.fma(rotated_low, cos, rotated_high * sin)
        grad_high = tl.fma(rotated_high, cos, -rotated_low * sin)
        if QKV is not None:
            low, high = load_halves(QKV + stack_offsets, pairs, mask, D, R)
            mean_square = mean_over_norm(tl.fma(low, low, high * high), num_heads, D, ACROSS_HEADS)
            # With an eps of 0, a head past the end would have an infinite scale, and put NaN into the weight's sums.
            scale = tl.where(heads < num_heads, tl.rsqrt(mean_square + eps), 0.0)
            low *= scale
            high *= scale
            grad_weight_low += grad_low * low
            grad_weight_high += grad_high * high
            grad_low *= weight_low
            grad_high *= weight_high
            along_input = mean_over_norm(tl.fma(grad_low, low, grad_high * high), num_heads, D, ACROSS_HEADS)
            grad_low = scale * tl.fma(-low, along_input, grad_low)
            grad_high = scale * tl.fma(-high, along_input, grad_high)
        Destination = GradQKV + stack_offsets
        store_halves(Destination, grad_low, grad_high, pairs, mask, D, R)
        if GATED:  # For queries the values were read as zeros, which are the gradient of the skipped gates.
            store_halves(Destination + tl.where(is_query, 1, KV_HEADS) * D, value_low, value_high, pairs, mask, D, D)
        else:
            store_halves(Destination + KV_HEADS * D, value_low, value_high, pairs, value_mask, D, D)
    if PartialSums is not None:
        program = tile * tl.num_programs(0) + tl.program_id(0)
        if ACROSS_HEADS:
            ProgramSums = PartialSums + (program * BLOCK_HEADS + heads) * D
        else:
            ProgramSums = PartialSums + program * D
            grad_weight_low = tl.sum(grad_weight_low, 0, keep_dims=True)
            grad_weight_high = tl.sum(grad_weight_high, 0, keep_dims=True)
        store_halves(ProgramSums, grad_weight_low, grad_weight_high, pairs, pairs < D // 2, D, R)


def rope_backward(
    grad_q: Tensor,
    grad_k: Tensor | None,
    grad_v: Tensor | None,
    *,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    inputs: RopeInputs,
    is_frozen: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradient of the stack `qkv[T, heads, D]`, and in fp32 those of the norms' weights.

    All tensors are contiguous. Without `grad_k` and `grad_v` there are only queries. `qkv` is given if and only if the
    weights are. If they are absent or the norm `is_frozen`, their gradients are None.
    """
    tokens, q_heads, head_dim = grad_q.shape
    kv_heads = 0 if grad_k is None else grad_k.shape[1]
    if grad_k is None:  # The kernel needs pointers of the right types, which it will not follow.
        grad_k = grad_v = grad_q
        k_weight = q_weight
    constants = launch_constants(max(q_heads, kv_heads), head_dim, q_weight, inputs)
    block_heads = constants["BLOCK_HEADS"]
    query_tiles = ceil_div(q_heads, block_heads)
    tiles = query_tiles + ceil_div(kv_heads, block_heads)
    gate_heads = q_heads if inputs.gated else 0
    grad_qkv = grad_q.new_empty(tokens, q_heads + gate_heads + 2 * kv_heads, head_dim)
    programs = tokens
    partial_sums = None
    if q_weight is not None and not is_frozen:
        programs = min(tokens, MAX_SUMMING_PROGRAMS)
        width = block_heads * head_dim if constants["ACROSS_HEADS"] else head_dim
        partial_sums = grad_q.new_empty(tiles, programs, width, dtype=torch.float32)
    launch(
        _rope_backward, (programs, tiles),
        grad_q, grad_k, grad_v, *inputs.tensors(), qkv, q_weight, k_weight,  # inputs
        grad_qkv, partial_sums,  # outputs
        tokens, inputs.eps,
        Q_HEADS=q_heads, KV_HEADS=kv_heads, GATED=inputs.gated, **constants,
    )  # fmt: skip
    if partial_sums is None:
        return grad_qkv, None, None
    # A norm across heads has sums for the padding heads too.
    grad_q_weight = partial_sums[:query_tiles].sum((0, 1))[: q_heads * head_dim]
    grad_k_weight = partial_sums[query_tiles:].sum((0, 1))[: kv_heads * head_dim] if kv_heads else None
    return grad_qkv, grad_q_weight, grad_k_weight
