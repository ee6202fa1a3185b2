"""The kernels as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import logprobs_backward, logprobs_forward
from .pieces import rows_at_once


class Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, temperature: Tensor | None) -> Tensor:
        y, norms = logprobs_forward(logits, ids, temperature)
        ctx.save_for_backward(logits, ids, temperature, norms)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return logprobs_backward(dy.contiguous(), *ctx.saved_tensors), None, None


class HeadLoss(torch.autograd.Function):
    """The forward pass forms the gradients of the summed loss, since those of the mean would underflow fp16."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, divisor: float, tracked: bool) -> Tensor:
        step, needs = rows_at_once(len(weight), True), [tracked and need for need in ctx.needs_input_grad[:2]]
        scores, dhidden, dweight = [], [], None
        for rows, own in zip(hidden.split(step), ids.split(step), strict=True):
            logits = rows @ weight.T
            temperature = None if divisor == 1 else torch.full_like(own, divisor, dtype=torch.float32)
            y, norms = logprobs_forward(logits, own, temperature)
            scores.append(y)
            if any(needs):
                logits = logprobs_backward(torch.full_like(y, -1), logits, own, temperature, norms)
                dhidden += [logits @ weight] if needs[0] else []
                if needs[1]:
                    dweight = logits.T @ rows if dweight is None else dweight.addmm_(logits.T, rows)
            del logits
        ctx.save_for_backward(torch.cat(dhidden) if dhidden else None, dweight)
        ctx.tokens = len(ids)
        return -torch.cat(scores).mean()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        scale = (dloss / ctx.tokens)[None]  # a scalar tensor would be rounded to the gradient's dtype
        grads = [own if own is None else torch.mul(own, scale, out=torch.empty_like(own)) for own in ctx.saved_tensors]
        return *grads, None, None, None
