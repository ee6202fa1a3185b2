"""The sigmoid gate on attention's output, forward and backward. The gate is read in place from its projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch

BLOCK = 1024  # channels of one token, for each program


@triton.jit
def _locate(
    WIDTH: tl.constexpr, D: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return this program's offsets into a contiguous `[T, WIDTH]`, its offsets into the gate, and their mask."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return token * WIDTH + channel, token * TOKEN_STRIDE + channel // D * HEAD_STRIDE + channel % D, channel < WIDTH


@triton.jit
def _gate_output(
    Attended: tl.tensor, Gate: tl.tensor, Output: tl.tensor,
    WIDTH: tl.constexpr, D: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `Attended * sigmoid(Gate)`. The grid is `(T, tiles of channels)`."""
    offsets, gate_offsets, mask = _locate(WIDTH, D, TOKEN_STRIDE, HEAD_STRIDE, BLOCK)
    join(PDL)
    attended = tl.load(Attended + offsets, mask, 0.0).to(tl.float32)
    gate = tl.load(Gate + gate_offsets, mask, 0.0).to(tl.float32)
    tl.store(Output + offsets, attended * tl.sigmoid(gate), mask)


@triton.jit
def _gate_output_backward(
    GradOutput: tl.tensor, Attended: tl.tensor, Gate: tl.tensor, GradAttended: tl.tensor, GradGate: tl.tensor,
    WIDTH: tl.constexpr, D: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write both gradients of `_gate_output`, which are contiguous. The grid is `(T, tiles of channels)`."""
    offsets, gate_offsets, mask = _locate(WIDTH, D, TOKEN_STRIDE, HEAD_STRIDE, BLOCK)
    join(PDL)
    grad_output = tl.load(GradOutput + offsets, mask, 0.0).to(tl.float32)
    attended = tl.load(Attended + offsets, mask, 0.0).to(tl.float32)
    opening = tl.sigmoid(tl.load(Gate + gate_offsets, mask, 0.0).to(tl.float32))
    grad_attended = grad_output * opening
    tl.store(GradAttended + offsets, grad_attended, mask)
    tl.store(GradGate + offsets, grad_attended * attended * (1.0 - opening), mask)


def gate_output(attended: Tensor, gate: Tensor) -> Tensor:
    """Return `attended * sigmoid(gate)`, both `[T, heads, D]`. Of `gate`, only each head need be contiguous."""
    output = torch.empty_like(attended)
    grid, constants = _launch_sizes(gate)
    launch(_gate_output, grid, attended, gate, output, **constants)
    return output


def gate_output_backward(grad_output: Tensor, attended: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `attended` and `gate`, given a contiguous `grad_output[T, heads, D]`."""
    grad_attended = torch.empty_like(attended)
    grad_gate = gate.new_empty(gate.shape)
    grid, constants = _launch_sizes(gate)
    launch(_gate_output_backward, grid, grad_output, attended, gate, grad_attended, grad_gate, **constants)
    return grad_attended, grad_gate


def _launch_sizes(gate: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid and the constants of both kernels."""
    tokens, heads, head_dim = gate.shape
    width = heads * head_dim
    strides = {"TOKEN_STRIDE": gate.stride(0), "HEAD_STRIDE": gate.stride(1)}
    return (tokens, ceil_div(width, BLOCK)), {"WIDTH": width, "D": head_dim, **strides, "BLOCK": BLOCK, "num_warps": 4}
