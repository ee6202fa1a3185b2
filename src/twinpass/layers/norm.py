"""RMSNorm and LayerNorm as modules. `residual` fuses each of them with the addition that comes before it."""

import torch
from torch import Tensor, nn

from .. import ops


class RMSNorm(nn.Module):
    """Divides each row of `[..., width]` by its root mean square, and scales it by a learned weight.

    A `zero_centered` weight, as in Gemma and Qwen3.5, starts at 0, and the scale is `1 + weight`.
    """

    def __init__(self, width: int, eps: float, zero_centered: bool = False, *, backend: str = "auto") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width) if zero_centered else torch.ones(width))
        self.zero_centered = zero_centered
        self.eps = eps
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, zero_centered=self.zero_centered, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}" + (", zero_centered=True" if self.zero_centered else "")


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
