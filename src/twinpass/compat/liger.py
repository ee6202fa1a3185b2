"""Liger-Kernel's mHC functions and module, on twinpass's ops. They also run on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..layers import MHC

__all__ = [
    "LigerMHC",
    "liger_mhc_apply",
    "liger_mhc_coeffs",
    "liger_mhc_forward",
    "liger_mhc_post_res",
    "liger_mhc_pre",
]


def liger_mhc_coeffs(
    x: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor, *,
    allow_fp32: bool = False, tmax: int = 20, rms_eps: float = 1e-6, pre_eps: float = 0.0, sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    _check_dtype(x, allow_fp32)
    return ops.mhc_coeffs(
        x, phi, b, alpha_pre, alpha_post, alpha_res, tmax=int(tmax), rms_eps=float(rms_eps), pre_eps=float(pre_eps),
        sinkhorn_eps=float(sinkhorn_eps), post_mult=float(post_mult),
    )  # fmt: skip


def liger_mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    return ops.mhc_pre(x, h_pre)


def liger_mhc_post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    return ops.mhc_post_res(x, f_out, h_post, h_res)


def liger_mhc_apply(
    x: Tensor, f_out: Tensor, h_pre: Tensor, h_post: Tensor, h_res: Tensor, *, return_x_in: bool = False
) -> Any:
    out = ops.mhc_post_res(x, f_out, h_post, h_res)
    return (out, ops.mhc_pre(x, h_pre)) if return_x_in else out


def liger_mhc_forward(
    x: Tensor, layer: Callable[[Tensor], Tensor], phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor,
    alpha_res: Tensor, *, allow_fp32: bool = False, tmax: int = 20, rms_eps: float = 1e-6, pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6, post_mult: float = 2.0, return_coeffs: bool = False,
) -> Any:  # fmt: skip
    h_pre, h_post, h_res = coefficients = liger_mhc_coeffs(
        x, phi, b, alpha_pre, alpha_post, alpha_res, allow_fp32=allow_fp32, tmax=tmax, rms_eps=rms_eps, pre_eps=pre_eps,
        sinkhorn_eps=sinkhorn_eps, post_mult=post_mult,
    )  # fmt: skip
    out = ops.mhc_post_res(x, layer(_in_dtype_of(layer, ops.mhc_pre(x, h_pre))), h_post, h_res)
    return (out, coefficients) if return_coeffs else out


class LigerMHC(MHC):
    """With Liger's initial values, and its cast of the layer's input to the dtype of the layer's weights."""

    def __init__(
        self, layer: nn.Module, *, hc: int, c: int, tmax: int = 20, rms_eps: float = 1e-6, pre_eps: float = 0.0,
        sinkhorn_eps: float = 1e-6, post_mult: float = 2.0, phi_dtype: torch.dtype = torch.float16,
        allow_fp32: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            layer, hc=int(hc), c=int(c), tmax=int(tmax), rms_eps=rms_eps, pre_eps=pre_eps, sinkhorn_eps=sinkhorn_eps,
            post_mult=post_mult, phi_dtype=phi_dtype,
        )  # fmt: skip
        self.allow_fp32 = bool(allow_fp32)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.phi.normal_().mul_(0.02)
        self.b.zero_()
        for alpha in self.gates[2:]:
            alpha.fill_(1)

    def _sublayer(self, x_in: Tensor, *args: Any, **kwargs: Any) -> Any:
        _check_dtype(x_in, self.allow_fp32)
        return self.layer(_in_dtype_of(self.layer, x_in), *args, **kwargs)


def _check_dtype(x: Tensor, allow_fp32: bool) -> None:
    if x.dtype == torch.float32 and not allow_fp32:
        raise AssertionError("x is float32; use bfloat16 or float16, or pass allow_fp32=True")  # as Liger does


def _in_dtype_of(layer: Any, x: Tensor) -> Tensor:
    weights = list(layer.parameters()) if isinstance(layer, nn.Module) else []
    return x.to(weights[0].dtype) if weights else x
