"""The `quant_method` "fp8": e4m3 weights with a scale for each block, as Qwen and DeepSeek publish them.

Without `weight_block_size` there is one scale for a matrix, as in Ministral 3 and in AutoFP8's files. The scale is
`weight_scale_inv` or `weight_scale`, and under either name it multiplies.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ...ops.runtime.backend import ceil_div
from .file_format import FLOAT_DTYPES, Entries, FileFormat, StoredWeight, is_listed, read_block, read_choice, read_names
from .layout import Layout
from .rounding import FP8_WEIGHT_ONLY

BlockShape = tuple[int, int]  # the rows and the columns that share a scale

_EXPONENT_DTYPES = (torch.float8_e8m0fnu, torch.uint8)  # of scales that are powers of two
_MAGNITUDE_BITS = 0x7F  # of e4m3; all are set in NaN


class FP8Format(FileFormat):
    """Reads `weight` and `weight_scale_inv`, or `weight_scale`."""

    ROLES = ("weight_scale_inv", "weight_scale")
    agreeing_arguments = ("fp8", FP8_WEIGHT_ONLY)

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        read_choice(entries, "fmt", ["e4m3"], default="e4m3")
        read_choice(entries, "activation_scheme", ["dynamic", "static"], default="dynamic")
        for name in ("expert_dtype", "store_dtype"):  # with which some experts have 4 bits
            read_choice(entries, name, ["fp8"], default="fp8")
        self._block = None if entries.get("weight_block_size") is None else read_block(entries, "weight_block_size")
        self._float_modules = read_names(entries, "modules_to_not_convert", "ignored_layers")

    def planned_layout(self, module_names: Sequence[str], in_features: int) -> Layout | None:
        if is_listed(module_names, self._float_modules):
            return None
        return Layout("fp8", in_features if self._block is None else self._block[1], rounds_input=True)

    def check(self, stored: StoredWeight) -> None:
        if all(role in stored.tensors for role in self.ROLES):
            raise ValueError("it has both weight_scale_inv and weight_scale")
        check_fp8(stored, self._scale_role(stored), self._block)

    def to_weight(self, matrix: StoredWeight) -> QuantizedWeight:
        return fp8_weight(matrix, self._scale_role(matrix), self._block, rounds_input=True)

    def shape_of(self, module_names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        return tuple(tensors["weight"].shape)

    def _scale_role(self, stored: StoredWeight) -> str:
        return "weight_scale" if "weight_scale" in stored.tensors else "weight_scale_inv"


def check_fp8(stored: StoredWeight, scale_role: str, block: BlockShape | None) -> None:
    """Check e4m3 codes and their scales. Without a block, a matrix has one scale, or one for each row.

    In a stack of experts it may also have two, for its gate and its up projection.
    """
    *experts, rows, columns = stored.shape
    stored.expect("weight", stored.shape, torch.float8_e4m3fn)
    if block is not None:
        shape = (*experts, ceil_div(rows, block[0]), ceil_div(columns, block[1]))
        stored.expect(scale_role, shape, *FLOAT_DTYPES, *_EXPONENT_DTYPES)
        return
    scales = stored.expect(scale_role, None, *FLOAT_DTYPES, *_EXPONENT_DTYPES)
    counts = (1, rows, 2) if experts and rows % 2 == 0 else (1, rows)
    endings = [(), *((count,) for count in counts), *((count, 1) for count in counts)]
    if not any(scales.shape == (*experts, *ending) for ending in endings):
        raise ValueError(
            f"its {scale_role} has the shape {list(scales.shape)}, and the config, which names no blocks, implies one "
            f"scale for a matrix or for each of its {rows} rows"
        )


def fp8_weight(
    matrix: StoredWeight, scale_role: str, block: BlockShape | None, *, rounds_input: bool
) -> QuantizedWeight:
    """Convert a matrix that `check_fp8` has passed. Each row gets a copy of its blocks' scales."""
    rows, columns = matrix.shape
    codes = matrix.tensors["weight"].view(torch.uint8)
    if (codes & _MAGNITUDE_BITS).amax() == _MAGNITUDE_BITS:
        raise ValueError("its weight holds NaN")
    scales = matrix.tensors[scale_role]
    if scales.dtype in _EXPONENT_DTYPES:
        scales = scales.view(torch.uint8)
    if block is None:
        scales = scales.reshape(-1, 1)
        block = (rows // len(scales), columns)
    block_of_row = torch.arange(rows, device=scales.device) // min(block[0], rows)
    return QuantizedWeight.from_codes(
        "fp8", codes, scales[block_of_row], group_size=block[1], dtype=torch.float32, rounds_input=rounds_input
    )
