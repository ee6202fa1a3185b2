"""Reading, comparing and writing a model's config. What a config may say is for its family to decide."""

import copy
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .checkpoint.names import MODEL_CONFIG, QUANTIZATION_CONFIG
from .checkpoint.small_files import read_json, write_json
from .families import FAMILIES, Config, Wrapper, all_wrappers, family_of, infer_pth_config
from .families.common import FULL_ATTENTION, MHC_SUFFIX, SLIDING_ATTENTION, UNLIMITED_CONTEXT
from .families.common.rope import (
    LOCAL_BASE,
    USE_LONG_FACTOR,
    explaining_missing_rope_entries,
    has_short_factor,
    is_by_layer_type,
)
from .quantization.methods import file_format_of, with_quantization_config

__all__ = [
    "UNLIMITED_CONTEXT",
    "check_lengths",
    "config_differences",
    "context_length",
    "context_remedy",
    "find_wrapper_of",
    "read_config",
    "transformers_has_model_type",
    "write_config",
]
# Arguments of transformers' `from_pretrained`, which come here as overrides, and what `load_model` takes for each.
_OUR_ARGUMENTS = {
    "attn_implementation": "backend=",
    "device_map": "device=",
    "experts_implementation": "backend=",
    "load_in_4bit": "quantization='nf4'",
}


def read_config(file: Path, overrides: dict[str, Any]) -> Config:
    """Read a `config.json`, or infer a config from a `.pth` file, and replace the entries in `overrides`.

    The result is an instance of transformers' class for the model type, where it has one. Of a multimodal checkpoint it
    is the text model's config.
    """
    from .config_class import instantiate

    entries = (
        infer_pth_config(file) if file.suffix == ".pth" else with_quantization_config(read_json(file), file.parent)
    )
    if wrapper := find_wrapper_of(entries):
        overrides = wrapper.text_overrides(overrides)
        try:
            entries = wrapper.text_entries(entries)
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
    model_type = entries.get("model_type")
    if entries.get("hc_streams") and isinstance(model_type, str):
        model_type = model_type.removesuffix(MHC_SUFFIX)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise _unknown_type_error(model_type, file)
    family = FAMILIES[model_type]
    entries = dict(family.defaults) | _respelt(entries, model_type) | {"model_type": model_type}

    overridable = {*entries, *family.features.optional_entries()} - {"model_type"}
    if unknown := sorted(overrides.keys() - overridable):
        hints = "".join(
            f"; in place of {name}, give {_OUR_ARGUMENTS[name]}" for name in unknown if name in _OUR_ARGUMENTS
        )
        raise ValueError(f"unknown config override {', '.join(unknown)} for a {model_type} model{hints}")
    try:
        entries = family.complete_config(entries, overrides, file)
        file_format_of(entries.get(QUANTIZATION_CONFIG))  # refuses a scheme before its weights are downloaded
        with explaining_missing_rope_entries():
            config = instantiate(_config_class(entries["model_type"]), entries)
        family.check_config(config)
    except KeyError as error:
        raise ValueError(f"{file}: the config has no entry {error.args[0]}") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{file}: {' '.join(str(error).split())}") from error
    if wrapper is not None and not config.architectures:  # other tools need it in a text model that is saved alone
        config.architectures = [type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM"]
    return config


def find_wrapper_of(entries: Mapping[str, Any]) -> Wrapper | None:
    """Return the multimodal wrapper that a config file describes, or None if it describes a text model."""
    model_type = entries.get("model_type")
    if not isinstance(model_type, str) or model_type in FAMILIES:
        return None
    return all_wrappers().get(model_type.removesuffix(MHC_SUFFIX))


def write_config(config: Config, folder: str | Path, **changes: Any) -> None:
    """Write `config.json` into a folder, with the entries in `changes` replaced.

    transformers' class for the family would refuse to save some configs that twinpass runs, and would write its own
    `model_type` whatever the config's is. So the file is written through a generic config. It also gets the names that
    transformers 4 reads, which would otherwise take its defaults for RoPE without a word.
    """
    from .config_class import GenericConfig

    entries = _entries(config) | changes
    if set(entries.get("layer_types") or ()) == {FULL_ATTENTION}:
        entries["layer_types"] = [FULL_ATTENTION] * entries["num_hidden_layers"]
    elif entries.get("layer_types"):  # a user who removes the last layers does not know to shorten this list
        entries["layer_types"] = entries["layer_types"][: entries["num_hidden_layers"]]
    # The generic class knows neither a table for each type of layer nor the entries that a family adds to a table.
    rope = {"rope_parameters": entries.pop("rope_parameters")} if entries.get("rope_parameters") else {}
    GenericConfig(**entries).save_pretrained(folder)
    file = Path(folder, MODEL_CONFIG)
    written = read_json(file) | rope
    write_json(file, written | _older_spellings(written))


def context_length(config: Config) -> int:
    """Return the most tokens that a sequence may have. That is `UNLIMITED_CONTEXT` for a model with no positions."""
    return family_of(config).context_length(config)


def context_remedy(config: Config) -> str:
    """Say how a user who needs a longer context gets it."""
    if has_short_factor(config):
        return f"take LongRoPE's long factors, and with them the whole context, by the override {USE_LONG_FACTOR}=True"
    return "extend the context with config_overrides={'max_position_embeddings': ...}"


def check_lengths(config: Config, lengths: Iterable[int]) -> None:
    """Refuse a sequence for which transformers would take other RoPE frequencies than this model has."""
    if has_short_factor(config) and (longest := max(lengths, default=0)) > context_length(config):
        raise ValueError(
            f"a sequence of {longest} tokens exceeds the context of {context_length(config)}; {context_remedy(config)}"
        )


def transformers_has_model_type(config: Config) -> bool:
    """Return whether transformers has models of this config's type."""
    from .config_class import GenericConfig

    return _config_class(config.model_type) is not GenericConfig


def config_differences(stored: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each entry in which `config` differs from an earlier one.

    `stored` is the earlier config's `to_dict()` after a round trip through JSON. An entry that only one of the two has
    is no difference, and neither is another spelling of the same thing, such as a window that no layer uses.
    """
    earlier = _respelt(stored, config.model_type)
    current = _as_json(_entries(config))
    del current["transformers_version"]
    changed = [name for name in earlier if name in current and earlier[name] != current[name]]
    if changed and "model_type" not in changed:
        normalised = earlier | _normalised(earlier, type(config))
        changed = [name for name in changed if normalised[name] != current[name]]
    return {name: (earlier[name], current[name]) for name in changed}


def _unknown_type_error(model_type: object, file: Path) -> ValueError:
    wrappers = sorted(all_wrappers())
    return ValueError(
        f"model_type {model_type!r} in {file} is not supported; twinpass runs {', '.join(FAMILIES)}, and the text "
        f"model inside {', '.join(wrappers)}. A new family is one file: see 'A family' in docs/extending.md, in "
        "twinpass's repository"
    )


def _older_spellings(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dtype and the RoPE parameters under the names that they have in transformers 4."""
    older = {"torch_dtype": entries["dtype"]} if entries.get("dtype") else {}
    rope = dict(entries.get("rope_parameters") or {})
    if is_by_layer_type(rope):
        older[LOCAL_BASE] = rope[SLIDING_ATTENTION]["rope_theta"]
        rope = dict(rope[FULL_ATTENTION])
    if rope:
        older["rope_theta"] = rope.pop("rope_theta")
        if rope.get("partial_rotary_factor") is not None:
            older["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if rope.get("rope_type", "default") != "default":
            older["rope_scaling"] = rope
    return older


def _config_class(model_type: str) -> Any:
    """Return the class of which the configs of this type are instances."""
    from .config_class import GenericConfig, find_config_class

    return find_config_class(model_type) if FAMILIES[model_type].in_transformers else GenericConfig


def _entries(config: Config) -> dict[str, Any]:
    """Return a copy of the config's entries, under the names that its family uses."""
    return _respelt(config.to_dict(), config.model_type)


def _respelt(entries: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """Where transformers has two names for an entry, such as the number of experts, use the one in the defaults."""
    defaults = FAMILIES[model_type].defaults
    respelt = dict(entries)
    for pair in _config_class(model_type).attribute_map.items():
        for name, other_name in (pair, pair[::-1]):
            if name in defaults and other_name not in defaults and other_name in respelt:
                respelt[name] = respelt.pop(other_name)
    return respelt


def _normalised(entries: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """Return the entries with the values that the class gives them, or none if it cannot read them."""
    from .config_class import instantiate

    try:
        return _as_json(instantiate(config_class, copy.deepcopy(entries)).to_dict())
    except Exception:  # transformers' checks raise no common class
        return {}


def _as_json(entries: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the entries as JSON stores them, with strings for keys and lists for tuples."""
    return json.loads(json.dumps(entries))
