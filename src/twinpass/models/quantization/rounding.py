"""Quantising float weights as they are read or drawn, one at a time."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ...ops.quantized.quantizers import SCHEMES, default_group_size, round_to_format
from .integers import zero_points
from .layout import Layout

FP8_WEIGHT_ONLY = "fp8_weight_only"  # the scheme "fp8", with products that leave their input as it is
LOAD_SCHEMES = (*SCHEMES, FP8_WEIGHT_ONLY)


def scheme_layout(scheme: str, in_features: int) -> Layout:
    """Return the layout that one of `LOAD_SCHEMES` gives a weight with rows of this length."""
    format = "fp8" if scheme == FP8_WEIGHT_ONLY else scheme
    return Layout(format, default_group_size(format, in_features), rounds_input=scheme == "fp8")


def dtype_to_round_from(stored: torch.dtype, model: torch.dtype) -> torch.dtype:
    """Return the dtype in which stored floats are quantised. That is the model's, unless it would only widen them.

    So a bfloat16 checkpoint gets the same codes and scales on a CPU, where its model is float32, as on a GPU.
    """
    return stored if stored.itemsize < model.itemsize else model


class Rounder:
    """Rounds float weights to the layouts that are planned for them, by name.

    The floats of each weight in turn lie in one buffer. If each had memory of its own, a GPU's allocator would put the
    quantised weights into the gaps that they leave, and could not give those blocks back.
    """

    def __init__(
        self,
        layouts: Mapping[str, Layout],
        parameters: Mapping[str, Tensor],
        transposed: Container[str],
        device: torch.device,
    ) -> None:
        self._layouts = layouts
        self._shapes = {name: parameters[name].shape for name in layouts if name in parameters}
        self._most_elements = max((shape.numel() for shape in self._shapes.values()), default=0)
        self._transposed = transposed
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)

    def empty_floats(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a tensor for the whole float weight, which is valid until the next call."""
        if len(self._buffer) < self._most_elements * dtype.itemsize:
            self._buffer = self._buffer.new_empty(self._most_elements * dtype.itemsize)
        shape = self._shapes[name]
        return self._buffer[: shape.numel() * dtype.itemsize].view(dtype).view(shape)

    def round(self, name: str, floats: Tensor) -> QuantizedWeight:
        """Return the quantised weight for these floats."""
        return round_weight(name, floats, self._layouts[name], transposed=name in self._transposed)


def round_weight(name: str, floats: Tensor, layout: Layout, *, transposed: bool) -> QuantizedWeight:
    """Return a model's weight of this name in a layout. If `transposed`, the floats are experts' `[E, in, out]`."""
    matrices = floats.mT if transposed else floats
    rows = matrices.shape[:-1]
    if name.endswith(".experts.gate_up_proj") and not transposed:
        matrices = matrices.unflatten(1, (2, -1)).flatten(0, 1)  # NF4's blocks must not run from gate into up.
    try:
        weight = round_to_format(matrices, layout.format, layout.group_size)
    except ValueError as error:
        raise ValueError(f"the weight {name}, as {floats.dtype}: {error}") from None
    weight = weight.map_rows(lambda tensor: tensor.view(*rows, -1), rounds_input=layout.rounds_input)
    return weight.replace(zeros=zero_points(weight)) if layout.has_zeros else weight
