"""The twin of the gated RMS norm."""

import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute in at least fp32, and round once."""
    wide_x = wide(x)
    normed = wide_x * (wide_x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed * weight.to(wide_x.dtype) * F.silu(wide(gate))).to(x.dtype)
