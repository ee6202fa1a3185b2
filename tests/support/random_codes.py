"""Quantised weights of random codes, which use every code, zero point and sign of a scale."""

from typing import NamedTuple

import torch

from twinpass.ops.quantized import QuantizedWeight
from twinpass.ops.quantized.formats import FORMATS

_TYPICAL_LEVELS = {"fp8": 100, "int8": 74, "int4": 4.6, "nf4": 0.5, "fp4": 3}


class Kind(NamedTuple):
    """What a kernel that decodes a weight is compiled for, beside its shape."""

    format: str
    scales_dtype: torch.dtype | None = None  # None for the input's
    has_zeros: bool = False

    def __str__(self):
        return f"{self.format}-{self.scales_dtype or 'own'}{'-zeros' * self.has_zeros}".replace("torch.", "")


KINDS = [
    Kind("int4"),
    Kind("int4", has_zeros=True),
    Kind("int4", torch.float32, has_zeros=True),
    Kind("nf4", torch.float32),
    Kind("fp4", torch.uint8),
    Kind("int8", has_zeros=True),
    Kind("int8", torch.float32),
    Kind("fp8", torch.float32),
]


def random_weight(kind, shape, group_size, device, dtype, **options):
    """Return a weight `[..., N, columns]` whose products with a normal input have values of about one."""
    *rows, columns = shape
    code_count = 2 ** FORMATS[kind.format].bits
    codes = torch.randint(code_count, shape, dtype=torch.uint8, device=device)
    if kind.format == "fp8":
        codes[codes % 128 == 127] = 0  # These are NaN.
    group_shape = (*rows, -(-columns // group_size))
    scales = (torch.rand(group_shape, device=device) + 0.5) / (_TYPICAL_LEVELS[kind.format] * columns**0.5)
    if kind.scales_dtype == torch.uint8:
        scales = (scales.log2().round() + 127).to(torch.uint8)
    else:
        scales = (scales * torch.randn_like(scales).sign()).to(kind.scales_dtype or dtype)
    zeros = torch.randint(code_count, group_shape, dtype=torch.uint8, device=device) if kind.has_zeros else None
    return QuantizedWeight.from_codes(
        kind.format, codes, scales, group_size=group_size, dtype=dtype, zeros=zeros, **options
    )
