"""The weights of a model that is being served: noticing changes, writing new values, and moving them off the GPU."""

import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers.hooks import has_hooks
from ..layers.quantized import float_shapes
from ..layers.residual import Sublayer
from ..models import CausalLM
from ..models.checkpoint.files import describe_mismatches
from ..models.families import family_of
from ..ops.quantized.weight import FORMAT_KEY, QuantizedWeight
from ..ops.runtime import private
from .quantized_updates import QuantizedUpdates

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
_CHECKSUM_COLUMNS = 1021


class ModelFingerprint(NamedTuple):
    """What changes when a user changes the model, and so makes cached prefixes or captured graphs stale."""

    has_hooks: bool
    structure: list[object]  # the modules, the addresses of their weights, and which of those round their input
    write_counts: list[int]  # of the weights. torch misses writes through `.data` and by fused optimisers.

    @classmethod
    def of(cls, model: CausalLM) -> "ModelFingerprint":
        modules = _list_modules(model)
        tables: list[Mapping[str, Tensor | None]] = [
            *map(private.parameter_table, modules),
            *map(private.buffer_table, modules),
        ]
        weights = [weight for table in tables for weight in table.values() if weight is not None]
        rounds_input = [module.rounds_input for module in modules if type(module) is QuantizedWeight]
        return cls(
            has_hooks=any(map(has_hooks, modules)),
            structure=[*map(weakref.ref, modules), *(weight.data_ptr() for weight in weights), *rounds_input],
            write_counts=[private.write_count(weight) for weight in weights if not weight.is_inference()],
        )

    def still_describes(self, model: CausalLM) -> bool:
        """Return whether the model has no hooks and these modules and weights, so that a graph of it stays right.

        The engine looks for changes only when requests arrive, and a hook may be set while a stream is paused.
        """
        current = ModelFingerprint.of(model)
        return not current.has_hooks and current.structure == self.structure


def _list_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the model and all its submodules. Requests may wait for this, and `model.modules()` is slower."""
    modules = [model]
    seen = {model, None}
    for module in modules:  # the list grows as it is read
        for _, child in private.child_modules(module):
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules


def checksum_weights(model: CausalLM) -> Tensor:
    """Return bytes that depend on every bit of the model's parameters and buffers."""
    return checksum_tensors([*model.parameters(), *model.buffers()], model.device)


def checksum_tensors(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return bytes on `device` that depend on every bit of these tensors. It reads each of them once.

    Each tensor is laid out in rows of a prime number of 64-bit words, and the columns are summed. So moving rows or
    heads within a weight changes the result too.
    """
    parts = []
    for tensor in tensors:
        data = tensor.detach().contiguous().flatten().view(torch.uint8)
        if data.storage_offset() % torch.int64.itemsize:
            data = data.clone()
        folded_bytes = len(data) - len(data) % (_CHECKSUM_COLUMNS * torch.int64.itemsize)
        if folded_bytes:
            words = data[:folded_bytes].view(torch.int64).view(-1, _CHECKSUM_COLUMNS)
            parts.append(words.sum(0).view(torch.uint8))
        parts.append(data[folded_bytes:])
    return torch.cat([part.to(device) for part in parts])


def check_new_weights(model: CausalLM, named_tensors: NamedTensors, quantized: QuantizedUpdates) -> dict[str, Tensor]:
    """Check new values against the model, and return them under one name for each weight, even a tied one.

    The names may be those of a multimodal model, whose other tensors, such as a vision tower's, are not needed.
    """
    names = family_of(model.config).stored_names(model.config)
    given = _as_pairs(named_tensors)
    pairs = [(names.without_wrapper(name), value) for name, value in given if not names.is_unused(name)]
    if given and not pairs:
        raise ValueError(f"twinpass runs none of the new weights, such as {given[0][0]}; give the text model's")
    for name, value in pairs:
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and not value.is_meta
        if not is_plain or not (value.is_floating_point() or quantized.is_stored_tensor(name)):
            raise ValueError(f"{name} must be a plain floating tensor with data; call full_tensor() on a sharded one")
        if value.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor")

    weights = model.state_dict(keep_vars=True)
    if any(name.endswith((".lora.A", ".lora.B")) and name not in weights for name, _ in pairs):
        raise ValueError("the new weights include a LoRA adapter's; hand that over with update_adapter")
    shapes = {name: weight.shape for name, weight in weights.items()} | float_shapes(model)
    new_shapes = {name: tuple(value.shape) for name, value in pairs}
    model_shapes = {name: tuple(shapes[name]) for name in new_shapes if name in shapes}
    mismatches = describe_mismatches(new_shapes, model_shapes)
    if mismatches:
        raise ValueError(f"the new weights do not fit the model; {mismatches}")
    quantized.check(dict(pairs))
    pairs = [(name, value) for name, value in pairs if not name.endswith(FORMAT_KEY)]  # It is checked, and not written.

    by_weight: dict[int, tuple[str, Tensor]] = {}
    for name, value in pairs:
        _, first_value = by_weight.setdefault(id(weight_named(model, name)), (name, value))
        if first_value is not value and not torch.equal(first_value, value.to(first_value.device)):
            raise ValueError(f"{name} is given twice, or is tied to another name, with different values")
    return dict(by_weight.values())


def weight_named(model: CausalLM, name: str) -> Any:
    """Return the model's parameter, buffer or quantised weight of this name. Each has a `copy_`."""
    module_name, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(module_name), attribute)


def move_weights(model: CausalLM, device: torch.device) -> None:
    """Move a model, dropping the stacked matrices of which its projections were views."""
    for module in model.modules():
        if isinstance(module, Sublayer):
            module.stacked = []
    model.to(device)


@torch.inference_mode(False)
def move_weights_to_host(model: CausalLM) -> None:
    """Move a model to the CPU, and give the GPU's free memory back to the driver."""
    move_weights(model, torch.device("cpu"))
    gc.collect()
    torch.cuda.empty_cache()


def _as_pairs(named_tensors: NamedTensors) -> list[tuple[str, Tensor]]:
    entries = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    pairs = list(entries) if isinstance(entries, Iterable) else [entries]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs):
        raise ValueError(
            "update_weights takes names with tensors, as `named_parameters()` or `state_dict()` gives them"
        )
    return pairs
