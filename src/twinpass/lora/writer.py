"""Writing an adapter in the files and the layout that PEFT loads."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import mode

from safetensors.torch import save_file
from torch import Tensor

from ..layers.lora import LoRAWeights
from ..ops import Factors
from .base_quantization import BaseQuantization
from .config import CONFIG_NAME, AdapterConfig
from .layouts import A_SUFFIX, B_SUFFIX, KEY_PREFIX, stacked_stem, to_stacked
from .reader import WEIGHTS_NAME
from .targets import LoRATarget, join_gate_and_up


def write(
    folder: Path,
    targets: Mapping[str, LoRATarget],
    adapters: Mapping[str, LoRAWeights],
    *,
    base_model: str | None,
    revision: str | None,
    base_quantization: BaseQuantization | None,
) -> None:
    """Write the adapters, which are given by the names of their targets, and a config that describes them."""
    factors = join_gate_and_up(targets, {name: adapter.factors() for name, adapter in adapters.items()})
    tensors = _stored_tensors(targets, factors)
    config = describe(targets, base_model=base_model)
    stored_config = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | asdict(config) | {"revision": revision}
    metadata = {"format": "pt"} | ({} if base_quantization is None else base_quantization.as_metadata())
    save_file(tensors, folder / WEIGHTS_NAME, metadata=metadata)
    (folder / CONFIG_NAME).write_text(json.dumps(stored_config, indent=2))


def _stored_tensors(targets: Mapping[str, LoRATarget], factors: Mapping[str, Factors]) -> dict[str, Tensor]:
    """Return the file's tensors on the CPU, by their keys, with the experts' in PEFT's stacked layout."""
    tensors = {}
    for name, target_factors in factors.items():
        target = targets[name]
        stem = name
        a, b = target_factors.a, target_factors.b
        if target.part:
            # Only the stem of `gate_up_proj` depends on whether the other weight is adapted too.
            stem = stacked_stem(target, both_adapted=f"{target.experts_name}.down_proj" in factors)
            a, b = to_stacked(a, b)
        tensors[KEY_PREFIX + stem + A_SUFFIX] = a.detach().to("cpu").contiguous()
        tensors[KEY_PREFIX + stem + B_SUFFIX] = b.detach().to("cpu").contiguous()
    return tensors


def describe(targets: Mapping[str, LoRATarget], *, base_model: str | None) -> AdapterConfig:
    """Return the config with which PEFT adapts exactly those targets that have an adapter, at their ranks and scales.

    Every weight is named in full. Experts and routers are named as parameters. In a model with experts, so is the
    projection of a dense MLP, because PEFT would take its module's name for that of the experts.
    """
    adapters = {name: target.adapter for name, target in targets.items() if target.adapter is not None}
    factors = join_gate_and_up(targets, {name: adapter.factors() for name, adapter in adapters.items()})
    any_adapter = next(iter(adapters.values()))  # All adapters of a model have the same dropout and rule of scaling.
    rslora = any_adapter.rslora
    expert_endings = tuple(f".{target.part}" for target in targets.values() if target.part)
    target_modules = []
    target_parameters = []
    ranks = {}
    alphas = {}
    for name, target_factors in factors.items():
        target = targets[name]
        if target.is_router or name.endswith(expert_endings):
            config_name = name if target.part else f"{name}.weight"
            target_parameters.append(config_name)
        else:
            config_name = name
            target_modules.append(config_name)
        ranks[config_name] = target_factors.a.shape[-2]
        alphas[config_name] = _alpha(float(target_factors.scale), ranks[config_name], rslora)
    usual_rank = mode(ranks.values())
    usual_alpha = mode(alphas.values())
    return AdapterConfig(
        r=usual_rank,
        lora_alpha=int(usual_alpha) if usual_alpha.is_integer() else usual_alpha,
        lora_dropout=0.0 if target_parameters else any_adapter.dropout,  # PEFT refuses dropout beside parameters.
        use_rslora=rslora,
        rank_pattern={re.escape(name): rank for name, rank in ranks.items() if rank != usual_rank},
        alpha_pattern={re.escape(name): alpha for name, alpha in alphas.items() if alpha != usual_alpha},
        target_modules=target_modules,
        target_parameters=target_parameters or None,
        base_model_name_or_path=base_model,
    )


def _alpha(scale: float, rank: int, rslora: bool) -> float:
    """Return the alpha that gives this scale. It is rounded to 14 digits, so that it is the one that the user gave."""
    alpha = scale * (rank**0.5 if rslora else rank)
    return float(f"{alpha:.14g}")
