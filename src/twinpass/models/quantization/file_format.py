"""`FileFormat`: what the reader of one kind of quantised checkpoint does, and the checks of a config's entries."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from .layout import Layout

Entries = Mapping[str, Any]  # of a `quantization_config`, or of a table in it
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class StoredWeight:
    """The tensors in which a file holds one quantised matrix `[N, K]`, or a stack of experts' matrices `[E, N, K]`."""

    module_names: Sequence[str]  # the stored name first, and then others by which a config may know the module
    tensors: Mapping[str, Tensor]  # by their roles, which are how their names end, such as "weight_scale"
    shape: tuple[int, ...]  # that the model's config implies

    def expect(self, role: str, shape: Sequence[int] | None, *dtypes: torch.dtype) -> Tensor:
        """Return a tensor. Raise unless it is stored, with one of these dtypes and, unless that is None, this shape."""
        if role not in self.tensors:
            raise ValueError(f"its {role} is missing")
        tensor = self.tensors[role]
        if tensor.dtype not in dtypes:
            raise ValueError(f"its {role} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if shape is not None and tensor.shape != tuple(shape):
            raise ValueError(f"its {role} has the shape {list(tensor.shape)}, and the config implies {list(shape)}")
        return tensor


class FileFormat(ABC):
    """One `quant_method`. It is made from a `quantization_config`, and raises if it cannot read what that describes.

    Attributes:
        ROLES: How the names end of the tensors that describe a quantised weight, beside "weight" itself.
        agreeing_arguments: The values of `quantization=` that such a checkpoint already satisfies.
        is_weight_only: Whether it has FP8 weights, and the config leaves the inputs of them all unrounded.
        remarks: What `to_weight` has found and the user should be told, as the keys of a dict.
    """

    ROLES: ClassVar[tuple[str, ...]]
    agreeing_arguments: tuple[str, ...]
    is_weight_only = False

    def __init__(self, entries: Entries) -> None:
        self.remarks: dict[str, int] = {}  # each with its level for `logging`

    @abstractmethod
    def planned_layout(self, module_names: Sequence[str], in_features: int) -> Layout | None:
        """Return the layout that the config gives a module, or None for floats. Random weights follow this."""

    @abstractmethod
    def check(self, stored: StoredWeight) -> None:
        """Raise `ValueError` unless the tensors' shapes and dtypes fit the config. They may have no values yet."""

    @abstractmethod
    def to_weight(self, matrix: StoredWeight) -> QuantizedWeight:
        """Convert a checked matrix without loss, or raise `ValueError` if its values contradict the config."""

    def matrices(self, stored: StoredWeight, device: torch.device) -> Iterator[QuantizedWeight]:
        """Convert a checked matrix, or each expert of a stack in turn, into memory of its own on the device."""
        *experts, rows, columns = stored.shape
        for index in range(experts[0]) if experts else [...]:
            tensors = {role: tensor[index].to(device, copy=True) for role, tensor in stored.tensors.items()}
            yield self.to_weight(replace(stored, tensors=tensors, shape=(rows, columns)))

    @abstractmethod
    def shape_of(self, module_names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        """Return the shape that a weight's tensors imply, for a module that no config of ours describes."""


def read_choice(entries: Entries, name: str, choices: Sequence[Any], default: Any = None) -> Any:
    """Return an entry that must be one of the choices. Null is the default, and the case of letters does not count."""
    value = default if entries.get(name) is None else entries[name]
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{name} {value!r} is not supported; twinpass reads {listed}")
    return value


def read_flag(entries: Entries, name: str, default: bool) -> bool:
    """Return an entry that must be true or false."""
    value = default if entries.get(name) is None else entries[name]
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return value


def read_group_size(entries: Entries, default: int | None = None) -> int | None:
    """Return the entry `group_size`, or None if it is -1, which makes each row one group."""
    value = default if entries.get("group_size") is None else entries["group_size"]
    if type(value) is not int or (value < 1 and value != -1):
        raise ValueError(f"group_size must be a positive integer or -1, not {value!r}")
    return None if value == -1 else value


def read_block(entries: Entries, name: str) -> tuple[int, int]:
    """Return an entry that gives the rows and the columns of a block."""
    value = entries.get(name)
    if isinstance(value, str) and all(size.isdecimal() for size in value.split("x")):  # older configs have "128x128"
        value = [int(size) for size in value.split("x")]
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        raise ValueError(f"{name} must be two positive integers, not {value!r}")
    return value[0], value[1]


def read_names(entries: Entries, *names: str) -> list[str]:
    """Return the strings in some entries that list modules."""
    listed: list[str] = []
    for name in names:
        value = entries.get(name) or []
        if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
            raise ValueError(f"{name} must be a list of strings, not {value!r}")
        listed += value
    return listed


def is_listed(module_names: Sequence[str], listed: Sequence[str]) -> bool:
    """Return whether a list like `modules_to_not_convert` has the module or a parent, by any run of its name's parts.

    A `*` stands for a number, as in gpt-oss's "model.layers.*.self_attn".
    """
    dotted = [f".{name}." for name in module_names]
    dotted += [".".join("*" if part.isdecimal() else part for part in name.split(".")) for name in dotted]
    return any(f".{entry.strip('.')}." in name for entry in listed for name in dotted)
