"""The short convolution's kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..gated_delta.arguments import dense_rows
from ..gated_delta.batch import DeltaBatch
from ..runtime.backend import needs_grad
from . import kernels


def short_conv(x: Tensor, weight: Tensor, batch: DeltaBatch, conv_state: Tensor | None) -> Tensor:
    """Run the op on arguments that have been checked."""
    x, weight = dense_rows(x), weight.contiguous()
    if needs_grad(x, weight):
        return ShortConvFunction.apply(x, weight, batch)
    return kernels.forward(x, weight, batch, conv_state)


class ShortConvFunction(torch.autograd.Function):
    """The convolution of whole sequences. The backward pass computes SiLU's input again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, batch: DeltaBatch) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.batch = batch
        return kernels.forward(x, weight, batch, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, doutput: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx, dweight = kernels.backward(x, weight, ctx.batch, doutput.contiguous(), not ctx.needs_input_grad[1])
        return dx, dweight, None
