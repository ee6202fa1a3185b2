"""From errors at probes to the rows of a report: which layer answers for each tensor, and in which order.

A module answers for the tensors that its own code computes. Forward, those are its outputs and the arguments that it
passes to its submodules. Backward, they are the gradients of its arguments and of its submodules' outputs. The code of
a submodule that has no counterpart counts as its caller's. A parameter's gradient gets a row of its own.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..common.names import named_parameters
from ..report import ROOT, Measurement, Row
from .errors import NOT_MEASURED
from .hooks import MODEL_INPUT, MODEL_OUTPUT, ROOT_CALL, HookPoint, ModuleCall
from .runs import AlignmentRuns
from .tracers import Probe

_MOSTLY_NOISE = 0.25  # from this median error of the plain reference on, its budget would excuse anything


class AttributedProbe(NamedTuple):
    """A probe with the call that answers for it."""

    probe: Probe
    owner: ModuleCall
    description: str  # what the tensor is to its owner, for the reason of a failure
    is_result: bool  # whether the owner hands it back to its caller, and not down to a submodule


class ErrorAttribution:
    """Turns the errors of finished runs into a row for each call of a layer, in each direction."""

    def __init__(self, runs: AlignmentRuns) -> None:
        self._runs = runs
        self._pair = runs.pair
        self._paired_calls = {ROOT_CALL, *(probe.point.call for probe in runs.probes if not probe.point.is_input)}
        # The modules whose forward pass flipped a near-tie where it could not be made to follow the truth.
        self._flipped_modules: set[str] = set()

    def rows(self) -> list[Row]:
        """Return the forward rows and then the backward rows, each in the order of execution."""
        if all(probe.point.is_input for probe in self._runs.probes):
            return [Row.failure(ROOT, "forward", "nothing was compared: no output of the two models could be paired")]
        if self._paired_calls == {ROOT_CALL} and list(self._pair.candidate.children()):
            self._pair.add_note("No layers were paired, so only the results were compared. Pass a name_map.")

        forward = list(self._attribute_forward())
        backward = list(self._attribute_backward())
        # The forward pass is measured first, since its flips excuse gradients.
        measurements = {attributed.probe: self._measure_isolated(attributed) for attributed in forward + backward}
        every_layer_passes = not any(measurement.failed for measurement in measurements.values())
        if every_layer_passes and not self._runs.choices_may_differ:
            measurements |= self._find_accumulated_failure(forward + backward)

        rows = self._phase_rows("forward", forward, measurements) + self._phase_rows("backward", backward, measurements)
        if self._pair.backward:
            rows.extend(self._unpaired_parameter_rows())
        return rows

    def _paired_caller(self, call: ModuleCall) -> ModuleCall:
        """Return the innermost of a call's callers whose outputs are compared."""
        callers = self._runs.candidate_trace.callers[call]
        return next(caller for caller in reversed(callers) if caller in self._paired_calls)

    def _owner_of_code_in(self, call: ModuleCall) -> ModuleCall:
        """Return the call itself if its outputs are compared, and else the caller that answers for its code."""
        return call if call in self._paired_calls else self._paired_caller(call)

    def _attribute_forward(self) -> Iterator[AttributedProbe]:
        """Yield the arguments and outputs in the order of the forward pass."""
        for probe in self._runs.probes:
            call = probe.point.call
            if probe.point.is_input:
                description = f"the argument {probe.candidate_path} of {call.name}"
                yield AttributedProbe(probe, self._paired_caller(call), description, is_result=False)
            else:
                description = f"the output {probe.candidate_path}".strip()
                yield AttributedProbe(probe, call, description, is_result=True)

    def _attribute_backward(self) -> Iterator[AttributedProbe]:
        """Yield the gradients in the order of the backward pass."""
        runs = self._runs
        parameters_at: defaultdict[HookPoint, list[str]] = defaultdict(list)
        for name in runs.parameter_probes:
            parameters_at[self._where_gradient_is_complete(name)].append(name)
        gradients_at: defaultdict[HookPoint, list[Probe]] = defaultdict(list)
        for probe in runs.probes:
            if probe.gradient is not None and probe.point != MODEL_OUTPUT:  # that gradient is the given grad_output
                gradients_at[probe.point].append(probe.gradient)

        for point in [*reversed(runs.candidate_trace.signatures), MODEL_INPUT]:
            for probe in gradients_at[point]:
                if point.is_input:
                    description = f"the gradient of the argument {probe.candidate_path}"
                    yield AttributedProbe(probe, self._owner_of_code_in(point.call), description, is_result=True)
                else:
                    description = f"the gradient of the output of {point.call.name}"
                    yield AttributedProbe(probe, self._paired_caller(point.call), description, is_result=False)
            for name in parameters_at[point]:
                yield AttributedProbe(runs.parameter_probes[name], ModuleCall(name), "the gradient", is_result=True)

    def _where_gradient_is_complete(self, parameter_name: str) -> HookPoint:
        """Return the point at which the backward pass leaves the first call of the hooked module around a parameter."""
        module_name = parameter_name.rpartition(".")[0]
        while module_name:
            point = HookPoint(ModuleCall(module_name), is_input=True)
            if point in self._runs.candidate_trace.signatures:
                return point
            module_name = module_name.rpartition(".")[0]
        return MODEL_INPUT

    def _measure_isolated(self, attributed: AttributedProbe) -> Measurement:
        """Return a probe's isolated error, with a gradient excused if its forward pass flipped a near-tie."""
        probe = attributed.probe
        owner_name = attributed.owner.name
        measurement = self._runs.isolated.measure(probe)
        if probe.is_gradient:
            if self._is_inside_flipped_module(owner_name) and measurement.error > measurement.budget:
                return measurement._replace(reason="", flips=1)
            return measurement

        if measurement.flips:
            self._flipped_modules.add(owner_name)
        if not measurement.failed and probe.signature.is_floating:
            plain_errors = self._runs.isolated.plain.errors[probe]
            if plain_errors[plain_errors != NOT_MEASURED].median() > _MOSTLY_NOISE:
                reason = "the reference itself is mostly noise in this dtype; use a wider one"
                return measurement._replace(reason=reason)
        return measurement

    def _is_inside_flipped_module(self, name: str) -> bool:
        return any(flipped == ROOT or f"{name}.".startswith(f"{flipped}.") for flipped in self._flipped_modules)

    def _find_accumulated_failure(self, attributed_probes: list[AttributedProbe]) -> dict[Probe, Measurement]:
        """Return a failure for the first probe that is off, if the model's results are wrong though no layer is."""
        runs = self._runs
        if not runs.unhooked.fails_at_any(runs.result_probes):
            return {}
        if runs.accumulated.fails_at_any(runs.result_probes):
            comparison = runs.accumulated
            circumstance = "though each layer is right"
        else:  # hooks hide the fault, so find the deepest hooks that leave it in place
            deepest = max((name.count(".") for name in self._pair.names.candidate_modules), default=0)
            comparisons = (runs.compare_hooked_to_depth(depth) for depth in range(deepest, 0, -1))
            failing = (comparison for comparison in comparisons if comparison.fails_at_any(runs.result_probes))
            comparison = next(failing, runs.unhooked)
            circumstance = "only without hooks inside"

        visible = {*runs.result_probes, *comparison.candidate.errors}
        probes = [attributed.probe for attributed in attributed_probes if attributed.probe in visible]
        first_wrong = next(probe for probe in probes if comparison.measure(probe).failed)
        measurement = comparison.measure(first_wrong)
        return {first_wrong: measurement._replace(reason=f"{measurement.reason}, {circumstance}")}

    def _phase_rows(
        self, phase: str, attributed_probes: list[AttributedProbe], measurements: dict[Probe, Measurement]
    ) -> list[Row]:
        """Return a row for each owner of these probes.

        A row that fails stands where its first failing tensor was computed, and any other where its last tensor was.
        So a layer that passes a wrong argument to a submodule comes before that submodule.
        """
        positions = {attributed.probe: position for position, attributed in enumerate(attributed_probes)}
        by_owner: defaultdict[ModuleCall, list[AttributedProbe]] = defaultdict(list)
        for attributed in attributed_probes:
            by_owner[attributed.owner].append(attributed)

        rows_by_position = {}
        for owner, owned in by_owner.items():
            failing = [attributed for attributed in owned if measurements[attributed.probe].failed]
            if failing:
                shown = failing[0]
                position = positions[shown.probe]
                reason = f"{shown.description}: {measurements[shown.probe].reason}"
            else:
                shown = max(owned, key=lambda attributed: measurements[attributed.probe].ratio)
                position = positions[owned[-1].probe]
                reason = ""
            flips = max(measurements[attributed.probe].flips for attributed in owned)
            if phase == "forward":
                flips += self._count_corrected_flips(owner)
            isolated = measurements[shown.probe]._replace(reason=reason, flips=flips)
            accumulated = self._worst_accumulated(owned)
            rows_by_position[position] = Row.of(owner.name, phase, isolated, total=accumulated, call=owner.number)
        return [rows_by_position[position] for position in sorted(rows_by_position)]

    def _worst_accumulated(self, owned: list[AttributedProbe]) -> Measurement | None:
        """Return the accumulated error of the owner's result that fares worst, or None if it has no results."""
        measurements = [
            self._runs.accumulated.measure(attributed.probe) for attributed in owned if attributed.is_result
        ]
        return max(measurements, key=lambda measurement: measurement.ratio, default=None)

    def _count_corrected_flips(self, owner: ModuleCall) -> int:
        """Return in how many rows the owner's code flipped a near-tie and was given the truth's choice instead."""
        flips = self._runs.isolated.candidate.flips
        return sum(count for call, count in flips.items() if self._owner_of_code_in(call) == owner)

    def _unpaired_parameter_rows(self) -> Iterator[Row]:
        """Yield a failure for each trainable parameter that only one model has, and one if no gradient was compared."""
        pair = self._pair
        names = pair.names
        for name, parameter in named_parameters(pair.candidate).items():
            is_unpaired = parameter.requires_grad and name not in self._runs.paired_parameters
            if is_unpaired and names.reference_parameter_name(name):  # else the user has left it out
                yield Row.failure(name, "backward", "the reference has no such parameter; pass a name_map")

        reference_parameters = named_parameters(pair.reference, duplicates=True)
        mapped_names = map(names.reference_parameter_name, named_parameters(pair.candidate, duplicates=True))
        paired_ids = {id(reference_parameters[name]) for name in mapped_names if name in reference_parameters}
        for module_name, module in ({ROOT: pair.reference} | names.reference_modules).items():
            for name, parameter in module.named_parameters(recurse=False):
                is_frozen = not parameter.requires_grad or pair.dequantized.replaces(parameter)
                if not is_frozen and id(parameter) not in paired_ids:
                    full_name = name if module_name == ROOT else f"{module_name}.{name}"
                    yield Row.failure(full_name, "backward", "the candidate lacks this parameter, and so its gradient")

        if not self._runs.parameter_probes:
            yield Row.failure(ROOT, "backward", "nothing was compared: no input or parameter has a gradient")
