"""Joining the matrices in which a file holds a layer's experts into one `QuantizedWeight`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ...ops.quantized.formats import scale_values
from .integers import zero_points

# For each expert, the matrices that make up its rows: the down projection, or the gate's and the up projection's.
ExpertMatrices = Sequence[Sequence[QuantizedWeight]]


def obstacle_to_joining(experts: ExpertMatrices) -> str | None:
    """Say why one weight cannot hold these matrices without loss, or return None if it can."""
    matrices = [matrix for expert in experts for matrix in expert]
    if len({matrix.format for matrix in matrices}) > 1:
        return "their experts differ in format"
    if len({(matrix.group_size, matrix.columns) for matrix in matrices}) > 1:
        return "their experts differ in the size of their groups"
    if any(matrix.input_order is not None for matrix in matrices):
        for first, *others in experts:
            if not all(torch.equal(_input_order(first), _input_order(other)) for other in others):
                return "an expert's gate and up projections differ in their activation order"
    return None


def join_experts(experts: ExpertMatrices) -> QuantizedWeight:
    """Return matrices in which `obstacle_to_joining` finds none as one weight `[E, N, K]`."""
    matrices = [matrix for expert in experts for matrix in expert]

    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).unflatten(0, (len(experts), -1))

    scales = [matrix.scales for matrix in matrices]
    if len({tensor.dtype for tensor in scales}) > 1:
        scales = [scale_values(tensor, torch.float32) for tensor in scales]
    has_zeros = any(matrix.zeros is not None for matrix in matrices)
    has_order = any(matrix.input_order is not None for matrix in matrices)
    return matrices[0].replace(
        codes=join([matrix.codes for matrix in matrices]),
        scales=join(scales),
        zeros=join([zero_points(matrix) for matrix in matrices]) if has_zeros else None,
        input_order=torch.stack([_input_order(expert[0]) for expert in experts]) if has_order else None,
        rounds_input=all(matrix.rounds_input for matrix in matrices),
    )


def _input_order(matrix: QuantizedWeight) -> Tensor:
    if matrix.input_order is not None:
        return matrix.input_order
    return torch.arange(matrix.columns, dtype=torch.int32, device=matrix.device)
