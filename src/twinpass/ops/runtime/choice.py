"""Showing `parity` a discrete choice that a kernel made, in the way that it sees those of `torch.topk`."""

from collections.abc import Callable

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def announce_choice(scores: Tensor | Callable[[], Tensor], indices: Tensor) -> Tensor:
    """Return `indices[rows, k]`, which pick the largest of `scores[rows, options]`, or those that a mode imposes.

    Without a torch function mode this does nothing. Scores that the kernel never stores are given as a function that
    computes them, which only `parity` calls.
    """
    if has_torch_function_unary(indices):
        return handle_torch_function(announce_choice, (indices,), scores, indices)
    return indices
