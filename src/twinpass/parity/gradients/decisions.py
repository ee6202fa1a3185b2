"""Freezing all that a loss decides, top-k choices and comparisons alike, so that it is smooth."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..common.choices import Choice, Choosing, Key

_COMPARISONS = {"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"}


class _Comparing(TorchFunctionMode):
    """Shows each comparison of floats to `decide`, with its outcome and both sides. It returns the outcome."""

    def __init__(self, decide: Callable[[Key, Tensor, Tensor, Any], Tensor]) -> None:
        super().__init__()
        self._decide = decide
        self._made: Counter[Key] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") not in _COMPARISONS or len(args) != 2 or not args[0].is_floating_point():
            return result
        self._made[result.shape] += 1
        with torch._C.DisableTorchFunction():
            return self._decide((*result.shape, self._made[result.shape]), result, *args).clone()


class Decisions:
    """The twin's first run decides. At a relative gap below `tie` it adopts what the module under test decided."""

    def __init__(self, tie: float) -> None:
        self._tie = tie
        self._their_choices: dict[Key, Choice] = {}
        self._their_outcomes: dict[Key, Tensor] = {}
        self._choices: dict[Key, Tensor] = {}
        self._outcomes: dict[Key, Tensor] = {}

    @property
    def any(self) -> bool:
        return bool(self._choices or self._outcomes)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """For the module under test."""
        with (
            Choosing(self._their_choices.__setitem__),
            _Comparing(lambda key, outcome, *_: self._their_outcomes.setdefault(key, outcome)),
        ):
            yield

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For the twin."""
        with Choosing(self._choose), _Comparing(self._compare):
            yield

    def _choose(self, key: Key, choice: Choice) -> Tensor:
        if key not in self._choices:
            scores, indices = choice
            theirs = self._their_choices.get(key, choice).indices.to(indices.device)
            gaps = (scores.gather(1, indices) - scores.gather(1, theirs)).nan_to_num(0)
            near = gaps.abs().amax(1) <= self._tie * scores.nan_to_num(0, 0, 0).abs().amax(1)
            self._choices[key] = torch.where(near[:, None], theirs, indices)
        return self._choices[key]

    def _compare(self, key: Key, outcome: Tensor, left: Tensor, right: Any) -> Tensor:
        if key not in self._outcomes:
            near = (left - right).abs() <= self._tie * left.nan_to_num(0, 0, 0).abs().mean()
            self._outcomes[key] = torch.where(near, self._their_outcomes.get(key, outcome).to(near.device), outcome)
        return self._outcomes[key]
