"""Telling from their names which stored tensors together make one quantised weight."""

import re
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from .file_format import FileFormat

# twinpass finds the scales of a product's input as it runs, and keeps the KV cache in the model's dtype.
_ACTIVATION_SCALE = re.compile(
    r"[._]((?:input|output|activation|act)_(?:scale|zero_point))$|\.((?:q|k|v|kv|prob)_(?:scale|zero_point))$"
)
_STACKED_EXPERTS = re.compile(r"(.*\.experts\.(?:gate_up_proj|down_proj))([._].*|)")

Item = TypeVar("Item")  # a tensor, or where one is stored


class Grouped(NamedTuple, Generic[Item]):
    """A checkpoint's tensors, by the names that they would have in a float checkpoint."""

    floats: dict[str, Item]
    quantized: dict[str, dict[str, Item]]  # the tensors of each weight, by their roles
    activation_scales: dict[str, list[Item]]  # by how their names end


def group_tensors(
    items: Mapping[str, Item], file_format: FileFormat, is_float: Callable[[Item], bool]
) -> Grouped[Item]:
    """Sort tensors into floats and quantised weights. The tensors decide that, since configs' lists are often wrong."""
    grouped: Grouped[Item] = Grouped({}, {}, {})
    roles_of: dict[str, dict[str, Item]] = {}
    for name, item in items.items():
        if scale := _ACTIVATION_SCALE.search(name):
            grouped.activation_scales.setdefault(scale[1] or scale[2], []).append(item)
        elif found := _weight_and_role(name, (*file_format.ROLES, "weight")):
            weight_name, role = found
            if roles_of.setdefault(weight_name, {}).setdefault(role, item) is not item:
                raise ValueError(f"the {role} of {weight_name} is stored under two names")
        else:
            grouped.floats[name] = item
    for weight_name, roles in roles_of.items():
        if list(roles) == ["weight"] and is_float(roles["weight"]):
            grouped.floats[weight_name] = roles["weight"]
        else:
            grouped.quantized[weight_name] = roles
    return grouped


def module_name(weight_name: str) -> str:
    """Return the name by which a config knows a weight's module. A stack of experts counts as one."""
    return weight_name.removesuffix(".weight")


def stored_modules(weight_name: str) -> list[str]:
    """Return the modules by which a config may name one of the model's weights. The first expert stands for all."""
    if not _STACKED_EXPERTS.fullmatch(weight_name):
        return [module_name(weight_name)]
    experts, _, projection = weight_name.rpartition(".")
    return [weight_name, experts, f"{experts}.0.{projection.replace('gate_up', 'gate')}"]


def _weight_and_role(name: str, roles: tuple[str, ...]) -> tuple[str, str] | None:
    """Return the weight to which a tensor belongs and its role there, or None if it has none of the roles.

    A stack of experts is a parameter with no ".weight" in its name. Writers append a role to that name as they would to
    "weight" (`down_proj_scale_inv`), or after a dot or an underscore (`down_proj.weight_packed`, `down_proj_blocks`).
    """
    if stack := _STACKED_EXPERTS.fullmatch(name):
        weight_name, ending = stack.groups()
        return next(((weight_name, role) for role in (f"weight{ending}", ending[1:]) if role in roles), None)
    return next(((f"{name.removesuffix(role)}weight", role) for role in roles if name.endswith(f".{role}")), None)
