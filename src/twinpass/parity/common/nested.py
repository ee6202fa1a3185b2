"""The tensors inside arguments and results: finding, replacing and pairing them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

from torch import Tensor


def map_tensors(value: Any, change: Callable[[str, Tensor], Tensor], path: str = "", mutable: bool = True) -> Any:
    """`value` with `change(path, tensor)` for each tensor. A container is copied only if something in it changes.

    With `mutable=False` only tuples are entered, since a callee's writes to a copied list would be lost.
    """
    if isinstance(value, Tensor):
        return change(path, value)
    items: dict[Any, Any]
    if isinstance(value, tuple):
        items = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif mutable and isinstance(value, list | Mapping):
        items = dict(enumerate(value)) if isinstance(value, list) else dict(value)
    elif mutable and dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value
    new = {key: map_tensors(old, change, f"{path}.{key}".lstrip("."), mutable) for key, old in items.items()}
    changed = {key: item for key, item in new.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list(new.values()))
    rebuilt: Any = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, list | Mapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # it may be frozen
    return rebuilt


def find_tensors(value: Any, path: str = "", mutable: bool = True) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(value, found.setdefault, path, mutable)
    return found


class Form(NamedTuple):
    """What decides whether two tensors can be compared."""

    shape: tuple[int, ...]
    floating: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.is_floating_point())

    def matches(self, other: "Form") -> bool:
        """True if one shape only merges dimensions of the other, as `[B * T, H]` does of `[B, T, H]`."""
        mine, theirs = ({1, *accumulate(form.shape, mul)} for form in (self, other))
        return self.floating == other.floating and max(mine) == max(theirs) and (mine <= theirs or theirs <= mine)

    def __str__(self) -> str:
        return f"{'floats' if self.floating else 'integers'} {list(self.shape)}"


Forms = Mapping[str, Form]


def broadcast(tensor: Tensor, form: Form) -> Tensor:
    """A constant `[1, T, D]` that serves a whole batch, as RoPE's tables do, repeated to match `[B, T, D]`."""
    if tensor.requires_grad or tensor.ndim < 3 or len(tensor) > 1 or (copies := prod(form.shape) // tensor.numel()) < 2:
        return tensor
    repeated = tensor.expand(copies, *tensor.shape[1:])
    return repeated if Form.of(repeated).matches(form) else tensor


def pair_outputs(candidate: Forms, reference: Forms) -> dict[str, str]:
    """By name or position. Containers of different kinds pair in order. A pair's forms need not match."""
    if common := {path: path for path in candidate if path in reference}:
        return common
    pairs: dict[str, str] = {}
    for strict in (True, False):
        for path, form in candidate.items():
            free = (p for p in reference if p not in pairs.values() and (form.matches(reference[p]) or not strict))
            if path not in pairs and (partner := next(free, None)) is not None:
                pairs[path] = partner
    return pairs


def pair_inputs(candidate: Forms, reference: Forms) -> dict[str, str]:
    """Floating arguments of the same name, and the first of each side whatever it is called."""
    mine, theirs = ([path for path, form in forms.items() if form.floating] for forms in (candidate, reference))
    pairs = {path: path for path in mine if path in theirs}
    if mine and theirs and mine[0] not in pairs and theirs[0] not in pairs:
        pairs[mine[0]] = theirs[0]
    return {path: partner for path, partner in pairs.items() if candidate[path].matches(reference[partner])}
