"""The LoRA kernels as an autograd function, for one adapter."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..activation import gated_activation
from . import kernels
from .arguments import DenseLora


def add_lora(y: Tensor, x: Tensor, lora: DenseLora, gated: bool, activation: str, exact: bool) -> Tensor:
    """Return `y[T, N]` plus the LoRA term of `x[T, K]`, or if `gated` its activation, and record the gradients."""
    if lora.slots is not None or y.ndim != 2:
        raise ValueError("add_lora has no gradient with slots or split-K parts; call it under torch.no_grad()")
    total = AddLoraFunction.apply(y, x.contiguous(), lora.a, lora.b, lora.scales, lora.widths, exact)
    if not gated:
        return total
    gate, up = total.chunk(2, -1)
    return gated_activation(gate, up, activation, backend="triton")


class AddLoraFunction(torch.autograd.Function):
    """Adds the term of the adapter in slot 0. Its forward kernels are the engine's, so their bits agree."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, a: Tensor, b: Tensor, scales: Tensor, widths: tuple[int, ...], exact: bool
    ) -> Tensor:
        lora = DenseLora(a, b, scales, widths)
        low_rank = kernels.shrink(x, lora, exact)
        ctx.save_for_backward(x, a, b, scales, low_rank.sum(1))
        ctx.widths = widths
        return kernels.expand(y.clone(memory_format=torch.contiguous_format), low_rank, lora, gated=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, scales, low_rank = ctx.saved_tensors
        rank = b.shape[2]
        column_scales = scales[0].repeat_interleave(rank)
        grad_parts = grad_output.split(ctx.widths, 1)
        scaled_parts = (low_rank * column_scales).to(x.dtype).split(rank, 1)
        grad_a = torch.zeros_like(a)
        grad_b = torch.zeros_like(b)
        grad_b[0] = torch.cat([grad.T @ scaled for grad, scaled in zip(grad_parts, scaled_parts, strict=True)])
        grad_scaled = [grad @ b_part for grad, b_part in zip(grad_parts, b[0].split(ctx.widths), strict=True)]
        grad_low_rank = (torch.cat(grad_scaled, 1) * column_scales).to(x.dtype)
        grad_a[0] = grad_low_rank.T @ x
        return grad_output, grad_low_rank @ a[0], grad_a, grad_b, None, None, None
