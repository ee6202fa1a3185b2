"""The kernels as autograd functions.

A pair is a token with one of its experts, and rows are the pairs sorted by expert. The routing weight is applied to
the hidden row, so no product after that needs it. Of the rows, only gate and up and the adapters' middles are saved.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import moe_combine, moe_gate_up, moe_scatter, moe_shrink
from .kernels_backward import moe_gate_up_backward, moe_weight_backward
from .kernels_route import moe_choose, moe_choose_backward, moe_sort


class Adapter(NamedTuple):
    a: Any  # a and b are None without an adapter
    b: Any
    keep: Tensor | None
    scales: Tensor | None
    scale: float


class Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, given: Tensor | None, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        weights, ids = moe_choose(logits, given, k, normalize)
        ctx.save_for_backward(logits, ids)
        ctx.normalize = normalize
        ctx.set_materialize_grads(False)
        return weights, ids

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dweights: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if dweights is None:
            return (None,) * 4
        return moe_choose_backward(*ctx.saved_tensors, dweights.contiguous(), ctx.normalize), None, None, None


def forward(tensors: Sequence[Tensor], adapters: Sequence[Any], saving: bool) -> tuple[Tensor, tuple[Any, ...]]:
    """The result, and what the backward pass needs beside the inputs."""
    x, gate_up, down, ids, weights = tensors
    first, second, k = Adapter(*adapters[:5]), Adapter(*adapters[5:]), int(ids.shape[1])
    groups = (*moe_sort(ids, down.shape[0]), k)
    z_in = None if first.a is None else moe_shrink(x, *groups, True, first.a, False, *first[2:])
    hidden, *projected = moe_gate_up(x, *groups, gate_up, z_in, first.b, weights, saving)
    z_out = None if second.a is None else moe_shrink(hidden, *groups, False, second.a, False, *second[2:])
    pairs = moe_scatter(hidden, *groups, down, z_out, second.b, None, False)
    del hidden
    return moe_combine(pairs, None, ids, down.shape[0])[0], (*groups[:2], z_in, z_out, *projected)


class Experts(torch.autograd.Function):
    """Takes x, gate_up, down, the ids and the weights, then the fields of an `Adapter` for each weight."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y, kept = forward(inputs[:5], inputs[5:], True)
        ctx.save_for_backward(*inputs[:9], *inputs[10:14], *kept)
        ctx.scales = inputs[9], inputs[14]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, down, ids, weights, *saved = ctx.saved_tensors
        first, second = Adapter._make((*saved[:4], ctx.scales[0])), Adapter._make((*saved[4:8], ctx.scales[1]))
        order, offsets, z_in, z_out, projected = saved[8:]
        needs, groups, dy = ctx.needs_input_grad, (order, offsets, int(ids.shape[1])), dy.contiguous()
        grads: list[Tensor | None] = [None] * len(needs)

        def outer(at: int, like: Tensor, left: Tensor, right: Any, gather: bool, keep: Any, transpose: bool) -> None:
            if needs[at]:
                grads[at] = moe_weight_backward(left, right, *groups, gather, keep, transpose, like.dtype)

        dz = None if z_out is None else moe_shrink(dy, *groups, True, second.b, True, None, *second[3:])
        dprojected, shares, *hidden = moe_gate_up_backward(
            dy, *groups, down, dz, second.a, second.keep, projected, weights, needs[2] or needs[10]
        )
        if hidden:
            outer(2, down, dy, hidden[0], True, None, False)
            outer(10, second.a, hidden[0], dz, False, second.keep, True)
        del hidden
        outer(11, second.b, dy, z_out, True, None, False)

        dz = None if z_in is None else moe_shrink(dprojected, *groups, False, first.b, True, None, *first[3:])
        outer(1, gate_up, x, dprojected, True, None, True)
        outer(5, first.a, x, dz, True, first.keep, True)
        outer(6, first.b, dprojected, z_in, False, None, False)
        pairs = moe_scatter(dprojected, *groups, gate_up, dz, first.a, first.keep, True) if needs[0] else None
        del dprojected
        if needs[0] or needs[4]:
            sums = moe_combine(pairs, shares if needs[4] else None, ids, down.shape[0])
            grads[0], grads[4] = sums[0] if needs[0] else None, sums[-1] if needs[4] else None
        return tuple(grads)
