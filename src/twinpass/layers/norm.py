"""RMSNorm and LayerNorm as modules. `residual` fuses each of them with the addition that comes before it."""

import torch
from torch import Tensor, nn

from .. import ops


class RMSNorm(nn.Module):
    """Divides each row of `[..., width]` by its root mean square, and scales it by a learned weight."""

    def __init__(self, width: int, eps: float, *, backend: str = "auto") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class LayerNorm(nn.Module):
    """Gives each row of `[..., width]` mean 0 and variance 1, and applies a learned weight and, if asked, a bias."""

    def __init__(self, width: int, eps: float, *, bias: bool = True, backend: str = "auto") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None
        self.eps = eps
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
