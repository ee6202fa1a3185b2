"""The heads of a Gated DeltaNet layer, and where their channels lie in the outputs of its input projections."""

from typing import NamedTuple

import torch
from torch import Tensor


class DeltaHeads(NamedTuple):
    """The number and size of a layer's heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> list[int]:
        """The channels of q, k and v, of the output's gate z, and of b and a, from which beta and g follow."""
        key_width = self.key_heads * self.key_dim
        value_width = self.value_heads * self.value_dim
        return [key_width, key_width, value_width, value_width, self.value_heads, self.value_heads]

    @property
    def conv_channels(self) -> int:
        """The channels of q, k and v, which the convolution takes side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v as views `[T, heads, dim]` of a tensor in which they lie side by side."""
        q, k, v = qkv.split(self.widths[:3], 1)
        return q.unflatten(1, (-1, self.key_dim)), k.unflatten(1, (-1, self.key_dim)), self.values(v)

    def values(self, x: Tensor) -> Tensor:
        """View `x[T, value_heads * value_dim]` as `[T, value_heads, value_dim]`."""
        return x.unflatten(1, (-1, self.value_dim))


class Projected(NamedTuple):
    """What a layer's input projections give for T tokens."""

    qkv: Tensor  # [T, 2 * key_heads * key_dim + value_heads * value_dim], before the convolution
    z: Tensor  # [T, value_heads * value_dim], the gate of the norm
    b: Tensor  # [T, value_heads], the logit of beta
    a: Tensor  # [T, value_heads], from which the decay follows

    @classmethod
    def from_stacked(
        cls, stacked: Tensor, heads: DeltaHeads, interleaved: bool, ba: Tensor | None = None
    ) -> "Projected":
        """Take apart the outputs of all input projections, which lie side by side in `stacked[T, width]`.

        If the last channels, those of b and a, come from a product of their own, they are in `ba` instead.
        """
        q, k, v, z, b, a = heads.widths
        if interleaved:
            parts = stacked.split([q + k + v + z, b + a], 1) if ba is None else (stacked, ba)
            return cls.from_interleaved(heads, *parts)
        if ba is None:
            return cls(*stacked.split([q + k + v, z, b, a], 1))
        return cls(*stacked.split([q + k + v, z], 1), *ba.split([b, a], 1))

    @classmethod
    def from_interleaved(cls, heads: DeltaHeads, qkvz: Tensor, ba: Tensor) -> "Projected":
        """Take apart two outputs that are grouped by key head: its q, k, v and z in one, its b and a in the other."""
        group_widths = [width // heads.key_heads for width in heads.widths]
        q, k, v, z = qkvz.unflatten(1, (heads.key_heads, -1)).split(group_widths[:4], 2)
        b, a = ba.unflatten(1, (heads.key_heads, -1)).split(group_widths[4:], 2)
        qkv = torch.cat([q.flatten(1), k.flatten(1), v.flatten(1)], 1)
        return cls(qkv, z.flatten(1), b.flatten(1), a.flatten(1))
