"""The Triton kernels of RoPE: one for a single tensor, and one for stacked q, k and v that can write the KV cache.

Both hold a head of D channels as two tiles of D/2, `low` and `high`, in which the two channels of a rotated pair have
the same column. The first R channels are rotated, and any others follow them as pairs whose angle is zero. The kernels
use the same helpers and the same tile sizes, so that training and the engine get the same bits. With a norm, that
holds only if it is of each head, and R is D or a multiple of 16. Training otherwise runs the engine's kernel.

With ACROSS_HEADS the norm spans all heads, so one program holds them all. ZERO_CENTERED adds 1 to the norm's weight.
With GATED, each query head of the stack is followed by its output gate.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, touch
from .arguments import RopeInputs

HEADS_PER_PROGRAM = 8
NUM_WARPS = 2


@triton.jit
def channels_of(pairs: tl.tensor, D: tl.constexpr, R: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the channels that the columns `pairs[1, D/2]` of `low` and of `high` hold."""
    if R == D or R == 0:
        return pairs, pairs + D // 2
    else:
        return pairs + tl.where(pairs < R // 2, 0, R // 2), pairs + tl.where(pairs < R // 2, R // 2, D // 2)


@triton.jit
def load_halves(
    Heads: tl.tensor, pairs: tl.tensor, mask: tl.tensor, D: tl.constexpr, R: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return `low` and `high` in fp32, padded with zeros, given the pointers to some heads' first channels."""
    low_channels, high_channels = channels_of(pairs, D, R)
    low = tl.load(Heads + low_channels, mask, 0.0).to(tl.float32)
    high = tl.load(Heads + high_channels, mask, 0.0).to(tl.float32)
    return low, high


@triton.jit
def store_halves(
    Heads: tl.tensor, low: tl.tensor, high: tl.tensor, pairs: tl.tensor, mask: tl.tensor,
    D: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    """Store `low` and `high` where `load_halves` would read them."""
    low_channels, high_channels = channels_of(pairs, D, R)
    tl.store(Heads + low_channels, low, mask)
    tl.store(Heads + high_channels, high, mask)


@triton.jit
def load_angles(
    Cos: tl.tensor, Sin: tl.tensor, Scale: tl.tensor, token: tl.tensor, is_query: tl.tensor, pairs: tl.tensor,
    R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return a token's cosines and sines `[1, D/2]` in fp32. For queries they are multiplied by any `Scale[T]`."""
    if Cos is None:
        cos = tl.full(pairs.shape, 1.0, tl.float32)
        sin = tl.zeros(pairs.shape, tl.float32)
    else:
        cos = tl.load(Cos + token * R + pairs, pairs < R // 2, 1.0).to(tl.float32)
        sin = tl.load(Sin + token * R + pairs, pairs < R // 2, 0.0).to(tl.float32)
    if Scale is not None:
        scale = tl.where(is_query, tl.load(Scale + token).to(tl.float32), 1.0)
        cos *= scale
        sin *= scale
    return cos, sin


@triton.jit
def load_norm_weight(
    Weight: tl.tensor, heads: tl.tensor, pairs: tl.tensor, mask: tl.tensor,
    D: tl.constexpr, R: tl.constexpr, ACROSS_HEADS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the factors by which the norm scales `low` and `high`."""
    if ACROSS_HEADS:
        low, high = load_halves(Weight + heads * D, pairs, mask, D, R)
    else:
        low, high = load_halves(Weight, pairs, pairs < D // 2, D, R)
    if ZERO_CENTERED:
        low += 1.0
        high += 1.0
    return low, high


@triton.jit
def mean_over_norm(
    pair_sums: tl.tensor, num_heads: tl.tensor, D: tl.constexpr, ACROSS_HEADS: tl.constexpr
) -> tl.tensor:
    """Return the mean over the channels that are normalised together, given each pair's sum `[heads, D/2]`."""
    head_sums = tl.sum(pair_sums, 1, keep_dims=True)
    if ACROSS_HEADS:
        return tl.sum(head_sums, 0, keep_dims=True) / (num_heads * D)
    else:
        return head_sums / D


@triton.jit
def _rotate(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rotate each pair of channels in the fp32 halves `[heads, D/2]` by the angles `[1, D/2]`.

    The fused multiply-adds are written out, or the compiler could choose different ones in the two kernels.
    """
    rotated_low = tl.fma(low, cos, -high * sin)
    rotated_high = tl.fma(high, cos, low * sin)
    return rotated_low, rotated_high


@triton.jit
def _rms_norm_halves(
    low: tl.tensor, high: tl.tensor,  # fp32 [heads, D/2], padded with zeros
    weight_low: tl.tensor, weight_high: tl.tensor, num_heads: tl.tensor, eps: tl.tensor,
    dtype: tl.constexpr, D: tl.constexpr, ACROSS_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the halves of the heads' RMSNorm, in fp32 but rounded to `dtype`, as a separate norm would store them."""
    scale = tl.rsqrt(mean_over_norm(tl.fma(low, low, high * high), num_heads, D, ACROSS_HEADS) + eps)
    normed_low = (low * scale * weight_low).to(dtype).to(tl.float32)
    normed_high = (high * scale * weight_high).to(dtype).to(tl.float32)
    return normed_low, normed_high


def launch_constants(heads: int, head_dim: int, weight: Tensor | None, inputs: RopeInputs) -> dict[str, int]:
    """Return the constants and the warps that all of RoPE's kernels take, for up to this many heads of one kind."""
    across_heads = weight is not None and len(weight) != head_dim
    block_heads = max(next_pow2(heads), HEADS_PER_PROGRAM) if across_heads else HEADS_PER_PROGRAM
    return {
        "D": head_dim,
        "R": inputs.cos.shape[1],
        "ACROSS_HEADS": across_heads,
        "ZERO_CENTERED": inputs.zero_centered,
        "BLOCK_HEADS": block_heads,
        "BLOCK_HALF": next_pow2(head_dim // 2),
        "num_warps": min(NUM_WARPS * block_heads // HEADS_PER_PROGRAM, 16),
    }


@triton.jit
def _rope(
    X: tl.tensor,  # [T, HEADS, D]
    Cos: tl.tensor, Sin: tl.tensor,  # [T, R], of which the first half is read, or None if R is 0
    Scale: tl.tensor,  # [T], or None
    Weight: tl.tensor,  # [D] or [HEADS * D], or None for no norm
    Output: tl.tensor,  # [T, HEADS, D]
    eps: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, R: tl.constexpr, ACROSS_HEADS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Normalise and rotate X. The grid is `(T, tiles of heads)`, and a program takes BLOCK_HEADS heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    offsets = (token * HEADS + heads) * D
    mask = (heads < HEADS) & (pairs < D // 2)
    join(PDL)
    cos, sin = load_angles(Cos, Sin, Scale, token, True, pairs, R)
    low, high = load_halves(X + offsets, pairs, mask, D, R)
    if Weight is not None:
        dtype: tl.constexpr = Output.dtype.element_ty
        weight_low, weight_high = load_norm_weight(Weight, heads, pairs, mask, D, R, ACROSS_HEADS, ZERO_CENTERED)
        low, high = _rms_norm_halves(low, high, weight_low, weight_high, HEADS, eps, dtype, D, ACROSS_HEADS)
    low, high = _rotate(low, high, cos, sin)
    store_halves(Output + offsets, low, high, pairs, mask, D, R)


def rope(x: Tensor, weight: Tensor | None, inputs: RopeInputs) -> Tensor:
    """Return `x[T, heads, D]` rotated, after an RMSNorm if there is a weight. All tensors are contiguous."""
    tokens, heads, head_dim = x.shape
    output = torch.empty_like(x)
    constants = launch_constants(heads, head_dim, weight, inputs)
    launch(
        _rope, (tokens, ceil_div(heads, constants["BLOCK_HEADS"])),
        x, *inputs.tensors(), weight, output, inputs.eps,
        HEADS=heads, **constants,
    )  # fmt: skip
    return output


@triton.jit
def _rope_cache(
    QKV: tl.tensor,  # [T, Q_HEADS + 2 * KV_HEADS, D], with Q_HEADS more if GATED
    Cos: tl.tensor, Sin: tl.tensor,  # [T, R], of which the first half is read, or None if R is 0
    Scale: tl.tensor,  # [T], or None
    KeyCache: tl.tensor, ValueCache: tl.tensor,  # [pages, KV_HEADS, PAGE_SIZE, D]
    Slots: tl.tensor,  # [T], or None for the tokens' own numbers
    QWeight: tl.tensor, KWeight: tl.tensor,  # [D] or [heads * D], or both None for no norm
    Q: tl.tensor,  # [T, Q_HEADS, D]
    eps: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, R: tl.constexpr, PAGE_SIZE: tl.constexpr,
    GATED: tl.constexpr, ACROSS_HEADS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Normalise and rotate the queries into Q and the keys into the cache, and copy the values to the cache.

    The grid is `(T, tiles of query heads + tiles of KV heads)`. A program takes BLOCK_HEADS heads of one token: either
    queries, or keys with their values.
    """
    token = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    query_tiles: tl.constexpr = (Q_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    is_query = tile < query_tiles
    num_heads = tl.where(is_query, Q_HEADS, KV_HEADS)
    heads = tl.where(is_query, tile, tile - query_tiles) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    mask = (heads < num_heads) & (pairs < D // 2)
    Source = QKV + stacked_offsets(token, heads, is_query, Q_HEADS, KV_HEADS, D, GATED)
    if QWeight is not None:
        Weight = QWeight if is_query else KWeight
        if ACROSS_HEADS:
            touch(Weight + tl.arange(0, 128) * (num_heads * D) // 128, PDL)
        else:
            touch(Weight + tl.arange(0, 16) * D // 16, PDL)
    join(PDL)
    # All loads go first, so that for a single token the kernel costs one round trip to memory.
    slot = token if Slots is None else tl.load(Slots + token).to(tl.int64)
    cos, sin = load_angles(Cos, Sin, Scale, token, is_query, pairs, R)
    low, high = load_halves(Source, pairs, mask, D, R)
    value_mask = mask & (tile >= query_tiles)
    value_low = tl.load(Source + KV_HEADS * D + pairs, mask=value_mask, other=0.0)
    value_high = tl.load(Source + KV_HEADS * D + pairs + D // 2, mask=value_mask, other=0.0)
    if QWeight is not None:
        dtype: tl.constexpr = Q.dtype.element_ty
        weight_low, weight_high = load_norm_weight(Weight, heads, pairs, mask, D, R, ACROSS_HEADS, ZERO_CENTERED)
        low, high = _rms_norm_halves(low, high, weight_low, weight_high, num_heads, eps, dtype, D, ACROSS_HEADS)
    low, high = _rotate(low, high, cos, sin)
    if is_query:
        store_halves(Q + (token * Q_HEADS + heads) * D, low, high, pairs, mask, D, R)
    else:
        page = slot // PAGE_SIZE
        cache_offsets = ((page * KV_HEADS + heads) * PAGE_SIZE + slot % PAGE_SIZE) * D
        store_halves(KeyCache + cache_offsets, low, high, pairs, mask, D, R)
        store_halves(ValueCache + cache_offsets, value_low, value_high, pairs, mask, D, D)


@triton.jit
def stacked_offsets(
    token: tl.tensor, heads: tl.tensor, is_query: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return where some of a token's query heads, or else of its key heads, begin in the stack."""
    if GATED:
        return (token * (2 * Q_HEADS + 2 * KV_HEADS) + tl.where(is_query, 2 * heads, 2 * Q_HEADS + heads)) * D
    else:
        return (token * (Q_HEADS + 2 * KV_HEADS) + tl.where(is_query, 0, Q_HEADS) + heads) * D


def rope_cache(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    inputs: RopeInputs,
) -> Tensor:
    """Write the rotated keys and the values to the cache, and return the rotated queries `[T, q_heads, D]`.

    All tensors are contiguous, and have the shapes that `ops.rope_cache` describes, with the cache in its two halves.
    Without `slots`, token i goes to slot i.
    """
    _, kv_heads, page_size, head_dim = key_cache.shape
    tokens, all_heads, _ = qkv.shape
    q_heads = (all_heads - 2 * kv_heads) // (2 if inputs.gated else 1)
    q = qkv.new_empty(tokens, q_heads, head_dim)
    constants = launch_constants(max(q_heads, kv_heads), head_dim, q_weight, inputs)
    if tokens > 512 and head_dim == 128 and constants["R"] % 16 == 0 and not constants["ACROSS_HEADS"]:
        # On a long prompt, one warp with twice the loads in flight is a fifth faster. With such heads, a thread has 8
        # adjacent channels either way, so the norm sums in the same order.
        constants["num_warps"] = 1
    block_heads = constants["BLOCK_HEADS"]
    launch(
        _rope_cache, (tokens, ceil_div(q_heads, block_heads) + ceil_div(kv_heads, block_heads)),
        qkv, *inputs.tensors(),
        key_cache, value_cache, slots,  # where the keys and values go
        q_weight, k_weight, q, inputs.eps,
        Q_HEADS=q_heads, KV_HEADS=kv_heads, PAGE_SIZE=page_size, GATED=inputs.gated, **constants,
    )  # fmt: skip
    return q
