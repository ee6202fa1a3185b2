"""A candidate and its reference, and how each is set up for a run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import psutil
import torch
from torch import Tensor, nn

from ...layers.quantized import all_weights
from ...ops.quantized import QuantizedWeight
from ...ops.runtime.backend import wide_dtype
from ...ops.runtime.private import is_persistent_buffer
from ..common.choices import ChoiceHook, TopKMode
from ..common.dequantized import DequantizedReference
from ..common.layouts import in_our_layouts
from ..common.model_state import restoring_state, seeded
from ..common.names import NameMap, NamePairing
from ..common.precision import (
    ERROR_FLOOR,
    DtypeRule,
    UpcastMode,
    dtype_name,
    is_from_package,
    main_dtype,
    temporarily_cast,
)
from .errors import BudgetFloors
from .hooks import Tracer
from .tracers import Probe

# What runs: the candidate as it is, the reference in float64, or the reference in the candidate's dtype.
ModelVariant = Literal["candidate", "truth", "plain"]
Gradients = dict[str, Tensor | None]  # of the model's inputs and parameters, by the candidate's names


@dataclass(frozen=True)
class AlignOptions:
    """The arguments of `align` that every kind of pair takes. A dtype of None is for the pair to choose."""

    name_map: NameMap
    dtype: torch.dtype | None
    truth_dtype: torch.dtype | None
    seed: int


class ModelPair(ABC):
    """A candidate and its reference. This class casts, seeds and hooks them, and a subclass calls them.

    `default_dtype` is the precision that the candidate seems to compute in, which `options.dtype` overrides.
    """

    # Whether both models make their top-k choices on the same rows at a time, so that the choices can be paired.
    BATCHES_ALIKE: ClassVar[bool] = True

    def __init__(
        self,
        candidate: nn.Module,
        reference: nn.Module,
        options: AlignOptions,
        *,
        default_dtype: torch.dtype,
        backward: bool = False,
    ) -> None:
        self.candidate = candidate
        self.reference = reference
        self.options = options
        self.backward = backward
        self.names = NamePairing(candidate, reference, options.name_map)
        self.dtype = options.dtype or default_dtype
        self.truth_dtype = options.truth_dtype or torch.float64
        self.dequantized = DequantizedReference(candidate, reference, self.names)
        self.notes = list(self.dequantized.notes)
        # `AlignmentRuns` sets these two once it has recorded the truth.
        self.gradient_scale = 1.0  # a factor on grad_output, which keeps float16 gradients from underflowing
        self.num_tokens = 1  # the rows of a typical probe

    @property
    def recording_dtype(self) -> torch.dtype:
        """The dtype in which the truth's tensors are kept."""
        return wide_dtype(self.dtype)

    @abstractmethod
    def call_model(self, variant: ModelVariant, tracer: Tracer) -> Gradients:
        """Call the model that `run` has set up, and return its gradients if there is a backward pass."""

    def describe_row(self, row: int) -> str:
        """Name a row of a probe, for the reason of a failure."""
        return f"row {row}"

    def add_note(self, note: str) -> None:
        """Add a note to the report, unless it is there already."""
        if note not in self.notes:
            self.notes.append(note)

    def run(
        self, variant: ModelVariant, tracer: Tracer, choice_hook: ChoiceHook | None = None, max_depth: float = math.inf
    ) -> Gradients:
        """Run one variant under a tracer, leave its model as it was, and return the gradients.

        `choice_hook` sees the run's top-k choices. Only modules whose names have at most `max_depth` parts are hooked.
        """
        modules = self.names.candidate_modules if variant == "candidate" else self.names.reference_modules
        hooked_modules = {name: module for name, module in modules.items() if name.count(".") < max_depth}
        with (
            torch.inference_mode(False),
            self._set_up(variant, tracer),
            torch.set_grad_enabled(self.backward),
            seeded(self.options.seed) as drew_random_numbers,
            tracer.hooked(hooked_modules),
            nullcontext() if variant == "candidate" else in_our_layouts(self.names, hooked_modules),
            TopKMode(choice_hook) if choice_hook else nullcontext(),
        ):
            gradients = self.call_model(variant, tracer)
            if variant == "truth" and drew_random_numbers():
                self.add_note("The reference draws random numbers. If that is dropout, call eval() on both models.")
        return gradients

    def fit_truth_in_memory(self, num_recorded_elements: int) -> None:
        """Fall back to a float32 truth if float64 would not fit and the candidate has 16 bits. Raise if none fits."""
        num_weights = sum(weight.numel() for weight in all_weights(self.reference))
        available = free_bytes(device_of(self.reference))
        copies = 2 if self.backward else 1  # each weight and each recorded tensor has a gradient

        def needed_bytes() -> int:
            weight_bytes = num_weights * self.truth_dtype.itemsize
            recorded_bytes = num_recorded_elements * self.recording_dtype.itemsize
            return int(1.25 * copies * (weight_bytes + recorded_bytes))

        if needed_bytes() > available and self.dtype.itemsize == 2 and self.options.truth_dtype is None:
            self.truth_dtype = torch.float32
            self.add_note("The truth is in float32, since float64 would not fit.")
        if needed_bytes() > available:
            raise ValueError(
                f"the {dtype_name(self.truth_dtype)} truth needs {needed_bytes() / 2**30:.1f} GiB and "
                f"{available / 2**30:.1f} GiB are free; use a shorter input or fewer layers, or put the reference on a "
                "device with more memory"
            )

    def budget_floors(self, probe: Probe) -> BudgetFloors:
        """Return a probe's smallest budgets, which allow for correct code that rounds otherwise than the reference.

        Adding K terms in another order can cost `eps * sqrt(K)`. The backward pass of fused attention subtracts nearly
        equal sums, which costs a few times that, and three digits in single rows. A gradient of one number may be what
        is left of far larger terms, and the reference's one error says little about theirs. FP8 tensor cores add
        with fewer bits than float32 has.
        """
        module = self.names.candidate_modules.get(probe.point.call.name, self.candidate)
        weights = all_weights(module)
        shapes = [weight.shape for weight in weights]
        matrix_sizes = [max(shape) for shape in shapes if len(shape) > 1]
        num_terms = max([self.num_tokens, *matrix_sizes])
        eps = torch.finfo(self.recording_dtype).eps  # of the dtype that sums are taken in
        uses_fp8_cores = any(isinstance(weight, QuantizedWeight) and weight.rounds_input for weight in weights)
        floor = ERROR_FLOOR[torch.bfloat16 if uses_fp8_cores else self.dtype]
        if probe.is_gradient:
            floor = max(floor, 4 * eps * num_terms**0.5 * probe.truth.cancellation)
            return BudgetFloors(median_row=floor, worst_row=max(floor, 8192 * eps))
        is_norm = bool(shapes) and not matrix_sizes
        if not is_norm:
            floor = max(floor, eps * num_terms**0.5)
        return BudgetFloors(median_row=floor, worst_row=floor)

    @contextmanager
    def _set_up(self, variant: ModelVariant, tracer: Tracer) -> Iterator[None]:
        """Put the variant's model in its dtype and on its device, and restore it afterwards."""
        if variant == "candidate":
            with restoring_state(self.candidate):
                yield
        elif variant == "truth":
            with (
                self.dequantized.in_floats(self.truth_dtype, input_dtype=lambda _: self.dtype),
                temporarily_cast(self.reference, lambda *_: self.truth_dtype),
                UpcastMode(self.truth_dtype),
            ):
                yield
        else:
            dtype_rule = self._plain_dtype_rule()
            device = device_of(self.candidate)
            with (
                self.dequantized.in_floats(self.dtype, device, partial(self._plain_input_dtype, tracer)),
                temporarily_cast(self.reference, dtype_rule, device),
            ):
                yield

    def _plain_input_dtype(self, tracer: Tracer, weight: QuantizedWeight) -> torch.dtype:
        """Return the dtype through which the plain reference passes an input before it rounds that to FP8.

        A projection that is given the truth's input finds the truth's FP8 codes. Anywhere else, the smallest error can
        change a code. In float32 that is too rare for one run to show its cost, and in bfloat16 it is common.
        """
        return self.dtype if weight.ndim == 2 and tracer.has_replaced_input else torch.bfloat16

    def _plain_dtype_rule(self) -> DtypeRule:
        """Return the rule that casts the reference as its user would to run it in the candidate's dtype."""
        # The candidate's tensors show which dtypes to use, unless the user has said that it computes in another.
        counterparts: dict[nn.Module, nn.Module] = {}
        if not self.options.dtype:
            counterparts[self.reference] = self.candidate
            for name, module in self.names.candidate_modules.items():
                counterparts[self.names.reference_modules[name]] = module
        reference_dtype = main_dtype(all_weights(self.reference))

        def plain_dtype(module: nn.Module, name: str, tensor: Tensor) -> torch.dtype:
            counterpart = counterparts.get(module)
            if type(counterpart) is type(module):
                candidate_tensor = getattr(counterpart, name, None)
                if isinstance(candidate_tensor, Tensor):
                    return candidate_tensor.dtype
            is_kept_wide = reference_dtype is not None and tensor.itemsize > reference_dtype.itemsize
            # `from_pretrained` does not round RoPE's frequencies, and a budget that did would excuse anything.
            is_computed_buffer = not is_persistent_buffer(module, name) and is_from_package(module, "transformers")
            return wide_dtype(self.dtype) if is_kept_wide or is_computed_buffer else self.dtype

        return plain_dtype


def device_of(model: nn.Module) -> torch.device | None:
    """Return the device of a model's tensors, or None if it has none or they are on several devices."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    return devices.pop() if len(devices) == 1 else None


def free_bytes(device: torch.device | None) -> int:
    """Return how much memory new tensors can take on a GPU or, for any other device, on the host."""
    if device is None or device.type != "cuda":
        return int(psutil.virtual_memory().available)
    unreserved, _ = torch.cuda.mem_get_info(device)
    return unreserved + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
