"""The result of one comparison, as the checks compute it and as a report shows it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

ROOT = "(root)"  # the name of a model's outermost module


class Measurement(NamedTuple):
    """The relative error of one tensor, and the budget that it may use."""

    error: float
    budget: float
    reason: str = ""  # why it fails, or empty if it passes
    flips: int = 0  # how many of its rows differ only because a near-tie went the other way

    @classmethod
    def failure(cls, reason: str) -> "Measurement":
        """Return a failure in which there was nothing to measure."""
        return cls(math.nan, math.nan, reason)

    @property
    def failed(self) -> bool:
        """Whether the tensor fails."""
        return bool(self.reason)

    @property
    def ratio(self) -> float:
        """The error over the budget. It is infinite, and never NaN, if the error is not finite or has no budget."""
        if self.error == 0:
            return 0
        if self.error < math.inf and self.budget > 0:
            return self.error / self.budget
        return math.inf


@dataclass(frozen=True)
class Row:
    """One line of a report: a call of a layer in one direction, a parameter, or a case of a kernel.

    Errors are relative. The status "flip" passes: the layer differs only because a near-tie went the other way.
    """

    name: str
    phase: str  # "forward", "backward", or "fused" for an engine's run without hooks
    status: Literal["ok", "flip", "fail"]
    error: float  # of the layer by itself; NaN if there was nothing to measure
    budget: float
    reason: str = ""
    accumulated: float | None = None  # the error together with that of the layers before it
    accumulated_budget: float | None = None
    call: int = 0  # which call of the module this is, from 0

    @classmethod
    def of(cls, name: str, phase: str, measure: Measurement, total: Measurement | None = None, call: int = 0) -> "Row":
        """Return the row for a layer's isolated error, `measure`, and its accumulated error, `total`."""
        status: Literal["ok", "flip", "fail"] = "ok"
        reason = measure.reason
        if measure.failed:
            status = "fail"
        elif measure.flips:
            status = "flip"
            reason = f"a near-tie went the other way (rows: {measure.flips})"
        return cls(
            name=name,
            phase=phase,
            status=status,
            error=measure.error,
            budget=measure.budget,
            reason=reason,
            accumulated=None if total is None else total.error,
            accumulated_budget=None if total is None else total.budget,
            call=call,
        )

    @classmethod
    def failure(cls, name: str, phase: str, reason: str) -> "Row":
        """Return a failing row that has no figures."""
        return cls.of(name, phase, Measurement.failure(reason))

    @property
    def ratio(self) -> float:
        """The error over the budget."""
        return Measurement(self.error, self.budget).ratio

    @property
    def label(self) -> str:
        """The name, with the number of the call from the second call on."""
        return f"{self.name} (call {self.call + 1})" if self.call else self.name
