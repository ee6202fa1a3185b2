"""LoRA on dense layers, routers and experts. Each function changes its model in place, or on an error not at all."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from ..layers.lora import LoRAWeights
from ..ops import Factors
from ..ops.runtime.backend import wide_dtype
from .config import Config, matches
from .reader import find_folder, read
from .targets import LoRATarget, find_targets
from .writer import write

__all__ = ["add", "load", "merge", "save"]

Model = TypeVar("Model", bound=nn.Module)


def add(
    model: Model, rank: int = 16, alpha: float = 32, targets: str | Sequence[str] | None = None,
    rank_pattern: Mapping[str, int] | None = None, use_rslora: bool = False, *,
    alpha_pattern: Mapping[str, float] | None = None, dropout: float = 0.0,
) -> Model:  # fmt: skip
    """Give the model new adapters, which change nothing until they train, and freeze all else.

    `targets` lists endings of names, or is a regular expression. By default all but the routers are adapted, and the
    experts' gate and up together, as `gate_up_proj`.
    """
    sites = _without_adapters(model)
    targets = sorted(targets) if isinstance(targets, set | frozenset) else targets
    config = Config(rank, alpha, dropout, use_rslora, rank_pattern or {}, alpha_pattern or {}, targets)
    names = {name: (name, f"{name}.weight") if site.is_router else (name,) for name, site in sites.items()}
    if targets is None or targets == "all-linear":
        chosen = [name for name, own in sites.items() if not own.is_router and own.part not in ("gate_proj", "up_proj")]
    else:
        for target in [targets] if isinstance(targets, str) or not targets else [[own] for own in targets]:
            if not any(matches(target, name) for own in names.values() for name in own):
                endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in sites))
                raise ValueError(f"targets={target!r} matches no weight; give a list, with names such as {endings}")
        chosen = [name for name in sites if any(matches(targets, own) for own in names[name])]
    for key in (*config.rank_pattern, *config.alpha_pattern):
        if not any(config.names(key, *names[name]) for name in chosen):
            raise ValueError(f"the pattern {key!r} matches no adapted weight")
    return _attach(
        model, sites, {name: _new(sites[name], *config.rank_and_scale(*names[name])) for name in chosen}, config
    )


def load(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Attach a saved adapter, from a folder or a hub id, ready to train. Its experts may be in any of three layouts."""
    sites = _without_adapters(model)
    config, factors = read(find_folder(folder), sites)
    return _attach(model, sites, factors, config)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the model's adapter as PEFT does."""
    sites = find_targets(model)
    write(sites, _adapters(sites), getattr(model, "name_or_path", None), Path(folder).expanduser())


@torch.no_grad()
def merge(model: Model) -> Model:
    """Add the adapter to the weights and remove it. The weights stay frozen."""
    sites = find_targets(model)
    adapters = _adapters(sites)
    for name, adapter in adapters.items():
        if not (adapter.A.isfinite().all() and adapter.B.isfinite().all()):
            raise ValueError(f"the adapter of {name} is not finite, and would spoil the weights")
    for name, adapter in adapters.items():
        weight = sites[name].weight
        with torch.autocast(weight.device.type, enabled=False):
            weight.add_(adapter.B @ adapter.A, alpha=adapter.scale)
    for name in adapters:
        sites[name].module.lora = None
    return model


def _adapters(sites: Mapping[str, LoRATarget]) -> dict[str, LoRAWeights]:
    if not (adapters := {name: adapter for name, site in sites.items() if (adapter := site.adapter) is not None}):
        raise ValueError("the model has no adapter; call lora.add or lora.load first")
    return adapters


def _without_adapters(model: nn.Module) -> dict[str, LoRATarget]:
    sites = find_targets(model)
    if any(site.adapter is not None for site in sites.values()):
        raise ValueError("the model already has an adapter; call lora.merge first, or load the model again")
    return sites


def _new(site: LoRATarget, rank: int, scale: float) -> Factors:
    """As in PEFT: A as a new `nn.Linear`, and B zero."""
    *experts, outputs, inputs = site.weight.shape
    a = site.weight.new_empty(*experts, rank, inputs, dtype=_trained_dtype(site))
    return Factors(a.uniform_(-(inputs**-0.5), inputs**-0.5), a.new_zeros(*experts, outputs, rank), scale)


def _trained_dtype(site: LoRATarget) -> torch.dtype:
    """In 16 bits, small updates would be lost."""
    return wide_dtype(site.weight.dtype)


def _attach(model: Model, sites: Mapping[str, LoRATarget], factors: Mapping[str, Factors], config: Config) -> Model:
    adapters = {}
    for name, (a, b, scale, _) in factors.items():
        a, b = (own.to(sites[name].weight.device, _trained_dtype(sites[name])).contiguous() for own in (a, b))
        adapters[name] = LoRAWeights(a, b, float(scale), config.lora_dropout, config.use_rslora)
    model.requires_grad_(False)
    for name, adapter in adapters.items():
        sites[name].attach(adapter)
    return model
