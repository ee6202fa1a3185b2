"""Rounding a float weight to codes, with no calibration data."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import FP8_MAX, NF4_LEVELS
from .weight import QuantizedWeight

SCHEMES = ("fp8", "int4", "nf4")
INT4_GROUP_SIZE = 128
NF4_GROUP_SIZE = 64


def quantize(weight: Tensor, scheme: str) -> QuantizedWeight:
    """Return the nearest weight of one of `SCHEMES` to `weight[N, K]` or `weight[E, N, K]`."""
    if scheme not in SCHEMES:
        raise ValueError(f"quantization must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    in_features = weight.shape[-1]
    group_size = min({"fp8": in_features, "int4": INT4_GROUP_SIZE, "nf4": NF4_GROUP_SIZE}[scheme], in_features)
    groups = F.pad(weight.detach().float(), (0, -in_features % group_size)).unflatten(-1, (-1, group_size))
    largest = groups.abs().amax(-1, keepdim=True)
    largest = largest.where(largest > 0, 1.0)
    narrow_dtype = weight.dtype if weight.itemsize == 2 else torch.float32
    if scheme == "fp8":
        scales = largest / FP8_MAX
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    elif scheme == "int4":
        scales = (largest / 7.5).to(narrow_dtype)
        codes = ((groups / scales).round().clamp(-8, 7) + 8).to(torch.uint8)
    else:
        scales = largest.to(narrow_dtype)
        levels = groups.new_tensor(NF4_LEVELS)
        codes = torch.bucketize(groups / largest, (levels[1:] + levels[:-1]) / 2).to(torch.uint8)
    codes = codes.flatten(-2)[..., :in_features]
    return QuantizedWeight.from_codes(scheme, codes, scales.squeeze(-1), group_size=group_size, dtype=weight.dtype)
