"""The angles of rotary position embedding (RoPE), which a forward pass computes once for all of its layers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops.runtime.backend import wide_dtype


class Rope(NamedTuple):
    """The cosines and sines of each token's angles. Both are `[T, R]` with equal halves, in at least fp32.

    R is the size of a head, or with partial RoPE, the number of its first channels that are rotated. Channel i
    is rotated with channel i + R/2, as in Llama. A model that pairs neighbouring channels needs them reordered first.
    """

    cos: Tensor
    sin: Tensor


class ScaledRope(NamedTuple):
    """A `Rope` with a factor on each token's queries."""

    cos: Tensor
    sin: Tensor
    query_scale: Tensor  # [T]


AnyRope = Rope | ScaledRope


class RotaryEmbedding(nn.Module):
    """Turns positions into a `Rope`, given the frequencies `inv_freq[R / 2]`.

    `gain` multiplies the cosines and sines. It is what transformers calls `attention_scaling`, and YaRN sets it.
    """

    frequency_bits: Tensor

    def __init__(self, inv_freq: Tensor, gain: float = 1.0) -> None:
        super().__init__()
        # The fp32 frequencies are held as integers, so that `model.to(torch.bfloat16)` cannot round them.
        self.register_buffer("frequency_bits", inv_freq.float().repeat(2).view(torch.int32), persistent=False)
        self.gain = gain

    def forward(self, x: Tensor, positions: Tensor) -> Rope:
        """Return the `Rope` of `positions[T]`. Only the dtype of x matters: if it is float64, so is the result."""
        inv_freq = self.frequency_bits.view(torch.float32).to(wide_dtype(x.dtype))
        angles = positions[:, None] * inv_freq
        cos, sin = angles.cos(), angles.sin()
        if self.gain == 1:
            return Rope(cos, sin)
        return Rope(cos * self.gain, sin * self.gain)


class QueryScalingRotaryEmbedding(RotaryEmbedding):
    """Ministral 3's RoPE, which also multiplies the queries at position p by `1 + beta * log(1 + p // interval)`."""

    def __init__(self, inv_freq: Tensor, gain: float = 1.0, *, beta: float, interval: int) -> None:
        super().__init__(inv_freq, gain)
        self.beta = beta
        self.interval = interval

    def forward(self, x: Tensor, positions: Tensor) -> ScaledRope:  # type: ignore[override]
        """Return the `ScaledRope` of `positions[T]`."""
        cos, sin = super().forward(x, positions)
        intervals = (positions // self.interval).to(cos.dtype)
        return ScaledRope(cos, sin, query_scale=1 + self.beta * intervals.log1p())
