"""A decode step of a whole Gated DeltaNet layer, from its input projections to its output projection, as one op."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..gated_norm import gated_rms_norm
from ..runtime.backend import EXACT, expect, expect_floats, needs_grad, use_triton
from ..short_conv import short_conv_packed
from . import delta_gates, gated_delta_slots
from .arguments import DeltaSlots, check_slots, dense_rows
from .batch import DeltaBatch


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
    def from_stacked(cls, stacked: Tensor, heads: DeltaHeads, interleaved: bool) -> "Projected":
        """Take apart the outputs of all input projections, which lie side by side in `stacked[T, width]`."""
        q, k, v, z, b, a = heads.widths
        if interleaved:
            return cls.from_interleaved(heads, *stacked.split([q + k + v + z, b + a], 1))
        return cls(*stacked.split([q + k + v, z, b, a], 1))

    @classmethod
    def from_interleaved(cls, heads: DeltaHeads, qkvz: Tensor, ba: Tensor) -> "Projected":
        """Take apart two outputs that are grouped by key head: its q, k, v and z in one, its b and a in the other."""
        group_widths = [width // heads.key_heads for width in heads.widths]
        q, k, v, z = qkvz.unflatten(1, (heads.key_heads, -1)).split(group_widths[:4], 2)
        b, a = ba.unflatten(1, (heads.key_heads, -1)).split(group_widths[4:], 2)
        qkv = torch.cat([q.flatten(1), k.flatten(1), v.flatten(1)], 1)
        return cls(qkv, z.flatten(1), b.flatten(1), a.flatten(1))


class DeltaWeights(NamedTuple):
    """A layer's weights other than its projections. Each may have any float dtype."""

    conv: Tensor  # [channels of q, k and v, width]
    log_rate: Tensor  # [value_heads]
    bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float  # of that norm


def can_fuse_decode(batch: DeltaBatch, backend: str) -> bool:
    """Return whether a step can take `gated_delta_step`, whose bits are not those of training."""
    return not batch.prompts and backend != EXACT


def gated_delta_step(
    stacked: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    slots: DeltaSlots,
    batch: DeltaBatch,
    *,
    interleaved: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Advance each sequence by one token: `short_conv`, `delta_gates`, `gated_delta_slots` and `gated_rms_norm`.

    `stacked[T, width]` is as `Projected.from_stacked` takes it, and `conv_state` is the convolution's slots. The
    result is `[T, value_heads * value_dim]`. It has no gradient.
    """
    _, value_heads, value_dim, key_dim = slots.states.shape
    heads = DeltaHeads(slots.keys.shape[1], value_heads, key_dim, value_dim)
    if not can_fuse_decode(batch, backend) or needs_grad(stacked, *weights[:4]):
        raise ValueError("gated_delta_step takes one token of each sequence, has no gradient, and is not exact")
    expect("stacked", stacked, (len(batch.owners), sum(heads.widths)), batch.owners, None)
    if not use_triton(backend, stacked):
        projected = Projected.from_stacked(stacked, heads, interleaved)
        q, k, v = heads.split(short_conv_packed(projected.qkv, weights.conv, batch, conv_state, backend=backend))
        g, beta = delta_gates(projected.a, projected.b, weights.log_rate, weights.bias, backend=backend)
        output = gated_delta_slots(q, k, v, g, beta, slots, batch, backend=backend)
        return gated_rms_norm(output, heads.values(projected.z), weights.norm, weights.eps, backend=backend).flatten(1)
    from .kernels_step import step

    channels, width = heads.conv_channels, weights.conv.shape[-1]
    expect_floats("weights.conv", weights.conv, (channels, width), stacked)
    expect_floats("weights.log_rate", weights.log_rate, (value_heads,), stacked)
    expect_floats("weights.bias", weights.bias, (value_heads,), stacked)
    expect_floats("weights.norm", weights.norm, (value_dim,), stacked)
    expect("conv_state", conv_state, (len(slots.states), width, channels), stacked, stacked.dtype)
    _, k, v = heads.split(stacked[:, :channels])
    check_slots(slots, k, v, batch.slots_needed)
    if not conv_state.is_contiguous():
        raise ValueError("the tensors of the slots must be contiguous")
    tensors = [tensor.contiguous() for tensor in weights[:4]]
    return step(dense_rows(stacked), tensors, weights.eps, conv_state, slots, batch.sequences, interleaved)
