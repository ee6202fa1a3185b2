"""Frozen projections as autograd functions. Their differentiable inputs are x and then each adapter's a and b."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..norm.kernels import norm_forward
from ..recompute import is_checkpointed
from ..runtime.backend import needs_grad
from .frozen import FrozenProjection, NormInput
from .frozen_passes import Masks, MLPActivations, MLPStacks, ProjectionStack, StackGradients
from .sizes_backward import mlp_pieces


class _Input(NamedTuple):
    """An input `x[T, K]` as the backward pass gets it: as itself, or with a `norm_weight`, as what was normalised."""

    source: Tensor | None  # None if the backward pass has no use for x
    norm_weight: Tensor | None
    eps: float
    zero_centered: bool = False

    @classmethod
    def choose(cls, x: Tensor, norm_input: NormInput | None, is_needed: bool) -> "_Input":
        """Return the form that takes the least memory."""
        if not is_needed:
            return cls(None, None, 0.0)
        return cls(x, None, 0.0) if norm_input is None else cls(*norm_input)

    def restore(self, rows: slice = slice(None)) -> Tensor | None:
        """Return these rows of x."""
        if self.source is None:
            return None
        source = self.source[rows].contiguous()
        if self.norm_weight is None:
            return source
        x, _ = norm_forward(
            source,
            None,
            self.norm_weight.contiguous(),
            bias=None,
            eps=self.eps,
            subtract_mean=False,
            zero_centered=self.zero_centered,
        )
        return x


def project(x: Tensor, projections: Sequence[FrozenProjection], norm_input: NormInput | None, backend: str) -> Tensor:
    """Compute `frozen.project` with the kernels, for a contiguous x."""
    factors = _factors(projections)
    masks = _masks(projections)
    with torch.no_grad():
        stack = ProjectionStack(projections, backend)
    if not needs_grad(x, *factors):
        y, _ = stack.forward(x, masks)
        return y
    return ProjectFunction.apply(stack, masks, _Input.choose(x, norm_input, is_needed=bool(factors)), x, *factors)


class ProjectFunction(torch.autograd.Function):
    """Computes the projections of a `ProjectionStack`."""

    @staticmethod
    def forward(ctx: Any, stack: ProjectionStack, masks: Masks, saved: _Input, x: Tensor, *factors: Tensor) -> Tensor:
        y, low_rank = stack.forward(x, masks)
        _save(ctx, [stack], saved, [low_rank, *masks])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (stack,), saved, (low_rank, *masks) = _load(ctx)
        x = saved.restore()
        grad_x = _empty_input_gradient(ctx, stack, grad_output)
        gradients = stack.backward(grad_output.contiguous(), x, masks, low_rank, grad_x)
        return None, None, None, grad_x, *stack.split_gradients(gradients)


def gated_mlp(
    x: Tensor,
    gate_up: Sequence[FrozenProjection],
    down: FrozenProjection,
    activation: str,
    norm_input: NormInput | None,
    backend: str,
) -> Tensor:
    """Compute `frozen.gated_mlp` with the kernels, for a contiguous x. `gate_up` is two projections, or one."""
    factors = _factors([*gate_up, down])
    masks = _masks([*gate_up, down])
    with torch.no_grad():
        stacks = MLPStacks(ProjectionStack(gate_up, backend), ProjectionStack([down], backend), activation)
    if not needs_grad(x, *factors):
        output, _ = _mlp_forward(stacks, x, masks, keeps_gate_up=False)
        return output
    if not is_checkpointed():
        saved = _Input.choose(x, norm_input, is_needed=stacks.gate_up.lora is not None)
        return MLPFunction.apply(stacks, masks, saved, x, *factors)

    # The recomputation of a layer stops as soon as its last tensor is saved. So the saving goes first, and the work is
    # done only if the layer goes on.
    output = CheckpointedMLPFunction.apply(stacks, masks, _Input.choose(x, norm_input, is_needed=True), x, *factors)
    with torch.no_grad():
        _, output.grad_fn.activations = _mlp_forward(stacks, x, masks, keeps_gate_up=False, output=output.detach())
    return output


class MLPFunction(torch.autograd.Function):
    """Computes the MLP of an `MLPStacks`, and saves the activations of each piece of the rows."""

    @staticmethod
    def forward(ctx: Any, stacks: MLPStacks, masks: Masks, saved: _Input, x: Tensor, *factors: Tensor) -> Tensor:
        output, activations = _mlp_forward(stacks, x, masks, keeps_gate_up=True)
        flat_activations = [tensor for piece in activations for tensor in piece]
        _save_mlp(ctx, stacks, saved, masks, flat_activations)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        stacks, saved, masks, flat = _load_mlp(ctx)
        size = len(MLPActivations._fields)
        activations = [MLPActivations(*flat[start : start + size]) for start in range(0, len(flat), size)]
        return _mlp_backward(ctx, grad_output, stacks, saved, masks, activations)


class CheckpointedMLPFunction(torch.autograd.Function):
    """Saves an MLP's input, and returns its output unwritten.

    The caller writes it, and sets `activations` on the graph's node. Those hold only the small `low_rank`s, which thus
    outlive the checkpoint and are not computed again.
    """

    @staticmethod
    def forward(ctx: Any, stacks: MLPStacks, masks: Masks, saved: _Input, x: Tensor, *factors: Tensor) -> Tensor:
        _save_mlp(ctx, stacks, saved, masks, others=[])
        return x.new_empty(len(x), *stacks.down.widths)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        stacks, saved, masks, _ = _load_mlp(ctx)
        activations = ctx.activations
        ctx.activations = None  # or they would live as long as the loss does
        if activations is None:  # This is a second backward pass through a retained graph.
            x = saved.restore()
            assert x is not None
            _, activations = _mlp_forward(stacks, x, masks, keeps_gate_up=False)
        return _mlp_backward(ctx, grad_output, stacks, saved, masks, activations)


def _save(ctx: Any, stacks: Sequence[ProjectionStack], saved: _Input, others: Sequence[Tensor | None]) -> None:
    """Keep these for `_load`. The adapters go in as saved tensors, since a backward pass frees nothing else."""
    lora_tensors = [tensor for stack in stacks for tensor in stack.lora_tensors]
    ctx.save_for_backward(saved.source, saved.norm_weight, *lora_tensors, *others)
    ctx.eps = saved.eps
    ctx.zero_centered = saved.zero_centered
    ctx.bare_stacks = [(stack.with_lora_tensors([]), len(stack.lora_tensors)) for stack in stacks]


def _load(ctx: Any) -> tuple[list[ProjectionStack], _Input, list[Tensor | None]]:
    """Return what `_save` was given."""
    source, norm_weight, *remaining = ctx.saved_tensors
    stacks = []
    for bare_stack, num_tensors in ctx.bare_stacks:
        stacks.append(bare_stack.with_lora_tensors(remaining[:num_tensors]))
        remaining = remaining[num_tensors:]
    return stacks, _Input(source, norm_weight, ctx.eps, ctx.zero_centered), remaining


def _save_mlp(ctx: Any, stacks: MLPStacks, saved: _Input, masks: Masks, others: Sequence[Tensor | None]) -> None:
    """Keep these for `_load_mlp`."""
    _save(ctx, [stacks.gate_up, stacks.down], saved, [*masks, *others])
    ctx.activation_name = stacks.activation
    ctx.num_masks = len(masks)


def _load_mlp(ctx: Any) -> tuple[MLPStacks, _Input, Masks, list[Tensor | None]]:
    """Return what `_save_mlp` was given."""
    (gate_up, down), saved, tensors = _load(ctx)
    return MLPStacks(gate_up, down, ctx.activation_name), saved, tensors[: ctx.num_masks], tensors[ctx.num_masks :]


def _mlp_forward(
    stacks: MLPStacks, x: Tensor, masks: Masks, keeps_gate_up: bool, output: Tensor | None = None
) -> tuple[Tensor, list[MLPActivations]]:
    """Return the MLP's output, which goes into `output` if that is given, and the activations of each piece."""
    pieces = mlp_pieces(len(x), sum(stacks.gate_up.widths))
    if len(pieces) > 1:
        stacks = stacks.dequantized(for_backward=False)
    if output is None and len(pieces) > 1:
        output = x.new_empty(len(x), *stacks.down.widths)
    activations = []
    for rows in pieces:
        piece_output, piece_activations = stacks.forward(x[rows], _rows_of(masks, rows))
        if not keeps_gate_up:
            piece_activations = piece_activations._replace(gate_up=None)
        activations.append(piece_activations)
        if output is not None:
            output[rows] = piece_output
    return piece_output if output is None else output, activations


def _mlp_backward(
    ctx: Any, grad_output: Tensor, stacks: MLPStacks, saved: _Input, masks: Masks, activations: list[MLPActivations]
) -> tuple[Tensor | None, ...]:
    """Return the gradients of either MLP function's arguments."""
    grad_output = grad_output.contiguous()
    grad_x = _empty_input_gradient(ctx, stacks.gate_up, grad_output)
    gate_up_total = down_total = None
    pieces = mlp_pieces(len(grad_output), sum(stacks.gate_up.widths))
    if len(pieces) > 1:
        stacks = stacks.dequantized(for_backward=True)
    for rows, piece_activations in zip(pieces, activations, strict=True):
        gate_up_gradients, down_gradients = stacks.backward(
            grad_output[rows],
            x=saved.restore(rows),
            masks=_rows_of(masks, rows),
            activations=piece_activations,
            grad_x=None if grad_x is None else grad_x[rows],
        )
        gate_up_total = _add(gate_up_total, gate_up_gradients)
        down_total = _add(down_total, down_gradients)
    factor_gradients = stacks.gate_up.split_gradients(gate_up_total) + stacks.down.split_gradients(down_total)
    return None, None, None, grad_x, *factor_gradients


def _empty_input_gradient(ctx: Any, stack: ProjectionStack, grad_output: Tensor) -> Tensor | None:
    """Allocate the gradient of x, the stack's input and the function's fourth argument, if it needs one."""
    return grad_output.new_empty(len(grad_output), stack.weights[0].shape[1]) if ctx.needs_input_grad[3] else None


def _add(total: StackGradients | None, term: StackGradients | None) -> StackGradients | None:
    if total is None or term is None:
        return term
    return StackGradients(total.a + term.a, total.b + term.b)


def _factors(projections: Sequence[FrozenProjection]) -> list[Tensor]:
    """Return a and b of each projection that has an adapter."""
    adapters = [projection.factors for projection in projections if projection.factors is not None]
    return [factor for adapter in adapters for factor in (adapter.a, adapter.b)]


def _masks(projections: Sequence[FrozenProjection]) -> Masks:
    return [None if projection.factors is None else projection.factors.keep for projection in projections]


def _rows_of(masks: Masks, rows: slice) -> Masks:
    return [None if mask is None else mask[rows] for mask in masks]
