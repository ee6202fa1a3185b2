"""Sinkhorn's iteration on tiles `[tokens, NP, NP]`, and its gradient. NP is n rounded up to a power of two."""

import triton
import triton.language as tl

_SEGMENT = tl.constexpr(10)  # iterations whose results the backward pass holds in registers at a time


@triton.jit
def cells(first: tl.tensor, N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The token, row and column of each cell of BT matrices, flat, so that one matrix lies in neighbouring threads."""
    at = tl.arange(0, BT * NP * NP)
    return first + at // (NP * NP), at // NP % NP, at % NP


@triton.jit
def _softmax(
    logits: tl.tensor, eps: tl.tensor, N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The softmax, the matrix that the iteration starts from, and the terms added to row and column sums."""
    row, column = tl.arange(0, NP)[None, :, None], tl.arange(0, NP)[None, None, :]
    logits = tl.where(column < N, tl.reshape(logits, [BT, NP, NP]), -float("inf"))
    p = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    p = tl.where(row < N, p / tl.sum(p, 2, keep_dims=True), 0.0)
    start = tl.where((row < N) & (column < N), p + eps, 0.0)
    return p, start, tl.where(row < N, eps, 1.0), tl.where(column < N, eps, 1.0)


@triton.jit
def _iterate(h: tl.tensor, row_eps: tl.tensor, column_eps: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """The softmax stands in for the first step's division by row sums."""
    for step in range(steps):
        h = tl.where(step > 0, h / (tl.sum(h, 2, keep_dims=True) + row_eps), h)
        h /= tl.sum(h, 1, keep_dims=True) + column_eps
    return h


@triton.jit
def sinkhorn(
    logits: tl.tensor, tmax: tl.tensor, eps: tl.tensor, N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr
) -> tl.tensor:
    _, h, row_eps, column_eps = _softmax(logits, eps, N, NP, BT)
    return tl.reshape(_iterate(h, row_eps, column_eps, tmax), [BT * NP * NP])


@triton.jit
def sinkhorn_backward(
    logits: tl.tensor, dh: tl.tensor, tmax: tl.tensor, eps: tl.tensor,
    N: tl.constexpr, NP: tl.constexpr, BT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Goes through the segments from the last, and recomputes each from the logits.

    Back through `y = x * r`, where `r = 1 / (sum(x) + eps)`, the gradient g becomes `(g - sum(g * y)) * r`.
    """
    p, start, row_eps, column_eps = _softmax(logits, eps, N, NP, BT)
    g = tl.reshape(dh, [BT, NP, NP])
    for done in range(0, tmax, _SEGMENT):
        first = tmax - done - _SEGMENT  # steps before 0 do nothing
        h = _iterate(start, row_eps, column_eps, first)
        history = ()  # type: tuple
        for k in tl.static_range(2 * _SEGMENT):
            active = first + k // 2 >= 1 - k % 2
            r = tl.where(active, 1 / (tl.sum(h, 2 - k % 2, keep_dims=True) + (column_eps if k % 2 else row_eps)), 1.0)
            h *= r
            history += (tl.where(active, h, 0.0), r)
        for k in tl.static_range(2 * _SEGMENT - 1, -1, -1):
            g = (g - tl.sum(g * history[2 * k], 2 - k % 2, keep_dims=True)) * history[2 * k + 1]
    return tl.reshape(p * (g - tl.sum(g * p, 2, keep_dims=True)), [BT * NP * NP])
