"""The format of bitsandbytes, for NF4. It flattens a matrix, and gives each block of that a scale."""

import json

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from ....ops.quantized.formats import NF4_LEVELS, scale_values
from .common import TRANSFORMERS, Contents, Encoding, cannot_write, dividing_group_size, is_expert, regrouped

_BLOCK_SIZES = (4096, 2048, 1024, 512, 256, 128, 64)
_USUAL_BLOCK_SIZE = 64
_ZERO_CODE = NF4_LEVELS.index(0.0)


def encode_nf4(contents: Contents) -> Encoding:
    """Plan a checkpoint with `quant_method` "bitsandbytes". The scales stay in fp32, since rounding would lose some."""
    dtype_name = str(torch.float32 if contents.dtype.itemsize > 2 else contents.dtype).removeprefix("torch.")
    for module, weight in contents.matrices.items():
        if _find_blocks(weight) is None:
            raise cannot_write(f"the groups of {module} are not the blocks of 64 or more that bitsandbytes has")

    def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
        blocks = _find_blocks(weight)
        assert blocks is not None
        block_size, scales = blocks
        codes = F.pad(weight.unpacked_codes().flatten(), (0, weight.numel() % 2), value=_ZERO_CODE)
        state = {"quant_type": "nf4", "blocksize": block_size, "dtype": dtype_name, "shape": list(weight.shape)}
        return {
            "weight": (codes[::2] << 4 | codes[1::2])[:, None],
            "weight.absmax": scales,
            "weight.quant_map": torch.tensor(NF4_LEVELS, dtype=torch.float32),
            "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
        }

    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": dtype_name,
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_use_double_quant": False,
        "llm_int8_skip_modules": [*contents.float_layers, *contents.float_parts],
    }
    has_experts = any(map(is_expert, contents.matrices))
    return Encoding(config, encode, {TRANSFORMERS: "its experts are NF4"} if has_experts else {})


def _find_blocks(weight: QuantizedWeight) -> tuple[int, Tensor] | None:
    """Return a block size within which the flattened weight's scale never changes, and the fp32 scales `[blocks]`."""
    unit = dividing_group_size([weight])  # columns that share a scale
    scales = regrouped(scale_values(weight.scales, torch.float32), weight, unit).flatten()
    changes = ((scales[1:] != scales[:-1]).nonzero().flatten() + 1) * unit
    for block_size in _BLOCK_SIZES:
        if block_size <= max(weight.group_size, _USUAL_BLOCK_SIZE) and not (changes % block_size).any():
            block_starts = torch.arange(0, weight.numel(), block_size, device=scales.device)
            return block_size, scales[block_starts // unit]
    return None
