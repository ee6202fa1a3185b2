import torch.nn.functional as F
from torch import Tensor

from ..activation.reference import swiglu
from ..norm.reference import add_rms_norm, rms_norm


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    # CPU BLAS repacks its second operand on every call. For a few rows that should be x, not the weight.
    swap = x.is_cpu and bias is None and 8 <= len(x) <= 48
    y = (weight @ x.T).T.contiguous() if swap else F.linear(x, weight, bias)
    return swiglu(*y.chunk(2, -1)) if gated else y


def norm_linear(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float,
    weight: Tensor, bias: Tensor | None, gated: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    h, total = (rms_norm(x, norm_weight, eps), x) if residual is None else add_rms_norm(x, residual, norm_weight, eps)
    return linear(h, weight, bias, gated), total
