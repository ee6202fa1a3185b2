import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..runtime.backend import wide


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = wide(x).chunk(2, -1)
    half = low.shape[-1]
    cos, sin = cos[:, None, :half], sin[:, None, :half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def rope_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    _, _, kv_heads, block_size, _ = cache.shape
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if q_weight is not None and k_weight is not None:
        q, k = rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps)
    pages, offsets = slots // block_size, slots % block_size
    cache[0, pages, :, offsets] = rope(k, cos, sin)
    cache[1, pages, :, offsets] = v
    return rope(q, cos, sin)
