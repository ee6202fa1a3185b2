"""Dense projections, with the norm before them and the gated activation after them.

A few rows are bound by reading the weight and by launches, so they run on fused kernels. Many rows, and any that need
gradients or autocast, run on cuBLAS between the norm and activation kernels. Both routes round at the same points. The
exact back end has a third route, in `exact.py`, which the default takes too where its fused activation wins.
A quantised weight has the routes of `quantized.py`.

T is the number of tokens, K the input features and N the rows of the weight.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ..activation import check_activation, gated_activation
from ..fp8 import expect_fp8_tensor_cores
from ..lora import DenseLora, add_lora
from ..lora.arguments import check_lora
from ..norm import add_rms_norm, can_fuse_transform, check_transform, expect_residual, transform_residual
from ..norm.arguments import ResidualTransform, RowNorm
from ..quantized import QuantizedWeight, Weight, products
from ..runtime.backend import EXACT, autocast_dtype, contiguous_or_none, expect, needs_grad, use_triton
from . import quantized, reference, sizes


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    activation: str = "silu",
    lora: DenseLora | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return `x[T, K] @ weight[N, K].T + bias[N]`. It is differentiable.

    If `gated`, the weight is a gate's rows and then an up projection's, and the result is their `gated_activation`,
    `[T, N / 2]`, which by default is SwiGLU. The term of a `lora` is added before that.

    A weight that is an `nn.Parameter` or quantised must be at rest: it is read while the previous kernel may still run.
    """
    check_activation(activation)
    if lora is not None:
        y = _project(x, weight, bias, gated=False, allow_split_k=False, backend=backend)
        return _adapt(y, x, lora, gated=gated, activation=activation, backend=backend)
    return _project(x, weight, bias, gated=gated, activation=activation, allow_split_k=False, backend=backend)


def linear_parts(
    x: Tensor, weight: Weight, bias: Tensor | None = None, *, lora: DenseLora | None = None, backend: str = "auto"
) -> Tensor:
    """Return `x[T, K] @ weight[N, K].T + bias[N]`, or where that is faster, fp32 parts `[S, T, N]` that sum to it.

    A weight with few rows fills the GPU only with split-K, and the next `add_rms_norm` adds the parts at no cost. It is
    differentiable.
    """
    if lora is None:
        return _project(x, weight, bias, gated=False, allow_split_k=True, backend=backend)
    y = _project(x, weight, bias, gated=False, allow_split_k=not needs_grad(lora.a, lora.b), backend=backend)
    return _adapt(y, x, lora, gated=False, backend=backend)


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    activation: str = "silu",
    lora: DenseLora | None = None,
    zero_centered: bool = False,
    residual_transform: ResidualTransform | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return `linear(rms_norm(total))` and `total[T, K]`, which is `x + residual`, or without a residual, `x`.

    The residual is `[T, K]`, or the parts `[S, T, K]` from `linear_parts`. `zero_centered` and
    `residual_transform` are as for `add_rms_norm`. It is differentiable.
    """
    _check_operands(x, weight, bias, gated)
    check_activation(activation)
    expect_residual(residual, x)
    expect("norm_weight", norm_weight, x.shape[1:], x, None)
    check_transform(residual_transform, residual, x)
    if residual_transform is not None and not can_fuse_transform(residual_transform, residual, x, backend):
        assert residual is not None
        residual = transform_residual(residual_transform, residual, x, backend=backend)
        residual_transform = None
    uses_kernels = use_triton(backend, x)
    if not uses_kernels and lora is None and isinstance(weight, Tensor):
        return reference.norm_linear(
            x,
            residual,
            norm_weight,
            eps,
            weight=weight,
            bias=bias,
            gated=gated,
            activation=activation,
            zero_centered=zero_centered,
        )
    if uses_kernels and isinstance(weight, QuantizedWeight) and weight.rounds_input:
        expect_fp8_tensor_cores(x.device)
    may_fuse = uses_kernels and backend != EXACT
    residual_is_split = residual is not None and residual.ndim != 2
    suits_one_row = may_fuse and not residual_is_split and _suits_one_row(x, weight)
    if suits_one_row and _can_fuse(x, weight, bias, residual, norm_weight) and (lora is None or _is_served(lora)):
        from . import kernels

        norm = RowNorm(norm_weight.contiguous(), eps, zero_centered)
        one_row: Callable[..., tuple[Tensor, Tensor]] = kernels.one_row
        if isinstance(weight, QuantizedWeight):
            one_row = products.one_row
        y, total = one_row(
            x.contiguous(),
            weight,
            contiguous_or_none(bias),
            gated and lora is None,
            activation,
            residual=contiguous_or_none(residual),
            transform=residual_transform,
            norm=norm,
        )
        if lora is not None:
            y = _adapt_one_row(y, total, lora, gated, activation, norm)
        return y, total
    if may_fuse and quantized.norm_can_round(weight) and _can_fuse(x, weight, bias, residual, norm_weight):
        norm = RowNorm(norm_weight.contiguous(), eps, zero_centered)
        return quantized.norm_and_project(
            x, residual, norm, residual_transform, weight, bias, gated=gated, activation=activation, lora=lora
        )
    normed, total = add_rms_norm(
        x,
        residual,
        norm_weight,
        eps,
        zero_centered=zero_centered,
        residual_transform=residual_transform,
        backend=backend,
    )
    return linear(normed, weight, bias, gated=gated, activation=activation, lora=lora, backend=backend), total


def _adapt(y: Tensor, x: Tensor, lora: DenseLora, *, gated: bool, activation: str = "silu", backend: str) -> Tensor:
    """Compute `add_lora` for y, the projection of x, which autocast may have rounded."""
    return add_lora(y, x.to(autocast_dtype(x) or x.dtype), lora, gated=gated, activation=activation, backend=backend)


def _adapt_one_row(y: Tensor, x: Tensor, lora: DenseLora, gated: bool, activation: str, norm: RowNorm) -> Tensor:
    """Compute `add_lora` for the RMS norm of one row. The one-row kernel shrinks it, with the norm included."""
    from ..lora.kernels_decode import expand
    from .kernels import one_row

    check_lora(lora, x, gated)
    expect("the projection", y, (1, sum(lora.widths)), x, x.dtype)
    low_rank, _ = one_row(x, lora.a, bias=None, gated=False, norm=norm, slot=lora.slots)
    return expand(y, low_rank[:, None], lora, gated, activation)


def _is_served(lora: DenseLora) -> bool:
    """Return whether the adapters are at rest in slots, and need no gradient."""
    return lora.slots is not None and not needs_grad(lora.a, lora.b)


def _project(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    *,
    gated: bool,
    activation: str = "silu",
    allow_split_k: bool,
    backend: str,
) -> Tensor:
    """Compute `linear`, or with `allow_split_k`, `linear_parts`, by the route that suits the back end and the rows."""
    _check_operands(x, weight, bias, gated)
    if isinstance(weight, QuantizedWeight):
        return quantized.project(
            x, weight, bias, gated=gated, activation=activation, allow_split_k=allow_split_k, backend=backend
        )
    if not use_triton(backend, x):
        return reference.linear(x, weight, bias, gated, activation)
    if backend == EXACT:
        from . import exact

        return exact.linear(x, weight, bias, gated, activation)
    if _can_fuse(x, weight, bias):
        from ..runtime.launch import multiprocessors
        from . import exact, kernels

        x = x.contiguous()
        if _suits_one_row(x, weight):
            y, _ = kernels.one_row(x, weight, contiguous_or_none(bias), gated, activation)
            return y
        if x.itemsize == 2:
            shape = (len(x), len(weight), x.shape[1])
            tiles = sizes.few_rows(*shape, allow_split_k, multiprocessors(x.device))
            if tiles is not None:
                return kernels.few_rows(x, weight, contiguous_or_none(bias), gated, tiles, activation)
            if gated and sizes.fused_swiglu_beats_cublas(*shape) and exact.suits_hopper(x, weight, gated):
                return exact.linear(x, weight, bias, gated, activation)
    y = F.linear(x, weight, bias)
    if not gated:
        return y
    gate, up = y.chunk(2, -1)
    return gated_activation(gate, up, activation, backend=backend)


def _suits_one_row(x: Tensor, weight: Weight) -> bool:
    """Return whether `x` is a single row that a one-row kernel can hold."""
    if isinstance(weight, QuantizedWeight):
        return quantized.suits_one_row(x, weight)
    return len(x) == 1 and x.shape[1] <= sizes.MAX_ONE_ROW_FEATURES


def _can_fuse(x: Tensor, weight: Weight, *other_inputs: Tensor | None) -> bool:
    """Return whether the fused kernels may run. They have no backward pass, and neither cast nor copy floats."""
    if isinstance(weight, Tensor) and (weight.numel() == 0 or not weight.is_contiguous()):
        return False
    return not needs_grad(x, weight, *other_inputs) and autocast_dtype(x) is None


def _check_operands(x: Tensor, weight: Weight, bias: Tensor | None, gated: bool) -> None:
    """Raise unless the shapes, devices and dtypes fit a projection. Under autocast the dtypes may differ."""
    if x.ndim != 2:
        raise ValueError(f"x must be [tokens, features], not {list(x.shape)}")
    dtype = None if autocast_dtype(x) else x.dtype
    expect("weight", weight, (weight.shape[0], x.shape[1]), x, dtype if isinstance(weight, Tensor) else None)
    expect("bias", bias, weight.shape[:1], x, dtype)
    if gated and weight.shape[0] % 2:
        raise ValueError(f"a gated weight needs an even number of rows, not {weight.shape[0]}")
