"""`gradcheck`."""

import math
import re
from contextlib import ExitStack
from functools import partial

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from ..engine.checks import integer
from .borrow import borrowed, main_dtype, recast, seeded
from .decisions import Decisions
from .metrics import Measure
from .names import NameMap, Names, parameters
from .report import Report, Row, dtype_name
from .slopes import FrozenLoss, LossFunction, Slopes, scalar
from .trace import ROOT

TOLERANCE = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 2**-6, torch.bfloat16: 2**-3}
WHOLE = 256  # elements, up to which a tensor is not sampled
_LARGE_MODEL = 10_000_000  # parameters, from which there are fewer samples by default
_STEPS = (1e-4, 1e-6, 1e-2)  # the usual one, one that avoids a kink nearby, and one that rises above rounding
_TRUE_FP64 = 1e-12  # the most relative noise of a loss that is computed in fp64


def gradcheck(
    module: nn.Module, loss_fn: LossFunction, reference: nn.Module | None = None, *, name_map: NameMap = None,
    samples: int | None = None, only: str | None = None, dtype: torch.dtype | None = None, seed: int = 0,
    use_tqdm: bool = False,
) -> Report:  # fmt: skip
    """Hold the gradients of `loss_fn(module)` to central differences of `reference`, or of the module, in fp64.

    Of a large tensor, `samples` elements are checked. `only` is a regular expression for the parameters to check.
    `dtype` is the precision that the module computes in, if its weights do not show it.
    """
    twin = module if reference is None else reference
    if not isinstance(module, nn.Module) or not isinstance(twin, nn.Module) or not callable(loss_fn):
        raise ValueError("gradcheck takes an nn.Module, a function from it to its loss, and optionally a reference")
    dtype = dtype or main_dtype(module.parameters()) or torch.float32
    if dtype not in TOLERANCE:
        raise ValueError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype!r}")
    if samples is None:
        samples = 24 if sum(own.numel() for own in twin.parameters()) < _LARGE_MODEL else 4
    samples, seed = integer("samples", samples, 1), integer("seed", seed)
    names, wanted, tolerance = Names(module, twin, name_map), _wanted(module, only), TOLERANCE[dtype]
    wanted = {name: value for name, value in wanted.items() if names.translate_parameter(name) is not None}
    decisions = Decisions(tolerance)
    with torch.inference_mode(False), torch.enable_grad():
        own_loss, gradients = _gradients(module, loss_fn, wanted, seed, decisions)
        with recast(twin, lambda *_: torch.float64):
            theirs = parameters(twin, duplicates=True)
            partners = {name: theirs[own] for name in wanted if (own := names.translate_parameter(name)) in theirs}
            loss = FrozenLoss(twin, loss_fn, seed, decisions)
            if reference is not None and loss.first.requires_grad:
                loss.first.backward()  # where it disagrees is where to sample
            loss.first = loss.first.detach()
            twin.requires_grad_(False)
            checker = _Checker(loss, gradients, tolerance, samples, seed)
            rows = [
                Row.of(name, "backward", checker.measure(name, partners.get(name)))
                for name in track(
                    gradients, "gradcheck", console=Console(stderr=True), transient=True, disable=not use_tqdm
                )
            ]
    if len(checker.flat) == len(rows):
        rows.append(Row.failure(ROOT, "backward", "nothing was compared: the loss depends on no parameter that trains"))
    return Report(f"gradcheck, {dtype_name(dtype)} against float64", rows, checker.notes(own_loss))


def _wanted(module: nn.Module, only: str | None) -> dict[str, nn.Parameter]:
    try:
        pattern = re.compile(only or "")
    except re.error as error:
        raise ValueError(f"only={only!r} is not a regular expression: {error}") from None
    trained = {name: value for name, value in parameters(module).items() if value.requires_grad and value.numel()}
    wanted = {name: value for name, value in trained.items() if pattern.search(name)}
    if only and not wanted:
        raise ValueError(f"only={only!r} matches no parameter that trains; their names are like {list(trained)[:3]}")
    return wanted


def _gradients(
    module: nn.Module, loss_fn: LossFunction, wanted: dict[str, nn.Parameter], seed: int, decisions: Decisions
) -> tuple[float, dict[str, Tensor | None]]:
    """In the order of the backward pass, so that the first wrong one lies next to the cause. Missing ones lead."""
    arrived: dict[str, Tensor] = {}
    with borrowed(module), seeded(seed), ExitStack() as hooks:
        for name, parameter in wanted.items():
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrived.__setitem__, name)))
        with decisions.watched():
            loss = scalar(loss_fn(module))
        if loss.requires_grad:
            loss.backward()
        found = {name: own.grad.to_dense() for name, own in arrived.items() if own.grad is not None}
    return float(loss.detach()), {**dict.fromkeys(name for name in reversed(wanted) if name not in found), **found}


class _Checker:
    def __init__(
        self, loss: FrozenLoss, gradients: dict[str, Tensor | None], tolerance: float, samples: int, seed: int
    ) -> None:
        self.loss, self.gradients, self.tolerance, self.samples, self.seed = loss, gradients, tolerance, samples, seed
        self.largest = max(
            (float(g.nan_to_num(0, 0, 0).abs().max()) for g in gradients.values() if g is not None), default=0
        )
        self.flat: list[str] = []  # parameters that do not move the loss
        self.noise = 0.0  # the most that was seen, relative to the loss

    def measure(self, name: str, parameter: Tensor | None) -> Measure:
        gradient = self.gradients[name]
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
            if self._error(claimed, found, slopes, places) >= self.tolerance or not found.any():
                noise = slopes.noise(direction)
                relative = noise / max(abs(float(self.loss.first)), 1e-300)
                self.noise = max(self.noise, relative)
                if relative < _TRUE_FP64 and found.abs().max() <= 4 * noise / (_STEPS[0] * slopes.scale):
                    self.flat.append(name)
                    error = float(own.abs().max()) / (self.largest or 1)
                    budget = min(self.tolerance / 4, 100 * self.tolerance**2)  # of the largest gradient in the model
                    return Measure(error, budget, "" if error < budget else "the true gradient is zero")
        if gradient is None:
            return Measure.failure("no gradient arrives")
        worst, error = int((claimed - found).abs().argmax()), _relative(claimed, found)
        where = "along a random direction" if worst == len(picks) else f"at {_index(picks[worst], parameter)}"
        reason = f"{claimed[worst]:.4g} {where}, where differences give {found[worst]:.4g}"
        return Measure(error, self.tolerance, "" if error < self.tolerance else reason)

    def _error(self, claimed: Tensor, found: Tensor, slopes: Slopes, places: list[int | Tensor]) -> float:
        """Tries the other steps on the worst place, until all pass or one stays wrong. Updates `found`."""
        retried = set()
        while (error := _relative(claimed, found)) >= self.tolerance:
            worst = int((claimed - found).abs().argmax())
            if worst in retried:
                break
            retried.add(worst)
            for value in (slopes.central(places[worst], step) for step in _STEPS[1:]):
                if abs(value - claimed[worst]) < self.tolerance * found.abs().max():
                    found[worst] = value
                    break
        return error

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
