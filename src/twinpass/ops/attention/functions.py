"""The choice among the attention kernels, and those that have gradients as autograd functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..recompute import compute_once
from ..runtime import launch
from . import kernels_gate, sizes
from .batch import PackedBatch
from .kernels import LOG2_E


class PackedAttentionFunction(torch.autograd.Function):
    """Attention within packed sequences. Its forward kernel is the engine's prefill kernel, so their bits agree."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        batch: PackedBatch,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        prefill = prefill_launcher(q, k, v)

        def attend() -> tuple[Tensor, Tensor]:
            out = torch.empty_like(q)
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
            prefill(
                q, k, v, out, page_table=None, tiles=batch.tables["tiles"], geometry=batch.geometry,
                scale=scale, softcap=softcap, sinks=sinks, lse=lse,
            )  # fmt: skip
            return out, lse

        out, lse = compute_once(attend)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.batch = batch
        ctx.scale = scale
        ctx.softcap = softcap
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        _, _, _, sinks_need_grad, *_ = ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        backward = _backward_launcher(q, k, v, out, grad_output)
        grad_q, grad_k, grad_v, delta = backward(
            q, k, v, out=out, lse=lse, grad_output=grad_output, batch=ctx.batch, scale=ctx.scale, softcap=ctx.softcap
        )
        grad_sinks = None
        if sinks_need_grad:  # A sink's value is zero, so the gradient of its score is `probability * -delta`.
            sink_probabilities = torch.exp2(sinks.float() * LOG2_E - lse)
            grad_sinks = -(sink_probabilities * delta).sum(0)
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None


class GateOutputFunction(torch.autograd.Function):
    """Multiplies a contiguous `attended[T, heads, D]` by the sigmoid of a gate whose heads are contiguous."""

    @staticmethod
    def forward(ctx: Any, attended: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(attended, gate)
        return kernels_gate.gate_output(attended, gate)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        return kernels_gate.gate_output_backward(grad_output.contiguous(), *ctx.saved_tensors)


def _use_hopper_kernels(q: Tensor, *other_inputs: Tensor) -> bool:
    """Return whether the Hopper kernels take these tensors: the heads, the card and Triton's version must all suit."""
    return sizes.suits_hopper(q.shape[2], q.itemsize) and launch.can_launch_gluon(q, *other_inputs)


def prefill_launcher(*inputs: Tensor) -> Callable[..., None]:
    """Return the function that launches the forward kernel on these tensors, of which q is the first."""
    if _use_hopper_kernels(*inputs):
        from .kernels_hopper_prefill import prefill as hopper_prefill

        return hopper_prefill
    from .kernels_prefill import prefill

    return prefill


def _backward_launcher(*inputs: Tensor) -> Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Return the function that launches the backward kernels on these tensors, of which q is the first."""
    if _use_hopper_kernels(*inputs):
        from .kernels_hopper_backward import backward
    else:
        from .kernels_backward import backward
    return backward
