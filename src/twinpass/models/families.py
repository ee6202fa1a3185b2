"""What tells the families apart: each builds its block from a transformers config."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..layers import MLP, Attention, Block
from ..layers.sequences import KVState

Config = Any  # a transformers PreTrainedConfig; transformers is imported on first use


def _block(config: Config, layer: int, backend: str, mlp_bias: bool = False, **attention: Any) -> Block:
    hidden = config.hidden_size
    state = KVState(layer, config.num_attention_heads, config.num_key_value_heads, config.head_dim)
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


class Family(NamedTuple):
    block: Callable[[Config, int, str], Block]
    defaults: dict[str, Any]  # transformers' own, for what a config may leave out
    tokenizers: tuple[str, ...]  # classes that AutoTokenizer takes as they are named


_COMMON = {
    **{"hidden_act": "silu", "initializer_range": 0.02, "rms_norm_eps": 1e-6, "attention_dropout": 0.0},
    **{"tie_word_embeddings": False, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None},
    **{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32},
}
_LLAMA = _COMMON | {
    **{"vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": None, "max_position_embeddings": 2048},
    **{"attention_bias": False, "mlp_bias": False, "bos_token_id": 1, "eos_token_id": 2},
}
_QWEN = _COMMON | {
    **{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768},
    **{"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
}
FAMILIES = {
    "llama": Family(llama, _LLAMA, ("PreTrainedTokenizerFast", "TokenizersBackend")),
    "qwen2": Family(qwen2, _QWEN, ("Qwen2Tokenizer",)),
    "qwen3": Family(qwen3, _QWEN | {"attention_bias": False, "head_dim": 128}, ("Qwen2Tokenizer",)),
}
