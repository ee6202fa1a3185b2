"""The plain PyTorch twin of dequantising. It defines what a quantised weight means, and is the CPU's back end."""

from typing import TYPE_CHECKING

import torch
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
    if code_format.levels is not None:
        values = torch.tensor(code_format.levels, dtype=wide, device=codes.device)[codes.int()]
    elif code_format.default_zero is None:
        values = codes.view(torch.float8_e4m3fn).to(wide)
    elif weight.zeros is None:
        values = codes.to(wide) - code_format.default_zero
    else:
        values = codes.to(wide) - _for_each_column(weight.zeros, weight)
    values = values.mul_(_for_each_column(scale_values(weight.scales, wide), weight)).to(dtype)
    if weight.input_order is None:
        return values
    features = weight.input_order.long().unsqueeze(-2).expand_as(values)
    return values.new_zeros(weight.shape).scatter_add_(-1, features, values)


def _for_each_column(per_group: Tensor, weight: "QuantizedWeight") -> Tensor:
    """Repeat `per_group[..., N, groups]` for each column of its group."""
    repeated = per_group.unsqueeze(-1).expand(*per_group.shape, weight.group_size)
    return repeated.flatten(-2)[..., : weight.columns]
