"""The MoE kernels as autograd functions. All their tensors are contiguous."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .arguments import SigmoidScoring
from .kernels_logits import moe_logits
from .kernels_route import moe_topk, moe_topk_backward
from .kernels_shared import moe_add_shared, moe_add_shared_backward
from .kernels_sigmoid import moe_sigmoid_topk, moe_sigmoid_topk_backward
from .passes import moe_backward, moe_forward


class MoERouteFunction(torch.autograd.Function):
    """Turns `logits[T, E]` into the weights and ids `[T, k]` of the top k experts, or of `imposed_ids` if given."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, imposed_ids: Tensor | None, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        weights, ids = moe_topk(logits, imposed_ids, k, normalize)
        ctx.save_for_backward(logits, ids)
        ctx.normalize = normalize
        ctx.set_materialize_grads(False)  # or autograd would fill a gradient for the ids with zeros
        return weights, ids

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_weights: Tensor | None, grad_ids: None) -> tuple[Tensor | None, ...]:
        if grad_weights is None:
            return None, None, None, None
        logits, ids = ctx.saved_tensors
        grad_logits = moe_topk_backward(logits, ids, grad_weights.contiguous(), ctx.normalize)
        return grad_logits, None, None, None


class MoELogitsFunction(torch.autograd.Function):
    """Projects `x[T, H]` to fp32 logits `[T, E]`. The gradients are cuBLAS's, in the dtype of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, exact: bool) -> Tensor:
        _, weight_needs_grad, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_grad else None, weight)
        return moe_logits(x, weight, exact)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, _ = ctx.needs_input_grad
        grad_logits = grad_logits.to(weight.dtype)
        grad_x = grad_logits @ weight if x_needs_grad else None
        grad_weight = grad_logits.T @ x if weight_needs_grad else None
        return grad_x, grad_weight, None


class MoESigmoidRouteFunction(torch.autograd.Function):
    """Turns `logits[T, E]` into the weights and ids `[T, k]` of a sigmoid router's experts, and its groups' ids."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        selection_bias: Tensor | None,
        imposed_groups: Tensor | None,
        imposed_ids: Tensor | None,
        k: int,
        normalize: bool,
        scoring: SigmoidScoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.normalize = normalize
        ctx.scale = float(scoring.scale)
        weights, ids, group_ids = moe_sigmoid_topk(
            logits, selection_bias, imposed_groups, imposed_ids,
            k, normalize, scoring.groups, scoring.top_groups, ctx.scale,
        )  # fmt: skip
        ctx.save_for_backward(logits, ids)
        ctx.set_materialize_grads(False)
        return weights, ids, group_ids

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_weights: Tensor | None, grad_ids: None, grad_group_ids: None
    ) -> tuple[Tensor | None, ...]:
        grad_logits = None
        if grad_weights is not None:
            logits, ids = ctx.saved_tensors
            grad_logits = moe_sigmoid_topk_backward(logits, ids, grad_weights.contiguous(), ctx.normalize, ctx.scale)
        return grad_logits, None, None, None, None, None, None


class MoEAddSharedFunction(torch.autograd.Function):
    """Computes `routed[T, H] + sigmoid(gate_logits[T, 1]) * shared[T, H]`, or without a gate, the plain sum."""

    @staticmethod
    def forward(ctx: Any, routed: Tensor, shared: Tensor, gate_logits: Tensor | None) -> Tensor:
        ctx.save_for_backward(None if gate_logits is None else shared, gate_logits)
        return moe_add_shared(routed, shared, gate_logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        shared, gate_logits = ctx.saved_tensors
        if gate_logits is None:
            return grad_output, grad_output, None
        grad_shared, grad_gate_logits = moe_add_shared_backward(grad_output.contiguous(), shared, gate_logits)
        return grad_output, grad_shared, grad_gate_logits


class MoEExpertsFunction(torch.autograd.Function):
    """Runs the experts on `x[T, H]`. Each adapter comes as the fields of a `FlatLora`, and a `FlatKind`'s follow.

    The inputs must stay in the order of `passes.INPUT_NAMES`, by which the backward pass reads `needs_input_grad`.
    """

    @staticmethod
    def forward(
        ctx: Any,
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
    ) -> Tensor:
        base_tensors = (x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias)
        kind = (transposed, alpha, limit)
        gate_up_lora_tensors = (gate_up_a, gate_up_b, gate_up_keep, gate_up_token_scales)
        down_lora_tensors = (down_a, down_b, down_keep, down_token_scales)
        for_backward = True
        y, order, offsets, projected, *shrunk = moe_forward(
            *base_tensors, *gate_up_lora_tensors, gate_up_scale, *down_lora_tensors, down_scale, *kind, for_backward
        )
        # `shrunk` has a tensor for each adapter that is present.
        gate_up_shrunk = None if gate_up_a is None else shrunk[0]
        down_shrunk = None if down_a is None else shrunk[-1]

        # These are the first arguments of `moe_backward`, in its order.
        ctx.save_for_backward(
            *base_tensors,
            *gate_up_lora_tensors,
            *down_lora_tensors,
            order,
            offsets,
            projected,
            gate_up_shrunk,
            down_shrunk,
        )
        ctx.gate_up_scale = gate_up_scale
        ctx.down_scale = down_scale
        ctx.kind = kind
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_input_grad = ctx.needs_input_grad
        grads = moe_backward(
            *ctx.saved_tensors, ctx.gate_up_scale, ctx.down_scale, *ctx.kind, grad_output.contiguous(), needs_input_grad
        )
        # A launcher cannot return None, so it leaves out the gradients that are not needed.
        remaining_grads = iter(grads)
        return tuple([next(remaining_grads) if needed else None for needed in needs_input_grad])
