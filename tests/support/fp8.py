"""FP8 weights that round their input, and inputs for them."""

import pytest
import torch

from twinpass.ops.fp8 import has_fp8_tensor_cores
from twinpass.ops.fp8.reference import round_rows
from twinpass.ops.quantized.quantizers import round_to_format


def skip_without_fp8(device):
    if device == "cuda" and not has_fp8_tensor_cores(torch.device(device)):
        pytest.skip("needs FP8 tensor cores")


def fp8_weight(weight_rows, in_features, group_size, device):
    """Return a weight whose scales differ from row to row and group to group. Skip on a GPU without FP8."""
    skip_without_fp8(device)
    floats = torch.randn(weight_rows, in_features, device=device) * in_features**-0.5
    weight = round_to_format(floats, "fp8", group_size or in_features)
    return weight.replace(scales=weight.scales * (0.5 + torch.rand_like(weight.scales)), rounds_input=True)


def varied_input(rows, in_features, device, dtype):
    """Return an input whose magnitude differs from row to row, and along a row."""
    magnitudes = (0.5 + torch.rand(rows, 1)) * torch.linspace(0.5, 1.5, in_features)
    return (torch.randn(rows, in_features) * magnitudes).to(device, dtype)


def input_amid_codes(rows, in_features, group_size, device, dtype):
    """Return an input whose codes stay the same under a small error, such as a norm's, so the error rule is sharp."""
    return (round_rows(torch.randn(rows, in_features), group_size).codes.float() / 128).to(device, dtype)
