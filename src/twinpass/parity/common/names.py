"""Which module and parameter of the reference belongs to which of the candidate."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ...layers import MLP
from ...layers.hooks import is_unmodified

NameMap = Mapping[str, str | None] | Callable[[str], str | None] | None


class Names:
    """All dicts are keyed by the candidate's names."""

    def __init__(self, candidate: nn.Module, reference: nn.Module, name_map: NameMap) -> None:
        self._map = name_map or {}
        theirs = dict(_hookable(reference))
        self.candidate: dict[str, nn.Module] = {}
        self.reference: dict[str, nn.Module] = {}
        taken = {id(candidate)}, {id(reference)}
        for name, module in _hookable(candidate):
            partner = theirs.get(self.translate(name) or "")
            if partner is not None and id(module) not in taken[0] and id(partner) not in taken[1]:
                self.candidate[name], self.reference[name] = module, partner
                taken[0].add(id(module))
                taken[1].add(id(partner))
        if isinstance(self._map, Mapping):
            _check_map(self._map, _all_names(candidate), _all_names(reference))

    def translate(self, name: str) -> str | None:
        """The reference's name for a module or parameter, or None if it is left out."""
        if not isinstance(self._map, Mapping):
            return self._map(name)
        if name in self._map:
            return self._map[name]
        prefix = name
        while prefix:
            prefix = prefix.rpartition(".")[0]
            if (partner := self._map.get(prefix)) is not None:
                return f"{partner}.{name.removeprefix(prefix).lstrip('.')}".lstrip(".")
        return name

    def translate_parameter(self, name: str) -> str | None:
        """A module that is left out takes its own parameters with it."""
        owner = name.rpartition(".")[0]
        return None if owner and self.translate(owner) is None else self.translate(name)


def parameters(module: nn.Module, duplicates: bool = False) -> dict[str, nn.Parameter]:
    return {_plain(name): value for name, value in module.named_parameters(remove_duplicate=not duplicates)}


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile's wrapper


def _all_names(module: nn.Module) -> set[str]:
    return {*parameters(module, True), *(_plain(name) for name, _ in module.named_modules(remove_duplicate=False))}


def _hookable(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Compiled code is checked whole: hooks inside it would not fire, or would change what is compiled."""
    if isinstance(module, torch.jit.ScriptModule) or module._compiled_call_impl is not None:
        return
    yield name, module
    for key, child in module._modules.items():
        if child is None:
            continue
        in_kernel = isinstance(module, MLP) and key == "act_fn" and is_unmodified(child, nn.SiLU)  # a hook turns it off
        if key != "_orig_mod" and not in_kernel:
            yield from _hookable(child, f"{name}.{key}".lstrip("."))


def _check_map(name_map: Mapping[str, str | None], candidate: set[str], reference: set[str]) -> None:
    for name, partner in name_map.items():
        if name not in candidate:
            raise ValueError(f"name_map has the key {name!r}, which is no module or parameter of the candidate")
        if partner is not None and partner not in reference:
            raise ValueError(f"name_map has the value {partner!r}, which is no module or parameter of the reference")
