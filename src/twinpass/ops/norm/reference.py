import torch
from torch import Tensor

from ..backend import wide


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    h = wide(x)
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if residual.ndim > x.ndim:
        residual = wide(residual).sum(0).to(x.dtype)
    total = (x + residual).to(x.dtype)
    return rms_norm(total, weight, eps), total
