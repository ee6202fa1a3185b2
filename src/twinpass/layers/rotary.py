from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops.runtime.backend import wide_dtype


class Rope(NamedTuple):
    """Both are `[T, head_dim]`, in at least fp32."""

    cos: Tensor
    sin: Tensor


class RotaryEmbedding(nn.Module):
    frequency_bits: Tensor

    def __init__(self, inv_freq: Tensor, gain: float = 1.0) -> None:
        super().__init__()
        # Held as integers, so that `model.to(torch.bfloat16)` cannot round the frequencies.
        self.register_buffer("frequency_bits", inv_freq.float().repeat(2).view(torch.int32), persistent=False)
        self.gain = gain

    def forward(self, x: Tensor, positions: Tensor) -> Rope:
        inv_freq = self.frequency_bits.view(torch.float32).to(wide_dtype(x.dtype))
        angles = positions[:, None] * inv_freq
        cos, sin = angles.cos(), angles.sin()
        return Rope(cos, sin) if self.gain == 1 else Rope(cos * self.gain, sin * self.gain)
