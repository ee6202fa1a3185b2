"""Checking a model's padded batch and laying it flat. Tensors on the host are read there, so the GPU is not awaited."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import GREEDY_BELOW

IGNORED_LABEL = -100


class Flat(NamedTuple):
    real: Tensor  # [B, T], where the mask keeps a token
    tokens: Tensor
    lengths: list[int]
    packed: bool  # the caller marked the sequences
    rows: Tensor | None = None  # that predict a label
    targets: Tensor | None = None


def flatten(ids: Tensor, mask: Tensor | None, labels: Tensor | None, positions: Tensor | None, vocabulary: int) -> Flat:
    if ids.ndim != 2 or ids.is_floating_point():
        raise ValueError(f"input_ids must be integers [batch, tokens], not {ids.dtype} {list(ids.shape)}")
    for name, tensor in (("attention_mask", mask), ("labels", labels), ("position_ids", positions)):
        if tensor is not None and tensor.shape != ids.shape:
            raise ValueError(f"{name} must have shape {list(ids.shape)}, not {list(tensor.shape)}")
    real = (torch.ones_like(ids) if mask is None else mask.to(ids.device)) != 0
    tokens, first = ids[real], real.cumsum(1)[real] == 1
    _check_range("input_ids", tokens, vocabulary)
    if positions is not None:
        positions = positions.to(ids.device)[real]
        if (positions != (positions.roll(1) + 1).masked_fill(first, 0)).logical_and(positions != 0).any():
            raise ValueError("position_ids must count from 0 in each sequence")
        first = positions == 0
    lengths = first.nonzero()[:, 0].diff(append=ids.new_tensor([len(tokens)], dtype=torch.long)).tolist()
    if labels is None:
        return Flat(real, tokens, lengths, positions is not None)
    targets = labels.to(ids.device)[real]
    rows = ((targets != IGNORED_LABEL) & ~first).nonzero()[:, 0]
    if len(rows) == 0:
        raise ValueError("labels leave no token to predict: each is -100, masked or first in its row")
    _check_range("labels", targets[rows], vocabulary)
    return Flat(real, tokens, lengths, positions is not None, rows - 1, targets[rows])


def temperatures(given: Any, count: int) -> list[float]:
    own = given if isinstance(given, Sequence) else [given] * count
    if len(own) != count or not all(isinstance(value, Real) and 0 <= float(value) < math.inf for value in own):
        raise ValueError(f"temperature must be a finite number that is not negative, or {count} of them, not {given!r}")
    return [1.0 if value < GREEDY_BELOW else float(value) for value in own]


def _check_range(name: str, ids: Tensor, vocabulary: int) -> None:
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise ValueError(f"{name} holds id {int(outside[0])}, outside the vocabulary of {vocabulary}")
