"""Element-wise activations: the gated ones and the squared ReLU of feed-forward layers, and the soft cap of logits.

This is the smallest complete op, so copy it to start a new one. Each file has one job:

- `__init__.py` checks the arguments and chooses between the twin and the kernels.
- `reference.py` has the twin, in plain PyTorch. It defines the right answer, and it is the CPU's back end.
- `kernels.py` has the Triton kernels, and the launchers that allocate their outputs.
- `functions.py` joins a forward and a backward launcher into an autograd function.
- `cases.py` has the inputs on which the kernels are checked and compiled.

`kernels` and `functions` import Triton, so they are imported only once it is chosen. The twin works without it.
"""

import math

from torch import Tensor

from ..runtime.backend import expect, needs_grad, use_triton
from . import reference


def swiglu(gate: Tensor, up: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `silu(gate) * up`, where all three are `[..., I]` and have one dtype. It is differentiable.

    `gate` and `up` may be the halves of one `[T, 2 * I]` tensor, which are then read without a copy.
    """
    return gated_activation(gate, up, "silu", backend=backend)


def gated_activation(gate: Tensor, up: Tensor, activation: str, *, backend: str = "auto") -> Tensor:
    """Return `activation(gate) * up`, for tensors like those of `swiglu`. It is differentiable.

    The activation is `"silu"`, which gives SwiGLU, or `"gelu_tanh"`, which gives Gemma's GeGLU.
    """
    check_activation(activation)
    expect("up", up, gate.shape, gate, gate.dtype)
    if not use_triton(backend, gate):
        return reference.gated_activation(gate, up, activation)
    from . import functions, kernels

    gate_rows = _as_rows(gate)
    up_rows = _as_rows(up)
    if needs_grad(gate, up):
        output = functions.GatedActivationFunction.apply(gate_rows, up_rows, activation)
    else:  # An autograd function costs the host time even when it has nothing to record.
        output = kernels.gated_activation_forward(gate_rows, up_rows, activation)
    return output.view(gate.shape)


def squared_relu(x: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `relu(x) ** 2`, in the shape and dtype of x. It is differentiable."""
    if not use_triton(backend, x):
        return reference.squared_relu(x)
    from . import functions, kernels

    if needs_grad(x):
        return functions.SquaredReLUFunction.apply(x.contiguous())
    return kernels.squared_relu_forward(x.contiguous())


def soft_cap(x: Tensor, cap: float, *, backend: str = "auto") -> Tensor:
    """Return `cap * tanh(x / cap)`, in the shape and dtype of x. It is differentiable."""
    check_soft_cap(cap)
    if not x.is_floating_point():
        raise ValueError(f"x must be floats, not {x.dtype}")
    if not use_triton(backend, x):
        return reference.soft_cap(x, cap)
    from . import functions, kernels

    if needs_grad(x):
        return functions.SoftCapFunction.apply(x.contiguous(), float(cap))
    return kernels.soft_cap_forward(x.contiguous(), float(cap))


def check_activation(activation: str) -> None:
    """Raise unless a gate can go through the activation of this name."""
    if activation not in reference.GATE_ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(reference.GATE_ACTIVATIONS)}, not {activation!r}")


def check_soft_cap(cap: float) -> None:
    """Raise unless this number can be a soft cap."""
    if not 0 < cap < math.inf:
        raise ValueError(f"a soft cap must be a positive finite number, not {cap}")


def _as_rows(x: Tensor) -> Tensor:
    """Return `x[..., I]` as `[T, I]`, in which each row is contiguous. There may be gaps between the rows."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()
