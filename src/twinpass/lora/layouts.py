"""The layouts in which adapter files store their factors."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from .config import Config, matches
from .targets import LoRATarget

PREFIX = "base_model.model."
ENDINGS = (".lora_A.weight", ".lora_B.weight")


class Entry(NamedTuple):
    """A pair of tensors in a file. Stacked ones are PEFT's, and fused ones those of qwen3_moe_fused."""

    stem: str  # of their keys
    site: LoRATarget
    layout: Literal["dense", "stacked", "per expert", "fused"]
    name: str  # which the config's patterns see
    expert: int = 0

    def shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        *experts, outputs, inputs = self.site.weight.shape
        if self.layout == "fused":
            return (*experts, rank, inputs), (*experts, outputs, rank)
        rank *= experts[0] if self.layout == "stacked" else 1
        return (rank, inputs), (outputs, rank)


def from_stacked(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Views `[E, r, in]` and `[E, out, r]`. A's row is `e * r + j`, and B's column is `j * E + e`."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def to_stacked(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def stacked_stem(site: LoRATarget, both: bool) -> str:
    """PEFT wraps the experts once for each adapted weight, first for gate_up."""
    experts = site.name.rpartition(".")[0]
    return f"{experts}.base_layer" if both and site.part == "gate_up_proj" else experts


def expected(sites: Mapping[str, LoRATarget], config: Config, stems: Collection[str]) -> Iterator[Entry]:
    """What a file with this config must hold, given the stems that it has.

    Whether `target_modules` reached routers and experts depends on the library that trained them, so those count
    only in a layout that the file uses.
    """
    used = {_kind(stem) for stem in stems}
    unlike_ours = {_kind(stem) for stem in stems if stem not in sites}  # a dense MLP has the fused layout's names
    for name, site in sites.items():
        if site.part:
            experts = name.rpartition(".")[0]
            weights = [f"{experts}.{part}" for part in ("gate_up_proj", "down_proj")]
            stacked = [own for own in weights if matches(config.target_parameters, own)]
            if name in stacked:
                yield Entry(stacked_stem(site, len(stacked) == 2), site, "stacked", name)
            fused = ".".join([*experts.split(".")[:-1], site.part])
            if _kind(fused) in unlike_ours and config.targets_module(fused):
                yield Entry(fused, site, "fused", fused)
            for expert in range(len(site.weight)) if _kind(f"{experts}.0.{site.part}") in unlike_ours else ():
                if config.targets_module(stem := f"{experts}.{expert}.{site.part}"):
                    yield Entry(stem, site, "per expert", stem, expert)
        elif matches(config.target_parameters, f"{name}.weight"):
            yield Entry(name, site, "dense", f"{name}.weight")
        else:
            for stem in (name, f"{name}.layer") if site.is_router else (name,):  # the second was Granite's
                if config.targets_module(stem) and (not site.is_router or _kind(stem) in used):
                    yield Entry(stem, site, "dense", stem)


def _kind(stem: str) -> str:
    return re.sub(r"\d+", "#", stem)
