"""`gradcheck`: runs the model and its float64 twin, and reports a row for each parameter."""

import re
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from ...checks import integer
from ...layers.quantized import all_weights
from ..common.dequantized import DequantizedReference, without_input_rounding
from ..common.model_state import restoring_state, seeded
from ..common.names import NameMap, NamePairing, named_parameters
from ..common.precision import dtype_name, main_dtype, temporarily_cast
from ..report import ROOT, Measurement, Report, Row
from .finite_differences import GradientChecker
from .frozen_loss import FrozenBranches, FrozenLoss, LossFunction, checked_loss

# The bound on `max|analytic - numerical| / max|numerical|` of a parameter, by the dtype that the model computes in.
TOLERANCE = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 2**-6, torch.bfloat16: 2**-3}

_LARGE_MODEL_SIZE = 10_000_000  # parameters, from which there are fewer samples by default
_LOSS_SCALES = (1, 0.71, 1.13, 1.37)  # no two differ by a power of two, so each rounds in another way


class _BackwardResult(NamedTuple):
    """What one forward and backward pass of the model under test gave."""

    loss: float
    # Missing gradients come first. The rest are in the order of the backward pass, so that the first wrong one lies
    # next to the cause.
    gradients: dict[str, Tensor | None]
    largest_gradient: float  # the largest absolute element of any parameter's gradient, checked or not


def gradcheck(
    module: nn.Module,
    loss_fn: LossFunction,
    reference: nn.Module | None = None,
    *,
    name_map: NameMap = None,
    samples: int | None = None,
    only: str | None = None,
    dtype: torch.dtype | None = None,
    seed: int = 0,
    use_tqdm: bool = False,
) -> Report:
    """Compare the gradients of `loss_fn(module)` with central differences in float64.

    Args:
        module: The model under test. It is left as it was.
        loss_fn: Takes a model and returns its loss, a tensor of one element.
        reference: The model whose loss is differenced. By default that is `module` on its torch back end.
        name_map: A dict or function from the module's names to the reference's. None leaves a name out.
        samples: How many elements of each large parameter to check: by default 24, or 4 in a large model.
        only: A regular expression for the names of the parameters to check.
        dtype: The precision that the module computes in, if its weights do not show it.
        seed: Seeds the sampling, and any random numbers that the loss draws.
        use_tqdm: Whether to show a progress bar.
    """
    twin = module if reference is None else reference
    if not isinstance(module, nn.Module) or not isinstance(twin, nn.Module) or not callable(loss_fn):
        raise ValueError("gradcheck takes an nn.Module, a function from it to its loss, and optionally a reference")
    dtype = dtype or main_dtype(all_weights(module)) or torch.float32
    if dtype not in TOLERANCE:
        raise ValueError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype!r}")
    if samples is None:
        model_size = sum(weight.numel() for weight in all_weights(twin))
        samples = 24 if model_size < _LARGE_MODEL_SIZE else 4
    samples = integer("samples", samples, 1)
    seed = integer("seed", seed)

    names = NamePairing(module, twin, name_map)
    parameters = {}
    twin_names = {}
    for name, parameter in _select_parameters(module, only).items():
        twin_name = names.reference_parameter_name(name)
        if twin_name is not None:
            parameters[name] = parameter
            twin_names[name] = twin_name

    tolerance = TOLERANCE[dtype]
    branches = FrozenBranches(tie_tolerance=tolerance)
    with torch.inference_mode(False), torch.enable_grad(), without_input_rounding(module) as rounded_inputs:
        dequantized = DequantizedReference(module, twin, names)
        analytic = _run_backward(module, loss_fn, parameters, branches, seed)
        with dequantized.in_floats(torch.float64), temporarily_cast(twin, lambda *_: torch.float64):
            twin_parameters = named_parameters(twin, duplicates=True)
            loss = FrozenLoss(twin, loss_fn, branches, seed)
            if reference is not None and loss.base_value.requires_grad:
                loss.base_value.backward()  # the elements at which the two backward passes disagree are sampled
            loss.base_value = loss.base_value.detach()
            twin.requires_grad_(False)

            checker = GradientChecker(
                loss, largest_gradient=analytic.largest_gradient, tolerance=tolerance, samples=samples, seed=seed
            )
            progress = track(
                analytic.gradients, "gradcheck", console=Console(stderr=True), transient=True, disable=not use_tqdm
            )
            measurements = {
                name: checker.check(name, analytic.gradients[name], twin_parameters.get(twin_names[name]))
                for name in progress
            }
        nearly_passing = {name: parameters[name] for name in checker.negligible_errors}
        rounding_bounds = _rounding_bounds(module, loss_fn, nearly_passing, seed)

    # A gradient whose terms cancel to nearly nothing has a large relative error even when it is right.
    cancelling = [name for name, error in checker.negligible_errors.items() if error <= rounding_bounds[name]]
    for name in cancelling:
        relative_error = measurements[name].error
        relative_bound = relative_error * rounding_bounds[name] / checker.negligible_errors[name]
        measurements[name] = Measurement(relative_error, relative_bound)
    notes = [*checker.notes(analytic.loss), *dequantized.notes]
    if rounded_inputs:
        notes.append("The FP8 weights took their inputs unrounded, since a rounded loss has no slope to measure.")
    if cancelling:
        notes.append(
            f"These gradients cancel to nearly nothing, and are held to their rounding: {', '.join(cancelling)}."
        )

    rows = [Row.of(name, "backward", measurement) for name, measurement in measurements.items()]
    if len(checker.unused_parameters) == len(rows):
        rows.append(Row.failure(ROOT, "backward", "nothing was compared: the loss depends on no parameter that trains"))
    return Report(f"gradcheck, {dtype_name(dtype)} against float64", rows, notes)


def _select_parameters(module: nn.Module, only: str | None) -> dict[str, nn.Parameter]:
    """Return the trainable parameters whose names match the regular expression `only`."""
    try:
        pattern = re.compile(only or "")
    except re.error as error:
        raise ValueError(f"only={only!r} is not a regular expression: {error}") from None
    trainable = {
        name: parameter
        for name, parameter in named_parameters(module).items()
        if parameter.requires_grad and parameter.numel()
    }
    selected = {name: parameter for name, parameter in trainable.items() if pattern.search(name)}
    if only and not selected:
        raise ValueError(f"only={only!r} matches no parameter that trains; their names are like {list(trainable)[:3]}")
    return selected


def _run_backward(
    module: nn.Module, loss_fn: LossFunction, parameters: dict[str, nn.Parameter], branches: FrozenBranches, seed: int
) -> _BackwardResult:
    """Run the model under test forward and backward for the gradients of `parameters`, and record its branches."""
    in_backward_order: dict[str, Tensor] = {}  # a parameter enters when its gradient is complete
    with restoring_state(module), seeded(seed), ExitStack() as hooks:
        for name, parameter in parameters.items():
            on_complete = partial(in_backward_order.__setitem__, name)
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_complete))
        with branches.record_model():
            loss = checked_loss(loss_fn(module))
        if loss.requires_grad:
            loss.backward()
        gradients = {name: param.grad.to_dense() for name, param in in_backward_order.items() if param.grad is not None}
        largest_elements = [
            parameter.grad.to_dense().nan_to_num(0, 0, 0).norm(torch.inf)
            for parameter in module.parameters()
            if parameter.grad is not None and parameter.numel()
        ]
    missing = dict.fromkeys(name for name in reversed(parameters) if name not in gradients)
    return _BackwardResult(
        loss=float(loss.detach()),
        gradients=missing | gradients,
        largest_gradient=float(max(largest_elements, default=0)),
    )


def _rounding_bounds(
    module: nn.Module, loss_fn: LossFunction, parameters: dict[str, nn.Parameter], seed: int
) -> dict[str, float]:
    """Return a bound on the absolute rounding error of each parameter's gradient.

    Scaling the loss and unscaling the gradient changes nothing but the rounding, so the spread of such runs shows it.
    """
    if not parameters:
        return {}
    unscaled_gradients: dict[str, list[Tensor]] = {name: [] for name in parameters}
    for scale in _LOSS_SCALES:
        with restoring_state(module), seeded(seed):
            (scale * loss_fn(module)).backward()
            for name, parameter in parameters.items():
                assert parameter.grad is not None
                unscaled_gradients[name].append(parameter.grad.to_dense().double() / scale)
    bounds = {}
    for name, gradients in unscaled_gradients.items():
        spread = max(float((gradient - gradients[0]).abs().max()) for gradient in gradients)
        bounds[name] = 16 * spread
    return bounds
