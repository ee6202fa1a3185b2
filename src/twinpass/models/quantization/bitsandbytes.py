"""The `quant_method` "bitsandbytes", with 4-bit NormalFloat (NF4) codes.

`weight` has the codes of the flattened matrix, two to a byte with the high nibble first, viewed as any dtype.
`weight.absmax` has a scale for each block of it. Under double quantisation those scales are bytes that index
`weight.nested_quant_map`, with scales of their own and an offset. The sizes are JSON, in the tensor `_STATE`.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ...ops.quantized.formats import NF4_LEVELS
from ...ops.quantized.quantizers import NF4_BLOCK_SIZE, spread_block_scales
from ...ops.runtime.backend import ceil_div
from .file_format import FLOAT_DTYPES, Entries, FileFormat, StoredWeight, is_listed, read_choice, read_names
from .layout import Layout

_STATE = "weight.quant_state.bitsandbytes__nf4"
_FP4_STATE = "weight.quant_state.bitsandbytes__fp4"
_SCALES = "weight.absmax"
_LEVELS = "weight.quant_map"
_NESTED_SCALES = "weight.nested_absmax"
_NESTED_LEVELS = "weight.nested_quant_map"
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_NARROW_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class BitsAndBytesFormat(FileFormat):
    """Reads a `Params4bit` as bitsandbytes saves it."""

    ROLES = (_STATE, _FP4_STATE, _SCALES, _LEVELS, _NESTED_SCALES, _NESTED_LEVELS)
    agreeing_arguments = ("bitsandbytes", "nf4")

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        if entries.get("load_in_8bit") or not (entries.get("load_in_4bit") or entries.get("_load_in_4bit")):
            raise ValueError("8-bit weights (load_in_8bit) are not supported; twinpass reads load_in_4bit with 'nf4'")
        read_choice(entries, "bnb_4bit_quant_type", ["nf4"], default="fp4")
        self._float_modules = read_names(entries, "llm_int8_skip_modules")

    def planned_layout(self, module_names: Sequence[str], in_features: int) -> Layout | None:
        return None if is_listed(module_names, self._float_modules) else Layout("nf4", NF4_BLOCK_SIZE)

    def check(self, stored: StoredWeight) -> None:
        if _FP4_STATE in stored.tensors:
            raise ValueError("its codes are bitsandbytes' fp4, and the config says nf4")
        stored.expect(_STATE, None, torch.uint8)
        codes = stored.expect("weight", None, torch.uint8, torch.int8, *FLOAT_DTYPES)
        length = ceil_div(math.prod(stored.shape), 2 * codes.itemsize)
        if codes.numel() != length:
            raise ValueError(
                f"its weight has the shape {list(codes.shape)}, and the config implies [{length}, 1], "
                f"for the codes of {list(stored.shape)}"
            )
        stored.expect(_LEVELS, [len(NF4_LEVELS)], torch.float32)
        if _NESTED_SCALES in stored.tensors or _NESTED_LEVELS in stored.tensors:
            stored.expect(_NESTED_SCALES, None, torch.float32)
            stored.expect(_NESTED_LEVELS, [256], torch.float32)
            stored.expect(_SCALES, None, torch.uint8)
        else:
            stored.expect(_SCALES, None, *FLOAT_DTYPES)

    def to_weight(self, matrix: StoredWeight) -> QuantizedWeight:
        return next(self.matrices(matrix, matrix.tensors["weight"].device))

    def matrices(self, stored: StoredWeight, device: torch.device) -> Iterator[QuantizedWeight]:
        """Convert a matrix, or each expert of a stack, which is flattened whole, so that a block may span two."""
        state = _read_state(stored.tensors)
        if state.get("shape") != list(stored.shape):
            raise ValueError(f"its quant_state has the shape {state.get('shape')}, not {list(stored.shape)}")
        if stored.tensors[_LEVELS].tolist() != torch.tensor(NF4_LEVELS, dtype=torch.float32).tolist():
            raise ValueError(f"its {_LEVELS} does not hold the levels of NF4")
        block_size = read_choice(state, "blocksize", _BLOCK_SIZES)
        rows, columns = stored.shape[-2:]
        all_rows = math.prod(stored.shape[:-1])
        scales = spread_block_scales(_block_scales(stored, state, block_size), block_size, all_rows, columns)
        stored_bytes = stored.tensors["weight"].flatten().view(torch.uint8)
        for first_row in range(0, all_rows, rows):
            start = first_row * columns
            pairs = stored_bytes[start // 2 : ceil_div(start + rows * columns, 2)].to(device)
            codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[start % 2 :][: rows * columns]
            yield QuantizedWeight.from_codes(
                "nf4",
                codes.view(rows, columns),
                scales[first_row : first_row + rows].to(device, copy=True),
                group_size=math.gcd(columns, block_size),
                dtype=torch.float32,
            )

    def shape_of(self, module_names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        return tuple(_read_state(tensors)["shape"])


def _read_state(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    try:
        state = json.loads(tensors[_STATE].cpu().numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its quant_state is not valid JSON: {error}") from None
    if not isinstance(state, dict):
        raise ValueError("its quant_state is no JSON object")
    return state


def _block_scales(stored: StoredWeight, state: Entries, block_size: int) -> Tensor:
    """Return the scale of each block, in 16 bits if that loses nothing, as it does not for a weight that had 16."""
    num_blocks = ceil_div(math.prod(stored.shape), block_size)
    scales = stored.expect(_SCALES, [num_blocks], torch.uint8, *FLOAT_DTYPES)
    if _NESTED_SCALES not in stored.tensors:
        narrowed = scales.to(_NARROW_DTYPES.get(str(state.get("dtype")), scales.dtype))
        return narrowed if torch.equal(narrowed.float(), scales.float()) else scales
    nested_block_size = read_choice(state, "nested_blocksize", _BLOCK_SIZES)
    offset = state.get("nested_offset")
    if not isinstance(offset, int | float):
        raise ValueError(f"its quant_state must have a number as nested_offset, not {offset!r}")
    nested_scales = stored.expect(_NESTED_SCALES, [ceil_div(num_blocks, nested_block_size)], torch.float32)
    levels = stored.tensors[_NESTED_LEVELS][scales.int()]
    return levels * nested_scales.repeat_interleave(nested_block_size)[:num_blocks] + float(offset)
