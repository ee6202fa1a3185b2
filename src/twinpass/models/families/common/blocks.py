"""Building a transformer's block from the entries that transformers' configs share."""

from typing import Any

from torch import nn

from ....layers import MLP, Attention, Block
from ....layers.sequences import KVState
from .defaults import Config


def build_attention(
    config: Config,
    layer: int,
    backend: str,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    kind: type[Attention] = Attention,
    **options: Any,
) -> Attention:
    """Build a layer's attention, with the window and the RoPE that the family gives that layer.

    `scale` replaces `head_dim ** -0.5`, `softcap` bounds the scores, and `options` go to the class `kind`.
    """
    from .. import family_of

    family = family_of(config)
    heads = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    state = KVState(layer, *heads, scale, window=family.window(config, layer), softcap=softcap)
    dropout = getattr(config, "attention_dropout", None) or 0.0
    rope_key = family.rope_key(config, layer)
    return kind(config.hidden_size, state, dropout=dropout, rope_key=rope_key, backend=backend, **options)


def build_block(
    config: Config, layer: int, backend: str, mlp: nn.Module | None = None, **attention_options: Any
) -> Block:
    """Build a pre-norm block of attention and `mlp`, which by default is a SwiGLU MLP with no biases."""
    if mlp is None:
        mlp = MLP(config.hidden_size, config.intermediate_size, backend=backend)
    attention = build_attention(config, layer, backend, **attention_options)
    return Block(attention, mlp, config.hidden_size, config.rms_norm_eps, backend=backend)
