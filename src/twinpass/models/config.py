"""Reading a transformers config, and refusing what we do not implement."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..ops.mhc.checks import MAX_STREAMS
from ..ops.mhc.types import MHCSettings
from ..ops.moe.checks import MAX_EXPERTS
from . import rwkv_config
from .checkpoint import pth
from .checkpoint.source import read_json
from .families import FAMILIES, MULTIPLIERS, RWKV, Config, is_rwkv

UNLIMITED_CONTEXT = 2**30  # the context length of a model that has no positions
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the same table; transformers prefers the first
# A saved model with hyper-connections has a type of its own, or transformers would load it without them.
MHC_SUFFIX = "_mhc"
_MHC_KEYS = ("hc_streams", "hc_sinkhorn_iters")
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
)


def read_config(file: Path, overrides: dict[str, Any]) -> Config:
    from .bare_config import BareConfig

    raw = pth.infer_config(file) if file.suffix == ".pth" else read_json(file)
    family = raw.get("model_type")
    if raw.get("hc_streams") and isinstance(family, str):
        family = raw["model_type"] = family.removesuffix(MHC_SUFFIX)
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"model_type {family!r} in {file} is not supported; twinpass runs {', '.join(FAMILIES)}")
    if family == "qwen3_moe" and "num_local_experts" in raw:  # as transformers 5 writes it
        raw["num_experts"] = raw.pop("num_local_experts")
    raw = FAMILIES[family].defaults | raw
    further = () if family in RWKV else (*_ROPE_KEYS, "rope_theta", "head_dim", *_MHC_KEYS)
    if unknown := sorted(set(overrides) - ({*raw, *further} - {"model_type"})):
        raise ValueError(f"unknown config override {', '.join(unknown)} for a {family} model")
    if file.suffix == ".pth" and raw["moba_layers"] and not rwkv_config.CHUNKING.keys() <= overrides.keys():
        assumed = ", ".join(f"{key}={value}" for key, value in rwkv_config.CHUNKING.items() if key not in overrides)
        warnings.warn(f"{file} does not store its chunking, so {assumed} is assumed; give your own", stacklevel=4)
    try:
        if family in RWKV:
            return BareConfig(**rwkv_config.completed(raw, overrides))
        raw = _override(raw, overrides)
        _refuse_features(raw)
        config = BareConfig(**_completed(raw))
        if not rope_frequencies(config)[0].isfinite().all():
            raise ValueError(f"the RoPE parameters {config.rope_parameters} give no finite frequencies")
    except KeyError as error:
        raise ValueError(f"{file}: the RoPE parameters are incomplete: {error.args[0]}") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{file}: {' '.join(str(error).split())}") from error
    return config


def rope_frequencies(config: Config) -> tuple[Tensor, float]:
    """Inverse frequencies `[head_dim / 2]`, and the gain on cos and sin."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, dim = config.rope_parameters, config.head_dim
    with torch.device("cpu"):
        if rope["rope_type"] == "default":
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def context_length(config: Config) -> int:
    """Linear and YaRN configs often keep the length from before their scaling. RWKV has no positions."""
    if is_rwkv(config):
        return UNLIMITED_CONTEXT
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] not in ("linear", "yarn"):
        return stated
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope["factor"] or 1)))


def config_differences(stored: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each entry in which `config` differs from an earlier one.

    `stored` is the earlier config's `to_dict()` after a round trip through JSON.
    """
    current = json.loads(json.dumps(config.to_dict()))
    shared = [key for key in current if key in stored and key != "transformers_version"]
    return {key: (stored[key], current[key]) for key in shared if stored[key] != current[key]}


def _rope_table(raw: dict[str, Any]) -> dict[str, Any]:
    return dict(next((raw[key] for key in _ROPE_KEYS if raw.get(key)), {}))


def _override(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Either spelling of RoPE may override the other, and a new scaling keeps the file's base."""
    merged, rope = raw | overrides, _rope_table(raw)
    if any(key in overrides for key in _ROPE_KEYS):
        rope = {key: rope[key] for key in rope if key == "rope_theta"} | _rope_table(overrides)
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    merged.pop("rope_scaling", None)
    merged["rope_parameters"] = rope or None
    if "num_hidden_layers" in overrides and "layer_types" not in overrides:
        merged.pop("layer_types", None)
    return merged


def _refuse_features(raw: dict[str, Any]) -> None:
    rope = raw["rope_parameters"] or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise ValueError(f"RoPE type {rope_type!r} is not supported; twinpass has {', '.join(ROPE_TYPES)}")
    if raw.get("quantization_config"):
        raise ValueError("quantised weights (quantization_config) are not supported; use the unquantised model")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act {raw['hidden_act']!r} is not supported; twinpass has silu")
    if raw.get("is_causal") is False:
        raise ValueError("is_causal: false is not supported")
    if _has_window(raw):
        raise ValueError("a sliding window (sliding_window, use_sliding_window, layer_types) is not supported")
    for feature in ("dual_chunk_attention_config", "attention_chunk_size", "use_bidirectional_attention"):
        if raw.get(feature):
            raise ValueError(f"{feature} is not supported")


def _has_window(raw: dict[str, Any]) -> bool:
    """Qwen configs name a window that no layer uses."""
    if raw.get("layer_types"):
        return set(raw["layer_types"]) != {"full_attention"}
    first = 0 if raw["model_type"] == "qwen3_moe" else raw.get("max_window_layers", 0)
    used = raw.get("use_sliding_window", True) and first < raw["num_hidden_layers"]
    return bool(used and raw.get("sliding_window"))


def _completed(raw: dict[str, Any]) -> dict[str, Any]:
    """Checked, and with the sizes that follow from others."""
    raw = dict(raw)
    for name in (*_SIZES, "num_key_value_heads", "head_dim"):
        if raw.get(name) is None and name not in _SIZES:
            heads = raw["num_attention_heads"]
            raw[name] = raw["hidden_size"] // heads if name == "head_dim" else heads
        if type(raw[name]) is not int or raw[name] < 1:
            raise ValueError(f"{name} must be a positive integer, not {raw[name]!r}")
    for name in filter(raw.__contains__, ("rms_norm_eps", "initializer_range", "router_aux_loss_coef")):
        if type(raw[name]) not in (int, float) or not 0 <= raw[name] < math.inf:
            raise ValueError(f"{name} must be a number that is not negative, not {raw[name]!r}")
    for name in ("tie_word_embeddings", "attention_bias", "mlp_bias", "norm_topk_prob", "output_router_logits"):
        if raw.get(name, False) not in (True, False):
            raise ValueError(f"{name} must be true or false, not {raw[name]!r}")
    if raw["num_attention_heads"] % raw["num_key_value_heads"]:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    if raw["head_dim"] % 2:
        raise ValueError(f"head_dim must be even, not {raw['head_dim']}")
    connections = _hyper_connections(*(raw.pop(key, None) for key in _MHC_KEYS))
    return raw | _experts(raw) | connections


def _experts(raw: dict[str, Any]) -> dict[str, Any]:
    own = {name: raw[name] for name in FAMILIES[raw["model_type"]].defaults}
    if "num_experts_per_tok" not in own:
        return {}
    count = "num_experts" if "num_experts" in own else "num_local_experts"
    most = {count: MAX_EXPERTS, "num_experts_per_tok": own[count], "moe_intermediate_size": 0, "decoder_sparse_step": 0}
    for name in filter(own.__contains__, most):
        if type(own[name]) is not int or not 1 <= own[name] <= (most[name] or math.inf):
            limit = f" of at most {most[name]}" if most[name] else ""
            raise ValueError(f"{name} must be a positive integer{limit}, not {own[name]!r}")
    for name in filter(own.__contains__, MULTIPLIERS):
        if type(own[name]) not in (int, float) or not 0 < own[name] < math.inf:
            raise ValueError(f"{name} must be a positive number, not {own[name]!r}")
    dense = own.get("mlp_only_layers") or []
    if not isinstance(dense, list | tuple) or not all(type(number) is int for number in dense):
        raise ValueError(f"mlp_only_layers must be a list of layer numbers, not {dense!r}")
    return {"mlp_only_layers": list(dense)} if "mlp_only_layers" in own else {}


def _hyper_connections(streams: Any, iterations: Any) -> dict[str, int]:
    if streams is None:
        if iterations is not None:
            raise ValueError("hc_sinkhorn_iters needs hc_streams")
        return {}
    if type(streams) is not int or not 1 <= streams <= MAX_STREAMS:
        raise ValueError(f"hc_streams must be an integer from 1 to {MAX_STREAMS}, not {streams!r}")
    iterations = MHCSettings().tmax if iterations is None else iterations
    if type(iterations) is not int or iterations < 1:
        raise ValueError(f"hc_sinkhorn_iters must be an integer of at least 1, not {iterations!r}")
    return {"hc_streams": streams, "hc_sinkhorn_iters": iterations}
