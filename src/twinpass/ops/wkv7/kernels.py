"""WKV-7 a chunk at a time.

With `u = S @ a` for each token, a chunk that starts at the state S has

    u = inverse @ (a @ S.T + ak @ v)    y = r @ S.T + rb @ u + rk @ v    S = S * decay + u.T @ b + v.T @ k

where a and r are decayed from the chunk's start, b and k to its end, and `ak` holds the decayed products of each a with
each earlier k. The gradients obey the same equations backward in time, with (b, k, dy) in place of (a, r, v).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .kernels_tiles import CHUNK, PRECISIONS, RANGE, exp, ones_where, operand, sums


@triton.jit
def _invert(ab: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of `I - ab`, by doubling its diagonal blocks. A power series would cancel if a key repeats."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, ab, 0.0))
    for level in tl.static_range(1, 4):
        half, corners = operand(inverse, PRECISION), tl.where((t ^ s) >> level == 1, ab, 0.0)
        product = operand(tl.dot(half, corners, input_precision=PRECISION), PRECISION)
        inverse = tl.dot(product, half, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _pairs(
    R: tl.tensor, W: tl.tensor, K: tl.tensor, A: tl.tensor, B: tl.tensor, Blocks: tl.tensor, Pairs: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For one chunk and head: inverse, ak, rb and rk, then the decay."""
    head, chunk = tl.program_id(0) % H, tl.program_id(0) // H
    t, s, c = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, N)[None, :]
    join(PDL)
    block = Blocks + chunk // (BLOCK // CHUNK) * 2
    first, end = tl.load(block) + chunk % (BLOCK // CHUNK) * CHUNK, tl.load(block + 1)
    if first >= end:
        return
    start, at, live = (first.to(tl.int64) * H + head) * N, t * (H * N) + c, t < end - first
    out, w = Pairs + tl.program_id(0).to(tl.int64) * (4 * CHUNK * CHUNK + N), tl.load(W + start + at, live, 0.0)
    r, a = tl.load(R + start + at, live, 0.0).to(tl.float32), tl.load(A + start + at, live, 0.0).to(tl.float32)
    k, b = tl.load(K + start + at, live, 0.0).to(tl.float32), tl.load(B + start + at, live, 0.0).to(tl.float32)
    through = sums(ones_where(t >= s, w), w, PRECISION)
    tl.store(out + 4 * CHUNK * CHUNK + c + 0 * t, exp(through), t == CHUNK - 1)
    if tl.max(tl.abs(through)) < RANGE:
        r, a = operand(r * exp(through), PRECISION), operand(a * exp(through - w.to(tl.float32)), PRECISION)
        ks, bs = tl.trans(operand(k * exp(-through), PRECISION)), tl.trans(operand(b * exp(-through), PRECISION))
        ab, ak = tl.dot(a, bs, input_precision=PRECISION), tl.dot(a, ks, input_precision=PRECISION)
        rb, rk = tl.dot(r, bs, input_precision=PRECISION), tl.dot(r, ks, input_precision=PRECISION)
    else:
        ab = tl.zeros([CHUNK, CHUNK], tl.float32)
        ak, rb, rk = ab, ab, ab
        for earlier in range(tl.minimum(end - first, CHUNK)):
            own = start + earlier * (H * N) + c
            own_k, own_b = tl.load(K + own).to(tl.float32), tl.load(B + own).to(tl.float32)
            seen_r = r * exp(sums(ones_where((t >= s) & (s > earlier), w), w, PRECISION))
            seen_a = a * exp(sums(ones_where((t > s) & (s > earlier), w), w, PRECISION))
            ab = tl.where(s == earlier, tl.sum(seen_a * own_b, 1, keep_dims=True), ab)
            ak = tl.where(s == earlier, tl.sum(seen_a * own_k, 1, keep_dims=True), ak)
            rb = tl.where(s == earlier, tl.sum(seen_r * own_b, 1, keep_dims=True), rb)
            rk = tl.where(s == earlier, tl.sum(seen_r * own_k, 1, keep_dims=True), rk)
    out += t * CHUNK + s
    tl.store(out, operand(_invert(operand(tl.where(t > s, ab, 0.0), PRECISION), PRECISION), PRECISION))
    tl.store(out + CHUNK * CHUNK, operand(tl.where(t > s, ak, 0.0), PRECISION))
    tl.store(out + 2 * CHUNK * CHUNK, operand(tl.where(t >= s, rb, 0.0), PRECISION))
    tl.store(out + 3 * CHUNK * CHUNK, operand(tl.where(t >= s, rk, 0.0), PRECISION))


@triton.jit(do_not_specialize=["split"])
def _scan(
    R: tl.tensor, W: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor, Pairs: tl.tensor,
    Pieces: tl.tensor, Initial: tl.tensor, Links: tl.tensor, Final: tl.tensor, Y: tl.tensor, U: tl.tensor,
    Marks: tl.tensor, split: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BV: tl.constexpr, BLOCK: tl.constexpr, REVERSE: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program carries BV rows of a state through one piece. All is transposed, so that those rows fill a tensor core.

    Without Y it finds the piece's map of states, `S @ M + C`: rows from N on start as the identity and become M.
    """
    head, piece, per = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64), BLOCK // CHUNK
    value, key = tl.program_id(1) * BV + tl.arange(0, BV)[:, None], tl.arange(0, N)[None, :]
    t, s, c = tl.arange(0, CHUNK)[None, :], tl.arange(0, CHUNK)[:, None], tl.arange(0, N)[:, None]
    join(PDL)
    row = Pieces + piece * 7
    first, tokens, block = tl.load(row).to(tl.int64), tl.load(row + 1) - tl.load(row), tl.load(row + 2).to(tl.int64)
    slot, link = (tl.load(row + 3).to(tl.int64) * H + head) * N * N, (piece * H + head) * 2 * N * N
    last = tl.load(row + 5) == (0 if REVERSE else tl.load(row + 6) - 1)
    if Y is None:
        state, tokens = tl.where(value == N + key, 1.0, 0.0), tl.where(last, 0, tokens)
    elif piece < split:
        state = tl.load(Links + link + value * N + key)
    elif Initial is None:
        state = tl.zeros([BV, N], tl.float32)
    else:
        state = tl.load(Initial + slot + value * N + key, tl.load(row + 4) == 0, 0.0)
    steps = tl.cdiv(tokens, CHUNK)
    for step in tl.range(steps, num_stages=STAGES):
        chunk = steps - 1 - step if REVERSE else step
        start, live = ((first + chunk * CHUNK) * H + head) * N, t < tokens - chunk * CHUNK
        at, value_at = t * (H * N) + c, t * (H * N) + value
        pairs = Pairs + ((block * per + chunk) * H + head) * (4 * CHUNK * CHUNK + N)
        square = pairs + (s * CHUNK + t if REVERSE else t * CHUNK + s)
        w, v = (
            tl.load(W + start + at, live, 0.0),
            tl.load(V + start + value_at, live & (tl.program_id(1) < N // BV), 0.0),
        )
        v, after = v.to(tl.float32), exp(sums(w, ones_where(s > t, w), PRECISION))
        a = tl.load(A + start + at, live, 0.0) * exp(sums(w, ones_where(s < t, w), PRECISION))
        r = operand(tl.load(R + start + at, live, 0.0) * exp(sums(w, ones_where(s <= t, w), PRECISION)), PRECISION)
        b = tl.load(B + start + at, live, 0.0) * after
        k = operand(tl.load(K + start + at, live, 0.0) * after, PRECISION)
        ak, rb = tl.load(square + CHUNK * CHUNK), tl.load(square + 2 * CHUNK * CHUNK)
        if REVERSE:
            a, r, b, k, ak, rb = b, k, a, r, rb, ak
        old = operand(state, PRECISION)
        if Marks is not None:  # noqa: SIM102 (this test is made at compile time)
            if (chunk % per == (per - 1 if REVERSE else 0)) | (step == 0):
                tl.store(Marks + ((block + chunk // per) * H + head) * N * N + key * N + value, old)
        u = tl.dot(old, operand(a, PRECISION), tl.dot(v, ak, input_precision=PRECISION), input_precision=PRECISION)
        if PRECISION == "tf32":  # a repeated key leaves u far smaller than the state
            u = tl.dot(old, a - operand(a, PRECISION), u, input_precision=PRECISION)
        u = operand(tl.dot(operand(u, PRECISION), tl.load(square), input_precision=PRECISION), PRECISION)
        if Y is not None:
            y = tl.dot(v, tl.load(square + 3 * CHUNK * CHUNK), input_precision=PRECISION)
            y = tl.dot(u, rb, tl.dot(old, r, y, input_precision=PRECISION), input_precision=PRECISION)
            tl.store(Y + start + value_at, y, live)
        if U is not None:
            tl.store(U + start + value_at, u, live)
        state *= tl.load(pairs + 4 * CHUNK * CHUNK + key)
        state = tl.dot(v, tl.trans(k), state, input_precision=PRECISION)
        state = tl.dot(u, tl.trans(operand(b, PRECISION)), state, input_precision=PRECISION)
    if Y is None:
        tl.store(Links + link + value * N + key, state)
    elif Final is not None:
        tl.store(Final + slot + value * N + key, state, last)


@triton.jit
def _link(
    Links: tl.tensor, Pieces: tl.tensor, Initial: tl.tensor, H: tl.constexpr, N: tl.constexpr, REVERSE: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Walks a split sequence, and replaces each piece's C with the state at which the piece starts."""
    head, piece = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64)
    key = tl.arange(0, N)[None, :]
    at, row = (tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]) * N + key, Pieces + piece * 7
    join(PDL)
    count, state = tl.where(tl.load(row + 5) == 0, tl.load(row + 6), 0), tl.zeros([16, N], tl.float32)
    if Initial is not None:
        state = tl.load(Initial + (tl.load(row + 3).to(tl.int64) * H + head) * N * N + at, tl.load(row + 4) == 0, 0.0)
    for step in range(count):
        link = Links + ((piece + (count - 1 - step if REVERSE else step)) * H + head) * 2 * N * N
        added, kept = tl.load(link + at), tl.load(link + (N + tl.arange(0, N)[:, None]) * N + key)
        following = tl.dot(state, kept, added, input_precision=PRECISION)
        tl.debug_barrier()
        tl.store(link + at, state)
        state = following


def find_pairs(inputs: list[Tensor], blocks: Tensor) -> Tensor:
    r, log_w, k, _, a, b = inputs
    heads, dim, block = int(r.shape[1]), int(r.shape[2]), sizes.block(r.itemsize)
    chunks, size = blocks.shape[0] * (block // sizes.CHUNK), sizes.pairs(dim)
    pairs = r.new_empty(chunks, heads, 4 * sizes.CHUNK**2 + dim, dtype=torch.float32)
    launch(
        _pairs, (chunks * heads,), r, log_w, k, a, b, blocks, pairs,
        H=heads, N=dim, BLOCK=block, PRECISION=PRECISIONS[r.dtype], num_warps=size.warps, maxnreg=size.registers,
    )  # fmt: skip
    return pairs


def scan(
    inputs: list[Tensor], pairs: Tensor, pieces: Tensor, split: int, reverse: bool, initial: Tensor | None,
    final: Tensor | None, y: Tensor, u: Tensor | None = None, marks: Tensor | None = None,
) -> None:  # fmt: skip
    """Fills y, and those given of `final`, u and `marks`, the transposed state on entering each block."""
    r = inputs[0]
    heads, dim, precision = int(r.shape[1]), int(r.shape[2]), PRECISIONS[r.dtype]
    rows, size = sizes.value_rows(dim, r.itemsize), sizes.scan(dim)
    links = r.new_empty(max(split, 1), heads, 2 * dim, dim, dtype=torch.float32)
    shape: dict[str, Any] = {"H": heads, "N": dim, "REVERSE": reverse}
    constants: dict[str, Any] = {**shape, "BV": rows, "BLOCK": sizes.block(r.itemsize), "STAGES": size.stages}
    constants |= {"PRECISION": precision, "num_warps": size.warps, "maxnreg": size.registers}
    given = (*inputs, pairs, pieces)
    launch(_scan, (split * heads, 2 * dim // rows), *given, None, links, None, None, None, None, split, **constants)
    exact = "ieee" if precision == "ieee" else "tf32x3"
    launch(_link, (split * heads, dim // 16), links, pieces, initial, PRECISION=exact, num_stages=1, **shape)
    launch(
        _scan, (pieces.shape[0] * heads, dim // rows), *given, initial, links, final, y, u, marks, split, **constants
    )
