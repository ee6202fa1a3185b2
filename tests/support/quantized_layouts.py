"""Rounding float weights, and whole models, to each layout that a checkpoint can give a `QuantizedWeight`."""

import re
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F

from twinpass.layers.quantized import is_transposed, quantizable_weight_names, set_weight
from twinpass.models.load import ModelLoader
from twinpass.ops.quantized import QuantizedWeight
from twinpass.ops.quantized.formats import FORMATS, FP8_MAX


class Layout(NamedTuple):
    format: str
    group_size: int | None  # None for a scale for each row
    scales_dtype: torch.dtype | None = None  # None for the weight's own
    has_zeros: bool = False
    is_reordered: bool = False


LAYOUTS = {
    "fp8-row": Layout("fp8", None, torch.float32),
    "fp8-block": Layout("fp8", 128, torch.float32),
    "int4": Layout("int4", 128),
    "int4-zeros": Layout("int4", 128, torch.float16, has_zeros=True),
    "int4-reordered": Layout("int4", 128, torch.float16, has_zeros=True, is_reordered=True),
    "int8": Layout("int8", 128),
    "nf4": Layout("nf4", 64, torch.float32),
    "fp4": Layout("fp4", 32, torch.uint8),
}


def round_to_layout(floats, layout, rounds_input=False):
    """Return a weight of a `Layout` near `floats[..., N, K]`. Weights of one width get the same input order."""
    in_features = floats.shape[-1]
    values = floats.detach().float()
    input_order = None
    if layout.is_reordered:
        keys = torch.rand(*floats.shape[:-2], in_features, generator=torch.Generator().manual_seed(in_features))
        input_order = keys.argsort().to(floats.device)
        values = values.gather(-1, input_order.unsqueeze(-2).expand_as(values))
    group_size = min(layout.group_size or in_features, in_features)
    groups = F.pad(values, (0, -in_features % group_size)).unflatten(-1, (-1, group_size))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-3)
    code_format = FORMATS[layout.format]
    top_level = FP8_MAX if layout.format == "fp8" else max(code_format.levels or [2 ** (code_format.bits - 1) - 2])
    if layout.scales_dtype == torch.uint8:
        exponents = (largest / top_level).log2().ceil()
        scales = (exponents + 127).to(torch.uint8)
        scaled = groups / exponents.exp2()
    else:
        scales = (largest / top_level).to(layout.scales_dtype or floats.dtype)
        scaled = groups / scales
    zeros = None
    if layout.format == "fp8":
        codes = scaled.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    elif code_format.levels is not None:
        levels, code_of_level = scaled.new_tensor(code_format.levels).sort()
        codes = code_of_level[torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2)]
    else:
        offsets = torch.arange(scales.numel(), device=floats.device).view_as(scales) % 3 - 1 if layout.has_zeros else 0
        codes = scaled.round() + code_format.default_zero + offsets
        zeros = (code_format.default_zero + offsets).squeeze(-1).to(torch.uint8) if layout.has_zeros else None
    return QuantizedWeight.from_codes(
        layout.format,
        codes.flatten(-2)[..., :in_features].to(torch.uint8),
        scales.squeeze(-1),
        group_size=group_size,
        dtype=floats.dtype,
        zeros=zeros,
        input_order=None if input_order is None else input_order.int(),
        rounds_input=rounds_input and layout.format == "fp8",
    )


def round_model(model, layout_of, rounds_input=False):
    """Quantise a model's layers in place. `layout_of(name)` gives a weight's `Layout`, or None to keep its floats."""
    for name in quantizable_weight_names(model):
        layout = layout_of(name)
        if layout is None or name == "lm_head.weight" or "shared_expert_gate" in name:
            continue
        floats = model.get_parameter(name)
        floats = floats.mT if is_transposed(model, name) else floats
        set_weight(model, name, round_to_layout(floats, layout, rounds_input))
    return model


@contextmanager
def loading_as(layout_of, rounds_input=False):
    """Inside, `LLM` and `load_model` give their models these layouts, as `round_model` takes them."""
    build = ModelLoader.build
    with patch.object(ModelLoader, "build", lambda loader: round_model(build(loader), layout_of, rounds_input)):
        yield


def as_published(layout_name):
    """Return a `layout_of` with one of `LAYOUTS` for all but Gated DeltaNet's b and a, which stay floats."""
    return lambda name: None if re.search(r"in_proj_(a|b|ba)\.", name) else LAYOUTS[layout_name]
