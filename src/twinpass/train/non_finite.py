"""Finding where a step's first value that is not finite arose. Such a step changes no weight, so it can be repeated."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from .optimiser import Optimiser


@torch.no_grad()
def first_non_finite_output(model: nn.Module, run: Callable[[], Any]) -> str | None:
    """Call `run`, and return the name of the model's first submodule whose output in it is not finite."""
    names: list[str] = []

    def check_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if not names and not tensor.isfinite().all():
            names.append(name)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if module is not model:
                hooks.enter_context(module.register_forward_hook(partial(check_output, name)))
        run()
    return names[0] if names else None


def first_non_finite_gradient(optimiser: Optimiser) -> str | None:
    """Return the name of the first weight, in the order of the backward pass, whose summed gradient is not finite."""
    for name, master in reversed(optimiser.masters.items()):
        if master.grad is not None and not master.grad.isfinite().all():
            return name
    return None
