"""The MoE kernels as autograd functions. All their tensors are contiguous."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..recompute import is_checkpointed
from . import launchers, passes
from .arguments import ExpertInputs, SigmoidScoring
from .kernels_logits import moe_logits
from .kernels_route import moe_topk, moe_topk_backward
from .kernels_shared import moe_add_shared, moe_add_shared_backward
from .kernels_sigmoid import moe_sigmoid_topk, moe_sigmoid_topk_backward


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


def experts_with_gradients(inputs: ExpertInputs) -> Tensor:
    """Return the experts' output `[T, H]`, recorded for the backward pass."""
    if torch.compiler.is_compiling() or not is_checkpointed():
        return MoEExpertsFunction.apply(*inputs)

    # The recomputation of a layer stops as soon as its last tensor is saved. So the saving comes before the down
    # projection, which then runs only if the layer goes on.
    with torch.no_grad():
        activations, intermediates = passes.forward_to_activations(inputs, for_backward=True)
    placeholder = SaveExpertsFunction.apply(*inputs, intermediates)
    finish = partial(passes.forward_from_activations, inputs, activations, intermediates)
    return FillInFunction.apply(placeholder, finish)


class MoEExpertsFunction(torch.autograd.Function):
    """Runs the experts. Its arguments are the fields of `ExpertInputs`."""

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> Tensor:
        inputs = ExpertInputs(*fields)
        y, intermediates = launchers.forward_for_backward(inputs)
        _save_experts(ctx, inputs, intermediates)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return _experts_backward(ctx, grad_output)


class SaveExpertsFunction(torch.autograd.Function):
    """Has the experts' backward pass, but in place of their output returns a placeholder that takes no memory.

    Its arguments are the fields of `ExpertInputs`, and then the `Intermediates`.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *fields, intermediates = arguments
        inputs = ExpertInputs(*fields)
        _save_experts(ctx, inputs, intermediates)
        return inputs.x.new_empty_strided(inputs.x.shape, (0, 0))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_experts_backward(ctx, grad_output), None


class FillInFunction(torch.autograd.Function):
    """Returns `compute()`, which is the value that a placeholder stands for, and gives its gradient to that."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output, None


def _save_experts(ctx: Any, inputs: ExpertInputs, intermediates: passes.Intermediates) -> None:
    """Keep these for `_experts_backward`. A quantised weight is no tensor, so it is kept with the plain values."""
    ctx.save_for_backward(*[field if isinstance(field, Tensor) else None for field in inputs], *intermediates)
    ctx.plain_values = [None if isinstance(field, Tensor) else field for field in inputs]


def _experts_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    """Return a gradient or None for each field of `ExpertInputs`."""
    saved = ctx.saved_tensors
    field_count = len(ctx.plain_values)
    inputs = ExpertInputs(*[saved[index] if value is None else value for index, value in enumerate(ctx.plain_values)])
    intermediates = passes.Intermediates(*saved[field_count:])
    needs_input_grad = ctx.needs_input_grad[:field_count]
    # A launcher cannot return None, so it leaves out the gradients that are not needed.
    remaining_grads = iter(launchers.backward(inputs, intermediates, grad_output.contiguous(), needs_input_grad))
    return tuple([next(remaining_grads) if needed else None for needed in needs_input_grad])
