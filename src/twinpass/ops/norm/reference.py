"""The twins of the norms. They compute in at least fp32, and round where the kernels do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    """Divide each row of `x[..., C]` by its root mean square, and scale it by `weight[C]`, or by 1 plus that."""
    wide_x = wide(x)
    inverse_rms = torch.rsqrt(wide_x.square().mean(-1, keepdim=True) + eps)
    gain = 1 + wide(weight) if zero_centered else weight
    return (wide_x * inverse_rms * gain).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(total)` and `total = x + residual`, both `[..., C]` in x's dtype."""
    total = x if residual is None else add_residual(x, residual).to(x.dtype)
    return rms_norm(total, weight, eps, zero_centered), total


def rms_norm_add(update: Tensor, x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    """Return `x + rms_norm(update)`, `[..., C]` in x's dtype."""
    return (x + rms_norm(sum_parts(update, x), weight, eps, zero_centered)).to(x.dtype)


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the LayerNorm of `total = x + residual`, and that total, both `[..., C]` in x's dtype."""
    total = x if residual is None else add_residual(x, residual).to(x.dtype)
    output = F.layer_norm(wide(total), x.shape[-1:], eps=eps) * weight
    if bias is not None:
        output = output + bias
    return output.to(x.dtype), total


def add_residual(x: Tensor, residual: Tensor) -> Tensor:
    """Return `x[..., C] + residual`. Split-K parts `[S, ..., C]` are first summed and rounded to x's dtype."""
    return x + sum_parts(residual, x)


def sum_parts(update: Tensor, like: Tensor) -> Tensor:
    """Return an update of `like[..., C]` whole. Split-K parts `[S, ..., C]` are summed and rounded to like's dtype."""
    return wide(update).sum(0).to(like.dtype) if update.ndim > like.ndim else update
