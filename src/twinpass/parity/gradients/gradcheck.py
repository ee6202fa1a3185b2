"""`gradcheck`."""

import re
from contextlib import ExitStack
from functools import partial

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from ...checks import integer
from ..alignment.errors import Measure
from ..alignment.hooks import ROOT
from ..common.model_state import borrowed, main_dtype, recast, seeded
from ..common.names import NameMap, Names, parameters
from ..report.report import Report, Row, dtype_name
from .decisions import Decisions
from .finite_differences import Checker
from .frozen_loss import FrozenLoss, LossFunction, scalar

TOLERANCE = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 2**-6, torch.bfloat16: 2**-3}
_LARGE_MODEL = 10_000_000  # parameters, from which there are fewer samples by default


def gradcheck(
    module: nn.Module, loss_fn: LossFunction, reference: nn.Module | None = None, *, name_map: NameMap = None,
    samples: int | None = None, only: str | None = None, dtype: torch.dtype | None = None, seed: int = 0,
    use_tqdm: bool = False,
) -> Report:  # fmt: skip
    """Hold the gradients of `loss_fn(module)` to central differences of `reference`, or of the module, in fp64.

    Of a large tensor, `samples` elements are checked. `only` is a regular expression for the parameters to check.
    `dtype` is the precision that the module computes in, if its weights do not show it.
    """
    twin = module if reference is None else reference
    if not isinstance(module, nn.Module) or not isinstance(twin, nn.Module) or not callable(loss_fn):
        raise ValueError("gradcheck takes an nn.Module, a function from it to its loss, and optionally a reference")
    dtype = dtype or main_dtype(module.parameters()) or torch.float32
    if dtype not in TOLERANCE:
        raise ValueError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype!r}")
    if samples is None:
        samples = 24 if sum(own.numel() for own in twin.parameters()) < _LARGE_MODEL else 4
    samples, seed = integer("samples", samples, 1), integer("seed", seed)
    names, wanted, tolerance = Names(module, twin, name_map), _wanted(module, only), TOLERANCE[dtype]
    wanted = {name: value for name, value in wanted.items() if names.translate_parameter(name) is not None}
    decisions = Decisions(tolerance)
    with torch.inference_mode(False), torch.enable_grad():
        own_loss, gradients, largest = _gradients(module, loss_fn, wanted, seed, decisions)
        with recast(twin, lambda *_: torch.float64):
            theirs = parameters(twin, duplicates=True)
            partners = {name: theirs[own] for name in wanted if (own := names.translate_parameter(name)) in theirs}
            loss = FrozenLoss(twin, loss_fn, seed, decisions)
            if reference is not None and loss.first.requires_grad:
                loss.first.backward()  # where it disagrees is where to sample
            loss.first = loss.first.detach()
            twin.requires_grad_(False)
            checker = Checker(loss, largest, tolerance, samples, seed)
            each = track(gradients, "gradcheck", console=Console(stderr=True), transient=True, disable=not use_tqdm)
            measures = {name: checker.measure(name, gradients[name], partners.get(name)) for name in each}
        rounding = _rounding(module, loss_fn, {name: wanted[name] for name in checker.slight}, seed)
    notes = checker.notes(own_loss)
    if unresolved := [name for name, miss in checker.slight.items() if miss <= rounding[name]]:
        notes.append(
            f"These gradients cancel to nearly nothing, and are held to their rounding: {', '.join(unresolved)}."
        )
    for name in unresolved:
        measures[name] = Measure(measures[name].error, measures[name].error * rounding[name] / checker.slight[name])
    rows = [Row.of(name, "backward", measure) for name, measure in measures.items()]
    if len(checker.flat) == len(rows):
        rows.append(Row.failure(ROOT, "backward", "nothing was compared: the loss depends on no parameter that trains"))
    return Report(f"gradcheck, {dtype_name(dtype)} against float64", rows, notes)


def _wanted(module: nn.Module, only: str | None) -> dict[str, nn.Parameter]:
    try:
        pattern = re.compile(only or "")
    except re.error as error:
        raise ValueError(f"only={only!r} is not a regular expression: {error}") from None
    trained = {name: value for name, value in parameters(module).items() if value.requires_grad and value.numel()}
    wanted = {name: value for name, value in trained.items() if pattern.search(name)}
    if only and not wanted:
        raise ValueError(f"only={only!r} matches no parameter that trains; their names are like {list(trained)[:3]}")
    return wanted


def _gradients(
    module: nn.Module, loss_fn: LossFunction, wanted: dict[str, nn.Parameter], seed: int, decisions: Decisions
) -> tuple[float, dict[str, Tensor | None], float]:
    """The loss, the wanted gradients, and the largest element of any.

    They are in the order of the backward pass, so that the first wrong one lies next to the cause. Missing ones lead.
    """
    arrived: dict[str, Tensor] = {}
    with borrowed(module), seeded(seed), ExitStack() as hooks:
        for name, parameter in wanted.items():
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrived.__setitem__, name)))
        with decisions.watched():
            loss = scalar(loss_fn(module))
        if loss.requires_grad:
            loss.backward()
        found = {name: own.grad.to_dense() for name, own in arrived.items() if own.grad is not None}
        peaks = [
            own.grad.to_dense().nan_to_num(0, 0, 0).norm(torch.inf)
            for own in module.parameters()
            if own.grad is not None and own.numel()
        ]
    missing = dict.fromkeys(name for name in reversed(wanted) if name not in found)
    return float(loss.detach()), {**missing, **found}, float(max(peaks, default=0))


def _rounding(module: nn.Module, loss_fn: LossFunction, wanted: dict[str, nn.Parameter], seed: int) -> dict[str, float]:
    """A bound on the rounding error of each gradient, from how far it moves when the loss is scaled."""
    runs: dict[str, list[Tensor]] = {name: [] for name in wanted}
    for scale in (1, 0.71, 1.13, 1.37) if wanted else ():
        with borrowed(module), seeded(seed):
            (scale * loss_fn(module)).backward()
            for name, parameter in wanted.items():
                assert parameter.grad is not None
                runs[name].append(parameter.grad.to_dense().double() / scale)
    return {name: 16 * max(float((run - own[0]).abs().max()) for run in own) for name, own in runs.items()}
