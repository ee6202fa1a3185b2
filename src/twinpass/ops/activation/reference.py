"""The twins of the activations. Like the kernels, they compute in at least fp32 and round once, at the end."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide

# The functions that a gate can go through, by name. `gelu_tanh` is transformers' `gelu_pytorch_tanh`.
GATE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Return `activation(gate) * up`, where all three are `[..., I]`."""
    return (GATE_ACTIVATIONS[activation](wide(gate)) * up).to(gate.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where all three are `[..., I]`."""
    return gated_activation(gate, up, "silu")


def squared_relu(x: Tensor) -> Tensor:
    """Return `relu(x) ** 2`, in the shape and dtype of x."""
    return wide(x).relu().square().to(x.dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Return `cap * tanh(x / cap)`, in the shape and dtype of x."""
    return ((wide(x) / cap).tanh() * cap).to(x.dtype)
