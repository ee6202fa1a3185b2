"""Checking a model's padded batch, laying it flat, and keeping it at fixed addresses for a CUDA graph.

Tensors on the host are read there, so the GPU is not awaited.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import GREEDY_BELOW
from ..layers.sequences import RefillablePacked
from ..ops.logprobs.reference import IGNORED_LABEL


class FlatBatch(NamedTuple):
    """The N unmasked tokens of a padded batch, one sequence after another."""

    is_kept: Tensor  # [batch, tokens], true where the mask keeps a token
    tokens: Tensor  # [N]
    lengths: list[int]  # of the sequences, which sum to N
    is_packed: bool  # the caller marked the sequences with `position_ids`
    predicting_rows: Tensor | None = None  # [labels]: the tokens, of the N, that precede a label
    targets: Tensor | None = None  # [labels]


class FixedBatch:
    """A batch with labels on the device, padded to fixed sizes at fixed addresses, as a CUDA graph needs it.

    The padding tokens are one more sequence and the padding targets are ignored, so neither changes a loss or gradient.
    """

    def __init__(self, seqs: RefillablePacked, num_targets: int) -> None:
        self.seqs = seqs
        num_tokens = len(seqs.positions)
        self._sizes = [num_tokens, num_tokens, num_targets, num_targets]
        self._buffer = seqs.positions.new_zeros(sum(self._sizes))
        # As in `FlatBatch`. `is_real` is 1 for a token of the batch, and 0 for padding.
        self.tokens, self.is_real, self.predicting_rows, self.targets = self._buffer.split(self._sizes)

    def fill(self, batch: FlatBatch) -> None:
        """Pad a batch that is on the host, and copy it to the device without waiting for that."""
        assert batch.predicting_rows is not None
        assert batch.targets is not None
        num_tokens = len(batch.tokens)
        num_targets = len(batch.targets)
        num_padding = len(self.tokens) - num_tokens
        if num_padding < 0 or num_targets > len(self.targets):
            raise ValueError(
                f"{num_tokens} tokens with {num_targets} targets do not fit {len(self.tokens)} with {len(self.targets)}"
            )
        staged = torch.empty(len(self._buffer), dtype=torch.long, device="cpu")
        tokens, is_real, predicting_rows, targets = staged.split(self._sizes)
        tokens[:num_tokens] = batch.tokens
        tokens[num_tokens:] = batch.tokens[0]  # The embedding of an id that the data lacks need not be finite.
        is_real[:num_tokens] = 1
        is_real[num_tokens:] = 0
        predicting_rows[:num_targets] = batch.predicting_rows
        # The rows differ so that their gradients, which are zero, do not queue to be added at one address.
        predicting_rows[num_targets:] = torch.arange(len(targets) - num_targets, device="cpu")
        targets[:num_targets] = batch.targets
        targets[num_targets:] = IGNORED_LABEL
        self._buffer.copy_(staged, non_blocking=True)
        self.seqs.fill([*batch.lengths, num_padding] if num_padding else batch.lengths)


def flatten(
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None,
    labels: Tensor | None,
    position_ids: Tensor | None,
    vocab_size: int,
) -> FlatBatch:
    """Check the arguments of `CausalLM.forward`, each `[batch, tokens]`, and drop the masked tokens."""
    if input_ids.ndim != 2 or input_ids.is_floating_point():
        raise ValueError(f"input_ids must be integers [batch, tokens], not {input_ids.dtype} {list(input_ids.shape)}")
    for name, tensor in (("attention_mask", attention_mask), ("labels", labels), ("position_ids", position_ids)):
        if tensor is not None and tensor.shape != input_ids.shape:
            raise ValueError(f"{name} must have shape {list(input_ids.shape)}, not {list(tensor.shape)}")
    device = input_ids.device
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.to(device)
    is_kept = mask != 0
    tokens = input_ids[is_kept]
    check_range("input_ids", tokens, vocab_size)

    begins_sequence = is_kept.cumsum(1)[is_kept] == 1
    is_packed = position_ids is not None
    if position_ids is not None:
        positions = position_ids.to(device)[is_kept]
        continued = (positions.roll(1) + 1).masked_fill(begins_sequence, 0)
        if (positions != continued).logical_and(positions != 0).any():
            raise ValueError("position_ids must count from 0 in each sequence")
        begins_sequence = positions == 0
    starts = begins_sequence.nonzero()[:, 0]
    lengths = starts.diff(append=input_ids.new_tensor([len(tokens)], dtype=torch.long)).tolist()
    if labels is None:
        return FlatBatch(is_kept, tokens, lengths, is_packed)

    kept_labels = labels.to(device)[is_kept]
    label_rows = ((kept_labels != IGNORED_LABEL) & ~begins_sequence).nonzero()[:, 0]
    if len(label_rows) == 0:
        raise ValueError("labels leave no token to predict: each is -100, masked or first in its row")
    targets = kept_labels[label_rows]
    check_range("labels", targets, vocab_size)
    return FlatBatch(is_kept, tokens, lengths, is_packed, predicting_rows=label_rows - 1, targets=targets)


def check_temperatures(temperature: Any, num_sequences: int) -> list[float]:
    """Return one temperature for each sequence, from one number or a list. A greedy one becomes 1, as in the engine."""
    values = temperature if isinstance(temperature, Sequence) else [temperature] * num_sequences
    if len(values) != num_sequences or not all(_is_temperature(value) for value in values):
        raise ValueError(
            f"temperature must be a finite number that is not negative, or {num_sequences} of them, not {temperature!r}"
        )
    return [1.0 if value < GREEDY_BELOW else float(value) for value in values]


def _is_temperature(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def check_range(name: str, token_ids: Tensor, vocab_size: int) -> None:
    """Raise if any of the ids is outside the vocabulary. `name` is that of the argument that held them."""
    outside = token_ids[(token_ids < 0) | (token_ids >= vocab_size)]
    if len(outside):
        raise ValueError(f"{name} holds id {int(outside[0])}, outside the vocabulary of {vocab_size}")
