"""Projections by a quantised weight, which is frozen. Only the input and the bias get gradients.

One row has a kernel of its own for every format. More rows go to the FP8 tensor cores if the weight rounds its input.
Otherwise a few are multiplied by a kernel that decodes the weight, and many by the weight once it is dequantised.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..activation import gated_activation
from ..fp8 import expect_fp8_tensor_cores
from ..fp8 import reference as fp8_reference
from ..lora import DenseLora, add_lora
from ..norm.arguments import ResidualTransform, RowNorm
from ..quantized import QuantizedWeight, Weight, dequantize, products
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
    if needs_grad(x, bias):
        y = QuantizedLinearFunction.apply(x, weight, bias, backend)
        return _apply_gate(y, gated, activation, backend)
    return _forward(x, weight, bias, gated=gated, activation=activation, allow_split_k=allow_split_k, backend=backend)


def suits_one_row(x: Tensor, weight: QuantizedWeight) -> bool:
    """Return whether the one-row kernel can project `x[T, K]` by this weight as it lies in memory."""
    return len(x) == 1 and weight.contiguous() is weight and products.suits_one_row(weight)


def norm_can_round(weight: Weight) -> TypeGuard[QuantizedWeight]:
    """Return whether the weight rounds its input in groups that the kernel of the norm before it can round."""
    if not isinstance(weight, QuantizedWeight) or not weight.rounds_input:
        return False
    return weight.group_size == weight.in_features or weight.group_size.bit_count() == 1


def norm_and_project(
    x: Tensor,
    residual: Tensor | None,
    norm: RowNorm,
    transform: ResidualTransform | None,
    weight: QuantizedWeight,
    bias: Tensor | None,
    *,
    gated: bool,
    activation: str,
    lora: DenseLora | None,
) -> tuple[Tensor, Tensor]:
    """Compute `norm_linear` without gradients where `norm_can_round`. Adapters get the norm before it is rounded."""
    from ..fp8.kernels_rounding import norm_and_round
    from ..fp8.products import project_rounded

    weight = weight.contiguous()
    bias = contiguous_or_none(bias)
    rounded, normed, total = norm_and_round(
        x.contiguous(), contiguous_or_none(residual), norm, transform, weight.group_size, keep_normed=lora is not None
    )
    y = project_rounded(rounded, weight, bias, x.dtype, gated=gated and lora is None, activation=activation)
    if lora is None or normed is None:
        return y, total
    return add_lora(y, normed, lora, gated=gated, activation=activation, backend="triton"), total


def _forward(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    *,
    gated: bool = False,
    activation: str = "silu",
    allow_split_k: bool = False,
    backend: str,
) -> Tensor:
    """Run the projection, without gradients, by the route that suits the weight and the rows."""
    from . import linear, linear_parts

    if use_triton(backend, x):
        x = x.contiguous()
        bias = contiguous_or_none(bias)
        is_exact = backend == EXACT
        if weight.rounds_input:
            expect_fp8_tensor_cores(x.device)
        if not is_exact and suits_one_row(x, weight):
            y, _ = products.one_row(x, weight, bias, gated, activation)
            return y
        # Kernels read the weight early. Even a fresh copy is at rest: none of them starts before torch's copy ends.
        weight = weight.contiguous()
        if weight.rounds_input:
            return _round_and_project(x, weight, bias, gated, activation, allow_split_k and not is_exact)
        if weight.input_order is not None:
            x = x.index_select(1, weight.input_order)
            weight = weight.in_stored_order()
        decoded = products.few_rows(
            x, weight, bias, gated=gated, activation=activation, allow_split_k=allow_split_k, exact=is_exact
        )
        if decoded is not None:
            return decoded
    elif weight.rounds_input:
        return _apply_gate(fp8_reference.linear(x, weight, bias), gated, activation, backend)
    floats = dequantize(weight, x.dtype, backend=backend)
    if allow_split_k:
        return linear_parts(x, floats, bias, backend=backend)
    return linear(x, floats, bias, gated=gated, activation=activation, backend=backend)


def _round_and_project(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gated: bool, activation: str, allow_split_k: bool
) -> Tensor:
    """Project contiguous operands on the FP8 tensor cores."""
    from ..fp8.kernels_rounding import round_rows
    from ..fp8.products import project_rounded

    rounded = round_rows(x, weight.group_size, by_group=True)
    return project_rounded(
        rounded, weight, bias, x.dtype, gated=gated, activation=activation, allow_split_k=allow_split_k
    )


def _apply_gate(y: Tensor, gated: bool, activation: str, backend: str) -> Tensor:
    """Return the gated product of the halves of `y[T, N]` if `gated`, and otherwise y."""
    if not gated:
        return y
    gate, up = y.chunk(2, -1)
    return gated_activation(gate, up, activation, backend=backend)


class QuantizedLinearFunction(torch.autograd.Function):
    """A projection that keeps no float weight for its backward pass, which ignores any rounding of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, backend: str) -> Tensor:
        ctx.weight = weight
        ctx.backend = backend
        return _forward(x, weight, bias, backend=backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x_needs_grad, _, bias_needs_grad, _ = ctx.needs_input_grad
        grad_x = grad_output @ dequantize(ctx.weight, grad_output.dtype, backend=ctx.backend) if x_needs_grad else None
        grad_bias = grad_output.sum(0) if bias_needs_grad else None
        return grad_x, None, grad_bias, None
