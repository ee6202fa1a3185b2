"""Writing an adapter in the layout that PEFT loads."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import mode

from safetensors.torch import save_file

from ..layers.lora import LoRAWeights
from ..ops import Factors
from .config import CONFIG, Config
from .layouts import ENDINGS, PREFIX, stacked_stem, to_stacked
from .reader import WEIGHTS
from .targets import LoRATarget, whole_weights


def write(sites: Mapping[str, LoRATarget], adapters: Mapping[str, LoRAWeights], base: str | None, folder: Path) -> None:
    """Files are written beside their places and then moved, so a failed write spoils no earlier adapter."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder")
    factors = whole_weights(sites, {name: adapter.factors() for name, adapter in adapters.items()})
    tensors = {
        PREFIX + stem + ending: tensor.detach().to("cpu").contiguous()
        for stem, *pair in _stored(sites, factors)
        for ending, tensor in zip(ENDINGS, pair, strict=True)
    }
    config = asdict(_config(sites, factors, next(iter(adapters.values())), base))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        save_file(tensors, Path(scratch, WEIGHTS), {"format": "pt"})
        Path(scratch, CONFIG).write_text(json.dumps({"peft_type": "LORA", "task_type": "CAUSAL_LM"} | config, indent=2))
        for name in (WEIGHTS, CONFIG):
            Path(scratch, name).replace(folder / name)


def _stored(sites: Mapping[str, LoRATarget], factors: Mapping[str, Factors]) -> Iterator[tuple]:
    for name, (a, b, *_) in factors.items():
        if sites[name].part:
            both = f"{name.rpartition('.')[0]}.down_proj" in factors
            yield stacked_stem(sites[name], both), *to_stacked(a, b)
        else:
            yield name, a, b


def _config(
    sites: Mapping[str, LoRATarget], factors: Mapping[str, Factors], like: LoRAWeights, base: str | None
) -> Config:
    """Every weight is named in full, and as a parameter where PEFT would take its module's name for the experts'."""
    taken = tuple(f".{site.part}" for site in sites.values() if site.part)
    modules = [name for name in factors if not sites[name].is_router and not name.endswith(taken)]
    named = {name if name in modules or sites[name].part else f"{name}.weight": own for name, own in factors.items()}
    ranks = {name: own.a.shape[-2] for name, own in named.items()}
    alphas = {name: float(f"{named[name].scale * r ** (0.5 if like.rslora else 1):.14g}") for name, r in ranks.items()}
    rank, alpha = mode(ranks.values()), mode(alphas.values())
    parameters = [name for name in named if name not in modules]
    return Config(
        r=rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=0.0 if parameters else like.dropout,  # PEFT refuses dropout beside parameters
        use_rslora=like.rslora,
        rank_pattern={re.escape(name): own for name, own in ranks.items() if own != rank},
        alpha_pattern={re.escape(name): own for name, own in alphas.items() if own != alpha},
        target_modules=modules,
        target_parameters=parameters or None,
        base_model_name_or_path=base,
    )
