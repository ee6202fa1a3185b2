"""The kernels of the gated RMS norm. A row is one head of one token.

The tile depends on the head size alone, so a row's sum is taken in the same order in every batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch

TILE = 2048  # elements
BACKWARD_TILES = 8  # that one program goes through, and for which it writes one share of the weight's gradient


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    X: tl.tensor, Gate: tl.tensor,  # [T, H, D]
    Weight: tl.tensor,  # [D]
    Out: tl.tensor,  # [T, H, D], written
    rows: tl.tensor, gate_stride: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write ROWS rows of the result."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BD)[None, :]
    mask = (row < rows) & (channel < D)
    join(PDL)
    x = tl.load(X + row * D + channel, mask, 0.0).to(tl.float32)
    gate = tl.load(Gate + row // H * gate_stride + row % H * D + channel, mask, 0.0).to(tl.float32)
    weight = tl.load(Weight + channel, channel < D, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
    tl.store(Out + row * D + channel, normed * weight * (gate * tl.sigmoid(gate)), mask)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_backward(
    X: tl.tensor, Gate: tl.tensor,  # [T, H, D]
    Weight: tl.tensor,  # [D]
    DOut: tl.tensor,  # [T, H, D]
    DX: tl.tensor, DGate: tl.tensor,  # [T, H, D], written
    DWeights: tl.tensor,  # [programs, D], written: each program's share of the weight's gradient
    rows: tl.tensor, gate_stride: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of TILES tiles of ROWS rows."""
    channel = tl.arange(0, BD)[None, :]
    join(PDL)
    weight = tl.load(Weight + channel, channel < D, 0.0).to(tl.float32)
    dweight = tl.zeros([ROWS, BD], tl.float32)
    for tile in range(TILES):
        row = (tl.program_id(0).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (channel < D)
        x = tl.load(X + row * D + channel, mask, 0.0).to(tl.float32)
        gate = tl.load(Gate + row // H * gate_stride + row % H * D + channel, mask, 0.0).to(tl.float32)
        doutput = tl.load(DOut + row * D + channel, mask, 0.0).to(tl.float32)
        inverse_rms = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps), 0.0)
        normed = x * inverse_rms
        sigmoid = tl.sigmoid(gate)
        dscaled = doutput * gate * sigmoid
        dweight += dscaled * normed
        dnormed = dscaled * weight
        dx = (dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / D)) * inverse_rms
        tl.store(DX + row * D + channel, dx, mask)
        tl.store(DGate + row * D + channel, doutput * normed * weight * sigmoid * (1.0 + gate * (1.0 - sigmoid)), mask)
    tl.store(DWeights + tl.program_id(0).to(tl.int64) * D + channel, tl.sum(dweight, 0, keep_dims=True), channel < D)


def _constants(x: Tensor) -> dict[str, Any]:
    _, heads, dim = x.shape
    return {"H": heads, "D": dim, "BD": next_pow2(dim), "ROWS": max(TILE // next_pow2(dim), 1)}


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the result of `gated_rms_norm`. Only the gate may have gaps between its tokens."""
    rows = x.shape[0] * x.shape[1]
    constants = _constants(x)
    output = x.new_empty(x.shape)
    grid = (ceil_div(rows, constants["ROWS"]),)
    launch(_gated_norm, grid, x, gate, weight, output, rows, gate.stride(0), eps, **constants)
    return output


def backward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, doutput: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x and the gate, and fp32 `[parts, D]` that sum to that of the weight."""
    rows = x.shape[0] * x.shape[1]
    constants = _constants(x)
    programs = ceil_div(rows, constants["ROWS"] * BACKWARD_TILES)
    dx = x.new_empty(x.shape)
    dgate = x.new_empty(x.shape)
    shares = x.new_empty(programs, x.shape[2], dtype=torch.float32)
    launch(
        _gated_norm_backward, (programs,), x, gate, weight, doutput, dx, dgate, shares, rows, gate.stride(0), eps,
        **constants, TILES=BACKWARD_TILES,
    )  # fmt: skip
    return dx, dgate, shares
