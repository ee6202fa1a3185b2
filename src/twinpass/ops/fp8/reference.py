"""The plain PyTorch twin of rounding a product's input to FP8."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized.formats import FP8_MAX
from ..runtime.backend import wide

MIN_LARGEST = 1e-20  # keeps the scale of a group of zeros above 0


def round_to_fp8(x: Tensor, group_size: int) -> Tensor:
    """Return `x[..., K]`, in at least fp32, rounded to FP8 with a scale for each `group_size` features of a token.

    The gradient passes through unchanged.
    """
    features = x.shape[-1]
    groups = F.pad(wide(x.detach()), (0, -features % group_size)).unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_LARGEST) / FP8_MAX
    rounded = ((groups / scales).to(torch.float8_e4m3fn).to(scales.dtype) * scales).flatten(-2)[..., :features]
    return rounded + wide(x - x.detach())
