"""Which kernel multiplies a rounded input with an FP8 weight."""

import torch
from torch import Tensor

from ..quantized import QuantizedWeight
from ..runtime.launch import can_launch_gluon, multiprocessors
from . import kernels, sizes
from .reference import RoundedInput


def project_rounded(
    x: RoundedInput,
    weight: QuantizedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    gated: bool,
    activation: str,
    allow_split_k: bool = False,
) -> Tensor:
    """Return the projection of x in `dtype`, or with `allow_split_k` and where that is faster, its fp32 parts.

    x was rounded `by_group`, and the other tensors are contiguous. Without split-K, every route gives the same bits.
    """
    rows = len(x.codes)
    weight_rows, groups = weight.scales.shape
    multiprocessor_count = multiprocessors(weight.device)
    if rows > 0 and _suits_hopper(weight, dtype):
        from . import kernels_hopper, kernels_hopper_prefill

        tiles = sizes.hopper(
            rows, weight_rows, weight.in_features, groups > 1, gated, allow_split_k, multiprocessor_count
        )
        if tiles is None:
            return kernels_hopper_prefill.product(x, weight, bias, dtype, gated=gated, activation=activation)
        return kernels_hopper.product(x, weight, bias, dtype, tiles, gated=gated, activation=activation)
    plain_tiles = sizes.plain(rows, weight_rows, dtype.itemsize, allow_split_k, multiprocessor_count)
    return kernels.product(x, weight, bias, dtype, plain_tiles, gated=gated, activation=activation)


def _suits_hopper(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    """Return whether the kernels for Hopper can take a contiguous weight, for a result in this dtype."""
    has_whole_steps = weight.group_size == weight.in_features or weight.group_size % sizes.STEP_FEATURES == 0
    can_copy = weight.in_features % 16 == 0 and len(weight) > 0
    return dtype.itemsize == 2 and has_whole_steps and can_copy and can_launch_gluon(weight.codes)
