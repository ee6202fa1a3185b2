"""Using somebody's model, in another precision if need be, and giving it back as it was."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from ...hf import is_experts, unfuse
from ...ops.runtime.backend import wide_dtype

DtypeRule = Callable[[nn.Module, str, Tensor], torch.dtype]  # for a floating tensor, by its owner and its name there


def main_dtype(tensors: Iterable[Tensor]) -> torch.dtype | None:
    """The floating dtype that holds the most elements."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1:
            counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0] if counts else None


def device_of(module: nn.Module) -> torch.device | None:
    """None for a module with no tensors, or with tensors on several devices."""
    devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    return devices.pop() if len(devices) == 1 else None


def free_bytes(device: torch.device | None) -> int:
    if device is None or device.type != "cuda":
        return int(psutil.virtual_memory().available)
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, vars(module)]


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Starts with no gradients. Afterwards attributes, parameters, buffers and gradients are what they were."""
    tables = [(table, dict(table)) for m in module.modules() for table in _tables(m)]
    buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        yield
    finally:
        for table, content in tables:
            table.clear()
            table.update(content)
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data = buffer.data.resize_as_(value).copy_(value)
        for parameter, gradient in gradients:
            parameter.grad = gradient


@contextmanager
def recast(module: nn.Module, rule: DtypeRule, device: torch.device | None = None) -> Iterator[None]:
    """Inside, the module holds stand-ins for its tensors, twinpass's layers run their twins, and transformers'
    experts run their plain loop, which alone takes float64.

    Unlike a deep copy this works for patched forwards and hooks, and a parameter that keeps its dtype costs no memory.
    """
    made: dict[int, Tensor] = {}  # so that tied tensors stay tied

    def stand_in(owner: nn.Module, name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            dtype = rule(owner, name, tensor) if tensor.is_floating_point() else tensor.dtype
            value = tensor.detach().to(device or tensor.device, dtype, copy=tensor.is_inference())
            made[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        return made[id(tensor)]

    with borrowed(module):
        for owner in unfuse(module).modules():
            for table in _tables(owner):
                tensors = {name: value for name, value in table.items() if isinstance(value, Tensor)}
                table.update({name: stand_in(owner, name, tensor) for name, tensor in tensors.items()})
            if "backend" in vars(owner) and _comes_from(owner, "twinpass"):
                vars(owner)["backend"] = "torch"
            if is_experts(owner):
                vars(owner)["config"] = config = copy.deepcopy(vars(owner)["config"])
                config._experts_implementation = "eager"
        yield


def like_candidate(dtype: torch.dtype, reference: nn.Module, partners: dict[nn.Module, nn.Module]) -> DtypeRule:
    """The reference as its user would run it in the candidate's dtype. `partners` has the candidate's modules."""
    usual = main_dtype(reference.parameters())

    def rule(owner: nn.Module, name: str, tensor: Tensor) -> torch.dtype:
        partner = partners.get(owner)
        if type(partner) is type(owner) and isinstance(same := getattr(partner, name, None), Tensor):
            return same.dtype
        kept_wide = usual is not None and tensor.itemsize > usual.itemsize
        # `from_pretrained` does not round RoPE's frequencies, and a budget that did would excuse anything.
        computed = name in owner._non_persistent_buffers_set and _comes_from(owner, "transformers")
        return wide_dtype(dtype) if kept_wide or computed else dtype

    return rule


def _comes_from(module: nn.Module, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(module).__mro__)


@contextmanager
def seeded(seed: int) -> Iterator[Callable[[], bool]]:
    """Inside, random numbers follow from the seed. Yields a function that tells whether any were drawn."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    before = [generator.get_state() for generator in generators]
    try:
        start = [generator.manual_seed(seed).get_state() for generator in generators]
        yield lambda: any(not torch.equal(g.get_state(), state) for g, state in zip(generators, start, strict=True))
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)
