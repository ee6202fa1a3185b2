"""From errors at tensors to a verdict on each layer: who is to blame for what, and in which order."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..common.names import parameters
from ..report.report import Row
from .comparison import Bout, Evidence
from .errors import UNSEEN, Measure
from .hooks import RESULT, ROOT, Call, Site
from .tracers import Point

_NO_RESOLUTION = 0.25  # the plain reference's median error, from which its budget would excuse anything


class Event(NamedTuple):
    point: Point
    owner: Call  # the code that made the tensor
    what: str
    own: bool  # it leaves its owner


class Verdicts:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.pair = evidence, evidence.pair
        self._paired = {Call(ROOT), *(point.site.call for point in evidence.points if not point.site.entering)}
        self._flipped: set[str] = set()  # modules that were seen to choose otherwise, and could not be made to follow

    def rows(self) -> list[Row]:
        evidence = self.evidence
        if all(point.site.entering for point in evidence.points):
            return [Row.failure(ROOT, "forward", "nothing was compared: no output of the two models could be paired")]
        if len(self._paired) == 1 and any(True for _ in self.pair.candidate.children()):
            self.pair.notes["No layers were paired, so only the results were compared. Pass a name_map."] = None
        phases = {"forward": list(self._forward()), "backward": list(self._backward())}
        events = [event for own in phases.values() for event in own]
        measures = {event.point: self._isolated(event) for event in events}
        if not evidence.open_ties and not any(measure.reason for measure in measures.values()):
            measures |= self._accumulated(events)
        rows = [row for phase, own in phases.items() for row in self._rows(phase, own, measures)]
        return rows + list(self._unpaired()) if self.pair.backward else rows

    def _caller(self, call: Call) -> Call:
        return next(caller for caller in reversed(self.evidence.survey.callers[call]) if caller in self._paired)

    def _forward(self) -> Iterator[Event]:
        for point in self.evidence.points:
            call, path = point.site.call, point.paths[0]
            if point.site.entering:
                yield Event(point, self._caller(call), f"the argument {path} of {call.name}", False)
            else:
                yield Event(point, call, f"the output {path}".strip(), True)

    def _backward(self) -> Iterator[Event]:
        """A parameter's gradient is whole when the backward pass leaves the first call of its module."""
        evidence = self.evidence
        leaves: defaultdict[Site, list[str]] = defaultdict(list)
        for name in evidence.leaves:
            module = name.rpartition(".")[0]
            while module and Site(Call(module), True) not in evidence.survey.forms:
                module = module.rpartition(".")[0]
            leaves[Site(Call(module or ROOT), True)].append(name)
        gradients: defaultdict[Site, list[Point]] = defaultdict(list)
        for point in evidence.points:
            if point.gradient is not None and point.site != RESULT:
                gradients[point.site].append(point.gradient)
        for site in [*reversed(evidence.survey.forms), Site(Call(ROOT), True)]:
            call = site.call
            for point in gradients[site]:
                if site.entering:
                    owner = call if call in self._paired else self._caller(call)
                    yield Event(point, owner, f"the gradient of the argument {point.paths[0]}", True)
                else:
                    yield Event(point, self._caller(call), f"the gradient of the output of {call.name}", False)
            for name in leaves[site]:
                yield Event(evidence.leaves[name], Call(name), "the gradient", True)

    def _isolated(self, event: Event) -> Measure:
        bout, point, name = self.evidence.isolated, event.point, event.owner.name
        measure = bout.measure(point)
        if point.is_gradient:
            within = any(own == ROOT or f"{name}.".startswith(f"{own}.") for own in self._flipped)
            return measure._replace(reason="", flips=1) if within and measure.error > measure.budget else measure
        if measure.flips:
            self._flipped.add(name)
        if not measure.reason and point.form.floating:
            plain = bout.plain.errors[point]
            if plain[plain != UNSEEN].median() > _NO_RESOLUTION:
                return measure._replace(reason="the reference itself is mostly noise in this dtype; use a wider one")
        return measure

    def _accumulated(self, events: list[Event]) -> dict[Point, Measure]:
        """Every layer is right by itself. If the results are wrong all the same, the first tensor that is off fails."""
        evidence = self.evidence

        def wrong(bout: Bout) -> bool:
            return any(bout.measure(point).reason for point in evidence.results)

        if not wrong(evidence.bare):
            return {}
        bout, how = evidence.free, "though each layer is right"
        if not wrong(bout):  # as many hooks as leave the fault in place
            deepest = max((name.count(".") for name in self.pair.names.candidate), default=0)
            bout = next(filter(wrong, map(evidence.hooked_to, range(deepest, 0, -1))), evidence.bare)
            how = "only without hooks inside"
        seen = {*evidence.results, *bout.candidate.errors}
        point = next(event.point for event in events if event.point in seen and bout.measure(event.point).reason)
        measure = bout.measure(point)
        return {point: measure._replace(reason=f"{measure.reason}, {how}")}

    def _rows(self, phase: str, events: list[Event], measures: dict[Point, Measure]) -> list[Row]:
        owned: defaultdict[Call, list[int]] = defaultdict(list)
        for index, event in enumerate(events):
            owned[event.owner].append(index)
        rows = {}
        for call, indices in owned.items():
            own = [events[index] for index in indices]
            failed = next((index for index in indices if measures[events[index].point].reason), None)
            worst = max(own, key=lambda event: measures[event.point].ratio) if failed is None else events[failed]
            measure = measures[worst.point]
            totals = [self.evidence.free.measure(event.point) for event in own if event.own]
            total = max(totals, key=lambda total: total.ratio, default=None)
            flips = max(measures[event.point].flips for event in own) + self._followed(call) * (phase == "forward")
            measure = measure._replace(reason=measure.reason and f"{worst.what}: {measure.reason}", flips=flips)
            rows[indices[-1] if failed is None else failed] = Row.of(call.name, phase, measure, total, call.number)
        return [rows[index] for index in sorted(rows)]

    def _followed(self, call: Call) -> int:
        flips = self.evidence.isolated.candidate.flips
        return sum(count for own, count in flips.items() if (own if own in self._paired else self._caller(own)) == call)

    def _unpaired(self) -> Iterator[Row]:
        """Gradients that could not be compared."""
        names, evidence = self.pair.names, self.evidence
        mine = parameters(self.pair.candidate)
        for name, parameter in mine.items():
            if parameter.requires_grad and name not in evidence.partnered and names.translate_parameter(name):
                yield Row.failure(name, "backward", "the reference has no such parameter; pass a name_map")
        claimed = {names.translate_parameter(name) for name in parameters(self.pair.candidate, duplicates=True)}
        theirs = parameters(self.pair.reference, duplicates=True)
        covered = {id(theirs[name]) for name in claimed if name in theirs}
        for name, module in ({ROOT: self.pair.reference} | names.reference).items():
            for key, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad and id(parameter) not in covered:
                    full = key if name == ROOT else f"{name}.{key}"
                    yield Row.failure(full, "backward", "the candidate lacks this parameter, and so its gradient")
        if not evidence.leaves:
            yield Row.failure(ROOT, "backward", "nothing was compared: no input or parameter has a gradient")
