"""Checks of the arguments of the mHC ops. Each raises a `ValueError` that names the argument."""

import math

from torch import Tensor

from ..runtime.backend import expect_floats
from .types import MHCSettings, MHCWeights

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
