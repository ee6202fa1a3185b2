"""Telling a top-k choice that rounding flipped from one that is wrong.

Two scores are a *near-tie* if rounding in the candidate's dtype can bridge the gap between them. A candidate that
decides a near-tie otherwise than the truth has made a *flip*, which is no bug.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from ..common.choices import ChoiceKey, TopKChoice
from ..common.precision import ERROR_FLOOR
from .errors import BUDGET_MULTIPLE


def shared_choices(keys: Collection[ChoiceKey], other_keys: Collection[ChoiceKey]) -> set[ChoiceKey]:
    """Return the choices that two runs have in common.

    If one run made more choices of a shape than the other, there is no telling which is which, and none of them counts.
    """
    uneven_shapes = {key.shape for key in set(keys) ^ set(other_keys)}
    return {key for key in keys if key.shape not in uneven_shapes}


class NearTies:
    """The truth's choices, with the gap in score that rounding can bridge in each of their rows.

    Its methods are choice hooks for three runs, in this order: `calibrate` for the plain reference, `follow` for the
    candidate, and `flip` for the truth, if the candidate chooses where no hook can see it, as inside a kernel.
    """

    def __init__(self, true_choices: dict[ChoiceKey, TopKChoice], dtype: torch.dtype) -> None:
        self._true_choices = true_choices
        self._dtype = dtype
        self._max_gaps: dict[ChoiceKey, Tensor] = {}  # [rows] each
        self._followed: set[ChoiceKey] = set()  # the choices that the candidate now makes as the truth does

    @property
    def candidate_may_differ(self) -> bool:
        """Whether there is a choice in which the candidate was not made to follow the truth."""
        return len(self._followed) < len(self._true_choices)

    def calibrate(self, key: ChoiceKey, choice: TopKChoice) -> Tensor | None:
        """Set a choice's gaps from the errors of the plain reference's scores, and give it the truth's indices."""
        if key not in self._true_choices:
            return None
        true_scores, true_indices = self._true_choices[key]
        errors = _without_masks(choice.scores.to(true_scores) - true_scores).abs().amax(1)
        floors = ERROR_FLOOR[self._dtype] * _without_masks(true_scores).abs().amax(1)
        self._max_gaps[key] = torch.maximum(BUDGET_MULTIPLE * errors.clamp(min=errors.median()), floors)
        return true_indices

    def follow(self, key: ChoiceKey, choice: TopKChoice) -> tuple[Tensor | None, int]:
        """Return the indices `[rows, k]` that the candidate should go on with, and in how many rows it had flipped.

        A row that differs from the truth by a near-tie gets the truth's indices. Any other keeps its own.
        """
        if key not in self._max_gaps:
            return None, 0
        true_scores, true_indices = self._true_choices[key]
        candidate_indices = choice.indices.to(true_indices.device)
        true_winners = true_scores.gather(1, true_indices)
        candidate_winners = true_scores.gather(1, candidate_indices)
        if true_indices.shape[1] < true_scores.shape[1]:  # of a top k, unlike a sort, only the set counts
            true_winners = true_winners.sort(1).values
            candidate_winners = candidate_winners.sort(1).values
            differs = (true_indices.sort(1).values != candidate_indices.sort(1).values).any(1)
        else:
            differs = (true_indices != candidate_indices).any(1)

        gaps = (true_winners - candidate_winners).nan_to_num(0).abs().amax(1)
        is_near = gaps <= self._max_gaps[key]
        if is_near.all():
            self._followed.add(key)
        is_flip = is_near & differs & true_winners.isfinite().all(1)
        return torch.where(is_near[:, None], true_indices, candidate_indices), int(is_flip.sum())

    def flip(self, key: ChoiceKey, choice: TopKChoice) -> Tensor | None:
        """Return indices `[rows, k]` in which the truth decides its near-ties the other way.

        The runner-up replaces the last winner where those nearly tie. Failing that, two winners that nearly tie trade
        places. Sorts, and the choices in which the candidate followed the truth, stay as they are.
        """
        if key not in self._max_gaps:
            return None
        scores, indices = self._true_choices[key]
        if key in self._followed or indices.shape[1] == scores.shape[1]:
            return indices
        max_gaps = self._max_gaps[key][:, None]
        winners = scores.gather(1, indices)

        reordered = indices
        if indices.shape[1] > 1:
            smallest_gap, first_rank = winners.diff().abs().min(1, keepdim=True)
            ranks = torch.cat([first_rank, first_rank + 1], 1)
            swapped = indices.scatter(1, ranks, indices.gather(1, ranks.flip(1)))
            reordered = torch.where(smallest_gap <= max_gaps, swapped, indices)

        last_score, last_rank = winners.min(1, keepdim=True)
        runner_up_score, runner_up = scores.scatter(1, indices, -torch.inf).max(1, keepdim=True)
        with_runner_up = indices.scatter(1, last_rank, runner_up)
        return torch.where(last_score - runner_up_score <= max_gaps, with_runner_up, reordered)


def _without_masks(scores: Tensor) -> Tensor:
    """Return the scores with zeros in place of NaN and of a mask's huge values."""
    return scores.masked_fill(~(scores.abs() < 1e30), 0)
