"""The format of gpt-oss: stacked experts in MXFP4, and floats everywhere else."""

import torch
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from .common import Contents, Encoding, cannot_write

_GROUP_SIZE = 32
_FLOAT_MODULES = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


def encode_mxfp4(contents: Contents) -> Encoding:
    """Plan a checkpoint with `quant_method` "mxfp4", for a model whose experts alone are quantised, all in MXFP4."""
    if float_experts := [part for part in contents.float_parts if part.endswith(".experts")]:
        raise cannot_write(f"an MXFP4 checkpoint has all its experts in that format, and {float_experts[0]} is not")
    for name, weight in contents.matrices.items():
        if weight.ndim != 3:
            raise cannot_write(f"an MXFP4 checkpoint has only its experts quantised, and {name} is too")
        layout = (weight.format, weight.group_size, weight.scales.dtype)
        if layout != ("fp4", _GROUP_SIZE, torch.uint8) or weight.columns % _GROUP_SIZE:
            raise cannot_write(f"an MXFP4 checkpoint has all its experts in that format, and {name} is not")
    config = {"quant_method": "mxfp4", "modules_to_not_convert": list(_FLOAT_MODULES)}
    return Encoding(config, _encode, separator="_")


def _encode(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return the two tensors of a stack of experts `[E, N, K]`."""
    blocks = torch.empty((*weight.scales.shape, _GROUP_SIZE // 2), dtype=torch.uint8, device="cpu")
    for expert in range(len(weight)):
        codes = weight.expert(expert).unpacked_codes().unflatten(-1, (-1, _GROUP_SIZE))
        blocks[expert] = codes[..., ::2] | codes[..., 1::2] << 4
    return {"blocks": blocks, "scales": weight.scales}
