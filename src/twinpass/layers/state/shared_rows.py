"""Moving between two orders of a batch's rows: with each prompt once, and as whole sequences that repeat it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...ops.runtime.packing import Ints, spread, starts, upload


class RowSelection(NamedTuple):
    """A choice of rows, with repeats, whose gradient has the same bits in every run.

    That of `index_select` does not, because on a GPU it sums the repeats of a row with atomic additions.
    """

    sources: Tensor  # [output rows], the input row that each one copies
    uses: Tensor  # [output rows], those rows in the order of their sources
    first_uses: Tensor  # [input rows], where in `uses` the copies of each one begin

    @classmethod
    def of(cls, sources: Ints, num_rows: int, device: torch.device) -> "RowSelection":
        """Plan the choice of the rows `sources` from a tensor of `num_rows` rows."""
        uses = np.argsort(sources, kind="stable")
        first_uses = starts(np.bincount(sources, minlength=num_rows))
        return cls(upload(sources, device), upload(uses, device), upload(first_uses, device))

    def __call__(self, x: Tensor) -> Tensor:
        """Return the chosen rows of `x[input rows, ...]`."""
        return _SelectRowsFunction.apply(x, self)


class _SelectRowsFunction(torch.autograd.Function):
    """Selects rows. The backward pass sums the gradients of a row's copies in order, in at least fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, selection: RowSelection) -> Tensor:
        ctx.selection = selection
        return x.index_select(0, selection.sources)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        selection: RowSelection = ctx.selection
        grad_rows = grad_output.reshape(len(grad_output), -1).contiguous()
        sums = F.embedding_bag(selection.uses, grad_rows, selection.first_uses, mode="sum")
        return sums.view(-1, *grad_output.shape[1:]), None


class PromptLengths(NamedTuple):
    """The number of tokens in a prompt, and in each of the continuations that follow it."""

    prompt: int
    continuations: Sequence[int]


class SharedRows:
    """The rows of prompts that several sequences share.

    In the shared order, a prompt's rows are followed by those of each of its continuations. In the whole order, every
    continuation has its own copy of the prompt before it.

    lengths: those of the whole sequences.
    counts: how many of each one's last tokens come next in the shared order: all, or those after the prompt.
    positions: `[shared rows]`, each token's place in its sequence.
    to_whole: maps a tensor `[shared rows, ...]` to `[whole rows, ...]`.
    to_shared: maps it back, and takes a prompt's rows from its first copy.
    """

    def __init__(self, prompts: Sequence[PromptLengths], device: torch.device) -> None:
        sequences = []  # each as the shared rows that it consists of
        num_shared_rows = 0
        for prompt_length, continuation_lengths in prompts:
            prompt_rows = num_shared_rows + np.arange(prompt_length)
            num_shared_rows += prompt_length
            for length in continuation_lengths:
                sequences.append(np.concatenate([prompt_rows, num_shared_rows + np.arange(length)]))
                num_shared_rows += length
        shared_row_of_whole = np.concatenate(sequences)
        _, first_whole_rows = np.unique(shared_row_of_whole, return_index=True)
        assert len(first_whole_rows) == num_shared_rows, "every prompt needs a continuation"

        self.lengths = tuple(len(rows) for rows in sequences)
        whole_sequences, whole_positions = spread(np.array(self.lengths))
        self.counts = tuple(np.bincount(whole_sequences[first_whole_rows], minlength=len(sequences)).tolist())
        self.positions = torch.from_numpy(whole_positions[first_whole_rows]).to(device, non_blocking=True)
        self.to_whole = RowSelection.of(shared_row_of_whole, num_shared_rows, device)
        self.to_shared = RowSelection.of(first_whole_rows, len(shared_row_of_whole), device)
