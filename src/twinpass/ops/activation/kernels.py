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

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch

# The number of elements in the tile of one program.
SWIGLU_BLOCK = 1024
SQUARED_RELU_BLOCK = 2048


@triton.jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Return `silu(gate) * up` in fp32, for two tiles of one shape. The matmul and MoE kernels end with it too."""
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
def _swiglu_forward(
    Gate: tl.tensor, Up: tl.tensor,  # [T, width], with the row strides below
    Output: tl.tensor,  # [T, width]
    gate_stride: tl.tensor, up_stride: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `silu(Gate) * Up`. The grid is `(T * tiles_per_row,)`, and a program takes BLOCK columns of one row."""
    tiles_per_row = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64)
    columns = tl.program_id(0) % tiles_per_row * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    mask = columns < width
    gate = tl.load(Gate + row * gate_stride + columns, mask=mask, other=0.0)
    up = tl.load(Up + row * up_stride + columns, mask=mask, other=0.0)
    tl.store(Output + row * width + columns, silu_and_mul(gate, up), mask=mask)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    """Return a contiguous `silu(gate) * up`, for `gate[T, I]` and `up[T, I]` whose rows are contiguous."""
    rows, width = gate.shape
    output = gate.new_empty(rows, width)
    grid = (rows * ceil_div(width, SWIGLU_BLOCK),)
    launch(_swiglu_forward, grid, gate, up, output, gate.stride(0), up.stride(0), width, BLOCK=SWIGLU_BLOCK)
    return output


@triton.jit
def _swiglu_backward(
    GradOutput: tl.tensor,  # [T, width]
    Gate: tl.tensor, Up: tl.tensor,  # [T, width], with the row strides below
    GradGate: tl.tensor, GradUp: tl.tensor,  # [T, width], with one row stride
    gate_stride: tl.tensor, up_stride: tl.tensor, grad_stride: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write SwiGLU's two gradients. The grid is `(T, tiles_per_row)`, and a program takes BLOCK columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    mask = columns < width
    grad_output = tl.load(GradOutput + row * width + columns, mask=mask, other=0.0).to(tl.float32)
    gate = tl.load(Gate + row * gate_stride + columns, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(Up + row * up_stride + columns, mask=mask, other=0.0).to(tl.float32)
    grad_gate, grad_up = silu_and_mul_backward(grad_output, gate, up)
    tl.store(GradGate + row * grad_stride + columns, grad_gate, mask=mask)
    tl.store(GradUp + row * grad_stride + columns, grad_up, mask=mask)


def swiglu_backward(grad_output: Tensor, gate: Tensor, up: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate[T, I]` and `up[T, I]`, given a contiguous `grad_output[T, I]`.

    Given a contiguous `out[T, 2 * I]`, they are its halves.
    """
    rows, width = gate.shape
    grad_gate = torch.empty_like(grad_output) if out is None else out[:, :width]
    grad_up = torch.empty_like(grad_output) if out is None else out[:, width:]
    grid = (rows, ceil_div(width, SWIGLU_BLOCK))
    launch(
        _swiglu_backward, grid,
        grad_output, gate, up,  # inputs
        grad_gate, grad_up,  # outputs
        gate.stride(0), up.stride(0), grad_gate.stride(0), width,
        BLOCK=SWIGLU_BLOCK,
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


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    """Return the size of x as `rows * width`, with a width of at least 1.

    A kernel that has the width as a constant knows what divides the size, so it can vectorise its masked loads.
    """
    width = max(x.shape[-1], 1) if x.ndim else 1
    return x.numel() // width, width
