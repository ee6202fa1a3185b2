"""Noticing that the user has changed the model, which makes cached prefixes or captured graphs stale."""

import weakref
from typing import NamedTuple

from ..layers.hooks import has_hooks
from ..models import CausalLM


class Snapshot(NamedTuple):
    hooked: bool
    layout: list[object]  # the modules, and where their weights lie
    versions: list[int]  # torch counts writes in place, except through `.data`

    @classmethod
    def of(cls, model: CausalLM) -> "Snapshot":
        modules = list(model.modules())
        weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
        layout = [*map(weakref.ref, modules), *(weight.data_ptr() for weight in weights)]
        versions = [weight._version for weight in weights if not weight.is_inference()]
        return cls(any(map(has_hooks, modules)), layout, versions)
