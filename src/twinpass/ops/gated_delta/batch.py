"""Packed sequences with their slots, and their division into work for the kernels of Gated DeltaNet.

The new tokens of all sequences are packed as the rows of `[T, ...]`. A sequence is cut at two scales:

- A **chunk** is one step of the scan, `sizes.CHUNK` tokens. Chunks begin at multiples of that in the whole sequence,
  wherever a call begins. So a call's first chunk may begin with **pending** tokens, which an earlier call has left in
  the sequence's slot.
- A **block** is the stretch between two states that the forward pass saves for the backward pass.

`plan` describes these in four tables of integers:

    table      an entry for each    columns
    owners     token                its entry in `sequences`
    sequences  sequence             first row, new tokens, earlier tokens, slot, first chunk, first block
    chunks     chunk                first row, pending tokens, all its tokens, slot
    blocks     block                first row, tokens

A chunk's first row is where its first token would be, were the pending tokens packed before the new ones. Longer
sequences come first, so that their programs start first. A table is padded with entries of zeros, which have no tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.packing import Ints, spread, starts, upload
from .sizes import CHUNK

SEQUENCE_COLUMNS = 6
CHUNK_COLUMNS = 4
BLOCK_COLUMNS = 2


class SameShapeGroup(NamedTuple):
    """Sequences with equally many new and pending tokens, which the twins take as one batch."""

    rows: Tensor  # [sequences, new tokens]
    slots: Tensor  # [sequences]
    earlier: Tensor  # [sequences], the tokens that each had before this call
    pending: int


@dataclass(frozen=True)
class DeltaBatch:
    """The sequences of one call. Make one with `build` for slots, or with `whole` for the differentiable ops.

    The arrays are on the host. The tensors are the int32 tables of `plan`, on the inputs' device. The kernel of
    `gated_delta_step` reads `sequences` before earlier kernels have finished, so none of ours may write the tables.
    """

    counts: Ints  # [sequences], the tokens that each brings. They are packed in this order.
    earlier: Ints  # [sequences], the tokens that each had before. With none, what its slot holds is ignored.
    slots: Ints  # [sequences]
    prompts: int  # Only so many entries at the start of `sequences` can have several tokens, in any replay of the call.
    owners: Tensor
    sequences: Tensor
    chunks: Tensor
    blocks: Tensor
    block_length: int | None  # Only a batch of whole sequences has blocks.

    @classmethod
    def build(
        cls, counts: Sequence[int], earlier: Sequence[int], slots: Sequence[int], device: torch.device | str
    ) -> "DeltaBatch":
        """Check and plan a batch in which sequence i adds `counts[i]` tokens to the `earlier[i]` in `slots[i]`."""
        if not len(counts) == len(earlier) == len(slots) > 0 or min(counts) < 1 or min(earlier) < 0:
            raise ValueError("each sequence needs at least one new token, a number of earlier tokens and a slot")
        if len(set(slots)) < len(slots) or min(slots) < 0:
            raise ValueError("each sequence needs a slot of its own, numbered from 0")
        count_array, earlier_array, slot_array = (np.array(values, np.int64) for values in (counts, earlier, slots))
        tables = _uploaded(plan(count_array, earlier_array, slot_array, block_length=None), torch.device(device))
        return cls(count_array, earlier_array, slot_array, int((count_array > 1).sum()), block_length=None, **tables)

    @classmethod
    def whole(cls, lengths: Sequence[int], block_length: int, device: torch.device) -> "DeltaBatch":
        """Plan a batch of whole sequences. Sequence i has `lengths[i]` tokens, which may be 0, and slot i."""
        return cls.from_tables(lengths, block_length, _uploaded(plan_whole(lengths, block_length), device))

    @classmethod
    def from_tables(cls, lengths: Sequence[int], block_length: int, tables: dict[str, Tensor]) -> "DeltaBatch":
        """Return the batch of whole sequences whose `plan_whole` is already on the device."""
        counts = np.array(lengths, np.int64)
        slots = np.arange(len(counts))
        return cls(counts, np.zeros_like(counts), slots, len(tables["sequences"]), block_length=block_length, **tables)

    @cached_property
    def slots_needed(self) -> int:
        """How many slots the tensors must have at least."""
        return int(self.slots.max()) + 1

    @cached_property
    @torch.inference_mode(False)
    def groups(self) -> list[SameShapeGroup]:
        """The sequences grouped by their numbers of new and pending tokens, for the twins."""
        first_rows = starts(self.counts)
        shapes = self.counts * CHUNK + self.earlier % CHUNK
        groups = []
        for shape in np.unique(shapes).tolist():
            members = np.flatnonzero(shapes == shape)
            count, pending = divmod(shape, CHUNK)
            arrays = first_rows[members, None] + np.arange(count), self.slots[members], self.earlier[members]
            rows, slots, earlier = (torch.from_numpy(array).to(self.owners.device, torch.long) for array in arrays)
            groups.append(SameShapeGroup(rows, slots, earlier, pending))
        return groups


def plan(
    counts: Ints, earlier: Ints, slots: Ints, block_length: int | None, max_sequences: int | None = None
) -> dict[str, Ints]:
    """Return the tables that the module's docstring describes, for `counts`, `earlier` and `slots` of `[sequences]`.

    Without a `block_length` there are no blocks. With `max_sequences`, the tables are padded to shapes that depend on
    that and on the number of tokens alone.
    """
    longest_first = np.argsort(-counts, kind="stable")
    owners = np.argsort(longest_first).repeat(counts)
    first_rows = starts(counts)[longest_first]
    counts, earlier, slots = counts[longest_first], earlier[longest_first], slots[longest_first]

    pending = earlier % CHUNK
    chunk_counts = ceil_div(pending + counts, CHUNK)
    sequence, rank = spread(chunk_counts)
    chunk_rows = (first_rows - pending)[sequence] + rank * CHUNK
    chunk_tokens = np.minimum((pending + counts)[sequence] - rank * CHUNK, CHUNK)
    chunks = np.stack([chunk_rows, np.where(rank == 0, pending[sequence], 0), chunk_tokens, slots[sequence]], 1)

    block_counts = np.zeros_like(counts)
    blocks: Ints = np.zeros((0, BLOCK_COLUMNS), np.int32)
    if block_length is not None:
        block_counts = ceil_div(counts, block_length)
        sequence, rank = spread(block_counts)
        block_tokens = np.minimum(counts[sequence] - rank * block_length, block_length)
        blocks = np.stack([first_rows[sequence] + rank * block_length, block_tokens], 1)

    sequences = np.stack([first_rows, counts, earlier, slots, starts(chunk_counts), starts(block_counts)], 1)
    if max_sequences is not None:
        tokens = len(owners)
        sequences = _padded(sequences, max_sequences)
        if block_length is None:
            chunks = _padded(chunks, _max_chunks(tokens, max_sequences))
        else:
            chunks = _padded(chunks, tokens // CHUNK + max_sequences)
            blocks = _padded(blocks, tokens // block_length + max_sequences)
    return {"owners": owners, "sequences": sequences, "chunks": chunks, "blocks": blocks}


def plan_whole(lengths: Sequence[int], block_length: int, max_sequences: int | None = None) -> dict[str, Ints]:
    """Return the `plan` of sequences that begin in this call, of which number i has slot i."""
    counts = np.array(lengths, np.int64)
    return plan(counts, np.zeros_like(counts), np.arange(len(counts)), block_length, max_sequences)


def plan_size(tokens: int, sequences: int) -> int:
    """Return an upper bound on the integers in the tables of a batch without blocks."""
    return tokens + SEQUENCE_COLUMNS * sequences + CHUNK_COLUMNS * _max_chunks(tokens, sequences)


def _max_chunks(tokens: int, sequences: int) -> int:
    """Return a bound on the chunks. A sequence's first token is in one, and each further `CHUNK` begins another."""
    return min(tokens // CHUNK + 2 * sequences, tokens)


def _padded(table: Ints, entries: int) -> Ints:
    """Return a table with entries of zeros after its own."""
    padded = np.zeros((entries, table.shape[1]), table.dtype)
    padded[: len(table)] = table
    return padded


@torch.inference_mode(False)  # a plan is cached, and autograd may save its tables in a later call
def _uploaded(tables: dict[str, Ints], device: torch.device) -> dict[str, Tensor]:
    return {name: upload(table, device) for name, table in tables.items()}
