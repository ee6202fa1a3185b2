"""Central differences of a loss, and the comparison of one parameter's gradient with them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..common.precision import dtype_name
from ..report import Measurement
from .frozen_loss import FrozenLoss

MAX_UNSAMPLED_SIZE = 256  # a parameter of up to this many elements has all of them checked, and a larger one is sampled

# Steps are relative to the root mean square of the parameter.
_USUAL_STEP = 1e-4
_SMALL_STEP = 1e-6  # avoids a kink nearby
_LARGE_STEP = 1e-2  # rises above the rounding of the loss
_NOISE_STEP = 1e-6
_NOISE_EVALUATIONS = 9
_MAX_FLOAT64_NOISE = 1e-12  # relative to the loss; above it, some part of the loss is not computed in float64

# What a derivative is taken along: the index of one element of the flattened parameter, or a unit vector of its size.
Direction = int | Tensor


class FiniteDifferences:
    """Numerical derivatives of the loss by one parameter of the twin. `values` is a flat view of that parameter."""

    def __init__(self, loss: FrozenLoss, values: Tensor) -> None:
        self._loss = loss
        self._values = values
        self.scale = max(float(values.square().mean().sqrt()), 0.01)  # the unit of all steps

    def derivative(self, direction: Direction, step: float) -> float:
        """Return the central difference along one direction, which costs two runs of the twin."""
        step *= self.scale
        return (self._loss_after(direction, step) - self._loss_after(direction, -step)) / (2 * step)

    def derivatives(self, directions: Sequence[Direction], step: float) -> Tensor:
        """Return the central differences `[directions]`, in float64 on the CPU."""
        return torch.tensor([self.derivative(direction, step) for direction in directions], dtype=torch.float64)

    def loss_noise(self, direction: Tensor) -> float:
        """Return an estimate of the loss's absolute rounding error.

        At very small steps the third differences of a smooth function vanish, so what remains of them is rounding.
        """
        step = _NOISE_STEP * self.scale * len(direction) ** 0.5
        losses = torch.tensor(
            [self._loss_after(direction, count * step) for count in range(_NOISE_EVALUATIONS)], dtype=torch.float64
        )
        went_through_float32 = torch.equal(losses.float().double(), losses) and len(losses.unique()) > 1
        eps = torch.finfo(torch.float32 if went_through_float32 else torch.float64).eps
        last_bit = eps * float(losses.abs().max())
        return max(float(losses.diff(n=3).abs().median()), last_bit)

    def _loss_after(self, direction: Direction, step: float) -> float:
        """Return the loss with the parameter moved by `step` along a direction, and then move it back exactly."""
        moved = self._values[direction] if isinstance(direction, int) else self._values
        original = moved.clone()
        moved.add_(1 if isinstance(direction, int) else direction, alpha=step)
        try:
            return self._loss()
        finally:
            moved.copy_(original)


@contextmanager
def _perturbing(loss: FrozenLoss, parameter: Tensor) -> Iterator[FiniteDifferences]:
    """Yield differences that move a copy of the parameter, since the twin of a float64 model shares its memory."""
    original = parameter.data
    parameter.data = original.clone(memory_format=torch.contiguous_format)
    try:
        yield FiniteDifferences(loss, parameter.detach().view(-1))
    finally:
        parameter.data = original


class GradientChecker:
    """Compares a model's gradients with finite differences, a parameter at a time, and keeps notes for the report.

    `largest_gradient` is the largest absolute element of any gradient in the model. Of a large parameter, `samples`
    elements are checked.
    """

    def __init__(self, loss: FrozenLoss, *, largest_gradient: float, tolerance: float, samples: int, seed: int) -> None:
        self._loss = loss
        self._largest_gradient = largest_gradient
        self._tolerance = tolerance
        self._samples = samples
        self._seed = seed
        self._negligible_share = min(tolerance / 4, 10 * tolerance**2)  # of the largest gradient
        self._max_relative_noise = 0.0
        self.unused_parameters: list[str] = []  # those that do not move the loss
        # The absolute errors of the parameters that fail by a negligible amount, which may be no more than rounding.
        self.negligible_errors: dict[str, float] = {}

    def check(self, name: str, gradient: Tensor | None, twin_parameter: Tensor | None) -> Measurement:
        """Measure the model's `gradient` of a parameter against differences by the twin's parameter."""
        if twin_parameter is None:
            return Measurement.failure("the reference has no such parameter; pass a name_map")
        if gradient is not None and gradient.shape != twin_parameter.shape:
            return Measurement.failure(
                f"the shape {list(gradient.shape)} is not the reference's {list(twin_parameter.shape)}"
            )
        if gradient is not None and not gradient.isfinite().all():
            return Measurement.failure("NaN or infinity in the gradient")

        # A missing gradient counts as zero, which is right if the loss does not depend on the parameter.
        flat_gradient = torch.zeros_like(twin_parameter) if gradient is None else gradient.to(twin_parameter)
        flat_gradient = flat_gradient.flatten()
        generator = torch.Generator(flat_gradient.device).manual_seed(self._seed)
        random_direction = _random_unit_vector(flat_gradient, generator)  # covers the elements that are not sampled
        elements = _sample_elements(flat_gradient, twin_parameter.grad, self._samples, generator)
        directions: list[Direction] = [*elements, random_direction]
        analytic = torch.tensor(
            [*flat_gradient[elements].tolist(), float(flat_gradient @ random_direction)], dtype=torch.float64
        )

        with _perturbing(self._loss, twin_parameter) as differences:
            numerical = differences.derivatives(directions, _USUAL_STEP)
            if not numerical.isfinite().all():
                return Measurement.failure("the twin's loss is NaN or infinite")
            if _relative_error(analytic, numerical) >= self._tolerance or not numerical.any():
                # Before the gradient is blamed, rule out that the differences are what is wrong.
                noise = self._float64_noise(differences, random_direction)
                if self._is_lost_in_noise(numerical, noise or 0, _USUAL_STEP):
                    numerical = differences.derivatives(directions, _LARGE_STEP)
                if noise is not None and self._is_lost_in_noise(numerical, noise, _LARGE_STEP):
                    return self._check_unused(name, flat_gradient)
                self._retry_other_steps(analytic, numerical, differences, directions)
        if gradient is None:
            return Measurement.failure("no gradient arrives")

        error = _relative_error(analytic, numerical)
        if error < self._tolerance:
            return Measurement(error, self._tolerance)
        absolute_errors = (analytic - numerical).abs()
        worst = int(absolute_errors.argmax())
        if float(absolute_errors[worst]) < self._negligible_share * self._largest_gradient:
            self.negligible_errors[name] = float(absolute_errors[worst])
        where = _describe_direction(directions[worst], twin_parameter.shape)
        reason = f"{analytic[worst]:.4g} {where}, where differences give {numerical[worst]:.4g}"
        return Measurement(error, self._tolerance, reason)

    def notes(self, model_loss: float) -> list[str]:
        """Return the report's notes, once all parameters are checked. `model_loss` is that of the model under test."""
        notes = []
        casts = self._loss.upcast_mode.overridden_casts
        if casts:
            dtypes = " and ".join(sorted({dtype_name(dtype) for dtype in casts.values()}))
            notes.append(
                f"As written, the twin is not truly fp64: it casts to {dtypes} in {', '.join(casts)}, which spoils "
                "finite differences. Those casts were lifted to fp64 for this check."
            )
        if self._max_relative_noise >= _MAX_FLOAT64_NOISE:
            notes.append(
                f"The twin is not truly fp64: its loss has a relative noise of {self._max_relative_noise:.0e}, as from "
                "fp32 in compiled code. That spoils finite differences; pass a reference in plain PyTorch."
            )
        twin_loss = float(self._loss.base_value)
        if not math.isclose(model_loss, twin_loss, rel_tol=self._tolerance):
            notes.append(f"The losses differ: {model_loss:.6g}, and {twin_loss:.6g} for the twin. Run align first.")
        if self._loss.is_random:
            notes.append("The loss draws random numbers. Each run repeated them; if they are dropout's, call eval().")
        if self.unused_parameters:
            notes.append(f"The loss does not depend on {', '.join(self.unused_parameters)}.")
        return notes

    def _float64_noise(self, differences: FiniteDifferences, direction: Tensor) -> float | None:
        """Return a bound on the rounding error of a central difference, times its relative step.

        It is None if the loss is too noisy for float64. Such noise excuses nothing, and is named in a note.
        """
        noise = differences.loss_noise(direction)
        relative_noise = noise / max(abs(float(self._loss.base_value)), 1e-300)
        self._max_relative_noise = max(self._max_relative_noise, relative_noise)
        return 4 * noise / differences.scale if relative_noise < _MAX_FLOAT64_NOISE else None

    def _is_lost_in_noise(self, numerical: Tensor, noise: float, step: float) -> bool:
        """Return whether the rounding of differences at this step is as large as the error that should be detected."""
        return bool(numerical.abs().max() * self._tolerance <= noise / step)

    def _check_unused(self, name: str, gradient: Tensor) -> Measurement:
        """Measure the gradient of a parameter that does not move the loss. It must be negligible beside the largest."""
        self.unused_parameters.append(name)
        error = float(gradient.abs().max()) / (self._largest_gradient or 1)
        reason = "" if error < self._negligible_share else "the true gradient is zero"
        return Measurement(error, self._negligible_share, reason)

    def _retry_other_steps(
        self, analytic: Tensor, numerical: Tensor, differences: FiniteDifferences, directions: list[Direction]
    ) -> None:
        """Try the other steps along the worst direction, until all directions pass or one stays wrong.

        `analytic` and `numerical` are `[directions]`. A difference that agrees is written into `numerical`.
        """
        retried = set()
        while _relative_error(analytic, numerical) >= self._tolerance:
            worst = int((analytic - numerical).abs().argmax())
            if worst in retried:
                break
            retried.add(worst)
            for step in (_SMALL_STEP, _LARGE_STEP):
                derivative = differences.derivative(directions[worst], step)
                if abs(derivative - analytic[worst]) < self._tolerance * numerical.abs().max():
                    numerical[worst] = derivative
                    break


def _relative_error(analytic: Tensor, numerical: Tensor) -> float:
    return float((analytic - numerical).abs().max() / numerical.abs().max().clamp(min=1e-300))


def _random_unit_vector(gradient: Tensor, generator: torch.Generator) -> Tensor:
    vector = torch.randn(len(gradient), generator=generator, dtype=gradient.dtype, device=gradient.device)
    return vector.div_(vector.norm())


def _sample_elements(
    gradient: Tensor, twin_gradient: Tensor | None, samples: int, generator: torch.Generator
) -> list[int]:
    """Return the indices at which to check a flat gradient: all of a small one, and `samples` of a large one.

    They are taken in turn from four rankings: the largest elements, those that differ most from the twin's own
    backward pass, random ones that are not zero, and random ones.
    """
    if len(gradient) <= max(MAX_UNSAMPLED_SIZE, samples):
        return list(range(len(gradient)))
    random_scores = torch.rand(len(gradient), generator=generator, device=gradient.device)
    if twin_gradient is None:
        disagreement = random_scores
    else:
        disagreement = (gradient - twin_gradient.to_dense().flatten()).abs().nan_to_num(0)
    random_nonzero_scores = (1 - random_scores).masked_fill(gradient == 0, 0)
    rankings = (gradient.abs(), disagreement, random_nonzero_scores, random_scores)
    interleaved = torch.stack([scores.topk(samples).indices for scores in rankings], 1).flatten()
    return list(dict.fromkeys(interleaved.tolist()))[:samples]


def _describe_direction(direction: Direction, shape: torch.Size) -> str:
    """Return where a failure lies, such as "at [3, 7]" in a parameter of this shape."""
    if not isinstance(direction, int):
        return "along a random direction"
    coordinates = torch.unravel_index(torch.tensor(direction), shape) if shape else ()
    return f"at {[int(coordinate) for coordinate in coordinates]}"
