"""Reading RWKV's weights from a `.pth` file of its authors, or from a folder of flash-linear-attention."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ....ops.quantized import Weight
from ...checkpoint import files
from ...checkpoint.files import HEAD, Destination
from ...checkpoint.small_files import read_json
from ...checkpoint.source import Source
from ...quantization.rounding import dtype_to_round_from
from ..common.weights import WeightPlan
from .initialisation import initial_weights
from .layouts import as_fla, as_pth, fused_mix_rows, without_attention
from .pth import expect_interleave, read_pth

StoredViews = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]  # gives weights their stored names and shapes


def read_weights(plan: WeightPlan, source: Source) -> dict[str, Weight]:
    """Read the planned weights, and return them by name.

    Attention blocks that the config adds to a stored RWKV-7 start with zero outputs, so they change nothing.
    """
    weights = _read_pth(plan, source) if source.is_pth else _read_fla(plan, source)
    added = {name: parameter for name, parameter in plan.parameters.items() if name not in weights and name != HEAD}
    return weights | initial_weights(replace(plan, parameters=added), "authors", seed=0)


def _read_pth(plan: WeightPlan, source: Source) -> dict[str, Weight]:
    """Return the weights that the `.pth` file holds."""
    stored = read_pth(source.config_file)
    moba_layers = plan.config.moba_layers
    stores_attention = any(name.startswith("moba.") for name in stored)
    if stores_attention:
        expect_interleave(plan.config, "a .pth file has")

    def stored_views(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if stores_attention:
            return as_pth(weights, moba_layers)
        return as_pth(without_attention(weights, moba_layers), moba_layers=[])

    _check_fit(_shapes(stored), stored_views(plan.parameters), source.config_file)
    floats = _allocate_floats(plan, plan.parameters, stored_views)
    for name, view in stored_views(floats).items():
        view.copy_(stored[name])
    return {**floats, **_read_and_round(plan, stored_views, stored.__getitem__)}


def _read_fla(plan: WeightPlan, source: Source) -> dict[str, Weight]:
    """Return the weights that the folder's files hold."""
    folder = source.fetch_weights()
    stored = files.read_headers(folder)
    stores_attention = bool(read_json(source.config_file).get("moba_layers"))
    parameters = dict(plan.parameters)
    if plan.config.tie_word_embeddings and HEAD not in stored:
        del parameters[HEAD]

    def stored_views(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return as_fla(weights if stores_attention else without_attention(weights, plan.config.moba_layers))

    fused_mixes = {
        name: torch.empty(len(rows), plan.config.hidden_size, dtype=plan.dtype, device="cpu")
        for name in stored
        if (rows := fused_mix_rows(name))
    }

    def with_fused_mixes(views: dict[str, Tensor]) -> dict[str, Tensor]:
        """Put each stored `x_x` in the place of its rows, if the model has them."""
        replacing = {name: mixes for name, mixes in fused_mixes.items() if fused_mix_rows(name)[0] in views}
        replaced = {row_name for name in replacing for row_name in fused_mix_rows(name)}
        return {name: view for name, view in views.items() if name not in replaced} | replacing

    stored_shapes = {name: header.shape for name, header in stored.items()}
    _check_fit(stored_shapes, with_fused_mixes(stored_views(parameters)), folder)
    floats = _allocate_floats(plan, parameters, stored_views)
    views = stored_views(floats)
    targets = with_fused_mixes(views)
    destinations = {name: Destination(name) for name in targets}
    files.read_tensors({name: stored[name] for name in targets}, destinations, targets, sliced={})
    for name, mixes in fused_mixes.items():
        for row_name, row in zip(fused_mix_rows(name), mixes, strict=True):
            views[row_name].copy_(row)
    return {**floats, **_read_and_round(plan, stored_views, lambda name: stored[name].read())}


def _read_and_round(plan: WeightPlan, stored_views: StoredViews, read: Callable[[str], Tensor]) -> dict[str, Weight]:
    """Read and quantise, one at a time, those planned projections that are stored. Files hold them as we do."""
    rounder = plan.rounder()
    weights: dict[str, Weight] = {}
    for name in plan.rounded:
        for stored_name in stored_views({name: plan.parameters[name]}):
            tensor = read(stored_name)
            floats = rounder.empty_floats(name, dtype_to_round_from(tensor.dtype, plan.dtype)).copy_(tensor)
            weights[name] = plan.as_held(name, rounder.round(name, floats))
    return weights


def _check_fit(stored_shapes: Mapping[str, tuple[int, ...]], views: Mapping[str, Tensor], path: Path) -> None:
    if mismatches := files.describe_mismatches(stored_shapes, _shapes(views)):
        raise ValueError(f"the weights in {path} do not fit the model; {mismatches}")


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _allocate_floats(
    plan: WeightPlan, parameters: Mapping[str, Tensor], stored_views: StoredViews
) -> dict[str, Tensor]:
    """Return an empty tensor for each parameter that is stored and is not to be quantised."""
    return {
        name: torch.empty(parameter.shape, dtype=plan.dtype, device=plan.device)
        for name, parameter in parameters.items()
        if name not in plan.rounded and stored_views({name: parameter})
    }
