"""Building a transformer's block from the entries that transformers' configs share."""

from typing import Any

from torch import nn

from ....layers import MLP, Attention, Block
from ....layers.sequences import KVState
from .defaults import Config


def build_attention(config: Config, layer: int, backend: str, scale: float | None = None, **options: Any) -> Attention:
    """Build a layer's attention. `scale` replaces `head_dim ** -0.5`, and `options` go to `Attention`."""
    state = KVState(layer, config.num_attention_heads, config.num_key_value_heads, config.head_dim, scale)
    return Attention(config.hidden_size, state, dropout=config.attention_dropout or 0.0, backend=backend, **options)


def build_block(
    config: Config, layer: int, backend: str, mlp: nn.Module | None = None, **attention_options: Any
) -> Block:
    """Build a pre-norm block of attention and `mlp`, which by default is a SwiGLU MLP with no biases."""
    if mlp is None:
        mlp = MLP(config.hidden_size, config.intermediate_size, backend=backend)
    attention = build_attention(config, layer, backend, **attention_options)
    return Block(attention, mlp, config.hidden_size, config.rms_norm_eps, backend=backend)
