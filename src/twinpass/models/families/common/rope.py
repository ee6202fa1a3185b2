"""RoPE in a config: its two spellings, its frequencies, and the context that it allows."""

from typing import Any

import torch
from torch import Tensor

from .defaults import Config, Entries

ROPE_TABLE_NAMES = ("rope_scaling", "rope_parameters")  # for the same table; transformers prefers the first


def override_rope(entries: Entries, overrides: Entries) -> dict[str, Any] | None:
    """Return the RoPE table that results from a file's entries and a user's overrides, or None if neither has one.

    Either spelling may override the other, and a new scaling keeps the file's base.
    """
    table = _rope_table(entries)
    if any(name in overrides for name in ROPE_TABLE_NAMES):
        base = {"rope_theta": table["rope_theta"]} if "rope_theta" in table else {}
        table = base | _rope_table(overrides)
    if "rope_theta" in overrides:
        table["rope_theta"] = overrides["rope_theta"]
    return table or None


def rope_frequencies(config: Config) -> tuple[Tensor, float]:
    """Return the inverse frequencies `[head_dim / 2]`, on the CPU, and the gain on cos and sin."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    table = config.rope_parameters
    with torch.device("cpu"):
        if table["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[table["rope_type"]](config)
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        return 1.0 / table["rope_theta"] ** exponents, 1.0


def rope_context_length(config: Config) -> int:
    """Return the context's length. Linear and YaRN configs often state the length from before their scaling."""
    table = config.rope_parameters
    stated_length = config.max_position_embeddings
    if table["rope_type"] not in ("linear", "yarn"):
        return stated_length
    original_length = table.get("original_max_position_embeddings", stated_length)
    return max(stated_length, int(original_length * (table["factor"] or 1)))


def _rope_table(entries: Entries) -> dict[str, Any]:
    """Return a copy of the RoPE table under either of its names, which is empty if there is none."""
    for name in ROPE_TABLE_NAMES:
        if entries.get(name):
            return dict(entries[name])
    return {}
