"""The few layers of a model that between them launch all its kernels, which are all that a warm-up needs to run."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from enum import Enum
from itertools import pairwise

from torch import nn

from ...layers.quantized import quantized_weights
from ...layers.residual import Sublayer
from ...layers.state import declared_states


def distinct_layers(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Return a short stack of these layers with the same first and last kind, and each succession of two kinds.

    Successions matter because a layer's first kernel finishes the residual addition of the layer before it, as the
    final norm does for the last layer.
    """
    kinds = {layer: _kind_of(layer) for layer in layers}
    stack = list(layers[:1])
    covered = set()
    for previous, layer in pairwise(layers):
        if (kinds[previous], kinds[layer]) not in covered:
            stack += [layer] if kinds[stack[-1]] == kinds[previous] else [previous, layer]
            covered.add((kinds[previous], kinds[layer]))
    if stack and kinds[stack[-1]] != kinds[layers[-1]]:
        stack.append(layers[-1])
    return stack


def _kind_of(layer: nn.Module) -> Hashable:
    """Return a value that two layers share if they launch the same kernels."""
    named_tensors = [*layer.named_parameters(), *layer.named_buffers(remove_duplicate=False)]
    tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in named_tensors]
    groups = [(weight.in_features, weight.group_size) for weight in quantized_weights(layer).values()]
    sublayers = [module for module in layer.modules() if isinstance(module, Sublayer)]
    matrices = [matrix.weight.shape for sublayer in sublayers for matrix in sublayer.stacked]
    states = [replace(spec, layer=0) for spec in declared_states(layer)]
    classes = [type(module) for module in layer.modules()]
    options = [entry for module in layer.modules() for entry in vars(module).items() if _is_option(entry[1])]
    return (*tensors, *groups, *matrices, *states, *classes, *options)


def _is_option(value: object) -> bool:
    """Return whether a module's attribute may choose among kernels, as an activation's name or a switch for RoPE does.

    An integer is a size, which the shapes show, or the layer's number.
    """
    if isinstance(value, tuple):
        return all(map(_is_option, value))
    return value is None or isinstance(value, bool | float | str | Enum)
