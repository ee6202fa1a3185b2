import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.reference import swiglu
from ..norm.reference import add_rms_norm, rms_norm
from ..runtime.backend import contiguous_or_none

# Torch gives fp32 products to MKL. On AMD cores oneDNN is twice as fast; on Intel's it wins only for a few rows.
ONEDNN_ROWS = range(8, 64) if "Intel" in torch.cpu.get_capabilities().get("cpu_name", "") else range(1, 1 << 62)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    if _suits_onednn(x, weight):
        y = F.linear(x.contiguous().to_mkldnn(), weight, contiguous_or_none(bias)).to_dense()
    else:
        y = F.linear(x, weight, bias)
    return swiglu(*y.chunk(2, -1)) if gated else y


def norm_linear(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float,
    weight: Tensor, bias: Tensor | None, gated: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    h, total = (rms_norm(x, norm_weight, eps), x) if residual is None else add_rms_norm(x, residual, norm_weight, eps)
    return linear(h, weight, bias, gated), total


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not x.is_cpu or x.dtype != torch.float32:
        return False
    return len(x) in ONEDNN_ROWS and weight.numel() >= 1 << 16 and torch.backends.mkldnn.is_available()
