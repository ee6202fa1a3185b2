"""Running each of the experts' passes as one launcher, which the host replays in one step.

A launcher takes only tensors and plain values, so these take the fields of `ExpertInputs`, with float weights. A pass
with quantised weights is replayed one kernel at a time.
"""

from collections.abc import Sequence

from torch import Tensor

from ..runtime.launch import compilable
from . import passes
from .arguments import ExpertInputs
from .passes import Intermediates


def forward(inputs: ExpertInputs) -> Tensor:
    """Return the experts' output `y[T, H]`, when no backward pass will follow."""
    for_backward = False
    results = passes.forward(inputs, for_backward) if inputs.is_quantized else moe_forward(*inputs, for_backward)
    return results[0]


def forward_for_backward(inputs: ExpertInputs) -> tuple[Tensor, Intermediates]:
    """Return the experts' output `y[T, H]`, and what the backward pass needs."""
    for_backward = True
    if inputs.is_quantized:
        return passes.forward(inputs, for_backward)
    y, order, offsets, projected, *shrunk = moe_forward(*inputs, for_backward)
    gate_up_shrunk = None if inputs.gate_up_a is None else shrunk[0]
    down_shrunk = None if inputs.down_a is None else shrunk[-1]
    return y, Intermediates(order, offsets, projected, gate_up_shrunk, down_shrunk)


def backward(
    inputs: ExpertInputs, intermediates: Intermediates, grad_output: Tensor, needs_input_grad: tuple[bool, ...]
) -> list[Tensor]:
    """Return what `passes.backward` does. The flags must be a tuple, since they are part of the replay's key."""
    if inputs.is_quantized:
        return passes.backward(inputs, intermediates, grad_output, needs_input_grad)
    return moe_backward(*inputs, *intermediates, grad_output, needs_input_grad)


@compilable
def moe_forward(
    x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None,
    gate_up_a: Tensor | None, gate_up_b: Tensor | None, gate_up_keep: Tensor | None,
    gate_up_token_scales: Tensor | None, gate_up_scale: float,
    down_a: Tensor | None, down_b: Tensor | None, down_keep: Tensor | None,
    down_token_scales: Tensor | None, down_scale: float,
    transposed: bool, alpha: float | None, limit: float | None,
    for_backward: bool,
) -> list[Tensor]:  # fmt: skip
    """Return a list of the experts' output, and with `for_backward`, of those `Intermediates` that are not None."""
    inputs = ExpertInputs(
        x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias,
        gate_up_a, gate_up_b, gate_up_keep, gate_up_token_scales, gate_up_scale,
        down_a, down_b, down_keep, down_token_scales, down_scale,
        transposed, alpha, limit,
    )  # fmt: skip
    y, intermediates = passes.forward(inputs, for_backward)
    return [y, *(tensor for tensor in intermediates if for_backward and tensor is not None)]


@compilable
def moe_backward(
    x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None,
    gate_up_a: Tensor | None, gate_up_b: Tensor | None, gate_up_keep: Tensor | None,
    gate_up_token_scales: Tensor | None, gate_up_scale: float,
    down_a: Tensor | None, down_b: Tensor | None, down_keep: Tensor | None,
    down_token_scales: Tensor | None, down_scale: float,
    transposed: bool, alpha: float | None, limit: float | None,
    order: Tensor, offsets: Tensor, projected: Tensor, gate_up_shrunk: Tensor | None, down_shrunk: Tensor | None,
    grad_output: Tensor, needs_input_grad: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """Return the gradients that are needed, in order."""
    inputs = ExpertInputs(
        x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias,
        gate_up_a, gate_up_b, gate_up_keep, gate_up_token_scales, gate_up_scale,
        down_a, down_b, down_keep, down_token_scales, down_scale,
        transposed, alpha, limit,
    )  # fmt: skip
    intermediates = Intermediates(order, offsets, projected, gate_up_shrunk, down_shrunk)
    return passes.backward(inputs, intermediates, grad_output, needs_input_grad)
