"""A config's `layer_types`, which says whether each layer attends to everything, to a window, or is recurrent."""

from typing import Any

from .defaults import Config, Entries

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"

_OLD_NAMES = {"attention": FULL_ATTENTION}
_LISTS_BY_LAYER = ("layer_types", "no_rope_layers")
# transformers' classes derive `layer_types` from these, so the file's list follows from their old values.
_DECIDE_LAYER_TYPES = {
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "full_attention_interval",
}


def override_layer_lists(entries: Entries, overrides: Entries) -> Entries:
    """Return a file's entries with a user's overrides, and with each list by layer made to fit them.

    With fewer layers a list is cut, and with more its pattern goes on.
    """
    merged = entries | overrides
    if "layer_types" not in overrides and _changes_layer_types(entries, merged):
        merged.pop("layer_types", None)
    if "no_rope_layer_interval" in overrides and "no_rope_layers" not in overrides:
        merged["no_rope_layers"] = None

    num_layers = merged["num_hidden_layers"]
    for name in _LISTS_BY_LAYER:
        values = merged.get(name)
        if values is None:
            continue
        if not isinstance(values, list | tuple):
            raise ValueError(f"{name} must be a list with an entry for each layer, not {values!r}")
        if values and "num_hidden_layers" in overrides and name not in overrides and type(num_layers) is int:
            pattern = _shortest_pattern(list(values))
            values = [pattern[layer % len(pattern)] for layer in range(num_layers)]
        merged[name] = [_OLD_NAMES.get(value, value) for value in values]
    return merged


def check_layer_count(entries: Entries) -> None:
    """Refuse a `layer_types` that has not one entry for each layer."""
    layer_types = entries.get("layer_types")
    if layer_types is not None and len(layer_types) != entries["num_hidden_layers"]:
        raise ValueError(
            f"layer_types has {len(layer_types)} entries, but num_hidden_layers is {entries['num_hidden_layers']}"
        )


def refuse_windows_by_layer(config: Config) -> None:
    """Refuse a `layer_types` that takes the window from some layers, in a family for which transformers ignores it."""
    if config.sliding_window and FULL_ATTENTION in (getattr(config, "layer_types", None) or ()):
        raise ValueError(
            f"layer_types is not supported with a sliding_window, which a {config.model_type} model has in every layer"
        )


def _changes_layer_types(before: Entries, after: Entries) -> bool:
    """Return whether overrides change which layers have a window or are recurrent. A window's size does not."""
    deciding = set(_DECIDE_LAYER_TYPES)
    if after.get("use_sliding_window"):
        if bool(before.get("sliding_window")) != bool(after.get("sliding_window")):
            return True
        deciding |= {"no_rope_layers", "no_rope_layer_interval"}  # SmolLM3's windows are in the layers without RoPE
    return any(before.get(name) != after.get(name) for name in deciding)


def _shortest_pattern(values: list[Any]) -> list[Any]:
    """Return the shortest start of a list that gives the whole of it when repeated."""
    period = next(period for period in range(1, len(values) + 1) if values[period:] == values[: len(values) - period])
    return values[:period]
