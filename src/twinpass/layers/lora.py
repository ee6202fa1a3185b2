"""The weights of a LoRA adapter, in the forms that the ops take. `twinpass.lora` adds, loads and saves them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import DenseLora, Factors
from ..ops.lora import RANK_MULTIPLE
from ..ops.runtime.backend import wide_dtype


class LoRAWeights(nn.Dropout):
    """The trainable adapter of one weight, to which it adds `scale * B @ A`.

    The factors are `A[r, in]` and `B[out, r]`, or for experts `A[E, r, in]` and `B[E, out, r]`. The scale is
    `alpha / r`, or with `rslora` it is `alpha / sqrt(r)`. That flag is kept only so that alpha can be saved.

    It is never called. It is an `nn.Dropout` since trainers turn dropout off by setting `p` on every such module.
    """

    inplace = False

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0, rslora: bool = False) -> None:
        nn.Module.__init__(self)
        self.A = nn.Parameter(a)
        self.B = nn.Parameter(b)
        self.scale = scale
        self.dropout = dropout
        self.rslora = rslora

    @property
    def p(self) -> float:
        """`dropout`, under `nn.Dropout`'s name for it."""
        return self.dropout

    @p.setter
    def p(self, probability: float) -> None:
        self.dropout = probability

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


def as_dense_lora(factors: Factors, dtype: torch.dtype) -> DenseLora:
    """Return the adapter of one dense projection as `ops.add_lora` takes it, for inputs of this dtype."""
    a = factors.a.to(dtype)
    b = factors.b.to(dtype)
    if padding := -len(a) % RANK_MULTIPLE:
        a = F.pad(a, (0, 0, 0, padding))
        b = F.pad(b, (0, padding))
    scales = a.new_full((1, 1), float(factors.scale), dtype=wide_dtype(dtype))
    return DenseLora(a.contiguous()[None], b.contiguous()[None], scales, widths=(len(b),))
