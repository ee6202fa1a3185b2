"""A transformer's weights: read from a checkpoint under transformers' names, or drawn at random."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeVar

import torch
from torch import Tensor

from ....ops.quantized import QuantizedWeight, Weight
from ....ops.runtime.backend import wide_dtype
from ...checkpoint import files
from ...checkpoint.files import EMBEDDING, HEAD, Destination, StoredNames, TensorHeader
from ...checkpoint.slices import WeightSlice
from ...checkpoint.small_files import read_json
from ...checkpoint.source import Source
from ...quantization.file_format import FileFormat
from ...quantization.layout import Layout
from ...quantization.reading import QuantizedCheckpoint
from ...quantization.rounding import Rounder, dtype_to_round_from
from .defaults import Config
from .features import MHC_SUFFIX

InitialValue = float | Callable[[Tensor, torch.Generator], object]  # a number, or what fills a tensor in place
AnyHeader = TypeVar("AnyHeader")  # of a float tensor, or of a quantised weight's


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
    file_format: FileFormat | None = None  # of a quantised checkpoint
    quantizable: Container[str] = ()  # the weights that stay quantised if the checkpoint has them so
    rounded: Mapping[str, Layout] = field(default_factory=dict)  # the weights that are quantised as they come
    transposed: Container[str] = ()  # the experts' weights that are `[E, in, out]` as floats
    has_fp8_products: bool = False  # whether a product can round its input to FP8

    @property
    def is_first_rank(self) -> bool:
        """Whether this is the whole model or the part with the first token ids, which speaks for all parts."""
        return EMBEDDING not in self.slices or self.slices[EMBEDDING].spans[0].start == 0

    def dtype_of(self, name: str) -> torch.dtype:
        """Return a weight's dtype."""
        return wide_dtype(self.dtype) if name in self.wide_weights else self.dtype

    def rounder(self) -> Rounder:
        """Return what quantises the weights that `rounded` names."""
        return Rounder(self.rounded, self.parameters, self.transposed, self.device)

    def as_held(self, name: str, whole: QuantizedWeight) -> QuantizedWeight:
        """Return a quantised weight as the model holds it: with the model's dtype, and only this rank's slice."""
        weight = whole.replace(dtype=self.dtype, rounds_input=whole.rounds_input and self.has_fp8_products)
        return self.slices[name].of_quantized(weight) if name in self.slices else weight


def read_weights(
    plan: WeightPlan,
    source: Source,
    find_destinations: Callable[[Mapping[str, Tensor], Container[str]], dict[str, Destination]],
    names: StoredNames,
) -> dict[str, Weight]:
    """Read safetensors files that hold exactly the planned weights. A tied head that is not stored is left out.

    `find_destinations` is the family's method of that name.
    """
    folder = source.fetch_weights()
    if plan.file_format is not None:
        with QuantizedCheckpoint(folder, names, plan.file_format, plan.transposed) as checkpoint:
            parameters, added = _stored_parameters(plan, source, checkpoint.headers)
            return added | _read_quantized(
                plan, checkpoint, parameters, find_destinations(parameters, checkpoint.headers)
            )

    stored = files.read_headers(folder, names)
    parameters, added = _stored_parameters(plan, source, stored)
    destinations = find_destinations(parameters, stored)
    wanted_shapes = {name: destination.stored_shape(parameters) for name, destination in destinations.items()}
    files.expect_shapes({name: header.shape for name, header in stored.items()}, wanted_shapes, folder)
    headers_of = _by_parameter(parameters, stored, destinations)
    rounded = {name: headers_of.pop(name) for name in plan.rounded}
    return added | _read_floats(plan, headers_of, destinations) | _read_and_round(plan, rounded, destinations)


def random_weights(plan: WeightPlan, seed: int, initial_values: Mapping[str, InitialValue]) -> dict[str, Weight]:
    """Draw normal matrices, and make the norms scale by one and the biases zero, but for the family's `initial_values`.

    Every rank draws each weight whole and keeps its slice, so that a divided model equals the undivided one.
    """
    generator = torch.Generator(plan.device).manual_seed(seed)
    rounder = plan.rounder()
    weights: dict[str, Weight] = {}
    for name, parameter in plan.parameters.items():
        if name in plan.rounded:
            weight = rounder.empty_floats(name, plan.dtype)
        else:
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
        if name in plan.rounded:
            weights[name] = plan.as_held(name, rounder.round(name, weight))
        else:
            weights[name] = plan.slices[name].of(weight) if name in plan.slices else weight
    return weights


def _stored_parameters(
    plan: WeightPlan, source: Source, stored: dict[str, AnyHeader]
) -> tuple[dict[str, Tensor], dict[str, Weight]]:
    """Return the parameters that a checkpoint must hold, and the values of those that the config adds to it.

    A tied embedding that is stored as the head is renamed in `stored`.
    """
    parameters = dict(plan.parameters)
    if plan.config.tie_word_embeddings:
        if EMBEDDING not in stored and HEAD in stored:
            stored[EMBEDDING] = stored.pop(HEAD)
        if HEAD not in stored:
            del parameters[HEAD]
    added: dict[str, Weight] = {}
    if _adds_connections(plan, source, stored):
        for name, value in plan.initial_connections.items():
            added[name] = value.to(plan.device, plan.dtype_of(name))
            del parameters[name]
    return parameters, added


def _by_parameter(
    parameters: Mapping[str, Tensor], stored: Mapping[str, AnyHeader], destinations: Mapping[str, Destination]
) -> dict[str, dict[str, AnyHeader]]:
    """Return, for each parameter, the headers of the tensors that make it up, by their names."""
    headers_of: dict[str, dict[str, AnyHeader]] = {name: {} for name in parameters}
    for stored_name, header in stored.items():
        headers_of[destinations[stored_name].parameter][stored_name] = header
    return headers_of


def _read_quantized(
    plan: WeightPlan,
    checkpoint: QuantizedCheckpoint,
    parameters: Mapping[str, Tensor],
    destinations: Mapping[str, Destination],
) -> dict[str, Weight]:
    """Read a quantised checkpoint. A quantised weight is read whole, and then sliced for this rank."""
    checkpoint.check(destinations, parameters)
    headers_of = _by_parameter(parameters, checkpoint.headers, destinations)
    float_headers_of = {}
    for name, headers in headers_of.items():
        floats = {stored_name: header for stored_name, header in headers.items() if isinstance(header, TensorHeader)}
        if len(floats) == len(headers):
            float_headers_of[name] = floats
    weights: dict[str, Weight] = {**_read_floats(plan, float_headers_of, destinations)}
    for name, headers in headers_of.items():
        if name in weights:
            continue
        pieces = [(header, destinations[stored_name]) for stored_name, header in headers.items()]
        whole = checkpoint.read(
            name, parameters[name], pieces, plan.device, may_stay_quantized=name in plan.quantizable
        )
        if isinstance(whole, QuantizedWeight):
            weights[name] = plan.as_held(name, whole)
        else:
            weights[name] = (plan.slices[name].of(whole) if name in plan.slices else whole).to(plan.dtype_of(name))
    if plan.is_first_rank:
        checkpoint.report()
    return weights


def _read_floats(
    plan: WeightPlan, headers_of: Mapping[str, Mapping[str, TensorHeader]], destinations: Mapping[str, Destination]
) -> dict[str, Tensor]:
    """Read this rank's part of some float weights. `headers_of` has the stored tensors of each, by their names."""
    weights = {}
    sliced = {}
    for name in headers_of:
        shape = list(plan.parameters[name].shape)
        if name in plan.slices:
            sliced[name] = (plan.slices[name], shape)
            shape = plan.slices[name].shape(shape)
        weights[name] = torch.empty(shape, dtype=plan.dtype_of(name), device=plan.device)
    stored = {stored_name: header for headers in headers_of.values() for stored_name, header in headers.items()}
    files.read_tensors(stored, destinations, weights, sliced)
    return weights


def _read_and_round(
    plan: WeightPlan, headers_of: Mapping[str, Mapping[str, TensorHeader]], destinations: Mapping[str, Destination]
) -> dict[str, QuantizedWeight]:
    """Read float weights one at a time, and quantise each whole, so that all ranks hold parts of the same values."""
    rounder = plan.rounder()
    weights = {}
    for name, headers in headers_of.items():
        stored_dtype = reduce(torch.promote_types, (header.dtype for header in headers.values()))
        floats = rounder.empty_floats(name, dtype_to_round_from(stored_dtype, plan.dtype))
        files.read_tensors(headers, destinations, {name: floats}, sliced={})
        weights[name] = plan.as_held(name, rounder.round(name, floats))
    return weights


def _adds_connections(plan: WeightPlan, source: Source, stored: Container[str]) -> bool:
    """Return whether the config adds hyper-connections to a checkpoint that was saved without them."""
    if not plan.initial_connections or any(name in stored for name in plan.initial_connections):
        return False
    return not read_json(source.config_file)["model_type"].endswith(MHC_SUFFIX)
