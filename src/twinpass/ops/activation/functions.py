"""The activations' kernels as autograd functions. They save only their inputs, and recompute the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels


class GatedActivationFunction(torch.autograd.Function):
    """Computes `activation(gate) * up` for `gate[T, I]` and `up[T, I]` whose rows are contiguous."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return kernels.gated_activation_forward(gate, up, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        # Autograd may pass any strides. The gradient of a sum, for one, is a single number that has been expanded.
        grad_gate, grad_up = kernels.gated_activation_backward(grad_output.contiguous(), gate, up, ctx.activation)
        return grad_gate, grad_up, None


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


class SoftCapFunction(torch.autograd.Function):
    """Computes `cap * tanh(x / cap)` for a contiguous x of any shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cap: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.cap = cap
        return kernels.soft_cap_forward(x, cap)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return kernels.soft_cap_backward(grad_output.contiguous(), x, ctx.cap), None
