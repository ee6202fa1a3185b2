"""The chunked kernels as an autograd function on packed `[T, H, N]` inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.backend import contiguous_or_none
from ..runtime.launch import compilable
from .kernels import find_pairs, scan
from .kernels_backward import gradients


def _states(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count, like.shape[1], like.shape[2], like.shape[2], dtype=torch.float32)


@compilable
def wkv7_forward(
    r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, initial: Tensor | None,
    blocks: Tensor, pieces: Tensor, split: int, sequences: int, saving: bool,
) -> list[Tensor]:  # fmt: skip
    """y and the final states. If `saving`, then the pairs, u and the marks."""
    inputs, y, final = [r, log_w, k, v, a, b], r.new_empty(r.shape), _states(r, sequences)
    pairs = find_pairs(inputs, blocks)
    kept = [r.new_empty(r.shape, dtype=torch.float32), _states(r, blocks.shape[0])] if saving else []
    scan(inputs, pairs, pieces, split, False, initial, final, y, *kept)
    return [y, final, pairs, *kept] if saving else [y, final]


@compilable
def wkv7_backward(
    r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, blocks: Tensor, pieces: Tensor,
    pairs: Tensor, u: Tensor, marks: Tensor, dy: Tensor, dfinal: Tensor | None, split: int, states: int,
) -> list[Tensor]:  # fmt: skip
    """The inputs' gradients, and those of the initial states if there are any `states`."""
    dv, du, dmarks = v.new_empty(v.shape), u.new_empty(u.shape), marks.new_empty(marks.shape)
    dinitial = _states(r, states) if states else None
    scan([r, log_w, k, dy, a, b], pairs, pieces, split, True, dfinal, dinitial, dv, du, dmarks)
    da, dr, db, dk, dw = gradients(log_w, [a, r, du, dy, marks], [b, k, u, v, dmarks], blocks)
    return [dr, dw, dk, dv, da, db] + ([] if dinitial is None else [dinitial])


class Wkv7(torch.autograd.Function):
    """Takes the arguments of `wkv7_forward`, but for the last."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        y, final, *kept = wkv7_forward(*inputs, True)
        ctx.save_for_backward(*inputs[:6], *inputs[7:9], *kept)
        ctx.split, ctx.sequences = inputs[9:]
        ctx.set_materialize_grads(False)
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, states = ctx.saved_tensors, ctx.sequences if ctx.needs_input_grad[6] else 0
        dy = torch.zeros_like(saved[0]) if dy is None else dy.contiguous()
        grads = wkv7_backward(*saved, dy, contiguous_or_none(dfinal), ctx.split, states)
        return *grads, *(None,) * (11 - len(grads))
