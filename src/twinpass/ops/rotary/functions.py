"""RoPE's kernels as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels
from .arguments import RopeInputs
from .kernels_backward import rope_backward


def _save(ctx: Any, x: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, inputs: RopeInputs) -> None:
    """Save what the backward pass needs. The rotation is linear, so only the norm's gradient needs x."""
    cos, sin, query_scale, *ctx.options = inputs
    ctx.save_for_backward(None if q_weight is None else x, q_weight, k_weight, cos, sin, query_scale)


def _restore(ctx: Any) -> tuple[Tensor | None, Tensor | None, Tensor | None, RopeInputs]:
    """Return the arguments of `_save`, with None for an x that is not needed."""
    x, q_weight, k_weight, *tensors = ctx.saved_tensors
    return x, q_weight, k_weight, RopeInputs(*tensors, *ctx.options)


class RopeFunction(torch.autograd.Function):
    """Rotates `x[T, heads, D]`, after an RMSNorm if there is a weight. All tensors are contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, inputs: RopeInputs) -> Tensor:
        _save(ctx, x, weight, None, inputs)
        return kernels.rope(x, weight, inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        norm_input, weight, _, inputs = _restore(ctx)
        _, weight_needs_grad, _ = ctx.needs_input_grad
        grad_x, grad_weight, _ = rope_backward(
            grad_output.contiguous(),
            grad_k=None,
            grad_v=None,
            qkv=norm_input,
            q_weight=weight,
            k_weight=None,
            inputs=inputs,
            is_frozen=not weight_needs_grad,
        )
        return grad_x, grad_weight, None


class StackedRopeFunction(torch.autograd.Function):
    """Takes `qkv[T, q_heads + 2 * kv_heads, D]` apart, and normalises and rotates q and k as `RopeFunction` does."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, inputs: RopeInputs, kv_heads: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, _, head_dim = qkv.shape
        k = qkv.new_empty(tokens, kv_heads, head_dim)
        v = qkv.new_empty(tokens, kv_heads, head_dim)
        # To the engine's kernel, k and v are a cache with one token in each page.
        q = kernels.rope_cache(
            qkv, k[:, :, None], v[:, :, None], slots=None, q_weight=q_weight, k_weight=k_weight, inputs=inputs
        )
        _save(ctx, qkv, q_weight, k_weight, inputs)
        return q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        norm_input, q_weight, k_weight, inputs = _restore(ctx)
        _, q_weight_needs_grad, k_weight_needs_grad, _, _ = ctx.needs_input_grad
        grad_qkv, grad_q_weight, grad_k_weight = rope_backward(
            grad_q.contiguous(),
            grad_k.contiguous(),
            grad_v.contiguous(),
            qkv=norm_input,
            q_weight=q_weight,
            k_weight=k_weight,
            inputs=inputs,
            is_frozen=not (q_weight_needs_grad or k_weight_needs_grad),
        )
        return grad_qkv, grad_q_weight, grad_k_weight, None, None
