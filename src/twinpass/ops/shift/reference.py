from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.backend import wide
from ..wkv7.batch import StateBatch


def token_shift(h: Tensor, mixes: Sequence[Tensor], batch: StateBatch, states: Tensor | None) -> list[Tensor]:
    previous = torch.where(batch.firsts[:, None] < 0, h.roll(1, 0), 0)
    if states is not None:
        rows, counts, slots, fresh = batch.sequences.long().T
        previous[rows] = torch.where(fresh[:, None] == 0, states[slots], 0)
        states[slots] = h[rows + counts - 1]
    own = wide(h)
    change = previous - own
    return [(own + change * mix).to(h.dtype) for mix in mixes]
