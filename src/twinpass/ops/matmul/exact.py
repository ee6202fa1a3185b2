"""Projections whose bits depend on a row and the weight alone.

Tensor cores give the same sum for every tile shape, so long as the width is taken in order and never divided.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..activation import swiglu
from ..runtime.backend import autocast_dtype, contiguous_or_none, needs_grad
from . import sizes
from .kernels import few_rows
from .kernels_prefill import many_rows


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    if (dtype := autocast_dtype(x)) is not None:
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if not needs_grad(x, weight, bias):
        return _forward(x, weight, bias, gated)
    y = _Linear.apply(x, weight, bias)
    return swiglu(*y.chunk(2, -1), backend="triton") if gated else y


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    given = x.contiguous(), weight.contiguous(), contiguous_or_none(bias), gated
    size = sizes.exact(len(x), len(weight), x.shape[1], gated, x.itemsize)
    return few_rows(*given, size) if isinstance(size, sizes.Tiles) else many_rows(*given, size)


class _Linear(torch.autograd.Function):
    """Gradients need not be invariant, so they are cuBLAS's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _forward(x, weight, bias, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return dy @ weight if needs[0] else None, dy.T @ x if needs[1] else None, dy.sum(0) if needs[2] else None
