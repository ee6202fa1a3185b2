"""Packed sequences with their state slots, and their division into work for the WKV-7 kernels.

The tokens of all sequences are packed as the rows of `[T, H, N]`. A sequence is cut at three scales, each a multiple of
the one before:

- A **chunk** is one step of the scan, `sizes.CHUNK` tokens.
- A **block** is the stretch between two states that the forward pass saves for the backward pass. Its gradients are
  computed at once.
- A **piece** is what one program scans. Most sequences are one piece. A long one would leave most of the GPU idle, so
  it is **split** into pieces that are scanned in parallel.

`plan` describes these in four tables of integers:

    table      an entry for each    columns
    firsts     token                the sequence that begins at this row, or -1
    sequences  sequence             first row, tokens, slot, fresh
    blocks     block                first row, end row
    pieces     piece                first row, end row, first block, slot, fresh, rank, siblings

A sequence's state is in its **slot** of the states. A **fresh** sequence starts from zeros, whatever its slot holds.
A piece is number `rank` of the `siblings` pieces of its sequence. The pieces of a sequence are adjacent and in order,
and longer sequences come first, so the pieces of all split sequences lead the table.

A CUDA graph needs tables of fixed shapes, so with `max_sequences` they are **padded** with entries that have no tokens.
The pieces of split sequences and the other pieces are each padded to the most that there can be.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.packing import Ints, spread, starts
from . import sizes

TABLES = ("firsts", "sequences", "blocks", "pieces")  # in the order of `plan`'s result and of `StateBatch`'s fields
SEQUENCE_COLUMNS = 4
BLOCK_COLUMNS = 2
PIECE_COLUMNS = 7

_PADDING_SEQUENCE = (0, 0, -1, 1)  # it has no slot
_PADDING_BLOCK = (0, 0)
_PADDING_PIECE = (0, 0, 0, 0, 1, -1, 1)  # it is neither the first piece of a sequence nor the last


class SameLengthGroup(NamedTuple):
    """Sequences of one length, which the twin takes as one batch."""

    rows: Tensor  # [sequences, length], the rows of their tokens
    slots: Tensor  # [sequences]
    fresh: Tensor  # [sequences], bool


@dataclass(frozen=True)
class StateBatch:
    """The sequences of one call of `wkv7_slots` or `token_shift`. Make one with `build`.

    The tensors are the int32 tables of `plan`, on the inputs' device.
    """

    counts: Ints  # [sequences], the tokens that each brings. They are packed in this order.
    slots: int  # how many slots the states must have at least
    split: int  # how many of the leading pieces belong to split sequences
    firsts: Tensor
    sequences: Tensor
    blocks: Tensor
    pieces: Tensor
    padded: bool = False  # If so, a CUDA graph will launch its kernels on other counts too.

    @classmethod
    def build(cls, r: Tensor, counts: Sequence[int], slots: Sequence[int], fresh: Sequence[bool]) -> "StateBatch":
        """Check and plan a batch for inputs like `r[T, H, N]`.

        Sequence i brings `counts[i]` tokens. It continues the state in slot `slots[i]`, or zeros if `fresh[i]`.
        """
        if not len(counts) == len(slots) == len(fresh) or min(counts, default=1) < 1 or sum(counts) != len(r):
            raise ValueError(f"counts must be positive and sum to {len(r)}, with a slot and a flag for each")
        if len(set(slots)) < len(slots) or min(slots, default=0) < 0:
            raise ValueError("each sequence needs a slot of its own, numbered from 0")
        return cls._planned(
            counts=np.array(counts, np.int64),
            slots=np.array(slots, np.int64),
            fresh=np.array(fresh, np.int64),
            heads=r.shape[1],
            itemsize=r.itemsize,
            stepping=True,
            device=r.device,
        )

    @classmethod
    def whole(cls, counts: Sequence[int], heads: int, itemsize: int, device: torch.device) -> "StateBatch":
        """Plan a batch for the differentiable ops. Sequence i has `counts[i]` tokens, which may be 0, and slot i."""
        slots = np.arange(len(counts))
        return cls._planned(
            counts=np.array(counts, np.int64),
            slots=slots,
            fresh=np.zeros_like(slots),
            heads=heads,
            itemsize=itemsize,
            stepping=False,
            device=device,
        )

    @classmethod
    def from_padded(cls, counts: Sequence[int], heads: int, tables: Mapping[str, Tensor]) -> "StateBatch":
        """Return the batch of `whole`, given tables that `plan_whole_padded` made and that are on the device."""
        split = _max_split_pieces(sum(counts), heads)
        return cls(np.array(counts, np.int64), slots=len(counts), split=split, padded=True, **tables)

    @classmethod
    @torch.inference_mode(False)  # a plan is cached, and autograd may save its tables in a later call
    def _planned(
        cls, counts: Ints, slots: Ints, fresh: Ints, heads: int, itemsize: int, stepping: bool, device: torch.device
    ) -> "StateBatch":
        """Plan the tables and copy them to the device."""
        split, tables = plan(counts, slots, fresh, heads, itemsize, stepping)
        slots_needed = int(slots.max(initial=-1)) + 1
        on_device = [torch.from_numpy(table.astype(np.int32)).to(device) for table in tables]
        return cls(counts, slots_needed, split, padded=False, **dict(zip(TABLES, on_device, strict=True)))

    @cached_property
    def tokens(self) -> int:
        """The number of tokens of all sequences together."""
        return int(self.counts.sum())

    @cached_property
    def has_singles(self) -> bool:
        """Whether a sequence may bring exactly one token, as a decoding one does."""
        return self.padded or bool((self.counts == 1).any())

    @cached_property
    @torch.inference_mode(False)
    def groups(self) -> list[SameLengthGroup]:
        """The sequences grouped by their number of tokens, for the twin."""
        groups = []
        for count in np.unique(self.counts).tolist():
            members = np.flatnonzero(self.counts == count).tolist()
            first_rows, _, slots, fresh = self.sequences[members].long().T
            rows = first_rows[:, None] + torch.arange(count, device=first_rows.device)
            groups.append(SameLengthGroup(rows, slots, fresh != 0))
        return groups


def plan(counts: Ints, slots: Ints, fresh: Ints, heads: int, itemsize: int, stepping: bool) -> tuple[int, list[Ints]]:
    """Return `StateBatch.split`, and the tables in the order of `TABLES`. The module's docstring has their columns.

    `counts`, `slots` and `fresh` are `[sequences]`, and `itemsize` is that of the inputs' dtype. With `stepping`,
    sequences of one token are left to the decode kernel, and get no blocks or pieces.
    """
    first_rows = starts(counts)
    end_rows = first_rows + counts
    firsts = np.full(counts.sum(), -1)
    firsts[first_rows[counts > 0]] = np.flatnonzero(counts)
    sequences = np.stack([first_rows, counts, slots, fresh], 1)

    is_scanned = counts != 1 if stepping else np.ones(len(counts), bool)
    if not is_scanned.any():
        return 0, [firsts, sequences, np.zeros((0, BLOCK_COLUMNS), np.int32), np.zeros((0, PIECE_COLUMNS), np.int32)]

    block_length = sizes.block_length(itemsize)
    block_counts = np.where(is_scanned, (counts + block_length - 1) // block_length, 0)
    sequence, rank = spread(block_counts)
    block_starts = first_rows[sequence] + rank * block_length
    block_ends = np.minimum(block_starts + block_length, end_rows[sequence])
    blocks = np.stack([block_starts, block_ends], 1)

    # A sequence without tokens has a piece too, which copies its initial state to its final state.
    piece_length = sizes.piece_length(int(counts.sum()), heads)
    is_split = counts > sizes.SPLIT_ABOVE * piece_length
    piece_counts = np.where(is_scanned, 1, 0)
    piece_counts[is_split] = (counts[is_split] + piece_length - 1) // piece_length
    sequence, rank = spread(piece_counts)
    siblings = piece_counts[sequence]
    piece_starts = first_rows[sequence] + rank * piece_length
    piece_ends = np.where(rank == siblings - 1, end_rows[sequence], piece_starts + piece_length)
    first_blocks = starts(block_counts)[sequence] + rank * (piece_length // block_length)
    pieces = np.stack([piece_starts, piece_ends, first_blocks, slots[sequence], fresh[sequence], rank, siblings], 1)
    longest_first = np.argsort(-counts[sequence], kind="stable")
    return int(piece_counts[is_split].sum()), [firsts, sequences, blocks, pieces[longest_first]]


def pad(split: int, tables: list[Ints], heads: int, itemsize: int, max_sequences: int) -> tuple[int, list[Ints]]:
    """Pad what `plan` returned, so that it has the same split and shapes for any sequences of as many tokens in all."""
    firsts, sequences, blocks, pieces = tables
    max_blocks = len(firsts) // sizes.block_length(itemsize) + max_sequences
    max_split = _max_split_pieces(len(firsts), heads)
    split_pieces = _pad_rows(pieces[:split], max_split, _PADDING_PIECE)
    whole_pieces = _pad_rows(pieces[split:], max_sequences, _PADDING_PIECE)
    return max_split, [
        firsts,
        _pad_rows(sequences, max_sequences, _PADDING_SEQUENCE),
        _pad_rows(blocks, max_blocks, _PADDING_BLOCK),
        np.concatenate([split_pieces, whole_pieces]),
    ]


def plan_whole_padded(counts: Sequence[int], heads: int, itemsize: int, max_sequences: int) -> dict[str, Ints]:
    """Return by name the padded tables of whole sequences, for `StateBatch.from_padded`."""
    slots = np.arange(len(counts))
    split, tables = plan(np.array(counts, np.int64), slots, np.zeros_like(slots), heads, itemsize, stepping=False)
    _, tables = pad(split, tables, heads, itemsize, max_sequences)
    return dict(zip(TABLES, tables, strict=True))


def _max_split_pieces(tokens: int, heads: int) -> int:
    """Return the most pieces that the split sequences of a batch with this many tokens can have."""
    piece_length = sizes.piece_length(tokens, heads)
    max_split_sequences = tokens // (sizes.SPLIT_ABOVE * piece_length + 1)
    return tokens // piece_length + max_split_sequences if max_split_sequences else 0


def _pad_rows(table: Ints, rows: int, padding: tuple[int, ...]) -> Ints:
    return np.concatenate([table, np.tile(padding, (rows - len(table), 1))])


def plan_size(tokens: int, sequences: int) -> int:
    """Return an upper bound on the integers in the tables of a batch with this many tokens and sequences."""
    max_blocks = tokens // sizes.CHUNK + sequences  # it bounds the pieces too
    return tokens + SEQUENCE_COLUMNS * sequences + (BLOCK_COLUMNS + PIECE_COLUMNS) * max_blocks
