"""Mixture of block attention: a query sees its own chunk causally, and the earlier chunks whose mean keys suit it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.backend import expect, expect_exact, needs_grad, use_triton, wide, wide_dtype
from ..runtime.choice import announce_choice
from ..runtime.packing import Boundaries, sequence_lengths
from . import reference
from .batch import ChunkBatch, Chunking
from .sizes import MAX_HEAD_DIM, MAX_PAST_CHUNKS

__all__ = ["ChunkBatch", "choose_chunks", "moba", "moba_packed", "paged_moba"]

plan_chunks = lru_cache(16, typed=True)(ChunkBatch.whole)


def moba(
    q: Tensor, k: Tensor, v: Tensor, *, chunk_size: int, past_chunks: int, cu_seqlens: Boundaries = None,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Attention for `[B, T, H, N]`, scaled by `N ** -0.5`. Differentiable, though not through the choice of chunks.

    Each query of each head chooses `past_chunks`; of equal ones, the earliest. `cu_seqlens` is as for `wkv7`.
    """
    _check(q, k, v, "[batch, tokens, heads, head size]")
    lengths = sequence_lengths(q.shape[0], q.shape[1], cu_seqlens)
    batch = plan_chunks(lengths, chunk_size, past_chunks, q.itemsize, q.device)
    return moba_packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), batch, backend).view(q.shape)


def moba_packed(q: Tensor, k: Tensor, v: Tensor, batch: ChunkBatch, backend: str) -> Tensor:
    """`moba` on checked inputs `[T, H, N]`, for a caller that keeps the result of `plan_chunks`."""
    triton, (q, k, v) = _on_kernels(backend, q, batch.chunking), (x.contiguous() for x in (q, k, v))
    if not q.numel():
        return q + k + v
    means = wide(q.new_empty(0)).new_empty(len(q) // batch.chunking.size, *q.shape[1:])
    picks = _route(q, k, means, batch, triton)
    return _Moba.apply(q, k, v, picks, batch) if triton else _attend(q, k, v, picks, batch)


def paged_moba(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, means: Tensor, batch: ChunkBatch, *, backend: str = "auto"
) -> Tensor:
    """`moba` for the newest tokens `[T, H, N]` of sequences whose past is in `cache`. Not differentiable.

    It writes k and v to `cache[2, pages, H, block_size, N]`, and the mean key of each chunk that they complete to
    `means[pages, batch.chunking.means_per_page, H, N]`, which is at least fp32. Both are contiguous.
    """
    _check(q, k, v, "[tokens, heads, head size]")
    (_, heads, dim), chunking, pages = q.shape, batch.chunking, cache.shape[1:2]
    expect("q", q, (batch.tokens, heads, dim), batch.rows, None)
    expect("cache", cache, (2, *pages, heads, chunking.page, dim), q, q.dtype)
    expect("means", means, (*pages, chunking.means_per_page, heads, dim), q, wide_dtype(q.dtype))
    if not (cache.is_contiguous() and means.is_contiguous()) or needs_grad(q, k, v, cache):
        raise ValueError("paged_moba needs a contiguous cache and means, and has no gradient; use torch.no_grad()")
    expect_exact(backend, batch.exact)
    q, means = q.contiguous(), means.flatten(0, 1)
    if not _on_kernels(backend, q, chunking):
        base, position, _ = batch.rows.long().T[:, :, None]
        places = reference.key_places(batch, heads, base, position, torch.arange(heads, device=q.device))
        cache.view(2, -1, dim)[:, places] = torch.stack([k, v])
        return _attend(q, cache[0], cache[1], _route(q, cache[0], means, batch, False), batch)
    from . import kernels, kernels_decode

    kernels_decode.write(k.contiguous(), v.contiguous(), cache, batch)
    picks = _route(q, cache[0], means, batch, True)
    out = kernels.forward(q, cache[0], cache[1], batch, _gathered(q, picks, batch))[0]
    kernels_decode.decode(q, cache, picks, batch, out)
    return out


def choose_chunks(q: Tensor, means: Tensor, batch: ChunkBatch, backend: str) -> Tensor:
    """The picks `[T, H, past]`, for a caller that keeps the keys elsewhere and has brought `means` up to date."""
    return _route(q, None, means, batch, _on_kernels(backend, q, batch.chunking))


def check_kernel_limits(dim: int, chunking: Chunking) -> None:
    if dim > MAX_HEAD_DIM or chunking.past > MAX_PAST_CHUNKS:
        raise ValueError(
            f"the MoBA kernels take head sizes up to {MAX_HEAD_DIM} and up to {MAX_PAST_CHUNKS} past chunks, unless "
            f"those cover the whole length, not {dim} and {chunking.past}; use backend='torch'"
        )


def _check(q: Tensor, k: Tensor, v: Tensor, form: str) -> None:
    if q.ndim != form.count(",") + 1 or not q.is_floating_point():
        raise ValueError(f"q must be floats {form}, not {q.dtype} {list(q.shape)}")
    expect("k", k, q.shape, q, q.dtype)
    expect("v", v, q.shape, q, q.dtype)


def _on_kernels(backend: str, q: Tensor, chunking: Chunking) -> bool:
    if triton := use_triton(backend, q):
        check_kernel_limits(q.shape[2], chunking)
    return triton


@torch.no_grad()
def _route(q: Tensor, keys: Tensor | None, means: Tensor, batch: ChunkBatch, triton: bool) -> Tensor:
    if not batch.chunking.past:
        return q.new_empty(*q.shape[:2], 0, dtype=torch.int32)
    if triton:
        from . import kernels_route

        if keys is not None:
            kernels_route.close(keys, means, q, batch)
        picks = kernels_route.route(q, means, batch)
    else:
        with torch._C.DisableTorchFunction(), torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            if keys is not None:
                reference.close(keys.view(-1, q.shape[2]), means, batch)
            picks = reference.route(q, means, batch)
    return announce_choice(lambda: torch.cat(list(reference.scores(q, means, batch))), picks)


def _attend(q: Tensor, keys: Tensor, values: Tensor, picks: Tensor, batch: ChunkBatch) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return reference.attend(q, keys.view(-1, q.shape[2]), values.view(-1, q.shape[2]), picks, batch).to(q.dtype)


def _gathered(q: Tensor, picks: Tensor, batch: ChunkBatch) -> Any:
    from . import kernels_route, sizes

    return kernels_route.gather(picks.int(), batch, sizes.queries(q.itemsize)) if len(batch.chunks) else None


class _Moba(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, picks: Tensor, batch: ChunkBatch) -> Tensor:
        from . import kernels

        gathered = _gathered(q, picks, batch)
        # Every score's gradient has a term from the result, so rounding that would nearly double their error.
        out, sums = kernels.forward(q, k, v, batch, gathered, torch.float32)
        ctx.save_for_backward(q, k, v, out, sums, *gathered or ())
        ctx.batch = batch
        return out.to(q.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        from . import kernels_backward, kernels_route

        q, k, v, out, sums, *lists = ctx.saved_tensors
        gathered = kernels_route.Gathered(*lists) if lists else None
        return *kernels_backward.backward(q, k, v, out, sums, dout.contiguous(), ctx.batch, gathered), None, None
