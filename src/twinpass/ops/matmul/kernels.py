import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..activation.kernels import gated as swiglu
from ..norm.kernels import inverse_rms, touch_weight
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, prefetch, release
from . import sizes


@triton.jit
def _weight_rows(
    block: tl.tensor, j: tl.tensor, outputs: tl.tensor, BN: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """Row j of a program's BN rows of the weight, clamped into range. Gated, its gate rows precede its up rows."""
    span: tl.constexpr = BN // 2 if GATED else BN
    return (tl.minimum(block * span + j % span, outputs - 1) + j // span * outputs).to(tl.int64)


@triton.jit
def _finish(
    acc: tl.tensor, Y: tl.tensor, live: tl.tensor, block: tl.tensor, outputs: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Round, apply SwiGLU and store `acc[BN, BM]` at the row pointers `Y[1, BM]`."""
    y = acc.to(Y.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(y, [2, BN // 2, BM]), 1, 2, 0))
        column = block * (BN // 2) + tl.arange(0, BN // 2)[:, None]
        tl.store(Y + column, swiglu(gate, up), live & (column < outputs))
    else:
        column = block * BN + tl.arange(0, BN)[:, None]
        tl.store(Y + column, y, live & (column < outputs))


@triton.jit
def _one_row(
    X: tl.tensor, Residual: tl.tensor, NormWeight: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    Y: tl.tensor, Total: tl.tensor, outputs: tl.tensor, eps: tl.tensor,
    K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATED: tl.constexpr, AT_REST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    block, k = tl.program_id(0), tl.arange(0, BK)[None, :]
    n = _weight_rows(block, tl.arange(0, BN)[:, None], outputs, BN, GATED)
    if NormWeight is not None:
        touch_weight(NormWeight, K, PDL)
    if AT_REST:
        release(PDL)
    else:
        join(PDL)
    weight = tl.load(Weight + n * K + k, k < K, 0.0, eviction_policy="evict_first")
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
    acc = tl.sum(weight.to(tl.float32) * x, 1, keep_dims=True)
    if Bias is not None:
        acc += tl.load(Bias + n).to(tl.float32)
    row = tl.zeros([1, 1], tl.int32)
    _finish(acc, Y + row, row == 0, block, outputs, 1, BN, GATED)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, width: tl.tensor, span: tl.tensor, ahead: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATED: tl.constexpr, EVEN: tl.constexpr,
    THREADS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies BN rows of the weight by BM of x, over one `span` of their width.

    The weight is the left operand, because Hopper's matrix unit takes 64 rows there and as few as 8 on the right.
    """
    first, block, part = tl.program_id(0) * BM, tl.program_id(1), tl.program_id(2)
    start, m, n = part * span, first + tl.arange(0, BM), _weight_rows(block, tl.arange(0, BN), outputs, BN, GATED)
    if PDL:  # noqa: SIM102 (this test is made at compile time)
        if (first == 0) & (ahead > 0):
            thread = tl.arange(0, THREADS)
            size = tl.where(thread < BN, tl.minimum(ahead, width - start) * 2, 0)
            prefetch(Weight + _weight_rows(block, thread % BN, outputs, BN, GATED) * width + start, size)
    join(PDL)
    acc = tl.zeros([BN, BM], tl.float32)
    k = tl.arange(0, BK)[None, :]
    xs, weights = X + m[:, None] * width + start + k, Weight + n[:, None] * width + start + k
    for at in range(start, tl.minimum(start + span, width), BK):
        if EVEN:
            x, weight = tl.load(xs, m[:, None] < rows, 0.0), tl.load(weights)
        else:
            x, weight = tl.load(xs, (m[:, None] < rows) & (k < width - at), 0.0), tl.load(weights, k < width - at, 0.0)
        acc = tl.dot(weight, tl.trans(x), acc)
        xs += BK
        weights += BK
    if Bias is not None:
        acc += tl.load(Bias + n, part == 0, 0.0).to(tl.float32)[:, None]
    _finish(acc, Y + (part * rows + m[None, :]) * outputs, m[None, :] < rows, block, outputs, BM, BN, GATED)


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
    """`[T, N]`, or if the tiles divide the width, fp32 parts `[S, T, N]`."""
    rows, (n, width) = len(x), weight.shape
    outputs, span = n // 2 if gated else n, ceil_div(width, tiles.parts * tiles.depth) * tiles.depth
    parts = ceil_div(width, span)
    y = x.new_empty(rows, outputs) if parts == 1 else x.new_empty(parts, rows, outputs, dtype=torch.float32)
    ahead = min(tiles.ahead, span) if width % 8 == weight.data_ptr() % 16 == 0 else 0
    launch(
        _few_rows, (ceil_div(rows, tiles.rows), ceil_div(n, tiles.outputs), parts), x, weight, bias, y,
        rows, outputs, width, span, ahead,
        BM=tiles.rows, BN=tiles.outputs, BK=tiles.depth, GATED=gated, EVEN=width % tiles.depth == 0,
        THREADS=32 * tiles.warps, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
