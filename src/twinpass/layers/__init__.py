"""The modules that models are built from. Their submodules and parameters have transformers' names.

A model's layers work on the T tokens of a step, `[T, hidden]`, with no batch dimension. Whatever crosses from one
token to another goes through `Sequences`, so the same layers train and serve.

Where they can, layers skip calls of their submodules and run one fused kernel instead. They stop doing so as soon as
such a submodule is hooked or replaced: see `hooks`.
"""

from .attention import Attention, FusedQKVAttention, GatedAttention
from .block import Block
from .embedding import ScaledEmbedding
from .gain import mhc_gain
from .gated_delta import GatedDeltaNet
from .interleaved_attention import InterleavedAttention
from .linear import Linear
from .mhc import MHC
from .mlp import MLP, FusedGateUpMLP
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
    "FusedGateUpMLP",
    "FusedQKVAttention",
    "GatedAttention",
    "GatedDeltaNet",
    "InterleavedAttention",
    "LayerNorm",
    "Linear",
    "MoE",
    "Packed",
    "RMSNorm",
    "RotaryEmbedding",
    "RwkvBlock",
    "ScaledEmbedding",
    "Sequences",
    "TimeMix",
    "mhc_gain",
]
