"""The reference model of a KL term or of DPO: the model that is trained, as it was when the training began."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import lora
from ..layers.lora import LoRAWeights
from ..lora.switching import AdapterCopy
from ..models import CausalLM


class Reference:
    """Remembers what a model computes now, in as little memory as it can. Make it before any weight changes.

    - If only a new adapter trains, the reference is the base with the adapter off, and nothing is copied.
    - If only an adapter trains, and it has been trained before, the reference has a frozen copy of that adapter.
    - If any other weight trains, the reference is a frozen copy of the whole model.
    """

    def __init__(self, model: CausalLM) -> None:
        adapters = [module for module in model.modules() if isinstance(module, LoRAWeights)]
        factors = {factor for adapter in adapters for factor in adapter.parameters()}
        trains_base = any(weight.requires_grad and weight not in factors for weight in model.parameters())
        is_adapter_new = not any(adapter.B.any() for adapter in adapters)
        self._model = _frozen_copy(model) if trains_base else model
        self._adapter: AdapterCopy = {} if is_adapter_new else lora.frozen_copy(model)

    @contextmanager
    def active(self) -> Iterator[CausalLM]:
        """Yield the reference, with no gradients and no dropout. The trained model must not be used meanwhile."""
        with torch.no_grad(), without_dropout(self._model), lora.swapped(self._model, self._adapter):
            yield self._model


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode, and afterwards put each of its modules back in the mode that it had."""
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def _frozen_copy(model: CausalLM) -> CausalLM:
    """Copy a model. Weights that are views of one matrix stay so, where `deepcopy` alone would set them apart."""
    copies: dict[int, Any] = {}
    for weight in model.parameters():
        copies[id(weight)] = nn.Parameter(copy.deepcopy(weight.detach(), copies), requires_grad=False)
    return copy.deepcopy(model, copies)
