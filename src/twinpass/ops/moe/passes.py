"""The experts' forward and backward pass, each as one launcher, so that the host replays it in one step.

A pair is a token with one of its k experts, and has the index `token * k + j`. The rows are the pairs sorted by expert,
so that each product is a grouped matmul. The forward pass makes these tensors in turn:

    projected    [rows, 2 * I]  gate and up, from the rows' tokens
    activations  [rows, I]      SwiGLU of those, times the routing weight, which no later product then needs
    pair_outputs [pairs, H]     the down projection, back in the order of the pairs
    y            [T, H]         the sum over each token's pairs

An adapter first shrinks a projection's input with its a, to `shrunk[rows, r]`. The projection's kernel then starts its
sum from `shrunk @ b.T`. Of all these tensors, only `projected` and the shrunk inputs are saved for the backward pass.

A launcher takes only tensors and plain values, so each adapter comes as the fields of a `FlatLora`, and the
experts' kind as those of a `FlatKind`.
"""

from collections.abc import Sequence

from torch import Tensor

from ..runtime.launch import compilable
from . import sizes
from .kernels import (
    lora_shrink,
    moe_combine,
    moe_down,
    moe_down_backward,
    moe_gate_up,
    moe_x_backward,
    sum_over_experts,
)
from .kernels_backward import moe_bias_backward, weight_gradient
from .kernels_route import moe_sort
from .kernels_swiglu import swiglu_backward
from .kernels_tiles import SortedPairs, lora_rank

# The inputs of `moe_forward` and of `MoEExpertsFunction`, in order.
INPUT_NAMES = (
    "x",
    "gate_up",
    "down",
    "topk_ids",
    "topk_weights",
    "gate_up_bias",
    "down_bias",
    "gate_up_a",
    "gate_up_b",
    "gate_up_keep",
    "gate_up_token_scales",
    "gate_up_scale",
    "down_a",
    "down_b",
    "down_keep",
    "down_token_scales",
    "down_scale",
    "transposed",
    "alpha",
    "limit",
)


@compilable
def moe_forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    gate_up_keep: Tensor | None,
    gate_up_token_scales: Tensor | None,
    gate_up_scale: float,
    down_a: Tensor | None,
    down_b: Tensor | None,
    down_keep: Tensor | None,
    down_token_scales: Tensor | None,
    down_scale: float,
    transposed: bool,
    alpha: float | None,
    limit: float | None,
    for_backward: bool,
) -> list[Tensor]:
    """Return a list that starts with the experts' output `y[T, H]`.

    With `for_backward` there follow the rows' order, the experts' offsets, `projected`, and the shrunk input of each
    adapter that is present.
    """
    experts = down.shape[0]
    order, offsets = moe_sort(topk_ids, experts)
    pairs = SortedPairs(order, offsets, k=int(topk_ids.shape[1]))

    gate_up_shrunk = None
    if gate_up_a is not None:
        gate_up_shrunk = lora_shrink(
            x, pairs, gate_up_a, gather=True, keep=gate_up_keep, token_scales=gate_up_token_scales, scale=gate_up_scale
        )
    activations, *optional_projected = moe_gate_up(
        x,
        *pairs,
        gate_up,
        gate_up_bias,
        gate_up_shrunk,
        gate_up_b,
        topk_weights,
        transposed,
        alpha,
        limit,
        for_backward,
    )

    down_shrunk = None
    if down_a is not None:
        down_shrunk = lora_shrink(
            activations, pairs, down_a, keep=down_keep, token_scales=down_token_scales, scale=down_scale
        )
    pair_outputs = moe_down(activations, *pairs, down, down_bias, down_shrunk, down_b, topk_weights, transposed)
    del activations  # its memory can serve y

    y = sum_over_experts(pair_outputs, topk_ids, experts)
    if not for_backward:
        return [y]
    shrunk = [tensor for tensor in (gate_up_shrunk, down_shrunk) if tensor is not None]
    return [y, order, offsets, *optional_projected, *shrunk]


@compilable
def moe_backward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    gate_up_keep: Tensor | None,
    gate_up_token_scales: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    down_keep: Tensor | None,
    down_token_scales: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    projected: Tensor,
    gate_up_shrunk: Tensor | None,
    down_shrunk: Tensor | None,
    gate_up_scale: float,
    down_scale: float,
    transposed: bool,
    alpha: float | None,
    limit: float | None,
    grad_output: Tensor,
    needs_input_grad: Sequence[bool],
) -> list[Tensor]:
    """Return the gradients that are needed, in order, given that of the experts' output `[T, H]`.

    `needs_input_grad` has a flag for each of `INPUT_NAMES`. It must be a tuple, since it is part of the replay's key.
    """
    needed = [name for name, is_needed in zip(INPUT_NAMES, needs_input_grad, strict=True) if is_needed]
    grads: dict[str, Tensor] = {}
    pairs = SortedPairs(order, offsets, k=int(topk_ids.shape[1]))

    # Back through the down projection with its adapter.
    grad_down_shrunk = None
    if down_b is not None:
        grad_down_shrunk = lora_shrink(
            grad_output, pairs, down_b, gather=True, transposed=True, token_scales=down_token_scales, scale=down_scale
        )
    if "down_b" in needed:
        grads["down_b"] = weight_gradient(down_b, grad_output, down_shrunk, pairs, gather=True)
    if "down_bias" in needed:
        grads["down_bias"] = moe_bias_backward(grad_output, *pairs, topk_weights)
    grad_activations = moe_down_backward(grad_output, *pairs, down, grad_down_shrunk, down_a, down_keep, transposed)

    # Back through the routing weights and SwiGLU. That kernel also takes the adapters' products that suit it.
    gate_up_adapter = None
    if "gate_up_b" in needed and gate_up_token_scales is None and lora_rank(gate_up_shrunk) <= sizes.MAX_FUSED_RANK:
        assert gate_up_shrunk is not None
        assert gate_up_b is not None
        gate_up_adapter = (gate_up_shrunk, gate_up_b, gate_up_scale)
    down_adapter = None
    if "down_a" in needed and down_keep is None and lora_rank(down_shrunk) <= sizes.MAX_FUSED_RANK:
        assert grad_down_shrunk is not None
        assert down_a is not None
        down_adapter = (grad_down_shrunk, down_a)
    needs_activations = "down" in needed or ("down_a" in needed and down_adapter is None)
    grad_projected, topk_weight_partials, activations, grad_gate_up_shrunk, grad_gate_up_b, grad_down_a = (
        swiglu_backward(
            grad_activations, projected, pairs, topk_weights, needs_activations, gate_up_adapter, down_adapter,
            interleaved=transposed, alpha=alpha, limit=limit,
        )
    )  # fmt: skip
    del grad_activations
    if "down" in needed:
        grads["down"] = weight_gradient(down, grad_output, activations, pairs, gather=True, transpose=transposed)
    if grad_down_a is not None:
        grads["down_a"] = grad_down_a
    elif "down_a" in needed:
        grads["down_a"] = weight_gradient(down_a, activations, grad_down_shrunk, pairs, keep=down_keep, transpose=True)
    del activations  # its memory can serve the tensors below

    # Back through gate and up with their adapter.
    if gate_up_b is not None and grad_gate_up_shrunk is None:
        grad_gate_up_shrunk = lora_shrink(
            grad_projected, pairs, gate_up_b, transposed=True, token_scales=gate_up_token_scales, scale=gate_up_scale
        )
    if "gate_up" in needed:
        grads["gate_up"] = weight_gradient(gate_up, x, grad_projected, pairs, gather=True, transpose=not transposed)
    if "gate_up_bias" in needed:
        grads["gate_up_bias"] = moe_bias_backward(grad_projected, *pairs, None)
    if "gate_up_a" in needed:
        grads["gate_up_a"] = weight_gradient(
            gate_up_a, x, grad_gate_up_shrunk, pairs, gather=True, keep=gate_up_keep, transpose=True
        )
    if grad_gate_up_b is not None:
        grads["gate_up_b"] = grad_gate_up_b
    elif "gate_up_b" in needed:
        grads["gate_up_b"] = weight_gradient(gate_up_b, grad_projected, gate_up_shrunk, pairs)
    pair_grads = None
    if "x" in needed:
        pair_grads = moe_x_backward(
            grad_projected, *pairs, gate_up, grad_gate_up_shrunk, gate_up_a, gate_up_keep, transposed
        )
    del grad_projected

    # One kernel sums the gradients of x and of the routing weights.
    summed = [name for name in ("x", "topk_weights") if name in needed]
    if summed:
        partials = topk_weight_partials if "topk_weights" in needed else None
        bias_term = (None, None) if partials is None or down_bias is None else (grad_output, down_bias)
        sums = moe_combine(pair_grads, partials, topk_ids, down.shape[0], *bias_term)
        grads.update(zip(summed, sums, strict=True))
    return [grads[name] for name in needed]
