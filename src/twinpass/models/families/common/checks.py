"""Checks of a config's entries, and the sizes of a transformer that follow from others.

Types are compared exactly, since `True` would pass for an integer.
"""

import math

from ....ops.mhc.arguments import MAX_STREAMS, MHCSettings
from ....ops.moe.arguments import MAX_EXPERTS
from .defaults import Entries
from .layer_types import check_layer_count
from .rope import USE_LONG_FACTOR

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
_OPTIONAL_NUMBERS = ("rms_norm_eps", "initializer_range", "router_aux_loss_coef")
_OPTIONAL_FLAGS = (
    "tie_word_embeddings",
    "attention_bias",
    "mlp_bias",
    "norm_topk_prob",
    "output_router_logits",
    USE_LONG_FACTOR,
)


def check_positive_integers(entries: Entries, *names: str, at_most: int | None = None) -> None:
    """Refuse a named entry that is not a positive integer, or that exceeds `at_most`."""
    for name in names:
        value = entries[name]
        if type(value) is not int or value < 1 or (at_most is not None and value > at_most):
            limit = "" if at_most is None else f" of at most {at_most}"
            raise ValueError(f"{name} must be a positive integer{limit}, not {value!r}")


def check_positive_numbers(entries: Entries, *names: str) -> None:
    """Refuse a named entry that is not a finite number above 0."""
    for name in names:
        if type(entries[name]) not in (int, float) or not 0 < entries[name] < math.inf:
            raise ValueError(f"{name} must be a positive number, not {entries[name]!r}")


def check_non_negative_numbers(entries: Entries, *names: str) -> None:
    """Refuse a named entry that is not a finite number of at least 0."""
    for name in names:
        if type(entries[name]) not in (int, float) or not 0 <= entries[name] < math.inf:
            raise ValueError(f"{name} must be a number that is not negative, not {entries[name]!r}")


def check_flags(entries: Entries, *names: str) -> None:
    """Refuse a named entry that is neither true nor false."""
    for name in names:
        if entries[name] not in (True, False):
            raise ValueError(f"{name} must be true or false, not {entries[name]!r}")


def check_expert_counts(entries: Entries, count_name: str) -> None:
    """Check the number of experts, which is the entry `count_name`, and how many of them each token takes."""
    check_positive_integers(entries, count_name, at_most=MAX_EXPERTS)
    check_positive_integers(entries, "num_experts_per_tok", at_most=entries[count_name])


def complete_transformer(entries: Entries) -> Entries:
    """Check the entries that transformers' decoders share, and return them with the heads' number and size set."""
    entries = dict(entries)
    check_positive_integers(entries, *_SIZES)
    if "intermediate_size" in entries:  # a family with experts in every layer has none
        check_positive_integers(entries, "intermediate_size")
    check_layer_count(entries)
    if entries.get("num_key_value_heads") is None:
        entries["num_key_value_heads"] = entries["num_attention_heads"]
    if entries.get("head_dim") is None:
        entries["head_dim"] = entries["hidden_size"] // entries["num_attention_heads"]
    check_positive_integers(entries, "num_key_value_heads", "head_dim")
    check_non_negative_numbers(entries, *(name for name in _OPTIONAL_NUMBERS if name in entries))
    check_flags(entries, *(name for name in _OPTIONAL_FLAGS if name in entries))
    if entries["num_attention_heads"] % entries["num_key_value_heads"]:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    if entries["head_dim"] % 2:
        raise ValueError(f"head_dim must be even, not {entries['head_dim']}")
    return entries


def complete_hyper_connections(entries: Entries) -> Entries:
    """Check the two entries of hyper-connections. The result has both, or for a model without them, neither."""
    entries = dict(entries)
    streams = entries.pop("hc_streams", None)
    iterations = entries.pop("hc_sinkhorn_iters", None)
    if streams is None:
        if iterations is not None:
            raise ValueError("hc_sinkhorn_iters needs hc_streams")
        return entries
    if type(streams) is not int or not 1 <= streams <= MAX_STREAMS:
        raise ValueError(f"hc_streams must be an integer from 1 to {MAX_STREAMS}, not {streams!r}")
    if iterations is None:
        iterations = MHCSettings().tmax
    if type(iterations) is not int or iterations < 1:
        raise ValueError(f"hc_sinkhorn_iters must be an integer of at least 1, not {iterations!r}")
    return entries | {"hc_streams": streams, "hc_sinkhorn_iters": iterations}
