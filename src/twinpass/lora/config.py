"""PEFT's `adapter_config.json`: which weights it names, at which rank and scale, and which of its features we lack."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..models.checkpoint.names import ADAPTER_CONFIG
from ..models.checkpoint.small_files import read_json

CONFIG_NAME = ADAPTER_CONFIG

# PEFT's keys that do not change what a saved adapter computes.
_IGNORED_KEYS = {
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "task_type",
}
# PEFT's keys of which we support only some values.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initialisations, such as PiSSA, change the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# What error messages call some of the features that we lack.
_FEATURE_NAMES = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "aLoRA"}

# A regular expression for whole names, or a list of endings of names. None selects nothing.
NameSelector = str | Sequence[str] | None


@dataclass
class AdapterConfig:
    """The part of PEFT's `LoraConfig` that we implement. The fields have PEFT's names, defaults and meanings.

    The keys of `rank_pattern` and `alpha_pattern` are regular expressions for the endings of names. Their values take
    the place of `r` and `lora_alpha` for those weights.
    """

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    target_modules: NameSelector = None
    target_parameters: NameSelector = None
    exclude_modules: NameSelector = None
    layers_to_transform: int | Sequence[int] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model

    def __post_init__(self) -> None:
        self._check_numbers()
        for name in ("base_model_name_or_path", "revision"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {getattr(self, name)!r}")
        for selector in (self.target_modules, self.target_parameters, self.exclude_modules):
            _check_selector(selector)
        self._layer_numbers = _layer_numbers(self.layers_to_transform)
        patterns = (*self.rank_pattern, *self.alpha_pattern)
        self._compiled_patterns = {pattern: _compile(rf"(.*\.)?({pattern})") for pattern in patterns}

    def _check_numbers(self) -> None:
        """Raise unless the ranks, the alphas, the dropout and `use_rslora` are valid."""
        for name, overrides in (("rank_pattern", self.rank_pattern), ("alpha_pattern", self.alpha_pattern)):
            if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
                raise ValueError(f"{name} must be a dict from names to numbers, not {overrides!r}")
        for rank in (self.r, *self.rank_pattern.values()):
            if type(rank) is not int or rank < 1:
                raise ValueError(f"a rank must be an integer of at least 1, not {rank!r}")
        for alpha in (self.lora_alpha, *self.alpha_pattern.values()):
            if type(alpha) not in (int, float) or not math.isfinite(alpha):
                raise ValueError(f"an alpha must be a finite number, not {alpha!r}")
        if type(self.lora_dropout) not in (int, float) or not 0 <= self.lora_dropout < 1:
            raise ValueError(f"the dropout must be at least 0 and below 1, not {self.lora_dropout!r}")
        if self.use_rslora not in (True, False):
            raise ValueError(f"use_rslora must be true or false, not {self.use_rslora!r}")

    @classmethod
    def read(cls, folder: Path) -> "AdapterConfig":
        """Read the config in an adapter's folder. Raise if it turns on a feature that we lack or do not know."""
        stored = read_json(folder / CONFIG_NAME)
        field_names = {config_field.name for config_field in fields(cls)}
        try:
            for key, value in stored.items():
                if key not in field_names:
                    _check_supported(key, value)
            return cls(**{key: value for key, value in stored.items() if key in field_names and value is not None})
        except ValueError as error:
            raise ValueError(f"{folder / CONFIG_NAME}: {error}") from None

    def targets_module(self, name: str) -> bool:
        """Return whether PEFT would adapt the module of this name, by the rules for modules alone."""
        if matches(self.exclude_modules, name):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules.lower() == "all-linear" or matches(self.target_modules, name)
        if self.target_modules and name in self.target_modules:
            return True  # A whole name in the list counts whatever its layer.
        layer_number = next((part for part in name.split(".") if part.isdigit()), None)
        if self._layer_numbers and layer_number not in self._layer_numbers:
            return False
        return matches(self.target_modules, name)

    def rank_and_scale(self, aliases: Sequence[str]) -> tuple[int, float]:
        """Return the rank and the scale of the weight that goes by these names. The first pattern that matches wins."""
        ranks = (rank for pattern, rank in self.rank_pattern.items() if self.pattern_matches(pattern, aliases))
        alphas = (alpha for pattern, alpha in self.alpha_pattern.items() if self.pattern_matches(pattern, aliases))
        rank = next(ranks, self.r)
        alpha = next(alphas, self.lora_alpha)
        divisor = math.sqrt(rank) if self.use_rslora else rank
        return rank, alpha / divisor

    def pattern_matches(self, pattern: str, aliases: Sequence[str]) -> bool:
        """Return whether a key of `rank_pattern` or `alpha_pattern` matches the ending of any of these names."""
        return any(self._compiled_patterns[pattern].fullmatch(alias) for alias in aliases)


def matches(selector: NameSelector, name: str) -> bool:
    """Return whether a string matches the whole name as a regular expression, or an entry of a list ends the name.

    An ending is made of whole parts between dots, so `up_proj` does not match `gate_up_proj`.
    """
    if isinstance(selector, str):
        return bool(re.fullmatch(selector, name))
    endings = tuple(f".{ending}" for ending in selector or ())
    return f".{name}".endswith(endings)


def _check_supported(key: str, value: Any) -> None:
    """Raise if a key of PEFT's config for which `AdapterConfig` has no field asks for something that we lack."""
    if key in _IGNORED_KEYS:
        return
    # A key that is in neither table stands for a feature that we lack, which is harmless while it is off.
    is_supported = value in _SUPPORTED_VALUES[key] if key in _SUPPORTED_VALUES else not value
    if not is_supported:
        feature = f"{_FEATURE_NAMES[key]} ({key})" if key in _FEATURE_NAMES else f"{key}={value!r}"
        raise ValueError(f"{feature} is not supported; merge this adapter into its model with PEFT")


def _check_selector(selector: Any) -> None:
    """Raise unless this is a valid regular expression, a list of strings, or empty."""
    if isinstance(selector, str):
        _compile(selector)
    elif selector and not (isinstance(selector, list | tuple) and all(isinstance(entry, str) for entry in selector)):
        raise ValueError(f"targets must be a list of names or a regular expression, not {selector!r}")


def _layer_numbers(layers: Any) -> set[str]:
    """Return the numbers in `layers_to_transform` as they appear in names. An empty set stands for all layers."""
    if isinstance(layers, int):
        layers = [layers]
    if not layers:
        return set()
    if not isinstance(layers, list) or not all(type(number) is int for number in layers):
        raise ValueError(f"layers_to_transform must be a list of layer numbers, not {layers!r}")
    return {str(number) for number in layers}


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
