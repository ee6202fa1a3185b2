"""Liger-Kernel's mHC functions and module, on twinpass's ops. Unlike Liger's, they also run on the CPU.

The names, arguments and defaults are Liger's. In the shapes, `hc` is the number of residual streams and `c` the width
of each. `twinpass.ops.mhc_coeffs` describes the weights and the settings.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..layers import MHC
from ..layers.quantized import all_weights

__all__ = [
    "LigerMHC",
    "liger_mhc_apply",
    "liger_mhc_coeffs",
    "liger_mhc_forward",
    "liger_mhc_post_res",
    "liger_mhc_pre",
]


def liger_mhc_coeffs(
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `h_pre [..., hc]`, `h_post [..., hc]` and `h_res [..., hc, hc]` for the streams `x [..., hc, c]`."""
    _check_dtype(x, allow_fp32)
    return ops.mhc_coeffs(
        x,
        phi,
        b,
        alpha_pre=alpha_pre,
        alpha_post=alpha_post,
        alpha_res=alpha_res,
        tmax=int(tmax),
        rms_eps=float(rms_eps),
        pre_eps=float(pre_eps),
        sinkhorn_eps=float(sinkhorn_eps),
        post_mult=float(post_mult),
    )


def liger_mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    """Return a layer's input `[..., c]`: the sum of the streams `x [..., hc, c]`, weighted by `h_pre [..., hc]`."""
    return ops.mhc_pre(x, h_pre)


def liger_mhc_post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    """Return the next streams `[..., hc, c]`: `x` mixed by `h_res`, plus `f_out [..., c]` weighted by `h_post`."""
    return ops.mhc_post_res(x, f_out, h_post, h_res)


def liger_mhc_apply(
    x: Tensor, f_out: Tensor, h_pre: Tensor, h_post: Tensor, h_res: Tensor, *, return_x_in: bool = False
) -> Any:
    """Return the next streams `[..., hc, c]`, or with `return_x_in` a pair of them and the layer's input `[..., c]`."""
    x_out = ops.mhc_post_res(x, f_out, h_post, h_res)
    if return_x_in:
        return x_out, ops.mhc_pre(x, h_pre)
    return x_out


def liger_mhc_forward(
    x: Tensor,
    layer: Callable[[Tensor], Tensor],
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    return_coeffs: bool = False,
) -> Any:
    """Run `layer`, a map of `[..., c]`, inside a hyper-connection, and return the next streams `[..., hc, c]`.

    With `return_coeffs` the result is a pair of the streams and `(h_pre, h_post, h_res)`.
    """
    coefficients = liger_mhc_coeffs(
        x,
        phi,
        b,
        alpha_pre=alpha_pre,
        alpha_post=alpha_post,
        alpha_res=alpha_res,
        allow_fp32=allow_fp32,
        tmax=tmax,
        rms_eps=rms_eps,
        pre_eps=pre_eps,
        sinkhorn_eps=sinkhorn_eps,
        post_mult=post_mult,
    )
    h_pre, h_post, h_res = coefficients
    x_in = ops.mhc_pre(x, h_pre)
    f_out = layer(_cast_for_layer(x_in, layer))
    x_out = ops.mhc_post_res(x, f_out, h_post, h_res)
    if return_coeffs:
        return x_out, coefficients
    return x_out


class LigerMHC(MHC):
    """`twinpass.layers.MHC` with Liger's initial values, and its cast of the layer's input to the layer's dtype."""

    def __init__(
        self,
        layer: nn.Module,
        *,
        hc: int,
        c: int,
        tmax: int = 20,
        rms_eps: float = 1e-6,
        pre_eps: float = 0.0,
        sinkhorn_eps: float = 1e-6,
        post_mult: float = 2.0,
        phi_dtype: torch.dtype = torch.float16,
        allow_fp32: bool = False,
    ) -> None:
        super().__init__(
            layer,
            hc=int(hc),
            c=int(c),
            tmax=int(tmax),
            rms_eps=rms_eps,
            pre_eps=pre_eps,
            sinkhorn_eps=sinkhorn_eps,
            post_mult=post_mult,
            phi_dtype=phi_dtype,
        )
        self.allow_fp32 = bool(allow_fp32)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise as Liger does, which unlike `MHC` does not start as a plain residual connection."""
        self.phi.normal_().mul_(0.02)
        self.b.zero_()
        for alpha in (self.alpha_pre, self.alpha_post, self.alpha_res):
            alpha.fill_(1)

    def _sublayer(self, x_in: Tensor, *args: Any, **kwargs: Any) -> Any:
        _check_dtype(x_in, self.allow_fp32)
        return self.layer(_cast_for_layer(x_in, self.layer), *args, **kwargs)


def _check_dtype(x: Tensor, allow_fp32: bool) -> None:
    """Refuse float32 unless it is allowed, with the type of exception that Liger raises."""
    if x.dtype == torch.float32 and not allow_fp32:
        raise AssertionError("x is float32; use bfloat16 or float16, or pass allow_fp32=True")


def _cast_for_layer(x: Tensor, layer: Any) -> Tensor:
    """Return `x` in the dtype of the layer's first weight, or unchanged if the layer has none."""
    weights = all_weights(layer) if isinstance(layer, nn.Module) else []
    return x.to(weights[0].dtype) if weights else x
