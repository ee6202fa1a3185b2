"""The log-probability kernels as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import logprobs_and_entropy_forward, logprobs_backward, logprobs_forward, write_logits_gradient
from .pieces import rows_at_once, rows_for_frozen_head
from .reference import IGNORED_LABEL


class LogprobsFunction(torch.autograd.Function):
    """Computes the log-softmax of `logits[T, V]` at `ids`. The backward pass recomputes the softmax from the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, temperature: Tensor | None) -> Tensor:
        logprobs, softmax_stats = logprobs_forward(logits, ids, temperature)
        ctx.save_for_backward(logits, ids, temperature, softmax_stats)
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        logits, ids, temperature, softmax_stats = ctx.saved_tensors
        grad_logits = logprobs_backward(grad_output.contiguous(), logits, ids, temperature, softmax_stats)
        return grad_logits, None, None


class LogprobsAndEntropyFunction(torch.autograd.Function):
    """Computes what `LogprobsFunction` does, and in the same pass each row's entropy, which has no gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, temperature: Tensor | None) -> tuple[Tensor, Tensor]:
        logprobs, softmax_stats, entropy = logprobs_and_entropy_forward(logits, ids, temperature)
        ctx.save_for_backward(logits, ids, temperature, softmax_stats)
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Tensor, None, None]:
        return LogprobsFunction.backward(ctx, grad_logprobs)


class HeadLossFunction(torch.autograd.Function):
    """Computes the mean cross-entropy of `hidden[T, C] @ weight[V, C].T / divisor`, a piece of the rows at a time.

    The forward pass also computes the gradients, and the backward pass only scales them. They are the gradients of
    the summed loss, since those of the mean would underflow fp16. The caller passes `grad_enabled`, because inside
    `forward` gradients are always off, and `needs_input_grad` takes no notice of `torch.no_grad()`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        divisor: float,
        softcap: float | None,
        grad_enabled: bool,
    ) -> Tensor:
        hidden_needs_grad = grad_enabled and ctx.needs_input_grad[0]
        weight_needs_grad = grad_enabled and ctx.needs_input_grad[1]
        piece_rows = rows_at_once(len(weight), kernels=True)
        if not (ctx.needs_input_grad[1] or torch.compiler.is_compiling()):
            piece_rows = rows_for_frozen_head(len(hidden), len(weight))
        # The kernels cap the logits before they divide them, so their cap is that of the undivided logits.
        cap = None if softcap is None else float(softcap * divisor)
        is_counted = ids != IGNORED_LABEL
        grad_logprobs = is_counted.float().neg_()
        logprob_pieces = []
        grad_hidden_pieces = []
        grad_weight = None
        pieces = zip(hidden.split(piece_rows), ids.split(piece_rows), grad_logprobs.split(piece_rows), strict=True)
        for piece_hidden, piece_ids, piece_grad_logprobs in pieces:
            logits = piece_hidden @ weight.T
            temperature = None if divisor == 1 else torch.full_like(piece_ids, divisor, dtype=torch.float32)
            logprobs, softmax_stats = logprobs_forward(logits, piece_ids, temperature, cap)
            logprob_pieces.append(logprobs)
            # Each tensor of [rows, V] is freed as soon as it has been used, so that one exists at a time.
            if not (hidden_needs_grad or weight_needs_grad):
                del logits
                continue
            operands = (piece_grad_logprobs, logits, piece_ids, temperature, softmax_stats, cap)
            if torch.compiler.is_compiling():  # The compiler's ops must not write to their inputs.
                grad_logits = logprobs_backward(*operands)
            else:
                grad_logits = logits
                write_logits_gradient(*operands, grad_logits=grad_logits)
            del operands
            del logits
            if hidden_needs_grad:
                grad_hidden_pieces.append(grad_logits @ weight)
            if weight_needs_grad:
                if grad_weight is None:
                    grad_weight = grad_logits.T @ piece_hidden
                else:
                    grad_weight.addmm_(grad_logits.T, piece_hidden)
            del grad_logits
        grad_hidden = torch.cat(grad_hidden_pieces) if hidden_needs_grad else None
        num_counted = is_counted.sum()
        ctx.save_for_backward(grad_hidden, grad_weight, num_counted)
        return -torch.cat(logprob_pieces).where(is_counted, 0).sum() / num_counted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, num_counted = ctx.saved_tensors
        # A tensor with no dimensions would be rounded to the gradient's dtype.
        scale = (grad_loss / num_counted.clamp(min=1))[None]
        return _scaled(grad_hidden, scale), _scaled(grad_weight, scale), None, None, None, None


def _scaled(grad: Tensor | None, scale: Tensor) -> Tensor | None:
    """Return the gradient times the fp32 `scale[1]`, rounded to the gradient's dtype."""
    if grad is None:
        return None
    return torch.mul(grad, scale, out=torch.empty_like(grad))
