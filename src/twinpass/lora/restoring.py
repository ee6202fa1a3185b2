"""Putting a saved adapter's values back into the model that saved it, whose optimiser holds the same parameters."""

import math
import os
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..layers.moe import Experts
from ..ops import Factors
from .reader import find_folder, read_adapter
from .targets import GATE_AND_UP, LoRATarget, find_targets, join_gate_and_up


@torch.no_grad()
def restore(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Copy a saved adapter into the model's own. Raise, and change nothing, if its targets, ranks or scales differ."""
    targets = find_targets(model)
    _, saved = read_adapter(find_folder(folder), targets)
    attached = {name: target.adapter.factors() for name, target in targets.items() if target.adapter is not None}
    expected = join_gate_and_up(targets, attached)
    saved = join_gate_and_up(targets, saved)
    for name in expected | saved:
        if not (name in expected and name in saved and _are_alike(expected[name], saved[name])):
            raise ValueError(
                f"the adapter in {folder} differs from the model's in the rank, the scale or the presence of {name}; "
                "call lora.add with the arguments of the run that saved it"
            )
    for name, factors in saved.items():
        for part_name, a, b in _parts(name, factors, targets, attached):
            attached[part_name].a.copy_(a)
            attached[part_name].b.copy_(b)


def _are_alike(first: Factors, second: Factors) -> bool:
    """Return whether two adapters of one weight have the same rank and scale."""
    return first.a.shape == second.a.shape and math.isclose(first.scale, second.scale)


def _parts(
    name: str, joined: Factors, targets: Mapping[str, LoRATarget], attached: Mapping[str, Factors]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Undo `join_gate_and_up`: yield the name, A and B of each attached adapter that went into the `joined` one."""
    _, experts, part = targets[name]
    if part != "gate_up_proj":
        yield name, joined.a, joined.b
        return
    assert isinstance(experts, Experts)
    prefix = name.removesuffix(part)
    parts = [part for part in ("gate_up_proj", *GATE_AND_UP) if prefix + part in attached]
    ranks = [attached[prefix + part].a.shape[-2] for part in parts]
    for part, a, b in zip(parts, joined.a.split(ranks, -2), joined.b.split(ranks, -1), strict=True):
        if part in GATE_AND_UP:
            half = GATE_AND_UP.index(part)
            b = b[:, half::2] if experts.interleaved else b.chunk(2, 1)[half]
        scale = attached[prefix + part].scale  # Parts of different scales were joined with those in their B.
        yield prefix + part, a, b if math.isclose(joined.scale, scale) else b * joined.scale / scale
