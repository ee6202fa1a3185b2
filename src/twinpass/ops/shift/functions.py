"""The token shift's kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..wkv7.batch import StateBatch
from . import kernels


class TokenShiftFunction(torch.autograd.Function):
    """The token shift of whole sequences, for contiguous `h[T, C]` and mixes `[C]`. It has a result for each mix."""

    @staticmethod
    def forward(ctx: Any, batch: StateBatch, h: Tensor, *mixes: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(batch.firsts, h, *mixes)
        return tuple(kernels.forward(h, mixes, batch, states=None))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        firsts, h, *mixes = ctx.saved_tensors
        dh, dmixes = kernels.backward([grad.contiguous() for grad in grad_outputs], h, mixes, firsts)
        return None, dh, *dmixes
