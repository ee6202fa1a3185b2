"""What the writers of all file formats take and return, and how they pack codes."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from ....ops.quantized.formats import scale_values

TRANSFORMERS = "transformers"
VLLM = "vLLM"


class Contents(NamedTuple):
    """What a checkpoint is to hold. A module may be listed under several names, as each tool knows it.

    Attributes:
        matrices: The quantised weights `[N, K]`, or MXFP4's stacks, by their modules' stored names.
        float_layers: The projections that hold floats.
        float_parts: The modules that hold floats throughout, such as a vision tower or a layer's experts.
        spellings: Gives the names that tools have for a module, from its stored name.
        dtype: That of the float weights.
        is_weight_only: Whether FP8 weights are to take their inputs unrounded.
    """

    matrices: Mapping[str, QuantizedWeight]
    float_layers: list[str]
    float_parts: list[str]
    spellings: Callable[[str], list[str]]
    dtype: torch.dtype
    is_weight_only: bool


class Encoding(NamedTuple):
    """How a checkpoint's matrices are written.

    Attributes:
        config: The `quantization_config`.
        encode: Gives a matrix's tensors, by what follows its module's name in theirs.
        obstacles: By the name of each tool that cannot read the result, the reason.
        separator: What stands between a module's name and the rest of a tensor's.
    """

    config: dict[str, Any]
    encode: Callable[[QuantizedWeight], dict[str, Tensor]]
    obstacles: Mapping[str, str] = {}
    separator: str = "."


def cannot_write(reason: str) -> ValueError:
    """Return the error for a model that no file format holds without loss."""
    return ValueError(f"the quantised model cannot be saved: {reason}; call dequantize() first to save it in floats")


def is_expert(module: str) -> bool:
    """Return whether a stored name is that of one routed expert's projection."""
    return ".experts." in module


def dividing_group_size(weights: Iterable[QuantizedWeight]) -> int:
    """Return the largest group size that divides every weight's rows and its groups."""
    return math.gcd(*(size for weight in weights for size in (weight.group_size, weight.columns)))


def regrouped(per_group: Tensor, weight: QuantizedWeight, group_size: int) -> Tensor:
    """Return a weight's scales or zeros `[N, groups]` for groups of a size that none of its own groups ends within."""
    first_columns = torch.arange(0, weight.columns, group_size, device=per_group.device)
    return per_group[:, first_columns // weight.group_size]


def float_scales(weight: QuantizedWeight, model_dtype: torch.dtype) -> Tensor:
    """Return a weight's scales in their own dtype, or in float32 if the model is that wide or they are exponents."""
    if weight.scales.dtype == torch.uint8 or model_dtype.itemsize > 2:
        return scale_values(weight.scales, torch.float32)
    return weight.scales


def is_symmetric(weight: QuantizedWeight) -> bool:
    """Return whether the middle code means zero in every group."""
    return weight.zeros is None or bool((weight.zeros == 2 ** (weight.bits - 1)).all())


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of uint8 `codes[..., K]` into int32 words, lowest bits first. Zeros fill up the last word."""
    padded = F.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    as_bytes = padded if bits == 8 else padded[..., ::2] | padded[..., 1::2] << 4
    return as_bytes.flatten().clone().view(torch.int32).view(*codes.shape[:-1], -1)
