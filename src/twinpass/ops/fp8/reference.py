"""The plain PyTorch twins of rounding a product's input to FP8, and of that product.

Rounding is discontinuous, and 16-bit inputs often lie exactly between two codes. So it is always computed in fp32, by
operations that every device rounds alike. The kernels then have the twin's codes bit for bit, and so has a twin in
float64, whose distance from them is only the error of the sums.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized.formats import FP8_MAX
from ..runtime.backend import wide, wide_dtype

if TYPE_CHECKING:
    from ..quantized import QuantizedWeight

MIN_LARGEST = 2.0**-64  # keeps the scale of a group of zeros above 0


class RoundedInput(NamedTuple):
    """An input `[..., K]` in FP8. Each element is its code times the scale of its token and group."""

    codes: Tensor  # float8_e4m3fn `[..., K]`
    scales: Tensor  # fp32 `[..., groups]`


def round_rows(x: Tensor, group_size: int) -> RoundedInput:
    """Round `x[..., K]` to the nearest FP8 codes, with a scale for each `group_size` features of a token.

    A group's largest magnitude gets the largest code, so nothing saturates. A group that holds an infinity or a NaN
    gets such a scale, which makes the token's whole product NaN.
    """
    features = x.shape[-1]
    groups = F.pad(x.detach().float(), (0, -features % group_size)).unflatten(-1, (-1, group_size))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_LARGEST)
    scales = largest * (1 / FP8_MAX)
    codes = (groups * scales.reciprocal()).flatten(-2)[..., :features].to(torch.float8_e4m3fn)
    return RoundedInput(codes, scales.squeeze(-1))


def round_to_fp8(x: Tensor, group_size: int) -> Tensor:
    """Return the values of `round_rows`, in at least fp32. The gradient passes through unchanged."""
    dtype = wide_dtype(x.dtype)
    codes, scales = round_rows(x, group_size)
    scales = scales.to(dtype).repeat_interleave(group_size, -1)[..., : x.shape[-1]]
    return codes.to(dtype) * scales + wide(x - x.detach())


def linear(x: Tensor, weight: "QuantizedWeight", bias: Tensor | None = None) -> Tensor:
    """Return `round_to_fp8(x[T, K]) @ weight[N, K].T + bias[N]`. Only the result is rounded to the dtype of x."""
    rounded = round_to_fp8(x, weight.group_size)
    with torch.autocast(x.device.type, enabled=False):
        y = F.linear(rounded, weight.dequantize(rounded.dtype), None if bias is None else wide(bias))
    return y.to(x.dtype)
