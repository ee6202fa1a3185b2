"""Packed sequences with their state slots, and their division into work for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.packing import Ints, spread, starts
from . import sizes


class Alike(NamedTuple):
    """Sequences of one length, which the twin takes as one batch."""

    rows: Tensor  # [sequences, length]
    slots: Tensor
    fresh: Tensor


@dataclass(frozen=True)
class StateBatch:
    """Sequence s brings `counts[s]` tokens, packed in order. The tensors come from `plan`."""

    counts: Ints
    slots: int  # how many the states must have
    split: int  # how many of the pieces share their sequence with others
    firsts: Tensor
    sequences: Tensor
    blocks: Tensor
    pieces: Tensor

    @classmethod
    def build(cls, r: Tensor, counts: Sequence[int], slots: Sequence[int], fresh: Sequence[bool]) -> "StateBatch":
        """Check and plan a batch for `r[T, H, N]`. Sequence s continues state `slots[s]`, or if `fresh[s]`, zeros."""
        if not len(counts) == len(slots) == len(fresh) or min(counts, default=1) < 1 or sum(counts) != len(r):
            raise ValueError(f"counts must be positive and sum to {len(r)}, with a slot and a flag for each")
        if len(set(slots)) < len(slots) or min(slots, default=0) < 0:
            raise ValueError("each sequence needs a slot of its own, numbered from 0")
        arrays = (np.array(values, np.int64) for values in (counts, slots, fresh))
        return cls._planned(*arrays, heads=r.shape[1], itemsize=r.itemsize, stepping=True, device=r.device)

    @classmethod
    def whole(cls, counts: Sequence[int], heads: int, itemsize: int, device: torch.device) -> "StateBatch":
        """For the differentiable ops. Sequence s has state s."""
        own, slots = np.array(counts, np.int64), np.arange(len(counts))
        return cls._planned(own, slots, 0 * slots, heads=heads, itemsize=itemsize, stepping=False, device=device)

    @classmethod
    @torch.inference_mode(False)
    def _planned(cls, *arrays: Ints, heads: int, itemsize: int, stepping: bool, device: torch.device) -> "StateBatch":
        counts, slots, fresh = arrays
        split, tables = plan(counts, slots, fresh, heads, itemsize, stepping)
        tensors = (torch.from_numpy(table.astype(np.int32)).to(device) for table in tables)
        return cls(counts, int(slots.max(initial=-1)) + 1, split, *tensors)

    @cached_property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def has_singles(self) -> bool:
        return bool((self.counts == 1).any())

    @cached_property
    @torch.inference_mode(False)
    def groups(self) -> list[Alike]:
        groups = []
        for count in np.unique(self.counts).tolist():
            row, _, slots, fresh = self.sequences[np.flatnonzero(self.counts == count).tolist()].long().T
            groups.append(Alike(row[:, None] + torch.arange(count, device=row.device), slots, fresh != 0))
        return groups


TABLES = ("firsts", "sequences", "blocks", "pieces")


def plan(counts: Ints, slots: Ints, fresh: Ints, heads: int, itemsize: int, stepping: bool) -> tuple[int, list[Ints]]:
    """`split`, and the tables. With `stepping`, sequences of one token have no blocks or pieces.

    firsts: for each row, the sequence that begins there, or -1.
    sequences: (first row, tokens, slot, fresh).
    blocks: (first row, end row).
    pieces: (first row, end row, first block, slot, fresh, rank in its sequence, pieces there), split sequences first.
    """
    rows, block = starts(counts), sizes.block(itemsize)
    firsts, ends = np.full(counts.sum(), -1), rows + counts
    firsts[rows[counts > 0]] = np.flatnonzero(counts)
    tables = [firsts, np.stack([rows, counts, slots, fresh], 1)]
    scanned = counts != 1 if stepping else counts >= 0
    if not scanned.any():
        return 0, [*tables, np.zeros((0, 2), np.int32), np.zeros((0, 7), np.int32)]
    s, rank = spread(held := -(-counts // block) * scanned)
    tables.append(np.stack([rows[s] + rank * block, np.minimum(rows[s] + (rank + 1) * block, ends[s])], 1))
    span = sizes.span(int(counts[scanned].sum()), heads)
    parts = np.where(counts > 4 * span, -(-counts // span), scanned)
    s, rank = spread(parts)
    first, first_block = rows[s] + rank * span, starts(held)[s] + rank * (span // block)
    end = np.where(rank == parts[s] - 1, ends[s], first + span)
    pieces = np.stack([first, end, first_block, slots[s], fresh[s], rank, parts[s]], 1)
    return int(parts[parts > 1].sum()), [*tables, pieces[np.argsort(-counts[s], kind="stable")]]


def plan_size(tokens: int, sequences: int) -> int:
    """An upper bound on the integers in a plan."""
    return tokens + 4 * sequences + 9 * (tokens // sizes.CHUNK + sequences)
