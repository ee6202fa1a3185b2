"""How far a tensor is from the truth, and how far it may be."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FLOOR = {torch.float64: 1e-13, torch.float32: 1e-6, torch.float16: 2**-12, torch.bfloat16: 2**-9}
MULTIPLE = 4  # of the plain reference's error
UNSEEN = -1.0  # the error of a row that a run has not produced
_HUGE_CHANNEL = 4  # times the median channel
_CANCELLED = 1e-5  # of the largest row or channel of a gradient; smaller ones set no scale
_VANISHED = 1e-12  # of the usual size
_MASK = 1e30  # a truth beyond this is a mask's "minus infinity", which each dtype spells in its own way

Rows = Tensor | slice


class Target:
    """A true tensor as `[rows, channels]`, with the scales that errors are relative to.

    Huge channels are scaled down to the size of the others, and each row is measured by itself. So neither a few huge
    channels nor a few huge rows hide an error in the rest, and one bad row is not diluted by many good ones.

    Given `usual`, the size of the other gradients, a truth that is zero but for rounding is measured by that.
    """

    def __init__(self, truth: Tensor, usual: float = 0) -> None:
        self.shape = truth.shape
        self.truth = truth.reshape(-1, truth.shape[-1] if truth.ndim else 1)
        self.masked: Tensor | None = None
        self.live = torch.ones(len(self.truth), dtype=torch.bool)  # the rows that are not zero
        self.has_nan = False
        self.cancellation = 1.0  # how many times smaller than usual a gradient of one number is
        if not truth.is_floating_point():
            return
        values, peak = self.truth, self.truth.abs().amax()
        if peak < _VANISHED * usual:
            self.weights = values.new_full((1,), 1 / (usual * values.shape[1] ** 0.5))
            self.live, self.norms = ~self.live, self.live.float()
            return
        if values.numel() == 1 and 0 < peak < usual:
            self.cancellation = usual / float(peak)
        if not peak < _MASK:
            self.masked, self.has_nan = values.abs() >= _MASK, bool(values.isnan().any())
            values = values.masked_fill(self.masked, 0).nan_to_num()
        channels = torch.linalg.vector_norm(values, dim=0, dtype=torch.float64)
        least = _CANCELLED if usual else 0
        self.weights = (
            channels.clamp(min=max(_HUGE_CHANNEL * _typical(channels, least), 1e-30)).reciprocal().to(truth.dtype)
        )
        norms = (values * self.weights).norm(dim=1).cpu()
        self.live, self.norms = norms > least * norms.max(), norms.clamp(min=_typical(norms, least))

    def errors(self, value: Tensor, rows: Rows = slice(None)) -> Tensor:
        """The relative error of each row, on the CPU. For integers it is 1 where a row differs."""
        truth = self.truth[rows]
        own = value.detach().to(truth.device).reshape(truth.shape)
        if not truth.is_floating_point():
            return (own != truth).any(1).float().cpu()
        difference = own.to(truth.dtype) - truth
        if self.masked is not None and own.is_floating_point():
            agrees = self.masked[rows] & (own * truth.sign() >= min(torch.finfo(own.dtype).max / 2, _MASK))
            difference.masked_fill_(agrees, 0)
        return (difference.mul_(self.weights).norm(dim=1).cpu() / self.norms[rows]).float()

    def shaped_as(self, value: Tensor, rows: Rows = slice(None)) -> Tensor:
        """The truth in the shape, dtype and device of `value`."""
        truth = self.truth[rows].to(value).reshape(value.shape)
        if self.masked is None:
            return truth
        return torch.where(self.masked[rows].to(value.device).reshape(value.shape), value.detach(), truth)


def _typical(sizes: Tensor, least: float) -> float:
    """The median of those above a share of the largest. An error against a truth of all zeros is absolute."""
    sizes = sizes[sizes > least * sizes.max()]
    return float(sizes.median()) if len(sizes) else 1.0


class Measure(NamedTuple):
    error: float
    budget: float
    reason: str = ""  # why it fails
    flips: int = 0

    @property
    def ratio(self) -> float:
        if self.error == 0:
            return 0
        return self.error / self.budget if self.error < torch.inf and self.budget > 0 else torch.inf

    @classmethod
    def failure(cls, reason: str) -> "Measure":
        return cls(torch.nan, torch.nan, reason)


def judge(
    errors: Tensor, plain: Tensor, target: Target, floors: tuple[float, float], describe: Callable[[int], str],
    slack: float = 1, flipped: Tensor | None = None,
) -> Measure:  # fmt: skip
    """Hold the worst row and the median row to those of the plain reference, and return the one that fares worse.

    `floors` are their least budgets, the median's first. `flipped` has the errors of the truth itself when it decides
    every near-tie the other way.
    """
    if target.has_nan:
        return Measure.failure("the reference gives NaN")
    seen = errors != UNSEEN
    if broken := (~errors.isfinite()).nonzero()[:1].flatten().tolist():
        return Measure.failure(f"NaN or infinity in {describe(broken[0])}")
    usable = seen & plain.isfinite() & (plain != UNSEEN)
    if not usable.any():
        return Measure.failure("the plain reference is not finite in this dtype, so there is no budget")
    # The ratio of two errors scatters widely when each comes from a few numbers.
    multiple = slack * MULTIPLE * (1 + 8 / (int(seen.sum()) * target.truth.shape[1]))
    floor, row_floor = (slack * own for own in floors)
    worst_budget = max(multiple * float(plain[usable].max()), row_floor)
    flips = torch.zeros_like(seen) if flipped is None else _flips(errors, flipped, worst_budget)
    errors = errors.masked_fill(flips, 0)
    row = int(errors.argmax())
    measures = {describe(row): Measure(float(errors[row]), worst_budget)}
    if (typical := usable & target.live & ~flips).any():
        median_budget = max(multiple * float(plain[typical].median()), floor)
        measures["most rows"] = Measure(float(errors[typical].median()), median_budget)
    where, worse = max(measures.items(), key=lambda item: item[1].ratio)
    where = "most rows" if len(measures) > 1 and measures["most rows"].ratio > 1 else where
    return worse._replace(reason=f"off in {where}" if worse.ratio > 1 else "", flips=int(flips.sum()))


def _flips(errors: Tensor, flipped: Tensor, budget: float) -> Tensor:
    """Rows over budget that a near-tie explains: they are as far off as the flipped truth.

    A row with several near-ties may have taken only some of them. That excuse needs rows without ties as witnesses.
    """
    tied = flipped > budget / 2
    explained = (errors - flipped).abs() <= budget
    if (~tied & (errors != UNSEEN)).any():
        explained |= errors <= MULTIPLE * flipped
    return (errors > budget / MULTIPLE) & (errors > flipped / MULTIPLE**2) & tied & explained
