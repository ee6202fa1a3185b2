"""Low-rank adapters, as the modules that carry them apply them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import Factors, linear
from ..ops.runtime.backend import EXACT


class LoRAWeights(nn.Module):
    """Adds `scale * B @ A` to a weight: `A[r, in]` and `B[out, r]`, with the experts first if there are any."""

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0, rslora: bool = False) -> None:
        super().__init__()
        self.A, self.B = nn.Parameter(a), nn.Parameter(b)
        self.scale, self.dropout, self.rslora = scale, dropout, rslora

    def draw_keep(self, tokens: int) -> Tensor | None:
        """A dropout mask for the adapter's input, while it trains."""
        if not (self.training and self.dropout):
            return None
        return self.A.new_empty(tokens, self.A.shape[-1], dtype=torch.bool).bernoulli_(1 - self.dropout)

    def factors(self, keep: Tensor | None = None) -> Factors:
        return Factors(self.A, self.B, self.scale if keep is None else self.scale / (1 - self.dropout), keep)

    def extra_repr(self) -> str:
        return f"rank={self.A.shape[-2]}, scale={self.scale:g}, dropout={self.dropout}"


def add_lora(y: Tensor, x: Tensor, lora: Factors, backend: str) -> Tensor:
    """Adapt `y`, a dense projection of `x[T, in]`, which it may overwrite."""
    a, b, scale, keep = lora
    x, a, b = (own.to(y.dtype) for own in (x if keep is None else x * keep, a, b))
    if backend == EXACT:
        return y + linear(linear(x, a, backend=EXACT).mul_(scale), b, backend=EXACT)
    if isinstance(scale, Tensor):
        return y.addmm_(F.linear(x, a).mul_(scale), b.T)
    return y.addmm_(F.linear(x, a), b.T, alpha=scale)
