"""The kernels as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels_route import moe_choose, moe_choose_backward
from .passes import A_IN, A_OUT, DIFFERENTIABLE, moe_backward, moe_forward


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


class Experts(torch.autograd.Function):
    """Takes the arguments of `moe_forward`, but for the last."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y, order, offsets, projected, *middles = moe_forward(*inputs, True)
        z_in, z_out = None if inputs[A_IN] is None else middles[0], None if inputs[A_OUT] is None else middles[-1]
        ctx.save_for_backward(*inputs[:9], *inputs[10:14], order, offsets, projected, z_in, z_out)
        ctx.scales = inputs[9], inputs[14]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, (scale_in, scale_out), needs = ctx.saved_tensors, ctx.scales, ctx.needs_input_grad
        wanted = sum([needs[place] << place for place in DIFFERENTIABLE])
        grads = moe_backward(*saved[:9], scale_in, *saved[9:13], scale_out, *saved[13:], dy.contiguous(), wanted)
        remaining = iter(grads)
        return tuple([next(remaining) if need else None for need in needs])
