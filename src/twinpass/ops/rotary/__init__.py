"""Rotary position embedding, alone or fused with QK-norm and the KV cache write."""

from typing import Any

import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..runtime.backend import contiguous_or_none, expect, needs_grad, use_triton
from . import reference


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 0.0, *, backend: str = "auto"
) -> Tensor:
    """Rotate channel i with channel i + D/2 of `x[T, heads, D]`, after `rms_norm` if given its weight. Differentiable.

    `cos` and `sin` are `[T, D]` with equal halves, as in transformers.
    """
    _check(x, cos, sin)
    expect("weight", weight, x.shape[2:], x, None)
    if use_triton(backend, x):
        return _Rope.apply(x.contiguous(), cos.contiguous(), sin.contiguous(), contiguous_or_none(weight), eps)
    return reference.rope(x if weight is None else rms_norm(x, weight, eps), cos, sin)


def rope_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor,
    q_weight: Tensor | None = None, k_weight: Tensor | None = None, eps: float = 0.0, *, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Normalise (given weights `[D]`) and rotate q and k, write k and v to the cache, and return q.

    qkv: `[T, q_heads + 2 * kv_heads, D]`. cache: contiguous `[2, pages, kv_heads, block_size, D]`, keys then values.
    slots: int32 `[T]`, each `page * block_size + offset`; they are not checked against the cache's size.
    """
    _check(qkv, cos, sin)
    tokens, heads, dim = qkv.shape
    if cache.ndim != 5 or not cache.is_contiguous() or heads <= 2 * cache.shape[2]:
        raise ValueError("cache must be a contiguous [2, pages, kv_heads, block_size, D] that leaves qkv a query head")
    expect("cache", cache, (2, *cache.shape[1:4], dim), qkv, qkv.dtype)
    expect("slots", slots, (tokens,), qkv, torch.int32)
    if (q_weight is None) != (k_weight is None):
        raise ValueError("give both q_weight and k_weight, or neither")
    expect("q_weight", q_weight, (dim,), qkv, None)
    expect("k_weight", k_weight, (dim,), qkv, None if q_weight is None else q_weight.dtype)
    if needs_grad(qkv, q_weight, k_weight):
        raise ValueError("rope_cache has no gradient; call it under torch.no_grad()")
    if not use_triton(backend, qkv):
        return reference.rope_cache(qkv, cos, sin, cache, slots, q_weight, k_weight, eps)
    from . import kernels

    inputs = (qkv.contiguous(), cos.contiguous(), sin.contiguous(), cache, slots.contiguous())
    return kernels.rope_cache(*inputs, contiguous_or_none(q_weight), contiguous_or_none(k_weight), eps)


def _check(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if x.ndim != 3 or x.shape[2] % 2:
        raise ValueError(f"RoPE takes [tokens, heads, D] with an even D, not {list(x.shape)}")
    expect("cos", cos, (x.shape[0], x.shape[2]), x, None)
    expect("sin", sin, cos.shape, x, cos.dtype)
    if needs_grad(cos, sin):
        raise ValueError("RoPE has no gradient for cos and sin; detach them")


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        from . import kernels

        ctx.save_for_backward(cos, sin, weight, None if weight is None else x)
        ctx.eps = eps
        return kernels.rope(x, cos, sin, weight, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        from ..norm.kernels import backward
        from . import kernels

        cos, sin, weight, x = ctx.saved_tensors
        dx = kernels.rope(dy.contiguous(), cos, -sin, None, 0.0)
        if weight is None:
            return dx, None, None, None, None
        dx, dweight = backward(dx, None, x, weight, ctx.eps, False)
        return dx, None, None, dweight[0].to(weight.dtype), None
