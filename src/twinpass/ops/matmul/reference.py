"""The plain PyTorch twins of the projection kernels. They are also the CPU's back end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.reference import gated_activation
from ..norm.reference import add_rms_norm
from ..runtime.backend import contiguous_or_none

# Torch gives fp32 products to MKL. On AMD cores oneDNN is twice as fast, and on Intel's it wins only for a few rows.
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
ONEDNN_ROWS = range(8, 64) if _IS_INTEL else range(1, 1 << 62)
_ONEDNN_MIN_WEIGHT_ELEMENTS = 1 << 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, activation: str = "silu") -> Tensor:
    """Return `x[T, K] @ weight[N, K].T + bias[N]`, or if `gated`, the gated product of its halves, `[T, N / 2]`."""
    if _suits_onednn(x, weight):
        y = F.linear(x.contiguous().to_mkldnn(), weight, contiguous_or_none(bias)).to_dense()
    else:
        y = F.linear(x, weight, bias)
    if not gated:
        return y
    gate, up = y.chunk(2, -1)
    return gated_activation(gate, up, activation)


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
    activation: str = "silu",
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `linear(rms_norm(total))` and `total[T, K]`, which is `x + residual`, or without a residual, `x`."""
    normed, total = add_rms_norm(x, residual, norm_weight, eps, zero_centered)
    return linear(normed, weight, bias, gated, activation), total


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Return whether this is fp32 inference on the CPU, at a size where oneDNN beats MKL."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not x.is_cpu or x.dtype != torch.float32:
        return False
    is_faster = len(x) in ONEDNN_ROWS and weight.numel() >= _ONEDNN_MIN_WEIGHT_ELEMENTS
    return is_faster and torch.backends.mkldnn.is_available()
