"""The `quant_method` "gptq", as AutoGPTQ and GPTQModel write it.

With P codes to an int32 word, `qweight` is `[K / P, N]`, `qzeros` is `[K / G, N / P]` and `scales` is `[K / G, N]`.
`g_idx [K]` has the group of each input. The format "gptq" stores each zero point less one, and "gptq_v2" as it is.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
from .integers import expect_symmetric, integer_weight, is_in_order, unpack_lowest_first, words_for
from .layout import Layout
from .patterns import Patterns

_EXCLUDING = "-:"  # how a pattern in `dynamic` begins whose modules stay floats
_INCLUDING = "+:"
_FLOAT_BITS = (16, 32)


class _ModuleSettings(NamedTuple):
    """The entries that `dynamic` can override for some modules."""

    bits: int
    group_size: int | None  # None for a whole row
    is_symmetric: bool
    has_activation_order: bool


class GPTQFormat(FileFormat):
    """Reads `qweight`, `qzeros`, `scales` and `g_idx`."""

    ROLES = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        if entries.get("is_marlin_format"):
            raise ValueError("the weights are repacked for Marlin (is_marlin_format); use the plain GPTQ checkpoint")
        format_entry = "checkpoint_format" if entries.get("checkpoint_format") else "format"
        self._stores_zero_less_one = read_choice(entries, format_entry, ["gptq", "gptq_v2"], default="gptq") == "gptq"
        read_choice(entries, "pack_dtype", ["int32", "torch.int32"], default="int32")
        self._settings = _read_settings(entries)
        self._float_modules = read_names(entries, "modules_to_not_convert")

        dynamic = entries.get("dynamic") or {}
        if not isinstance(dynamic, dict) or not all(isinstance(table, dict | None) for table in dynamic.values()):
            raise ValueError(f"dynamic must map patterns to tables of entries, not {dynamic!r}")
        self._overrides = [_read_override(entries, pattern, table or {}) for pattern, table in dynamic.items()]
        self._override_patterns = Patterns(
            (pattern.removeprefix(_EXCLUDING).removeprefix(_INCLUDING) for pattern in dynamic), "dynamic"
        )
        self.agreeing_arguments = ("gptq", "gptq_marlin", *(["int4"] if self._settings.bits == 4 else []))

    def planned_layout(self, module_names: Sequence[str], in_features: int) -> Layout | None:
        settings = self._settings_of(module_names)
        if settings is None or is_listed(module_names, self._float_modules):
            return None
        return Layout(f"int{settings.bits}", settings.group_size or in_features, has_zeros=not settings.is_symmetric)

    def check(self, stored: StoredWeight) -> None:
        settings = self._required_settings(stored.module_names)
        *experts, rows, columns = stored.shape
        groups = ceil_div(columns, settings.group_size or columns)
        stored.expect("qweight", (*experts, words_for(columns, settings.bits), rows), torch.int32)
        stored.expect("scales", (*experts, groups, rows), *FLOAT_DTYPES)
        stored.expect("qzeros", (*experts, groups, words_for(rows, settings.bits)), torch.int32)
        if "g_idx" in stored.tensors or (settings.has_activation_order and groups > 1):
            stored.expect("g_idx", (*experts, columns), torch.int32, torch.int64)
        if "weight" in stored.tensors:
            raise ValueError("it has both qweight and weight")

    def to_weight(self, matrix: StoredWeight) -> QuantizedWeight:
        settings = self._required_settings(matrix.module_names)
        rows, columns = matrix.shape
        group_size = min(settings.group_size or columns, columns)
        column_groups = matrix.tensors.get("g_idx")
        if column_groups is not None and is_in_order(column_groups, group_size):
            self.remarks["a g_idx that leaves the inputs in their order is not kept"] = logging.INFO
            column_groups = None
        return integer_weight(
            unpack_lowest_first(matrix.tensors["qweight"].T, settings.bits, columns),
            matrix.tensors["scales"].T,
            self._zero_points(unpack_lowest_first(matrix.tensors["qzeros"], settings.bits, rows).T, settings),
            bits=settings.bits,
            group_size=group_size,
            column_groups=column_groups,
        )

    def shape_of(self, module_names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        *experts, words, rows = tensors["qweight"].shape
        if "g_idx" in tensors:
            return (*experts, rows, tensors["g_idx"].shape[-1])
        return (*experts, rows, words * 32 // self._required_settings(module_names).bits)

    def _zero_points(self, stored_zeros: Tensor, settings: _ModuleSettings) -> Tensor | None:
        """Return the zero points `[N, groups]`, or None for a symmetric weight."""
        largest_code = 2**settings.bits - 1
        zeros = (stored_zeros + 1) & largest_code if self._stores_zero_less_one else stored_zeros
        if not settings.is_symmetric:
            return zeros
        # Marlin's kernels never read a symmetric weight's zero points, so files with the wrong label went unnoticed.
        zeros_under_other_label = stored_zeros if self._stores_zero_less_one else stored_zeros + 1
        if (zeros_under_other_label == 2 ** (settings.bits - 1)).all():
            remark = "checkpoint_format does not fit the qzeros, so they are taken to be symmetric, as sym says"
            self.remarks[remark] = logging.WARNING
        else:
            expect_symmetric(zeros, settings.bits, "qzeros")
        return None

    def _settings_of(self, module_names: Sequence[str]) -> _ModuleSettings | None:
        """Return the settings of the first pattern in `dynamic` that matches, or else the config's own."""
        index = self._override_patterns.first_match(module_names)
        return self._settings if index is None else self._overrides[index]

    def _required_settings(self, module_names: Sequence[str]) -> _ModuleSettings:
        """Return the settings of a module that is stored quantised. Only its stored name can contradict that."""
        if (index := self._override_patterns.first_match(module_names[:1])) is None:
            return self._settings_of(module_names[1:]) or self._settings
        if (settings := self._overrides[index]) is None:
            raise ValueError("the config's dynamic says that it is not quantised")
        return settings


def _read_settings(entries: Entries) -> _ModuleSettings:
    for name in ("adapter", "rotation"):  # GPTQModel applies these around the product
        if entries.get(name):
            raise ValueError(f"{name} is not supported")
    return _ModuleSettings(
        bits=read_choice(entries, "bits", [4, 8]),
        group_size=read_group_size(entries, default=-1),
        is_symmetric=read_flag(entries, "sym", default=False),
        has_activation_order=read_flag(entries, "desc_act", default=False),
    )


def _read_override(entries: Entries, pattern: str, table: Entries) -> _ModuleSettings | None:
    """Return the settings of the modules that a pattern in `dynamic` matches, or None if they stay floats."""
    if pattern.startswith(_EXCLUDING) or table.get("bits") in _FLOAT_BITS:
        return None
    try:
        return _read_settings({**entries, **table})
    except ValueError as error:
        raise ValueError(f"dynamic, for {pattern!r}: {error}") from None
