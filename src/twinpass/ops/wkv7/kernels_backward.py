"""The gradients of r, log_w, k, a and b, a block at a time, from what the two scans left.

With u and its gradient known the recurrence is linear attention, so a block needs no inverse and can be long. It has
two sides, with a launch each. A side has two keys X, their values P, and a mark:

    side      X1  X2    P1  P2    mark
    reading   a   r     du  dy    the state before the block
    writing   b   k     u   v     the gradient of the state after it

A pair of tokens adds to log_w's gradient between them: it enters a running sum on one side and leaves on the other.
Both form it from the same rounded operands, so that it cancels. The reading side runs first, and leaves its
sums in `Half`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch, touch
from . import sizes
from .kernels_tiles import PRECISIONS, RANGE, exp, ones_where, operand, sums


@triton.jit
def _ahead(
    X: tl.tensor, tokens: tl.tensor, H: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, SQUARE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    half = tl.arange(0, 2 * (N if SQUARE else BLOCK))
    touch(X + (half // 2 * N if SQUARE else tl.minimum(half // 2, tokens - 1) * (H * N)) + half % 2 * (N // 2), PDL)


@triton.jit
def _scaled(pointers: tl.tensor, live: tl.tensor, log_scale: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return operand(tl.load(pointers, live, 0.0) * exp(log_scale), PRECISION)


@triton.jit
def _across(own: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if own.dtype == other.dtype and not own.dtype.is_fp32():
        return tl.dot(own, tl.trans(other))
    else:
        return tl.dot(own.to(tl.float32), tl.trans(other.to(tl.float32)), input_precision=PRECISION)


@triton.jit
def _within(
    total: tl.tensor, own: tl.tensor, other: tl.tensor, seen: tl.tensor, keys: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    weights = operand(tl.where(seen, _across(own, other, PRECISION), 0.0), PRECISION)
    return tl.dot(weights, keys, total, input_precision=PRECISION)


@triton.jit
def _from_here(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The sum of each row with all later ones."""
    if PRECISION == "tf32":
        later = (tl.arange(0, x.shape[0])[:, None] <= tl.arange(0, x.shape[0])[None, :]).to(tl.bfloat16)
        high = x.to(tl.bfloat16)
        return tl.dot(later, high, tl.dot(later, (x - high.to(tl.float32)).to(tl.bfloat16)))
    else:
        return tl.cumsum(x, 0, reverse=True)


@triton.jit
def _wide(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.float32)


@triton.jit
def _by_token(
    W: tl.tensor, X1: tl.tensor, X2: tl.tensor, P1: tl.tensor, P2: tl.tensor, Mark: tl.tensor,
    OtherX1: tl.tensor, OtherX2: tl.tensor, OtherP1: tl.tensor, OtherP2: tl.tensor, OtherMark: tl.tensor,
    DX1: tl.tensor, DX2: tl.tensor, Half: tl.tensor, DW: tl.tensor, key: tl.tensor, tokens: tl.tensor,
    STRIDE: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """For a block that decays too far to be scaled. RWKV-7's own decays never do."""
    value = tl.arange(0, N)[:, None]
    state, total = tl.load(Mark + key * N + value), tl.zeros(key.shape, tl.float32)
    if DW is None:
        for token in range(tokens):
            c, d = token * STRIDE + key, token * STRIDE + value
            da = tl.sum(state * _wide(P1 + d), 0, keep_dims=True)
            state *= exp(_wide(W + c))
            state += _wide(OtherP1 + d) * _wide(OtherX1 + c) + _wide(OtherP2 + d) * _wide(OtherX2 + c)
            dr = tl.sum(state * _wide(P2 + d), 0, keep_dims=True)
            tl.store(DX1 + c, da)
            tl.store(DX2 + c, dr)
            # Here it holds each token's own terms. The last also has what passes out of the block.
            ends = tl.sum(state * tl.load(OtherMark + key * N + value, token == tokens - 1, 0.0), 0, keep_dims=True)
            tl.store(Half + c - STRIDE, total + da * _wide(X1 + c), token > 0)
            total = dr * _wide(X2 + c) + ends
        tl.store(Half + (tokens - 1) * STRIDE + key, total)
    else:
        for step in range(tokens):
            c, d = (tokens - 1 - step) * STRIDE + key, (tokens - 1 - step) * STRIDE + value
            state += _wide(OtherP2 + d) * _wide(OtherX2 + c)
            db = tl.sum(state * _wide(P1 + d), 0, keep_dims=True)
            dk = tl.sum(state * _wide(P2 + d), 0, keep_dims=True)
            state = state * exp(_wide(W + c)) + _wide(OtherP1 + d) * _wide(OtherX1 + c)
            total += tl.load(Half + c) - db * _wide(X1 + c) - dk * _wide(X2 + c)
            tl.store(DX1 + c, db)
            tl.store(DX2 + c, dk)
            tl.store(DW + c, total)


@triton.jit
def _side(
    W: tl.tensor, X1: tl.tensor, X2: tl.tensor, P1: tl.tensor, P2: tl.tensor, Mark: tl.tensor,
    OtherX1: tl.tensor, OtherX2: tl.tensor, OtherP1: tl.tensor, OtherP2: tl.tensor, OtherMark: tl.tensor,
    DX1: tl.tensor, DX2: tl.tensor, Half: tl.tensor, DW: tl.tensor, Blocks: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BK: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BK keys of one block and head. The reading side has no DW."""
    own, part = (tl.program_id(0) // (N // BK)).to(tl.int64), tl.program_id(0) % (N // BK) * BK
    t, s, c = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :], part + tl.arange(0, BK)[None, :]
    join(PDL)
    first, end = tl.load(Blocks + own // H * 2), tl.load(Blocks + own // H * 2 + 1)
    start, live = (first.to(tl.int64) * H + own % H) * N, t < end - first
    W, X1, X2, P1, P2, DX1, DX2 = W + start, X1 + start, X2 + start, P1 + start, P2 + start, DX1 + start, DX2 + start
    OtherX1, OtherX2, OtherP1, OtherP2 = OtherX1 + start, OtherX2 + start, OtherP1 + start, OtherP2 + start
    Mark, OtherMark, Half = Mark + own * N * N, OtherMark + own * N * N, Half + start
    if DW is not None:
        DW += start
    at, values = t * (H * N) + c, t * (H * N) + tl.arange(0, N)[None, :]
    for i in tl.static_range(9 if AHEAD else 0):  # the loads below wait for each other
        _ahead((OtherX1, OtherX2, P1, P2, OtherP1, OtherP2, X1, X2, Mark)[i], end - first, H, N, BLOCK, i == 8, PDL)
    square, w = (part + tl.arange(0, BK)[:, None]) * N + tl.arange(0, N)[None, :], tl.load(W + at, live, 0.0)
    if tl.max(tl.sum(tl.abs(w.to(tl.float32)), 0)) < RANGE:
        through = sums(ones_where(t >= s, w), w, PRECISION)
        if DW is None:
            b, k = _scaled(OtherX1 + at, live, -through, PRECISION), _scaled(OtherX2 + at, live, -through, PRECISION)
            dy, mark = tl.load(P2 + values, live, 0.0), tl.load(Mark + square)
            u, v = tl.load(OtherP1 + values, live, 0.0), tl.load(OtherP2 + values, live, 0.0)
            dr = _within(
                _within(_across(dy, mark, PRECISION), dy, u, t >= s, b, PRECISION), dy, v, t >= s, k, PRECISION
            )
            tl.store(DX2 + at, dr * exp(through), live)
            ends, du = dr * _scaled(X2 + at, live, through, PRECISION), tl.load(P1 + values, live, 0.0)
            da = _within(_within(_across(du, mark, PRECISION), du, u, t > s, b, PRECISION), du, v, t > s, k, PRECISION)
            through -= tl.load(W + at, live, 0.0).to(tl.float32)
            tl.store(DX1 + at, da * exp(through), live)
            early = da * _scaled(X1 + at, live, through, PRECISION)
            tl.store(Half + at, _from_here(ends + early, PRECISION) - early, live)
        else:
            a, r = _scaled(OtherX1 + at, live, through - w, PRECISION), _scaled(OtherX2 + at, live, through, PRECISION)
            whole, mark = exp(tl.sum(w.to(tl.float32), 0, keep_dims=True)), tl.load(Mark + square)
            passing, ends = tl.sum(mark * tl.load(OtherMark + square), 1)[None, :] * whole, tl.zeros_like(through)
            du, dy = tl.load(OtherP1 + values, live, 0.0), tl.load(OtherP2 + values, live, 0.0)
            for i in tl.static_range(2):
                own_values = tl.load((P1, P2)[i] + values, live, 0.0)
                dx = _across(own_values, mark, PRECISION) * whole
                passing += tl.sum(dx * _scaled((X1, X2)[i] + at, live, -through, PRECISION), 0, keep_dims=True)
                dx = _within(_within(dx, own_values, du, t < s, a, PRECISION), own_values, dy, t <= s, r, PRECISION)
                tl.store((DX1, DX2)[i] + at, dx * exp(-through), live)
                ends += dx * _scaled((X1, X2)[i] + at, live, -through, PRECISION)
            tl.store(DW + at, tl.load(Half + at, live, 0.0) - _from_here(ends, PRECISION) + passing, live)
    else:
        _by_token(
            W, X1, X2, P1, P2, Mark, OtherX1, OtherX2, OtherP1, OtherP2, OtherMark, DX1, DX2, Half, DW, c, end - first,
            H * N, N,
        )  # fmt: skip


def gradients(log_w: Tensor, reading: list[Tensor], writing: list[Tensor], blocks: Tensor) -> list[Tensor]:
    """Each side is X1, X2, P1, P2 and the marks. Returns the gradients of a, r, b, k and log_w."""
    heads, dim, like = int(log_w.shape[1]), int(log_w.shape[2]), reading[0]
    results = [x.new_empty(x.shape) for x in (*reading[:2], *writing[:2], log_w)]
    keys, block = sizes.side_keys(dim, like.dtype == torch.bfloat16), sizes.block(like.itemsize)
    half, grid = like.new_empty(like.shape, dtype=torch.float32), (blocks.shape[0] * heads * (dim // keys),)
    constants = {"H": heads, "N": dim, "BK": keys, "BLOCK": block, "PRECISION": PRECISIONS[like.dtype]}
    constants |= {"num_warps": sizes.side(dim).warps, "AHEAD": sizes.side(dim).stages > 1}
    launch(_side, grid, log_w, *reading, *writing, *results[:2], half, None, blocks, **constants)
    launch(_side, grid, log_w, *writing, *reading, *results[2:4], half, results[4], blocks, **constants)
    return results
