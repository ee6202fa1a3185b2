"""The weights of a LoRA adapter, and how a dense layer applies them. `twinpass.lora` adds, loads and saves them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import Factors, linear
from ..ops.runtime.backend import EXACT


class LoRAWeights(nn.Module):
    """The trainable adapter of one weight, to which it adds `scale * B @ A`.

    The factors are `A[r, in]` and `B[out, r]`, or for experts `A[E, r, in]` and `B[E, out, r]`. The scale is
    `alpha / r`, or with `rslora` it is `alpha / sqrt(r)`. That flag is kept only so that alpha can be saved.
    """

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0, rslora: bool = False) -> None:
        super().__init__()
        self.A = nn.Parameter(a)
        self.B = nn.Parameter(b)
        self.scale = scale
        self.dropout = dropout
        self.rslora = rslora

    def dropout_mask(self, tokens: int) -> Tensor | None:
        """Return a random bool mask `[tokens, in]` of the inputs that the adapter keeps, or None if it keeps all."""
        if not (self.training and self.dropout):
            return None
        in_features = self.A.shape[-1]
        return self.A.new_empty(tokens, in_features, dtype=torch.bool).bernoulli_(1 - self.dropout)

    def factors(self, keep: Tensor | None = None) -> Factors:
        """Return the adapter as the ops take it. With a dropout mask `keep`, the scale makes up for what is dropped."""
        scale = self.scale if keep is None else self.scale / (1 - self.dropout)
        return Factors(self.A, self.B, scale, keep)

    def extra_repr(self) -> str:
        return f"rank={self.A.shape[-2]}, scale={self.scale:g}, dropout={self.dropout}"


def add_lora(y: Tensor, x: Tensor, lora: Factors, backend: str) -> Tensor:
    """Return `y[T, out]`, a dense projection of `x[T, in]`, plus the adapter's term. It may overwrite y."""
    a, b, scale, keep = lora
    if keep is not None:
        x = x * keep
    x = x.to(y.dtype)
    a = a.to(y.dtype)
    b = b.to(y.dtype)
    if backend == EXACT:  # cuBLAS would give a token bits that depend on the batch.
        low_rank = linear(x, a, backend=EXACT).mul_(scale)
        return y + linear(low_rank, b, backend=EXACT)
    low_rank = F.linear(x, a)
    if isinstance(scale, Tensor):  # It is [T, r], and picks each token's adapter from several that lie side by side.
        return y.addmm_(low_rank.mul_(scale), b.T)
    return y.addmm_(low_rank, b.T, alpha=scale)
