"""RMSNorm and LayerNorm, alone or fused with the residual addition before it."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.backend import contiguous_or_none, expect, needs_grad, use_triton
from . import reference


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: str = "auto") -> Tensor:
    """Normalise `x[..., C]` by its root mean square and scale by `weight[C]`. Differentiable."""
    expect("weight", weight, x.shape[-1:], x, None)
    if use_triton(backend, x):
        return _run(x, None, weight, None, eps, False)[0]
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
        return _run(x, residual, weight, None, eps, False)
    return reference.add_rms_norm(x, residual, weight, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, backend: str = "auto") -> Tensor:
    """Normalise `x[..., C]` by its mean and variance, then scale and shift. Differentiable."""
    return add_layer_norm(x, None, weight, bias, eps, backend=backend)[0]


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """As `add_rms_norm`, with `layer_norm`."""
    expect("weight", weight, x.shape[-1:], x, None)
    expect("bias", bias, x.shape[-1:], x, None)
    expect_residual(residual, x)
    if use_triton(backend, x):
        y, total = _run(x, residual, weight, contiguous_or_none(bias), eps, True)
        return y, x if residual is None else total
    return reference.add_layer_norm(x, residual, weight, bias, eps)


def expect_residual(residual: Tensor | None, x: Tensor) -> None:
    if residual is not None:
        parts = (max(len(residual), 1),) if residual.ndim > x.ndim else ()
        expect("residual", residual, (*parts, *x.shape), x, None)


def _run(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    from . import kernels

    run = _Norm.apply if needs_grad(x, residual, weight, bias) else kernels.forward
    return run(x.contiguous(), contiguous_or_none(residual), weight.contiguous(), bias, eps, centred)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centred: bool
    ) -> tuple[Tensor, Any]:
        from . import kernels

        y, total = kernels.forward(x, residual, weight, bias, eps, centred)
        ctx.save_for_backward(total, weight)
        ctx.settings, ctx.residual_shape = (eps, centred), None if residual is None else residual.shape
        return y, None if residual is None else total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        from . import kernels

        total, weight = ctx.saved_tensors
        (dx, dvectors), needs = (
            kernels.backward(dy.contiguous(), contiguous_or_none(dtotal), total, weight, *ctx.settings),
            ctx.needs_input_grad,
        )
        dresidual = dx.expand(ctx.residual_shape) if needs[1] else None
        return dx, dresidual, dvectors[0].to(weight.dtype), dvectors[1] if needs[3] else None, None, None
