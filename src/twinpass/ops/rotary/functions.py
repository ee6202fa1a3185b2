"""RoPE's kernel as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..norm.kernels import norm_backward
from . import kernels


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
        # The transpose of a rotation is the rotation by the opposite angle.
        grad_unrotated = kernels.rope(grad_output.contiguous(), cos, -sin, weight=None, eps=0.0)
        if weight is None:
            return grad_unrotated, None, None, None, None
        grad_x, grad_weight, _ = norm_backward(
            grad_unrotated, grad_total=None, total=norm_input, weight=weight, eps=ctx.eps, subtract_mean=False
        )
        return grad_x, None, None, grad_weight, None
