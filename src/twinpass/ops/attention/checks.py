from torch import Tensor

from ..runtime.backend import expect, needs_grad
from .batch import AttentionShape

MAX_HEAD_DIM = 256


def check_cache(q: Tensor, cache: Tensor, geometry: AttentionShape, pages: Tensor, rows: int) -> None:
    q_heads, kv_heads, dim, block_size, dtype = geometry
    expect("q", q, (rows, q_heads, dim), pages, dtype)
    expect("cache", cache, (2, *cache.shape[1:2], kv_heads, block_size, dim), q, dtype)
    if q_heads % kv_heads or not cache.is_contiguous():
        raise ValueError(f"the cache must be contiguous, and its {kv_heads} heads must divide q's {q_heads}")
    if needs_grad(q, cache):
        raise ValueError("attention over pages has no gradient; call it under torch.no_grad()")


def check_head_dim(dim: int) -> None:
    if dim > MAX_HEAD_DIM:
        raise ValueError(f"the attention kernels take head sizes up to {MAX_HEAD_DIM}, not {dim}; use backend='torch'")


def checked_scale(scale: float | None, dim: int) -> float:
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return dim**-0.5 if scale is None else scale
