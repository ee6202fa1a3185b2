"""Discrete choices, such as the top k experts: seeing them, and making another run repeat them."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ops.runtime.choice import announce_choice
from ..alignment.errors import FLOOR, MULTIPLE

_PICKS = {"topk", "max", "min", "argmax", "argmin", "sort", "argsort"}

Key = tuple[int, ...]  # rows, options, k, and how many such choices came before


class Choice(NamedTuple):
    scores: Tensor  # [rows, options], negated where the smallest win
    indices: Tensor  # [rows, k]


Decide = Callable[[Key, Choice], Tensor | None]


class Choosing(TorchFunctionMode):
    """Shows each choice among floating scores to `decide`, which may return other indices."""

    def __init__(self, decide: Decide) -> None:
        super().__init__()
        self._decide = decide
        self._made: Counter[Key] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if func is announce_choice:
            with torch._C.DisableTorchFunction():
                scores = args[0]() if callable(args[0]) else args[0]
            other = self._shown(scores, result, True) if result.numel() else None
            return result if other is None else other
        if name not in _PICKS or not (isinstance(result, tuple) or name.startswith("arg")):
            return result
        given = dict(zip(_signature(name), args, strict=False)) | kwargs
        scores, indices = given["input"], result[1] if isinstance(result, tuple) else result
        dim = given.get("dim", given.get("axis", None if name in ("argmax", "argmin") else -1))
        if dim is None or not scores.is_floating_point() or scores.ndim == 0 or indices.numel() == 0:
            return result
        largest = given.get("largest", given.get("descending", name in ("topk", "max", "argmax")))
        moved = (indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)).movedim(dim, -1)
        if (other := self._shown(scores.movedim(dim, -1), moved, largest)) is None:
            return result
        other = other.movedim(-1, dim)
        new = other.reshape(indices.shape).clone()
        return type(result)((scores.gather(dim, other).reshape(new.shape), new)) if isinstance(result, tuple) else new

    def _shown(self, scores: Tensor, indices: Tensor, largest: bool) -> Tensor | None:
        """The choice is along the last dimension."""
        with torch._C.DisableTorchFunction():
            flat = scores.detach().reshape(-1, scores.shape[-1]) * (1 if largest else -1)
            kind = (*flat.shape, indices.shape[-1])
            self._made[kind] += 1
            other = self._decide((*kind, self._made[kind]), Choice(flat, indices.reshape(len(flat), -1).clone()))
            return None if other is None else other.to(indices.device).reshape(indices.shape)


def _signature(name: str) -> tuple[str, ...]:
    if name == "topk":
        return "input", "k", "dim", "largest"
    return ("input", "dim", "descending") if name.endswith("sort") else ("input", "dim")


def alike(keys: Collection[Key], others: Collection[Key]) -> set[Key]:
    """The choices that two runs share. If one made more of a kind, there is no telling which is which."""
    uneven = {key[:-1] for key in set(keys) ^ set(others)}
    return {key for key in keys if key[:-1] not in uneven}


class Ties:
    """The truth's choices, and for each of their rows the gap in score that rounding can bridge."""

    def __init__(self, truth: dict[Key, Choice], dtype: torch.dtype) -> None:
        self.truth, self.dtype = truth, dtype
        self.gaps: dict[Key, Tensor] = {}
        self.followed: set[Key] = set()  # those in which the candidate now chooses as the truth does

    def calibrate(self, key: Key, choice: Choice) -> Tensor | None:
        """For the plain reference, whose errors set the gaps. It takes the truth's choice."""
        if key not in self.truth:
            return None
        scores, indices = self.truth[key]
        errors = _finite(choice.scores.to(scores) - scores).abs().amax(1)
        floor = FLOOR[self.dtype] * _finite(scores).abs().amax(1)
        self.gaps[key] = torch.maximum(MULTIPLE * errors.clamp(min=errors.median()), floor)
        return indices

    def follow(self, key: Key, choice: Choice) -> tuple[Tensor | None, int]:
        """For the candidate: the truth's choice in rows that differ by a near-tie, and how many those are."""
        if key not in self.gaps:
            return None, 0
        scores, indices = self.truth[key]
        own = choice.indices.to(indices.device)
        chosen = [scores.gather(1, picks) for picks in (indices, own)]
        if indices.shape[1] < scores.shape[1]:  # of a top k, only the set counts
            chosen = [values.sort(1).values for values in chosen]
            differs = (indices.sort(1).values != own.sort(1).values).any(1)
        else:
            differs = (indices != own).any(1)
        near = (chosen[0] - chosen[1]).nan_to_num(0).abs().amax(1) <= self.gaps[key]
        if near.all():
            self.followed.add(key)
        flips = near & differs & chosen[0].isfinite().all(1)
        return torch.where(near[:, None], indices, own), int(flips.sum())

    def flip(self, key: Key, choice: Choice) -> Tensor | None:
        """For the truth itself: the runner-up wins each near-tie that the candidate was not seen to decide."""
        if key not in self.gaps:
            return None
        scores, indices = self.truth[key]
        if key in self.followed or indices.shape[1] == scores.shape[1]:
            return indices
        last, place = scores.gather(1, indices).min(1, keepdim=True)
        following, runner_up = scores.scatter(1, indices, -torch.inf).max(1, keepdim=True)
        gaps, reordered = self.gaps[key][:, None], indices
        if indices.shape[1] > 1:  # failing that, two winners that nearly tie trade places
            gap, first = scores.gather(1, indices).diff().abs().min(1, keepdim=True)
            places = torch.cat([first, first + 1], 1)
            reordered = torch.where(gap <= gaps, indices.scatter(1, places, indices.gather(1, places.flip(1))), indices)
        return torch.where(last - following <= gaps, indices.scatter(1, place, runner_up), reordered)

    @property
    def open(self) -> bool:
        """Whether the candidate may have chosen otherwise than the truth."""
        return len(self.followed) < len(self.truth)


def _finite(x: Tensor) -> Tensor:
    return x.masked_fill(~(x.abs() < 1e30), 0)
