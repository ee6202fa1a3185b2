"""Causal grouped-query attention over a paged KV cache, for prefill and decode in one batch."""

from torch import Tensor

from ..backend import dense, expect, needs_grad, use_triton
from ..rotary import check_rope_cache, rope_cache
from . import reference
from .batch import PagedBatch

__all__ = ["MAX_HEAD_DIM", "PagedBatch", "paged_attention", "rope_attention"]

MAX_HEAD_DIM = 256


def paged_attention(
    q: Tensor, cache: Tensor, batch: PagedBatch, scale: float | None = None, *, backend: str = "auto"
) -> Tensor:
    """Attend `q[T, q_heads, D]` to a contiguous `cache[2, pages, kv_heads, block_size, D]`. Not differentiable.

    The cache already holds the queries' own keys and values. The scale defaults to `D ** -0.5`.
    """
    scale = _check(q, cache, batch, scale, backend)
    if not use_triton(backend, q):
        return reference.paged_attention(q, cache, batch, scale)
    from .kernels_decode import decode
    from .kernels_prefill import prefill

    q, out = q.contiguous(), q.new_empty(q.shape)
    prefill(q, cache, batch, scale, out)
    decode(q, cache, batch, scale, out)
    return out


def rope_attention(
    qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor, batch: PagedBatch,
    q_weight: Tensor | None = None, k_weight: Tensor | None = None, eps: float = 0.0, scale: float | None = None,
    *, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """`paged_attention` of `rope_cache`, in one kernel if every sequence has one query. Not differentiable.

    The slots must be those of the queries' own positions in the batch's pages.
    """
    if len(batch.tiles) or not use_triton(backend, qkv):
        q = rope_cache(qkv, cos, sin, cache, slots, q_weight, k_weight, eps, backend=backend)
        return paged_attention(q, cache, batch, scale, backend=backend)
    from .kernels_decode import decode

    check_rope_cache(qkv, cos, sin, cache, slots, q_weight, k_weight)
    out = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * cache.shape[2], qkv.shape[2])
    scale = _check(out, cache, batch, scale, backend)
    rotation = cos.contiguous(), sin.contiguous(), dense(q_weight), dense(k_weight), eps
    decode(qkv.contiguous(), cache, batch, scale, out, *rotation)
    return out


def _check(q: Tensor, cache: Tensor, batch: PagedBatch, scale: float | None, backend: str) -> float:
    """Returns the scale."""
    q_heads, kv_heads, dim, block_size, dtype = batch.geometry
    expect("q", q, (batch.tokens, q_heads, dim), batch.pages, dtype)
    expect("cache", cache, (2, *cache.shape[1:2], kv_heads, block_size, dim), q, dtype)
    if q_heads % kv_heads or not cache.is_contiguous():
        raise ValueError(f"the cache must be contiguous, and its {kv_heads} heads must divide q's {q_heads}")
    if needs_grad(q, cache):
        raise ValueError("paged_attention has no gradient; call it under torch.no_grad()")
    if dim > MAX_HEAD_DIM and use_triton(backend, q):
        raise ValueError(f"the attention kernels take head sizes up to {MAX_HEAD_DIM}, not {dim}; use backend='torch'")
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return dim**-0.5 if scale is None else scale
