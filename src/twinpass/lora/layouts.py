"""The names and shapes under which adapter files store their factors.

A file holds pairs of tensors, with the keys `base_model.model.<stem>.lora_A.weight` and `...lora_B.weight`. A dense
weight has one layout, and the weights of E experts have three:

| Layout     | Written by                  | Stem                          | A             | B              |
|------------|-----------------------------|-------------------------------|---------------|----------------|
| dense      | all                         | `self_attn.q_proj`            | `[r, in]`     | `[out, r]`     |
| stacked    | PEFT on transformers 5, us  | `mlp.experts`, and see below  | `[E * r, in]` | `[out, r * E]` |
| per expert | PEFT on transformers 4      | `mlp.experts.3.down_proj`     | `[r, in]`     | `[out, r]`     |
| fused      | qwen3_moe_fused             | `mlp.down_proj`               | `[E, r, in]`  | `[E, out, r]`  |

If both stacked weights are adapted, `gate_up_proj` has the stem `mlp.experts.base_layer`. Some stems of
transformers 4 have other names: `block_sparse_moe` for `mlp`, and `w1`, `w2` and `w3` for an expert's projections.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from .config import AdapterConfig, matches
from .targets import LoRATarget

KEY_PREFIX = "base_model.model."
A_SUFFIX = ".lora_A.weight"
B_SUFFIX = ".lora_B.weight"
_NUMBERED_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class StoredPair(NamedTuple):
    """Where a file stores one A and its B, and which weight of the model they adapt."""

    stem: str  # what their keys have between the prefix and the suffix
    target: LoRATarget
    layout: Literal["dense", "stacked", "per expert", "fused"]
    config_name: str  # the name by which the config's `rank_pattern` and `alpha_pattern` know the weight
    expert: int = 0  # which expert they adapt, in the layout "per expert"

    def shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes that A and B have in the file."""
        *experts, out_features, in_features = self.target.shape
        if self.layout == "fused":
            return (*experts, rank, in_features), (*experts, out_features, rank)
        stored_rank = experts[0] * rank if self.layout == "stacked" else rank
        return (stored_rank, in_features), (out_features, stored_rank)


def from_stacked(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return PEFT's stacked `a[E * r, in]` and `b[out, r * E]` as views `[E, r, in]` and `[E, out, r]`.

    The two are ordered differently: component j of expert e is row `e * r + j` of A, and column `j * E + e` of B.
    """
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def to_stacked(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return `a[E, r, in]` and `b[E, out, r]` in PEFT's stacked layout, `[E * r, in]` and `[out, r * E]`."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def stacked_stem(target: LoRATarget, both_adapted: bool) -> str:
    """Return the stem of the experts' `gate_up_proj` or `down_proj` in the stacked layout.

    PEFT wraps the experts' module once for each adapted weight, and first for `gate_up_proj`. So if both are adapted,
    that one's wrapper is the `base_layer` of the other's.
    """
    if both_adapted and target.part == "gate_up_proj":
        return f"{target.experts_name}.base_layer"
    return target.experts_name


def expected_pairs(
    targets: Mapping[str, LoRATarget], config: AdapterConfig, stored_stems: Collection[str]
) -> Iterator[StoredPair]:
    """Yield the pairs that a file with this config must hold for this model, given the stems that it does hold.

    Whether `target_modules` reached the routers and the experts depends on the library that trained the adapter. So
    they are expected only in a layout that the file uses for some layer.
    """
    stored_forms = {_without_numbers(stem) for stem in stored_stems}
    # A dense MLP has the same names as experts in the fused layout, so its stems are no sign of that layout.
    stored_expert_forms = {_without_numbers(stem) for stem in stored_stems if stem not in targets}
    for target in targets.values():
        if target.part:
            yield from _expert_pairs(target, config, stored_expert_forms)
        else:
            yield from _dense_pairs(target, config, stored_forms)


def _expert_pairs(target: LoRATarget, config: AdapterConfig, stored_forms: Collection[str]) -> Iterator[StoredPair]:
    """Yield the pairs that are expected for one projection of a layer's experts, in each of the three layouts."""
    experts_name = target.experts_name
    stacked_names = [f"{experts_name}.gate_up_proj", f"{experts_name}.down_proj"]
    adapted_names = [name for name in stacked_names if matches(config.target_parameters, name)]
    if target.name in adapted_names:
        stem = stacked_stem(target, both_adapted=len(adapted_names) == 2)
        yield StoredPair(stem, target, "stacked", config_name=target.name)

    *sublayer_path, _ = experts_name.split(".")
    stem = ".".join([*sublayer_path, target.part])
    if _without_numbers(stem) in stored_forms and config.targets_module(stem):
        yield StoredPair(stem, target, "fused", config_name=stem)

    spellings = [(experts_name, target.part)]
    if target.part in _NUMBERED_PROJECTIONS:
        spellings.append((_older_name(experts_name), _NUMBERED_PROJECTIONS[target.part]))
    for module_name, projection in spellings:
        if f"{_without_numbers(module_name)}.#.{projection}" not in stored_forms:
            continue
        for expert in range(target.shape[0]):
            stem = f"{module_name}.{expert}.{projection}"
            if config.targets_module(stem):
                yield StoredPair(stem, target, "per expert", config_name=stem, expert=expert)


def _dense_pairs(target: LoRATarget, config: AdapterConfig, stored_forms: Collection[str]) -> Iterator[StoredPair]:
    """Yield the pairs that are expected for a dense projection or a router."""
    parameter_name = f"{target.name}.weight"
    if matches(config.target_parameters, parameter_name):
        yield StoredPair(target.name, target, "dense", config_name=parameter_name)
    elif target.is_router:
        # In transformers 4, Granite's router kept its projection in a submodule named `layer`.
        for stem in dict.fromkeys((target.name, f"{target.name}.layer", _older_name(target.name))):
            if config.targets_module(stem) and _without_numbers(stem) in stored_forms:
                yield StoredPair(stem, target, "dense", config_name=stem)
    elif config.targets_module(target.name):
        yield StoredPair(target.name, target, "dense", config_name=target.name)


def _older_name(name: str) -> str:
    """Return the name of a router or of experts in the files of transformers 4 that call `mlp` `block_sparse_moe`."""
    return name.replace(".mlp.", ".block_sparse_moe.")


def _without_numbers(stem: str) -> str:
    """Return the form that a stem shares with those of other layers and experts."""
    return re.sub(r"\b\d+\b", "#", stem)
