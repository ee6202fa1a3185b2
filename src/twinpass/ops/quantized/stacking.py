"""Several weights `[N, K]` of one input as a single matrix, whether they are floats or quantised."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .weight import ROW_TENSORS, QuantizedWeight, Weight


def can_stack(weights: Sequence[Weight]) -> bool:
    """Return whether one matrix can hold these weights without loss."""
    if len({_layout(weight) for weight in weights}) > 1:
        return False
    orders = [order for weight in weights if (order := getattr(weight, "input_order", None)) is not None]
    return all(order.is_meta or torch.equal(order, orders[0]) for order in orders[1:])


def stack_and_share(weights: Sequence[Weight]) -> Weight:
    """Concatenate weights for which `can_stack` holds, and make each of them a view of the result.

    Weights that lie end to end already stay where they are, since a CUDA graph may hold their addresses.
    """
    first = weights[0]
    stored = [first] if isinstance(first, Tensor) else [getattr(first, name) for name in _row_tensor_names(first)]
    if all(tensor.is_contiguous() for tensor in stored) and (view := stacked_view(weights)) is not None:
        return nn.Parameter(view.detach(), requires_grad=False) if isinstance(view, Tensor) else view.replace()
    lengths = [len(weight) for weight in weights]
    if isinstance(first, Tensor):
        tensors = [weight for weight in weights if isinstance(weight, Tensor)]
        stacked = torch.cat([tensor.detach() for tensor in tensors])
        for tensor, view in zip(tensors, stacked.split(lengths), strict=True):
            tensor.data = view
        return nn.Parameter(stacked, requires_grad=False)
    joined = {}
    for name in _row_tensor_names(first):
        joined[name] = torch.cat([getattr(weight, name) for weight in weights])
        for weight, view in zip(weights, joined[name].split(lengths), strict=True):
            setattr(weight, name, view)
    for weight in weights:
        assert isinstance(weight, QuantizedWeight)
        weight.input_order = first.input_order
    return first.replace(**joined)


def stacked_view(weights: Sequence[Weight]) -> Weight | None:
    """Return the matrices as one, without a copy, or None unless they lie end to end in one storage."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        tensors = [weight for weight in weights if isinstance(weight, Tensor)]
        return _joined_view(tensors) if len(tensors) == len(weights) else None
    if not all(_is_like(weight, first) for weight in weights):
        return None
    joined = {name: _joined_view([getattr(weight, name) for weight in weights]) for name in _row_tensor_names(first)}
    return None if any(view is None for view in joined.values()) else first.replace(**joined)


def are_views_of(stacked: Weight, weights: Sequence[Weight | None]) -> bool:
    """Return whether these weights still lie end to end in `stacked`, as `stack_and_share` left them."""
    if isinstance(stacked, QuantizedWeight):
        return all(_is_like(weight, stacked) for weight in weights) and all(
            are_views_of(getattr(stacked, name), [getattr(weight, name) for weight in weights])
            for name in _row_tensor_names(stacked)
        )
    address = stacked.data_ptr()
    for weight in weights:
        if not isinstance(weight, Tensor) or weight.data_ptr() != address or not weight.is_contiguous():
            return False
        address += weight.nbytes
    return address == stacked.data_ptr() + stacked.nbytes


def _layout(weight: Weight) -> tuple[Any, ...]:
    """Return all that must be equal for two weights to share a matrix, except for the values of an input order."""
    if isinstance(weight, Tensor):
        return weight.device, weight.dtype
    return weight.device, *weight.layout


def _is_like(weight: Weight | None, other: QuantizedWeight) -> bool:
    """Return whether a weight has the other's layout and shares its input order."""
    if not isinstance(weight, QuantizedWeight):
        return False
    return _layout(weight) == _layout(other) and weight.input_order is other.input_order


def _row_tensor_names(weight: QuantizedWeight) -> list[str]:
    return [name for name in ROW_TENSORS if getattr(weight, name) is not None]


def _joined_view(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return matrices or vectors that lie end to end in one storage as one, or None if they do not."""
    first = tensors[0]
    offset = first.storage_offset()
    for tensor in tensors:
        is_next = tensor.untyped_storage() is first.untyped_storage() and tensor.storage_offset() == offset
        if not (is_next and tensor.is_contiguous()):
            return None
        offset += tensor.numel()
    length = sum(map(len, tensors))
    if first.ndim == 1:
        return first.detach().as_strided((length,), (1,))
    width = first.shape[1]
    return first.detach().as_strided((length, width), (width, 1))
