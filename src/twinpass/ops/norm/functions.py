"""The norms' kernels as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.backend import contiguous_or_none
from . import kernels


class NormFunction(torch.autograd.Function):
    """Computes the norm of `total = x + residual`, and returns it with the total, which without a residual is x.

    With `subtract_mean` the norm is LayerNorm, and otherwise RMSNorm. The backward pass recomputes each row's
    statistics from the total, and its kernel adds the gradient that reaches the total from its other uses.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        subtract_mean: bool,
        zero_centered: bool,
    ) -> tuple[Tensor, Tensor]:
        output, total = kernels.norm_forward(x, residual, weight, bias, eps, subtract_mean, zero_centered)
        ctx.save_for_backward(total, weight)
        ctx.eps = eps
        ctx.subtract_mean = subtract_mean
        ctx.zero_centered = zero_centered
        ctx.residual_shape = None if residual is None else residual.shape
        ctx.set_materialize_grads(False)
        return output, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        _, residual_needs_grad, weight_needs_grad, bias_needs_grad, *_ = ctx.needs_input_grad
        grad_x, grad_weight, grad_bias = kernels.norm_backward(
            grad_output=torch.zeros_like(total) if grad_output is None else grad_output.contiguous(),
            grad_total=contiguous_or_none(grad_total),
            total=total,
            weight=weight,
            eps=ctx.eps,
            subtract_mean=ctx.subtract_mean,
            is_frozen=not (weight_needs_grad or bias_needs_grad),
            zero_centered=ctx.zero_centered,
        )
        # Every term of the sum has the same gradient: x, and the residual or each of its parts.
        grad_residual = grad_x.expand(ctx.residual_shape) if residual_needs_grad else None
        if not bias_needs_grad:
            grad_bias = None
        return grad_x, grad_residual, grad_weight, grad_bias, None, None, None


class NormAddFunction(torch.autograd.Function):
    """Computes `x + rms_norm(update)`, where both are contiguous and `[..., C]`."""

    @staticmethod
    def forward(ctx: Any, update: Tensor, x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
        ctx.save_for_backward(update, weight)
        ctx.eps = eps
        ctx.zero_centered = zero_centered
        return kernels.norm_add_forward(update, x, weight, eps, zero_centered)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        update, weight = ctx.saved_tensors
        grad_update, grad_weight, _ = kernels.norm_backward(
            grad_output=grad_total.contiguous(),
            grad_total=None,
            total=update,
            weight=weight,
            eps=ctx.eps,
            subtract_mean=False,
            is_frozen=not ctx.needs_input_grad[2],
            zero_centered=ctx.zero_centered,
        )
        return grad_update, grad_total, grad_weight, None, None
