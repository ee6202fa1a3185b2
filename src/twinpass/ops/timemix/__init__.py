"""The element-wise work of RWKV-7's time mix, before and after the recurrence."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.backend import contiguous_or_none, expect_floats, needs_grad, use_triton
from ..wkv7 import check_head_size
from . import reference


def wkv7_inputs(
    k: Tensor, w: Tensor, a: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, *, backend: str = "auto"
) -> Sequence[Tensor]:
    """`wkv7`'s log_w, k, a and b. k is the projection, and w and a the low-rank products, each `[T, H, N]`.

    The vectors are `[H * N]`. Differentiable.
    """
    given = _checked({"k": k, "w": w, "a": a}, {"w0": w0, "a0": a0, "k_k": k_k, "k_a": k_a})
    return _run("inputs", given) if use_triton(backend, k) else reference.inputs(*given)


def value_residual(v: Tensor, v_first: Tensor, gate: Tensor, v0: Tensor, *, backend: str = "auto") -> Tensor:
    """`v + (v_first - v) * sigmoid(v0 + gate)` for `[T, H, N]`. Differentiable."""
    given = _checked({"v": v, "v_first": v_first, "gate": gate}, {"v0": v0})
    return _run("values", given)[0] if use_triton(backend, v) else reference.values(*given)


def wkv7_output(
    y: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, weight: Tensor, bias: Tensor, r_k: Tensor, eps: float, *,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """`(group_norm(y) + sum(r * k * r_k) * v) * g` for `[T, H, N]`, with a group for each head. Differentiable."""
    given = _checked({"y": y, "r": r, "k": k, "v": v, "g": g}, {"weight": weight, "bias": bias, "r_k": r_k})
    return _run("output", given, eps)[0] if use_triton(backend, y) else reference.output(*given, eps=eps)


def _checked(tensors: Mapping[str, Tensor], vectors: Mapping[str, Tensor]) -> list[Any]:
    name, first = next(iter(tensors.items()))
    if first.ndim != 3:
        raise ValueError(f"{name} must be [tokens, heads, head size], not {list(first.shape)}")
    check_head_size(first.shape[2])
    for group, shape in ((tensors, first.shape), (vectors, (first.shape[1] * first.shape[2],))):
        for name, own in group.items():
            expect_floats(name, own, shape, first)
    return [*tensors.values(), *vectors.values()]


def _run(name: str, given: list[Any], *numbers: float) -> Sequence[Tensor]:
    from . import kernels

    given = [contiguous_or_none(own) for own in given]
    return _Elementwise.apply(name, numbers, *given) if needs_grad(*given) else kernels.forward(name, given, numbers)


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, numbers: tuple[float, ...], *given: Tensor) -> tuple[Tensor, ...]:
        from . import kernels

        ctx.save_for_backward(*given)
        ctx.name, ctx.numbers = name, numbers
        return tuple(kernels.forward(name, given, numbers))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        from . import kernels

        return None, None, *kernels.backward(ctx.name, ctx.saved_tensors, ctx.numbers, [dy.contiguous() for dy in dys])
