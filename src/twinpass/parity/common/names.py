"""Which module and parameter of the reference corresponds to which of the candidate."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ...layers.mlp import GatedMLP
from ...ops.quantized import QuantizedWeight
from ...ops.runtime.private import child_modules, is_compiled_in_place

# The user's map from the candidate's names to the reference's. A name that maps to None is left out.
NameMap = Mapping[str, str | None] | Callable[[str], str | None] | None

_COMPILED_CHILD = "_orig_mod"  # the attribute under which torch.compile's wrapper holds the module


class NamePairing:
    """Pairs the submodules of two models by name, after the user's `name_map`.

    `candidate_modules` and `reference_modules` have the same keys, which are the candidate's names. They leave out the
    two models themselves, and a module with several names is paired under the first only.
    """

    def __init__(self, candidate: nn.Module, reference: nn.Module, name_map: NameMap) -> None:
        self._name_map = name_map or {}
        self.candidate_modules: dict[str, nn.Module] = {}
        self.reference_modules: dict[str, nn.Module] = {}

        reference_by_name = dict(_hookable_modules(reference))
        paired_candidate_ids = {id(candidate)}
        paired_reference_ids = {id(reference)}
        for name, module in _hookable_modules(candidate):
            counterpart = reference_by_name.get(self.reference_name(name) or "")
            if counterpart is None or id(module) in paired_candidate_ids or id(counterpart) in paired_reference_ids:
                continue
            self.candidate_modules[name] = module
            self.reference_modules[name] = counterpart
            paired_candidate_ids.add(id(module))
            paired_reference_ids.add(id(counterpart))
        if isinstance(self._name_map, Mapping):
            _check_name_map(self._name_map, _all_names(candidate), _all_names(reference))

    def reference_name(self, name: str) -> str | None:
        """Return the reference's name for a module or parameter of the candidate, or None if it is left out.

        An entry of a dict renames everything below it too, and the longest matching prefix wins.
        """
        if not isinstance(self._name_map, Mapping):
            return self._name_map(name)
        if name in self._name_map:
            return self._name_map[name]
        prefix = name
        while prefix:
            prefix = prefix.rpartition(".")[0]
            new_prefix = self._name_map.get(prefix)
            if new_prefix is not None:
                suffix = name.removeprefix(prefix).lstrip(".")
                return f"{new_prefix}.{suffix}".lstrip(".")
        return name

    def reference_parameter_name(self, name: str) -> str | None:
        """Return the reference's name for a parameter, or None if it or the module that holds it is left out."""
        module_name = name.rpartition(".")[0]
        if module_name and self.reference_name(module_name) is None:
            return None
        return self.reference_name(name)


def wrapper_name_map(candidate: nn.Module, reference: nn.Module) -> NameMap:
    """Return the map from a text model's names to those in a multimodal reference, or None for any other pair."""
    candidate_is_wrapped, reference_is_wrapped = (
        hasattr(getattr(model, "model", None), "language_model") for model in (candidate, reference)
    )
    if reference_is_wrapped and not candidate_is_wrapped and isinstance(getattr(candidate, "model", None), nn.Module):
        return {"model": "model.language_model"}
    return None


def named_parameters(model: nn.Module, *, duplicates: bool = False) -> dict[str, nn.Parameter]:
    """Return a model's parameters by their names before torch.compile. `duplicates` lists tied ones under each name."""
    parameters = model.named_parameters(remove_duplicate=not duplicates)
    return {uncompiled_name(name): parameter for name, parameter in parameters}


def uncompiled_name(name: str) -> str:
    """Return the name that a module or parameter had before torch.compile."""
    return name.replace(f"{_COMPILED_CHILD}.", "")


def _all_names(model: nn.Module) -> set[str]:
    """Return every name of the model's modules and parameters."""
    module_names = {uncompiled_name(name) for name, _ in model.named_modules(remove_duplicate=False)}
    return module_names | set(named_parameters(model, duplicates=True))


def _hookable_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the module and its descendants by name, except those that should get no hooks.

    Compiled code is checked whole: hooks inside it would not fire, or would change what is compiled.
    """
    if isinstance(module, torch.jit.ScriptModule) or is_compiled_in_place(module):
        return
    yield name, module
    for child_name, child in child_modules(module):
        if child is None or child_name == _COMPILED_CHILD or isinstance(child, QuantizedWeight):
            continue
        # A hook on an MLP's activation would turn off the fused SwiGLU kernel, which is what should be checked.
        is_fused_activation = isinstance(module, GatedMLP) and child_name == "act_fn" and module.has_fused_activation()
        if not is_fused_activation:
            yield from _hookable_modules(child, f"{name}.{child_name}".lstrip("."))


def _check_name_map(name_map: Mapping[str, str | None], candidate_names: set[str], reference_names: set[str]) -> None:
    """Raise if the map names something that its model lacks, since a mistyped entry would silently do nothing."""
    for key, value in name_map.items():
        if key not in candidate_names:
            raise ValueError(f"name_map has the key {key!r}, which is no module or parameter of the candidate")
        if value is not None and value not in reference_names:
            raise ValueError(f"name_map has the value {value!r}, which is no module or parameter of the reference")
