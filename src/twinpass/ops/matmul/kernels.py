import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..activation.kernels import gated as swiglu
from ..backend import ceil_div, next_pow2
from ..kernels_launch import join, launch, prefetch, release
from ..norm.kernels import inverse_rms
from . import sizes


@triton.jit
def _weight_rows(block: tl.tensor, outputs: tl.tensor, BN: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """A program's BN rows of the weight, clamped into range. Gated, each gate row is followed by its up row."""
    n = block * BN + tl.arange(0, BN)
    if GATED:
        return (tl.minimum(n // 2, outputs - 1) + n % 2 * outputs).to(tl.int64)
    else:
        return tl.minimum(n, outputs - 1).to(tl.int64)


@triton.jit
def _finish(
    acc: tl.tensor, Bias: tl.tensor, Y: tl.tensor, n: tl.tensor, live: tl.tensor, block: tl.tensor, outputs: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Add the bias, round, apply SwiGLU and store `acc[BM, BN]` at the row pointers `Y[BM, 1]`."""
    if Bias is not None:
        acc += tl.load(Bias + n).to(tl.float32)[None, :]
    y = acc.to(Y.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [BM, BN // 2, 2]))
        column = block * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        tl.store(Y + column, swiglu(gate, up), live & (column < outputs))
    else:
        column = block * BN + tl.arange(0, BN)[None, :]
        tl.store(Y + column, y, live & (column < outputs))


@triton.jit
def _one_row(
    X: tl.tensor, Residual: tl.tensor, NormWeight: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    Y: tl.tensor, Total: tl.tensor, outputs: tl.tensor, eps: tl.tensor,
    K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATED: tl.constexpr, AT_REST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    block, k = tl.program_id(0), tl.arange(0, BK)[None, :]
    n = _weight_rows(block, outputs, BN, GATED)
    if AT_REST:
        release(PDL)
    else:
        join(PDL)
    weight = tl.load(Weight + n[:, None] * K + k, k < K, 0.0, eviction_policy="evict_first")
    if AT_REST:
        join(PDL)
    x = tl.load(X + k, k < K, 0.0).to(tl.float32)
    if NormWeight is not None:
        # Every program repeats the norm, which is cheaper than a launch.
        scale = tl.load(NormWeight + k, k < K, 0.0).to(tl.float32)
        if Residual is not None:
            total = (x + tl.load(Residual + k, k < K, 0.0).to(tl.float32)).to(X.dtype.element_ty)
            tl.store(Total + k, total, (k < K) & (block == 0))
            x = total.to(tl.float32)
        x = (x * inverse_rms(x, K, eps) * scale).to(X.dtype.element_ty).to(tl.float32)
    acc = tl.sum(weight.to(tl.float32) * x, 1)[None, :]
    row = tl.zeros([1, 1], tl.int32)
    _finish(acc, Bias, Y + row, n, row == 0, block, outputs, 1, BN, GATED)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, width: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    GATED: tl.constexpr, EVEN: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(1)
    m, k = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BK)
    n = _weight_rows(block, outputs, BN, GATED)
    if PDL and PREFETCH:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.program_id(0) == 0:
            span: tl.constexpr = BN // 2 if GATED else BN
            size = tl.minimum(span, outputs - block * span) * width * 2
            prefetch(Weight + block * span * width, size)
            if GATED:
                prefetch(Weight + (outputs + block * span) * width, size)
    join(PDL)
    xs, weights = X + m * width + k[None, :], Weight + n[None, :] * width + k[:, None]
    acc = tl.zeros([BM, BN], tl.float32)
    for start in range(0, width, BK):
        if EVEN:
            x, weight = tl.load(xs, m < rows, 0.0), tl.load(weights)
        else:
            x = tl.load(xs, (m < rows) & (k[None, :] < width - start), 0.0)
            weight = tl.load(weights, k[:, None] < width - start, 0.0)
        acc = tl.dot(x, weight, acc)
        xs += BK
        weights += BK
    _finish(acc, Bias, Y + m * outputs, n, m < rows, block, outputs, BM, BN, GATED)


def one_row(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor | None, eps: float,
    weight: Tensor, bias: Tensor | None, gated: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    n, width = weight.shape
    outputs, size = n // 2 if gated else n, sizes.one_row(n, width, gated)
    y, total = x.new_empty(1, outputs), x if residual is None else torch.empty_like(x)
    launch(
        _one_row, (ceil_div(n, size.outputs),), x, residual, norm_weight, weight, bias, y, total, outputs, eps,
        K=width, BN=size.outputs, BK=next_pow2(width), GATED=gated, AT_REST=isinstance(weight, nn.Parameter),
        num_warps=size.warps,
    )  # fmt: skip
    return y, total


def few_rows(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tiles: sizes.Tiles) -> Tensor:
    rows, (n, width) = len(x), weight.shape
    outputs = n // 2 if gated else n
    y = x.new_empty(rows, outputs)
    launch(
        _few_rows, (ceil_div(rows, tiles.rows), ceil_div(n, tiles.outputs)), x, weight, bias, y, rows, outputs, width,
        BM=tiles.rows, BN=tiles.outputs, BK=tiles.depth, GATED=gated, EVEN=width % tiles.depth == 0,
        PREFETCH=tiles.prefetch and width % 8 == 0 and weight.data_ptr() % 16 == 0,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
