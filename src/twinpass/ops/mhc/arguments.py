"""The arguments of the mHC ops: their types, their checks, and the form in which the kernels take them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.backend import expect_floats


class MHCWeights(NamedTuple):
    """The learned weights of a hyper-connection between n streams of width C.

    A token has `M = n * (n + 2)` coefficients, in this order: n of `h_pre`, n of `h_post` and `n * n` of `h_res`.
    Their logits are `alpha * mix + b`, where `mix` is the token's RMS-normalised streams, flattened, times phi.
    """

    phi: Tensor  # [n * C, M]
    b: Tensor  # [M]
    alpha_pre: Tensor  # each alpha is [] or [1]
    alpha_post: Tensor
    alpha_res: Tensor


class MHCSettings(NamedTuple):
    """The constants with which a hyper-connection turns logits into coefficients."""

    tmax: int = 20  # the number of Sinkhorn's iterations
    rms_eps: float = 1e-6  # added to the mean square of the streams
    pre_eps: float = 0.0  # added to `h_pre`
    sinkhorn_eps: float = 1e-6  # added to the matrix that the iteration starts from, and to each sum it divides by
    post_mult: float = 2.0  # multiplies `h_post`
    transpose: bool = False  # `h_res` comes transposed, ready to be applied as `h_res[o, i]`


MAX_STREAMS = 16


def check_settings(settings: MHCSettings) -> MHCSettings:
    """Check the settings, and return them as the plain Python numbers that a kernel takes."""
    tmax = settings.tmax
    is_integer = hasattr(type(tmax), "__index__") and not isinstance(tmax, bool)
    if not is_integer or tmax < 1:
        raise ValueError(f"tmax must be an integer of at least 1, not {tmax!r}")
    return MHCSettings(
        tmax=int(tmax),
        rms_eps=_non_negative_float("rms_eps", settings.rms_eps),
        pre_eps=_non_negative_float("pre_eps", settings.pre_eps),
        sinkhorn_eps=_non_negative_float("sinkhorn_eps", settings.sinkhorn_eps),
        post_mult=_non_negative_float("post_mult", settings.post_mult),
        transpose=bool(settings.transpose),
    )


def check_streams(x: Tensor) -> None:
    """Check that x is a floating tensor `[..., n, C]` with a number of streams that the kernels support."""
    if x.ndim < 2 or not 1 <= x.shape[-2] <= MAX_STREAMS or x.shape[-1] < 1:
        raise ValueError(f"x must be [..., n, C] with n from 1 to {MAX_STREAMS} and C at least 1, not {list(x.shape)}")
    expect_floats("x", x, x.shape, x)


def check_gates(x: Tensor, gates: MHCWeights) -> None:
    """Check the streams `x[..., n, C]`, and that the connection's weights fit them."""
    check_streams(x)
    n, width = x.shape[-2:]
    coefficient_count = n * (n + 2)
    expect_floats("phi", gates.phi, (n * width, coefficient_count), x)
    expect_floats("b", gates.b, (coefficient_count,), x)
    _check_alpha("alpha_pre", gates.alpha_pre, x)
    _check_alpha("alpha_post", gates.alpha_post, x)
    _check_alpha("alpha_res", gates.alpha_res, x)


def _check_alpha(name: str, alpha: Tensor, x: Tensor) -> None:
    """Check that an alpha is a scalar tensor. It may also be `[1]`, since FSDP cannot shard scalars."""
    is_vector = isinstance(alpha, Tensor) and alpha.shape == (1,)
    expect_floats(name, alpha, (1,) if is_vector else (), x)


def _non_negative_float(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)


def flatten_tokens(tensor: Tensor, kept: int) -> Tensor:
    """Return the tensor contiguous, with all but its last `kept` dimensions merged into one of tokens."""
    if tensor.ndim != kept + 1:
        tensor = tensor.reshape(-1, *tensor.shape[-kept:])
    return tensor.contiguous()


def gates_for_kernels(gates: MHCWeights) -> MHCWeights:
    """Return the weights contiguous, and in dtypes that the kernels can read."""
    phi, b, alpha_pre, alpha_post, alpha_res = gates
    if phi.dtype == torch.float64:
        phi = phi.to(torch.float32)
    if alpha_pre.dtype != alpha_post.dtype:  # a kernel selects between their pointers, which must be of one type
        alpha_pre = alpha_pre.to(torch.float32)
        alpha_post = alpha_post.to(torch.float32)
    return MHCWeights(phi.contiguous(), b.contiguous(), alpha_pre, alpha_post, alpha_res)
