"""SwiGLU, and the squared ReLU."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.backend import expect, needs_grad, use_triton
from . import reference


def swiglu(gate: Tensor, up: Tensor, *, backend: str = "auto") -> Tensor:
    """`silu(gate) * up` for `[..., I]`. The halves of one `[T, 2I]` tensor are read in place. Differentiable."""
    expect("up", up, gate.shape, gate, gate.dtype)
    if not use_triton(backend, gate):
        return reference.swiglu(gate, up)
    from . import kernels

    run = _SwiGLU.apply if needs_grad(gate, up) else kernels.forward
    return run(_rows(gate), _rows(up)).view(gate.shape)


def squared_relu(x: Tensor, *, backend: str = "auto") -> Tensor:
    """`relu(x) ** 2`. Differentiable."""
    if not use_triton(backend, x):
        return reference.squared_relu(x)
    from . import kernels

    return _SquaredRelu.apply(x.contiguous()) if needs_grad(x) else kernels.squared_relu(x.contiguous(), None)


def _rows(x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        from . import kernels

        ctx.save_for_backward(gate, up)
        return kernels.forward(gate, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        from . import kernels

        return kernels.backward(dy.contiguous(), *ctx.saved_tensors)


class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        from . import kernels

        ctx.save_for_backward(x)
        return kernels.squared_relu(x, None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        from . import kernels

        return kernels.squared_relu(ctx.saved_tensors[0], dy.contiguous())
