"""The PyTorch twin of the token shift."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.backend import wide
from ..wkv7.batch import StateBatch


def token_shift(h: Tensor, mixes: Sequence[Tensor], batch: StateBatch, states: Tensor | None) -> list[Tensor]:
    """Return `h + (previous - h) * mix` for `h[T, C]` and each `mix[C]`, and update `states[slots, C]` if given."""
    has_previous = batch.firsts[:, None] < 0
    previous = torch.where(has_previous, h.roll(1, 0), 0)
    if states is not None:
        first_rows, counts, slots, fresh = batch.sequences[: len(batch.counts)].long().T
        previous[first_rows] = torch.where(fresh[:, None] == 0, states[slots], 0)
        states[slots] = h[first_rows + counts - 1]
    current = wide(h)
    difference = previous - current
    return [(current + difference * mix).to(h.dtype) for mix in mixes]
