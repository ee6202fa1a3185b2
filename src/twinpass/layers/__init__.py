"""The modules that models are built from, under transformers' names."""

from .attention import Attention
from .block import Block
from .linear import Linear
from .mlp import MLP
from .norm import RMSNorm
from .rotary import RotaryEmbedding
from .sequences import Packed, Sequences

__all__ = ["MLP", "Attention", "Block", "Linear", "Packed", "RMSNorm", "RotaryEmbedding", "Sequences"]
