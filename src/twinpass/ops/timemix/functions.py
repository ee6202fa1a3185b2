"""The time mix's kernels as autograd functions.

Each takes its op's tensors, contiguous and in the op's order. It saves only those, and its backward kernel recomputes
the rest.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels


class Wkv7InputsFunction(torch.autograd.Function):
    """Computes `wkv7_inputs` from k, w, a, w0, a0, k_k and k_a."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        return tuple(kernels.wkv7_inputs_forward(inputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, ...]:
        return kernels.wkv7_inputs_backward(ctx.saved_tensors, [grad.contiguous() for grad in grad_outputs])


class ValueResidualFunction(torch.autograd.Function):
    """Computes `value_residual` from v, v_first, gate and v0."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return kernels.value_residual_forward(inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        return kernels.value_residual_backward(ctx.saved_tensors, grad_output.contiguous())


class Wkv7OutputFunction(torch.autograd.Function):
    """Computes `wkv7_output` from eps, and then y, r, k, v, g, weight, bias and r_k."""

    @staticmethod
    def forward(ctx: Any, eps: float, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.eps = eps
        return kernels.wkv7_output_forward(inputs, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *kernels.wkv7_output_backward(ctx.saved_tensors, ctx.eps, grad_output.contiguous())
