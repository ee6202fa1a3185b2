"""Holding one gradient at a time to central differences."""

import math

import torch
from torch import Tensor

from ..alignment.errors import Measure
from ..report.report import dtype_name
from .frozen_loss import FrozenLoss, Slopes

WHOLE = 256  # elements, up to which a tensor is not sampled
_STEPS = (1e-4, 1e-6, 1e-2)  # the usual one, one that avoids a kink nearby, and one that rises above rounding
_TRUE_FP64 = 1e-12  # the most relative noise of a loss that is computed in fp64


class Checker:
    """`largest` is the largest element of any gradient in the model."""

    def __init__(self, loss: FrozenLoss, largest: float, tolerance: float, samples: int, seed: int) -> None:
        self.loss, self.largest, self.tolerance, self.samples, self.seed = loss, largest, tolerance, samples, seed
        self.negligible = min(tolerance / 4, 10 * tolerance**2)  # of the largest
        self.flat: list[str] = []  # parameters that do not move the loss
        self.slight: dict[str, float] = {}  # failures by a negligible amount, with that amount
        self.noise = 0.0  # the most that was seen, relative to the loss

    def measure(self, name: str, gradient: Tensor | None, parameter: Tensor | None) -> Measure:
        if parameter is None:
            return Measure.failure("the reference has no such parameter; pass a name_map")
        if gradient is not None and gradient.shape != parameter.shape:
            return Measure.failure(f"the shape {list(gradient.shape)} is not the reference's {list(parameter.shape)}")
        if gradient is not None and not gradient.isfinite().all():
            return Measure.failure("NaN or infinity in the gradient")
        own = (torch.zeros_like(parameter) if gradient is None else gradient.to(parameter)).flatten()
        generator = torch.Generator(own.device).manual_seed(self.seed)
        direction = torch.randn(len(own), generator=generator, dtype=own.dtype, device=own.device)
        direction /= direction.norm()
        picks = _picks(own, parameter.grad, self.samples, generator)
        places: list[int | Tensor] = [*picks, direction]  # the direction feels the elements that are not picked
        claimed = torch.tensor([*own[picks].tolist(), float(own @ direction)], dtype=torch.float64)
        with Slopes.by(self.loss, parameter) as slopes:
            found = torch.tensor([slopes.central(place, _STEPS[0]) for place in places], dtype=torch.float64)
            if not found.isfinite().all():
                return Measure.failure("the twin's loss is NaN or infinite")
            if _relative(claimed, found) >= self.tolerance or not found.any():
                noise = slopes.noise(direction)
                self.noise = max(self.noise, relative := noise / max(abs(float(self.loss.first)), 1e-300))
                blur = 4 * noise / slopes.scale if relative < _TRUE_FP64 else 0  # of a difference, times its step
                if found.abs().max() * self.tolerance <= blur / _STEPS[0]:
                    found = torch.tensor([slopes.central(place, _STEPS[2]) for place in places], dtype=torch.float64)
                if relative < _TRUE_FP64 and found.abs().max() * self.tolerance <= blur / _STEPS[2]:
                    self.flat.append(name)
                    error = float(own.abs().max()) / (self.largest or 1)
                    return Measure(
                        error, self.negligible, "" if error < self.negligible else "the true gradient is zero"
                    )
                self._retry(claimed, found, slopes, places)
        if gradient is None:
            return Measure.failure("no gradient arrives")
        worst, error = int((claimed - found).abs().argmax()), _relative(claimed, found)
        where = "along a random direction" if worst == len(picks) else f"at {_index(picks[worst], parameter)}"
        reason = f"{claimed[worst]:.4g} {where}, where differences give {found[worst]:.4g}"
        if error >= self.tolerance and (miss := float((claimed - found).abs().max())) < self.negligible * self.largest:
            self.slight[name] = miss
        return Measure(error, self.tolerance, "" if error < self.tolerance else reason)

    def _retry(self, claimed: Tensor, found: Tensor, slopes: Slopes, places: list[int | Tensor]) -> None:
        """Tries the other steps on the worst place, until all pass or one stays wrong. Updates `found`."""
        retried = set()
        while _relative(claimed, found) >= self.tolerance:
            worst = int((claimed - found).abs().argmax())
            if worst in retried:
                break
            retried.add(worst)
            for value in (slopes.central(places[worst], step) for step in _STEPS[1:]):
                if abs(value - claimed[worst]) < self.tolerance * found.abs().max():
                    found[worst] = value
                    break

    def notes(self, own_loss: float) -> list[str]:
        notes, loss = [], float(self.loss.first)
        if casts := self.loss.widened.casts:
            kinds = " and ".join(sorted({dtype_name(dtype) for dtype in casts.values()}))
            notes.append(
                f"As written, the twin is not truly fp64: it casts to {kinds} in {', '.join(casts)}, which spoils "
                "finite differences. Those casts were lifted to fp64 for this check."
            )
        if self.noise >= _TRUE_FP64:
            notes.append(
                f"The twin is not truly fp64: its loss has a relative noise of {self.noise:.0e}, as from fp32 in "
                "compiled code. That spoils finite differences; pass a reference in plain PyTorch."
            )
        if not math.isclose(own_loss, loss, rel_tol=self.tolerance):
            notes.append(f"The losses differ: {own_loss:.6g}, and {loss:.6g} for the twin. Run align first.")
        if self.loss.is_random:
            notes.append("The loss draws random numbers. Each run repeated them; if they are dropout's, call eval().")
        if self.flat:
            notes.append(f"The loss does not depend on {', '.join(self.flat)}.")
        return notes


def _relative(claimed: Tensor, found: Tensor) -> float:
    return float((claimed - found).abs().max() / found.abs().max().clamp(min=1e-300))


def _picks(gradient: Tensor, other: Tensor | None, samples: int, generator: torch.Generator) -> list[int]:
    """In turn: the largest, those where the twin's own backward differs most, any that is not zero, and any."""
    if len(gradient) <= max(WHOLE, samples):
        return list(range(len(gradient)))
    chance = torch.rand(len(gradient), generator=generator, device=gradient.device)
    differing = chance if other is None else (gradient - other.to_dense().flatten()).abs().nan_to_num(0)
    ranks = (gradient.abs(), differing, (1 - chance) * (gradient != 0), chance)
    ranked = torch.stack([rank.topk(samples).indices for rank in ranks], 1)
    return list(dict.fromkeys(ranked.flatten().tolist()))[:samples]


def _index(number: int, like: Tensor) -> list[int]:
    return [int(i) for i in torch.unravel_index(torch.tensor(number), like.shape)] if like.ndim else []
