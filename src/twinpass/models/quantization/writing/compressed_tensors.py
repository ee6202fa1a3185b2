"""The format of the package compressed-tensors, for FP8 and for packed integers."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from ..integers import zero_points
from .common import (
    TRANSFORMERS,
    VLLM,
    Contents,
    Encoding,
    cannot_write,
    dividing_group_size,
    float_scales,
    is_expert,
    is_symmetric,
    pack_words,
    regrouped,
)
from .fp8_blocks import block_scales, block_shape

_VLLM_GROUP_SIZES = (32, 64, 128)


class _GroupPlan(NamedTuple):
    """One of the config's groups, less its targets. It serves all matrices with codes of one format."""

    entries: dict[str, Any]
    encode: Callable[[QuantizedWeight], dict[str, Tensor]]
    obstacles: dict[str, str]


def encode_compressed_tensors(contents: Contents) -> Encoding:
    """Plan a checkpoint with `quant_method` "compressed-tensors", for fp8, int8 and int4 matrices in any mixture."""
    by_format: dict[str, dict[str, QuantizedWeight]] = {}
    for module, weight in contents.matrices.items():
        by_format.setdefault(weight.format, {})[module] = weight
    _check_one_format_for_each_layer(contents.matrices)
    plans = {
        format: (_plan_fp8 if format == "fp8" else _plan_integers)(matrices, contents)
        for format, matrices in by_format.items()
    }
    groups = {}
    for number, (format, plan) in enumerate(plans.items()):
        targets = ["Linear"] if len(plans) == 1 else _targets(by_format[format], contents)
        groups[f"group_{number}"] = {"targets": targets, "output_activations": None} | plan.entries
    file_formats = {group["format"] for group in groups.values()}
    config = {
        "quant_method": "compressed-tensors",
        "format": file_formats.pop() if len(file_formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*contents.float_layers, *map(_all_within, contents.float_parts)],
        "kv_cache_scheme": None,
    }
    obstacles = {tool: reason for plan in plans.values() for tool, reason in plan.obstacles.items()}
    return Encoding(config, lambda weight: plans[weight.format].encode(weight), obstacles)


def _check_one_format_for_each_layer(matrices: Mapping[str, QuantizedWeight]) -> None:
    """Raise if a layer's experts have two formats, since readers give them all one group."""
    formats: dict[str, str] = {}
    for module, weight in matrices.items():
        if is_expert(module) and formats.setdefault(_experts_of(module), weight.format) != weight.format:
            raise cannot_write(f"{_experts_of(module)} has weights of two formats")


def _experts_of(module: str) -> str:
    """Return the name of the module that holds all of a layer's experts, from that of one's projection."""
    return module.partition(".experts.")[0] + ".experts"


def _plan_fp8(matrices: Mapping[str, QuantizedWeight], contents: Contents) -> _GroupPlan:
    """Give FP8 weights a scale for each row, or for each block if any has several in a row."""
    has_blocks = any(weight.group_size < weight.columns for weight in matrices.values())
    block = block_shape(matrices.values()) if has_blocks else None

    def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
        scales = float_scales(weight, contents.dtype)
        return {
            "weight": weight.codes.view(torch.float8_e4m3fn),
            "weight_scale": scales if block is None else block_scales(scales, weight, block),
        }

    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    if block is None:
        weights = fp8 | {"dynamic": False, "strategy": "channel"}
        inputs = fp8 | {"dynamic": True, "strategy": "token"}
    else:
        weights = fp8 | {"dynamic": False, "strategy": "block", "block_structure": list(block)}
        inputs = fp8 | {"dynamic": True, "strategy": "group", "group_size": block[1]}
    has_experts = any(map(is_expert, matrices))
    obstacles = {}
    if has_experts and has_blocks:
        obstacles[TRANSFORMERS] = "its experts are FP8 in blocks"
    if has_experts and contents.is_weight_only:
        obstacles[VLLM] = "its experts are FP8 for weights only"
    if contents.is_weight_only:
        return _GroupPlan(
            {"format": "naive-quantized", "weights": weights, "input_activations": None}, encode, obstacles
        )
    return _GroupPlan({"format": "float-quantized", "weights": weights, "input_activations": inputs}, encode, obstacles)


def _plan_integers(matrices: Mapping[str, QuantizedWeight], contents: Contents) -> _GroupPlan:
    """Give integer weights one group size, which divides all rows, since the format has no short groups.

    Where that is smaller than a weight's own, its scales are repeated.
    """
    weights = list(matrices.values())
    bits = weights[0].bits
    has_groups = any(weight.group_size < weight.columns for weight in weights)
    group_size = dividing_group_size(weights) if has_groups else None
    symmetric = all(map(is_symmetric, weights))

    def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
        size = group_size or weight.columns
        tensors = {
            "weight_packed": pack_words(weight.unpacked_codes(), bits),
            "weight_scale": regrouped(float_scales(weight, contents.dtype), weight, size),
            "weight_shape": torch.tensor(weight.shape),
        }
        if not symmetric:
            tensors["weight_zero_point"] = pack_words(regrouped(zero_points(weight), weight, size).T, bits).T
        return tensors

    arguments = {"num_bits": bits, "type": "int", "symmetric": symmetric, "dynamic": False}
    arguments |= {"strategy": "group", "group_size": group_size} if has_groups else {"strategy": "channel"}
    obstacles = {}
    if has_groups and group_size not in _VLLM_GROUP_SIZES:
        obstacles[VLLM] = f"its groups have {group_size} columns, and the kernels take 32, 64 or 128"
    if not symmetric and any(map(is_expert, matrices)):
        obstacles[TRANSFORMERS] = "its experts have zero points"
    entries = {"format": "pack-quantized", "weights": arguments, "input_activations": None}
    return _GroupPlan(entries, encode, obstacles)


def _targets(matrices: Mapping[str, QuantizedWeight], contents: Contents) -> list[str]:
    """Name the modules of one group among several. transformers finds the experts' group by its regular expression."""
    targets: list[str] = []
    for module in matrices:
        if is_expert(module):
            targets += map(_all_within, contents.spellings(_experts_of(module)))
        else:
            targets += contents.spellings(module)
    return list(dict.fromkeys(targets))


def _all_within(module: str) -> str:
    """Return the target that matches a module and all its submodules."""
    return rf"re:{re.escape(module)}(\..*)?$"
