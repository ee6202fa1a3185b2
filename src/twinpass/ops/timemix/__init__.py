"""The element-wise work of RWKV-7's time mix, before and after the recurrence, as three fused ops.

Activations are `[T, H, N]`: tokens, heads and the head size. Learned vectors are `[H * N]`, and keep the names that
they have in RWKV-7's checkpoints. All three ops are differentiable.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..runtime.backend import expect_floats, needs_grad, use_triton
from ..wkv7 import check_head_size
from . import reference


def wkv7_inputs(
    k: Tensor, w: Tensor, a: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, *, backend: str = "auto"
) -> Sequence[Tensor]:
    """Return the log_w, k, a and b that `wkv7` takes, each `[T, H, N]`.

    k is the key projection, and w and a are the low-rank products for the decay and for the in-context learning rate,
    each `[T, H, N]`. The vectors are `[H * N]`. With `rate = sigmoid(a0 + a)`, and `unit_key` as `k * k_k` normalised
    within each head, the results are

        log_w = -exp(-0.5) * sigmoid(w0 + w)      k = k * (1 + (rate - 1) * k_a)
        a = -unit_key                             b = unit_key * rate
    """
    _check_inputs({"k": k, "w": w, "a": a}, {"w0": w0, "a0": a0, "k_k": k_k, "k_a": k_a})
    if not use_triton(backend, k):
        return reference.wkv7_inputs(k, w, a, w0, a0, k_k, k_a)
    from . import functions, kernels

    inputs = [tensor.contiguous() for tensor in (k, w, a, w0, a0, k_k, k_a)]
    if needs_grad(*inputs):
        return functions.Wkv7InputsFunction.apply(*inputs)
    return kernels.wkv7_inputs_forward(inputs)


def value_residual(v: Tensor, v_first: Tensor, gate: Tensor, v0: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `v + (v_first - v) * sigmoid(v0 + gate)`, which mixes the first layer's values into a later layer's.

    v, v_first, gate and the result are `[T, H, N]`, and v0 is `[H * N]`.
    """
    _check_inputs({"v": v, "v_first": v_first, "gate": gate}, {"v0": v0})
    if not use_triton(backend, v):
        return reference.value_residual(v, v_first, gate, v0)
    from . import functions, kernels

    inputs = [tensor.contiguous() for tensor in (v, v_first, gate, v0)]
    if needs_grad(*inputs):
        return functions.ValueResidualFunction.apply(*inputs)
    return kernels.value_residual_forward(inputs)


def wkv7_output(
    y: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor,
    r_k: Tensor,
    eps: float,
    *,
    backend: str = "auto",
) -> Tensor:
    """Return `(group_norm(y) + sum(r * k * r_k) * v) * g`, the input of the time mix's output projection.

    y is the result of `wkv7`, r, k and v are its inputs, and g is the output gate. They and the result are `[T, H, N]`.
    The norm has a group for each head, with `weight`, `bias` and `eps`. The sum is within each head too, and weighs a
    bonus of the current token's value. The vectors are `[H * N]`.
    """
    _check_inputs({"y": y, "r": r, "k": k, "v": v, "g": g}, {"weight": weight, "bias": bias, "r_k": r_k})
    if not use_triton(backend, y):
        return reference.wkv7_output(y, r, k, v, g, weight=weight, bias=bias, r_k=r_k, eps=eps)
    from . import functions, kernels

    inputs = [tensor.contiguous() for tensor in (y, r, k, v, g, weight, bias, r_k)]
    if needs_grad(*inputs):
        return functions.Wkv7OutputFunction.apply(eps, *inputs)
    return kernels.wkv7_output_forward(inputs, eps)


def _check_inputs(activations: Mapping[str, Tensor], vectors: Mapping[str, Tensor]) -> None:
    """Raise unless all activations are floats `[T, H, N]` like the first, and all vectors are floats `[H * N]`."""
    first_name, first = next(iter(activations.items()))
    if first.ndim != 3:
        raise ValueError(f"{first_name} must be [tokens, heads, head size], not {list(first.shape)}")
    shape = first.shape
    _, heads, dim = shape
    check_head_size(dim)
    for name, activation in activations.items():
        expect_floats(name, activation, shape, first)
    for name, vector in vectors.items():
        expect_floats(name, vector, (heads * dim,), first)
