"""Running a pair in every role, and keeping the errors of each run."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ..common.choices import Choice, Key, Ties, alike
from ..common.nested import Form
from .errors import Measure, Target, judge
from .hooks import RESULT, ROOT
from .pair import Pair, Role
from .tracers import Point, Record, Survey, Trial

ACCUMULATED_SLACK = 2  # errors that have passed many layers scatter more
_OTHER_QUANTITY = 0.1  # an error from which a tensor may be another quantity altogether
_FP16_PEAK = 4096  # where the largest gradient is put, so that small ones do not underflow

_TrialDecide = Callable[[Trial, Key, Choice], Tensor | None]


@dataclass
class Bout:
    """The candidate and the plain reference, run in the same way."""

    pair: Pair
    candidate: Trial
    plain: Trial
    slack: float = 1
    flipped: dict[Point, Tensor] = field(default_factory=dict)

    def measure(self, point: Point) -> Measure:
        if point in self.candidate.problems:
            return Measure.failure(self.candidate.problems[point])
        if point not in self.candidate.errors:
            return Measure.failure("no gradient arrives" if point.is_gradient else "the tensor is missing")
        if point not in self.plain.errors:
            return Measure.failure("the reference lacks this tensor in the candidate's dtype")
        errors, plain = self.candidate.errors[point], self.plain.errors[point]
        pair, flipped = self.pair, self.flipped.get(point)
        return judge(errors, plain, point.target, pair.floors(point), pair.describe, self.slack, flipped)


class Evidence:
    """In `free` the models run as usual, in `isolated` each layer gets the truth, and `bare` has no hooks."""

    def __init__(self, pair: Pair) -> None:
        self.pair, self.survey = pair, Survey()
        seen: dict[Key, Choice] = {}
        pair.run("candidate", self.survey, seen.__setitem__ if pair.SAME_CHOICES else None)
        pair.fit_truth(self.survey.values)
        self._choices: dict[Key, Choice] = {}
        self.points, self.leaves = self._record()
        pair.tokens = int(statistics.median([len(point.target.truth) for point in self.points] or [1]))
        self._shared = alike(seen, self._choices)
        ties = Ties(self._choices, pair.dtype)
        self.free = self._bout(ties, False)
        self._free_ties = ties
        self.bare = self.hooked_to(0) if any(point.site == RESULT for point in self.points) else self.free
        self.open_ties = ties.open
        self._drop_other_quantities()
        ties = Ties(self._choices, pair.dtype)
        self.isolated = self._bout(ties, True)
        if ties.open and any(self.isolated.measure(point).reason for point in self.points):
            self.isolated.flipped = self._trial("truth", True, lambda _, *choice: ties.flip(*choice)).errors

    @property
    def results(self) -> list[Point]:
        """What the model's caller sees."""
        return [*(point for point in self.points if point.site == RESULT), *self.leaves.values()]

    def hooked_to(self, depth: int) -> Bout:
        """As `free`, with the deeper modules left alone: hooks turn some fast paths off."""
        trial = self._trial("candidate", False, partial(self._follow, self._free_ties), depth)
        return Bout(self.pair, trial, self.free.plain, ACCUMULATED_SLACK)

    def _record(self) -> tuple[list[Point], dict[str, Point]]:
        pair, record = self.pair, Record(self.survey.forms, self.pair.kept_dtype)
        gradients = pair.run("truth", record, self._choices.__setitem__)
        self.partnered = set(gradients)
        kept = {name: value.to(pair.kept_dtype) for name, value in gradients.items() if value is not None}
        del gradients
        peaks = [float(gradient.abs().amax()) for gradient in (*kept.values(), *record.gradients.values())]
        peaks = [peak for peak in peaks if 0 < peak < math.inf] or [1]
        if pair.dtype == torch.float16:
            pair.gradient_scale = 2.0 ** math.floor(math.log2(_FP16_PEAK / max(peaks)))
        leaves, usual = {}, statistics.median_high(peaks) * pair.gradient_scale
        for name, gradient in kept.items():
            target = Target(gradient.mul_(pair.gradient_scale), usual)
            leaves[name] = Point(RESULT, (name, name), Form.of(gradient), target, target, is_gradient=True)

        calls = Counter(site.call.name for site in self.survey.forms if site.entering)
        if uneven := [name for name, count in calls.items() if record.calls[name] not in (0, count)]:
            pair.notes[f"Called a different number of times, so checked with the caller: {', '.join(uneven)}."] = None
        if record.unpaired:
            pair.notes[f"Results of the reference that the candidate lacks: {', '.join(record.unpaired)}."] = None
        paired = {ROOT, *(name for name, count in calls.items() if record.calls[name] == count)}
        return [point for point in record.points(pair.gradient_scale, usual) if point.site.call.name in paired], leaves

    def _bout(self, ties: Ties, isolated: bool) -> Bout:
        plain = self._trial("plain", isolated, lambda _, *choice: ties.calibrate(*choice))
        candidate = self._trial("candidate", isolated, partial(self._follow, ties))
        return Bout(self.pair, candidate, plain, 1 if isolated else ACCUMULATED_SLACK)

    def _trial(self, role: Role, isolated: bool, decide: _TrialDecide, depth: float = math.inf) -> Trial:
        trial = Trial(self.points, role != "candidate", isolated)
        chooses = self._shared if role == "candidate" else self._choices
        gradients = self.pair.run(role, trial, partial(decide, trial) if chooses else None, depth)
        for name, point in self.leaves.items():
            if (gradient := gradients.get(name)) is not None:
                trial.measure(point, gradient)
        return trial

    def _follow(self, ties: Ties, trial: Trial, key: Key, choice: Choice) -> Tensor | None:
        if key not in self._shared:
            return None
        indices, flips = ties.follow(key, choice)
        trial.flips[trial.stack[-1]] += flips
        return indices

    def _drop_other_quantities(self) -> None:
        """Modules of one name may take different things, such as a stream before or after its norm. Where what follows
        from a tensor is right although the tensor is far off, it is not the reference's quantity."""

        def far_off(point: Point) -> bool:
            measure = self.free.measure(point)
            return bool(measure.reason) and not measure.error < _OTHER_QUANTITY

        outputs = [point for point in self.points if not point.site.entering]
        right = {point.site.call for point in outputs}
        right -= {point.site.call for point in outputs if self.free.measure(point).reason}
        self.points = [p for p in self.points if not (p.site.entering and p.site.call in right and far_off(p))]
        if self.leaves and not any(self.free.measure(point).reason for point in self.leaves.values()):
            for point in self.points:
                if point.gradient is not None and far_off(point.gradient):
                    point.gradient = None
