"""The `quant_method` "awq", in AutoAWQ's GEMM layout.

`qweight [K, N / 8]` and `qzeros [K / G, N / 8]` are int32, and `scales` is `[K / G, N]`. From the lowest, a word's
nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ...ops.runtime.backend import ceil_div
from .file_format import (
    FLOAT_DTYPES,
    Entries,
    FileFormat,
    StoredWeight,
    is_listed,
    read_choice,
    read_flag,
    read_group_size,
    read_names,
)
from .integers import expect_symmetric, integer_weight, unpack_lowest_first, words_for
from .layout import Layout

_BITS = 4
_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class AWQFormat(FileFormat):
    """Reads `qweight`, `qzeros` and `scales`."""

    ROLES = ("qweight", "qzeros", "scales")
    agreeing_arguments = ("awq", "awq_marlin", "int4")

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        entries = {_OLDER_NAMES.get(name, name): value for name, value in entries.items()}
        read_choice(entries, "bits", [_BITS], default=_BITS)
        for name in ("version", "format", "checkpoint_format"):  # which of these a config has depends on its writer
            read_choice(entries, name, ["gemm"], default="gemm")
        if entries.get("backend") in ("llm-awq", "llm_awq"):
            raise ValueError("the backend llm-awq packs its weights in another way; twinpass reads AutoAWQ's 'gemm'")
        self._group_size = read_group_size(entries, default=128)
        self._has_zeros = read_flag(entries, "zero_point", default=True)
        self._float_modules = read_names(entries, "modules_to_not_convert")

    def planned_layout(self, module_names: Sequence[str], in_features: int) -> Layout | None:
        if is_listed(module_names, self._float_modules):
            return None
        return Layout("int4", self._group_size or in_features, has_zeros=self._has_zeros)

    def check(self, stored: StoredWeight) -> None:
        *experts, rows, columns = stored.shape
        groups = ceil_div(columns, self._group_size or columns)
        stored.expect("qweight", (*experts, columns, words_for(rows, _BITS)), torch.int32)
        stored.expect("scales", (*experts, groups, rows), *FLOAT_DTYPES)
        if self._has_zeros or "qzeros" in stored.tensors:
            stored.expect("qzeros", (*experts, groups, words_for(rows, _BITS)), torch.int32)
        if "weight" in stored.tensors:
            raise ValueError("it has both qweight and weight")

    def to_weight(self, matrix: StoredWeight) -> QuantizedWeight:
        rows, columns = matrix.shape
        tensors = matrix.tensors
        if not self._has_zeros and "qzeros" in tensors:
            expect_symmetric(_unpack_outputs(tensors["qzeros"], rows), _BITS, "qzeros")
        return integer_weight(
            _unpack_outputs(tensors["qweight"], rows),
            tensors["scales"].T,
            _unpack_outputs(tensors["qzeros"], rows) if self._has_zeros else None,
            bits=_BITS,
            group_size=self._group_size or columns,
            column_groups=None,
        )

    def shape_of(self, module_names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        *experts, columns, _ = tensors["qweight"].shape
        return (*experts, tensors["scales"].shape[-1], columns)


def _unpack_outputs(words: Tensor, rows: int) -> Tensor:
    """Turn `words[M, N / 8]` into uint8 `[N, M]`."""
    nibbles = unpack_lowest_first(words, _BITS, 8 * words.shape[1])
    even_and_odd = nibbles.unflatten(1, (-1, 2, 4))
    return even_and_odd.permute(1, 3, 2, 0).flatten(0, 2)[:rows]
