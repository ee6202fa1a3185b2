"""The activations' kernels as autograd functions. They save only their inputs, and recompute the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels


class SwiGLUFunction(torch.autograd.Function):
    """Computes `silu(gate) * up` for `gate[T, I]` and `up[T, I]` whose rows are contiguous."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return kernels.swiglu_forward(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        # Autograd may pass any strides. The gradient of a sum, for one, is a single number that has been expanded.
        return kernels.swiglu_backward(grad_output.contiguous(), gate, up)


class SquaredReLUFunction(torch.autograd.Function):
    """Computes `relu(x) ** 2` for a contiguous x of any shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return kernels.squared_relu_forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return kernels.squared_relu_backward(grad_output.contiguous(), x)
