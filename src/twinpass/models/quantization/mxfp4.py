"""The `quant_method` "mxfp4", in which gpt-oss's experts are published.

`*_blocks` is uint8 `[E, N, K / 32, 16]`, two e2m1 codes to a byte with the low nibble first. `*_scales` is uint8
`[E, N, K / 32]`, where s means `2 ** (s - 127)`.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ...ops.runtime.backend import ceil_div
from .file_format import Entries, FileFormat, StoredWeight, is_listed, read_names
from .integers import unpack_lowest_first
from .layout import Layout

_BLOCK_SIZE = 32


class MXFP4Format(FileFormat):
    """Reads `*_blocks` and `*_scales`."""

    ROLES = ("blocks", "scales")
    agreeing_arguments = ("mxfp4",)

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        self._float_modules = read_names(entries, "modules_to_not_convert")

    def planned_layout(self, module_names: Sequence[str], in_features: int) -> Layout | None:
        is_quantized = is_listed(module_names, ["experts"]) and not is_listed(module_names, self._float_modules)
        return Layout("fp4", _BLOCK_SIZE) if is_quantized else None

    def check(self, stored: StoredWeight) -> None:
        scales_shape = (*stored.shape[:-1], ceil_div(stored.shape[-1], _BLOCK_SIZE))
        stored.expect("blocks", (*scales_shape, _BLOCK_SIZE // 2), torch.uint8)
        stored.expect("scales", scales_shape, torch.uint8, torch.float8_e8m0fnu)
        if "weight" in stored.tensors:
            raise ValueError("it is stored both as blocks and whole")

    def to_weight(self, matrix: StoredWeight) -> QuantizedWeight:
        codes = unpack_lowest_first(matrix.tensors["blocks"].flatten(1), 4, matrix.shape[1])
        scales = matrix.tensors["scales"].view(torch.uint8)
        return QuantizedWeight.from_codes("fp4", codes, scales, group_size=_BLOCK_SIZE, dtype=torch.float32)

    def shape_of(self, module_names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        *rows, blocks = tensors["scales"].shape
        return (*rows, blocks * _BLOCK_SIZE)
