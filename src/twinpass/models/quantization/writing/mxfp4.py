"""The format of gpt-oss: stacked experts in MXFP4, and floats everywhere else."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from .common import cannot_write

_GROUP_SIZE = 32

MXFP4_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def check_mxfp4(weights: Mapping[str, object]) -> None:
    """Raise unless, of a model's weights, all the experts are in MXFP4 and no others are quantised."""
    for name, weight in weights.items():
        is_experts = name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
        is_mxfp4 = (
            isinstance(weight, QuantizedWeight)
            and (weight.format, weight.group_size, weight.scales.dtype) == ("fp4", _GROUP_SIZE, torch.uint8)
            and weight.columns % _GROUP_SIZE == 0
        )
        if is_experts and not is_mxfp4:
            raise cannot_write(f"an MXFP4 checkpoint has all its experts in that format, and {name} is not")
        if not is_experts and isinstance(weight, QuantizedWeight):
            raise cannot_write(f"an MXFP4 checkpoint has only its experts quantised, and {name} is too")


def mxfp4_tensors(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return the two tensors of a stack of experts `[E, N, K]`, by their names."""
    blocks = torch.empty((*weight.scales.shape, _GROUP_SIZE // 2), dtype=torch.uint8, device="cpu")
    for expert in range(len(weight)):
        codes = weight.expert(expert).unpacked_codes().unflatten(-1, (-1, _GROUP_SIZE))
        blocks[expert] = codes[..., ::2] | codes[..., 1::2] << 4
    return {f"{name}_blocks": blocks, f"{name}_scales": weight.scales}
