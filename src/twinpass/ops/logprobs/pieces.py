"""Forming logits a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = 1 << 26  # elements: 441 rows of Qwen's vocabulary


def rows_at_once(vocabulary: int, kernels: bool = False) -> int:
    """The kernels make no wider copies, so they take more. Whole tiles of the matmul, where there is room for one."""
    most = max(1, LOGITS_AT_ONCE // vocabulary) * (4 if kernels else 1)
    return most // 256 * 256 or most


def in_pieces(score: Callable[..., Tensor], rows: int, *tensors: Tensor) -> Tensor:
    """`score(*tensors)`. Each piece is scored again in the backward pass."""
    if len(tensors[0]) <= rows:
        return score(*tensors)
    pieces = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    return torch.cat([checkpoint(score, *piece, use_reentrant=False) for piece in pieces])
