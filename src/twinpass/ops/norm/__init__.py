"""RMSNorm and LayerNorm, alone or fused with the residual addition that comes before or after them."""

import math

from torch import Tensor

from ..runtime.backend import EXACT, contiguous_or_none, expect, needs_grad, use_triton
from . import reference
from .arguments import ResidualTransform


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, backend: str = "auto") -> Tensor:
    """Divide each row of `x[..., C]` by its root mean square, and scale it by `weight[C]`. It is differentiable.

    If the weight is `zero_centered`, as in Gemma and Qwen3.5, the scale is `1 + weight`, which is added in fp32.
    """
    expect("weight", weight, x.shape[-1:], x, None)
    if not use_triton(backend, x):
        return reference.rms_norm(x, weight, eps, zero_centered)
    output, _ = _norm_with_kernels(
        x, None, weight, bias=None, eps=eps, subtract_mean=False, zero_centered=zero_centered
    )
    return output


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    zero_centered: bool = False,
    residual_transform: ResidualTransform | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(total)` and `total = x + residual`, both `[..., C]` in x's dtype. It is differentiable.

    The residual has x's shape, or is the split-K parts `[S, ..., C]` that `linear_parts` returns. Parts are summed
    and rounded to x's dtype before they are added, as if the projection had returned its whole result. Without a
    residual, the total equals x. `zero_centered` is as for `rms_norm`.

    The residual first goes through any `residual_transform`. Where no gradient is needed, that takes no other kernel.
    """
    expect("weight", weight, x.shape[-1:], x, None)
    expect_residual(residual, x)
    check_transform(residual_transform, residual, x)
    if residual_transform is not None:
        if can_fuse_transform(residual_transform, residual, x, backend) and not needs_grad(weight):
            from . import kernels

            return kernels.norm_forward(
                x.contiguous(),
                contiguous_or_none(residual),
                weight.contiguous(),
                bias=None,
                eps=eps,
                subtract_mean=False,
                zero_centered=zero_centered,
                transform=residual_transform,
            )
        assert residual is not None
        residual = transform_residual(residual_transform, residual, x, backend=backend)
    if not use_triton(backend, x):
        return reference.add_rms_norm(x, residual, weight, eps, zero_centered)
    return _norm_with_kernels(x, residual, weight, bias=None, eps=eps, subtract_mean=False, zero_centered=zero_centered)


def rms_norm_add(
    update: Tensor, x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, backend: str = "auto"
) -> Tensor:
    """Return `x + rms_norm(update)`, `[..., C]` in x's dtype, for a norm that follows a sublayer. It is differentiable.

    The update has x's shape, or is the split-K parts `[S, ..., C]` that `linear_parts` returns.
    """
    expect("weight", weight, x.shape[-1:], x, None)
    expect_residual(update, x, "update")
    if not use_triton(backend, x):
        return reference.rms_norm_add(update, x, weight, eps, zero_centered)
    from . import functions, kernels

    forward = kernels.norm_add_forward
    if needs_grad(update, x, weight):
        forward = functions.NormAddFunction.apply
        update = reference.sum_parts(update, x)
    return forward(update.contiguous(), x.contiguous(), weight.contiguous(), eps, zero_centered)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, backend: str = "auto") -> Tensor:
    """Give each row of `x[..., C]` mean 0 and variance 1, then apply `weight[C]` and `bias[C]`.

    It is differentiable.
    """
    output, _ = add_layer_norm(x, None, weight, bias, eps, backend=backend)
    return output


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return `layer_norm(total)` and `total = x + residual`, both `[..., C]` in x's dtype. It is differentiable.

    The residual has x's shape, or is the split-K parts `[S, ..., C]` that `linear_parts` returns. Without one, the
    total equals x.
    """
    expect("weight", weight, x.shape[-1:], x, None)
    expect("bias", bias, x.shape[-1:], x, None)
    expect_residual(residual, x)
    if not use_triton(backend, x):
        return reference.add_layer_norm(x, residual, weight, bias, eps)
    return _norm_with_kernels(
        x, residual, weight, contiguous_or_none(bias), eps, subtract_mean=True, zero_centered=False
    )


def transform_residual(transform: ResidualTransform, residual: Tensor, x: Tensor, *, backend: str = "auto") -> Tensor:
    """Return what the transform makes of a residual of `x[..., C]`, or of its split-K parts, by separate ops."""
    residual = reference.sum_parts(residual, x)
    if transform.norm is not None:
        weight, eps, zero_centered = transform.norm
        residual = rms_norm(residual, weight, eps, zero_centered=zero_centered, backend=backend)
    return residual if transform.scale == 1 else residual * transform.scale


def check_transform(transform: ResidualTransform | None, residual: Tensor | None, x: Tensor) -> None:
    """Raise unless the transform is None, or can apply to this residual of `x[..., C]`."""
    if transform is None:
        return
    if residual is None:
        raise ValueError("a residual_transform needs a residual")
    numbers = {"scale": transform.scale}
    if transform.norm is not None:
        expect("the weight of the residual's norm", transform.norm.weight, x.shape[-1:], x, None)
        numbers["eps"] = transform.norm.eps
    for name, number in numbers.items():
        if isinstance(number, Tensor) or not math.isfinite(number):
            raise ValueError(f"the {name} of a residual_transform must be a finite number, not {number!r}")


def can_fuse_transform(transform: ResidualTransform, residual: Tensor | None, x: Tensor, backend: str) -> bool:
    """Return whether the kernel that adds a residual to `x[..., C]` can apply this transform to it.

    The exact back end takes the separate ops that a pass with gradients does, since fusing them can change bits.
    """
    weight = None if transform.norm is None else transform.norm.weight
    return backend != EXACT and use_triton(backend, x) and not needs_grad(x, residual, weight)


def expect_residual(residual: Tensor | None, x: Tensor, name: str = "residual") -> None:
    """Raise unless the residual is None, or is on x's device and has x's shape or is at least one part of it."""
    if residual is None:
        return
    if residual.ndim > x.ndim:
        parts = max(len(residual), 1)
        expect(name, residual, (parts, *x.shape), x, None)
    else:
        expect(name, residual, x.shape, x, None)


def _norm_with_kernels(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,
    zero_centered: bool,
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, and that sum."""
    from . import functions, kernels

    forward = functions.NormFunction.apply if needs_grad(x, residual, weight, bias) else kernels.norm_forward
    return forward(
        x.contiguous(), contiguous_or_none(residual), weight.contiguous(), bias, eps, subtract_mean, zero_centered
    )
