"""The sequences of a `[B, T, ...]` batch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.integer]
Boundaries = Tensor | Sequence[int] | None


def sequence_lengths(batch: int, tokens: int, cu_seqlens: Boundaries) -> tuple[int, ...]:
    """The host reads `cu_seqlens`, so one on the GPU makes it wait."""
    if batch < 1:
        raise ValueError("the batch is empty; give at least one sequence")
    if cu_seqlens is None:
        return (tokens,) * batch
    if batch != 1:
        raise ValueError(f"with cu_seqlens the sequences are packed into a batch of 1, not {batch}")
    ends = cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else cu_seqlens
    if not isinstance(ends, list | tuple) or len(ends) < 2 or not all(type(end) is int for end in ends):
        raise ValueError("cu_seqlens must be a flat tensor or list of at least two integers")
    lengths = tuple(end - start for start, end in pairwise(ends))
    if ends[0] != 0 or ends[-1] != tokens or min(lengths) < 0:
        raise ValueError(f"cu_seqlens must go from 0 to the {tokens} tokens without falling, not {ends[:8]}")
    return lengths


def starts(counts: Ints) -> Ints:
    return counts.cumsum() - counts


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Owner and rank within the owner of `counts.sum()` pieces."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - starts(counts)[owner]


def upload(table: Ints, device: torch.device) -> Tensor:
    return torch.from_numpy(table.astype(np.int32)).to(device, non_blocking=True)
