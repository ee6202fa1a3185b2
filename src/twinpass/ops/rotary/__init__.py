"""Rotary position embedding (RoPE), alone or fused with QK-norm and the write to the KV cache."""

import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..runtime.backend import contiguous_or_none, expect, needs_grad, use_triton
from . import reference


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 0.0, *, backend: str = "auto"
) -> Tensor:
    """Rotate channel i with channel i + D/2 of `x[T, heads, D]`. It is differentiable in x and the weight.

    `cos` and `sin` are `[T, D]` with equal halves, as in transformers. Given a `weight[D]`, each head goes through
    `rms_norm` first.
    """
    _check_rotation(x, cos, sin)
    expect("weight", weight, x.shape[2:], x, None)
    if not use_triton(backend, x):
        if weight is not None:
            x = rms_norm(x, weight, eps)
        return reference.rope(x, cos, sin)
    from .functions import RopeFunction

    return RopeFunction.apply(x.contiguous(), cos.contiguous(), sin.contiguous(), contiguous_or_none(weight), eps)


def rope_stacked(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 0.0,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Take `qkv[T, q_heads + 2 * kv_heads, D]` apart, and return q and k after `rope`, and v. It is differentiable.

    The other arguments are those of `rope_cache`. One kernel serves each pass, so no gradients are concatenated.
    """
    _check_rotation(qkv, cos, sin)
    _check_norm_weights(qkv, q_weight, k_weight)
    q_heads = qkv.shape[1] - 2 * kv_heads
    if kv_heads < 1 or q_heads < 1:
        raise ValueError(f"kv_heads={kv_heads} must be positive, and leave a query among qkv's {qkv.shape[1]} heads")
    if not use_triton(backend, qkv):
        q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 1)
        return rope(q, cos, sin, q_weight, eps, backend="torch"), rope(k, cos, sin, k_weight, eps, backend="torch"), v
    from .functions import StackedRopeFunction

    weights = contiguous_or_none(q_weight), contiguous_or_none(k_weight)
    return StackedRopeFunction.apply(qkv.contiguous(), cos.contiguous(), sin.contiguous(), *weights, eps, kv_heads)


def rope_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 0.0,
    *,
    backend: str = "auto",
) -> Tensor:
    """Rotate q and k, write k and v to the paged KV cache, and return `q[T, q_heads, D]`. It has no gradient.

    qkv: `[T, q_heads + 2 * kv_heads, D]`, with the heads of q, then of k, then of v.
    cos, sin: `[T, D]` with equal halves, as in transformers.
    cache: contiguous `[2, pages, kv_heads, block_size, D]`, with the keys and then the values.
    slots: int32 `[T]`, each `page * block_size + offset`. They are not checked against the cache's size.
    q_weight, k_weight: `[D]`. Given both, each head of q and k goes through `rms_norm` before it is rotated.
    """
    _check_rotation(qkv, cos, sin)
    tokens, heads, head_dim = qkv.shape
    if cache.ndim != 5 or not cache.is_contiguous() or heads <= 2 * cache.shape[2]:
        raise ValueError("cache must be a contiguous [2, pages, kv_heads, block_size, D] that leaves qkv a query head")
    _, pages, kv_heads, block_size, _ = cache.shape
    expect("cache", cache, (2, pages, kv_heads, block_size, head_dim), qkv, qkv.dtype)
    expect("slots", slots, (tokens,), qkv, torch.int32)
    _check_norm_weights(qkv, q_weight, k_weight)
    if needs_grad(qkv, q_weight, k_weight):
        raise ValueError("rope_cache has no gradient; call it under torch.no_grad()")
    if not use_triton(backend, qkv):
        return reference.rope_cache(qkv, cos, sin, cache, slots, q_weight=q_weight, k_weight=k_weight, eps=eps)
    from . import kernels

    return kernels.rope_cache(
        qkv=qkv.contiguous(),
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        key_cache=cache[0],
        value_cache=cache[1],
        slots=slots.contiguous(),
        q_weight=contiguous_or_none(q_weight),
        k_weight=contiguous_or_none(k_weight),
        eps=eps,
    )


def _check_norm_weights(qkv: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> None:
    """Raise unless both weights are None, or both are `[D]` in one dtype."""
    if (q_weight is None) != (k_weight is None):
        raise ValueError("give both q_weight and k_weight, or neither")
    if q_weight is not None:
        expect("q_weight", q_weight, qkv.shape[2:], qkv, None)
        expect("k_weight", k_weight, qkv.shape[2:], qkv, q_weight.dtype)


def _check_rotation(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Raise unless x is `[T, heads, D]` with an even D, and `cos` and `sin` are `[T, D]` and need no gradient."""
    if x.ndim != 3 or x.shape[2] % 2:
        raise ValueError(f"RoPE takes [tokens, heads, D] with an even D, not {list(x.shape)}")
    tokens, _, head_dim = x.shape
    expect("cos", cos, (tokens, head_dim), x, None)
    expect("sin", sin, cos.shape, x, cos.dtype)
    if needs_grad(cos, sin):
        raise ValueError("RoPE has no gradient for cos and sin; detach them")
