import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    h = wide(x)
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = add_residual(x, residual).to(x.dtype)
    return rms_norm(total, weight, eps), total


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else add_residual(x, residual).to(x.dtype)
    y = F.layer_norm(wide(total), x.shape[-1:], eps=eps) * weight
    return (y if bias is None else y + bias).to(x.dtype), total


def add_residual(x: Tensor, residual: Tensor) -> Tensor:
    """A residual in parts is summed and rounded to x's dtype first."""
    return x + (wide(residual).sum(0).to(x.dtype) if residual.ndim > x.ndim else residual)
