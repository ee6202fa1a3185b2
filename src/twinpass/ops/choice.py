"""Showing `parity` a choice that a kernel made, as it sees those of `torch.topk`."""

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def announced(scores: Tensor, indices: Tensor) -> Tensor:
    """`indices[rows, k]` itself, unless a torch function mode imposes others. They pick the largest scores."""
    if has_torch_function_unary(scores):
        return handle_torch_function(announced, (scores,), scores, indices)
    return indices
