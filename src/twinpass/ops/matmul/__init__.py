"""Dense projections, with the norm before them and the SwiGLU after them.

A few rows are bound by reading the weight and by launches, so they run on fused kernels. Many rows, and any that need
gradients or autocast, run on cuBLAS between the norm and SwiGLU kernels. Both routes round at the same points.
The exact back end has a route of its own.
"""

import torch.nn.functional as F
from torch import Tensor

from ..activation import swiglu
from ..norm import add_rms_norm, expect_residual, rms_norm
from ..runtime.backend import EXACT, autocast_dtype, contiguous_or_none, expect, needs_grad, use_triton
from . import reference, sizes


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, backend: str = "auto"
) -> Tensor:
    """`x[T, K] @ weight[N, K].T + bias`. If gated, the SwiGLU of its halves, gate first: `[T, N/2]`. Differentiable.

    A weight that is an `nn.Parameter` counts as being at rest: it is read while the previous kernel may still run.
    """
    return _project(x, weight, bias, gated, False, backend)


def linear_parts(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """`linear`, or where that is faster, fp32 parts `[S, T, N]` that sum to it. Differentiable.

    A narrow weight fills the GPU only if its width is divided. The next `add_rms_norm` adds the parts for nothing.
    """
    return _project(x, weight, bias, False, True, backend)


def norm_linear(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float,
    weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return `linear(rms_norm(total))` and `total = x + residual` (x, without a residual). Differentiable."""
    _check(x, weight, bias, gated)
    expect_residual(residual, x)
    expect("norm_weight", norm_weight, x.shape[1:], x, None)
    if not use_triton(backend, x):
        return reference.norm_linear(x, residual, norm_weight, eps, weight, bias, gated)
    whole = residual is None or residual.ndim == 2
    if whole and backend != EXACT and _one_row(x) and _fusable(x, weight, bias, residual, norm_weight):
        from . import kernels

        scale = norm_weight.contiguous()
        return kernels.one_row(
            x.contiguous(), contiguous_or_none(residual), scale, eps, weight, contiguous_or_none(bias), gated
        )
    if residual is None:
        h, total = rms_norm(x, norm_weight, eps, backend=backend), x
    else:
        h, total = add_rms_norm(x, residual, norm_weight, eps, backend=backend)
    return linear(h, weight, bias, gated=gated, backend=backend), total


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, divisible: bool, backend: str) -> Tensor:
    _check(x, weight, bias, gated)
    if not use_triton(backend, x):
        return reference.linear(x, weight, bias, gated)
    if backend == EXACT:
        from . import exact

        return exact.linear(x, weight, bias, gated)
    if _fusable(x, weight, bias):
        from . import kernels

        x = x.contiguous()
        if _one_row(x):
            return kernels.one_row(x, None, None, 0.0, weight, contiguous_or_none(bias), gated)[0]
        tiles = sizes.tiles(len(x), len(weight), x.shape[1], gated, divisible)
        if tiles is not None and x.element_size() == 2:
            return kernels.few_rows(x, weight, contiguous_or_none(bias), gated, tiles)
    y = F.linear(x, weight, bias)
    return swiglu(*y.chunk(2, -1), backend=backend) if gated else y


def _one_row(x: Tensor) -> bool:
    return len(x) == 1 and x.shape[1] <= sizes.MAX_ROW_WIDTH


def _fusable(x: Tensor, weight: Tensor, *others: Tensor | None) -> bool:
    return (
        weight.numel() > 0 and weight.is_contiguous() and not needs_grad(x, weight, *others) and not autocast_dtype(x)
    )


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> None:
    if x.ndim != 2:
        raise ValueError(f"x must be [tokens, features], not {list(x.shape)}")
    dtype = None if autocast_dtype(x) else x.dtype
    expect("weight", weight, (weight.shape[0], x.shape[1]), x, dtype)
    expect("bias", bias, weight.shape[:1], x, dtype)
    if gated and weight.shape[0] % 2:
        raise ValueError(f"a gated weight needs an even number of rows, not {weight.shape[0]}")
