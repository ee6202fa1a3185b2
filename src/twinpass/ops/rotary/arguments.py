"""What all of RoPE's kernels take beside the tensors that have gradients."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.backend import contiguous_or_none


class RopeInputs(NamedTuple):
    """The angles and options of a call. `rope_cache` describes them."""

    cos: Tensor  # [T, R]
    sin: Tensor
    query_scale: Tensor | None  # [T]
    eps: float
    zero_centered: bool
    gated: bool

    @classmethod
    def contiguous(
        cls, cos: Tensor, sin: Tensor, query_scale: Tensor | None, eps: float, zero_centered: bool, gated: bool
    ) -> "RopeInputs":
        """Return the inputs with their tensors contiguous, as the kernels need them."""
        return cls(cos.contiguous(), sin.contiguous(), contiguous_or_none(query_scale), eps, zero_centered, gated)

    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return the kernels' Cos, Sin and Scale. The first two are None if no channel is rotated."""
        if self.cos.shape[1] == 0:
            return None, None, self.query_scale
        return self.cos, self.sin, self.query_scale
