"""The mHC kernels as autograd functions: one for each of the three ops, and one for each half in `fused.py`.

All tensors are contiguous. The streams x and `out` are `[T, n, C]`, the sublayer's input `x_in` and its output `update`
are `[T, C]`, `h_pre` and `h_post` are `[T, n]`, and `h_res` is `[T, n, n]`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .arguments import MHCSettings
from .kernels import mhc_post, mhc_post_project, mhc_pre, mhc_project
from .kernels_backward import (
    mhc_h_pre_backward,
    mhc_post_backward,
    mhc_post_streams_backward,
    mhc_pre_streams_backward,
    mhc_streams_backward,
    mhc_weights_backward,
)
from .kernels_sinkhorn import mhc_coefficients, mhc_coefficients_backward


class MHCCoeffsFunction(torch.autograd.Function):
    """Computes `h_pre`, `h_post` and `h_res` from the streams."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        phi: Tensor,
        b: Tensor,
        alpha_pre: Tensor,
        alpha_post: Tensor,
        alpha_res: Tensor,
        settings: MHCSettings,
        exact: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        sums = mhc_project(x, phi, exact)
        with_x_in = False
        mix, h_pre, h_post, h_res = mhc_coefficients(x, sums, b, alpha_pre, alpha_post, alpha_res, with_x_in, *settings)
        ctx.save_for_backward(x, mix, phi, b, alpha_pre, alpha_post, alpha_res)
        ctx.settings = settings
        return h_pre, h_post, h_res

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_h_pre: Tensor, grad_h_post: Tensor, grad_h_res: Tensor) -> tuple[Tensor | None, ...]:
        x, mix, phi, b, alpha_pre, alpha_post, alpha_res = ctx.saved_tensors
        grads = _streams_and_weights_backward(
            ctx,
            x,
            mix,
            weights=(phi, b, alpha_pre, alpha_post, alpha_res),
            grad_h_pre=grad_h_pre.contiguous(),
            grad_h_post=grad_h_post.contiguous(),
            grad_h_res=grad_h_res.contiguous(),
        )
        return *grads, None, None


class MHCPreFunction(torch.autograd.Function):
    """Sums the streams, weighted by `h_pre`, into the sublayer's input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, h_pre: Tensor) -> Tensor:
        ctx.save_for_backward(x, h_pre)
        return mhc_pre(x, h_pre)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x_in: Tensor) -> tuple[Tensor, Tensor | None]:
        x, h_pre = ctx.saved_tensors
        _, needs_grad_h_pre = ctx.needs_input_grad
        grad_x_in = grad_x_in.contiguous()
        grad_x = mhc_pre_streams_backward(x, grad_x_in, h_pre)
        grad_h_pre = mhc_h_pre_backward(grad_x_in, x) if needs_grad_h_pre else None
        return grad_x, grad_h_pre


class MHCPostResFunction(torch.autograd.Function):
    """Mixes the streams by `h_res`, and adds the sublayer's output to them, weighted by `h_post`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
        ctx.save_for_backward(x, update, h_post, h_res)
        return mhc_post(x, update, h_post, h_res)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, update, h_post, h_res = ctx.saved_tensors
        grad_out = grad_out.contiguous()
        grad_update, grad_h_post, grad_h_res = mhc_post_backward(grad_out, x, update, h_post)
        grad_x = mhc_post_streams_backward(x, grad_out, h_res)
        return grad_x, grad_update, grad_h_post, grad_h_res


class MHCEnterFunction(torch.autograd.Function):
    """Computes the sublayer's input, `h_post` and `h_res`, and carries x through as a fourth result.

    The carried x may go to a deferred `MHCLeaveFunction` and nowhere else. In place of x's gradient, that function
    hands back the gradient of its own output, and `h_res` is applied to it here. One kernel can then form the whole
    gradient of x, where autograd would store three tensors of that size and add them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        phi: Tensor,
        b: Tensor,
        alpha_pre: Tensor,
        alpha_post: Tensor,
        alpha_res: Tensor,
        sums: Tensor | None,
        settings: MHCSettings,
        exact: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if sums is None:
            sums = mhc_project(x, phi, exact)
        with_x_in = True
        mix, h_pre, h_post, h_res, x_in = mhc_coefficients(
            x, sums, b, alpha_pre, alpha_post, alpha_res, with_x_in, *settings
        )
        ctx.save_for_backward(x, mix, phi, b, alpha_pre, alpha_post, alpha_res, h_pre, h_res)
        ctx.settings = settings
        return x_in, h_post, h_res, x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_x_in: Tensor, grad_h_post: Tensor, grad_h_res: Tensor, grad_out: Tensor
    ) -> tuple[Tensor | None, ...]:
        x, mix, phi, b, alpha_pre, alpha_post, alpha_res, h_pre, h_res = ctx.saved_tensors
        grad_x_in = grad_x_in.contiguous()
        grads = _streams_and_weights_backward(
            ctx,
            x,
            mix,
            weights=(phi, b, alpha_pre, alpha_post, alpha_res),
            grad_h_post=grad_h_post.contiguous(),
            grad_h_res=grad_h_res.contiguous(),
            grad_out=grad_out.contiguous(),
            h_res=h_res,
            grad_h_pre=mhc_h_pre_backward(grad_x_in, x),
            grad_x_in=grad_x_in,
            h_pre=h_pre,
        )
        return *grads, None, None, None


class MHCLeaveFunction(torch.autograd.Function):
    """Computes the new streams and, given the next connection's phi, the sums of `mhc_project` for them.

    With `deferred`, x must be the one that an `MHCEnterFunction` carried, which finishes its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        h_post: Tensor,
        h_res: Tensor,
        next_phi: Tensor | None,
        deferred: bool,
        exact: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(x, update, h_post, h_res)
        ctx.deferred = deferred
        if next_phi is None:
            return mhc_post(x, update, h_post, h_res), None
        out, sums = mhc_post_project(x, update, h_post, h_res, next_phi, exact)
        ctx.mark_non_differentiable(sums)
        return out, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_sums: Tensor | None) -> tuple[Tensor | None, ...]:
        x, update, h_post, h_res = ctx.saved_tensors
        grad_out = grad_out.contiguous()
        grad_update, grad_h_post, grad_h_res = mhc_post_backward(grad_out, x, update, h_post)
        grad_x = grad_out if ctx.deferred else mhc_post_streams_backward(x, grad_out, h_res)
        return grad_x, grad_update, grad_h_post, grad_h_res, None, None, None


def _streams_and_weights_backward(
    ctx: Any,
    x: Tensor,
    mix: Tensor,
    *,
    weights: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    grad_h_pre: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor,
    grad_x_in: Tensor | None = None,
    h_pre: Tensor | None = None,
    grad_out: Tensor | None = None,
    h_res: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, phi, b and the three alphas, which must be the first six inputs of `ctx`'s function.

    x gets the gradient that comes through the coefficients. Given `grad_x_in` and `h_pre`, it also gets the one through
    the sublayer's input, and given `grad_out` and `h_res`, the one through the residual mix.
    """
    phi, b, alpha_pre, alpha_post, alpha_res = weights
    _, needs_phi, needs_b, needs_alpha_pre, needs_alpha_post, needs_alpha_res, *_ = ctx.needs_input_grad
    settings = ctx.settings
    grad_projection, rms_factor, bias_partials = mhc_coefficients_backward(
        x,
        mix,
        phi,
        b,
        alpha_pre,
        alpha_post,
        alpha_res,
        grad_h_pre,
        grad_h_post,
        grad_h_res,
        settings.tmax,
        settings.sinkhorn_eps,
        settings.post_mult,
        settings.transpose,
    )
    grad_x, *optional_partials = mhc_streams_backward(
        x, grad_x_in, h_pre, grad_out, h_res, phi, grad_projection, rms_factor, needs_phi
    )
    if not (needs_phi or needs_b or needs_alpha_pre or needs_alpha_post or needs_alpha_res):
        return grad_x, None, None, None, None, None

    phi_partials = optional_partials[0] if needs_phi else None
    grad_b, grad_alpha_pre, grad_alpha_post, grad_alpha_res, *optional_grad_phi = mhc_weights_backward(
        bias_partials, phi_partials, phi, b, alpha_pre, alpha_post, alpha_res
    )
    grad_phi = optional_grad_phi[0] if needs_phi else None
    return grad_x, grad_phi, grad_b, grad_alpha_pre, grad_alpha_post, grad_alpha_res
