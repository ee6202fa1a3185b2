"""Running a model without its adapter, or with an earlier copy of it, as the reference of DPO or of a KL term does."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from ..layers import Linear
from ..layers.moe import Experts

AdapterCopy = Mapping[str, nn.Module]  # the `lora` of each adapted module, by that module's name


def disabled(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which the model runs as its base does, on the same kernels and with no copy of a weight.

    Call `backward` outside it, since gradient checkpointing runs the layers again with the adapter that they have then.
    """
    return swapped(model, {})


def frozen_copy(model: nn.Module) -> AdapterCopy:
    """Return the model's adapter as it is now, for `swapped`. The copy has no dropout, and takes no gradients."""
    return {
        name: copy.deepcopy(adapter).requires_grad_(False).eval()
        for name, adapter in _adapters_by_module(model).items()
    }


@contextmanager
def swapped(model: nn.Module, adapter_copy: AdapterCopy) -> Iterator[None]:
    """Run the model with a `frozen_copy` in place of its adapter, which is back when the context ends."""
    modules = dict(model.named_modules())
    if unknown := [name for name in adapter_copy if not isinstance(modules.get(name), Linear | Experts)]:
        raise ValueError(f"the copy adapts {unknown[0]}, which this model lacks; make it with frozen_copy(model)")
    attached = _adapters_by_module(model)
    names = attached.keys() | adapter_copy.keys()
    try:
        for name in names:
            modules[name].lora = adapter_copy.get(name)
        yield
    finally:
        for name in names:
            modules[name].lora = attached.get(name)


def _adapters_by_module(model: nn.Module) -> dict[str, nn.Module]:
    """Return the `lora` of each adapted module, by that module's name."""
    modules = model.named_modules()
    return {name: module.lora for name, module in modules if isinstance(module, Linear | Experts) and module.lora}
