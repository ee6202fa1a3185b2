"""The exact back end's projection, in which a row's bits depend on that row and the weight alone.

Tensor cores give the same sum for every tile shape, so long as K is taken in order and never split.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..activation import gated_activation
from ..runtime.backend import autocast_dtype, contiguous_or_none, needs_grad
from ..runtime.launch import can_launch_gluon, can_use_descriptors, multiprocessors
from . import kernels_hopper, sizes
from .kernels import few_rows
from .kernels_prefill import many_rows


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, activation: str = "silu") -> Tensor:
    """Return `x[T, K] @ weight[N, K].T + bias[N]`, or if `gated`, the gated product of its halves, with gradients."""
    dtype = autocast_dtype(x)
    if dtype is not None:
        x = x.to(dtype)
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    if not needs_grad(x, weight, bias):
        return _forward(x, weight, bias, gated, activation)
    y = ExactLinearFunction.apply(x, weight, bias)
    if not gated:
        return y
    gate, up = y.chunk(2, -1)
    return gated_activation(gate, up, activation, backend="triton")


def suits_hopper(x: Tensor, weight: Tensor, gated: bool) -> bool:
    """Return whether both kernels for Hopper can take these contiguous operands."""
    return _suits_descriptors(x, weight, gated) and can_launch_gluon(x, weight)


def _suits_descriptors(x: Tensor, weight: Tensor, gated: bool) -> bool:
    """Return whether tensor descriptors can copy these contiguous operands and their 16-bit result."""
    out_features = len(weight) // 2 if gated else len(weight)
    return x.itemsize == 2 and out_features % 8 == 0 and can_use_descriptors(x, weight)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, activation: str = "silu") -> Tensor:
    """Run the projection on the fastest of four kernels that give the same bits."""
    x = x.contiguous()
    weight = weight.contiguous()
    bias = contiguous_or_none(bias)
    rows = len(x)
    weight_rows, in_features = weight.shape
    multiprocessor_count = multiprocessors(x.device)
    hopper_tiles = sizes.hopper_few_rows(rows, weight_rows, in_features, gated, multiprocessor_count)
    if hopper_tiles is not None and suits_hopper(x, weight, gated):
        from . import kernels_hopper_decode

        return kernels_hopper_decode.few_rows(x, weight, bias, gated, hopper_tiles, activation)
    descriptor_tiles = sizes.exact_by_descriptors(rows, weight_rows, multiprocessor_count)
    if descriptor_tiles is not None and _suits_descriptors(x, weight, gated):
        return kernels_hopper.many_rows(x, weight, bias, gated, descriptor_tiles, activation)
    tiles = sizes.exact(rows, weight_rows, in_features, x.itemsize, multiprocessor_count)
    if isinstance(tiles, sizes.FewRowsTiles):
        return few_rows(x, weight, bias, gated, tiles, activation)
    return many_rows(x, weight, bias, gated, tiles, activation)


class ExactLinearFunction(torch.autograd.Function):
    """A projection with a batch-invariant forward pass. Gradients need not be invariant, so they are cuBLAS's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _, weight_needs_grad, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_grad else None, weight)
        return _forward(x, weight, bias, gated=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        grad_x = grad_output @ weight if x_needs_grad else None
        grad_weight = grad_output.T @ x if weight_needs_grad else None
        grad_bias = grad_output.sum(0) if bias_needs_grad else None
        return grad_x, grad_weight, grad_bias
