"""The forward kernels. Streams are `[T, N, C]`, and a token has `M = N * (N + 2)` coefficients.

A tile of streams is a tuple of N tiles `[tokens, columns]`, so that mixing them moves nothing between threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_sinkhorn import cells, sinkhorn


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "native":
        acc = tl.dot(a, b, acc)
    else:
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision=PRECISION)
    return acc


@triton.jit
def load_each(At: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    """COUNT tiles in fp32, STRIDE apart."""
    tiles = ()  # type: tuple
    for i in tl.static_range(COUNT):
        tiles += (tl.load(At + i * STRIDE, inside, 0.0).to(tl.float32),)
    return tiles


@triton.jit
def load_weights(At: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    """COUNT columns `[tokens, 1]`. The addresses are flat, or a thread would load a weight for each of its columns."""
    weights = ()  # type: tuple
    for i in tl.static_range(COUNT):
        weights += (tl.load(At + i * STRIDE, live, 0.0).to(tl.float32)[:, None],)
    return weights


@triton.jit
def weighted_sum(total: tl.tensor, weights: tl.tuple, tiles: tl.tuple, FIRST: tl.constexpr = 0) -> tl.tensor:
    for i in tl.static_range(len(tiles)):
        total += weights[FIRST + i] * tiles[i]
    return total


@triton.jit
def _load_update(
    Update: tl.tensor, t: tl.tensor, c: tl.tensor, tokens: tl.tensor, dtype: tl.constexpr,
    C: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = (t < tokens) & (c < C)
    update = tl.load(Update + t * C + c, inside, 0.0).to(tl.float32)
    if PARTS:
        for part in tl.static_range(1, PARTS):
            update += tl.load(Update + (part * tokens + t) * C + c, inside, 0.0)
        update = update.to(dtype).to(tl.float32)
    return update


@triton.jit(do_not_specialize=["tokens"])
def _post(
    X: tl.tensor, Update: tl.tensor, Post: tl.tensor, Res: tl.tensor, Out: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, PARTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (C + BC - 1) // BC
    own = (tl.program_id(0) // blocks).to(tl.int64) * BT + tl.arange(0, BT)
    t, c = own[:, None], tl.program_id(0) % blocks * BC + tl.arange(0, BC)[None, :]
    at, inside = t * (N * C) + c, (t < tokens) & (c < C)
    join(PDL)
    xs, update = load_each(X + at, inside, N, C), _load_update(Update, t, c, tokens, X.dtype.element_ty, C, PARTS)
    for o in tl.range(N, loop_unroll_factor=N if N <= 4 else 1):
        post = load_weights(Post + own * N + o, own < tokens, 1, 0)[0]
        out = weighted_sum(post * update, load_weights(Res + (own * N + o) * N, own < tokens, N, 1), xs)
        tl.store(Out + at + o * C, out, inside)


@triton.jit
def _pinned(x: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """A 16-bit tile that the compiler cannot see through. It would compute it again in the tensor cores' layout."""
    if PDL:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    return x


@triton.jit(do_not_specialize=["tokens"])
def _project(
    X: tl.tensor, Update: tl.tensor, Post: tl.tensor, Res: tl.tensor, Out: tl.tensor, Phi: tl.tensor, Sums: tl.tensor,
    tokens: tl.tensor, N: tl.constexpr, C: tl.constexpr, M: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, BM: tl.constexpr, STAGES: tl.constexpr, PARTS: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Over one SPAN of the columns, `x @ phi` and the sum of squares, into `Sums[T, spans, M + 1]`.

    Given an update, the streams are first mixed and stored as `_post` does, which spares reading them again.
    """
    spans: tl.constexpr = (C + SPAN - 1) // SPAN
    span = tl.program_id(0) % spans
    own = (tl.program_id(0) // spans).to(tl.int64) * BT + tl.arange(0, BT)
    t, m = own[:, None], tl.program_id(1) * BM + tl.arange(0, BM)[None, :]
    join(PDL)
    if Update is not None:
        posts = load_weights(Post + own * N, own < tokens, N, 1)
        mixes = load_weights(Res + own * (N * N), own < tokens, N * N, 1)
    acc, squares = tl.zeros([BT, BM], tl.float32), tl.zeros([BT, BC], tl.float32)
    for step in tl.range(SPAN // BC, num_stages=STAGES):
        k = span * SPAN + step * BC + tl.arange(0, BC)
        at, inside = t * (N * C) + k[None, :], (t < tokens) & (k[None, :] < C)
        if Update is not None:
            xs = load_each(X + at, inside, N, C)
            update = _load_update(Update, t, k[None, :], tokens, X.dtype.element_ty, C, PARTS)
        for o in tl.static_range(N):
            phi = tl.load(Phi + (o * C + k[:, None]) * M + m, (k[:, None] < C) & (m < M), 0.0)
            if Update is not None:
                x = _pinned(weighted_sum(posts[o] * update, mixes, xs, o * N).to(Out.dtype.element_ty), PDL)
                tl.store(Out + at + o * C, x, inside)
            else:
                x = tl.load(X + at + o * C, inside, 0.0)
            acc = dot(x, phi, acc, PRECISION)
            squares += x.to(tl.float32) * x.to(tl.float32)
    row = Sums + (t * spans + span) * (M + 1)
    tl.store(row + m, acc, (t < tokens) & (m < M))
    tl.store(row + M, tl.sum(squares, 1, keep_dims=True), (t < tokens) & (tl.program_id(1) == 0))


@triton.jit
def _total(At: tl.tensor, live: tl.tensor, M: tl.constexpr, SPANS: tl.constexpr) -> tl.tensor:
    """Adds up what `_project` left at these places of a token's first span."""
    total = tl.load(At, live, 0.0)
    for span in tl.static_range(1, SPANS):
        total += tl.load(At + span * (M + 1), live, 0.0)
    return total


@triton.jit
def logit(mix: tl.tensor, Alpha: tl.tensor, B: tl.tensor, live: tl.tensor) -> tl.tensor:
    return mix * tl.load(Alpha).to(tl.float32) + tl.load(B, live, 0.0).to(tl.float32)


@triton.jit
def _keep_mix(
    Sums: tl.tensor, Mix: tl.tensor, t: tl.tensor, m: tl.tensor, live: tl.tensor, rms_eps: tl.tensor,
    K: tl.constexpr, M: tl.constexpr, SPANS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Column m of the normalised projection. `Mix[T, M + 1]` keeps it, and the inverse RMS, for the backward pass."""
    row = Sums + t * (SPANS * (M + 1))
    scale = tl.rsqrt(_total(row + M, live, M, SPANS) / K + rms_eps)
    mix = tl.where(live, _total(row + m, live, M, SPANS) * scale, 0.0)
    tl.store(Mix + t * (M + 1) + m, mix, live)
    tl.store(Mix + t * (M + 1) + M, scale, live & (m == 0))
    return mix


@triton.jit(do_not_specialize=["tokens", "tmax"])
def _coefficients(
    Sums: tl.tensor, B: tl.tensor, AlphaPre: tl.tensor, AlphaPost: tl.tensor, AlphaRes: tl.tensor,
    Mix: tl.tensor, Pre: tl.tensor, Post: tl.tensor, Res: tl.tensor, X: tl.tensor, In: tl.tensor, tokens: tl.tensor,
    tmax: tl.tensor, rms_eps: tl.tensor, pre_eps: tl.tensor, sinkhorn_eps: tl.tensor, post_mult: tl.tensor,
    N: tl.constexpr, NP: tl.constexpr, C: tl.constexpr, SPANS: tl.constexpr, GT: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, TRANSPOSE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs make the coefficients of GT tokens each. Given `In`, further programs collapse the streams
    meanwhile, with an `h_pre` of their own making."""
    M: tl.constexpr = N * (N + 2)
    gating = tl.cdiv(tokens, GT)
    join(PDL)
    if tl.program_id(0) < gating:
        first = tl.program_id(0).to(tl.int64) * GT
        t, row, column = cells(first, N, NP, GT)
        m, live = 2 * N + row * N + column, (t < tokens) & (row < N) & (column < N)
        mix = _keep_mix(Sums, Mix, t, m, live, rms_eps, N * C, M, SPANS)
        own = first + tl.arange(0, GT * 2 * NP) // (2 * NP)
        j = tl.arange(0, GT * 2 * NP) % (2 * NP)
        gated = (own < tokens) & (j < 2 * N)
        gate_mix = _keep_mix(Sums, Mix, own, j, gated, rms_eps, N * C, M, SPANS)
        gate = tl.sigmoid(logit(gate_mix, tl.where(j < N, AlphaPre, AlphaPost), B + j, gated))
        tl.store(Pre + own * N + j, gate + pre_eps, gated & (j < N))
        tl.store(Post + own * N + j - N, gate * post_mult, gated & (j >= N))
        res = sinkhorn(logit(mix, AlphaRes, B + m, live), tmax, sinkhorn_eps, N, NP, GT)
        tl.store(Res + t * (N * N) + (column * N + row if TRANSPOSE else row * N + column), res, live)
    elif In is not None:
        _collapse(X, In, Sums, B, AlphaPre, tokens, rms_eps, pre_eps, N, C, SPANS, BT, BC)


@triton.jit
def _tile_from_the_end(tokens: tl.tensor, C: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr) -> tuple:
    """Kernels take turns in direction, so that each starts on the tokens that the one before left in L2."""
    blocks: tl.constexpr = (C + BC - 1) // BC
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    t = (program // blocks).to(tl.int64) * BT + tl.arange(0, BT)
    c = program % blocks * BC + tl.arange(0, BC)[None, :]
    return t, c, (t[:, None] < tokens) & (c < C)


@triton.jit
def _collapse(
    X: tl.tensor, In: tl.tensor, Sums: tl.tensor, B: tl.tensor, AlphaPre: tl.tensor, tokens: tl.tensor,
    rms_eps: tl.tensor, pre_eps: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, SPANS: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    M: tl.constexpr = N * (N + 2)
    t, c, inside = _tile_from_the_end(tokens, C, BT, BC)
    xs, row = load_each(X + t[:, None] * (N * C) + c, inside, N, C), Sums + t * (SPANS * (M + 1))
    scale = tl.rsqrt(_total(row + M, t < tokens, M, SPANS) / (N * C) + rms_eps)
    pres = ()  # type: tuple
    for i in tl.static_range(N):
        mix = _total(row + i, t < tokens, M, SPANS) * scale
        pres += ((tl.sigmoid(logit(mix, AlphaPre, B + i, True)) + pre_eps)[:, None],)
    tl.store(In + t[:, None] * C + c, weighted_sum(tl.zeros([BT, BC], tl.float32), pres, xs), inside)


@triton.jit(do_not_specialize=["tokens"])
def _pre(
    X: tl.tensor, Pre: tl.tensor, In: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    t, c, inside = _tile_from_the_end(tokens, C, BT, BC)
    join(PDL)
    pres, xs = load_weights(Pre + t * N, t < tokens, N, 1), load_each(X + t[:, None] * (N * C) + c, inside, N, C)
    tl.store(In + t[:, None] * C + c, weighted_sum(tl.zeros([BT, BC], tl.float32), pres, xs), inside)


def dimensions(x: Tensor) -> tuple[int, int, int]:
    """The tokens stay symbolic under torch.compile."""
    return x.shape[0], int(x.shape[1]), int(x.shape[2])


def _programs(tokens: int, width: int, tile: sizes.Tile) -> int:
    return ceil_div(tokens, tile.tokens) * ceil_div(width, tile.columns)


def _parts(update: Tensor | None) -> int:
    return len(update) if update is not None and update.ndim == 3 else 0


@compilable
def mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    tokens, n, width = dimensions(x)
    x_in, tile = x.new_empty(tokens, width), sizes.pre(n, width)
    launch(
        _pre, (_programs(tokens, width, tile),), x, h_pre, x_in, tokens,
        N=n, C=width, BT=tile.tokens, BC=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    return x_in


@compilable
def mhc_post(x: Tensor, update: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    tokens, n, width = dimensions(x)
    out, tile = x.new_empty(tokens, n, width), sizes.post(n, width)
    launch(
        _post, (_programs(tokens, width, tile),), x, update, h_post, h_res, out, tokens,
        N=n, C=width, BT=tile.tokens, BC=tile.columns, PARTS=_parts(update), num_warps=tile.warps,
    )  # fmt: skip
    return out


def _launch_project(x: Tensor, phi: Tensor, mixing: tuple[Tensor | None, ...], exact: bool) -> Tensor:
    """`mixing` is the update, `h_post`, `h_res` and the output, or four times None."""
    (tokens, n, width), m, update = dimensions(x), int(phi.shape[1]), mixing[0]
    # TF32 holds every 16-bit value exactly.
    precision = "ieee" if x.itemsize == 4 else "native" if phi.dtype == x.dtype else "tf32" + "x3" * (phi.itemsize == 4)
    rule = sizes.project if update is None else sizes.post_project
    tile = rule(not exact and bool(tokens <= sizes.FEW_TOKENS), precision == "native")
    n, width = (1, n * width) if update is None else (n, width)
    span, block = ceil_div(width, tile.groups * tile.columns) * tile.columns, 32 if m <= 96 else 64
    sums = x.new_empty(tokens, ceil_div(width, span), m + 1, dtype=torch.float32)
    launch(
        _project, (ceil_div(tokens, tile.tokens) * sums.shape[1], ceil_div(m, block)), x, *mixing, phi, sums, tokens,
        N=n, C=width, M=m, SPAN=span, BT=tile.tokens, BC=tile.columns, BM=block, STAGES=tile.stages,
        PARTS=_parts(update), PRECISION=precision, num_warps=tile.warps,
    )  # fmt: skip
    return sums


@compilable
def mhc_project(x: Tensor, phi: Tensor, exact: bool) -> Tensor:
    return _launch_project(x, phi, (None,) * 4, exact)


@compilable
def mhc_post_project(
    x: Tensor, update: Tensor, h_post: Tensor, h_res: Tensor, phi: Tensor, exact: bool
) -> tuple[Tensor, Tensor]:
    """`mhc_post`, and `mhc_project` of its result."""
    if x.shape[1] > sizes.NARROW or x.itemsize == 4:
        out = mhc_post(x, update, h_post, h_res)
        return out, mhc_project(out, phi, exact)
    out = x.new_empty(x.shape)
    return out, _launch_project(x, phi, (update, h_post, h_res, out), exact)


@compilable
def mhc_coefficients(
    x: Tensor, sums: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor, collapse: bool,
    tmax: int, rms_eps: float, pre_eps: float, sinkhorn_eps: float, post_mult: float, transpose: bool,
) -> list[Tensor]:  # fmt: skip
    """The mix, `h_pre`, `h_post`, `h_res`, and with `collapse` the sublayer's input."""
    (tokens, n, width), spans = dimensions(x), int(sums.shape[1])
    results = [sums.new_empty(tokens, *shape) for shape in ((n * (n + 2) + 1,), (n,), (n,), (n, n))]
    x_in, tile = x.new_empty(tokens, width) if collapse else None, sizes.pre(n, width)
    gated = max(32 * tile.warps // max(next_pow2(n), 2) ** 2, 1)
    launch(
        _coefficients, (ceil_div(tokens, gated) + (_programs(tokens, width, tile) if collapse else 0),),
        sums, b, alpha_pre, alpha_post, alpha_res, *results, x, x_in, tokens,
        tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult,
        N=n, NP=next_pow2(n), C=width, SPANS=spans, GT=gated, BT=tile.tokens, BC=tile.columns,
        TRANSPOSE=transpose, num_warps=tile.warps,
    )  # fmt: skip
    return results if x_in is None else [*results, x_in]
