"""A loss that is a smooth function of the parameters, as finite differences need.

A step of 1e-4 that changes a router's choice, or the outcome of `x > 0`, makes the loss jump. Autograd treats such
branches as constants, so every run of the loss here repeats the branches and the random numbers of the first.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...ops.runtime.private import torch_function_disabled
from ..common.choices import ChoiceKey, TopKChoice, TopKMode
from ..common.model_state import seeded
from ..common.precision import UpcastMode

LossFunction = Callable[[Any], Tensor]  # takes the model

# Sees a comparison's key, its boolean outcome, and its left and right sides. Returns the outcome to go on with.
_ComparisonHook = Callable[[ChoiceKey, Tensor, Tensor, Any], Tensor]
_COMPARISONS = {"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"}


def checked_loss(loss: Any) -> Tensor:
    """Return what the user's `loss_fn` returned, or raise if that is not one floating number in a tensor."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        description = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a floating tensor with one element, not {description}")
    return loss


class _ComparisonMode(TorchFunctionMode):
    """While active, passes every `<`, `<=`, `>` and `>=` of a floating tensor to a hook, which gives the outcome."""

    def __init__(self, hook: _ComparisonHook) -> None:
        super().__init__()
        self._hook = hook
        self._occurrences: Counter[tuple[int, ...]] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") not in _COMPARISONS or len(args) != 2 or not args[0].is_floating_point():
            return result
        left, right = args
        shape = tuple(result.shape)
        self._occurrences[shape] += 1
        with torch_function_disabled():
            return self._hook(ChoiceKey(shape, self._occurrences[shape]), result, left, right).clone()


class FrozenBranches:
    """The top-k choices and the outcomes of comparisons that every run of the twin repeats.

    The twin's first run decides them. Where two values are within `tie_tolerance` of each other, relatively, it takes
    the branch that the model under test took, since that model's gradients belong to that branch.
    """

    def __init__(self, tie_tolerance: float) -> None:
        self._tie_tolerance = tie_tolerance
        self._model_choices: dict[ChoiceKey, TopKChoice] = {}
        self._model_outcomes: dict[ChoiceKey, Tensor] = {}
        self._frozen_indices: dict[ChoiceKey, Tensor] = {}
        self._frozen_outcomes: dict[ChoiceKey, Tensor] = {}

    @property
    def any_frozen(self) -> bool:
        """Whether the twin has made any choice or comparison."""
        return bool(self._frozen_indices or self._frozen_outcomes)

    @contextmanager
    def record_model(self) -> Iterator[None]:
        """Note the branches that the model under test takes inside this context."""
        with TopKMode(self._model_choices.__setitem__), _ComparisonMode(self._record_outcome):
            yield

    @contextmanager
    def freeze_twin(self) -> Iterator[None]:
        """Make the twin take, inside this context, the branches that it took the first time."""
        with TopKMode(self._repeat_choice), _ComparisonMode(self._repeat_outcome):
            yield

    def _record_outcome(self, key: ChoiceKey, outcome: Tensor, left: Tensor, right: Any) -> Tensor:
        return self._model_outcomes.setdefault(key, outcome)

    def _repeat_choice(self, key: ChoiceKey, choice: TopKChoice) -> Tensor:
        """Return the frozen indices `[rows, k]` of a choice, and settle them if it is made for the first time."""
        if key not in self._frozen_indices:
            scores, twin_indices = choice
            model_indices = self._model_choices.get(key, choice).indices.to(twin_indices.device)
            gaps = (scores.gather(1, twin_indices) - scores.gather(1, model_indices)).nan_to_num(0)
            largest_scores = scores.nan_to_num(0, 0, 0).abs().amax(1)
            is_near_tie = gaps.abs().amax(1) <= self._tie_tolerance * largest_scores
            self._frozen_indices[key] = torch.where(is_near_tie[:, None], model_indices, twin_indices)
        return self._frozen_indices[key]

    def _repeat_outcome(self, key: ChoiceKey, outcome: Tensor, left: Tensor, right: Any) -> Tensor:
        """Return the frozen outcome of a comparison, and settle it if it is made for the first time."""
        if key not in self._frozen_outcomes:
            typical_size = left.nan_to_num(0, 0, 0).abs().mean()
            is_near_tie = (left - right).abs() <= self._tie_tolerance * typical_size
            model_outcome = self._model_outcomes.get(key, outcome).to(is_near_tie.device)
            self._frozen_outcomes[key] = torch.where(is_near_tie, model_outcome, outcome)
        return self._frozen_outcomes[key]


class FrozenLoss:
    """The loss of a twin that holds float64 tensors. Calling it runs the twin at its parameters' present values.

    The constructor makes the first run, whose branches and random numbers all later runs repeat. `base_value` is that
    run's loss, with its autograd graph.
    """

    def __init__(self, twin: nn.Module, loss_fn: LossFunction, branches: FrozenBranches, seed: int) -> None:
        self._twin = twin
        self._loss_fn = loss_fn
        self._branches = branches
        self._seed = seed
        self.upcast_mode = UpcastMode(torch.float64)
        self.is_random = False
        self.base_value = self._run(upcast=True, freeze=True)

    def __call__(self) -> float:
        # A function mode slows every operation, so later runs enter only the modes that had work to do.
        loss = self._run(upcast=self.upcast_mode.changed_anything, freeze=self._branches.any_frozen)
        return float(loss.detach())

    def _run(self, *, upcast: bool, freeze: bool) -> Tensor:
        with ExitStack() as contexts:
            drew_random_numbers = contexts.enter_context(seeded(self._seed))
            if upcast:
                contexts.enter_context(self.upcast_mode)
            if freeze:
                contexts.enter_context(self._branches.freeze_twin())
            loss = checked_loss(self._loss_fn(self._twin))
            self.is_random = drew_random_numbers()
        return loss
