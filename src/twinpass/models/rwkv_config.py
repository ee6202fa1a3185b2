"""The config of RWKV-7 and RWKV-X, in flash-linear-attention's keys and a few more."""

import math
from typing import Any

from ..ops.wkv7 import check_head_size

RANKS = ("decay_low_rank_dim", "a_low_rank_dim", "v_low_rank_dim", "gate_low_rank_dim")
CHUNKING = {"moba_chunk_size": 2048, "moba_past_chunks": 2}  # those of RWKV-X 3.6B
DEFAULTS: dict[str, Any] = {
    **{"vocab_size": 32000, "hidden_size": 2048, "num_hidden_layers": 24, "head_dim": 64, "num_heads": None},
    **{"hidden_ratio": 4, "intermediate_size": None, **dict(zip(RANKS, (64, 64, 16, 128), strict=True))},
    **{"hidden_act": "sqrelu", "norm_first": True, "norm_bias": True, "norm_eps": 1e-5, "group_norm_eps": None},
    **{"tie_word_embeddings": False, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0},
    **{"moba_layers": [], "moba_intermediate_size": None, **CHUNKING, "rwkv_init": "authors"},
}


def interleave(rwkv_blocks: int, attention_blocks: int) -> list[int]:
    """The authors' places: one attention block after every `L // A` RWKV blocks."""
    if not 0 <= attention_blocks <= rwkv_blocks:
        raise ValueError(f"moba_layers as a number must be from 0 to the {rwkv_blocks} RWKV blocks; give a list")
    return [(j + 1) * (rwkv_blocks // attention_blocks) + j for j in range(attention_blocks)]


def completed(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Checked, and with the sizes that follow from others. `moba_layers` as an override adds blocks to an RWKV-7."""
    if overrides.keys() & {"hidden_size", "head_dim"}:
        raw = raw | {"num_heads": None, "value_dim": None}
    expands = "moba_layers" in overrides and "num_hidden_layers" not in overrides and not raw["moba_layers"]
    raw = raw | overrides
    _refuse_features(raw)
    _positive(raw, "vocab_size", "hidden_size", "num_hidden_layers", "moba_chunk_size", *RANKS)
    hidden = raw["hidden_size"]
    if raw["head_dim"] is None:
        _positive(raw, "num_heads")
        raw["head_dim"] = hidden // raw["num_heads"]
    _positive(raw, "head_dim")
    check_head_size(raw["head_dim"])
    if hidden % raw["head_dim"]:
        raise ValueError(f"head_dim {raw['head_dim']} must divide hidden_size {hidden}")
    raw["num_heads"] = hidden // raw["head_dim"]  # flash-linear-attention also goes by head_dim if both are given
    if raw["intermediate_size"] is None:
        raw["intermediate_size"] = 32 * math.ceil(int(hidden * (raw["hidden_ratio"] or 4)) / 32)
    if raw["moba_intermediate_size"] is None:
        raw["moba_intermediate_size"] = raw["intermediate_size"]
    _positive(raw, "intermediate_size", "moba_intermediate_size")
    if type(raw["moba_past_chunks"]) is not int or raw["moba_past_chunks"] < 0:
        raise ValueError(f"moba_past_chunks must be an integer of at least 0, not {raw['moba_past_chunks']!r}")
    for name in ("norm_eps", "group_norm_eps"):
        raw[name] = raw["head_dim"] * raw["norm_eps"] if raw[name] is None and name != "norm_eps" else raw[name]
        if type(raw[name]) not in (int, float) or not 0 <= raw[name] < math.inf:
            raise ValueError(f"{name} must be a number that is not negative, not {raw[name]!r}")
    for name in ("norm_first", "norm_bias", "tie_word_embeddings"):
        if raw[name] not in (True, False):
            raise ValueError(f"{name} must be true or false, not {raw[name]!r}")
    raw["num_hidden_layers"], raw["moba_layers"] = _stack(raw["num_hidden_layers"], raw["moba_layers"], expands)
    raw.pop("value_dim", None)
    raw.pop("auto_map", None)  # it names code that is not copied with the model
    return raw | {"model_type": "rwkv_x" if raw["moba_layers"] else "rwkv7", "architectures": None}


def _stack(layers: int, places: Any, expands: bool) -> tuple[int, list[int]]:
    if type(places) is int:
        places = interleave(layers if expands else layers - places, places)
    if not isinstance(places, list | tuple) or not all(type(place) is int for place in places):
        raise ValueError(f"moba_layers must be a number of blocks or a list of layer numbers, not {places!r}")
    layers += len(places) * expands
    if not len(set(places)) == len(places) < layers or not all(0 <= place < layers for place in places):
        raise ValueError(f"moba_layers must be distinct numbers below {layers} that leave an RWKV block, not {places}")
    return layers, sorted(places)


def _positive(raw: dict[str, Any], *names: str) -> None:
    for name in names:
        if type(raw[name]) is not int or raw[name] < 1:
            raise ValueError(f"{name} must be a positive integer, not {raw[name]!r}")


def _refuse_features(raw: dict[str, Any]) -> None:
    if raw["hidden_act"] != "sqrelu":
        raise ValueError(f"hidden_act {raw['hidden_act']!r} is not supported for RWKV; twinpass has sqrelu")
    if raw["rwkv_init"] not in ("authors", "random"):
        raise ValueError(f"rwkv_init must be 'authors' or 'random', not {raw['rwkv_init']!r}")
    for feature in ("attn", "quantization_config", "hc_streams"):
        if raw.get(feature):
            raise ValueError(f"{feature} is not supported for RWKV")
    widths = raw.get("value_dim") or []
    if any(width != raw["hidden_size"] for width in (widths if isinstance(widths, list) else [widths])):
        raise ValueError("a value_dim other than hidden_size is not supported")
