"""Rotary position embedding (RoPE), alone or fused with QK-norm and the write to the KV cache."""

import torch
from torch import Tensor

from ..runtime.backend import contiguous_or_none, expect, needs_grad, use_triton
from . import reference
from .arguments import RopeInputs


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    eps: float = 0.0,
    *,
    zero_centered: bool = False,
    scale: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Rotate channel i with channel i + R/2 of `x[T, heads, D]`. It is differentiable in x and the weight.

    `cos` and `sin` are `[T, R]` with equal halves, as in transformers. R is at most D, and the channels from R on are
    not rotated. Given a `weight[D]`, each head goes through `rms_norm` first, and given a `weight[heads * D]`, all
    heads do together. If it is `zero_centered`, the norm scales by `1 + weight`. Any `scale[T]` multiplies the result.
    """
    _check_rotation(x, cos, sin, scale)
    _check_norm_weight("weight", weight, x, heads=x.shape[1])
    if not use_triton(backend, x):
        return reference.rope(reference.normalise(x, weight, eps, zero_centered), cos, sin, scale)
    from .functions import RopeFunction

    inputs = RopeInputs.contiguous(cos, sin, scale, eps, zero_centered, gated=False)
    return RopeFunction.apply(x.contiguous(), contiguous_or_none(weight), inputs)


def rope_stacked(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 0.0,
    *,
    zero_centered: bool = False,
    query_scale: Tensor | None = None,
    gated: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Take `qkv[T, q_heads + 2 * kv_heads, D]` apart, and return q and k after `rope`, and v. It is differentiable.

    The other arguments are those of `rope_cache`. One kernel serves each pass, so no gradients are concatenated.
    """
    _check_rotation(qkv, cos, sin, query_scale)
    if kv_heads < 1 or qkv.shape[1] <= 2 * kv_heads:
        raise ValueError(f"kv_heads={kv_heads} must be positive, and leave a query among qkv's {qkv.shape[1]} heads")
    _check_stack(qkv, kv_heads, gated, q_weight, k_weight)
    if not use_triton(backend, qkv):
        q, k, v = reference.split_stack(qkv, kv_heads, gated)
        q = reference.rope(reference.normalise(q, q_weight, eps, zero_centered), cos, sin, query_scale)
        k = reference.rope(reference.normalise(k, k_weight, eps, zero_centered), cos, sin)
        return q, k, v
    from .functions import StackedRopeFunction

    weights = contiguous_or_none(q_weight), contiguous_or_none(k_weight)
    inputs = RopeInputs.contiguous(cos, sin, query_scale, eps, zero_centered, gated)
    return StackedRopeFunction.apply(qkv.contiguous(), *weights, inputs, kv_heads)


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
    zero_centered: bool = False,
    query_scale: Tensor | None = None,
    gated: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Rotate q and k, write k and v to the paged KV cache, and return `q[T, q_heads, D]`. It has no gradient.

    qkv: `[T, q_heads + 2 * kv_heads, D]`, with the heads of q, then of k, then of v.
    cos, sin: `[T, R]` with equal halves, as in transformers. The channels from R on are not rotated.
    cache: contiguous `[2, pages, kv_heads, block_size, D]`, with the keys and then the values.
    slots: int32 `[T]`, each `page * block_size + offset`. They are not checked against the cache's size.
    q_weight, k_weight: given both, q and k go through `rms_norm` before they are rotated. Weights of `[D]` normalise
        each head, and weights of `[q_heads * D]` and `[kv_heads * D]` all heads together.
    zero_centered: the norms scale by `1 + weight`.
    query_scale: `[T]`, which multiplies the rotated queries.
    gated: in `qkv`, each query head is followed by one more head, its output gate, which is skipped.
    """
    _check_rotation(qkv, cos, sin, query_scale)
    tokens, heads, head_dim = qkv.shape
    if cache.ndim != 5 or not cache.is_contiguous() or heads <= 2 * cache.shape[2]:
        raise ValueError("cache must be a contiguous [2, pages, kv_heads, block_size, D] that leaves qkv a query head")
    _, pages, kv_heads, block_size, _ = cache.shape
    expect("cache", cache, (2, pages, kv_heads, block_size, head_dim), qkv, qkv.dtype)
    expect("slots", slots, (tokens,), qkv, torch.int32)
    _check_stack(qkv, kv_heads, gated, q_weight, k_weight)
    if needs_grad(qkv, q_weight, k_weight):
        raise ValueError("rope_cache has no gradient; call it under torch.no_grad()")
    if not use_triton(backend, qkv):
        q, k, v = rope_stacked(
            qkv, cos, sin, kv_heads, q_weight, k_weight, eps,
            zero_centered=zero_centered, query_scale=query_scale, gated=gated, backend="torch",
        )  # fmt: skip
        reference.store(k, v, cache, slots)
        return q
    from . import kernels

    return kernels.rope_cache(
        qkv=qkv.contiguous(),
        key_cache=cache[0],
        value_cache=cache[1],
        slots=slots.contiguous(),
        q_weight=contiguous_or_none(q_weight),
        k_weight=contiguous_or_none(k_weight),
        inputs=RopeInputs.contiguous(cos, sin, query_scale, eps, zero_centered, gated),
    )


def _check_stack(qkv: Tensor, kv_heads: int, gated: bool, q_weight: Tensor | None, k_weight: Tensor | None) -> None:
    """Raise unless any gates pair up with the queries, and the weights are both None or of one kind and dtype."""
    _, heads, head_dim = qkv.shape
    q_heads, unpaired = divmod(heads - 2 * kv_heads, 2 if gated else 1)
    if unpaired:
        raise ValueError(f"a gated qkv has a gate for each query head, so an even number of heads, not {heads}")
    if (q_weight is None) != (k_weight is None):
        raise ValueError("give both q_weight and k_weight, or neither")
    if q_weight is not None:
        _check_norm_weight("q_weight", q_weight, qkv, q_heads)
        k_width = head_dim if len(q_weight) == head_dim else kv_heads * head_dim
        expect("k_weight", k_weight, (k_width,), qkv, q_weight.dtype)


def _check_norm_weight(name: str, weight: Tensor | None, x: Tensor, heads: int) -> None:
    """Raise unless the weight is None, `[D]` or `[heads * D]`, where D is the size of x's heads."""
    head_dim = x.shape[2]
    is_across_heads = weight is not None and weight.shape == (heads * head_dim,)
    expect(name, weight, (heads * head_dim if is_across_heads else head_dim,), x, None)


def _check_rotation(x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor | None) -> None:
    """Raise unless x is `[T, heads, D]`, `cos` and `sin` `[T, R]` and any scale `[T]`, with even D and R <= D."""
    if x.ndim != 3 or x.shape[2] % 2:
        raise ValueError(f"RoPE takes [tokens, heads, D] with an even D, not {list(x.shape)}")
    tokens, _, head_dim = x.shape
    is_partial = cos.ndim == 2 and cos.shape[1] < head_dim and cos.shape[1] % 2 == 0
    expect("cos", cos, (tokens, cos.shape[1] if is_partial else head_dim), x, None)
    expect("sin", sin, cos.shape, x, cos.dtype)
    expect("scale", scale, (tokens,), x, None)
    if needs_grad(cos, sin, scale):
        raise ValueError("RoPE has no gradient for cos and sin, nor for a scale; detach them")
