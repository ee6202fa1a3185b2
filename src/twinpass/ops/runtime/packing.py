"""Sequences that are packed end to end: their lengths, and the integer tables that divide them among programs."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.integer]
Boundaries = Tensor | Sequence[int] | None  # what an op takes as `cu_seqlens`


def sequence_lengths(batch: int, tokens: int, cu_seqlens: Boundaries) -> tuple[int, ...]:
    """Return the lengths of the sequences in a `[batch, tokens, ...]` input, after checking `cu_seqlens`.

    Without `cu_seqlens` each row is one sequence. With it there is one row, and sequence i runs from `cu_seqlens[i]`
    to `cu_seqlens[i + 1]`. The host reads it, so one on the GPU makes the host wait.
    """
    if batch < 1:
        raise ValueError("the batch is empty; give at least one sequence")
    if cu_seqlens is None:
        return (tokens,) * batch
    if batch != 1:
        raise ValueError(f"with cu_seqlens the sequences are packed into a batch of 1, not {batch}")
    bounds = cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else cu_seqlens
    if not isinstance(bounds, list | tuple) or len(bounds) < 2 or not all(type(bound) is int for bound in bounds):
        raise ValueError("cu_seqlens must be a flat tensor or list of at least two integers")
    lengths = tuple(end - start for start, end in pairwise(bounds))
    if bounds[0] != 0 or bounds[-1] != tokens or min(lengths) < 0:
        raise ValueError(f"cu_seqlens must go from 0 to the {tokens} tokens without falling, not {bounds[:8]}")
    return lengths


def starts(counts: Ints) -> Ints:
    """Return where each run starts when runs of these lengths are packed: `[2, 3, 1]` gives `[0, 2, 5]`."""
    return counts.cumsum() - counts


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Return, for each of `counts.sum()` items, the run that it is in and its index within that run.

    `[2, 3]` gives `[0, 0, 1, 1, 1]` and `[0, 1, 0, 1, 2]`.
    """
    run_indices = np.arange(len(counts)).repeat(counts)
    return run_indices, np.arange(len(run_indices)) - starts(counts)[run_indices]


def upload(table: Ints, device: torch.device) -> Tensor:
    """Return a table as int32 on the device, without waiting for the work that is queued there."""
    return torch.from_numpy(table.astype(np.int32)).to(device, non_blocking=True)
