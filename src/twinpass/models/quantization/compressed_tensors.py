"""The `quant_method` "compressed-tensors", which llm-compressor writes: FP8, or packed integers of 4 or 8 bits.

FP8 has `weight` and a `weight_scale` for the tensor, each row, each group or each block. Integers have `weight_packed`,
int32 words of value + 2^(bits - 1) with the lowest bits first, and `weight_scale [N, K / G]`. Any `weight_zero_point`
is packed in the same way along N, and any `weight_g_idx [K]` has the group of each input.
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
    read_block,
    read_choice,
    read_flag,
    read_group_size,
    read_names,
)
from .fp8 import BlockShape, check_fp8, fp8_weight
from .integers import expect_symmetric, integer_weight, is_in_order, unpack_lowest_first, words_for
from .layout import Layout
from .patterns import Patterns
from .rounding import FP8_WEIGHT_ONLY

_PATTERN = "re:"  # how a regular expression begins in `targets` and `ignore`
_ZEROS = "weight_zero_point"
_PACKED = "pack-quantized"
_FP8_FORMATS = ("float-quantized", "naive-quantized")
_MIXED = "mixed-precision"  # the config's format if its groups name their own


class _Scheme(NamedTuple):
    """One of the config's groups."""

    format: str  # "fp8", "int4" or "int8"
    strategy: str  # "tensor", "channel", "group" or "block"
    block: BlockShape | None  # None if a row has one scale
    is_symmetric: bool
    has_activation_order: bool
    rounds_input: bool

    @property
    def bits(self) -> int:
        """The size of a code."""
        return 4 if self.format == "int4" else 8

    def group_size(self, in_features: int) -> int:
        """Return how many columns of a row share a scale."""
        return in_features if self.block is None else min(self.block[1], in_features)


class _Targets:
    """A list like `targets` or `ignore`, of modules' names, classes' names and regular expressions."""

    def __init__(self, targets: Sequence[str], origin: str) -> None:
        self._plain = set(targets)
        self._expressions = sorted(target for target in self._plain if target.startswith(_PATTERN))
        self._patterns = Patterns((target.removeprefix(_PATTERN) for target in self._expressions), origin)

    def find(self, module_names: Sequence[str]) -> str | None:
        """Return the entry that matches a module: a name before a pattern, and a pattern before a class."""
        if named := [name for name in module_names if name in self._plain]:
            return named[0]
        if (index := self._patterns.first_match(module_names)) is not None:
            return self._expressions[index]
        class_name = "Embedding" if module_names[0].endswith("embed_tokens") else "Linear"
        return class_name if class_name in self._plain else None


class CompressedTensorsFormat(FileFormat):
    """Reads the formats "float-quantized" and "pack-quantized"."""

    ROLES = ("weight_packed", "weight_scale", "weight_shape", _ZEROS, "weight_g_idx")

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        _refuse_other_compression(entries)
        groups = entries.get("config_groups") or {}
        if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
            raise ValueError(f"config_groups must map names to tables with targets and weights, not {groups!r}")
        self._scheme_of_target: dict[str, _Scheme] = {}
        for name, group in groups.items():
            if group.get("weights") is None:  # it is about attention's inputs
                continue
            try:
                scheme = _read_scheme(group, group.get("format") or entries.get("format"))
                self._scheme_of_target |= dict.fromkeys(read_names(group, "targets"), scheme)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if not self._scheme_of_target:
            raise ValueError(
                "config_groups quantises no weights; to run floats, override quantization_config with None "
                "(in a command, --set quantization_config=null)"
            )
        self._targets = _Targets(list(self._scheme_of_target), "targets")
        self._ignored = _Targets(read_names(entries, "ignore"), "ignore")

        formats = {scheme.format for scheme in self._scheme_of_target.values()}
        fp8_groups = [scheme for scheme in self._scheme_of_target.values() if scheme.format == "fp8"]
        self.is_weight_only = bool(fp8_groups) and not any(scheme.rounds_input for scheme in fp8_groups)
        own_names = ["int4"] if "int4" in formats else ["fp8"] if formats == {"fp8"} else []
        weight_only = [FP8_WEIGHT_ONLY] if "fp8" in formats else []
        self.agreeing_arguments = ("compressed-tensors", "compressed_tensors", *own_names, *weight_only)

    def planned_layout(self, module_names: Sequence[str], in_features: int) -> Layout | None:
        target = self._targets.find(module_names)
        if target is None or self._ignored.find(module_names) is not None:
            return None
        scheme = self._scheme_of_target[target]
        return Layout(scheme.format, scheme.group_size(in_features), not scheme.is_symmetric, scheme.rounds_input)

    def check(self, stored: StoredWeight) -> None:
        if (entry := self._ignored.find(stored.module_names[:1])) is not None:
            raise ValueError(f"the config's ignore has {entry!r}, which says that it is not quantised")
        scheme = self._scheme_of(stored.module_names)
        if scheme.format != "fp8":
            _check_packed(stored, scheme)
            return
        check_fp8(stored, "weight_scale", scheme.block)
        if integer_roles := [role for role in ("weight_packed", "weight_g_idx") if role in stored.tensors]:
            raise ValueError(f"it has a {integer_roles[0]}, and the config says that it is FP8")

    def to_weight(self, matrix: StoredWeight) -> QuantizedWeight:
        scheme = self._scheme_of(matrix.module_names)
        if scheme.format != "fp8":
            return self._packed_weight(matrix, scheme)
        if _ZEROS in matrix.tensors and matrix.tensors[_ZEROS].float().any():
            raise ValueError(f"it is FP8, and its {_ZEROS} is not 0")
        return fp8_weight(matrix, "weight_scale", scheme.block, rounds_input=scheme.rounds_input)

    def shape_of(self, module_names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        if "weight_packed" not in tensors:
            return tuple(tensors["weight"].shape)
        return (*tensors["weight_packed"].shape[:-1], int(tensors["weight_shape"].flatten()[-1]))

    def _scheme_of(self, module_names: Sequence[str]) -> _Scheme:
        """Return the scheme of a module that is stored quantised.

        A target may be a class of the writer's model, which names do not show. If there is one scheme, that is it.
        """
        if (target := self._targets.find(module_names)) is not None:
            return self._scheme_of_target[target]
        schemes = set(self._scheme_of_target.values())
        if len(schemes) > 1:
            raise ValueError("the targets of none of the config_groups match it")
        return schemes.pop()

    def _packed_weight(self, matrix: StoredWeight, scheme: _Scheme) -> QuantizedWeight:
        rows, columns = matrix.shape
        tensors = matrix.tensors
        if "weight_shape" in tensors and tensors["weight_shape"].flatten()[-1] != columns:
            raise ValueError(f"its weight_shape is {tensors['weight_shape'].tolist()}, not {[rows, columns]}")
        group_size = scheme.group_size(columns)
        groups_shape = (rows, ceil_div(columns, group_size))
        zeros = _zero_points(tensors[_ZEROS], scheme.bits, groups_shape) if _ZEROS in tensors else None
        if zeros is not None and scheme.is_symmetric:
            expect_symmetric(zeros, scheme.bits, _ZEROS)
            zeros = None
        column_groups = tensors.get("weight_g_idx")
        if column_groups is not None and (is_in_order(column_groups, group_size) or (column_groups == -1).all()):
            self.remarks["a weight_g_idx that leaves the inputs in their order is not kept"] = logging.INFO
            column_groups = None
        return integer_weight(
            unpack_lowest_first(tensors["weight_packed"], scheme.bits, columns),
            tensors["weight_scale"].reshape(-1, groups_shape[1]).expand(groups_shape),
            zeros,
            bits=scheme.bits,
            group_size=group_size,
            column_groups=column_groups,
        )


def _refuse_other_compression(entries: Entries) -> None:
    """Refuse what changes the weights' storage or meaning beside their quantisation."""
    sparsity = entries.get("sparsity_config") or {}
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":  # dense only reports the zeros
        raise ValueError("weights in a sparse format (sparsity_config) are not supported")
    if entries.get("moe_sparsity_config"):
        raise ValueError("pruned experts (moe_sparsity_config) are not supported")
    if entries.get("transform_config"):
        raise ValueError("transforms around the products (transform_config) are not supported")


def _read_scheme(group: Entries, storage: object) -> _Scheme:
    """Read one of `config_groups`. `storage` is its format, or else the config's."""
    weights = group["weights"]
    inputs = group.get("input_activations")
    if not isinstance(weights, dict) or not isinstance(inputs, dict | None):
        raise ValueError("weights and input_activations must be tables")
    is_float = read_choice(weights, "type", ["int", "float"], default="int") == "float"
    if is_float and weights.get("num_bits", 8) != 8:
        raise ValueError(f"floats of {weights['num_bits']} bits, as in NVFP4 ({storage}), are not supported")
    bits = read_choice(weights, "num_bits", [8] if is_float else [4, 8], default=8)
    if inputs is not None and not (is_float and inputs.get("type") == "float" and inputs.get("num_bits", 8) == 8):
        raise ValueError(
            f"W{bits}A{inputs.get('num_bits', 8)} with {inputs.get('type', 'int')} input_activations is not supported; "
            "twinpass reads FP8, and integer weights with 16-bit inputs"
        )
    if storage == "dense":
        raise ValueError("the format 'dense' holds floats with their scales; save the model with save_compressed=True")
    storages = _FP8_FORMATS if is_float else (_PACKED,)
    if storage != _MIXED:
        read_choice({"format": storage}, "format", storages, default=storages[0])
    is_symmetric = read_flag(weights, "symmetric", default=True)
    if is_float and not is_symmetric:
        raise ValueError("FP8 with zero points (symmetric: false) is not supported")
    if weights.get("dynamic"):
        raise ValueError("weights with dynamic scales are not supported")
    strategy, block = _read_strategy(weights, is_float)
    return _Scheme(
        format="fp8" if is_float else f"int{bits}",
        strategy=strategy,
        block=block,
        is_symmetric=is_symmetric,
        has_activation_order=strategy == "group" and weights.get("actorder") in (True, "group", "dynamic"),
        rounds_input=inputs is not None,
    )


def _read_strategy(weights: Entries, is_float: bool) -> tuple[str, BlockShape | None]:
    """Return what has a scale of its own, and its size unless it is a row or more."""
    stated_size = weights.get("group_size")
    implied = "tensor" if stated_size is None else "channel" if stated_size == -1 else "group"
    strategies = ["tensor", "channel", "group", *(["block"] if is_float else [])]
    strategy = read_choice(weights, "strategy", strategies, default=implied)
    if strategy == "block":
        return strategy, read_block(weights, "block_structure")
    group_size = read_group_size(weights) if strategy == "group" else None
    return strategy, None if group_size is None else (1, group_size)


def _check_packed(stored: StoredWeight, scheme: _Scheme) -> None:
    *experts, rows, columns = stored.shape
    groups = ceil_div(columns, scheme.group_size(columns))
    scales_shape = (*experts, 1) if scheme.strategy == "tensor" else (*experts, rows, groups)
    stored.expect("weight_packed", (*experts, rows, words_for(columns, scheme.bits)), torch.int32)
    stored.expect("weight_scale", scales_shape, *FLOAT_DTYPES)
    if "weight_shape" in stored.tensors:
        stored.expect("weight_shape", (*experts, 2), torch.int64, torch.int32)
    if _ZEROS in stored.tensors or not scheme.is_symmetric:
        is_packed = stored.expect(_ZEROS, None, torch.int32, torch.int8).dtype == torch.int32  # older files' are not
        zeros_shape = (*experts, words_for(rows, scheme.bits), groups) if is_packed else scales_shape
        stored.expect(_ZEROS, zeros_shape, torch.int32, torch.int8)
    if "weight_g_idx" in stored.tensors or scheme.has_activation_order:
        stored.expect("weight_g_idx", (*experts, columns), torch.int32, torch.int64)
    if "weight" in stored.tensors:
        raise ValueError("it has both weight_packed and weight")


def _zero_points(stored_zeros: Tensor, bits: int, shape: tuple[int, int]) -> Tensor:
    """Return the zero points as uint8 codes `[N, groups]`. Those that are not packed are signed."""
    if stored_zeros.dtype == torch.int32:
        return unpack_lowest_first(stored_zeros.T, bits, shape[0]).T
    codes = stored_zeros.int() + 2 ** (bits - 1)
    if codes.min() < 0 or codes.max() >= 2**bits:
        raise ValueError(f"its {_ZEROS} does not fit into {bits} bits")
    return codes.to(torch.uint8).reshape(-1, shape[1]).expand(shape)
