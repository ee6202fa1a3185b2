import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, touch

BACKWARD_PROGRAMS = 528


@triton.jit
def inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """For fp32 rows `[R, C]` padded with zeros: `[R, 1]`."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)


@triton.jit
def _centred(x: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.where(c < C, x - tl.sum(x, 1, keep_dims=True) / C, 0.0)


@triton.jit
def touch_weight(Weight: tl.tensor, C: tl.constexpr, PDL: tl.constexpr) -> None:
    if tl.program_id(0) == 0:
        touch(Weight + tl.arange(0, 256) * C // 256, PDL)


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    X: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Y: tl.tensor, Total: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, PARTS: tl.constexpr, CENTRED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    r = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    c = tl.arange(0, BC)[None, :]
    at, inside = r * C + c, (r < rows) & (c < C)
    touch_weight(Weight, C, PDL)
    join(PDL)
    weight = tl.load(Weight + c, c < C, 0.0).to(tl.float32)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if Residual is not None:
        residual = tl.load(Residual + at, inside, 0.0).to(tl.float32)
        for part in tl.static_range(1, PARTS):
            residual += tl.load(Residual + (part * rows + r) * C + c, inside, 0.0).to(tl.float32)
        if PARTS:
            residual = residual.to(Total.dtype.element_ty).to(tl.float32)
        total = (x + residual).to(Total.dtype.element_ty)
        tl.store(Total + at, total, inside)
        x = total.to(tl.float32)
    if CENTRED:
        x = _centred(x, c, C)
    y = x * inverse_rms(x, C, eps) * weight
    if Bias is not None:
        y += tl.load(Bias + c, c < C, 0.0).to(tl.float32)
    tl.store(Y + at, y, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    DY: tl.tensor, DTotal: tl.tensor, X: tl.tensor, Weight: tl.tensor, DX: tl.tensor, DWeight: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, CENTRED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """If centred, the bias's share follows the weight's."""
    join(PDL)
    c = tl.arange(0, BC)[None, :]
    weight = tl.load(Weight + c, c < C, 0.0).to(tl.float32)
    dweight, dbias = tl.zeros([BR, BC], tl.float32), tl.zeros([BR, BC], tl.float32)
    for first in range(tl.program_id(0) * BR, rows, tl.num_programs(0) * BR):
        r = (first + tl.arange(0, BR)[:, None]).to(tl.int64)
        at, inside = r * C + c, (r < rows) & (c < C)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + at, inside, 0.0).to(tl.float32)
        if CENTRED:
            x = _centred(x, c, C)
            dbias += dy
        scale = tl.where(r < rows, inverse_rms(x, C, eps), 0.0)
        unit, dunit = x * scale, _centred(dy * weight, c, C) if CENTRED else dy * weight
        dx = scale * (dunit - unit * tl.sum(dunit * unit, 1, keep_dims=True) / C)
        if DTotal is not None:
            dx += tl.load(DTotal + at, inside, 0.0).to(tl.float32)
        tl.store(DX + at, dx, inside)
        dweight += dy * unit
    share = DWeight + tl.program_id(0) * (2 * C if CENTRED else C) + c
    tl.store(share, tl.sum(dweight, 0, keep_dims=True), c < C)
    if CENTRED:
        tl.store(share + C, tl.sum(dbias, 0, keep_dims=True), c < C)


def _sizes(width: int) -> dict[str, int]:
    # Set by the width alone, so a row's reduction order never depends on the batch.
    block = next_pow2(width)
    return {"C": width, "BC": block, "BR": max(1, 1024 // block), "num_warps": min(max(block // 512, 4), 16)}


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    sizes = _sizes(x.shape[-1]) | {"CENTRED": centred}
    rows = x.numel() // x.shape[-1]
    y, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    sizes["PARTS"] = len(residual) if residual is not None and residual.ndim > x.ndim else 0
    launch(_norm_forward, (ceil_div(rows, sizes["BR"]),), x, residual, weight, bias, y, total, rows, eps, **sizes)
    return y, total


def backward(
    dy: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of the input, and in fp32 those of the weight and, if centred, the bias."""
    width = total.shape[-1]
    sizes, rows = _sizes(width) | {"CENTRED": centred}, total.numel() // width
    programs = min(ceil_div(rows, sizes["BR"]), BACKWARD_PROGRAMS)
    # Each program sums its own share of the weight's gradient: no atomics, so the result is deterministic.
    dx, shares = torch.empty_like(total), total.new_empty(programs, 1 + centred, width, dtype=torch.float32)
    launch(_norm_backward, (programs,), dy, dtotal, total, weight, dx, shares, rows, eps, **sizes)
    return dx, shares.sum(0)
