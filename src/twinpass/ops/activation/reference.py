import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(wide(gate)) * up).to(gate.dtype)


def squared_relu(x: Tensor) -> Tensor:
    return wide(x).relu().square().to(x.dtype)
