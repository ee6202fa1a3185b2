"""RMSNorm, alone or fused with the residual addition before it."""

from typing import Any

import torch
from torch import Tensor

from ..backend import dense, expect, needs_grad, use_triton
from . import reference


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: str = "auto") -> Tensor:
    """Normalise `x[..., C]` by its root mean square and scale by `weight[C]`. Differentiable."""
    expect("weight", weight, x.shape[-1:], x, None)
    if use_triton(backend, x):
        return _run(x, None, weight, eps)[0]
    return reference.rms_norm(x, weight, eps)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(total)` and `total = x + residual`, both in x's dtype. Differentiable.

    The residual may come as the parts `[S, ..., C]` that `linear_parts` gives. Their sum is rounded to x's dtype first.
    """
    expect("weight", weight, x.shape[-1:], x, None)
    expect_residual(residual, x)
    if use_triton(backend, x):
        return _run(x, residual, weight, eps)
    return reference.add_rms_norm(x, residual, weight, eps)


def expect_residual(residual: Tensor | None, x: Tensor) -> None:
    if residual is not None:
        parts = (max(len(residual), 1),) if residual.ndim > x.ndim else ()
        expect("residual", residual, (*parts, *x.shape), x, None)


def _run(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from . import kernels

    run = _Norm.apply if needs_grad(x, residual, weight) else kernels.forward
    return run(x.contiguous(), dense(residual), weight.contiguous(), eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Any]:
        from . import kernels

        y, total = kernels.forward(x, residual, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.residual_shape = eps, None if residual is None else residual.shape
        return y, None if residual is None else total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        from . import kernels

        total, weight = ctx.saved_tensors
        dx, dweight = kernels.backward(dy.contiguous(), dense(dtotal), total, weight, ctx.eps)
        return dx, dx.expand(ctx.residual_shape) if ctx.needs_input_grad[1] else None, dweight, None
