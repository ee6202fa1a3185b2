"""Causal grouped-query attention: packed, or over a paged KV cache for prefill and decode in one batch."""

from torch import Tensor

from ..backend import expect, expect_exact, needs_grad, use_triton
from . import reference
from .batch import PagedBatch
from .checks import MAX_HEAD_DIM, check_head_dim, checked_scale
from .packed import attention_packed, causal_attention

__all__ = ["MAX_HEAD_DIM", "PagedBatch", "attention_packed", "causal_attention", "paged_attention"]


def paged_attention(
    q: Tensor, cache: Tensor, batch: PagedBatch, scale: float | None = None, *, backend: str = "auto"
) -> Tensor:
    """Attend `q[T, q_heads, D]` to a contiguous `cache[2, pages, kv_heads, block_size, D]`. Not differentiable.

    The cache already holds the queries' own keys and values. The scale defaults to `D ** -0.5`.
    """
    q_heads, kv_heads, dim, block_size, dtype = batch.geometry
    expect("q", q, (batch.tokens, q_heads, dim), batch.pages, dtype)
    expect("cache", cache, (2, *cache.shape[1:2], kv_heads, block_size, dim), q, dtype)
    if q_heads % kv_heads or not cache.is_contiguous():
        raise ValueError(f"the cache must be contiguous, and its {kv_heads} heads must divide q's {q_heads}")
    if needs_grad(q, cache):
        raise ValueError("paged_attention has no gradient; call it under torch.no_grad()")
    scale = checked_scale(scale, dim)
    expect_exact(backend, not len(batch.merges))
    if not use_triton(backend, q):
        return reference.paged_attention(q, cache, batch, scale)
    check_head_dim(dim)
    from .kernels_decode import decode
    from .kernels_prefill import prefill

    q, out = q.contiguous(), q.new_empty(q.shape)
    prefill(q, cache[0], cache[1], batch.pages, batch.tiles, batch.geometry, scale, out)
    decode(q, cache, batch, scale, out)
    return out
