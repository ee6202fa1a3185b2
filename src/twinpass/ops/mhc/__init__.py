"""Manifold-constrained hyper-connections (arXiv 2512.24880). A token has n residual streams `x[..., n, C]`."""

from torch import Tensor

from ..runtime.backend import EXACT, expect_floats, use_triton
from . import reference
from .checks import check_gates, check_settings, check_streams
from .layout import flatten_tokens, for_kernels
from .types import MHCSettings, MHCWeights


def mhc_coeffs(
    x: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor, *, tmax: int = 20,
    rms_eps: float = 1e-6, pre_eps: float = 0.0, sinkhorn_eps: float = 1e-6, post_mult: float = 2.0,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return `h_pre[..., n]`, `h_post[..., n]` and the doubly stochastic `h_res[..., n, n]`, in at least fp32.

    With `M = n * n + 2 * n`, phi is `[n * C, M]` and b is `[M]`, in any floating dtypes. Differentiable.
    """
    gates = MHCWeights(phi, b, alpha_pre, alpha_post, alpha_res)
    settings = check_settings(MHCSettings(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult))
    check_gates(x, gates)
    if not use_triton(backend, x):
        return reference.coeffs(x, gates, settings)
    from .functions import Coefficients

    h_pre, h_post, h_res = Coefficients.apply(
        flatten_tokens(x, 2), *for_kernels(gates), None, settings, False, backend == EXACT
    )
    return h_pre.view(x.shape[:-1]), h_post.view(x.shape[:-1]), h_res.view(*x.shape[:-1], x.shape[-2])


def mhc_pre(x: Tensor, h_pre: Tensor, *, backend: str = "auto") -> Tensor:
    """The sublayer's input `[..., C]`: `sum_i h_pre[i] * x[i]`, in x's dtype. Differentiable."""
    check_streams(x)
    expect_floats("h_pre", h_pre, x.shape[:-1], x)
    if not use_triton(backend, x):
        return reference.pre(x, h_pre)
    from .functions import Pre

    return Pre.apply(flatten_tokens(x, 2), flatten_tokens(h_pre, 1)).view(*x.shape[:-2], x.shape[-1])


def mhc_post_res(
    x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor, *, transpose: bool = False, backend: str = "auto"
) -> Tensor:
    """The new streams: `out[o] = sum_i h_res[o, i] * x[i] + h_post[o] * f_out`, in x's dtype. Differentiable.

    With `transpose`, `h_res[i, o]` is applied instead, as in DeepSeek-V4.
    """
    check_streams(x)
    expect_floats("f_out", f_out, (*x.shape[:-2], x.shape[-1]), x)
    expect_floats("h_post", h_post, x.shape[:-1], x)
    expect_floats("h_res", h_res, (*x.shape[:-1], x.shape[-2]), x)
    h_res = h_res.mT if transpose else h_res
    if not use_triton(backend, x):
        return reference.post_res(x, f_out, h_post, h_res)
    from .functions import Post

    return Post.apply(
        flatten_tokens(x, 2),
        flatten_tokens(f_out, 1),
        flatten_tokens(h_post, 1),
        flatten_tokens(h_res, 2),
        None,
        False,
        False,
    )[0].view(x.shape)
