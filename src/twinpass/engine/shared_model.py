"""Serving a model that a program holds and trains, on that model's own weights."""

import copy
import uuid
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from ..layers import Linear
from ..layers.moe import Experts
from ..lora.targets import find_targets, join_gate_and_up
from ..models import CausalLM
from ..ops import Factors
from ..ops.quantized import QuantizedWeight
from ..ops.runtime import private
from .lora.adapters import check_ranks
from .scheduling.request import Adapter
from .weights import checksum_tensors

_ADAPTER = "lora"  # the name under which a projection or the experts hold their trainable adapter


class SharedModel:
    """A `trained` model, and the `served` one that the engine runs, which has the same weights in memory.

    Each served module is a shallow copy of a trained one, with the same parameters, buffers and hooks. So a change to
    a weight shows in both, while the mode and all that the engine sets on modules are the served model's own. It has
    no adapter: the trained model's is served from a slot, as any other is, since that is the fastest way to decode.
    """

    def __init__(self, trained: CausalLM, max_lora_rank: int | None) -> None:
        _check_can_share(trained)
        self.trained = trained
        self.served = cast(CausalLM, _copy_without_adapters(trained, {}))
        self.served.eval()
        vars(self.served).pop("forward", None)  # accelerate sets one, which the engine would take for a hook
        self.adapter: Adapter | None = None  # the trained model's, as of the last `follow`
        self._max_lora_rank = max_lora_rank
        self._structure = _structure(trained)
        self._targets = find_targets(trained)
        self._adapter_checksum: Tensor | None = None
        self.follow(compare_values=False)

    @torch.no_grad()
    def follow(self, *, compare_values: bool) -> None:
        """Make `adapter` a new version, or with `compare_values`, do so only if the factors have changed.

        A version refers to the trained factors themselves, which are cast into a slot when a step first needs them.
        """
        if _structure(self.trained) != self._structure:
            raise ValueError("a module of the model was replaced after the LLM was made around it; make a new LLM")
        adapters = {name: target.adapter for name, target in self._targets.items()}
        attached = {name: adapter.factors() for name, adapter in adapters.items() if adapter is not None}
        factors = join_gate_and_up(self._targets, attached)
        check_ranks("the model's adapter", factors, self._targets, self._max_lora_rank)

        earlier_checksum, self._adapter_checksum = self._adapter_checksum, None
        if compare_values and factors:
            tensors = [tensor for entry in factors.values() for tensor in (entry.a, entry.b)]
            self._adapter_checksum = checksum_tensors(tensors, self.trained.device)
            has_same_values = earlier_checksum is not None and torch.equal(earlier_checksum, self._adapter_checksum)
            if has_same_values and self.adapter is not None and _layout(factors) == _layout(self.adapter.factors):
                return
        if self.adapter is not None:
            self.adapter.superseded = True
        self.adapter = Adapter(uuid.uuid4().bytes, factors) if factors else None


def _check_can_share(model: CausalLM) -> None:
    """Raise unless the model is whole, and on one device."""
    for name, weight in model.named_parameters():
        if type(weight) is not nn.Parameter:
            raise ValueError(f"{name} is a {type(weight).__name__}; an LLM can share only a model that is not sharded")
        if weight.device != model.device:
            raise ValueError(f"{name} is on {weight.device}, and the embedding on {model.device}; use one device")


def _base_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module's children by name, but for its adapter."""
    for name, child in private.child_modules(module):
        is_adapter = name == _ADAPTER and isinstance(module, Linear | Experts)
        if child is not None and not is_adapter:
            yield name, child


def _structure(module: nn.Module) -> list[object]:
    """Return all that a shallow copy does not follow: the tree of submodules, and any `forward` that is set on one."""
    structure: list[object] = []
    for _, child in _base_children(module):
        structure += [child, vars(child).get("forward"), *_structure(child)]
    return structure


def _copy_without_adapters(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """Return a tree of shallow copies. `copies` has those made so far, since a module may have several parents."""
    if isinstance(module, QuantizedWeight):
        return module
    if module not in copies:
        children = {name: _copy_without_adapters(child, copies) for name, child in _base_children(module)}
        copies[module] = copy.copy(module)
        private.set_children(copies[module], children)
        if isinstance(module, Linear | Experts):
            setattr(copies[module], _ADAPTER, None)
    return copies[module]


def _layout(factors: dict[str, Factors]) -> list[object]:
    """Return all that tells two adapters apart, but for the values of their factors."""
    return [(name, entry.a.shape, entry.scale) for name, entry in factors.items()]
