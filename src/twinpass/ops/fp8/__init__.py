"""Products on FP8 tensor cores, for which the input is rounded to FP8 too, with a scale for each token and group.

`ops.linear` and its like come here for a `QuantizedWeight` with `rounds_input`.
"""

from functools import cache

import torch


@cache
def has_fp8_tensor_cores(device: torch.device) -> bool:
    """Return whether the kernels can multiply FP8 by FP8 on this device, as they can from Ada and Hopper on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def expect_fp8_tensor_cores(device: torch.device) -> None:
    """Raise if this is a GPU on which the kernels cannot take a weight that rounds its input."""
    if device.type == "cuda" and not has_fp8_tensor_cores(device):
        raise ValueError(
            f"this FP8 weight rounds its input for FP8 tensor cores, and {device} has none; load the model on that "
            "device, or set the weight's rounds_input to False, so that it is widened instead"
        )
