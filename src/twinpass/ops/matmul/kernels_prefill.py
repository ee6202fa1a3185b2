"""The projection of many rows that stands in for cuBLAS where a row's bits must not depend on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import gated as swiglu
from ..moe.kernels_tiles import accumulate
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes

BAND = tl.constexpr(8)  # tiles of rows that go through the weight together, so that both operands stay in L2


@triton.jit(do_not_specialize=["rows"])
def _many_rows(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Y: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    width: tl.tensor, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATED: tl.constexpr, EVEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each sum runs along the whole width in order, as in `_few_rows`. Gate and up alternate in a tile's columns."""
    span: tl.constexpr = BN // 2 if GATED else BN
    across, j, k = BAND * tl.cdiv(outputs, span), tl.arange(0, BN), tl.arange(0, BK)
    top, within = tl.program_id(0) // across * BAND, tl.program_id(0) % across
    height = tl.minimum(tl.cdiv(rows, BM) - top, BAND)
    m, start = (top + within % height) * BM + tl.arange(0, BM), within // height * span
    n = tl.minimum(start + j // (BN // span), outputs - 1) + j % (BN // span) * outputs
    xs = X + tl.minimum(m, rows - 1).to(tl.int64)[:, None] * width + k[None, :]
    weights, acc = Weight + n.to(tl.int64)[None, :] * width + k[:, None], tl.zeros([BM, BN], tl.float32)
    join(PDL)
    for at in range(0, width, BK):
        if EVEN:
            x, weight = tl.load(xs), tl.load(weights)
        else:
            x, weight = tl.load(xs, k[None, :] < width - at, 0.0), tl.load(weights, k[:, None] < width - at, 0.0)
        acc = accumulate(acc, x, weight)
        xs += BK
        weights += BK
    if Bias is not None:
        acc += tl.load(Bias + n).to(tl.float32)[None, :]
    y = acc.to(Y.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [BM, span, 2]))
        y = swiglu(gate, up)
    column = start + tl.arange(0, span)[None, :]
    tl.store(Y + m.to(tl.int64)[:, None] * outputs + column, y, (m[:, None] < rows) & (column < outputs))


def many_rows(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, block: sizes.Block) -> Tensor:
    rows, (n, width) = len(x), weight.shape
    y = x.new_empty(rows, n // 2 if gated else n)
    launch(
        _many_rows, (ceil_div(rows, block.rows) * ceil_div(n, block.outputs),), x, weight, bias, y, *y.shape, width,
        BM=block.rows, BN=block.outputs, BK=block.depth, GATED=gated, EVEN=width % block.depth == 0,
        num_warps=block.warps, num_stages=block.stages,
    )  # fmt: skip
    return y
