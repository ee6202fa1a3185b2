"""Projections by a quantised weight, which is frozen. Only the input and the bias get gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..activation import gated_activation
from ..fp8 import reference as fp8_reference
from ..quantized import QuantizedWeight, dequantize, products
from ..runtime.backend import EXACT, autocast_dtype, contiguous_or_none, needs_grad, use_triton


def project(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    *,
    gated: bool,
    activation: str,
    allow_split_k: bool,
    backend: str,
) -> Tensor:
    """Compute `linear`, or with `allow_split_k`, `linear_parts`."""
    dtype = autocast_dtype(x)
    if dtype is not None:
        with torch.autocast(x.device.type, enabled=False):
            return project(
                x.to(dtype), weight, None if bias is None else bias.to(dtype),
                gated=gated, activation=activation, allow_split_k=False, backend=backend,
            )  # fmt: skip
    if not needs_grad(x, bias):
        return _forward(x, weight, bias, gated, activation, allow_split_k, backend)
    y = QuantizedLinearFunction.apply(x, weight, bias, backend)
    if not gated:
        return y
    gate, up = y.chunk(2, -1)
    return gated_activation(gate, up, activation, backend=backend)


def _forward(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    gated: bool,
    activation: str,
    allow_split_k: bool,
    backend: str,
) -> Tensor:
    """Run the projection, without gradients, by the route that suits the weight and the rows."""
    from . import linear, linear_parts

    if use_triton(backend, x):
        x = x.contiguous()
        weight = weight.contiguous()
        bias = contiguous_or_none(bias)
        if len(x) == 1 and backend != EXACT and products.suits_one_row(weight):
            return products.one_row(x, weight, bias, gated, activation)[0]
        if weight.input_order is not None:
            x = x.index_select(1, weight.input_order)
            weight = weight.in_stored_order()
        if not weight.rounds_input:
            y = products.few_rows(
                x, weight, bias, gated=gated, activation=activation, allow_split_k=allow_split_k, exact=backend == EXACT
            )
            if y is not None:
                return y
    if weight.rounds_input:
        y = fp8_reference.linear(x, weight, bias)
        return gated_activation(*y.chunk(2, -1), activation, backend=backend) if gated else y
    floats = dequantize(weight, x.dtype, backend=backend)
    if allow_split_k:
        return linear_parts(x, floats, bias, backend=backend)
    return linear(x, floats, bias, gated=gated, activation=activation, backend=backend)


class QuantizedLinearFunction(torch.autograd.Function):
    """A projection that keeps no float weight for its backward pass, which ignores any rounding of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, backend: str) -> Tensor:
        ctx.weight = weight
        ctx.backend = backend
        return _forward(x, weight, bias, gated=False, activation="silu", allow_split_k=False, backend=backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x_needs_grad, _, bias_needs_grad, _ = ctx.needs_input_grad
        grad_x = grad_output @ dequantize(ctx.weight, grad_output.dtype, backend=ctx.backend) if x_needs_grad else None
        grad_bias = grad_output.sum(0) if bias_needs_grad else None
        return grad_x, None, grad_bias, None
