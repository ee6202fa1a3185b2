"""Quantised weights: how they are held, and the kernels that decode them.

`ops.linear` and `ops.moe_experts` take a `QuantizedWeight` in place of a float one. The twin of such a product
dequantises the weight and then multiplies.
"""

import torch
from torch import Tensor

from ..runtime.backend import resolve_backend
from . import reference
from .quantizers import quantize
from .weight import QuantizedWeight, Weight

__all__ = ["QuantizedWeight", "Weight", "dequantize", "quantize"]


def dequantize(weight: QuantizedWeight, dtype: torch.dtype | None = None, *, backend: str = "auto") -> Tensor:
    """Return the float weight, by default in its own `dtype`. The kernel gives the twin's bits."""
    dtype = dtype or weight.dtype
    if resolve_backend(backend, weight.device, dtype) != "triton":
        return reference.dequantize(weight, dtype)
    from . import kernels

    return reference.undo_input_order(kernels.dequantize(weight.in_stored_order().contiguous(), dtype), weight)
