"""The modules that models are built from, under transformers' names."""

from .attention import Attention
from .block import Block
from .gain import mhc_gain
from .linear import Linear
from .mhc import MHC
from .mlp import MLP
from .moe import MoE
from .norm import RMSNorm
from .rotary import RotaryEmbedding
from .sequences import Packed, Sequences

__all__ = [
    "MHC",
    "MLP",
    "Attention",
    "Block",
    "Linear",
    "MoE",
    "Packed",
    "RMSNorm",
    "RotaryEmbedding",
    "Sequences",
    "mhc_gain",
]
