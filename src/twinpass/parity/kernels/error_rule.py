"""When a kernel passes: its relative error against float64 is at most twice that of its twin in the same dtype."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.nested import find_tensors
from ..common.precision import ERROR_FLOOR, dtype_name
from ..report import Measurement, Report, Row


def check_op(op: Callable[..., Any], tensors: Sequence[Tensor | None], grad: bool = True, *, seed: int = 0) -> Report:
    """Compare `op(*tensors, backend="triton")` with `backend="torch"`, and report a row for each output.

    With `grad`, each floating input gets a row too, for its gradient under a random grad_output that follows from
    `seed`. The first tensor's dtype sets the floor of the budget.
    """
    for value in tensors:
        if not isinstance(value, Tensor | None):
            raise ValueError(f"{value!r} is not a tensor; bind such arguments to the op with functools.partial")
    if not tensors or tensors[0] is None or tensors[0].dtype not in ERROR_FLOOR:
        raise ValueError("the first of the tensors must be floating")
    dtype = tensors[0].dtype
    generator = torch.Generator(tensors[0].device).manual_seed(seed)
    grad_outputs: dict[tuple[str, torch.Size], Tensor] = {}

    def prepare_input(tensor: Tensor | None, in_float64: bool) -> Tensor | None:
        if tensor is None or not tensor.is_floating_point():
            return tensor
        if in_float64:
            tensor = tensor.double()
        return tensor.detach().requires_grad_(grad)

    def grad_output_for(path: str, output: Tensor) -> Tensor:
        """Return random values that the first run draws, in its dtype, and the later runs use again."""
        key = (path, output.shape)
        if key not in grad_outputs:
            grad_outputs[key] = torch.randn(output.shape, generator=generator, dtype=output.dtype, device=output.device)
        return grad_outputs[key].to(output.dtype)

    @torch.enable_grad()
    def run(backend: str, in_float64: bool = False) -> dict[tuple[str, str], Tensor | None]:
        """Return the op's outputs and its inputs' gradients, by the name and phase of their rows."""
        inputs = [prepare_input(tensor, in_float64) for tensor in tensors]
        outputs = find_tensors(op(*inputs, backend=backend))
        differentiable = {path: output for path, output in outputs.items() if output.requires_grad}
        torch.autograd.backward(
            list(differentiable.values()), [grad_output_for(path, output) for path, output in differentiable.items()]
        )
        results: dict[tuple[str, str], Tensor | None] = {}
        for path, output in outputs.items():
            results[f"output {path}".strip(), "forward"] = output
        for index, tensor in enumerate(inputs):
            if tensor is not None and tensor.requires_grad:
                results[f"input {index}", "backward"] = tensor.grad
        return results

    kernel_results = run("triton")
    twin_results = run("torch")
    true_results = run("torch", in_float64=True)
    rows = []
    for key, truth in true_results.items():
        name, phase = key
        rows.append(Row.of(name, phase, _measure_result(kernel_results.get(key), twin_results[key], truth, dtype)))
    return Report(f"check_op, {dtype_name(dtype)} against float64", rows)


def apply_error_rule(kernel: Tensor, twin: Tensor, truth: Tensor, dtype: torch.dtype) -> Measurement:
    """Measure a kernel's result against `truth`, with a budget from the twin's result in the same `dtype`.

    Integers and booleans must equal the truth.
    """
    if kernel.shape != truth.shape:
        return Measurement.failure(f"the shape {list(kernel.shape)} is not the twin's {list(truth.shape)}")
    if not truth.is_floating_point():
        num_differing = int((kernel != truth).sum())
        reason = f"{num_differing} values differ" if num_differing else ""
        return Measurement(error=num_differing / truth.numel(), budget=0, reason=reason)

    truth_norm = float(truth.detach().norm())
    if not 0 < truth_norm < math.inf:
        return Measurement.failure("the truth is zero or not finite, which checks nothing")

    def relative_error(result: Tensor) -> float:
        return float((result.to(truth) - truth).detach().norm()) / truth_norm

    error = relative_error(kernel)
    twin_error = relative_error(twin)
    if not math.isfinite(twin_error):
        return Measurement.failure("the twin is not finite in this dtype, so there is no budget")
    budget = max(2 * twin_error, ERROR_FLOOR[dtype])
    if error <= budget:
        return Measurement(error, budget)
    return Measurement(error, budget, "over budget" if math.isfinite(error) else "NaN or infinity")


def _measure_result(
    kernel: Tensor | None, twin: Tensor | None, truth: Tensor | None, dtype: torch.dtype
) -> Measurement:
    """Apply the error rule to one output or gradient, unless a run lacks it or has it in the wrong dtype."""
    if twin is None or truth is None:
        return Measurement.failure("the twin gives this input no gradient, which checks nothing")
    if kernel is None:
        return Measurement.failure("the kernel does not give it")
    if kernel.dtype != twin.dtype:
        return Measurement.failure(f"{kernel.dtype} is not the twin's {twin.dtype}")
    if truth.is_floating_point() and truth.dtype != torch.float64:
        return Measurement.failure(f"the twin turns float64 into {truth.dtype}")
    return apply_error_rule(kernel, twin, truth, dtype)
