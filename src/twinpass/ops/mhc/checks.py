"""Checks of mHC's arguments."""

import math

from torch import Tensor

from ..runtime.backend import expect_floats
from .types import MHCSettings, MHCWeights

MAX_STREAMS = 16


def check_settings(settings: MHCSettings) -> MHCSettings:
    tmax, *numbers, transpose = settings
    if isinstance(tmax, bool) or not hasattr(type(tmax), "__index__") or tmax < 1:
        raise ValueError(f"tmax must be an integer of at least 1, not {tmax!r}")
    for name, value in zip(MHCSettings._fields[1:5], numbers, strict=True):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    rms_eps, pre_eps, sinkhorn_eps, post_mult = map(float, numbers)
    return MHCSettings(int(tmax), rms_eps, pre_eps, sinkhorn_eps, post_mult, bool(transpose))


def check_streams(x: Tensor) -> None:
    if x.ndim < 2 or not 1 <= x.shape[-2] <= MAX_STREAMS or x.shape[-1] < 1:
        raise ValueError(f"x must be [..., n, C] with n from 1 to {MAX_STREAMS} and C at least 1, not {list(x.shape)}")
    expect_floats("x", x, x.shape, x)


def check_gates(x: Tensor, gates: MHCWeights) -> None:
    check_streams(x)
    n, width = x.shape[-2:]
    expect_floats("phi", gates.phi, (n * width, n * (n + 2)), x)
    expect_floats("b", gates.b, (n * (n + 2),), x)
    for name, alpha in zip(MHCWeights._fields[2:], gates[2:], strict=True):
        expect_floats(name, alpha, (1,) if isinstance(alpha, Tensor) and alpha.shape == (1,) else (), x)
