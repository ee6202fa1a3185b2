"""Attention for the models whose RoPE pairs neighbouring channels, such as Ernie and the dense GLM-4."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .attention import Attention
from .rotary import AnyRope
from .sequences import Sequences


class InterleavedAttention(Attention):
    """Attention whose RoPE pairs channel 2i with 2i + 1.

    It reorders the channels of queries and keys alike, which changes no score, into the pairs that the RoPE op takes.
    So its weights stay as they are in transformers. It calls its projections one by one, and never fuses them.
    """

    def forward(self, h: Tensor, seqs: Sequences, rope: AnyRope | Mapping[str, AnyRope]) -> Tensor:
        """Return the sublayer's output `[T, hidden]` for the normalised hidden states `h[T, hidden]`."""
        q, k, v, _ = self._project(h, calls_norms=self.qk_norm)
        rotation = self._rotation(h, rope)
        num_rotated = rotation.cos.shape[-1]
        q = _evens_first(q, num_rotated)
        k = _evens_first(k, num_rotated)
        dropout = self.dropout if self.training else 0.0
        attended = seqs.attend(self.state, q, k, v, None, rotation, dropout, **self._options())
        return self.o_proj(attended.flatten(1))


def _evens_first(x: Tensor, num_rotated: int) -> Tensor:
    """Return `x[T, heads, D]` with the even ones of its first `num_rotated` channels before the odd ones."""
    return torch.cat([x[..., 0:num_rotated:2], x[..., 1:num_rotated:2], x[..., num_rotated:]], dim=-1)
