"""The twins of the activations. Like the kernels, they compute in at least fp32 and round once, at the end."""

import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where all three are `[..., I]`."""
    return (F.silu(wide(gate)) * up).to(gate.dtype)


def squared_relu(x: Tensor) -> Tensor:
    """Return `relu(x) ** 2`, in the shape and dtype of x."""
    return wide(x).relu().square().to(x.dtype)
