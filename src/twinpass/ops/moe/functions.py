"""The MoE kernels as autograd functions. All their tensors are contiguous."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels_route import moe_topk, moe_topk_backward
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


class MoEExpertsFunction(torch.autograd.Function):
    """Runs the experts on `x[T, H]`. Each of the two adapters comes as the five fields of a `FlatLora`.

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
    ) -> Tensor:
        base_tensors = (x, gate_up, down, topk_ids, topk_weights)
        gate_up_lora_tensors = (gate_up_a, gate_up_b, gate_up_keep, gate_up_token_scales)
        down_lora_tensors = (down_a, down_b, down_keep, down_token_scales)
        for_backward = True
        y, order, offsets, projected, *shrunk = moe_forward(
            *base_tensors, *gate_up_lora_tensors, gate_up_scale, *down_lora_tensors, down_scale, for_backward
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
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_input_grad = ctx.needs_input_grad
        grads = moe_backward(
            *ctx.saved_tensors, ctx.gate_up_scale, ctx.down_scale, grad_output.contiguous(), needs_input_grad
        )
        # A launcher cannot return None, so it leaves out the gradients that are not needed.
        remaining_grads = iter(grads)
        return tuple([next(remaining_grads) if needed else None for needed in needs_input_grad])
