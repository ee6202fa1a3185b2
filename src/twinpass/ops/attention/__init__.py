"""Causal grouped-query attention: packed, or over a paged KV cache for prefill and decode in one batch."""

from torch import Tensor

from ..runtime.backend import expect_exact, use_triton
from . import reference
from .batch import PagedBatch, Partial, WindowBatch
from .checks import MAX_HEAD_DIM, check_cache, check_head_dim, checked_scale
from .packed import attention_packed, causal_attention
from .partial import partial_attention

__all__ = [
    "MAX_HEAD_DIM",
    "PagedBatch",
    "Partial",
    "WindowBatch",
    "attention_packed",
    "causal_attention",
    "paged_attention",
    "partial_attention",
]


def paged_attention(
    q: Tensor, cache: Tensor, batch: PagedBatch, scale: float | None = None, *, backend: str = "auto"
) -> Tensor:
    """Attend `q[T, q_heads, D]` to a contiguous `cache[2, pages, kv_heads, block_size, D]`. Not differentiable.

    The cache already holds the queries' own keys and values. The scale defaults to `D ** -0.5`.
    """
    check_cache(q, cache, batch.geometry, batch.pages, batch.tokens)
    scale = checked_scale(scale, q.shape[2])
    expect_exact(backend, not len(batch.merges))
    if not use_triton(backend, q):
        return reference.paged_attention(q, cache, batch, scale)
    check_head_dim(q.shape[2])
    from .kernels_decode import decode
    from .kernels_prefill import prefill

    q, out = q.contiguous(), q.new_empty(q.shape)
    prefill(q, cache[0], cache[1], batch.pages, batch.tiles, batch.geometry, scale, out)
    decode(q, cache, batch, scale, out)
    return out
