import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch

BLOCK = 1024


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = gate.to(tl.float32)
    return gate * tl.sigmoid(gate) * up.to(tl.float32)


@triton.jit
def gated_backward(dy: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of gate and up. dy and gate are fp32."""
    s = tl.sigmoid(gate)
    return dy * up * s * (1 + gate * (1 - s)), dy * gate * s


@triton.jit
def _swiglu_forward(
    Gate: tl.tensor, Up: tl.tensor, Y: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row, c = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    gate = tl.load(Gate + row * gate_stride + c, c < width, 0.0)
    up = tl.load(Up + row * up_stride + c, c < width, 0.0)
    tl.store(Y + row * width + c, gated(gate, up), c < width)


@triton.jit
def _swiglu_backward(
    DY: tl.tensor, Gate: tl.tensor, Up: tl.tensor, DGate: tl.tensor, DUp: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    dy = tl.load(DY + row * width + c, c < width, 0.0).to(tl.float32)
    gate = tl.load(Gate + row * gate_stride + c, c < width, 0.0).to(tl.float32)
    up = tl.load(Up + row * up_stride + c, c < width, 0.0).to(tl.float32)
    dgate, dup = gated_backward(dy, gate, up)
    tl.store(DGate + row * width + c, dgate, c < width)
    tl.store(DUp + row * width + c, dup, c < width)


@triton.jit(do_not_specialize=["rows"])
def _squared_relu(
    X: tl.tensor, DY: tl.tensor, Y: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < rows.to(tl.int64) * WIDTH
    join(PDL)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    x = tl.where(x < 0, 0.0, x)
    tl.store(Y + at, x * x if DY is None else 2 * x * tl.load(DY + at, inside, 0.0), inside)


def squared_relu(x: Tensor, dy: Tensor | None) -> Tensor:
    """Given dy, the gradient."""
    y, width = torch.empty_like(x), max(x.shape[-1] if x.ndim else 1, 1)
    launch(_squared_relu, (ceil_div(x.numel(), 2 * BLOCK),), x, dy, y, x.numel() // width, WIDTH=width, BLOCK=2 * BLOCK)
    return y


def forward(gate: Tensor, up: Tensor) -> Tensor:
    rows, width = gate.shape
    y = gate.new_empty(rows, width)
    grid = (rows * ceil_div(width, BLOCK),)
    launch(_swiglu_forward, grid, gate, up, y, gate.stride(0), up.stride(0), width, BLOCK=BLOCK)
    return y


def backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = gate.shape
    dgate, dup = torch.empty_like(dy), torch.empty_like(dy)
    grid = (rows, ceil_div(width, BLOCK))
    launch(_swiglu_backward, grid, dy, gate, up, dgate, dup, gate.stride(0), up.stride(0), width, BLOCK=BLOCK)
    return dgate, dup
