"""The activations of feed-forward layers: SwiGLU and the squared ReLU.

This is the smallest complete op, so copy it to start a new one. Each file has one job:

- `__init__.py` checks the arguments and chooses between the twin and the kernels.
- `reference.py` has the twin, in plain PyTorch. It defines the right answer, and it is the CPU's back end.
- `kernels.py` has the Triton kernels, and the launchers that allocate their outputs.
- `functions.py` joins a forward and a backward launcher into an autograd function.
- `cases.py` has the inputs on which the kernels are checked and compiled.

`kernels` and `functions` import Triton, so they are imported only once it is chosen. The twin works without it.
"""

from torch import Tensor

from ..runtime.backend import expect, needs_grad, use_triton
from . import reference


def swiglu(gate: Tensor, up: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `silu(gate) * up`, where all three are `[..., I]` and have one dtype. It is differentiable.

    `gate` and `up` may be the halves of one `[T, 2 * I]` tensor, which are then read without a copy.
    """
    expect("up", up, gate.shape, gate, gate.dtype)
    if not use_triton(backend, gate):
        return reference.swiglu(gate, up)
    from . import functions, kernels

    gate_rows = _as_rows(gate)
    up_rows = _as_rows(up)
    if needs_grad(gate, up):
        output = functions.SwiGLUFunction.apply(gate_rows, up_rows)
    else:  # An autograd function costs the host time even when it has nothing to record.
        output = kernels.swiglu_forward(gate_rows, up_rows)
    return output.view(gate.shape)


def squared_relu(x: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `relu(x) ** 2`, in the shape and dtype of x. It is differentiable."""
    if not use_triton(backend, x):
        return reference.squared_relu(x)
    from . import functions, kernels

    if needs_grad(x):
        return functions.SquaredReLUFunction.apply(x.contiguous())
    return kernels.squared_relu_forward(x.contiguous())


def _as_rows(x: Tensor) -> Tensor:
    """Return `x[..., I]` as `[T, I]`, in which each row is contiguous. There may be gaps between the rows."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()
