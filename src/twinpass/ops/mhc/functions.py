"""The kernels as autograd functions, on contiguous `[T, n, C]` streams."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels, kernels_backward
from .types import MHCSettings


class Coefficients(torch.autograd.Function):
    """`h_pre`, `h_post` and `h_res`. With `collapse`: the sublayer's input, `h_post`, `h_res`, and x to carry on.

    The carried x may go to a `deferred` `Post` and nowhere else. That hands back the gradient of its output in place of
    x's, and it is mixed here, in the one pass that forms the whole gradient of x.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor,
        sums: Tensor | None, settings: MHCSettings, collapse: bool, exact: bool,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        vectors = b, alpha_pre, alpha_post, alpha_res
        sums = kernels.mhc_project(x, phi, exact) if sums is None else sums
        mix, h_pre, h_post, h_res, *x_in = kernels.mhc_coefficients(x, sums, *vectors, collapse, *settings)
        ctx.save_for_backward(x, mix, phi, *vectors, *((h_pre, h_res) if collapse else ()))
        ctx.settings, ctx.collapse = settings, collapse
        return (x_in[0], h_post, h_res, x.view_as(x)) if collapse else (h_pre, h_post, h_res)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, settings = ctx.saved_tensors, ctx.settings
        dfirst, dpost, dres, *dout = [gradient.contiguous() for gradient in gradients]
        x, phi, needs = saved[0], saved[2], ctx.needs_input_grad
        dpre = kernels_backward.mhc_pre_backward(dfirst, x) if ctx.collapse else dfirst
        draw, shrink, shares = kernels_backward.mhc_coefficients_backward(
            *saved[:7], dpre, dpost, dres, settings.tmax, settings.sinkhorn_eps, settings.post_mult, settings.transpose
        )
        branches = (dfirst, saved[7], dout[0], saved[8]) if ctx.collapse else (None,) * 4
        dx, *phi_shares = kernels_backward.mhc_streams_backward(x, *branches, phi, draw, shrink, needs[1])
        if not any(needs[1:6]):
            return dx, *(None,) * 9
        dgates = kernels_backward.mhc_gates_backward(shares, phi_shares[0] if needs[1] else None, *saved[2:7])
        return dx, dgates[4] if needs[1] else None, *dgates[:4], *(None,) * 4


class Pre(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, h_pre: Tensor) -> Tensor:
        ctx.save_for_backward(x, h_pre)
        return kernels.mhc_pre(x, h_pre)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, din: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, h_pre), din = ctx.saved_tensors, din.contiguous()
        dx = kernels_backward.mhc_streams_backward(x, din, h_pre, None, None, None, None, None, False)[0]
        return dx, kernels_backward.mhc_pre_backward(din, x) if ctx.needs_input_grad[1] else None


class Post(torch.autograd.Function):
    """The new streams. Given the next connection's phi, also the sums that its `Coefficients` would start with."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, h_post: Tensor, h_res: Tensor, phi: Tensor | None, deferred: bool,
        exact: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ctx.save_for_backward(x, update, h_post, h_res)
        ctx.deferred = deferred
        if phi is None:
            return kernels.mhc_post(x, update, h_post, h_res), None
        out, sums = kernels.mhc_post_project(x, update, h_post, h_res, phi, exact)
        ctx.mark_non_differentiable(sums)
        return out, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, update, h_post, h_res), dout = ctx.saved_tensors, dout.contiguous()
        gradients = kernels_backward.mhc_post_backward(dout, x, update, h_post)
        if not ctx.deferred:
            dout = kernels_backward.mhc_streams_backward(x, None, None, dout, h_res, None, None, None, False)[0]
        return dout, *gradients, None, None, None
