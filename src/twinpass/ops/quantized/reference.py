"""The plain PyTorch twin of dequantising. It defines what a quantised weight means, and is the CPU's back end."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide_dtype
from .formats import FORMATS, scale_values

if TYPE_CHECKING:
    from .weight import QuantizedWeight


def dequantize(weight: "QuantizedWeight", dtype: torch.dtype) -> Tensor:
    """Return the float weight. Each element is computed in at least fp32, and rounded once."""
    wide = wide_dtype(dtype)
    code_format = FORMATS[weight.format]
    codes = weight.unpacked_codes()
    if padding := -weight.columns % weight.group_size:
        codes = F.pad(codes, (0, padding))
    codes = codes.unflatten(-1, (-1, weight.group_size))
    if code_format.default_zero is None:
        levels = _levels(weight.format, wide, codes.device)
        values = levels.index_select(0, codes.flatten().int()).view(codes.shape)
    else:
        values = codes.to(wide).sub_(code_format.default_zero if weight.zeros is None else weight.zeros[..., None])
    values = values.mul_(scale_values(weight.scales, wide)[..., None])
    return undo_input_order(values.flatten(-2)[..., : weight.columns].to(dtype).contiguous(), weight)


def undo_input_order(values: Tensor, weight: "QuantizedWeight") -> Tensor:
    """Return the float weight, given `values[..., N, columns]`, its elements in the order in which they are stored."""
    if weight.input_order is None:
        return values
    features = weight.input_order.long().unsqueeze(-2).expand_as(values)
    return values.new_zeros(weight.shape).scatter_add_(-1, features, values)


def _levels(format: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the value of each code of a format that is no integer. A CPU looks FP8 up faster than it converts it."""
    if format == "fp8":
        return torch.arange(256, device=device).to(torch.uint8).view(torch.float8_e4m3fn).to(dtype)
    return torch.tensor(FORMATS[format].levels, dtype=dtype, device=device)
