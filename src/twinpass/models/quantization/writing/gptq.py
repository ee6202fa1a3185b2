"""GPTQ's format, for integer weights in activation order, which compressed-tensors no longer reads."""

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from ....ops.runtime.backend import ceil_div
from ..integers import zero_points
from .common import (
    TRANSFORMERS,
    VLLM,
    Contents,
    Encoding,
    cannot_write,
    float_scales,
    is_expert,
    is_symmetric,
    pack_words,
)


class _Settings(NamedTuple):
    """The config's entries that may differ from one matrix to another."""

    bits: int
    group_size: int


def encode_gptq(contents: Contents) -> Encoding:
    """Plan a checkpoint with `quant_method` "gptq", for integer matrices."""
    weights = list(contents.matrices.values())
    settings = {module: _settings(module, weight) for module, weight in contents.matrices.items()}
    usual = Counter(settings.values()).most_common(1)[0][0]
    # The first version of the format, which every tool reads, stores each zero point less one.
    zero_offset = 1 if all(int(zero_points(weight).min()) > 0 for weight in weights) else 0

    def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
        codes = weight.unpacked_codes()
        columns = _column_of_each_feature(weight, codes)
        return {
            "qweight": pack_words(codes[:, columns], weight.bits).T,
            "qzeros": pack_words((zero_points(weight) - zero_offset).T, weight.bits),
            "scales": float_scales(weight, torch.float16).T,
            "g_idx": (columns // weight.group_size).int(),
        }

    float_modules = [module for module in (*contents.float_layers, *contents.float_parts) if "lm_head" not in module]
    exceptions: dict[str, Any] = {rf"-:{re.escape(module)}(\..*)?$": {} for module in float_modules}
    for module, weight in contents.matrices.items():
        if weight.bits != usual.bits or min(usual.group_size, weight.in_features) != settings[module].group_size:
            exceptions |= {f"+:{re.escape(name)}$": settings[module]._asdict() for name in contents.spellings(module)}
    symmetric = all(map(is_symmetric, weights))
    config = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq" if zero_offset else "gptq_v2",
        **usual._asdict(),
        "desc_act": True,
        "sym": symmetric,
        "lm_head": False,
        "dynamic": exceptions or None,
    }
    obstacles = {} if symmetric else {VLLM: "it is GPTQ with zero points"}
    if any(map(is_expert, contents.matrices)):
        obstacles[TRANSFORMERS] = "its experts are GPTQ"
    return Encoding(config, encode, obstacles)


def _settings(module: str, weight: QuantizedWeight) -> _Settings:
    """Return a matrix's entries in the config. Groups of uneven sizes may be held at twice the size that it states."""
    if any(size % (32 // weight.bits) for size in weight.shape):
        raise cannot_write(f"{module} is {list(weight.shape)}, and GPTQ needs multiples of {32 // weight.bits}")
    for group_size in (weight.group_size, ceil_div(weight.group_size, 2)):
        if ceil_div(weight.in_features, group_size) == weight.scales.shape[1]:
            return _Settings(weight.bits, min(group_size, weight.in_features))
    raise cannot_write(f"the groups of {module} are too uneven for GPTQ")


def _column_of_each_feature(weight: QuantizedWeight, codes: Tensor) -> Tensor:
    """Return `[K]`, the stored column of each input feature. Where a feature recurs, its other columns are zeros."""
    columns = torch.arange(weight.columns, device=weight.device)
    if weight.input_order is None:
        return columns
    features = weight.input_order.long()
    has_values = (codes != zero_points(weight)[:, columns // weight.group_size]).any(0)
    preference = columns + weight.columns * ~has_values  # the lowest wins
    absent = torch.full((weight.in_features,), 2 * weight.columns, device=weight.device)
    chosen = absent.scatter_reduce(0, features, preference, "amin")
    if (chosen == absent).any() or int((chosen < weight.columns).sum()) != int(has_values.sum()):
        raise cannot_write("a weight's input order does not give each input one column")
    return chosen % weight.columns
