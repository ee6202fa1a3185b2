"""The experts' forward and backward pass, as sequences of kernels.

A pair is a token with one of its k experts, and has the index `token * k + j`. The rows are the pairs sorted by expert,
so that each product is a grouped matmul. The forward pass makes these tensors in turn:

    projected    [rows, 2 * I]  gate and up, from the rows' tokens
    activations  [rows, I]      SwiGLU of those, times the routing weight, which no later product then needs
    pair_outputs [pairs, H]     the down projection, back in the order of the pairs
    y            [T, H]         the sum over each token's pairs

An adapter first shrinks a projection's input with its a, to `shrunk[rows, r]`. The projection's kernel then starts its
sum from `shrunk @ b.T`. Of all these tensors, only `projected` and the shrunk inputs are saved for the backward pass.

`products.py` chooses the kernel for each product with a base weight. With float weights, `launchers.py` makes each pass
one launcher, so that the host replays it in one step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from . import products, sizes
from .arguments import ExpertInputs
from .kernels import lora_shrink, moe_combine, sum_over_experts
from .kernels_backward import moe_bias_backward, weight_gradient
from .kernels_route import moe_sort
from .kernels_swiglu import swiglu_backward
from .kernels_tiles import SortedPairs, lora_rank


class Intermediates(NamedTuple):
    """What the backward pass needs of the forward pass."""

    order: Tensor  # as in `SortedPairs`
    offsets: Tensor
    projected: Tensor | None  # None if there will be no backward pass
    gate_up_shrunk: Tensor | None  # None without that adapter
    down_shrunk: Tensor | None


def forward(inputs: ExpertInputs, for_backward: bool) -> tuple[Tensor, Intermediates]:
    """Return the experts' output `y[T, H]`, and what the backward pass needs if `for_backward`."""
    activations, intermediates = forward_to_activations(inputs, for_backward)
    pair_outputs = _project_down(inputs, activations, intermediates)
    del activations  # its memory can serve y
    return sum_over_experts(pair_outputs, inputs.topk_ids, inputs.down.shape[0]), intermediates


def forward_to_activations(inputs: ExpertInputs, for_backward: bool) -> tuple[Tensor, Intermediates]:
    """Run the forward pass up to the down projection, and return `activations[rows, I]` and the intermediates."""
    order, offsets = moe_sort(inputs.topk_ids, inputs.down.shape[0])
    pairs = SortedPairs(order, offsets, inputs.k)

    gate_up_shrunk = None
    if inputs.gate_up_a is not None:
        gate_up_shrunk = lora_shrink(
            inputs.x, pairs, inputs.gate_up_a, gather=True,
            keep=inputs.gate_up_keep, token_scales=inputs.gate_up_token_scales, scale=inputs.gate_up_scale,
        )  # fmt: skip
    activations, *optional_projected = products.gate_up(inputs, pairs, gate_up_shrunk, for_backward)

    down_shrunk = None
    if inputs.down_a is not None:
        down_shrunk = lora_shrink(
            activations, pairs, inputs.down_a,
            keep=inputs.down_keep, token_scales=inputs.down_token_scales, scale=inputs.down_scale,
        )  # fmt: skip
    projected = optional_projected[0] if for_backward else None
    return activations, Intermediates(order, offsets, projected, gate_up_shrunk, down_shrunk)


def forward_from_activations(inputs: ExpertInputs, activations: Tensor, intermediates: Intermediates) -> Tensor:
    """Finish the pass that `forward_to_activations` began, and return `y[T, H]`."""
    pair_outputs = _project_down(inputs, activations, intermediates)
    return sum_over_experts(pair_outputs, inputs.topk_ids, inputs.down.shape[0])


def _project_down(inputs: ExpertInputs, activations: Tensor, intermediates: Intermediates) -> Tensor:
    """Return `pair_outputs[pairs, H]`."""
    pairs = SortedPairs(intermediates.order, intermediates.offsets, inputs.k)
    return products.down(inputs, pairs, activations, intermediates.down_shrunk)


def backward(
    inputs: ExpertInputs, intermediates: Intermediates, grad_output: Tensor, needs_input_grad: Sequence[bool]
) -> list[Tensor]:
    """Return the gradients that are needed, in order, given that of the experts' output `[T, H]`.

    `needs_input_grad` has a flag for each field of `ExpertInputs`.
    """
    needed = [name for name, is_needed in zip(ExpertInputs._fields, needs_input_grad, strict=True) if is_needed]
    grads: dict[str, Tensor] = {}
    order, offsets, projected, gate_up_shrunk, down_shrunk = intermediates
    assert projected is not None
    pairs = SortedPairs(order, offsets, inputs.k)

    # Back through the down projection with its adapter.
    grad_down_shrunk = None
    if inputs.down_b is not None:
        grad_down_shrunk = lora_shrink(
            grad_output, pairs, inputs.down_b,
            gather=True, transposed=True, token_scales=inputs.down_token_scales, scale=inputs.down_scale,
        )  # fmt: skip
    if "down_b" in needed:
        grads["down_b"] = weight_gradient(inputs.down_b, grad_output, down_shrunk, pairs, gather=True)
    if "down_bias" in needed:
        grads["down_bias"] = moe_bias_backward(grad_output, *pairs, inputs.topk_weights)
    grad_activations = products.down_backward(inputs, pairs, grad_output, grad_down_shrunk)

    # Back through the routing weights and SwiGLU. That kernel also takes the adapters' products that suit it.
    gate_up_adapter = None
    has_one_scale = inputs.gate_up_token_scales is None
    if "gate_up_b" in needed and has_one_scale and lora_rank(gate_up_shrunk) <= sizes.MAX_FUSED_RANK:
        assert gate_up_shrunk is not None
        assert inputs.gate_up_b is not None
        gate_up_adapter = (gate_up_shrunk, inputs.gate_up_b, inputs.gate_up_scale)
    down_adapter = None
    if "down_a" in needed and inputs.down_keep is None and lora_rank(down_shrunk) <= sizes.MAX_FUSED_RANK:
        assert grad_down_shrunk is not None
        assert inputs.down_a is not None
        down_adapter = (grad_down_shrunk, inputs.down_a)
    needs_activations = "down" in needed or ("down_a" in needed and down_adapter is None)
    grad_projected, topk_weight_partials, activations, grad_gate_up_shrunk, grad_gate_up_b, grad_down_a = (
        swiglu_backward(
            grad_activations, projected, pairs, inputs.topk_weights, needs_activations, gate_up_adapter, down_adapter,
            interleaved=inputs.transposed, alpha=inputs.alpha, limit=inputs.limit,
        )
    )  # fmt: skip
    del grad_activations
    if "down" in needed:
        assert isinstance(inputs.down, Tensor)
        grads["down"] = weight_gradient(
            inputs.down, grad_output, activations, pairs, gather=True, transpose=inputs.transposed
        )
    if grad_down_a is not None:
        grads["down_a"] = grad_down_a
    elif "down_a" in needed:
        grads["down_a"] = weight_gradient(
            inputs.down_a, activations, grad_down_shrunk, pairs, keep=inputs.down_keep, transpose=True
        )
    del activations  # its memory can serve the tensors below

    # Back through gate and up with their adapter.
    if inputs.gate_up_b is not None and grad_gate_up_shrunk is None:
        grad_gate_up_shrunk = lora_shrink(
            grad_projected, pairs, inputs.gate_up_b,
            transposed=True, token_scales=inputs.gate_up_token_scales, scale=inputs.gate_up_scale,
        )  # fmt: skip
    if "gate_up" in needed:
        assert isinstance(inputs.gate_up, Tensor)
        grads["gate_up"] = weight_gradient(
            inputs.gate_up, inputs.x, grad_projected, pairs, gather=True, transpose=not inputs.transposed
        )
    if "gate_up_bias" in needed:
        grads["gate_up_bias"] = moe_bias_backward(grad_projected, *pairs, None)
    if "gate_up_a" in needed:
        grads["gate_up_a"] = weight_gradient(
            inputs.gate_up_a, inputs.x, grad_gate_up_shrunk, pairs,
            gather=True, keep=inputs.gate_up_keep, transpose=True,
        )  # fmt: skip
    if grad_gate_up_b is not None:
        grads["gate_up_b"] = grad_gate_up_b
    elif "gate_up_b" in needed:
        grads["gate_up_b"] = weight_gradient(inputs.gate_up_b, grad_projected, gate_up_shrunk, pairs)
    pair_grads = products.x_backward(inputs, pairs, grad_projected, grad_gate_up_shrunk) if "x" in needed else None
    del grad_projected

    # One kernel sums the gradients of x and of the routing weights.
    summed = [name for name in ("x", "topk_weights") if name in needed]
    if summed:
        partials = topk_weight_partials if "topk_weights" in needed else None
        bias_term = (None, None) if partials is None or inputs.down_bias is None else (grad_output, inputs.down_bias)
        sums = moe_combine(pair_grads, partials, inputs.topk_ids, inputs.down.shape[0], *bias_term)
        grads.update(zip(summed, sums, strict=True))
    return [grads[name] for name in needed]
