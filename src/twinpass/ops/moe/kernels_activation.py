"""The experts' activation on tiles of gate and up: SwiGLU, or with a LIMIT, what `ClampedSwiglu` describes."""

import triton
import triton.language as tl

from ..activation.kernels import silu_and_mul, silu_and_mul_backward


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return gate and up in fp32, within their limits. NaN stays NaN."""
    gate = tl.minimum(gate.to(tl.float32), LIMIT, propagate_nan=tl.PropagateNan.ALL)
    up = tl.clamp(up.to(tl.float32), -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return gate, up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Return the activation in fp32, for two tiles of one shape."""
    if LIMIT is None:
        activated = silu_and_mul(gate, up)
    else:
        clamped_gate, clamped_up = _clamp(gate, up, LIMIT)
        activated = clamped_gate * tl.sigmoid(ALPHA * clamped_gate) * (clamped_up + 1)
    return activated


@triton.jit
def activate_backward(
    grad_output: tl.tensor, gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation's gradients for the tiles gate and up. `grad_output` and `gate` must be fp32.

    As in `torch.clamp`, a value that equals its limit still gets a gradient.
    """
    if LIMIT is None:
        grad_gate, grad_up = silu_and_mul_backward(grad_output, gate, up)
    else:
        clamped_gate, clamped_up = _clamp(gate, up, LIMIT)
        sigmoid = tl.sigmoid(ALPHA * clamped_gate)
        grad_gate = grad_output * (clamped_up + 1) * sigmoid * (1 + ALPHA * clamped_gate * (1 - sigmoid))
        grad_up = grad_output * clamped_gate * sigmoid
        grad_gate = tl.where(gate > LIMIT, 0.0, grad_gate)
        grad_up = tl.where(tl.abs(up.to(tl.float32)) > LIMIT, 0.0, grad_up)
    return grad_gate, grad_up
