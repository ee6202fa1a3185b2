"""Central differences of a loss, with everything that is not smooth held still."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..common.model_state import seeded
from ..common.precision import Widened
from .decisions import Decisions

LossFunction = Callable[[Any], Tensor]

_PROBES, _PROBE_STEP = 9, 1e-6


def scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a floating tensor with one element, not {found}")
    return loss


class FrozenLoss:
    """The loss of a module that holds fp64 tensors. Every run repeats the choices and random numbers of the first."""

    def __init__(self, twin: nn.Module, loss_fn: LossFunction, seed: int, decisions: Decisions) -> None:
        self._twin, self._loss_fn, self._seed, self._decisions = twin, loss_fn, seed, decisions
        self._first = True
        self.widened = Widened(torch.float64)
        self.first = self.tensor()
        self._first = False

    def tensor(self) -> Tensor:
        with ExitStack() as stack:  # a mode slows every operation, so later runs enter only those that had work
            drew = stack.enter_context(seeded(self._seed))
            if self._first or self.widened.used:
                stack.enter_context(self.widened)
            if self._first or self._decisions.any:
                stack.enter_context(self._decisions.frozen())
            loss = scalar(self._loss_fn(self._twin))
            self.is_random = drew()
        return loss


class Slopes:
    """Derivatives of the loss by one parameter of the twin: by an element's number, or along a direction."""

    def __init__(self, loss: FrozenLoss, values: Tensor) -> None:
        self._loss, self._values = loss, values
        self.scale = max(float(values.square().mean().sqrt()), 0.01)  # steps are relative to it

    @classmethod
    @contextmanager
    def by(cls, loss: FrozenLoss, parameter: Tensor) -> Iterator["Slopes"]:
        """Works on a copy, since the twin of an fp64 module shares its memory."""
        original = parameter.data
        parameter.data = original.clone(memory_format=torch.contiguous_format)
        try:
            yield cls(loss, parameter.detach().view(-1))
        finally:
            parameter.data = original

    def central(self, along: int | Tensor, step: float) -> float:
        step *= self.scale
        return (self._moved(along, step) - self._moved(along, -step)) / (2 * step)

    def noise(self, direction: Tensor) -> float:
        """The rounding error of the loss. At such small steps the third differences of a smooth function vanish."""
        size = _PROBE_STEP * self.scale * len(direction) ** 0.5
        losses = torch.tensor([self._moved(direction, k * size) for k in range(_PROBES)], dtype=torch.float64)
        rounded = torch.equal(losses.float().double(), losses) and len(losses.unique()) > 1
        last_bit = torch.finfo(torch.float32 if rounded else torch.float64).eps * float(losses.abs().max())
        return max(float(losses.diff(n=3).abs().median()), last_bit)

    def _moved(self, along: int | Tensor, step: float) -> float:
        place = self._values[along] if isinstance(along, int) else self._values
        before = place.clone()
        place.add_(1 if isinstance(along, int) else along, alpha=step)
        try:
            return float(self._loss.tensor().detach())
        finally:
            place.copy_(before)
