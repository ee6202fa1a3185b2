"""The Triton kernels of the activations, each followed by its launcher.

They show the conventions of twinpass's kernels:

- Pointers are `Capitalised`, numbers known at run time are `lower_case`, and compile-time constants are `UPPER_CASE`.
  `launch` takes the first two kinds by position and the constants by keyword. It supplies `PDL` itself.
- A kernel may start while the one before it still runs, so it calls `join(PDL)` before it reads an activation or
  writes anything. Offsets can be worked out before that.
- Offsets are int64, since a tensor can have more than 2^31 elements.
- Values are loaded into fp32, and `tl.store` rounds the result to the output's dtype.
- The number of tokens is only in the grid, or is listed in `do_not_specialize`, so a new length compiles nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch

# The number of elements in the tile of one program.
GATED_BLOCK = 1024
SQUARED_RELU_BLOCK = 2048
SOFT_CAP_BLOCK = 2048

# GELU's tanh form is `x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x ** 3)`, since `(1 + tanh(z)) / 2 = sigmoid(2 * z)`.
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(0.044715 * GELU_LINEAR.value)


@triton.jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Return `silu(gate) * up` in fp32, for two tiles of one shape."""
    gate = gate.to(tl.float32)
    return gate * tl.sigmoid(gate) * up.to(tl.float32)


@triton.jit
def silu_and_mul_backward(grad_output: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradients of `silu(gate) * up` for the tiles gate and up. `grad_output` and `gate` must be fp32."""
    sigmoid = tl.sigmoid(gate)
    grad_gate = grad_output * up * sigmoid * (1 + gate * (1 - sigmoid))
    grad_up = grad_output * gate * sigmoid
    return grad_gate, grad_up


@triton.jit
def _gelu_sigmoid(x: tl.tensor) -> tl.tensor:
    """Return `gelu(x) / x` for an fp32 tile. The fma is explicit, so that every kernel rounds it alike."""
    return tl.sigmoid(x * tl.fma(x * x, GELU_CUBIC, GELU_LINEAR))


@triton.jit
def activate_and_mul(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return `ACTIVATION(gate) * up` in fp32, for two tiles of one shape. The matmul kernels end with it too."""
    if ACTIVATION == "silu":
        return silu_and_mul(gate, up)
    else:
        gate = gate.to(tl.float32)
        return gate * _gelu_sigmoid(gate) * up.to(tl.float32)


@triton.jit
def activate_and_mul_backward(
    grad_output: tl.tensor, gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradients of `ACTIVATION(gate) * up` for the tiles gate and up. The first two must be fp32."""
    if ACTIVATION == "silu":
        return silu_and_mul_backward(grad_output, gate, up)
    else:
        sigmoid = _gelu_sigmoid(gate)
        inner_slope = 3 * gate * gate * GELU_CUBIC + GELU_LINEAR
        grad_gate = grad_output * up * sigmoid * (1 + gate * (1 - sigmoid) * inner_slope)
        grad_up = grad_output * gate * sigmoid
        return grad_gate, grad_up


@triton.jit
def _gated_activation_forward(
    Gate: tl.tensor, Up: tl.tensor,  # [T, width], with the row strides below
    Output: tl.tensor,  # [T, width]
    gate_stride: tl.tensor, up_stride: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `ACTIVATION(Gate) * Up`. The grid is `(T * tiles_per_row,)`; a program takes BLOCK columns of a row."""
    tiles_per_row = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64)
    columns = tl.program_id(0) % tiles_per_row * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    mask = columns < width
    gate = tl.load(Gate + row * gate_stride + columns, mask=mask, other=0.0)
    up = tl.load(Up + row * up_stride + columns, mask=mask, other=0.0)
    tl.store(Output + row * width + columns, activate_and_mul(gate, up, ACTIVATION), mask=mask)


def gated_activation_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Return a contiguous `activation(gate) * up`, for `gate[T, I]` and `up[T, I]` whose rows are contiguous."""
    rows, width = gate.shape
    output = gate.new_empty(rows, width)
    grid = (rows * ceil_div(width, GATED_BLOCK),)
    launch(
        _gated_activation_forward, grid,
        gate, up, output, gate.stride(0), up.stride(0), width,
        ACTIVATION=activation, BLOCK=GATED_BLOCK,
    )  # fmt: skip
    return output


@triton.jit
def _gated_activation_backward(
    GradOutput: tl.tensor,  # [T, width]
    Gate: tl.tensor, Up: tl.tensor,  # [T, width], with the row strides below
    GradGate: tl.tensor, GradUp: tl.tensor,  # [T, width], with one row stride
    gate_stride: tl.tensor, up_stride: tl.tensor, grad_stride: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write both gradients. The grid is `(T, tiles_per_row)`, and a program takes BLOCK columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    mask = columns < width
    grad_output = tl.load(GradOutput + row * width + columns, mask=mask, other=0.0).to(tl.float32)
    gate = tl.load(Gate + row * gate_stride + columns, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(Up + row * up_stride + columns, mask=mask, other=0.0).to(tl.float32)
    grad_gate, grad_up = activate_and_mul_backward(grad_output, gate, up, ACTIVATION)
    tl.store(GradGate + row * grad_stride + columns, grad_gate, mask=mask)
    tl.store(GradUp + row * grad_stride + columns, grad_up, mask=mask)


def gated_activation_backward(
    grad_output: Tensor, gate: Tensor, up: Tensor, activation: str, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate[T, I]` and `up[T, I]`, given a contiguous `grad_output[T, I]`.

    Given a contiguous `out[T, 2 * I]`, they are its halves.
    """
    rows, width = gate.shape
    grad_gate = torch.empty_like(grad_output) if out is None else out[:, :width]
    grad_up = torch.empty_like(grad_output) if out is None else out[:, width:]
    grid = (rows, ceil_div(width, GATED_BLOCK))
    launch(
        _gated_activation_backward, grid,
        grad_output, gate, up,  # inputs
        grad_gate, grad_up,  # outputs
        gate.stride(0), up.stride(0), grad_gate.stride(0), width,
        ACTIVATION=activation, BLOCK=GATED_BLOCK,
    )  # fmt: skip
    return grad_gate, grad_up


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    """Return `relu(x)` for a tile. It keeps a NaN, as torch does and `tl.maximum` does not."""
    return tl.where(x < 0, 0.0, x)


@triton.jit(do_not_specialize=["rows"])
def _squared_relu_forward(
    X: tl.tensor, Output: tl.tensor,  # [rows, WIDTH]
    rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `relu(X) ** 2`. The grid has one program for each BLOCK consecutive elements, whatever their rows."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < rows.to(tl.int64) * WIDTH
    join(PDL)
    relu = _relu(tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32))
    tl.store(Output + offsets, relu * relu, mask=mask)


def squared_relu_forward(x: Tensor) -> Tensor:
    """Return `relu(x) ** 2` for a contiguous x of any shape."""
    rows, width = _rows_and_width(x)
    output = torch.empty_like(x)
    grid = (ceil_div(x.numel(), SQUARED_RELU_BLOCK),)
    launch(_squared_relu_forward, grid, x, output, rows, WIDTH=width, BLOCK=SQUARED_RELU_BLOCK)
    return output


@triton.jit(do_not_specialize=["rows"])
def _squared_relu_backward(
    X: tl.tensor, GradOutput: tl.tensor, GradX: tl.tensor,  # [rows, WIDTH]
    rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `2 * relu(X) * GradOutput`. The grid has one program for each BLOCK consecutive elements."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < rows.to(tl.int64) * WIDTH
    join(PDL)
    relu = _relu(tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32))
    tl.store(GradX + offsets, 2 * relu * tl.load(GradOutput + offsets, mask=mask, other=0.0), mask=mask)


def squared_relu_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of x. Both arguments are contiguous and have one shape."""
    rows, width = _rows_and_width(x)
    grad_x = torch.empty_like(x)
    grid = (ceil_div(x.numel(), SQUARED_RELU_BLOCK),)
    launch(_squared_relu_backward, grid, x, grad_output, grad_x, rows, WIDTH=width, BLOCK=SQUARED_RELU_BLOCK)
    return grad_x


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return the tanh of an fp32 tile, to a few units in the last place. The GPU's own has only 11 good bits."""
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    # Near 0 that difference cancels, so the Taylor series takes over.
    square = x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, x * series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def _soft_cap_forward(
    X: tl.tensor, Output: tl.tensor,  # [size]
    size: tl.tensor,  # Triton specialises on whether 16 divides it, and can then vectorise the masked loads.
    CAP: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `CAP * tanh(X / CAP)`. The grid has one program for each BLOCK consecutive elements."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    join(PDL)
    x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(Output + offsets, tanh(x * (1 / CAP)) * CAP, mask=mask)


def soft_cap_forward(x: Tensor, cap: float) -> Tensor:
    """Return `cap * tanh(x / cap)` for a contiguous x of any shape."""
    output = torch.empty_like(x)
    grid = (ceil_div(x.numel(), SOFT_CAP_BLOCK),)
    launch(_soft_cap_forward, grid, x, output, x.numel(), CAP=cap, BLOCK=SOFT_CAP_BLOCK)
    return output


@triton.jit
def _soft_cap_backward(
    X: tl.tensor, GradOutput: tl.tensor, GradX: tl.tensor,  # [size]
    size: tl.tensor,
    CAP: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `(1 - tanh(X / CAP) ** 2) * GradOutput`. The grid has one program for each BLOCK consecutive elements."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    join(PDL)
    squashed = tanh(tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32) * (1 / CAP))
    grad_output = tl.load(GradOutput + offsets, mask=mask, other=0.0)
    tl.store(GradX + offsets, (1 - squashed * squashed) * grad_output, mask=mask)


def soft_cap_backward(grad_output: Tensor, x: Tensor, cap: float) -> Tensor:
    """Return the gradient of x. Both tensors are contiguous and have one shape."""
    grad_x = torch.empty_like(x)
    grid = (ceil_div(x.numel(), SOFT_CAP_BLOCK),)
    launch(_soft_cap_backward, grid, x, grad_output, grad_x, x.numel(), CAP=cap, BLOCK=SOFT_CAP_BLOCK)
    return grad_x


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    """Return the size of x as `rows * width`, with a width of at least 1.

    A kernel that has the width as a constant knows what divides the size, so it can vectorise its masked loads.
    """
    width = max(x.shape[-1], 1) if x.ndim else 1
    return x.numel() // width, width
