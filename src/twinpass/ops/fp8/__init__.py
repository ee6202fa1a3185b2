"""Products on FP8 tensor cores, for which the input is rounded to FP8 too, with a scale for each token."""

import torch


def has_fp8_tensor_cores(device: torch.device) -> bool:
    """Return whether the kernels can multiply FP8 by FP8 on this device, as they can from Ada and Hopper on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)
