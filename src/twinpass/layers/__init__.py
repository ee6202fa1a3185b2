"""The modules that models are built from, under transformers' names."""

from .attention import Attention
from .block import Block
from .gain import mhc_gain
from .linear import Linear
from .mhc import MHC
from .mlp import MLP
from .moe import MoE
from .norm import LayerNorm, RMSNorm
from .rotary import RotaryEmbedding
from .rwkv import ChannelMix, ChunkAttention, RwkvBlock, TimeMix
from .sequences import Packed, Sequences

__all__ = [
    "MHC",
    "MLP",
    "Attention",
    "Block",
    "ChannelMix",
    "ChunkAttention",
    "LayerNorm",
    "Linear",
    "MoE",
    "Packed",
    "RMSNorm",
    "RotaryEmbedding",
    "RwkvBlock",
    "Sequences",
    "TimeMix",
    "mhc_gain",
]
