"""What tells the families apart: each builds its block from a transformers config."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ...layers import MLP, Attention, Block, ChannelMix, ChunkAttention, MoE, RwkvBlock, TimeMix
from ...layers.sequences import ChunkState, KVState, WkvState
from .. import rwkv_config

Config = Any  # a transformers PreTrainedConfig; transformers is imported on first use


def _attention(config: Config, layer: int, backend: str, scale: float | None = None, **options: Any) -> Attention:
    state = KVState(layer, config.num_attention_heads, config.num_key_value_heads, config.head_dim, scale)
    return Attention(config.hidden_size, state, dropout=config.attention_dropout or 0.0, backend=backend, **options)


def _block(config: Config, layer: int, backend: str, mlp: nn.Module | None = None, **attention: Any) -> Block:
    hidden = config.hidden_size
    mlp = mlp or MLP(hidden, config.intermediate_size, backend=backend)
    return Block(_attention(config, layer, backend, **attention), mlp, hidden, config.rms_norm_eps, backend=backend)


def llama(config: Config, layer: int, backend: str) -> Block:
    bias = config.attention_bias
    mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias, backend=backend)
    return _block(config, layer, backend, mlp, qkv_bias=bias, o_bias=bias)


def qwen2(config: Config, layer: int, backend: str) -> Block:
    return _block(config, layer, backend, qkv_bias=True)


def qwen3(config: Config, layer: int, backend: str, mlp: nn.Module | None = None) -> Block:
    bias = config.attention_bias
    return _block(config, layer, backend, mlp, qkv_bias=bias, o_bias=bias, qk_norm_eps=config.rms_norm_eps)


def qwen3_moe(config: Config, layer: int, backend: str) -> Block:
    if layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step:
        return qwen3(config, layer, backend)
    sizes = config.hidden_size, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
    return qwen3(config, layer, backend, MoE(*sizes, normalize=config.norm_topk_prob, backend=backend))


def granitemoe(config: Config, layer: int, backend: str) -> Block:
    bias, hidden = config.attention_bias, config.hidden_size
    attention = _attention(config, layer, backend, float(config.attention_multiplier), qkv_bias=bias, o_bias=bias)
    sizes = hidden, config.intermediate_size, config.num_local_experts, config.num_experts_per_tok
    return Block(
        attention, MoE(*sizes, router_name="router", backend=backend), hidden, config.rms_norm_eps,
        multiplier=config.residual_multiplier, mlp_name="block_sparse_moe", backend=backend,
    )  # fmt: skip


def rwkv(config: Config, layer: int, backend: str) -> RwkvBlock:
    hidden, heads, inner = config.hidden_size, (layer, config.num_heads, config.head_dim), config.intermediate_size
    if layer in config.moba_layers:
        state, inner = (
            ChunkState(*heads, config.moba_chunk_size, config.moba_past_chunks),
            config.moba_intermediate_size,
        )
        att: nn.Module = ChunkAttention(state, backend=backend)
    else:
        w, a, v, g = (getattr(config, name) for name in rwkv_config.RANKS)
        is_first = set(range(layer)) <= set(config.moba_layers)
        att = TimeMix(WkvState(*heads), (w, a, None if is_first else v, g), config.group_norm_eps, backend=backend)
    return RwkvBlock(
        att, ChannelMix(layer, hidden, inner, backend=backend), hidden, config.norm_eps, bias=config.norm_bias,
        normalises_input=config.norm_first and layer == 0, backend=backend,
    )  # fmt: skip


class Family(NamedTuple):
    block: Callable[[Config, int, str], Block | RwkvBlock]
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
_MOE = {"attention_bias": False, "output_router_logits": False, "router_aux_loss_coef": 0.001}
_QWEN3_MOE = {key: value for key, value in _QWEN.items() if key != "max_window_layers"} | {
    **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4, **_MOE},
    **{"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
    **{"decoder_sparse_step": 1, "mlp_only_layers": []},
}
MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_GRANITE_MOE = {key: value for key, value in _LLAMA.items() if key != "mlp_bias"} | {
    **{"num_local_experts": 8, "num_experts_per_tok": 2, **_MOE, **dict.fromkeys(MULTIPLIERS, 1.0)},
}
RWKV = ("rwkv7", "rwkv_x")
FAMILIES = {
    "llama": Family(llama, _LLAMA, ("PreTrainedTokenizerFast", "TokenizersBackend")),
    "qwen2": Family(qwen2, _QWEN, ("Qwen2Tokenizer",)),
    "qwen3": Family(qwen3, _QWEN | {"attention_bias": False, "head_dim": 128}, ("Qwen2Tokenizer",)),
    "qwen3_moe": Family(qwen3_moe, _QWEN3_MOE, ("Qwen2Tokenizer",)),
    "granitemoe": Family(granitemoe, _GRANITE_MOE, ()),
    **dict.fromkeys(RWKV, Family(rwkv, rwkv_config.DEFAULTS, ("PreTrainedTokenizerFast", "TokenizersBackend"))),
}


def is_rwkv(config: Config) -> bool:
    return config.model_type in RWKV


def setting(config: Config, name: str, default: Any) -> Any:
    """An entry that only some families have. In another family's config it has no effect."""
    return getattr(config, name) if name in FAMILIES[config.model_type].defaults else default
