"""What tells the families apart: each builds its block from a transformers config."""

from collections.abc import Callable
from typing import Any

from ..layers import MLP, Attention, Block
from ..layers.sequences import KVState

Config = Any  # a transformers PreTrainedConfig; transformers is imported on first use


def head_dim(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _block(config: Config, layer: int, backend: str, mlp_bias: bool = False, **attention: Any) -> Block:
    hidden = config.hidden_size
    state = KVState(layer, config.num_attention_heads, config.num_key_value_heads, head_dim(config))
    return Block(
        Attention(hidden, state, dropout=config.attention_dropout or 0.0, backend=backend, **attention),
        MLP(hidden, config.intermediate_size, bias=mlp_bias, backend=backend),
        hidden,
        config.rms_norm_eps,
        backend=backend,
    )


def llama(config: Config, layer: int, backend: str) -> Block:
    bias = config.attention_bias
    return _block(config, layer, backend, config.mlp_bias, qkv_bias=bias, o_bias=bias)


def qwen2(config: Config, layer: int, backend: str) -> Block:
    return _block(config, layer, backend, qkv_bias=True)


def qwen3(config: Config, layer: int, backend: str) -> Block:
    bias = config.attention_bias
    return _block(config, layer, backend, qkv_bias=bias, o_bias=bias, qk_norm_eps=config.rms_norm_eps)


FAMILIES: dict[str, Callable[[Config, int, str], Block]] = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3}
