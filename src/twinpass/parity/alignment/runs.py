"""The sequence of runs that `align` makes, and the errors that they leave."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..common.choices import ChoiceHook, ChoiceKey, TopKChoice
from ..report import ROOT, Measurement
from .errors import GroundTruth, measure_against_budget
from .hooks import MODEL_OUTPUT
from .matching import TensorSignature
from .near_ties import NearTies, shared_choices
from .pair import ModelPair, ModelVariant
from .tracers import ErrorTracer, Probe, SignatureTracer, TruthRecorder

ACCUMULATED_SLACK = 2  # a factor on the budgets of errors that have passed many layers, since those scatter more

_UNRELATED_ERROR = 0.1  # from this error on, a tensor may be another quantity than the reference's altogether
_FLOAT16_LARGEST_GRADIENT = 4096  # gradients are scaled up to about this, so that small ones do not underflow


@dataclass
class RunComparison:
    """A run of the candidate beside the run of the plain reference that sets its budgets."""

    pair: ModelPair
    candidate: ErrorTracer
    plain: ErrorTracer
    slack: float = 1  # a factor on the budgets
    # The errors of the truth when it decides its near-ties the other way, if such a run was made.
    flipped_errors: dict[Probe, Tensor] = field(default_factory=dict)

    def measure(self, probe: Probe) -> Measurement:
        """Return the candidate's error at a probe with its budget, or the reason why there is none."""
        if probe in self.candidate.shape_mismatches:
            return Measurement.failure(self.candidate.shape_mismatches[probe])
        if probe not in self.candidate.errors:
            return Measurement.failure("no gradient arrives" if probe.is_gradient else "the tensor is missing")
        if probe not in self.plain.errors:
            return Measurement.failure("the reference lacks this tensor in the candidate's dtype")
        return measure_against_budget(
            self.candidate.errors[probe],
            self.plain.errors[probe],
            probe.truth,
            floors=self.pair.budget_floors(probe),
            slack=self.slack,
            describe_row=self.pair.describe_row,
            flipped_errors=self.flipped_errors.get(probe),
        )

    def fails_at_any(self, probes: list[Probe]) -> bool:
        """Return whether the candidate fails at one of these probes."""
        return any(self.measure(probe).failed for probe in probes)


class AlignmentRuns:
    """Makes all the runs of a pair when it is constructed, and keeps their errors.

    Attributes:
        candidate_trace: The candidate's hook points, in the order of execution, and who calls whom.
        probes: The paired arguments and outputs of modules, in the candidate's order of execution.
        parameter_probes: The gradients of the parameters, and of the model's inputs, by their names in the report.
        paired_parameters: The names of the parameters and inputs that the reference has too, with a gradient or not.
        accumulated: The comparison in which both models run as usual, under hooks.
        unhooked: The comparison in which the candidate runs without hooks. It has only the probes of `result_probes`.
        isolated: The comparison in which every layer gets the truth as its input.
        choices_may_differ: Whether a near-tie may have sent the accumulated run another way than the truth.
    """

    def __init__(self, pair: ModelPair) -> None:
        self.pair = pair

        self.candidate_trace = SignatureTracer()
        candidate_choices: dict[ChoiceKey, TopKChoice] = {}
        pair.run("candidate", self.candidate_trace, candidate_choices.__setitem__ if pair.BATCHES_ALIKE else None)

        pair.fit_truth_in_memory(self.candidate_trace.num_output_elements)
        self._true_choices: dict[ChoiceKey, TopKChoice] = {}
        self.probes: list[Probe] = []
        self.parameter_probes: dict[str, Probe] = {}
        self.paired_parameters: set[str] = set()
        self._record_truth()
        pair.num_tokens = int(statistics.median([probe.truth.num_rows for probe in self.probes] or [1]))
        self._shared_choices = shared_choices(candidate_choices, self._true_choices)

        self._accumulated_ties = NearTies(self._true_choices, pair.dtype)
        self.accumulated = self._compare(self._accumulated_ties, isolated=False)
        self.unhooked = self.accumulated
        if any(probe.point == MODEL_OUTPUT for probe in self.probes):
            self.unhooked = self.compare_hooked_to_depth(0)
        self.choices_may_differ = self._accumulated_ties.candidate_may_differ
        self._drop_unrelated_probes()

        isolated_ties = NearTies(self._true_choices, pair.dtype)
        self.isolated = self._compare(isolated_ties, isolated=True)
        if isolated_ties.candidate_may_differ and self.isolated.fails_at_any(self.probes):
            self.isolated.flipped_errors = self._run_reference("truth", isolated_ties.flip, isolated=True).errors

    @property
    def result_probes(self) -> list[Probe]:
        """The probes that the model's caller sees: its outputs, and the gradients of its inputs and parameters."""
        outputs = [probe for probe in self.probes if probe.point == MODEL_OUTPUT]
        return [*outputs, *self.parameter_probes.values()]

    def compare_hooked_to_depth(self, max_depth: int) -> RunComparison:
        """Run the candidate as usual, with hooks only on the modules whose names have at most `max_depth` parts.

        Hooks turn some fast paths off, so a bug in such a path shows only when the modules inside it have none.
        """
        candidate = self._run_candidate(self._accumulated_ties, isolated=False, max_depth=max_depth)
        return RunComparison(self.pair, candidate, self.accumulated.plain, slack=ACCUMULATED_SLACK)

    def _record_truth(self) -> None:
        """Run the truth, and make the probes from what it recorded."""
        pair = self.pair
        recorder = TruthRecorder(self.candidate_trace.signatures, pair.recording_dtype)
        true_gradients = pair.run("truth", recorder, self._true_choices.__setitem__)
        self.paired_parameters = set(true_gradients)
        gradients = {name: grad.to(pair.recording_dtype) for name, grad in true_gradients.items() if grad is not None}
        del true_gradients  # in float64 they are as large as the truth's weights

        magnitudes = [float(grad.abs().amax()) for grad in (*gradients.values(), *recorder.gradients.values())]
        magnitudes = [magnitude for magnitude in magnitudes if 0 < magnitude < math.inf] or [1]
        if pair.dtype == torch.float16:  # loss scaling, by a power of two so that it is exact
            pair.gradient_scale = 2.0 ** math.floor(math.log2(_FLOAT16_LARGEST_GRADIENT / max(magnitudes)))
        typical_gradient = statistics.median_high(magnitudes) * pair.gradient_scale
        for name, gradient in gradients.items():
            truth = GroundTruth(gradient.mul_(pair.gradient_scale), typical_gradient)
            self.parameter_probes[name] = Probe(MODEL_OUTPUT, TensorSignature.of(gradient), truth, is_gradient=True)

        paired_modules = self._modules_called_alike(recorder)
        if recorder.unpaired_outputs:
            pair.add_note(f"Results of the reference that the candidate lacks: {', '.join(recorder.unpaired_outputs)}.")
        probes = recorder.take_probes(pair.gradient_scale, typical_gradient)
        self.probes = [probe for probe in probes if probe.point.call.name in paired_modules]

    def _modules_called_alike(self, recorder: TruthRecorder) -> set[str]:
        """Return the modules that both models call equally often, so that their calls pair, and note the others."""
        candidate_counts = Counter(point.call.name for point in self.candidate_trace.signatures if point.is_input)
        uneven = [name for name, count in candidate_counts.items() if recorder.call_counts[name] not in (0, count)]
        if uneven:
            self.pair.add_note(f"Called a different number of times, so checked with the caller: {', '.join(uneven)}.")
        return {ROOT, *(name for name, count in candidate_counts.items() if recorder.call_counts[name] == count)}

    def _compare(self, ties: NearTies, *, isolated: bool) -> RunComparison:
        """Run the plain reference, which calibrates `ties`, and then the candidate."""
        plain = self._run_reference("plain", ties.calibrate, isolated=isolated)
        candidate = self._run_candidate(ties, isolated=isolated)
        return RunComparison(self.pair, candidate, plain, slack=1 if isolated else ACCUMULATED_SLACK)

    def _run_reference(self, variant: ModelVariant, choice_hook: ChoiceHook, *, isolated: bool) -> ErrorTracer:
        """Run the truth or the plain reference, and return its errors."""
        tracer = ErrorTracer(self.probes, is_reference=True, isolated=isolated)
        gradients = self.pair.run(variant, tracer, choice_hook if self._true_choices else None)
        self._measure_parameter_gradients(tracer, gradients)
        return tracer

    def _run_candidate(self, ties: NearTies, *, isolated: bool, max_depth: float = math.inf) -> ErrorTracer:
        """Run the candidate, with the truth's choice at every near-tie that can be seen, and return its errors."""
        tracer = ErrorTracer(self.probes, is_reference=False, isolated=isolated)

        def follow_truth(key: ChoiceKey, choice: TopKChoice) -> Tensor | None:
            if key not in self._shared_choices:
                return None
            indices, num_flips = ties.follow(key, choice)
            tracer.flips[tracer.call_stack[-1]] += num_flips
            return indices

        gradients = self.pair.run("candidate", tracer, follow_truth if self._shared_choices else None, max_depth)
        self._measure_parameter_gradients(tracer, gradients)
        return tracer

    def _measure_parameter_gradients(self, tracer: ErrorTracer, gradients: dict[str, Tensor | None]) -> None:
        for name, probe in self.parameter_probes.items():
            gradient = gradients.get(name)
            if gradient is not None:
                tracer.measure(probe, gradient)

    def _drop_unrelated_probes(self) -> None:
        """Drop the probes at which the two models hold different quantities, so that isolation does not swap them.

        Modules of one name may take different things, such as the residual stream before or after its norm. A tensor
        is taken for such a case if it is far off although what follows from it is right.
        """

        def is_far_off(probe: Probe) -> bool:
            measurement = self.accumulated.measure(probe)
            return measurement.failed and not measurement.error < _UNRELATED_ERROR  # NaN is far off

        outputs = [probe for probe in self.probes if not probe.point.is_input]
        wrong_calls = {probe.point.call for probe in outputs if self.accumulated.measure(probe).failed}
        right_calls = {probe.point.call for probe in outputs} - wrong_calls
        self.probes = [
            probe
            for probe in self.probes
            if not (probe.point.is_input and probe.point.call in right_calls and is_far_off(probe))
        ]
        if self.parameter_probes and not self.accumulated.fails_at_any(list(self.parameter_probes.values())):
            for probe in self.probes:
                if probe.gradient is not None and is_far_off(probe.gradient):
                    probe.gradient = None
