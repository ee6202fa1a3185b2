"""Block FP8 as Qwen and DeepSeek publish it, and finding the blocks of rows that share their scales."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from ....ops.quantized import QuantizedWeight
from ....ops.quantized.formats import scale_values
from .common import Contents, Encoding, regrouped

_USUAL_BLOCK_ROWS = 128


def encode_fp8_blocks(contents: Contents, block: tuple[int, int]) -> Encoding:
    """Plan a checkpoint with `quant_method` "fp8", for FP8 matrices alone and their `block_shape`."""

    def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
        scales = block_scales(scale_values(weight.scales, torch.float32), weight, block)
        return {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}

    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "modules_to_not_convert": [*contents.float_layers, *contents.float_parts],
    }
    return Encoding(config, encode)


def block_shape(weights: Collection[QuantizedWeight], preferred: tuple[int, int] | None = None) -> tuple[int, int]:
    """Return the rows and columns of the largest block, up to `preferred`, within which no weight's scale changes."""
    block_rows, block_columns = preferred or (_USUAL_BLOCK_ROWS, 0)
    for weight in weights:
        rows_that_change = (weight.scales[1:] != weight.scales[:-1]).any(1).nonzero().flatten() + 1
        block_rows = math.gcd(block_rows, *rows_that_change.tolist())
        if weight.group_size < weight.columns:
            block_columns = math.gcd(block_columns, weight.group_size)
    return block_rows, block_columns or max(weight.columns for weight in weights)


def block_scales(scales: Tensor, weight: QuantizedWeight, block: tuple[int, int]) -> Tensor:
    """Return one of a weight's `scales[N, groups]` for each block."""
    block_rows, block_columns = block
    return regrouped(scales[::block_rows], weight, block_columns)
