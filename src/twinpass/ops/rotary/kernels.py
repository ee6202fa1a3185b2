"""The Triton kernels of RoPE: one for a single tensor, and one for stacked q, k and v that can write the KV cache.

Both hold a head as two tiles: `low` has its channels below D/2, and `high` the others. They use the same helpers and
the same tile sizes, so that training and the engine get the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, touch

HEADS_PER_PROGRAM = 8
NUM_WARPS = 2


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
    Weight: tl.tensor,  # [D]
    channels: tl.tensor,  # [1, D/2], padded like the halves
    eps: tl.tensor, dtype: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the halves of each head's RMSNorm, in fp32 but rounded to `dtype`, as a separate norm would store them."""
    weight_low = tl.load(Weight + channels, mask=channels < D // 2, other=0.0).to(tl.float32)
    weight_high = tl.load(Weight + channels + D // 2, mask=channels < D // 2, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(tl.fma(low, low, high * high), 1, keep_dims=True) / D + eps)
    normed_low = (low * scale * weight_low).to(dtype).to(tl.float32)
    normed_high = (high * scale * weight_high).to(dtype).to(tl.float32)
    return normed_low, normed_high


@triton.jit
def _rope(
    X: tl.tensor,  # [T, HEADS, D]
    Cos: tl.tensor, Sin: tl.tensor,  # [T, D], of which the first half is read
    Weight: tl.tensor,  # [D], or None for no norm
    Output: tl.tensor,  # [T, HEADS, D]
    eps: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Normalise and rotate X. The grid is `(T, tiles of heads)`, and a program takes BLOCK_HEADS heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, BLOCK_HALF)[None, :]
    offsets = (token * HEADS + heads) * D + channels
    mask = (heads < HEADS) & (channels < D // 2)
    join(PDL)
    cos = tl.load(Cos + token * D + channels, mask=channels < D // 2, other=0.0).to(tl.float32)
    sin = tl.load(Sin + token * D + channels, mask=channels < D // 2, other=0.0).to(tl.float32)
    low = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(X + offsets + D // 2, mask=mask, other=0.0).to(tl.float32)
    if Weight is not None:
        low, high = _rms_norm_halves(low, high, Weight, channels, eps, Output.dtype.element_ty, D)
    low, high = _rotate(low, high, cos, sin)
    tl.store(Output + offsets, low, mask=mask)
    tl.store(Output + offsets + D // 2, high, mask=mask)


def rope(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Return `x[T, heads, D]` rotated, after an RMSNorm if there is a `weight[D]`. All tensors are contiguous."""
    tokens, heads, head_dim = x.shape
    output = torch.empty_like(x)
    launch(
        _rope, (tokens, ceil_div(heads, HEADS_PER_PROGRAM)),
        x, cos, sin, weight, output, eps,
        HEADS=heads, D=head_dim, BLOCK_HEADS=HEADS_PER_PROGRAM, BLOCK_HALF=next_pow2(head_dim // 2),
        num_warps=NUM_WARPS,
    )  # fmt: skip
    return output


@triton.jit
def _rope_cache(
    QKV: tl.tensor,  # [T, Q_HEADS + 2 * KV_HEADS, D]
    Cos: tl.tensor, Sin: tl.tensor,  # [T, D], of which the first half is read
    KeyCache: tl.tensor, ValueCache: tl.tensor,  # [pages, KV_HEADS, PAGE_SIZE, D]
    Slots: tl.tensor,  # [T], or None for the tokens' own numbers
    QWeight: tl.tensor, KWeight: tl.tensor,  # [D], or both None for no norm
    Q: tl.tensor,  # [T, Q_HEADS, D]
    eps: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE_SIZE: tl.constexpr,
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
    heads = tl.where(is_query, tile, tile - query_tiles) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, BLOCK_HALF)[None, :]
    channel_mask = channels < D // 2
    mask = (heads < tl.where(is_query, Q_HEADS, KV_HEADS)) & channel_mask
    Source = QKV + (token * (Q_HEADS + 2 * KV_HEADS) + tl.where(is_query, 0, Q_HEADS) + heads) * D + channels
    if QWeight is not None:
        Weight = QWeight if is_query else KWeight
        touch(Weight + tl.arange(0, 16) * D // 16, PDL)
    join(PDL)
    # All loads go first, so that for a single token the kernel costs one round trip to memory.
    slot = token if Slots is None else tl.load(Slots + token).to(tl.int64)
    cos = tl.load(Cos + token * D + channels, mask=channel_mask, other=0.0).to(tl.float32)
    sin = tl.load(Sin + token * D + channels, mask=channel_mask, other=0.0).to(tl.float32)
    low = tl.load(Source, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(Source + D // 2, mask=mask, other=0.0).to(tl.float32)
    value_mask = mask & (tile >= query_tiles)
    value_low = tl.load(Source + KV_HEADS * D, mask=value_mask, other=0.0)
    value_high = tl.load(Source + KV_HEADS * D + D // 2, mask=value_mask, other=0.0)
    if QWeight is not None:
        low, high = _rms_norm_halves(low, high, Weight, channels, eps, Q.dtype.element_ty, D)
    low, high = _rotate(low, high, cos, sin)
    if is_query:
        Destination = Q + (token * Q_HEADS + heads) * D + channels
        tl.store(Destination, low, mask=mask)
        tl.store(Destination + D // 2, high, mask=mask)
    else:
        page = slot // PAGE_SIZE
        cache_offsets = ((page * KV_HEADS + heads) * PAGE_SIZE + slot % PAGE_SIZE) * D + channels
        tl.store(KeyCache + cache_offsets, low, mask=mask)
        tl.store(KeyCache + cache_offsets + D // 2, high, mask=mask)
        tl.store(ValueCache + cache_offsets, value_low, mask=mask)
        tl.store(ValueCache + cache_offsets + D // 2, value_high, mask=mask)


def rope_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
) -> Tensor:
    """Write the rotated keys and the values to the cache, and return the rotated queries `[T, q_heads, D]`.

    All tensors are contiguous, and have the shapes that `ops.rope_cache` describes, with the cache in its two halves.
    Without `slots`, token i goes to slot i.
    """
    _, kv_heads, page_size, head_dim = key_cache.shape
    tokens, all_heads, _ = qkv.shape
    q_heads = all_heads - 2 * kv_heads
    q = qkv.new_empty(tokens, q_heads, head_dim)
    grid = (tokens, ceil_div(q_heads, HEADS_PER_PROGRAM) + ceil_div(kv_heads, HEADS_PER_PROGRAM))
    launch(
        _rope_cache, grid,
        qkv, cos, sin,
        key_cache, value_cache, slots,  # where the keys and values go
        q_weight, k_weight, q, eps,
        Q_HEADS=q_heads, KV_HEADS=kv_heads, D=head_dim, PAGE_SIZE=page_size,
        BLOCK_HEADS=HEADS_PER_PROGRAM, BLOCK_HALF=next_pow2(head_dim // 2),
        num_warps=_cache_warps(tokens, head_dim),
    )  # fmt: skip
    return q


def _cache_warps(tokens: int, head_dim: int) -> int:
    """Return the warps of `_rope_cache`. On a long prompt, one warp with twice the loads in flight is a fifth faster.

    With heads of 128, a thread has 8 adjacent channels either way, so the norm sums in the same order.
    """
    return 1 if tokens > 512 and head_dim == 128 else NUM_WARPS
