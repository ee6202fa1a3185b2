"""Attention to keys that arrive in parts. Each part's result is merged with the earlier ones by log-sum-exp."""

from torch import Tensor

from ..runtime.backend import expect, expect_exact, use_triton, wide_dtype
from . import reference
from .batch import Partial, WindowBatch
from .checks import check_cache, check_head_dim, checked_scale


def partial_attention(
    q: Tensor, cache: Tensor, batch: WindowBatch, so_far: Partial, scale: float | None = None, *, backend: str = "auto"
) -> Partial:
    """Merge the batch's windows into `so_far`, in place. q, the cache and the scale are as for `paged_attention`."""
    check_cache(q, cache, batch.geometry, batch.pages, max(len(q), batch.rows_needed))
    expect("so_far.out", so_far.out, q.shape, q, wide_dtype(q.dtype))
    expect("so_far.sums", so_far.sums, q.shape[:2], q, so_far.out.dtype)
    if not all(own.is_contiguous() for own in so_far):
        raise ValueError("so_far must be contiguous; start from Partial.blank(q)")
    scale = checked_scale(scale, q.shape[2])
    expect_exact(backend, False)
    if not use_triton(backend, q):
        reference.partial_attention(q, cache, batch, so_far, scale)
        return so_far
    check_head_dim(q.shape[2])
    from .kernels_prefill import prefill

    prefill(q.contiguous(), cache[0], cache[1], batch.pages, batch.tiles, batch.geometry, scale, *so_far, resumes=True)
    return so_far
