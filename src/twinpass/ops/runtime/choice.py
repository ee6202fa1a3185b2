"""Showing `parity` a choice that a kernel made, as it sees those of `torch.topk`."""

from collections.abc import Callable

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def announce_choice(scores: Tensor | Callable[[], Tensor], indices: Tensor) -> Tensor:
    """`indices[rows, k]` itself, unless a torch function mode imposes others. They pick the largest scores.

    Scores that are never stored are given as a function, which only `parity` calls.
    """
    if has_torch_function_unary(indices):
        return handle_torch_function(announce_choice, (indices,), scores, indices)
    return indices
