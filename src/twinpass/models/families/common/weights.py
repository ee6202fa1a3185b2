"""A transformer's weights: read from a checkpoint under transformers' names, or drawn at random."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ....ops.runtime.backend import wide_dtype
from ...checkpoint import files
from ...checkpoint.files import EMBEDDING, HEAD, Destination, StoredNames
from ...checkpoint.slices import WeightSlice
from ...checkpoint.small_files import read_json
from ...checkpoint.source import Source
from .defaults import Config
from .features import MHC_SUFFIX

InitialValue = float | Callable[[Tensor, torch.Generator], object]  # a number, or what fills a tensor in place


@dataclass(frozen=True)
class WeightPlan:
    """The weights that a family is asked to read or to initialise. Each table is by the parameter's name."""

    config: Config
    parameters: Mapping[str, Tensor]  # and stored buffers, on the meta device, at their whole shapes
    slices: Mapping[str, WeightSlice]  # of the weights of which this rank holds only a part
    initial_connections: Mapping[str, Tensor]  # the values with which hyper-connections act as plain residuals
    device: torch.device
    dtype: torch.dtype
    wide_weights: Container[str] = ()  # those that stay in fp32 in a model of 16 bits
    zero_centered: Container[str] = ()  # the weights of the norms that scale by 1 + weight

    def dtype_of(self, name: str) -> torch.dtype:
        """Return a weight's dtype."""
        return wide_dtype(self.dtype) if name in self.wide_weights else self.dtype


def read_weights(
    plan: WeightPlan,
    source: Source,
    find_destinations: Callable[[Mapping[str, Tensor], Container[str]], dict[str, Destination]],
    names: StoredNames,
) -> dict[str, Tensor]:
    """Read safetensors files that hold exactly the planned weights. A tied head that is not stored is left out.

    `find_destinations` is the family's method of that name.
    """
    folder = source.fetch_weights()
    stored = files.read_headers(folder, names)
    parameters = dict(plan.parameters)
    if plan.config.tie_word_embeddings:
        if EMBEDDING not in stored and HEAD in stored:
            stored[EMBEDDING] = stored.pop(HEAD)
        if HEAD not in stored:
            del parameters[HEAD]

    weights = {}
    if _adds_connections(plan, source, stored):
        for name, value in plan.initial_connections.items():
            weights[name] = value.to(plan.device, plan.dtype_of(name))
            del parameters[name]

    destinations = find_destinations(parameters, stored)
    files.check_shapes(stored, destinations, parameters, folder)
    sliced = {}
    for name, parameter in parameters.items():
        shape = list(parameter.shape)
        if name in plan.slices:
            sliced[name] = (plan.slices[name], parameter.shape)
            shape = plan.slices[name].shape(parameter.shape)
        weights[name] = torch.empty(shape, dtype=plan.dtype_of(name), device=plan.device)
    files.read_tensors(stored, destinations, weights, sliced)
    return weights


def random_weights(plan: WeightPlan, seed: int, initial_values: Mapping[str, InitialValue]) -> dict[str, Tensor]:
    """Draw normal matrices, and make the norms scale by one and the biases zero, but for the family's `initial_values`.

    Every rank draws each weight whole and keeps its slice, so that a divided model equals the undivided one.
    """
    generator = torch.Generator(plan.device).manual_seed(seed)
    weights = {}
    for name, parameter in plan.parameters.items():
        weight = torch.empty(parameter.shape, dtype=plan.dtype_of(name), device=plan.device)
        value = next((value for ending, value in initial_values.items() if name.endswith(ending)), None)
        if callable(value):
            value(weight, generator)
        elif value is not None:
            weight.fill_(value)
        elif name in plan.initial_connections and parameter.ndim == 1:
            weight.copy_(plan.initial_connections[name])
        elif name.endswith("bias") or name in plan.zero_centered:
            weight.zero_()
        elif parameter.ndim > 1:
            weight.normal_(0, plan.config.initializer_range, generator=generator)
        else:
            weight.fill_(1)
        weights[name] = plan.slices[name].of(weight) if name in plan.slices else weight
    return weights


def _adds_connections(plan: WeightPlan, source: Source, stored: Container[str]) -> bool:
    """Return whether the config adds hyper-connections to a checkpoint that was saved without them."""
    if not plan.initial_connections or any(name in stored for name in plan.initial_connections):
        return False
    return not read_json(source.config_file)["model_type"].endswith(MHC_SUFFIX)
