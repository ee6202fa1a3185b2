"""The twins of RoPE and of its fusion with the write to the KV cache."""

import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..runtime.backend import wide


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate channel i with channel i + D/2 of `x[T, heads, D]`, by the first halves of `cos[T, D]` and `sin[T, D]`."""
    low, high = wide(x).chunk(2, -1)
    half = low.shape[-1]
    cos = cos[:, None, :half]
    sin = sin[:, None, :half]
    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin
    return torch.cat([rotated_low, rotated_high], -1).to(x.dtype)


def rope_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
) -> Tensor:
    """Write the rotated keys and the values to the cache, and return the rotated queries `[T, q_heads, D]`.

    The tensors have the shapes that `ops.rope_cache` describes.
    """
    _, _, kv_heads, block_size, _ = cache.shape
    q_heads = qkv.shape[1] - 2 * kv_heads
    q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 1)
    if q_weight is not None and k_weight is not None:
        q = rms_norm(q, q_weight, eps)
        k = rms_norm(k, k_weight, eps)
    pages = slots // block_size
    offsets = slots % block_size
    cache[0, pages, :, offsets] = rope(k, cos, sin)
    cache[1, pages, :, offsets] = v
    return rope(q, cos, sin)
