"""The kernels between the projection and the coefficients, forward and backward.

`h_pre` and `h_post` are sigmoids of their logits, and are called the gates here. `h_res` comes from Sinkhorn's
iteration, which runs in registers on tiles `[tokens, N_PAD, N_PAD]`. N_PAD is N rounded up to a power of two. The
logits are `alpha * mix + b`, where `mix[T, M]` is the projection divided by the RMS of the token's streams.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_tiles import add_weighted, backward_precision, count_tiles, load_tiles, streams_shape, tile_from_the_end

_SEGMENT = tl.constexpr(10)  # the number of iterations whose results the backward pass holds in registers at a time


@triton.jit
def _matrix_cells(first_token: tl.tensor, N_PAD: tl.constexpr, BLOCK_T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the token, row and column of each cell of BLOCK_T matrices.

    All three are flat, `[BLOCK_T * N_PAD * N_PAD]`, so that one matrix lies in neighbouring threads.
    """
    cell = tl.arange(0, BLOCK_T * N_PAD * N_PAD)
    token = first_token + cell // (N_PAD * N_PAD)
    row = cell // N_PAD % N_PAD
    column = cell % N_PAD
    return token, row, column


@triton.jit
def _sinkhorn_start(
    logits: tl.tensor, eps: tl.tensor, N: tl.constexpr, N_PAD: tl.constexpr, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the rows' softmax, the matrices that the iteration starts from, and the terms for row and column sums.

    Those terms are `eps`, but 1 in the padding, whose sums are 0.
    """
    row = tl.arange(0, N_PAD)[None, :, None]
    column = tl.arange(0, N_PAD)[None, None, :]
    logits = tl.where(column < N, tl.reshape(logits, [BLOCK_T, N_PAD, N_PAD]), -float("inf"))
    exps = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    softmax = tl.where(row < N, exps / tl.sum(exps, 2, keep_dims=True), 0.0)
    start = tl.where((row < N) & (column < N), softmax + eps, 0.0)
    row_eps = tl.where(row < N, eps, 1.0)
    column_eps = tl.where(column < N, eps, 1.0)
    return softmax, start, row_eps, column_eps


@triton.jit
def _sinkhorn_iterate(matrix: tl.tensor, row_eps: tl.tensor, column_eps: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Normalise the rows and then the columns, `steps` times. In step 0 the softmax has done the rows already."""
    for step in range(steps):
        matrix = tl.where(step > 0, matrix / (tl.sum(matrix, 2, keep_dims=True) + row_eps), matrix)
        matrix /= tl.sum(matrix, 1, keep_dims=True) + column_eps
    return matrix


@triton.jit
def _sinkhorn(
    logits: tl.tensor, tmax: tl.tensor, eps: tl.tensor, N: tl.constexpr, N_PAD: tl.constexpr, BLOCK_T: tl.constexpr
) -> tl.tensor:
    """Return `h_res` for its logits. Both are flat, in the order of `_matrix_cells`."""
    _, start, row_eps, column_eps = _sinkhorn_start(logits, eps, N, N_PAD, BLOCK_T)
    h_res = _sinkhorn_iterate(start, row_eps, column_eps, tmax)
    return tl.reshape(h_res, [BLOCK_T * N_PAD * N_PAD])


@triton.jit
def _normalize(matrix: tl.tensor, eps: tl.tensor, active: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Divide the matrices by their sums along AXIS, if `active`. Also return what `_normalize_backward` takes."""
    scale = tl.where(active, 1 / (tl.sum(matrix, AXIS, keep_dims=True) + eps), 1.0)
    matrix *= scale
    output = tl.where(active, matrix, 0.0)  # with an output of 0 and a scale of 1, the gradient passes unchanged
    return matrix, output, scale


@triton.jit
def _normalize_backward(grad: tl.tensor, output: tl.tensor, scale: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Take a gradient back through `output = input * scale`, where `scale = 1 / (sum(input, AXIS) + eps)`."""
    return (grad - tl.sum(grad * output, AXIS, keep_dims=True)) * scale


@triton.jit
def _sinkhorn_backward(
    logits: tl.tensor, grad_h_res: tl.tensor, tmax: tl.tensor, eps: tl.tensor,
    N: tl.constexpr, N_PAD: tl.constexpr, BLOCK_T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the gradient of the logits of `h_res`. All three are flat, in the order of `_matrix_cells`.

    The forward pass saved none of its iterations. This goes through them in segments, from the last, and recomputes
    each segment from the logits.
    """
    softmax, start, row_eps, column_eps = _sinkhorn_start(logits, eps, N, N_PAD, BLOCK_T)
    grad = tl.reshape(grad_h_res, [BLOCK_T, N_PAD, N_PAD])
    for steps_done in range(0, tmax, _SEGMENT):
        first_step = tmax - steps_done - _SEGMENT  # it may be negative, and steps before 0 do nothing
        matrix = _sinkhorn_iterate(start, row_eps, column_eps, first_step)
        row_outputs, row_scales = (), ()  # type: tuple, tuple
        column_outputs, column_scales = (), ()  # type: tuple, tuple
        for step in tl.static_range(_SEGMENT):
            matrix, output, row_scale = _normalize(matrix, row_eps, first_step + step >= 1, AXIS=2)
            row_outputs += (output,)
            row_scales += (row_scale,)
            matrix, output, column_scale = _normalize(matrix, column_eps, first_step + step >= 0, AXIS=1)
            column_outputs += (output,)
            column_scales += (column_scale,)
        for step in tl.static_range(_SEGMENT - 1, -1, -1):
            grad = _normalize_backward(grad, column_outputs[step], column_scales[step], AXIS=1)
            grad = _normalize_backward(grad, row_outputs[step], row_scales[step], AXIS=2)
    grad_logits = softmax * (grad - tl.sum(grad * softmax, 2, keep_dims=True))
    return tl.reshape(grad_logits, [BLOCK_T * N_PAD * N_PAD])


@triton.jit
def _logits(mix: tl.tensor, Alpha: tl.tensor, B: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `alpha * mix + b` in fp32. B points at the bias of each element of `mix`."""
    return mix * tl.load(Alpha).to(tl.float32) + tl.load(B, mask, other=0.0).to(tl.float32)


@triton.jit
def _sum_splits(FirstSplit: tl.tensor, mask: tl.tensor, M: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """Add up the projection's `Sums[T, SPLITS, M + 1]` over the splits, given pointers into the first split."""
    total = tl.load(FirstSplit, mask, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(FirstSplit + split * (M + 1), mask, other=0.0)
    return total


@triton.jit
def _compute_mix(
    Sums: tl.tensor, Mix: tl.tensor, token: tl.tensor, m: tl.tensor, mask: tl.tensor, rms_eps: tl.tensor,
    K: tl.constexpr, M: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `mix[token, m]`, where the RMS is over a token's `K = N * C` values.

    For the backward pass, it is also stored in `Mix[T, M + 1]`, whose last column gets the inverse RMS.
    """
    SumsRow = Sums + token * (SPLITS * (M + 1))
    inverse_rms = tl.rsqrt(_sum_splits(SumsRow + M, mask, M, SPLITS) / K + rms_eps)
    mix = tl.where(mask, _sum_splits(SumsRow + m, mask, M, SPLITS) * inverse_rms, 0.0)
    tl.store(Mix + token * (M + 1) + m, mix, mask)
    tl.store(Mix + token * (M + 1) + M, inverse_rms, mask & (m == 0))
    return mix


@triton.jit
def _write_sublayer_input(
    X: tl.tensor, XIn: tl.tensor, Sums: tl.tensor, B: tl.tensor, AlphaPre: tl.tensor,
    tokens: tl.tensor, rms_eps: tl.tensor, pre_eps: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the sublayer's input. It computes `h_pre` again, since it cannot wait for another program."""
    M: tl.constexpr = N * (N + 2)
    token, column, mask = tile_from_the_end(tokens, C, BLOCK_T, BLOCK_C)
    streams = load_tiles(X + token[:, None] * (N * C) + column, mask, COUNT=N, STRIDE=C)
    SumsRow = Sums + token * (SPLITS * (M + 1))
    inverse_rms = tl.rsqrt(_sum_splits(SumsRow + M, token < tokens, M, SPLITS) / (N * C) + rms_eps)
    h_pre = ()  # type: tuple
    for stream in tl.static_range(N):
        mix = _sum_splits(SumsRow + stream, token < tokens, M, SPLITS) * inverse_rms
        gate = tl.sigmoid(_logits(mix, AlphaPre, B + stream, mask=True))
        h_pre += ((gate + pre_eps)[:, None],)
    XInTile = XIn + token[:, None] * C + column
    tl.store(XInTile, add_weighted(tl.zeros([BLOCK_T, BLOCK_C], tl.float32), h_pre, streams), mask)


@triton.jit(do_not_specialize=["tokens", "tmax"])
def _mhc_coefficients(
    Sums: tl.tensor,  # input: [T, SPLITS, M + 1]
    B: tl.tensor, AlphaPre: tl.tensor, AlphaPost: tl.tensor, AlphaRes: tl.tensor,  # inputs: [M] and three scalars
    Mix: tl.tensor,  # output: [T, M + 1]
    HPre: tl.tensor, HPost: tl.tensor, HRes: tl.tensor,  # outputs: [T, N], [T, N] and [T, N, N]
    X: tl.tensor, XIn: tl.tensor,  # the input [T, N, C], and the output [T, C] or None
    tokens: tl.tensor,
    tmax: tl.tensor, rms_eps: tl.tensor, pre_eps: tl.tensor, sinkhorn_eps: tl.tensor, post_mult: tl.tensor,
    N: tl.constexpr, N_PAD: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr, SINKHORN_T: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, TRANSPOSE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Turn the projection's sums into the coefficients and, given `XIn`, write the sublayer's input meanwhile.

    The first programs of the grid make the coefficients of SINKHORN_T tokens each. Each of the rest writes a tile
    `[BLOCK_T, BLOCK_C]` of `XIn`.
    """
    M: tl.constexpr = N * (N + 2)
    sinkhorn_programs = tl.cdiv(tokens, SINKHORN_T)
    join(PDL)
    if tl.program_id(0) < sinkhorn_programs:
        first_token = tl.program_id(0).to(tl.int64) * SINKHORN_T
        token, row, column = _matrix_cells(first_token, N_PAD, SINKHORN_T)
        res_m = 2 * N + row * N + column
        res_mask = (token < tokens) & (row < N) & (column < N)
        res_mix = _compute_mix(Sums, Mix, token, res_m, res_mask, rms_eps, N * C, M, SPLITS)

        # Both gates are made at once: the first N columns of the mix are for `h_pre`, and the next N for `h_post`.
        gate_token = first_token + tl.arange(0, SINKHORN_T * 2 * N_PAD) // (2 * N_PAD)
        gate_m = tl.arange(0, SINKHORN_T * 2 * N_PAD) % (2 * N_PAD)
        gate_mask = (gate_token < tokens) & (gate_m < 2 * N)
        gate_mix = _compute_mix(Sums, Mix, gate_token, gate_m, gate_mask, rms_eps, N * C, M, SPLITS)
        Alpha = tl.where(gate_m < N, AlphaPre, AlphaPost)
        gate = tl.sigmoid(_logits(gate_mix, Alpha, B + gate_m, gate_mask))
        tl.store(HPre + gate_token * N + gate_m, gate + pre_eps, gate_mask & (gate_m < N))
        tl.store(HPost + gate_token * N + gate_m - N, gate * post_mult, gate_mask & (gate_m >= N))

        res_logits = _logits(res_mix, AlphaRes, B + res_m, res_mask)
        h_res = _sinkhorn(res_logits, tmax, sinkhorn_eps, N, N_PAD, SINKHORN_T)
        tl.store(HRes + token * (N * N) + (column * N + row if TRANSPOSE else row * N + column), h_res, res_mask)
    elif XIn is not None:
        _write_sublayer_input(X, XIn, Sums, B, AlphaPre, tokens, rms_eps, pre_eps, N, C, SPLITS, BLOCK_T, BLOCK_C)


@triton.jit(do_not_specialize=["tokens", "tmax"])
def _mhc_coefficients_backward(
    Mix: tl.tensor,  # input: [T, M + 1], with the inverse RMS in the last column
    B: tl.tensor, AlphaPre: tl.tensor, AlphaPost: tl.tensor, AlphaRes: tl.tensor,  # inputs: [M] and three scalars
    GradHPre: tl.tensor, GradHPost: tl.tensor, GradHRes: tl.tensor,  # inputs: [T, N], [T, N] and [T, N, N]
    GradProjection: tl.tensor, RmsFactor: tl.tensor, BiasPartials: tl.tensor,  # outputs: [T, M], [T], [programs, M + 3]
    tokens: tl.tensor, tmax: tl.tensor, sinkhorn_eps: tl.tensor, post_mult: tl.tensor,
    N: tl.constexpr, N_PAD: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr, TRANSPOSE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take the coefficients' gradients back to the projection, the RMS, b and the alphas.

    Each program takes BLOCK_T tokens, and K is `N * C`. `mhc_coefficients_backward` describes the outputs.
    """
    M: tl.constexpr = N * (N + 2)
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_T
    PartialsRow = BiasPartials + tl.program_id(0).to(tl.int64) * (M + 3)
    join(PDL)

    # Back from `h_res`.
    token, row, column = _matrix_cells(first_token, N_PAD, BLOCK_T)
    m = 2 * N + row * N + column
    mask = (token < tokens) & (row < N) & (column < N)
    mix = tl.load(Mix + token * (M + 1) + m, mask, other=0.0)
    GradCells = GradHRes + token * (N * N) + (column * N + row if TRANSPOSE else row * N + column)
    grad_h_res = tl.load(GradCells, mask, other=0.0)
    logits = _logits(mix, AlphaRes, B + m, mask)
    grad_logits = _sinkhorn_backward(logits, grad_h_res, tmax, sinkhorn_eps, N, N_PAD, BLOCK_T)
    grad_logits = tl.where(mask, grad_logits, 0.0)
    alpha = tl.load(AlphaRes).to(tl.float32)
    GradResProjection = GradProjection + token * M + m
    tl.store(GradResProjection, grad_logits * alpha * tl.load(Mix + token * (M + 1) + M, mask, other=0.0), mask)
    cell = tl.arange(0, N_PAD * N_PAD)
    grad_b = tl.sum(tl.reshape(grad_logits, [BLOCK_T, N_PAD * N_PAD]), 0)
    tl.store(PartialsRow + 2 * N + cell // N_PAD * N + cell % N_PAD, grad_b, (cell // N_PAD < N) & (cell % N_PAD < N))
    grad_alpha = tl.sum(tl.reshape(grad_logits * mix, [BLOCK_T, N_PAD * N_PAD]), 1, keep_dims=True)  # [BLOCK_T, 1]
    tl.store(PartialsRow + M + 2, tl.sum(grad_alpha))
    mix_dot_grad = grad_alpha * alpha  # each token's inner product of the mix with its gradient

    # Back from `h_pre`, which is gate 0, and from `h_post`, which is gate 1.
    gate_token = first_token + tl.arange(0, BLOCK_T)[:, None]
    stream = tl.arange(0, N_PAD)[None, :]
    gate_mask = (gate_token < tokens) & (stream < N)
    inverse_rms = tl.load(Mix + gate_token * (M + 1) + M, gate_token < tokens, other=0.0)
    for gate in tl.static_range(2):
        Alpha = AlphaPre if gate == 0 else AlphaPost
        GradGate = GradHPre if gate == 0 else GradHPost
        mix = tl.load(Mix + gate_token * (M + 1) + gate * N + stream, gate_mask, other=0.0)
        logits = _logits(mix, Alpha, B + gate * N + stream, stream < N)
        grad_gate = tl.load(GradGate + gate_token * N + stream, gate_mask, other=0.0)
        grad_sigmoid = grad_gate * (1.0 if gate == 0 else post_mult)
        grad_logits = grad_sigmoid * tl.sigmoid(logits) * tl.sigmoid(-logits)
        alpha = tl.load(Alpha).to(tl.float32)
        grad_alpha = tl.sum(grad_logits * mix, 1, keep_dims=True)
        tl.store(GradProjection + gate_token * M + gate * N + stream, grad_logits * alpha * inverse_rms, gate_mask)
        tl.store(PartialsRow + gate * N + stream, tl.sum(grad_logits, 0, keep_dims=True), stream < N)
        tl.store(PartialsRow + M + gate, tl.sum(grad_alpha))
        mix_dot_grad += grad_alpha * alpha

    tl.store(RmsFactor + gate_token, -mix_dot_grad * inverse_rms * inverse_rms / K, gate_token < tokens)


@compilable
def mhc_coefficients(
    x: Tensor,
    sums: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    with_x_in: bool,
    tmax: int,
    rms_eps: float,
    pre_eps: float,
    sinkhorn_eps: float,
    post_mult: float,
    transpose: bool,
) -> list[Tensor]:
    """Return `mix[T, M + 1]`, `h_pre`, `h_post` and `h_res`, and if `with_x_in`, the sublayer's input `[T, C]`.

    `sums` comes from `mhc_project`. The last six arguments are the fields of `MHCSettings`.
    """
    tokens, n, width = streams_shape(x)
    mix = sums.new_empty(tokens, n * (n + 2) + 1)
    h_pre = sums.new_empty(tokens, n)
    h_post = sums.new_empty(tokens, n)
    h_res = sums.new_empty(tokens, n, n)
    x_in = x.new_empty(tokens, width) if with_x_in else None

    tile = sizes.pre(n, width)
    cells_per_token = max(next_pow2(n), 2) ** 2
    sinkhorn_tokens = max(32 * tile.warps // cells_per_token, 1)  # a cell for each thread
    programs = ceil_div(tokens, sinkhorn_tokens)
    if with_x_in:
        programs += count_tiles(tokens, width, tile)
    launch(
        _mhc_coefficients, (programs,),
        sums, b, alpha_pre, alpha_post, alpha_res,
        mix, h_pre, h_post, h_res,
        x, x_in, tokens,
        tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult,
        N=n, N_PAD=next_pow2(n), C=width, SPLITS=int(sums.shape[1]), SINKHORN_T=sinkhorn_tokens,
        BLOCK_T=tile.tokens, BLOCK_C=tile.columns, TRANSPOSE=transpose, num_warps=tile.warps,
    )  # fmt: skip
    results = [mix, h_pre, h_post, h_res]
    return results if x_in is None else [*results, x_in]


@compilable
def mhc_coefficients_backward(
    x: Tensor,
    mix: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    grad_h_pre: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor,
    tmax: int,
    sinkhorn_eps: float,
    post_mult: float,
    transpose: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return three tensors from which `kernels_backward.py` finishes the gradients of x and the weights.

    - `grad_projection[T, M]` is the gradient of `x @ phi`.
    - `rms_factor[T]`, times x, is the gradient that reaches x through its RMS.
    - The rows of `bias_partials[programs, M + 3]` sum to the gradients of b and of the three alphas.

    Of x and phi, only the shape and the dtypes are used.
    """
    tokens, n, width = streams_shape(x)
    coefficient_count = n * (n + 2)
    tile = sizes.coefficients_backward(n)
    programs = ceil_div(tokens, tile.tokens)
    grad_dtype = x.dtype if backward_precision(x, phi) == "native" else torch.float32
    grad_projection = x.new_empty(tokens, coefficient_count, dtype=grad_dtype)
    rms_factor = mix.new_empty(tokens)
    bias_partials = mix.new_empty(programs, coefficient_count + 3)
    launch(
        _mhc_coefficients_backward, (programs,),
        mix, b, alpha_pre, alpha_post, alpha_res,
        grad_h_pre, grad_h_post, grad_h_res,
        grad_projection, rms_factor, bias_partials,
        tokens, tmax, sinkhorn_eps, post_mult,
        N=n, N_PAD=next_pow2(n), K=n * width, BLOCK_T=tile.tokens, TRANSPOSE=transpose, num_warps=tile.warps,
    )  # fmt: skip
    return grad_projection, rms_factor, bias_partials
