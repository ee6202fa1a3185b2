"""The backward kernels. Each sum has a fixed order, and none uses atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels import dimensions, dot, load_each, load_weights, logit, weighted_sum
from .kernels_sinkhorn import cells, sinkhorn_backward


@triton.jit
def _products(
    DY: tl.tensor, X: tl.tensor, Products: tl.tensor,
    Update: tl.tensor, Post: tl.tensor, DUpdate: tl.tensor, DPost: tl.tensor,
    ROWS: tl.constexpr, G: tl.constexpr, N: tl.constexpr, C: tl.constexpr, LANES: tl.constexpr, V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For one token, the inner products of G of the ROWS of `DY[T, ROWS, C]` with each stream: `[T, ROWS, N]`.

    Given the update, also their products with it, and its gradient. Each thread sums its own V columns at a time.
    """
    groups: tl.constexpr = (ROWS + G - 1) // G
    others: tl.constexpr = N + (Update is not None)
    program = tl.program_id(0) if Update is None else tl.num_programs(0) - 1 - tl.program_id(0)
    t, first = (program // groups).to(tl.int64), program % groups * G
    join(PDL)
    if Update is not None:
        posts = load_each(Post + t * N, True, N, 1)
    totals = ()  # type: tuple
    for _ in tl.static_range(G * others):
        totals += (tl.zeros([LANES], tl.float32),)
    for start in range(0, C, LANES * V):
        c = start + tl.arange(0, LANES)[:, None] * V + tl.arange(0, V)[None, :]
        xs, dys = load_each(X + t * (N * C) + c, c < C, N, C), ()  # type: tuple, tuple
        for g in tl.static_range(G):
            dys += load_each(DY + (t * ROWS + tl.minimum(first + g, ROWS - 1)) * C + c, c < C, 1, 0)
        if Update is not None:
            xs += load_each(Update + t * C + c, c < C, 1, 0)
            if first == 0:
                rows = dys if G == ROWS else load_each(DY + t * (N * C) + c, c < C, N, C)
                tl.store(DUpdate + t * C + c, weighted_sum(tl.zeros([LANES, V], tl.float32), posts, rows), c < C)
        added = ()  # type: tuple
        for k in tl.static_range(G * others):
            added += (totals[k] + tl.sum(dys[k // others] * xs[k % others], 1),)
        totals = added
    for k in tl.static_range(G * others):
        row = first + k // others
        if k % others < N:
            tl.store(Products + (t * ROWS + row) * N + k % others, tl.sum(totals[k]), row < ROWS)
        else:
            tl.store(DPost + t * N + row, tl.sum(totals[k]), row < ROWS)


@triton.jit(do_not_specialize=["tokens", "tmax"])
def _coefficients_backward(
    Mix: tl.tensor, B: tl.tensor, AlphaPre: tl.tensor, AlphaPost: tl.tensor, AlphaRes: tl.tensor,
    DPre: tl.tensor, DPost: tl.tensor, DRes: tl.tensor, DRaw: tl.tensor, Shrink: tl.tensor, Shares: tl.tensor,
    tokens: tl.tensor, tmax: tl.tensor, sinkhorn_eps: tl.tensor, post_mult: tl.tensor,
    N: tl.constexpr, NP: tl.constexpr, K: tl.constexpr, BT: tl.constexpr, TRANSPOSE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`DRaw[T, M]` is the gradient of `x @ phi`, and `Shrink[T] * x` is what the norm adds to that of x.

    `Shares[programs, M + 3]` sums to the gradients of b and the three alphas.
    """
    M: tl.constexpr = N * (N + 2)
    first, share = tl.program_id(0).to(tl.int64) * BT, Shares + tl.program_id(0).to(tl.int64) * (M + 3)
    join(PDL)
    t, row, column = cells(first, N, NP, BT)
    m, live = 2 * N + row * N + column, (t < tokens) & (row < N) & (column < N)
    mix = tl.load(Mix + t * (M + 1) + m, live, 0.0)
    dres = tl.load(DRes + t * (N * N) + (column * N + row if TRANSPOSE else row * N + column), live, 0.0)
    dlogit = sinkhorn_backward(logit(mix, AlphaRes, B + m, live), dres, tmax, sinkhorn_eps, N, NP, BT)
    dlogit, alpha = tl.where(live, dlogit, 0.0), tl.load(AlphaRes).to(tl.float32)
    tl.store(DRaw + t * M + m, dlogit * alpha * tl.load(Mix + t * (M + 1) + M, live, 0.0), live)
    cell = tl.arange(0, NP * NP)
    db = tl.sum(tl.reshape(dlogit, [BT, NP * NP]), 0)
    tl.store(share + 2 * N + cell // NP * N + cell % NP, db, (cell // NP < N) & (cell % NP < N))
    dalpha = tl.sum(tl.reshape(dlogit * mix, [BT, NP * NP]), 1, keep_dims=True)
    tl.store(share + M + 2, tl.sum(dalpha))
    along_mix = dalpha * alpha

    own, j = first + tl.arange(0, BT)[:, None], tl.arange(0, NP)[None, :]
    gated, scale = (own < tokens) & (j < N), tl.load(Mix + own * (M + 1) + M, own < tokens, 0.0)
    for k in tl.static_range(2):
        Alpha, DGate = AlphaPost if k else AlphaPre, DPost if k else DPre
        gate_mix = tl.load(Mix + own * (M + 1) + k * N + j, gated, 0.0)
        z = logit(gate_mix, Alpha, B + k * N + j, j < N)
        dz = tl.load(DGate + own * N + j, gated, 0.0) * (post_mult if k else 1.0) * tl.sigmoid(z) * tl.sigmoid(-z)
        alpha, dgain = tl.load(Alpha).to(tl.float32), tl.sum(dz * gate_mix, 1, keep_dims=True)
        tl.store(DRaw + own * M + k * N + j, dz * alpha * scale, gated)
        tl.store(share + k * N + j, tl.sum(dz, 0, keep_dims=True), j < N)
        tl.store(share + M + k, tl.sum(dgain))
        along_mix += dgain * alpha
    tl.store(Shrink + own, -along_mix * scale * scale / K, own < tokens)


@triton.jit
def _carried(
    dx: tl.tensor, Pre: tl.tensor, din: tl.tensor, Res: tl.tensor, douts: tl.tuple, t: tl.tensor, live: tl.tensor,
    i: tl.tensor, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds what stream i gets through the sublayer's input and through the residual mix."""
    if Pre is not None:
        dx += load_weights(Pre + t * N + i, live, 1, 0)[0] * din
    if Res is not None:
        dx = weighted_sum(dx, load_weights(Res + t * (N * N) + i, live, N, N), douts)
    return dx


@triton.jit(do_not_specialize=["tokens"])
def _streams_backward(
    DX: tl.tensor, DIn: tl.tensor, Pre: tl.tensor, DOut: tl.tensor, Res: tl.tensor,
    X: tl.tensor, Phi: tl.tensor, DRaw: tl.tensor, Shrink: tl.tensor, DPhi: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, STAGES: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The streams' gradient in one pass, from whichever of its three branches are given.

    A program keeps BC columns of every stream and goes through its share of the tokens. With up to four streams, it
    holds those rows of phi, and given `DPhi[groups, N * C, M]`, sums their gradient too.
    """
    M: tl.constexpr = N * (N + 2)
    HELD: tl.constexpr = Phi is not None and M <= 32
    k, m = tl.program_id(0) * BC + tl.arange(0, BC), tl.arange(0, 32)
    c, blocks = k[None, :], tl.cdiv(tokens, BT)
    join(PDL)
    phis, dphis = (), ()  # type: tuple, tuple
    if HELD:
        for s in tl.static_range(N):
            phis += (tl.load(Phi + (s * C + c) * M + m[:, None], (c < C) & (m[:, None] < M), 0.0),)
            dphis += (tl.zeros([BC, 32], tl.float32),)
    for block in tl.range(tl.program_id(1), blocks, tl.num_programs(1), num_stages=STAGES):
        own = (blocks - 1 - block) * BT + tl.arange(0, BT).to(tl.int64)
        t = own[:, None]
        at, live, inside = t * (N * C) + c, t < tokens, (t < tokens) & (c < C)
        din = tl.load(DIn + t * C + c, inside, 0.0).to(tl.float32) if DIn is not None else 0.0
        douts = load_each(DOut + at, inside, N, C) if DOut is not None else 0.0
        shrink = load_weights(Shrink + own, own < tokens, 1, 0)[0] if Phi is not None else 0.0
        if HELD:
            draw = tl.load(DRaw + t * M + m[None, :], live & (m < M)[None, :], 0.0)
            xs, dxs, added = (), (), ()  # type: tuple, tuple, tuple
            for s in tl.static_range(N):
                xs += (tl.load(X + at + s * C, inside, 0.0),)
            for s in tl.static_range(N):
                dx = _carried(shrink * xs[s].to(tl.float32), Pre, din, Res, douts, own, own < tokens, s, N)
                dxs += (dot(draw, phis[s], dx, PRECISION).to(DX.dtype.element_ty),)
                if DPhi is not None:
                    added += (dot(tl.trans(xs[s]), draw, dphis[s], PRECISION),)
            for s in tl.static_range(N):
                tl.store(DX + at + s * C, dxs[s], inside)
            if DPhi is not None:
                dphis = added
        else:
            for i in tl.range(N, num_stages=1):
                dx = tl.zeros([BT, BC], tl.float32)
                if Phi is not None:
                    for start in tl.range(0, M, 32, num_stages=1):
                        j = start + m
                        draws = tl.load(DRaw + t * M + j[None, :], live & (j < M)[None, :], 0.0)
                        phi = tl.load(Phi + (i * C + c) * M + j[:, None], (c < C) & (j < M)[:, None], 0.0)
                        dx = dot(draws, phi, dx, PRECISION)
                    dx += shrink * tl.load(X + at + i * C, inside, 0.0).to(tl.float32)
                tl.store(DX + at + i * C, _carried(dx, Pre, din, Res, douts, own, own < tokens, i, N), inside)
    if DPhi is not None:
        for s in tl.static_range(N):
            rows = (tl.program_id(1).to(tl.int64) * N + s) * C + k[:, None]
            tl.store(DPhi + rows * M + m[None, :], dphis[s], (k[:, None] < C) & (m < M)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _phi_backward(
    X: tl.tensor, DRaw: tl.tensor, DPhi: tl.tensor, tokens: tl.tensor,
    K: tl.constexpr, M: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`x.T @ draw` over a share of the tokens, into `DPhi[groups, K, M]`."""
    m, k = tl.program_id(0) * 32 + tl.arange(0, 32)[None, :], tl.program_id(1) * BK + tl.arange(0, BK)
    join(PDL)
    acc = tl.zeros([BK, 32], tl.float32)
    for first in range(tl.program_id(2) * BT, tokens, tl.num_programs(2) * BT):
        t = first + tl.arange(0, BT)[:, None].to(tl.int64)
        x = tl.load(X + t * K + k[None, :], (t < tokens) & (k < K)[None, :], 0.0)
        acc = dot(tl.trans(x), tl.load(DRaw + t * M + m, (t < tokens) & (m < M), 0.0), acc, PRECISION)
    tl.store(DPhi + (tl.program_id(2).to(tl.int64) * K + k[:, None]) * M + m, acc, (k < K)[:, None] & (m < M))


@triton.jit(do_not_specialize=["rows", "groups"])
def _gates_backward(
    Shares: tl.tensor, DB: tl.tensor, DAlphaPre: tl.tensor, DAlphaPost: tl.tensor, DAlphaRes: tl.tensor,
    PhiShares: tl.tensor, DPhi: tl.tensor, rows: tl.tensor, groups: tl.tensor,
    K: tl.constexpr, M: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs sum a column of `Shares[rows, M + 3]` each, and the rest a block of `PhiShares`."""
    m, total = tl.program_id(0), tl.zeros([BLOCK], tl.float32)
    join(PDL)
    if m < M + 3:
        for first in range(0, rows, BLOCK):
            row = first + tl.arange(0, BLOCK).to(tl.int64)
            total += tl.load(Shares + row * (M + 3) + m, row < rows, 0.0)
        column = tl.sum(total)
        tl.store(DB + m, column, m < M)
        tl.store(DAlphaPre, column, m == M)
        tl.store(DAlphaPost, column, m == M + 1)
        tl.store(DAlphaRes, column, m == M + 2)
    elif DPhi is not None:
        at = (m - (M + 3)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        for group in tl.range(groups, loop_unroll_factor=4):
            total += tl.load(PhiShares + tl.cast(group, tl.int64) * (K * M) + at, at < K * M, 0.0)
        tl.store(DPhi + at, total, at < K * M)


def _launch_products(dy: Tensor, x: Tensor, *update: Tensor | None) -> Tensor:
    (tokens, n, width), rows = dimensions(x), int(dy.shape[1]) if dy.ndim == 3 else 1
    products, warps = x.new_empty(*dy.shape[:-1], n, dtype=torch.float32), sizes.products(rows, width).warps
    group = min(rows, 4 if n <= 8 else 2)
    launch(
        _products, (tokens * ceil_div(rows, group),), dy, x, products, *update, ROWS=rows, G=group, N=n, C=width,
        LANES=32 * warps, V=1 if width % 8 else 16 // x.itemsize, num_warps=warps,
        maxnreg=128 if rows == 1 and n <= sizes.NARROW else None,  # left to itself, ptxas takes 48 and spills
    )  # fmt: skip
    return products


@compilable
def mhc_pre_backward(din: Tensor, x: Tensor) -> Tensor:
    """The gradient of `h_pre`."""
    return _launch_products(din, x, *(None,) * 4)


@compilable
def mhc_post_backward(dout: Tensor, x: Tensor, update: Tensor, h_post: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the update, `h_post` and `h_res`."""
    dupdate, dpost = update.new_empty(update.shape), x.new_empty(h_post.shape, dtype=torch.float32)
    return dupdate, dpost, _launch_products(dout, x, update, h_post, dupdate, dpost)


def _precision(x: Tensor, phi: Tensor) -> str:
    """The gradient of the projection may be rounded to bf16 beside bf16 operands. It would not fit fp16's range."""
    return "ieee" if x.itemsize == 4 else "native" if x.dtype == phi.dtype == torch.bfloat16 else "tf32x3"


@compilable
def mhc_coefficients_backward(
    x: Tensor, mix: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor,
    dpre: Tensor, dpost: Tensor, dres: Tensor, tmax: int, sinkhorn_eps: float, post_mult: float, transpose: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """What `mhc_streams_backward` takes as `draw` and `shrink`, and `mhc_gates_backward` as `shares`."""
    tokens, n, width = dimensions(x)
    tile, m = sizes.sinkhorn_backward(n), n * (n + 2)
    draw = x.new_empty(tokens, m, dtype=x.dtype if _precision(x, phi) == "native" else torch.float32)
    shrink, shares = mix.new_empty(tokens), mix.new_empty(ceil_div(tokens, tile.tokens), m + 3)
    launch(
        _coefficients_backward, (shares.shape[0],), mix, b, alpha_pre, alpha_post, alpha_res, dpre, dpost, dres,
        draw, shrink, shares, tokens, tmax, sinkhorn_eps, post_mult,
        N=n, NP=next_pow2(n), K=n * width, BT=tile.tokens, TRANSPOSE=transpose, num_warps=tile.warps,
    )  # fmt: skip
    return draw, shrink, shares


def _groups(tokens: int, tile: sizes.Tile, programs: int) -> int:
    """Into how many shares the tokens go, given the programs that each share takes."""
    return torch.sym_min(max(tile.groups // programs, 1), ceil_div(tokens, tile.tokens))


@compilable
def mhc_streams_backward(
    x: Tensor, din: Tensor | None, h_pre: Tensor | None, dout: Tensor | None, h_res: Tensor | None,
    phi: Tensor | None, draw: Tensor | None, shrink: Tensor | None, needs_dphi: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradient of x, and shares of that of phi if it is needed. Without phi, x gives only its shape."""
    (tokens, n, width), precision = dimensions(x), "native" if phi is None else _precision(x, phi)
    native, m, dx = precision == "native", n * (n + 2), x.new_empty(tokens, n, width)
    tile = sizes.streams_backward(n, native and phi is not None)
    blocks, fused = ceil_div(width, tile.columns), needs_dphi and sizes.fuses_phi_backward(n, native)
    groups = _groups(tokens, tile, blocks)
    shares = x.new_empty(groups, n * width, m, dtype=torch.float32) if fused else None
    launch(
        _streams_backward, (blocks, groups), dx, din, h_pre, dout, h_res, x, phi, draw, shrink, shares, tokens,
        N=n, C=width, BT=tile.tokens, BC=tile.columns, STAGES=tile.stages, PRECISION=precision, num_warps=tile.warps,
    )  # fmt: skip
    if phi is None or not needs_dphi:
        return [dx]
    if shares is None:
        tile = sizes.phi_backward(native)
        grid = ceil_div(m, 32), ceil_div(n * width, tile.columns)
        shares = x.new_empty(_groups(tokens, tile, grid[0] * grid[1]), n * width, m, dtype=torch.float32)
        launch(
            _phi_backward, (*grid, shares.shape[0]), x, draw, shares, tokens, K=n * width, M=m,
            BT=tile.tokens, BK=tile.columns, PRECISION=precision, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return [dx, shares]


@compilable
def mhc_gates_backward(
    shares: Tensor, phi_shares: Tensor | None, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor,
    alpha_res: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The gradients of b and the alphas, then given its shares, that of phi."""
    gradients = [tensor.new_empty(tensor.shape) for tensor in (b, alpha_pre, alpha_post, alpha_res)]
    k, m, block = int(phi.shape[0]), int(phi.shape[1]), 512
    dphi, groups, blocks = None, 0, 0
    if phi_shares is not None:
        dphi, groups, blocks = phi.new_empty(k, m), phi_shares.shape[0], ceil_div(k * m, block)
    launch(
        _gates_backward, (m + 3 + blocks,), shares, *gradients, phi_shares, dphi, shares.shape[0], groups,
        K=k, M=m, BLOCK=block,
    )  # fmt: skip
    return gradients if dphi is None else [*gradients, dphi]
