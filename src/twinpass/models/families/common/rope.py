"""RoPE in a config: its spellings, its frequencies, and the context that it allows.

A config has one table of RoPE's parameters or, in a family with `rope_by_layer_type`, one for each type of layer.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ....layers.rotary import Rope
from .defaults import Config, Entries
from .layer_types import FULL_ATTENTION, SLIDING_ATTENTION

RopeTable = dict[str, Any]

ROPE_TABLE_NAMES = ("rope_scaling", "rope_parameters")  # for the same table; transformers prefers the first
# LongRoPE has one set of frequencies for its original context and another for more. This entry chooses the second.
USE_LONG_FACTOR = "use_long_factor"
LOCAL_BASE = "rope_local_base_freq"  # transformers 4's name for the base of the layers with a window

_KEPT_UNDER_NEW_SCALING = ("rope_theta", "partial_rotary_factor")


class RotaryEmbeddings(nn.ModuleDict):
    """A `RotaryEmbedding` for each type of layer."""

    def forward(self, x: Tensor, positions: Tensor) -> dict[str, Rope]:
        """Return the `Rope` of `positions[T]` for each type of layer."""
        return {layer_type: embedding(x, positions) for layer_type, embedding in self.items()}


def override_rope(entries: Entries, overrides: Entries) -> RopeTable | None:
    """Return the RoPE table that results from a file's entries and a user's overrides, or None if neither has one.

    Either spelling may override the other, and a new scaling keeps the file's base and its share of each head.
    """
    table = _stated_table(entries)
    if any(name in overrides for name in ROPE_TABLE_NAMES):
        table = {name: table[name] for name in _KEPT_UNDER_NEW_SCALING if name in table} | _stated_table(overrides)
    table |= {name: overrides[name] for name in _KEPT_UNDER_NEW_SCALING if name in overrides}
    if table.get("rope_type", table.get("type")) == "su":  # the first Phi-3 configs
        table["rope_type"] = "longrope"
    return table or None


def override_rope_by_layer_type(entries: Entries, overrides: Entries) -> dict[str, RopeTable]:
    """Do what `override_rope` does for each type of layer. A single table is that of the layers without a window."""
    tables = {}
    for layer_type in (FULL_ATTENTION, SLIDING_ATTENTION):
        table = override_rope(_of_layer_type(entries, layer_type), _of_layer_type(overrides, layer_type))
        tables[layer_type] = table or {"rope_type": "default"}
    return tables


def rope_tables(rope_parameters: RopeTable | None) -> list[RopeTable]:
    """Return the one table of a config's `rope_parameters`, or those of all its types of layer."""
    if is_by_layer_type(rope_parameters):
        return [table for table in (rope_parameters or {}).values() if isinstance(table, dict)]
    return [rope_parameters or {}]


def is_by_layer_type(rope_parameters: RopeTable | None) -> bool:
    """Return whether `rope_parameters` has a table for each type of layer."""
    return any(layer_type in (rope_parameters or {}) for layer_type in (FULL_ATTENTION, SLIDING_ATTENTION))


@contextmanager
def explaining_missing_rope_entries() -> Iterator[None]:
    """Turn the `KeyError` of code that reads a RoPE table into a `ValueError` that names the entry."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"the RoPE parameters are incomplete: {error.args[0]}") from error


@explaining_missing_rope_entries()
def rope_frequencies(config: Config, layer_type: str | None = None) -> tuple[Tensor, float]:
    """Return the inverse frequencies `[rotated channels / 2]`, on the CPU, and the gain on cos and sin.

    `layer_type` chooses among the tables of a family with `rope_by_layer_type`.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    table = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
    share = table.get("partial_rotary_factor") or 1
    channels = int(config.head_dim * share)
    if not 0 < channels <= config.head_dim or channels % 2:
        raise ValueError(
            f"partial_rotary_factor {share} must give an even number of a head's {config.head_dim} channels"
        )
    options: dict[str, Any] = {} if layer_type is None else {"layer_type": layer_type}
    if table["rope_type"] == "longrope":
        _check_longrope_factors(table, channels // 2)
        options["seq_len"] = rope_context_length(config)
    with torch.device("cpu"):
        if table["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[table["rope_type"]](config, **options)
        exponents = torch.arange(0, channels, 2, dtype=torch.float32) / channels
        return 1.0 / table["rope_theta"] ** exponents, 1.0


def rope_context_length(config: Config) -> int:
    """Return the context's length. Linear and YaRN configs often state the length from before their scaling."""
    stated_length = config.max_position_embeddings
    table = config.rope_parameters
    if is_by_layer_type(table):
        table = table[FULL_ATTENTION]
        if "original_max_position_embeddings" not in table:  # these families state the length after a linear scaling
            return stated_length
    original_length = table.get("original_max_position_embeddings", stated_length)
    if has_short_factor(config):
        return min(stated_length, original_length)
    if table.get("rope_type") not in ("linear", "yarn"):
        return stated_length
    return max(stated_length, int(original_length * (table["factor"] or 1)))


def has_short_factor(config: Config) -> bool:
    """Return whether the model has LongRoPE's frequencies for its original context, which are wrong beyond it.

    transformers chooses between the two sets by the longest sequence in a batch. A token's keys would then depend on
    what follows it and on what is beside it, so here the choice is the model's.
    """
    is_longrope = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
    return is_longrope and not getattr(config, USE_LONG_FACTOR, False)


def _check_longrope_factors(table: RopeTable, count: int) -> None:
    for name in ("short_factor", "long_factor"):
        if not isinstance(table[name], list | tuple) or len(table[name]) != count:
            raise ValueError(f"LongRoPE's {name} must be a list of {count} numbers")


def _stated_table(entries: Entries) -> RopeTable:
    """Return a copy of the RoPE table under either of its names, which is empty if there is none."""
    for name in ROPE_TABLE_NAMES:
        if entries.get(name):
            return copy.deepcopy(dict(entries[name]))
    return {}


def _of_layer_type(entries: Entries, layer_type: str) -> Entries:
    """Return RoPE's entries for one type of layer, spelt as in a family with a single table."""
    tables = [entries[name] for name in reversed(ROPE_TABLE_NAMES) if name in entries]
    if layer_type == FULL_ATTENTION:
        tables = [table.get(layer_type) if is_by_layer_type(table) else table for table in tables]
    else:
        tables = [table[layer_type] for table in tables if is_by_layer_type(table) and layer_type in table]
    chosen: Entries = {}
    if tables:
        chosen["rope_parameters"] = {name: value for table in tables for name, value in (table or {}).items()}
    base_name = "rope_theta" if layer_type == FULL_ATTENTION else LOCAL_BASE
    if base_name in entries:
        chosen["rope_theta"] = entries[base_name]
    return chosen
