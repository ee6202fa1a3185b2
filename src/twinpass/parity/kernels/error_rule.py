"""When a kernel passes: its relative error against fp64 is within twice that of its twin at the same dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..alignment.errors import FLOOR, Measure
from ..common.nested import find_tensors
from ..report.report import Report, Row, dtype_name


def hold_to_rule(fast: Tensor, plain: Tensor, truth: Tensor, dtype: torch.dtype) -> Measure:
    """Integers and booleans must equal the truth."""
    if fast.shape != truth.shape:
        return Measure.failure(f"the shape {list(fast.shape)} is not the twin's {list(truth.shape)}")
    if not truth.is_floating_point():
        differing = int((fast != truth).sum())
        return Measure(differing / truth.numel(), 0, f"{differing} values differ" if differing else "")
    if not 0 < (size := float(truth.detach().norm())) < torch.inf:
        return Measure.failure("the truth is zero or not finite, which checks nothing")
    error, usual = (float((value.to(truth) - truth).detach().norm()) / size for value in (fast, plain))
    if not usual < torch.inf:
        return Measure.failure("the twin is not finite in this dtype, so there is no budget")
    budget = max(2 * usual, FLOOR[dtype])
    return Measure(error, budget, "" if error <= budget else "over budget" if error < torch.inf else "NaN or infinity")


def check_op(op: Callable[..., Any], tensors: Sequence[Tensor | None], grad: bool = True, *, seed: int = 0) -> Report:
    """Hold `op(*tensors, backend="triton")` to `backend="torch"`, with its gradients under random cotangents.

    The first tensor's dtype sets the floor of the budget.
    """
    if not tensors or tensors[0] is None or tensors[0].dtype not in FLOOR:
        raise ValueError("the first of the tensors must be floating")
    dtype, cotangents = tensors[0].dtype, dict[tuple[str, torch.Size], Tensor]()
    generator = torch.Generator(tensors[0].device).manual_seed(seed)

    def prepare(tensor: Tensor | None, wide: bool) -> Tensor | None:
        if tensor is None or not tensor.is_floating_point():
            return tensor
        return (tensor.double() if wide else tensor).detach().requires_grad_(grad)

    def cotangent(path: str, y: Tensor) -> Tensor:
        if (path, y.shape) not in cotangents:
            cotangents[path, y.shape] = torch.randn(y.shape, generator=generator, dtype=y.dtype, device=y.device)
        return cotangents[path, y.shape].to(y.dtype)

    @torch.enable_grad()
    def run(backend: str, wide: bool) -> dict[tuple[str, str], Tensor | None]:
        inputs = [prepare(tensor, wide) for tensor in tensors]
        outputs = find_tensors(op(*inputs, backend=backend))
        results: dict[tuple[str, str], Tensor | None] = {
            (f"output {p}".strip(), "forward"): y for p, y in outputs.items()
        }
        driven = {path: y for path, y in outputs.items() if y.requires_grad}
        torch.autograd.backward(list(driven.values()), [cotangent(*item) for item in driven.items()])
        leaves = {f"input {i}": x for i, x in enumerate(inputs) if x is not None and x.requires_grad}
        return results | {(name, "backward"): x.grad for name, x in leaves.items()}

    fast, plain, truth = run("triton", False), run("torch", False), run("torch", True)
    rows = [Row.of(*key, _measure(fast.get(key), plain[key], truth[key], dtype)) for key in truth]
    return Report(f"check_op, {dtype_name(dtype)} against float64", rows)


def _measure(fast: Tensor | None, plain: Tensor | None, truth: Tensor | None, dtype: torch.dtype) -> Measure:
    if plain is None or truth is None:
        return Measure.failure("the twin gives this input no gradient, which checks nothing")
    if fast is None:
        return Measure.failure("the kernel does not give it")
    if fast.dtype != plain.dtype:
        return Measure.failure(f"{fast.dtype} is not the twin's {plain.dtype}")
    if truth.is_floating_point() and truth.dtype != torch.float64:
        return Measure.failure(f"the twin turns float64 into {truth.dtype}")
    return hold_to_rule(fast, plain, truth, dtype)
