"""Differentiable causal attention within packed sequences. Its forward kernel is the engine's."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.backend import autocast_dtype, expect, use_triton
from ..runtime.packing import Boundaries, sequence_lengths
from . import reference
from .batch import AttentionShape, PackedBatch
from .checks import check_head_dim, checked_scale

_plan = lru_cache(16)(PackedBatch.build)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, cu_seqlens: Boundaries = None, backend: str = "auto"
) -> Tensor:
    """For `q[B, T, q_heads, D]`, and k and v with a divisor of those heads. Differentiable and deterministic.

    `cu_seqlens` is as for `wkv7`. The scale defaults to `D ** -0.5`.
    """
    if q.ndim != 4 or k.ndim != 4 or not q.is_floating_point() or not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"q and k must be floats [batch, tokens, heads, D], and k's heads divide q's, not {list(q.shape)} and "
            f"{list(k.shape)}"
        )
    expect("k", k, (*q.shape[:2], k.shape[2], q.shape[3]), q, q.dtype)
    expect("v", v, k.shape, q, q.dtype)
    lengths = sequence_lengths(q.shape[0], q.shape[1], cu_seqlens)
    return attention_packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), lengths, scale, backend).view(q.shape)


def attention_packed(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], scale: float | None, backend: str
) -> Tensor:
    """The same for `[T, heads, D]` that are known to fit."""
    scale = checked_scale(scale, q.shape[2])
    if not use_triton(backend, q):
        return reference.packed_attention(q, k, v, lengths, scale)
    check_head_dim(q.shape[2])
    q, k, v = (x.to(autocast_dtype(q) or q.dtype).contiguous() for x in (q, k, v))
    batch = _plan(AttentionShape(q.shape[1], k.shape[1], q.shape[2], 0, q.dtype), lengths, q.device)
    return _Attention.apply(q, k, v, batch, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, scale: float) -> Tensor:
        from .kernels_prefill import prefill

        out, sums = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        prefill(q, k, v, None, batch.tiles, batch.geometry, scale, out, sums)
        ctx.save_for_backward(q, k, v, out, sums)
        ctx.batch, ctx.scale = batch, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        from .kernels_backward import backward

        q, k, v, out, sums = ctx.saved_tensors
        return *backward(q, k, v, out, sums, dout.contiguous(), ctx.batch, ctx.scale), None, None
