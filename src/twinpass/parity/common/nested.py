"""Finding and replacing the tensors inside nested tuples, lists, dicts and dataclasses.

A tensor's *path* is the keys, indices and field names that lead to it, joined by dots, such as "hidden_states.0".
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def find_tensors(value: Any, path: str = "", *, tuples_only: bool = False) -> dict[str, Tensor]:
    """Return the tensors inside `value` by their paths, which start with `path`."""
    tensors: dict[str, Tensor] = {}
    map_tensors(value, tensors.setdefault, path, tuples_only=tuples_only)
    return tensors


def map_tensors(
    value: Any, replace: Callable[[str, Tensor], Tensor], path: str = "", *, tuples_only: bool = False
) -> Any:
    """Return `value` with `replace(path, tensor)` in place of each tensor.

    A container is copied only if something in it changes. `tuples_only` leaves the other containers alone. That is for
    a module's arguments, since what the module wrote to a copied list would be lost to its caller.
    """
    if isinstance(value, Tensor):
        return replace(path, value)
    if tuples_only and not isinstance(value, tuple):
        return value
    items = _items(value)
    changed = {}
    for key, item in items.items():
        new_item = map_tensors(item, replace, f"{path}.{key}".lstrip("."), tuples_only=tuples_only)
        if new_item is not item:
            changed[key] = new_item
    if not changed:
        return value

    if isinstance(value, tuple):
        make_tuple = getattr(type(value), "_make", type(value))  # a named tuple is built by `_make`
        return make_tuple(list((items | changed).values()))
    rebuilt: Any = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, list | Mapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # the dataclass may be frozen
    return rebuilt


def _items(value: Any) -> dict[Any, Any]:
    """Return a container's items by index, key or field name. Any other value has none."""
    if isinstance(value, tuple):
        keys = getattr(value, "_fields", range(len(value)))
        return dict(zip(keys, value, strict=True))
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
