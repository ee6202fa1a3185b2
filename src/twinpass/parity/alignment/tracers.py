"""What the hooks do in each kind of run: list the candidate's tensors, record the truth, or measure errors."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import ALL_ROWS, NOT_MEASURED, GroundTruth, RowSelection
from .hooks import MODEL_OUTPUT, HookPoint, ModuleCall, TensorsByPath, Tracer, straight_through
from .matching import Signatures, TensorSignature, expand_over_batch, pair_inputs, pair_outputs, repeat_half_table


@dataclass(eq=False)
class Probe:
    """A tensor, or the gradient of one, that both models have, and at which their errors are measured."""

    point: HookPoint
    signature: TensorSignature  # of the reference's tensor
    truth: GroundTruth
    candidate_path: str = ""  # among the arguments or outputs at the hook point
    reference_path: str = ""
    override: GroundTruth | None = None  # what an isolated run goes on from, if that is not the truth
    gradient: "Probe | None" = None  # the probe of this tensor's gradient
    is_gradient: bool = False


class SignatureTracer(Tracer):
    """Lists the candidate's hook points and the tensors at each, so that the truth records only what can be paired."""

    def __init__(self) -> None:
        super().__init__()
        self.signatures: dict[HookPoint, Signatures] = {}  # in the order of execution
        self.callers: dict[ModuleCall, list[ModuleCall]] = {}  # from the outermost in
        self.num_output_elements = 0

    def visit(self, point: HookPoint, tensors: TensorsByPath) -> TensorsByPath:
        """Note the tensors' signatures, and replace nothing."""
        self.signatures[point] = {path: self.signature(tensor) for path, tensor in tensors.items()}
        self.callers[point.call] = list(self.call_stack)
        if not point.is_input:
            self.num_output_elements += sum(tensor.numel() for tensor in tensors.values())
        return {}


class _RecordingKey(NamedTuple):
    """Identifies a recorded tensor across the passes of a run."""

    point: HookPoint
    candidate_path: str
    reference_path: str
    signature: TensorSignature


class TruthRecorder(Tracer):
    """Keeps a copy, in `dtype`, of each tensor and gradient of the truth that has a counterpart in the candidate.

    At a hook point in `overrides` the truth's tensor is recorded, but the run goes on from the values given there.
    """

    def __init__(
        self,
        candidate_signatures: Mapping[HookPoint, Signatures],
        dtype: torch.dtype,
        overrides: Mapping[HookPoint, GroundTruth] | None = None,
    ) -> None:
        super().__init__()
        self._candidate_signatures = candidate_signatures
        self._dtype = dtype
        self._overrides = overrides or {}
        self._num_passes = 0
        self._recordings: defaultdict[_RecordingKey, list[Tensor]] = defaultdict(list)  # a tensor from each pass
        self._copies: dict[tuple[torch.Size, float], Tensor] = {}  # by shape and sum, to find duplicates
        self.gradients: dict[tuple[HookPoint, str], Tensor] = {}  # by hook point and the candidate's path
        self.unpaired_outputs: list[str] = []  # the paths of the reference's results that the candidate lacks

    def begin_pass(self, rows: Tensor) -> None:
        """Start a forward pass. The passes must come in the order of their rows, since their tensors are joined."""
        super().begin_pass(rows)
        self._num_passes += 1

    def visit(self, point: HookPoint, tensors: TensorsByPath) -> TensorsByPath:
        """Record the tensors that pair with the candidate's, and arrange for their gradients to be recorded."""
        candidate_signatures = self._candidate_signatures.get(point, {})
        signatures = {path: self.signature(tensor) for path, tensor in tensors.items()}
        pair_tensors = pair_inputs if point.is_input else pair_outputs
        pairs = pair_tensors(candidate_signatures, signatures)
        if point == MODEL_OUTPUT:
            self.unpaired_outputs = [path for path in tensors if path not in pairs.values()]

        replacements = {}
        for candidate_path, reference_path in pairs.items():
            tensor = tensors[reference_path]
            if point != MODEL_OUTPUT:
                tensor = repeat_half_table(tensor, candidate_path, candidate_signatures[candidate_path])
            if point != MODEL_OUTPUT and self.num_tokens is None:
                tensor = expand_over_batch(tensor, candidate_signatures[candidate_path])
            signature = self.signature(tensor)
            recorded = tensor if self.num_tokens is None else tensor.reshape(self.num_tokens, -1)
            key = _RecordingKey(point, candidate_path, reference_path, signature)
            self._recordings[key].append(self._copy(recorded))

            if point in self._overrides and signature.matches(candidate_signatures[candidate_path]):
                override = self._overrides[point].in_place_of(tensor, self.rows)
                replacements[reference_path] = straight_through(tensor, override)
            elif tensor.requires_grad and torch.is_grad_enabled():
                record_gradient = partial(self._record_gradient, point, candidate_path)
                replacements[reference_path] = straight_through(tensor, tensor, record_gradient)
        return replacements

    def take_probes(self, gradient_scale: float = 1, typical_gradient: float = 0) -> list[Probe]:
        """Return a probe for each tensor that every pass recorded, in the candidate's order of execution.

        The recorded gradients are multiplied by `gradient_scale`, and `typical_gradient` is their size after that.
        Call this once, since it frees the tensors of the passes as it joins them.
        """
        self._copies.clear()
        truths: dict[tuple[int, ...], GroundTruth] = {}  # by the ids of the copies, so that duplicates share one

        def ground_truth(parts: list[Tensor], scale: float = 1, typical_gradient: float = 0) -> GroundTruth:
            ids = tuple(map(id, parts))
            if ids not in truths:
                joined = parts[0] if len(parts) == 1 else torch.cat(parts)
                truths[ids] = GroundTruth(joined if scale == 1 else joined * scale, typical_gradient)
            return truths[ids]

        complete_keys = [key for key, parts in self._recordings.items() if len(parts) == max(self._num_passes, 1)]
        probes = []
        for key in complete_keys:
            make_probe = partial(
                Probe, key.point, key.signature, candidate_path=key.candidate_path, reference_path=key.reference_path
            )
            probe = make_probe(truth=ground_truth(self._recordings.pop(key)), override=self._overrides.get(key.point))
            gradient = self.gradients.get((key.point, key.candidate_path))
            if gradient is not None:
                true_gradient = ground_truth([gradient], gradient_scale, typical_gradient)
                probe.gradient = make_probe(truth=true_gradient, is_gradient=True)
            probes.append(probe)
        execution_order = {point: index for index, point in enumerate(self._candidate_signatures)}
        return sorted(probes, key=lambda probe: execution_order[probe.point])

    def _copy(self, tensor: Tensor) -> Tensor:
        """Return a copy that later in-place writes cannot reach.

        One layer's output is usually the next one's input, so equal tensors share one copy.
        """
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        copy = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        earlier = self._copies.setdefault((copy.shape, float(copy.sum())), copy)
        if earlier is copy:
            return copy
        is_duplicate = earlier.dtype == copy.dtype and earlier.device == copy.device and torch.equal(earlier, copy)
        return earlier if is_duplicate else copy

    def _record_gradient(self, point: HookPoint, candidate_path: str, gradient: Tensor) -> Tensor:
        self.gradients[point, candidate_path] = self._copy(gradient)
        return gradient


class ErrorTracer(Tracer):
    """Measures the errors of one run at the probes.

    If `isolated`, the run goes on from the truth after each probe, forward and backward, so no error is passed on.
    `is_reference` tells which model runs, since the two may have a tensor under different paths.
    """

    def __init__(self, probes: Iterable[Probe], *, is_reference: bool, isolated: bool) -> None:
        super().__init__()
        self._is_reference = is_reference
        self._isolated = isolated
        self._probes_at: defaultdict[HookPoint, list[Probe]] = defaultdict(list)
        for probe in probes:
            self._probes_at[probe.point].append(probe)
        self.errors: dict[Probe, Tensor] = {}  # [rows] each
        self.shape_mismatches: dict[Probe, str] = {}  # each as the reason of a failure
        self.flips: Counter[ModuleCall] = Counter()  # the rows in which a near-tie was set to the truth's choice

    @property
    def has_replaced_input(self) -> bool:
        """Whether the innermost running module was given the truth as its input."""
        return self._isolated and bool(self._probes_at.get(HookPoint(self.call_stack[-1], is_input=True)))

    def visit(self, point: HookPoint, tensors: TensorsByPath) -> TensorsByPath:
        """Measure the tensors that are probes, and return the replacements that isolate them or see their gradients."""
        replacements = {}
        for probe in self._probes_at.get(point, ()):
            path = probe.reference_path if self._is_reference else probe.candidate_path
            if path in tensors:
                replacement = self._visit_probe(probe, tensors[path])
                if replacement is not None:
                    replacements[path] = replacement
        return replacements

    def measure(self, probe: Probe, tensor: Tensor, rows: RowSelection = ALL_ROWS) -> bool:
        """Note the errors of a tensor that holds these rows of a probe. Return False if its shape does not match."""
        signature = self.signature(tensor)
        if not signature.matches(probe.signature):
            reason = f"shapes cannot be matched: {signature} against the reference's {probe.signature}"
            self.shape_mismatches[probe] = reason
            return False
        if probe not in self.errors:
            self.errors[probe] = torch.full((probe.truth.num_rows,), NOT_MEASURED, dtype=torch.float32)
        # A preempted request computes a row twice, and the larger error counts.
        errors = self.errors[probe]
        errors[rows] = torch.maximum(errors[rows], probe.truth.row_errors(tensor, rows))
        return True

    def _visit_probe(self, probe: Probe, tensor: Tensor) -> Tensor | None:
        """Measure one tensor, and return its replacement, or None to leave it."""
        whole = repeat_half_table(tensor, probe.candidate_path, probe.signature) if self._is_reference else tensor
        expanded = self._expand_to_truth(probe, whole)
        if not self.measure(probe, expanded, self.rows):
            return None
        gradient_hook = None if probe.gradient is None else partial(self._visit_gradient, probe.gradient)
        if not self._isolated:
            return None if gradient_hook is None else straight_through(tensor, tensor, gradient_hook)

        was_expanded = expanded is not whole
        if gradient_hook is not None and not probe.point.is_input and not tensor.requires_grad:
            # The module has detached its output. Rejoin the graph, so that only this module misses its gradient.
            tensor = tensor.detach().requires_grad_()
        truth = (probe.override or probe.truth).in_place_of(expanded, self.rows)
        if whole is not tensor:
            truth = truth[..., : tensor.shape[-1]]
        return straight_through(tensor, truth[:1] if was_expanded else truth, gradient_hook)

    def _expand_to_truth(self, probe: Probe, tensor: Tensor) -> Tensor:
        """Repeat a table `[1, T, D]` over the batch, if the truth holds the same table for every sequence."""
        if probe.point == MODEL_OUTPUT or self.num_tokens:
            return tensor
        expanded = expand_over_batch(tensor, probe.signature)
        if expanded is not tensor and probe.truth.values.view(len(expanded), -1).diff(dim=0).any():
            return tensor
        return expanded

    def _visit_gradient(self, probe: Probe, gradient: Tensor) -> Tensor:
        """Measure a gradient, and return the one that the backward pass goes on with."""
        self.measure(probe, gradient)
        return probe.truth.in_place_of(gradient).clone() if self._isolated else gradient
