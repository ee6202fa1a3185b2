"""A candidate and its reference, and the three roles in which they run: candidate, truth and plain reference."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ...ops.runtime.backend import wide_dtype
from ..common.choices import Choosing, Decide
from ..common.model_state import borrowed, device_of, free_bytes, like_candidate, recast, seeded
from ..common.names import NameMap, Names
from ..common.precision import Widened
from ..report.report import dtype_name
from .errors import FLOOR
from .hooks import Tracer
from .tracers import Point

Role = Literal["candidate", "truth", "plain"]
Gradients = dict[str, Tensor | None]  # of inputs and parameters, by the candidate's names


@dataclass(frozen=True)
class Settings:
    name_map: NameMap
    dtype: torch.dtype | None
    truth_dtype: torch.dtype | None
    seed: int


class Pair(ABC):
    """A subclass knows how to call the models."""

    SAME_CHOICES: ClassVar[bool] = True  # both models make their top-k choices on the same rows at a time

    def __init__(self, candidate: nn.Module, reference: nn.Module, settings: Settings, dtype: torch.dtype) -> None:
        self.candidate, self.reference, self.settings = candidate, reference, settings
        self.names = Names(candidate, reference, settings.name_map)
        self.dtype, self.truth_dtype = settings.dtype or dtype, settings.truth_dtype or torch.float64
        self.backward = False
        self.gradient_scale, self.tokens = 1.0, 1
        self.notes: dict[str, None] = {}  # in order, each once

    @abstractmethod
    def call(self, role: Role, tracer: Tracer) -> Gradients: ...

    def describe(self, row: int) -> str:
        return f"row {row}"

    def run(self, role: Role, tracer: Tracer, decide: Decide | None = None, depth: float = math.inf) -> Gradients:
        """Modules are hooked if their names have at most `depth` parts."""
        modules = self.names.candidate if role == "candidate" else self.names.reference
        with (
            torch.inference_mode(False),
            self._cast(role),
            torch.set_grad_enabled(self.backward),
            seeded(self.settings.seed) as drew,
            tracer.hooked({name: module for name, module in modules.items() if name.count(".") < depth}),
            Choosing(decide) if decide else nullcontext(),
        ):
            gradients = self.call(role, tracer)
            if role == "truth" and drew():
                self.notes["The reference draws random numbers. If that is dropout, call eval() on both models."] = None
        return gradients

    def fit_truth(self, recorded: int) -> None:
        """Settle the truth's dtype, given how many values of its run will be kept."""
        weights = sum(parameter.numel() for parameter in self.reference.parameters())
        free, copies = free_bytes(device_of(self.reference)), 1 + self.backward

        def needed() -> int:
            return int(1.25 * copies * (weights * self.truth_dtype.itemsize + recorded * self.kept_dtype.itemsize))

        if needed() > free and self.dtype.itemsize == 2 and self.settings.truth_dtype is None:
            self.truth_dtype = torch.float32
            self.notes["The truth is in float32, since float64 would not fit."] = None
        if needed() > free:
            raise ValueError(
                f"the {dtype_name(self.truth_dtype)} truth needs {needed() / 2**30:.1f} GiB and {free / 2**30:.1f} GiB "
                "are free; use a shorter input or fewer layers, or put the reference on a device with more memory"
            )

    def floors(self, point: Point) -> tuple[float, float]:
        """The least budgets of the median row and of the worst. They allow for right code that rounds otherwise.

        Adding K terms in another order can cost `eps * sqrt(K)`. The backward pass of fused attention subtracts nearly
        equal sums, which costs a few times that, and three digits in single rows. A gradient of one number may be what
        is left of far larger terms, and the reference's one error says little about theirs.
        """
        module = self.names.candidate.get(point.site.call.name, self.candidate)
        shapes = [parameter.shape for parameter in module.parameters()]
        terms = max([self.tokens, *(max(shape) for shape in shapes if len(shape) > 1)])
        least, eps = FLOOR[self.dtype], torch.finfo(self.kept_dtype).eps
        if point.is_gradient:
            least = max(least, 4 * eps * terms**0.5 * point.target.cancellation)
            return least, max(least, 8192 * eps)
        is_norm = shapes and all(len(shape) < 2 for shape in shapes)
        least = max(least, 0 if is_norm else eps * terms**0.5)
        return least, least

    @property
    def kept_dtype(self) -> torch.dtype:
        return wide_dtype(self.dtype)

    def _cast(self, role: Role) -> AbstractContextManager[None]:
        if role == "candidate":
            return borrowed(self.candidate)
        if role == "truth":
            return _widened(self.reference, self.truth_dtype)
        partners = {self.reference: self.candidate}
        partners |= {self.names.reference[name]: module for name, module in self.names.candidate.items()}
        rule = like_candidate(self.dtype, self.reference, {} if self.settings.dtype else partners)
        return recast(self.reference, rule, device_of(self.candidate))


@contextmanager
def _widened(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    with recast(module, lambda *_: dtype), Widened(dtype):
        yield
