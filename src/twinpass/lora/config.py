"""PEFT's `adapter_config.json`: which weights it names, at which rank and scale, and what we lack."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..models.checkpoint.source import read_json

CONFIG = "adapter_config.json"
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "layers_pattern"),
}
# The other initialisations, such as PiSSA, change the base weights.
_ONLY: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_FEATURES = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "aLoRA"}

Targets = str | Sequence[str] | None


@dataclass
class Config:
    """The fields have PEFT's names, defaults and meanings."""

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    target_modules: Targets = None
    target_parameters: Targets = None
    exclude_modules: Targets = None
    layers_to_transform: int | Sequence[int] | None = None
    base_model_name_or_path: str | None = None

    def __post_init__(self) -> None:
        for name, pattern in (("rank_pattern", self.rank_pattern), ("alpha_pattern", self.alpha_pattern)):
            if not isinstance(pattern, Mapping) or not all(isinstance(key, str) for key in pattern):
                raise ValueError(f"{name} must be a dict from names to numbers, not {pattern!r}")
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
        for targets in (self.target_modules, self.target_parameters, self.exclude_modules):
            if isinstance(targets, str):
                _compiled(targets)
            elif not isinstance(targets or [], list | tuple) or not all(isinstance(t, str) for t in targets or ()):
                raise ValueError(f"targets must be a list of names or a regular expression, not {targets!r}")
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not isinstance(layers or [], list) or not all(type(number) is int for number in layers or ()):
            raise ValueError(f"layers_to_transform must be a list of layer numbers, not {layers!r}")
        self._layers = {str(number) for number in layers or ()}
        self._patterns = {key: _compiled(rf"(.*\.)?({key})") for key in (*self.rank_pattern, *self.alpha_pattern)}

    @classmethod
    def read(cls, folder: Path) -> "Config":
        raw, known = read_json(folder / CONFIG), {own.name for own in fields(cls)}
        try:
            for key, value in raw.items():
                if value not in _ONLY[key] if key in _ONLY else value and key not in known | _WITHOUT_EFFECT:
                    feature = f"{_FEATURES[key]} ({key})" if key in _FEATURES else f"{key}={value!r}"
                    raise ValueError(f"{feature} is not supported; merge this adapter into its model with PEFT")
            return cls(**{key: value for key, value in raw.items() if key in known and value is not None})
        except ValueError as error:
            raise ValueError(f"{folder / CONFIG}: {error}") from None

    def targets_module(self, name: str) -> bool:
        if matches(self.exclude_modules, name):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules.lower() == "all-linear" or matches(self.target_modules, name)
        layer = next((part for part in name.split(".") if part.isdigit()), None)
        in_layers = not self._layers or layer in self._layers or name in (self.target_modules or ())
        return in_layers and matches(self.target_modules, name)

    def rank_and_scale(self, *names: str) -> tuple[int, float]:
        """For a weight that goes by these names. The first key of a pattern that matches wins."""
        rank = next((self.rank_pattern[key] for key in self.rank_pattern if self.names(key, *names)), self.r)
        alphas = (self.alpha_pattern[key] for key in self.alpha_pattern if self.names(key, *names))
        return rank, next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def names(self, key: str, *names: str) -> bool:
        """Whether a key of a pattern matches any of the names."""
        return any(map(self._patterns[key].fullmatch, names))


def matches(targets: Targets, name: str) -> bool:
    """A string must match the whole name as a regular expression, and an entry of a list must end it."""
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, name))
    return f".{name}".endswith(tuple(f".{target}" for target in targets or ()))


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
