"""A program takes some rows of one head. Backward, it also leaves its share of each vector's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import reference

STRONGEST, KEY_EPS = tl.constexpr(reference.STRONGEST), tl.constexpr(reference.KEY_EPS)
FORWARD, BACKWARD = (1024, 4), (2048, 4)  # elements and warps of a program
_kernel = triton.jit(do_not_specialize=["rows"])


@triton.jit
def _begin(rows: tl.tensor, H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr) -> tuple:
    """The tile's places, which of its rows exist, and its channels."""
    r = (tl.program_id(0) // H).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    c = tl.program_id(0) % H * N + tl.arange(0, N)[None, :]
    join(PDL)
    return r * (H * N) + c, r < rows, c


@triton.jit
def _tile(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointers, live, 0.0).to(tl.float32)


@triton.jit
def _vector(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.float32)


@triton.jit
def _across(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _share(Shares: tl.tensor, c: tl.tensor, terms: tl.tuple, H: tl.constexpr, N: tl.constexpr) -> None:
    for i in tl.static_range(len(terms)):
        band = (tl.program_id(0) // H).to(tl.int64) * len(terms) + i
        tl.store(Shares + band * (H * N) + c, tl.sum(terms[i], 0, keep_dims=True))


@triton.jit
def _standardised(y: tl.tensor, eps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    y -= _across(y) / y.shape[1]
    scale = tl.rsqrt(_across(y * y) / y.shape[1] + eps)
    return y * scale, scale


@_kernel
def _inputs_forward(
    K: tl.tensor, W: tl.tensor, A: tl.tensor, W0: tl.tensor, A0: tl.tensor, KK: tl.tensor, KA: tl.tensor,
    LogW: tl.tensor, Key: tl.tensor, Erased: tl.tensor, Written: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    at, live, c = _begin(rows, H, N, BR, PDL)
    k, k_a, w = _tile(K + at, live), _vector(KA + c), _tile(W + at, live) + _vector(W0 + c)
    rate, unit = tl.sigmoid(_tile(A + at, live) + _vector(A0 + c)), k * _vector(KK + c)
    unit /= tl.maximum(tl.sqrt(_across(unit * unit)), KEY_EPS)
    tl.store(LogW + at, tl.sigmoid(w) * -STRONGEST, live)
    tl.store(Key + at, k * (1 + (rate - 1) * k_a), live)
    tl.store(Erased + at, -unit, live)
    tl.store(Written + at, unit * rate, live)


@_kernel
def _inputs_backward(
    K: tl.tensor, W: tl.tensor, A: tl.tensor, W0: tl.tensor, A0: tl.tensor, KK: tl.tensor, KA: tl.tensor,
    DLogW: tl.tensor, DKey: tl.tensor, DErased: tl.tensor, DWritten: tl.tensor,
    DK: tl.tensor, DW: tl.tensor, DA: tl.tensor, Shares: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    at, live, c = _begin(rows, H, N, BR, PDL)
    k, k_k, k_a, dkey = _tile(K + at, live), _vector(KK + c), _vector(KA + c), _tile(DKey + at, live)
    decay, rate = tl.sigmoid(_tile(W + at, live) + _vector(W0 + c)), tl.sigmoid(_tile(A + at, live) + _vector(A0 + c))
    dw, dwritten = _tile(DLogW + at, live) * decay * (decay - 1) * STRONGEST, _tile(DWritten + at, live)
    length = tl.sqrt(_across(k * k_k * (k * k_k)))
    scale = 1 / tl.maximum(length, KEY_EPS)
    unit, dunit = k * k_k * scale, dwritten * rate - _tile(DErased + at, live)
    dunit = (dunit - tl.where(length >= KEY_EPS, _across(dunit * unit), 0.0) * unit) * scale
    da = (dwritten * unit + dkey * k * k_a) * rate * (1 - rate)
    tl.store(DK + at, dunit * k_k + dkey * (1 + (rate - 1) * k_a), live)
    tl.store(DW + at, dw, live)
    tl.store(DA + at, da, live)
    _share(Shares, c, (dw, da, dunit * k, dkey * k * (rate - 1)), H, N)


@_kernel
def _values_forward(
    V: tl.tensor, First: tl.tensor, Gate: tl.tensor, V0: tl.tensor, Y: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    at, live, c = _begin(rows, H, N, BR, PDL)
    v, gate = _tile(V + at, live), tl.sigmoid(_tile(Gate + at, live) + _vector(V0 + c))
    tl.store(Y + at, v + (_tile(First + at, live) - v) * gate, live)


@_kernel
def _values_backward(
    V: tl.tensor, First: tl.tensor, Gate: tl.tensor, V0: tl.tensor, DY: tl.tensor,
    DV: tl.tensor, DFirst: tl.tensor, DGate: tl.tensor, Shares: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    at, live, c = _begin(rows, H, N, BR, PDL)
    dy, gate = _tile(DY + at, live), tl.sigmoid(_tile(Gate + at, live) + _vector(V0 + c))
    dgate = dy * (_tile(First + at, live) - _tile(V + at, live)) * gate * (1 - gate)
    tl.store(DV + at, dy * (1 - gate), live)
    tl.store(DFirst + at, dy * gate, live)
    tl.store(DGate + at, dgate, live)
    _share(Shares, c, (dgate,), H, N)


@_kernel
def _output_forward(
    Y: tl.tensor, R: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    RK: tl.tensor, Out: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    at, live, c = _begin(rows, H, N, BR, PDL)
    bonus = _across(_tile(R + at, live) * _tile(K + at, live) * _vector(RK + c)) * _tile(V + at, live)
    unit, _ = _standardised(_tile(Y + at, live), eps)
    tl.store(Out + at, (unit * _vector(Weight + c) + _vector(Bias + c) + bonus) * _tile(G + at, live), live)


@_kernel
def _output_backward(
    Y: tl.tensor, R: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    RK: tl.tensor, DOut: tl.tensor, DY: tl.tensor, DR: tl.tensor, DK: tl.tensor, DV: tl.tensor, DG: tl.tensor,
    Shares: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    at, live, c = _begin(rows, H, N, BR, PDL)
    r, k, v, dout = _tile(R + at, live), _tile(K + at, live), _tile(V + at, live), _tile(DOut + at, live)
    weight, r_k, dsum = _vector(Weight + c), _vector(RK + c), dout * _tile(G + at, live)
    unit, scale = _standardised(_tile(Y + at, live), tl.where(live, eps, 1.0))
    match, dmatch, dunit = _across(r * k * r_k), _across(dsum * v), dsum * weight
    tl.store(DG + at, dout * (unit * weight + _vector(Bias + c) + match * v), live)
    tl.store(DY + at, (dunit - (_across(dunit) + unit * _across(dunit * unit)) / N) * scale, live)
    tl.store(DR + at, dmatch * k * r_k, live)
    tl.store(DK + at, dmatch * r * r_k, live)
    tl.store(DV + at, dsum * match, live)
    _share(Shares, c, (dsum * unit, dsum, dmatch * r * k), H, N)


def _sizes(like: Tensor, elements: int, warps: int) -> tuple[tuple[int], dict[str, Any]]:
    rows, heads, dim = like.shape
    return (ceil_div(rows, elements // dim) * heads,), {"H": heads, "N": dim, "BR": elements // dim, "num_warps": warps}


def forward(name: str, given: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    ys, (grid, sizes) = (
        [torch.empty_like(given[0]) for _ in range(4 if name == "inputs" else 1)],
        _sizes(given[0], *FORWARD),
    )
    args: list[Any] = [grid, *given, *ys, len(given[0]), *numbers]
    if name == "inputs":
        launch(_inputs_forward, *args, **sizes)
    elif name == "values":
        launch(_values_forward, *args, **sizes)
    else:
        launch(_output_forward, *args, **sizes)
    return ys


def backward(name: str, given: Sequence[Tensor], numbers: Sequence[float], dys: Sequence[Tensor]) -> list[Tensor]:
    dxs, (grid, sizes) = [torch.empty_like(x) for x in given if x.ndim == 3], _sizes(given[0], *BACKWARD)
    shares = dxs[0].new_empty(grid[0] // sizes["H"], len(given) - len(dxs), len(given[-1]), dtype=torch.float32)
    args: list[Any] = [grid, *given, *dys, *dxs, shares, len(given[0]), *numbers]
    if name == "inputs":
        launch(_inputs_backward, *args, **sizes)
    elif name == "values":
        launch(_values_backward, *args, **sizes)
    else:
        launch(_output_backward, *args, **sizes)
    return [*dxs, *shares.sum(0).to(torch.promote_types(given[0].dtype, given[-1].dtype))]
