"""The log-probability of given tokens, with no fp32 copy of the logits."""

from typing import Any

import torch
from torch import Tensor

from ..backend import expect, use_triton
from . import reference


def logprobs(logits: Tensor, ids: Tensor, *, backend: str = "auto") -> Tensor:
    """`log_softmax(logits[T, V])` at `ids[T]`, which lie in `[0, V)`, in at least fp32. Differentiable."""
    if logits.ndim != 2 or not logits.is_floating_point() or logits.shape[1] < 1:
        raise ValueError(f"logits must be floats [tokens, vocabulary], not {logits.dtype} {list(logits.shape)}")
    if ids.is_floating_point():
        raise ValueError(f"ids must be integers, not {ids.dtype}")
    expect("ids", ids, logits.shape[:1], logits, None)
    if not use_triton(backend, logits):
        return reference.logprobs(logits, ids)
    return _Logprobs.apply(logits.contiguous(), ids.contiguous())


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor) -> Tensor:
        from . import kernels

        y, norms = kernels.logprobs_forward(logits, ids)
        ctx.save_for_backward(logits, ids, norms)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        from . import kernels

        return kernels.logprobs_backward(dy.contiguous(), *ctx.saved_tensors), None
