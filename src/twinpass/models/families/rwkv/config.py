"""The config of RWKV-7 and RWKV-X, in flash-linear-attention's entries and a few more."""

import math
from typing import Any

from ....ops.wkv7 import check_head_size
from ..common.checks import check_flags, check_non_negative_numbers, check_positive_integers
from ..common.defaults import Entries
from ..common.features import ConfigFeatures

FEATURES = ConfigFeatures(activations=("sqrelu",))
RANKS = ("decay_low_rank_dim", "a_low_rank_dim", "v_low_rank_dim", "gate_low_rank_dim")  # of the gates w, a, v and g
CHUNKING = {"moba_chunk_size": 2048, "moba_past_chunks": 2}  # as in RWKV-X 3.6B

# transformers has no class to take these from. A size of None follows from the others.
DEFAULTS: Entries = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "head_dim": 64,
    "num_heads": None,
    "hidden_ratio": 4,
    "intermediate_size": None,
    "decay_low_rank_dim": 64,
    "a_low_rank_dim": 64,
    "v_low_rank_dim": 16,
    "gate_low_rank_dim": 128,
    "hidden_act": "sqrelu",
    "norm_first": True,
    "norm_bias": True,
    "norm_eps": 1e-5,
    "group_norm_eps": None,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "moba_layers": [],
    "moba_intermediate_size": None,
    **CHUNKING,
    "rwkv_init": "authors",
}


def interleave(rwkv_blocks: int, attention_blocks: int) -> list[int]:
    """Return the layers in which the authors put attention: one after every `rwkv_blocks // attention_blocks`."""
    if not 0 <= attention_blocks <= rwkv_blocks:
        raise ValueError(f"moba_layers as a number must be from 0 to the {rwkv_blocks} RWKV blocks; give a list")
    return [(index + 1) * (rwkv_blocks // attention_blocks) + index for index in range(attention_blocks)]


def complete_config(entries: Entries, overrides: Entries) -> Entries:
    """Apply the overrides, check the entries, and add the sizes that follow from others.

    `moba_layers` as an override adds blocks to an RWKV-7, unless the number of layers is overridden too.
    """
    adds_blocks = "moba_layers" in overrides and "num_hidden_layers" not in overrides and not entries["moba_layers"]
    if "hidden_size" in overrides or "head_dim" in overrides:
        entries = entries | {"num_heads": None, "value_dim": None}  # the file's follow from the old sizes
    entries = entries | overrides

    _refuse_features(entries)
    check_positive_integers(entries, "vocab_size", "hidden_size", "num_hidden_layers", "moba_chunk_size", *RANKS)
    _complete_heads(entries)
    _complete_intermediate_sizes(entries)
    if type(entries["moba_past_chunks"]) is not int or entries["moba_past_chunks"] < 0:
        raise ValueError(f"moba_past_chunks must be an integer of at least 0, not {entries['moba_past_chunks']!r}")
    check_non_negative_numbers(entries, "norm_eps")
    if entries["group_norm_eps"] is None:
        entries["group_norm_eps"] = entries["head_dim"] * entries["norm_eps"]
    check_non_negative_numbers(entries, "group_norm_eps")
    check_flags(entries, "norm_first", "norm_bias", "tie_word_embeddings")
    entries["num_hidden_layers"], entries["moba_layers"] = _place_attention(
        entries["num_hidden_layers"], entries["moba_layers"], adds_blocks
    )

    entries.pop("value_dim", None)
    entries.pop("auto_map", None)  # it names code that is not copied with the model
    return entries | {"model_type": "rwkv_x" if entries["moba_layers"] else "rwkv7", "architectures": None}


def _refuse_features(entries: Entries) -> None:
    """Refuse, by name, what flash-linear-attention's config or a transformer's can turn on and RWKV here lacks."""
    if entries["hidden_act"] not in FEATURES.activations:
        implemented = ", ".join(FEATURES.activations)
        raise ValueError(f"hidden_act {entries['hidden_act']!r} is not supported for RWKV; twinpass has {implemented}")
    if entries["rwkv_init"] not in ("authors", "random"):
        raise ValueError(f"rwkv_init must be 'authors' or 'random', not {entries['rwkv_init']!r}")
    if entries.get("quantization_config"):
        raise ValueError("quantization_config is not supported for RWKV; load the float model with quantization=")
    for feature in ("attn", "hc_streams"):
        if entries.get(feature):
            raise ValueError(f"{feature} is not supported for RWKV")
    value_dims = entries.get("value_dim") or []  # one number, or one for each layer
    if not isinstance(value_dims, list):
        value_dims = [value_dims]
    if any(value_dim != entries["hidden_size"] for value_dim in value_dims):
        raise ValueError("a value_dim other than hidden_size is not supported")


def _complete_heads(entries: Entries) -> None:
    """Set the heads' size and number in place. If both are given the size decides, as in flash-linear-attention."""
    hidden_size = entries["hidden_size"]
    if entries["head_dim"] is None:
        check_positive_integers(entries, "num_heads")
        entries["head_dim"] = hidden_size // entries["num_heads"]
    check_positive_integers(entries, "head_dim")
    check_head_size(entries["head_dim"])
    if hidden_size % entries["head_dim"]:
        raise ValueError(f"head_dim {entries['head_dim']} must divide hidden_size {hidden_size}")
    entries["num_heads"] = hidden_size // entries["head_dim"]


def _complete_intermediate_sizes(entries: Entries) -> None:
    """Set the widths of channel mixing in place. By default they are `hidden_ratio` times the model's, rounded up."""
    if entries["intermediate_size"] is None:
        width = int(entries["hidden_size"] * (entries["hidden_ratio"] or 4))
        entries["intermediate_size"] = 32 * math.ceil(width / 32)
    if entries["moba_intermediate_size"] is None:
        entries["moba_intermediate_size"] = entries["intermediate_size"]
    check_positive_integers(entries, "intermediate_size", "moba_intermediate_size")


def _place_attention(num_layers: int, moba_layers: Any, adds_blocks: bool) -> tuple[int, list[int]]:
    """Return the number of all layers, and the sorted numbers of those that have attention.

    `moba_layers` is a count or a list. With `adds_blocks` they come on top of `num_layers`, and else are among them.
    """
    if type(moba_layers) is int:
        rwkv_blocks = num_layers if adds_blocks else num_layers - moba_layers
        moba_layers = interleave(rwkv_blocks, moba_layers)
    if not isinstance(moba_layers, list | tuple) or not all(type(layer) is int for layer in moba_layers):
        raise ValueError(f"moba_layers must be a number of blocks or a list of layer numbers, not {moba_layers!r}")
    if adds_blocks:
        num_layers += len(moba_layers)
    are_distinct = len(set(moba_layers)) == len(moba_layers)
    are_in_range = all(0 <= layer < num_layers for layer in moba_layers)
    if not (are_distinct and are_in_range and len(moba_layers) < num_layers):
        raise ValueError(
            f"moba_layers must be distinct numbers below {num_layers} that leave an RWKV block, not {moba_layers}"
        )
    return num_layers, sorted(moba_layers)
