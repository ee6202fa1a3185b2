"""GPTQ's format, for integer weights in activation order, which compressed-tensors no longer reads."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from ....ops.runtime.backend import ceil_div
from .common import Contents, Encoding, cannot_write, float_scales, is_expert, is_symmetric, pack_words, zero_points


def encode_gptq(contents: Contents) -> Encoding:
    """Plan a checkpoint with `quant_method` "gptq", for integer matrices of one format."""
    weights = list(contents.matrices.values())
    bits = weights[0].bits
    for module, weight in contents.matrices.items():
        if any(size % (32 // bits) for size in weight.shape):
            raise cannot_write(f"{module} is {list(weight.shape)}, and GPTQ needs multiples of {32 // bits}")
    group_size = _stated_group_size(contents.matrices)
    # The first version of the format, which every tool reads, stores each zero point less one.
    zero_offset = 1 if all(int(zero_points(weight).min()) > 0 for weight in weights) else 0

    def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
        codes = weight.unpacked_codes()
        columns = _column_of_each_feature(weight, codes)
        unused_groups = (0, ceil_div(weight.in_features, group_size) - weight.scales.shape[1])
        zeros = F.pad(zero_points(weight), unused_groups, value=2 ** (bits - 1))
        return {
            "qweight": pack_words(codes[:, columns], bits).T,
            "qzeros": pack_words((zeros - zero_offset).T, bits),
            "scales": F.pad(float_scales(weight, torch.float16), unused_groups).T,
            "g_idx": (columns // weight.group_size).int(),
        }

    symmetric = all(map(is_symmetric, weights))
    float_modules = [module for module in (*contents.float_layers, *contents.float_parts) if "lm_head" not in module]
    config: dict[str, Any] = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq" if zero_offset else "gptq_v2",
        "bits": bits,
        "group_size": group_size,
        "desc_act": True,
        "sym": symmetric,
        "lm_head": False,
    }
    if float_modules:
        config["dynamic"] = {rf"-:{re.escape(module)}(\..*)?$": {} for module in float_modules}
    caveats = [] if symmetric else ["vLLM cannot read GPTQ with zero points."]
    if any(map(is_expert, contents.matrices)):
        caveats.append("transformers cannot read GPTQ experts.")
    return Encoding(config, encode, tuple(caveats))


def _stated_group_size(matrices: Mapping[str, QuantizedWeight]) -> int:
    """Return a group size for the config that leaves each weight room for its groups. `g_idx` says where those lie."""
    largest = max(weight.group_size for weight in matrices.values())
    for group_size in (largest, *(2**power for power in reversed(range(largest.bit_length())))):
        if all(ceil_div(weight.in_features, group_size) >= weight.scales.shape[1] for weight in matrices.values()):
            return group_size
    raise cannot_write("a weight has more groups than inputs")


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
