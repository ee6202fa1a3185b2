"""The gated RMS norm's kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..gated_delta.arguments import dense_rows
from ..runtime.backend import needs_grad
from . import kernels


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Run the op on arguments that have been checked."""
    tensors = x.contiguous(), dense_rows(gate), weight.contiguous()
    return GatedNormFunction.apply(*tensors, eps) if needs_grad(*tensors) else kernels.forward(*tensors, eps)


class GatedNormFunction(torch.autograd.Function):
    """The gated norm. The backward pass computes each row's statistics again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps = eps
        return kernels.forward(x, gate, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, doutput: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        dx, dgate, shares = kernels.backward(x, gate, weight, ctx.eps, doutput.contiguous())
        dweight = shares.sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None
        return dx, dgate, dweight, None
