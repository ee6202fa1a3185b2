"""The backward kernels that pass over the streams, and the one that finishes the weights' gradients.

The streams are `[T, N, C]`, and a token has `M = N * (N + 2)` coefficients. Every sum has a fixed order and none uses
atomics, so the gradients have the same bits on every run.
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
    backward_precision,
    load_coefficient,
    load_coefficients,
    load_tiles,
    streams_shape,
)

_BLOCK_M = tl.constexpr(32)  # the columns of phi in one tile


@triton.jit
def _mhc_inner_products(
    Grad: tl.tensor, X: tl.tensor,  # inputs: [T, ROWS, C] and [T, N, C]
    Products: tl.tensor,  # output: [T, ROWS, N]
    Update: tl.tensor, HPost: tl.tensor,  # inputs: [T, C] and [T, N], or None
    GradUpdate: tl.tensor, GradHPost: tl.tensor,  # outputs: [T, C] and [T, N], or None
    ROWS: tl.constexpr, GROUP_ROWS: tl.constexpr, N: tl.constexpr, C: tl.constexpr,
    THREADS: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the inner product of each row of a token's gradient with each of its streams.

    For the gradient of the sublayer's input (one row) these are the gradient of `h_pre`. For that of the new streams
    (N rows) they are the gradient of `h_res`. Then the update is given too: the rows' products with it are the gradient
    of `h_post`, and their sum, weighted by `h_post`, is the update's gradient.

    A program takes GROUP_ROWS rows of one token. Each thread sums VECTOR neighbouring columns at a time, and the
    threads' totals are added only at the end.
    """
    groups: tl.constexpr = (ROWS + GROUP_ROWS - 1) // GROUP_ROWS
    OPERANDS: tl.constexpr = N if Update is None else N + 1  # the streams, and the update
    # Successive kernels take turns in direction, so that each starts on the tokens that the one before left in L2.
    program = tl.program_id(0) if Update is None else tl.num_programs(0) - 1 - tl.program_id(0)
    token = (program // groups).to(tl.int64)
    first_row = program % groups * GROUP_ROWS
    join(PDL)
    if Update is not None:
        h_post = load_tiles(HPost + token * N, mask=True, COUNT=N, STRIDE=1)

    # Total i is for row `first_row + i // OPERANDS` and operand `i % OPERANDS`.
    totals = ()  # type: tuple
    for _ in tl.static_range(GROUP_ROWS * OPERANDS):
        totals += (tl.zeros([THREADS], tl.float32),)
    for start in range(0, C, THREADS * VECTOR):
        column = start + tl.arange(0, THREADS)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
        operands = load_tiles(X + token * (N * C) + column, column < C, COUNT=N, STRIDE=C)
        grads = ()  # type: tuple
        for i in tl.static_range(GROUP_ROWS):
            GradRow = Grad + (token * ROWS + tl.minimum(first_row + i, ROWS - 1)) * C
            grads += load_tiles(GradRow + column, column < C, COUNT=1, STRIDE=0)
        if Update is not None:
            operands += load_tiles(Update + token * C + column, column < C, COUNT=1, STRIDE=0)
            if first_row == 0:  # one of the token's programs writes the update's gradient
                if GROUP_ROWS == ROWS:
                    all_grads = grads
                else:
                    all_grads = load_tiles(Grad + token * (N * C) + column, column < C, COUNT=N, STRIDE=C)
                GradUpdateTile = GradUpdate + token * C + column
                grad_update = add_weighted(tl.zeros([THREADS, VECTOR], tl.float32), h_post, all_grads)
                tl.store(GradUpdateTile, grad_update, column < C)
        new_totals = ()  # type: tuple
        for i in tl.static_range(GROUP_ROWS * OPERANDS):
            new_totals += (totals[i] + tl.sum(grads[i // OPERANDS] * operands[i % OPERANDS], 1),)
        totals = new_totals

    for i in tl.static_range(GROUP_ROWS * OPERANDS):
        row = first_row + i // OPERANDS
        if i % OPERANDS < N:
            tl.store(Products + (token * ROWS + row) * N + i % OPERANDS, tl.sum(totals[i]), row < ROWS)
        else:
            tl.store(GradHPost + token * N + row, tl.sum(totals[i]), row < ROWS)


@triton.jit
def _add_direct_paths(
    grad_x: tl.tensor,
    HPre: tl.tensor, grad_x_in: tl.tensor, HRes: tl.tensor, grad_out: tl.tuple,
    token: tl.tensor, token_mask: tl.tensor, stream: tl.tensor, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add to a stream's gradient what it gets through the sublayer's input and through the residual mix, if given."""
    if HPre is not None:
        grad_x += load_coefficient(HPre + token * N + stream, token_mask) * grad_x_in
    if HRes is not None:
        h_res_column = load_coefficients(HRes + token * (N * N) + stream, token_mask, COUNT=N, STRIDE=N)
        grad_x = add_weighted(grad_x, h_res_column, grad_out)
    return grad_x


@triton.jit(do_not_specialize=["tokens"])
def _mhc_streams_backward(
    GradX: tl.tensor,  # output: [T, N, C]
    GradXIn: tl.tensor, HPre: tl.tensor,  # the path through the sublayer's input: [T, C] and [T, N], or None
    GradOut: tl.tensor, HRes: tl.tensor,  # the path through the residual mix: [T, N, C] and [T, N, N], or None
    X: tl.tensor,  # input: [T, N, C], read only for the path through the coefficients
    Phi: tl.tensor, GradProjection: tl.tensor, RmsFactor: tl.tensor,  # that path: [N * C, M], [T, M] and [T], or None
    PhiPartials: tl.tensor,  # output: [token groups, N * C, M], or None
    tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Form the gradient of the streams in one pass, from whichever of its three paths are given.

    The grid is (blocks of columns, token groups). A program keeps BLOCK_C columns of every stream, and loops over its
    group's blocks of tokens, from the last. With up to four streams it holds its rows of phi throughout, and can then
    sum their gradient into `PhiPartials` too.
    """
    M: tl.constexpr = N * (N + 2)
    HOLDS_PHI: tl.constexpr = Phi is not None and M <= _BLOCK_M
    flat_column = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    m = tl.arange(0, _BLOCK_M)
    column = flat_column[None, :]
    token_blocks = tl.cdiv(tokens, BLOCK_T)
    join(PDL)
    phis = ()  # type: tuple
    grad_phis = ()  # type: tuple
    if HOLDS_PHI:
        for i in tl.static_range(N):
            phis += (tl.load(Phi + (i * C + column) * M + m[:, None], (column < C) & (m[:, None] < M), other=0.0),)
            grad_phis += (tl.zeros([BLOCK_C, _BLOCK_M], tl.float32),)

    for block in tl.range(tl.program_id(1), token_blocks, tl.num_programs(1), num_stages=STAGES):
        token = (token_blocks - 1 - block) * BLOCK_T + tl.arange(0, BLOCK_T).to(tl.int64)
        row = token[:, None]
        offsets = row * (N * C) + column
        row_mask = row < tokens
        mask = row_mask & (column < C)
        # The 0.0 of an absent path is never used.
        grad_x_in = 0.0 if GradXIn is None else tl.load(GradXIn + row * C + column, mask, other=0.0).to(tl.float32)
        grad_out = 0.0 if GradOut is None else load_tiles(GradOut + offsets, mask, COUNT=N, STRIDE=C)
        rms_factor = 0.0 if Phi is None else load_coefficient(RmsFactor + token, token < tokens)
        if HOLDS_PHI:
            grad_projection = tl.load(GradProjection + row * M + m[None, :], row_mask & (m < M)[None, :], other=0.0)
            streams = ()  # type: tuple
            for i in tl.static_range(N):
                streams += (tl.load(X + offsets + i * C, mask, other=0.0),)
            grad_streams = ()  # type: tuple
            new_grad_phis = ()  # type: tuple
            for i in tl.static_range(N):
                grad_x = rms_factor * streams[i].to(tl.float32)
                grad_x = _add_direct_paths(grad_x, HPre, grad_x_in, HRes, grad_out, token, token < tokens, i, N)
                grad_x = add_dot(grad_projection, phis[i], grad_x, PRECISION)
                grad_streams += (grad_x.to(GradX.dtype.element_ty),)
                if PhiPartials is not None:
                    new_grad_phis += (add_dot(tl.trans(streams[i]), grad_projection, grad_phis[i], PRECISION),)
            for i in tl.static_range(N):
                tl.store(GradX + offsets + i * C, grad_streams[i], mask)
            if PhiPartials is not None:
                grad_phis = new_grad_phis
        else:
            for stream in tl.range(N, num_stages=1):
                grad_x = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
                if Phi is not None:
                    for first_m in tl.range(0, M, _BLOCK_M, num_stages=1):
                        block_m = first_m + m
                        GradTile = GradProjection + row * M + block_m[None, :]
                        grad_projection = tl.load(GradTile, row_mask & (block_m < M)[None, :], other=0.0)
                        PhiTile = Phi + (stream * C + column) * M + block_m[:, None]
                        phi = tl.load(PhiTile, (column < C) & (block_m < M)[:, None], other=0.0)
                        grad_x = add_dot(grad_projection, phi, grad_x, PRECISION)
                    grad_x += rms_factor * tl.load(X + offsets + stream * C, mask, other=0.0).to(tl.float32)
                GradXTile = GradX + offsets + stream * C
                grad_x = _add_direct_paths(grad_x, HPre, grad_x_in, HRes, grad_out, token, token < tokens, stream, N)
                tl.store(GradXTile, grad_x, mask)

    if PhiPartials is not None:
        for i in tl.static_range(N):
            phi_row = (tl.program_id(1).to(tl.int64) * N + i) * C + flat_column[:, None]
            PartialsTile = PhiPartials + phi_row * M + m[None, :]
            tl.store(PartialsTile, grad_phis[i], (flat_column[:, None] < C) & (m < M)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _mhc_phi_backward(
    X: tl.tensor, GradProjection: tl.tensor,  # inputs: the flattened streams [T, K], and [T, M]
    PhiPartials: tl.tensor,  # output: [token groups, K, M]
    tokens: tl.tensor,
    K: tl.constexpr, M: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum `x.T @ grad_projection` over each group of tokens. The grid is (blocks of M, blocks of K, token groups)."""
    m = tl.program_id(0) * _BLOCK_M + tl.arange(0, _BLOCK_M)[None, :]
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    join(PDL)
    grad_phi = tl.zeros([BLOCK_K, _BLOCK_M], tl.float32)
    for first_token in range(tl.program_id(2) * BLOCK_T, tokens, tl.num_programs(2) * BLOCK_T):
        token = first_token + tl.arange(0, BLOCK_T)[:, None].to(tl.int64)
        x_transposed = tl.trans(tl.load(X + token * K + k[None, :], (token < tokens) & (k < K)[None, :], other=0.0))
        grad_projection = tl.load(GradProjection + token * M + m, (token < tokens) & (m < M), other=0.0)
        grad_phi = add_dot(x_transposed, grad_projection, grad_phi, PRECISION)
    phi_row = tl.program_id(2).to(tl.int64) * K + k[:, None]
    tl.store(PhiPartials + phi_row * M + m, grad_phi, (k < K)[:, None] & (m < M))


@triton.jit(do_not_specialize=["bias_groups", "phi_groups"])
def _mhc_weights_backward(
    BiasPartials: tl.tensor,  # input: [bias_groups, M + 3]
    GradB: tl.tensor, GradAlphaPre: tl.tensor, GradAlphaPost: tl.tensor, GradAlphaRes: tl.tensor,  # outputs
    PhiPartials: tl.tensor, GradPhi: tl.tensor,  # the input [phi_groups, K, M] and the output [K, M], or None
    bias_groups: tl.tensor, phi_groups: tl.tensor,
    K: tl.constexpr, M: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the weights' partial gradients over the groups of tokens.

    The first M + 3 programs sum a column of `BiasPartials` each. Each of the rest sums BLOCK elements of `GradPhi`.
    """
    program = tl.program_id(0)
    total = tl.zeros([BLOCK], tl.float32)
    join(PDL)
    if program < M + 3:
        for first_row in range(0, bias_groups, BLOCK):
            row = first_row + tl.arange(0, BLOCK).to(tl.int64)
            total += tl.load(BiasPartials + row * (M + 3) + program, row < bias_groups, other=0.0)
        column_sum = tl.sum(total)
        tl.store(GradB + program, column_sum, program < M)
        tl.store(GradAlphaPre, column_sum, program == M)
        tl.store(GradAlphaPost, column_sum, program == M + 1)
        tl.store(GradAlphaRes, column_sum, program == M + 2)
    elif GradPhi is not None:
        offsets = (program - (M + 3)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        for group in tl.range(phi_groups, loop_unroll_factor=4):
            total += tl.load(PhiPartials + tl.cast(group, tl.int64) * (K * M) + offsets, offsets < K * M, other=0.0)
        tl.store(GradPhi + offsets, total, offsets < K * M)


@compilable
def mhc_h_pre_backward(grad_x_in: Tensor, x: Tensor) -> Tensor:
    """Return the gradient `[T, N]` of `h_pre`, given that of the sublayer's input `[T, C]`."""
    return _launch_inner_products(grad_x_in, x)


@compilable
def mhc_post_backward(grad_out: Tensor, x: Tensor, update: Tensor, h_post: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the update, `h_post` and `h_res`, given that of the new streams `[T, N, C]`."""
    grad_update = update.new_empty(update.shape)
    grad_h_post = x.new_empty(h_post.shape, dtype=torch.float32)
    grad_h_res = _launch_inner_products(
        grad_out, x, update=update, h_post=h_post, grad_update=grad_update, grad_h_post=grad_h_post
    )
    return grad_update, grad_h_post, grad_h_res


def _launch_inner_products(
    grad: Tensor,
    x: Tensor,
    *,
    update: Tensor | None = None,
    h_post: Tensor | None = None,
    grad_update: Tensor | None = None,
    grad_h_post: Tensor | None = None,
) -> Tensor:
    """Return the inner products `[T, N]` of `grad[T, C]` with the streams, or `[T, N, N]` of `grad[T, N, C]`."""
    tokens, n, width = streams_shape(x)
    rows = int(grad.shape[1]) if grad.ndim == 3 else 1
    group_rows = min(rows, 4 if n <= 8 else 2)
    warps = sizes.inner_products(rows, width).warps
    vector = 16 // x.itemsize if width % 8 == 0 else 1
    max_registers = 128 if rows == 1 and n <= sizes.FEW_STREAMS else None  # left to itself, ptxas takes 48 and spills
    products = x.new_empty(*grad.shape[:-1], n, dtype=torch.float32)
    launch(
        _mhc_inner_products, (tokens * ceil_div(rows, group_rows),),
        grad, x, products,
        update, h_post, grad_update, grad_h_post,
        ROWS=rows, GROUP_ROWS=group_rows, N=n, C=width, THREADS=32 * warps, VECTOR=vector,
        num_warps=warps, maxnreg=max_registers,
    )  # fmt: skip
    return products


@compilable
def mhc_pre_streams_backward(x: Tensor, grad_x_in: Tensor, h_pre: Tensor) -> Tensor:
    """Return the gradient of x through `mhc_pre` alone. Of x, only the shape and the dtype are used."""
    grad_x, _ = _launch_streams_backward(x, grad_x_in=grad_x_in, h_pre=h_pre)
    return grad_x


@compilable
def mhc_post_streams_backward(x: Tensor, grad_out: Tensor, h_res: Tensor) -> Tensor:
    """Return the gradient of x through `mhc_post` alone. Of x, only the shape and the dtype are used."""
    grad_x, _ = _launch_streams_backward(x, grad_out=grad_out, h_res=h_res)
    return grad_x


@compilable
def mhc_streams_backward(
    x: Tensor,
    grad_x_in: Tensor | None,
    h_pre: Tensor | None,
    grad_out: Tensor | None,
    h_res: Tensor | None,
    phi: Tensor,
    grad_projection: Tensor,
    rms_factor: Tensor,
    needs_grad_phi: bool,
) -> list[Tensor]:
    """Return the gradient of x and, if `needs_grad_phi`, partial sums `[token groups, N * C, M]` of that of phi.

    x's gradient is the one through the coefficients, plus those through `h_pre` and `h_res` where they are given.
    """
    grad_x, phi_partials = _launch_streams_backward(
        x,
        grad_x_in=grad_x_in,
        h_pre=h_pre,
        grad_out=grad_out,
        h_res=h_res,
        phi=phi,
        grad_projection=grad_projection,
        rms_factor=rms_factor,
        needs_grad_phi=needs_grad_phi,
    )
    if not needs_grad_phi:
        return [grad_x]
    if phi_partials is None:
        phi_partials = _launch_phi_backward(x, grad_projection, backward_precision(x, phi))
    return [grad_x, phi_partials]


def _launch_streams_backward(
    x: Tensor,
    *,
    grad_x_in: Tensor | None = None,
    h_pre: Tensor | None = None,
    grad_out: Tensor | None = None,
    h_res: Tensor | None = None,
    phi: Tensor | None = None,
    grad_projection: Tensor | None = None,
    rms_factor: Tensor | None = None,
    needs_grad_phi: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of x, and the partial gradients of phi if they are needed and this kernel can sum them."""
    tokens, n, width = streams_shape(x)
    precision = "native" if phi is None else backward_precision(x, phi)
    native = phi is not None and precision == "native"
    tile = sizes.streams_backward(n, native)
    column_blocks = ceil_div(width, tile.columns)
    groups = _count_token_groups(tokens, tile, programs_per_group=column_blocks)
    grad_x = x.new_empty(tokens, n, width)
    phi_partials = None
    if needs_grad_phi and sizes.fuses_phi_backward(n, native):
        phi_partials = x.new_empty(groups, n * width, n * (n + 2), dtype=torch.float32)
    launch(
        _mhc_streams_backward, (column_blocks, groups),
        grad_x, grad_x_in, h_pre, grad_out, h_res,
        x, phi, grad_projection, rms_factor, phi_partials, tokens,
        N=n, C=width, BLOCK_T=tile.tokens, BLOCK_C=tile.columns, STAGES=tile.stages, PRECISION=precision,
        num_warps=tile.warps,
    )  # fmt: skip
    return grad_x, phi_partials


def _launch_phi_backward(x: Tensor, grad_projection: Tensor, precision: str) -> Tensor:
    """Return the partial gradients of phi, `[token groups, N * C, M]`, from a pass over x that does nothing else."""
    tokens, n, width = streams_shape(x)
    coefficient_count = n * (n + 2)
    tile = sizes.phi_backward(precision == "native")
    m_blocks = ceil_div(coefficient_count, _BLOCK_M.value)
    k_blocks = ceil_div(n * width, tile.columns)
    groups = _count_token_groups(tokens, tile, programs_per_group=m_blocks * k_blocks)
    phi_partials = x.new_empty(groups, n * width, coefficient_count, dtype=torch.float32)
    launch(
        _mhc_phi_backward, (m_blocks, k_blocks, groups),
        x, grad_projection, phi_partials, tokens,
        K=n * width, M=coefficient_count, BLOCK_T=tile.tokens, BLOCK_K=tile.columns, PRECISION=precision,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return phi_partials


def _count_token_groups(tokens: int, tile: sizes.MHCTile, programs_per_group: int) -> int:
    """Return into how many groups the blocks of tokens are dealt, for a grid of about `tile.programs`."""
    return torch.sym_min(max(tile.programs // programs_per_group, 1), ceil_div(tokens, tile.tokens))


@compilable
def mhc_weights_backward(
    bias_partials: Tensor,
    phi_partials: Tensor | None,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
) -> list[Tensor]:
    """Return the gradients of b and the three alphas and then, given its partial sums, that of phi."""
    grads = [weight.new_empty(weight.shape) for weight in (b, alpha_pre, alpha_post, alpha_res)]
    phi_rows, coefficient_count = map(int, phi.shape)
    block = 512
    programs = coefficient_count + 3
    grad_phi = None
    phi_groups = 0
    if phi_partials is not None:
        grad_phi = phi.new_empty(phi_rows, coefficient_count)
        phi_groups = phi_partials.shape[0]
        programs += ceil_div(phi_rows * coefficient_count, block)
    launch(
        _mhc_weights_backward, (programs,),
        bias_partials, *grads, phi_partials, grad_phi, bias_partials.shape[0], phi_groups,
        K=phi_rows, M=coefficient_count, BLOCK=block,
    )  # fmt: skip
    return grads if grad_phi is None else [*grads, grad_phi]
