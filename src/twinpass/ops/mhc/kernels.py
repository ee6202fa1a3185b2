"""The forward kernels that pass over the streams: the projection by phi, the sublayer's input and the new streams.

The streams are `[T, N, C]`, and a token has `M = N * (N + 2)` coefficients. `kernels_sinkhorn.py` makes those from the
projection. The sublayer's output is called the update.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_tiles import (
    add_dot,
    add_weighted,
    count_tiles,
    load_coefficient,
    load_coefficients,
    load_tiles,
    streams_shape,
    tile_from_the_end,
)


@triton.jit(do_not_specialize=["tokens"])
def _mhc_pre(
    X: tl.tensor, HPre: tl.tensor,  # inputs: [T, N, C] and [T, N]
    XIn: tl.tensor,  # output: [T, C]
    tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the streams, weighted by `h_pre`, into the sublayer's input. The grid has a program for each tile."""
    token, column, mask = tile_from_the_end(tokens, C, BLOCK_T, BLOCK_C)
    join(PDL)
    h_pre = load_coefficients(HPre + token * N, token < tokens, COUNT=N, STRIDE=1)
    streams = load_tiles(X + token[:, None] * (N * C) + column, mask, COUNT=N, STRIDE=C)
    XInTile = XIn + token[:, None] * C + column
    tl.store(XInTile, add_weighted(tl.zeros([BLOCK_T, BLOCK_C], tl.float32), h_pre, streams), mask)


@triton.jit
def _load_update(
    Update: tl.tensor, row: tl.tensor, column: tl.tensor, tokens: tl.tensor,
    dtype: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a tile of `Update[T, C]` in fp32.

    With PARTS, the update is the sum of `Update[PARTS, T, C]`, rounded to `dtype` as if it had been stored.
    """
    mask = (row < tokens) & (column < C)
    update = tl.load(Update + row * C + column, mask, other=0.0).to(tl.float32)
    if PARTS:
        for part in tl.static_range(1, PARTS):
            update += tl.load(Update + (part * tokens + row) * C + column, mask, other=0.0)
        update = update.to(dtype).to(tl.float32)
    return update


@triton.jit(do_not_specialize=["tokens"])
def _mhc_post(
    X: tl.tensor, Update: tl.tensor,  # inputs: [T, N, C], and [T, C] or [PARTS, T, C]
    HPost: tl.tensor, HRes: tl.tensor,  # inputs: [T, N] and [T, N, N]
    Out: tl.tensor,  # output: [T, N, C]
    tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the new streams, `h_res @ x + h_post * update`. The grid has a program for each tile of `[T, C]`."""
    column_blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    token = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    row = token[:, None]
    column = tl.program_id(0) % column_blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    offsets = row * (N * C) + column
    mask = (row < tokens) & (column < C)
    join(PDL)
    streams = load_tiles(X + offsets, mask, COUNT=N, STRIDE=C)
    update = _load_update(Update, row, column, tokens, X.dtype.element_ty, C, PARTS)
    for stream in tl.range(N, loop_unroll_factor=N if N <= 4 else 1):
        out = load_coefficient(HPost + token * N + stream, token < tokens) * update
        h_res_row = load_coefficients(HRes + (token * N + stream) * N, token < tokens, COUNT=N, STRIDE=1)
        out = add_weighted(out, h_res_row, streams)
        tl.store(Out + offsets + stream * C, out, mask)


@triton.jit
def _opaque(tile: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """Return a 16-bit tile unchanged, through an instruction that the compiler cannot see through.

    The compiler would otherwise compute the tile a second time, in the tensor cores' layout. PDL stands for a GPU from
    Hopper on, and so keeps the assembly away from the interpreter.
    """
    if PDL:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)
    return tile


@triton.jit(do_not_specialize=["tokens"])
def _mhc_project(
    X: tl.tensor,  # input: [T, N, C]
    Update: tl.tensor, HPost: tl.tensor, HRes: tl.tensor, Out: tl.tensor,  # as `_mhc_post` takes them, or all None
    Phi: tl.tensor,  # input: [N * C, M]
    Sums: tl.tensor,  # output: [T, splits, M + 1]
    tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, M: tl.constexpr, SPLIT_C: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_M: tl.constexpr,
    STAGES: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute split-K partial sums of `x @ phi`, and in column M of `Sums`, of the squares of x.

    The grid is (blocks of tokens * splits, blocks of M). A split covers SPLIT_C columns of every stream. Given an
    update, the kernel first writes the new streams to `Out` and then projects those, which spares reading them again.
    """
    splits: tl.constexpr = (C + SPLIT_C - 1) // SPLIT_C
    split = tl.program_id(0) % splits
    token = (tl.program_id(0) // splits).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    row = token[:, None]
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    join(PDL)
    if Update is not None:
        h_post = load_coefficients(HPost + token * N, token < tokens, COUNT=N, STRIDE=1)
        h_res = load_coefficients(HRes + token * (N * N), token < tokens, COUNT=N * N, STRIDE=1)

    projection = tl.zeros([BLOCK_T, BLOCK_M], tl.float32)
    squares = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for step in tl.range(SPLIT_C // BLOCK_C, num_stages=STAGES):
        column = split * SPLIT_C + step * BLOCK_C + tl.arange(0, BLOCK_C)
        offsets = row * (N * C) + column[None, :]
        mask = (row < tokens) & (column[None, :] < C)
        if Update is not None:
            streams = load_tiles(X + offsets, mask, COUNT=N, STRIDE=C)
            update = _load_update(Update, row, column[None, :], tokens, X.dtype.element_ty, C, PARTS)
        for stream in tl.static_range(N):
            phi = tl.load(Phi + (stream * C + column[:, None]) * M + m, (column[:, None] < C) & (m < M), other=0.0)
            if Update is not None:
                out = add_weighted(h_post[stream] * update, h_res, streams, FIRST=stream * N)
                x = _opaque(out.to(Out.dtype.element_ty), PDL)
                tl.store(Out + offsets + stream * C, x, mask)
            else:
                x = tl.load(X + offsets + stream * C, mask, other=0.0)
            projection = add_dot(x, phi, projection, PRECISION)
            squares += x.to(tl.float32) * x.to(tl.float32)

    SumsRow = Sums + (row * splits + split) * (M + 1)
    tl.store(SumsRow + m, projection, (row < tokens) & (m < M))
    tl.store(SumsRow + M, tl.sum(squares, 1, keep_dims=True), (row < tokens) & (tl.program_id(1) == 0))


@compilable
def mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    """Return the sublayer's input `[T, C]`: the streams `x[T, N, C]`, summed with the weights `h_pre[T, N]`."""
    tokens, n, width = streams_shape(x)
    tile = sizes.pre(n, width)
    x_in = x.new_empty(tokens, width)
    launch(
        _mhc_pre, (count_tiles(tokens, width, tile),),
        x, h_pre, x_in, tokens,
        N=n, C=width, BLOCK_T=tile.tokens, BLOCK_C=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    return x_in


@compilable
def mhc_post(x: Tensor, update: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    """Return the new streams `[T, N, C]`. The update is `[T, C]`, or in split-K parts `[parts, T, C]`."""
    tokens, n, width = streams_shape(x)
    tile = sizes.post(n, width)
    out = x.new_empty(tokens, n, width)
    launch(
        _mhc_post, (count_tiles(tokens, width, tile),),
        x, update, h_post, h_res, out, tokens,
        N=n, C=width, BLOCK_T=tile.tokens, BLOCK_C=tile.columns, PARTS=_count_parts(update), num_warps=tile.warps,
    )  # fmt: skip
    return out


@compilable
def mhc_project(x: Tensor, phi: Tensor, exact: bool) -> Tensor:
    """Return the partial sums `[T, splits, M + 1]` of `x @ phi` and, in the last column, of the squares of x.

    With `exact`, the columns are split in the same way for any number of tokens.
    """
    return _launch_project(x, phi, exact)


@compilable
def mhc_post_project(
    x: Tensor, update: Tensor, h_post: Tensor, h_res: Tensor, phi: Tensor, exact: bool
) -> tuple[Tensor, Tensor]:
    """Return the new streams of `mhc_post`, and the sums of `mhc_project` for those new streams.

    One kernel does both if the streams are few and of a 16-bit dtype.
    """
    if x.shape[1] > sizes.FEW_STREAMS or x.itemsize == 4:
        out = mhc_post(x, update, h_post, h_res)
        return out, mhc_project(out, phi, exact)
    out = x.new_empty(x.shape)
    sums = _launch_project(x, phi, exact, update=update, h_post=h_post, h_res=h_res, out=out)
    return out, sums


def _launch_project(
    x: Tensor,
    phi: Tensor,
    exact: bool,
    *,
    update: Tensor | None = None,
    h_post: Tensor | None = None,
    h_res: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the projection's sums for x or, given all four keywords, for the new streams that it writes to `out`."""
    tokens, n, width = streams_shape(x)
    coefficient_count = int(phi.shape[1])
    precision = _forward_precision(x, phi)
    native = precision == "native"
    few_tokens = not exact and bool(tokens <= sizes.FEW_TOKENS)
    if update is None:
        tile = sizes.project(few_tokens, native)
        width = n * width  # nothing is mixed, so the kernel can treat the streams as one
        n = 1
    else:
        tile = sizes.post_project(few_tokens, native)
    split_width = ceil_div(width, tile.splits * tile.columns) * tile.columns
    splits = ceil_div(width, split_width)
    block_m = 32 if coefficient_count <= 96 else 64
    sums = x.new_empty(tokens, splits, coefficient_count + 1, dtype=torch.float32)
    grid = (ceil_div(tokens, tile.tokens) * splits, ceil_div(coefficient_count, block_m))
    launch(
        _mhc_project, grid,
        x, update, h_post, h_res, out, phi, sums, tokens,
        N=n, C=width, M=coefficient_count, SPLIT_C=split_width,
        BLOCK_T=tile.tokens, BLOCK_C=tile.columns, BLOCK_M=block_m,
        STAGES=tile.stages, PARTS=_count_parts(update), PRECISION=precision, num_warps=tile.warps,
    )  # fmt: skip
    return sums


def _forward_precision(x: Tensor, phi: Tensor) -> str:
    """Return the fastest precision of `add_dot` that keeps the accuracy of both operands."""
    if x.itemsize == 4:
        return "ieee"
    if phi.dtype == x.dtype:
        return "native"
    if phi.itemsize == 4:
        return "tf32x3"
    return "tf32"  # one operand is fp16 and the other bf16, and TF32 holds every value of both exactly


def _count_parts(update: Tensor | None) -> int:
    """Return the number of split-K parts of an update `[parts, T, C]`, or 0 if it is whole or absent."""
    return len(update) if update is not None and update.ndim == 3 else 0
