"""The MoBA kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels, kernels_backward
from .batch import ChunkBatch
from .kernels_route import SortedPicks, sort_picks


class MobaFunction(torch.autograd.Function):
    """Attention for contiguous packed q, k and v `[T, H, D]`, whose `picks[T, H, past]` have been made."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, picks: Tensor, batch: ChunkBatch) -> Tensor:
        sorted_picks = sort_picks(q, picks, batch)
        # Every score's gradient has a term from the result, so rounding that would nearly double their error.
        out, lse = kernels.forward(q, k, v, batch, sorted_picks, out_dtype=torch.float32)
        pick_tables = () if sorted_picks is None else sorted_picks
        ctx.save_for_backward(q, k, v, out, lse, *pick_tables)
        ctx.batch = batch
        return out.to(q.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *pick_tables = ctx.saved_tensors
        sorted_picks = SortedPicks(*pick_tables) if pick_tables else None
        dq, dk, dv = kernels_backward.backward(
            q, k, v, ctx.batch, sorted_picks, out=out, lse=lse, dout=grad_output.contiguous()
        )
        return dq, dk, dv, None, None
