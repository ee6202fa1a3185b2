"""The twins of RoPE and of its fusion with the write to the KV cache."""

import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..runtime.backend import wide


def rope(x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor | None = None) -> Tensor:
    """Rotate channel i with channel i + R/2 of `x[T, heads, D]`, by the first halves of `cos[T, R]` and `sin[T, R]`.

    The channels from R on are not rotated. All are multiplied by any `scale[T]`.
    """
    half = cos.shape[1] // 2
    low, high, unrotated = wide(x).split([half, half, x.shape[2] - 2 * half], -1)
    cos = cos[:, None, :half]
    sin = sin[:, None, :half]
    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin
    rotated = torch.cat([rotated_low, rotated_high, unrotated], -1)
    return (rotated if scale is None else rotated * scale[:, None, None]).to(x.dtype)


def normalise(x: Tensor, weight: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    """Return the RMSNorm of `x[T, heads, D]`: of each head for a `weight[D]`, and of all for a `weight[heads * D]`."""
    if weight is None:
        return x
    rows = x if len(weight) == x.shape[2] else x.flatten(1)
    return rms_norm(rows, weight, eps, zero_centered).view(x.shape)


def split_stack(qkv: Tensor, kv_heads: int, gated: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v as views of `qkv[T, heads, D]`, without the gates that follow the query heads if `gated`."""
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    return q[:, ::2] if gated else q, k, v


def store(k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Write `k` and `v` `[T, kv_heads, D]` to the `slots[T]` of `cache[2, pages, kv_heads, block_size, D]`."""
    block_size = cache.shape[3]
    pages = slots // block_size
    offsets = slots % block_size
    cache[0, pages, :, offsets] = k
    cache[1, pages, :, offsets] = v
