"""Which of a model's weights can be quantised, and putting a `QuantizedWeight` in a parameter's place.

Such a weight is a submodule under the parameter's name, so `parameters()` leaves it out and no optimiser sees it.
"""

import torch
from torch import nn

from ..ops.quantized import QuantizedWeight, Weight
from ..ops.quantized.weight import all_weights, quantized_weights
from .linear import Linear
from .moe import Experts, Router

__all__ = [
    "all_weights",
    "float_shapes",
    "is_transposed",
    "quantizable_weight_names",
    "quantized_weights",
    "set_weight",
    "weight_bytes",
]


def quantizable_weight_names(module: nn.Module) -> list[str]:
    """Return the names of the weights whose layers can hold a quantised one: those of projections and of experts."""
    names = []
    for prefix, layer in module.named_modules():
        if isinstance(layer, Experts):
            names += [f"{prefix}.gate_up_proj", f"{prefix}.down_proj"]
        elif isinstance(layer, Linear) and not isinstance(layer, Router):
            names.append(f"{prefix}.weight")
    return [name.lstrip(".") for name in names]


def set_weight(module: nn.Module, name: str, weight: Weight) -> None:
    """Replace the weight of this name, which may be a float one or a quantised one, with one of either kind."""
    prefix, _, attribute = name.rpartition(".")
    layer = module.get_submodule(prefix)
    delattr(layer, attribute)
    setattr(layer, attribute, weight if isinstance(weight, QuantizedWeight | nn.Parameter) else nn.Parameter(weight))


def is_transposed(module: nn.Module, name: str) -> bool:
    """Return whether the named weight lies as `[E, in, out]` while it is floats. A quantised one never does."""
    layer = module.get_submodule(name.rpartition(".")[0])
    return isinstance(layer, Experts) and layer.transposed


def float_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """Return, by name, the shape that each of the module's quantised weights would have as a parameter."""
    shapes = {}
    for name, weight in quantized_weights(module).items():
        *experts, outputs, inputs = weight.shape
        shapes[name] = torch.Size([*experts, inputs, outputs]) if is_transposed(module, name) else weight.shape
    return shapes


def weight_bytes(module: nn.Module) -> int:
    """Return the memory that the module's weights take, float and quantised."""
    return sum(weight.nbytes for weight in all_weights(module))
