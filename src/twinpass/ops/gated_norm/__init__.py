"""The gated RMS norm of each head, which follows Gated DeltaNet's recurrence."""

from torch import Tensor

from ..runtime.backend import expect, expect_floats, use_triton
from . import reference


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, backend: str = "auto") -> Tensor:
    """Return `x / sqrt(mean(x * x) + eps) * weight * silu(gate)`, with the mean over a head. It is differentiable.

    x, `gate` and the result are `[T, heads, dim]` in one dtype, and `weight` is `[dim]` in any float dtype.
    """
    if x.ndim != 3 or not x.is_floating_point():
        raise ValueError(f"x must be floats [tokens, heads, head size], not {x.dtype} {list(x.shape)}")
    expect("gate", gate, x.shape, x, x.dtype)
    expect_floats("weight", weight, x.shape[2:], x)
    if not use_triton(backend, x):
        return reference.gated_rms_norm(x, gate, weight, eps)
    from . import functions

    return functions.gated_rms_norm(x, gate, weight, eps)
