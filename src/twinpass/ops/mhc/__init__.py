"""Manifold-constrained hyper-connections, mHC (arXiv 2512.24880), which widen the residual stream to n streams.

A token has the streams `x[..., n, C]`. From them `mhc_coeffs` computes three sets of coefficients. `mhc_pre` uses
`h_pre` to sum the streams into a sublayer's input. `mhc_post_res` uses `h_res` to mix the streams with each other, and
`h_post` to add the sublayer's output to them. `fused.py` does all three with fewer passes over the streams.
"""

from torch import Tensor

from ..runtime.backend import EXACT, expect_floats, use_triton
from . import reference
from .arguments import (
    MHCSettings,
    MHCWeights,
    check_gates,
    check_settings,
    check_streams,
    flatten_tokens,
    gates_for_kernels,
)


def mhc_coeffs(
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `h_pre[..., n]`, `h_post[..., n]` and the doubly stochastic `h_res[..., n, n]`, in at least fp32.

    x is `[..., n, C]`. With `M = n * n + 2 * n`, phi is `[n * C, M]` and b is `[M]`, in any floating dtypes. Each alpha
    is a scalar tensor. `tmax` counts Sinkhorn's iterations. The op is differentiable.
    """
    gates = MHCWeights(phi, b, alpha_pre, alpha_post, alpha_res)
    settings = check_settings(MHCSettings(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult))
    check_gates(x, gates)
    if not use_triton(backend, x):
        return reference.coeffs(x, gates, settings)
    from .functions import MHCCoeffsFunction

    exact = backend == EXACT
    h_pre, h_post, h_res = MHCCoeffsFunction.apply(flatten_tokens(x, 2), *gates_for_kernels(gates), settings, exact)
    per_stream = x.shape[:-1]
    return h_pre.view(per_stream), h_post.view(per_stream), h_res.view(*per_stream, x.shape[-2])


def mhc_pre(x: Tensor, h_pre: Tensor, *, backend: str = "auto") -> Tensor:
    """Return the sublayer's input `[..., C]`, which is `sum_i h_pre[i] * x[i]`, in x's dtype.

    x is `[..., n, C]` and `h_pre` is `[..., n]`. The op is differentiable.
    """
    check_streams(x)
    expect_floats("h_pre", h_pre, x.shape[:-1], x)
    if not use_triton(backend, x):
        return reference.pre(x, h_pre)
    from .functions import MHCPreFunction

    x_in = MHCPreFunction.apply(flatten_tokens(x, 2), flatten_tokens(h_pre, 1))
    return x_in.view(*x.shape[:-2], x.shape[-1])


def mhc_post_res(
    x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor, *, transpose: bool = False, backend: str = "auto"
) -> Tensor:
    """Return the new streams, `out[o] = sum_i h_res[o, i] * x[i] + h_post[o] * f_out`, in x's shape and dtype.

    x is `[..., n, C]`, the sublayer's output `f_out` is `[..., C]`, `h_post` is `[..., n]` and `h_res` is
    `[..., n, n]`. With `transpose`, `h_res[i, o]` is applied instead, as in DeepSeek-V4. The op is differentiable.
    """
    check_streams(x)
    expect_floats("f_out", f_out, (*x.shape[:-2], x.shape[-1]), x)
    expect_floats("h_post", h_post, x.shape[:-1], x)
    expect_floats("h_res", h_res, (*x.shape[:-1], x.shape[-2]), x)
    if transpose:
        h_res = h_res.mT
    if not use_triton(backend, x):
        return reference.post_res(x, f_out, h_post, h_res)
    from .functions import MHCPostResFunction

    out = MHCPostResFunction.apply(
        flatten_tokens(x, 2), flatten_tokens(f_out, 1), flatten_tokens(h_post, 1), flatten_tokens(h_res, 2)
    )
    return out.view(x.shape)
