"""RoPE's kernels as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels
from .kernels_backward import rope_backward


class RopeFunction(torch.autograd.Function):
    """Rotates `x[T, heads, D]`, after an RMSNorm of each head if there is a weight. All tensors are contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        norm_input = None if weight is None else x  # The rotation is linear, so only the norm's gradient needs x.
        ctx.save_for_backward(cos, sin, weight, norm_input)
        ctx.eps = eps
        return kernels.rope(x, cos, sin, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, weight, norm_input = ctx.saved_tensors
        _, _, _, weight_needs_grad, _ = ctx.needs_input_grad
        grad_x, grad_weight, _ = rope_backward(
            grad_output.contiguous(),
            grad_k=None,
            grad_v=None,
            cos=cos,
            sin=sin,
            qkv=norm_input,
            q_weight=weight,
            k_weight=None,
            eps=ctx.eps,
            is_frozen=not weight_needs_grad,
        )
        return grad_x, None, None, grad_weight, None


class StackedRopeFunction(torch.autograd.Function):
    """Takes `qkv[T, q_heads + 2 * kv_heads, D]` apart, and normalises and rotates q and k as `RopeFunction` does."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
        kv_heads: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, _, head_dim = qkv.shape
        k = qkv.new_empty(tokens, kv_heads, head_dim)
        v = qkv.new_empty(tokens, kv_heads, head_dim)
        # To the engine's kernel, k and v are a cache with one token in each page.
        q = kernels.rope_cache(
            qkv, cos, sin, k[:, :, None], v[:, :, None], slots=None, q_weight=q_weight, k_weight=k_weight, eps=eps
        )
        ctx.save_for_backward(cos, sin, q_weight, k_weight, None if q_weight is None else qkv)
        ctx.eps = eps
        return q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, q_weight, k_weight, norm_input = ctx.saved_tensors
        _, _, _, q_weight_needs_grad, k_weight_needs_grad, _, _ = ctx.needs_input_grad
        grad_qkv, grad_q_weight, grad_k_weight = rope_backward(
            grad_q.contiguous(),
            grad_k.contiguous(),
            grad_v.contiguous(),
            cos=cos,
            sin=sin,
            qkv=norm_input,
            q_weight=q_weight,
            k_weight=k_weight,
            eps=ctx.eps,
            is_frozen=not (q_weight_needs_grad or k_weight_needs_grad),
        )
        return grad_qkv, None, None, grad_q_weight, grad_k_weight, None, None
