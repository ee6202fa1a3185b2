"""The projection of one row or a few, whose time goes into reading the weight.

`out_features` is the width of the result: the weight's rows, or if GATED, half of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..activation.kernels import activate_and_mul
from ..norm.arguments import ResidualTransform, RowNorm
from ..norm.kernels import inverse_rms, load_gain, touch_weight, transform_arguments, transform_tile
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, prefetch, release
from . import sizes


@triton.jit
def tile_weight_rows(
    tile_n: tl.tensor, index: tl.tensor, out_features: tl.tensor, BLOCK_N: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """Return which row of the weight is at each `index` of tile `tile_n`, clamped so that loads need no mask.

    If GATED, the first half of a tile's BLOCK_N rows are the gate's, and the second half the matching up rows.
    """
    tile_outputs: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    output = tl.minimum(tile_n * tile_outputs + index % tile_outputs, out_features - 1)
    return (output + index // tile_outputs * out_features).to(tl.int64)


@triton.jit
def store_tile(
    product: tl.tensor, YRows: tl.tensor, row_mask: tl.tensor, tile_n: tl.tensor, out_features: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Round `product[BLOCK_N, BLOCK_M]`, apply the gate if GATED, and store it in the rows at `YRows[1, BLOCK_M]`."""
    y = product.to(YRows.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(y, [2, BLOCK_N // 2, BLOCK_M]), 1, 2, 0))
        column = tile_n * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[:, None]
        tl.store(YRows + column, activate_and_mul(gate, up, ACTIVATION), row_mask & (column < out_features))
    else:
        column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        tl.store(YRows + column, y, row_mask & (column < out_features))


@triton.jit
def load_row(
    X: tl.tensor, Residual: tl.tensor, ResidualWeight: tl.tensor, NormWeight: tl.tensor, Total: tl.tensor,
    feature: tl.tensor, eps: tl.tensor, K: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    RESIDUAL_EPS: tl.constexpr, RESIDUAL_ZERO_CENTERED: tl.constexpr, RESIDUAL_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `X[1, K]` in fp32, with zeros where `feature[1, BLOCK_K]` is past its end.

    With a `NormWeight[K]`, X is RMS-normalised first. Any `Residual[1, K]` is transformed and added before that, and
    the first program writes the sum to `Total[1, K]`.
    """
    x = tl.load(X + feature, feature < K, 0.0).to(tl.float32)
    if NormWeight is not None:
        # Every program repeats the norm, which is cheaper than a launch. It rounds where the norm's kernel does.
        gain = load_gain(NormWeight, feature, K, ZERO_CENTERED)
        if Residual is not None:
            residual = tl.load(Residual + feature, feature < K, 0.0).to(tl.float32)
            residual = transform_tile(
                residual, Residual.dtype.element_ty, ResidualWeight, feature, K,
                RESIDUAL_EPS, RESIDUAL_ZERO_CENTERED, RESIDUAL_SCALE,
            )  # fmt: skip
            total = (x + residual).to(X.dtype.element_ty)
            tl.store(Total + feature, total, (feature < K) & (tl.program_id(0) == 0))
            x = total.to(tl.float32)
        x = (x * inverse_rms(x, K, eps) * gain).to(X.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def _one_row(
    X: tl.tensor, Residual: tl.tensor, ResidualWeight: tl.tensor, NormWeight: tl.tensor,
    Weight: tl.tensor, Bias: tl.tensor,
    Y: tl.tensor, Total: tl.tensor, Slot: tl.tensor, out_features: tl.tensor, eps: tl.tensor, slot_stride: tl.tensor,
    K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    RESIDUAL_EPS: tl.constexpr, RESIDUAL_ZERO_CENTERED: tl.constexpr, RESIDUAL_SCALE: tl.constexpr,
    AT_REST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Project `X[1, K]` by `Weight[N, K]` into `Y[1, out_features]`. Each program takes BLOCK_N whole weight rows.

    `load_row` says what is done to X first.

    AT_REST says that no running kernel writes the weight, so it is loaded before the wait for them.
    With a `Slot[1]`, the weight is the one of that number among several. A negative number takes the first.
    """
    if Slot is not None:
        Weight += tl.maximum(tl.load(Slot), 0).to(tl.int64) * slot_stride
    tile_n = tl.program_id(0)
    feature = tl.arange(0, BLOCK_K)[None, :]
    weight_row = tile_weight_rows(tile_n, tl.arange(0, BLOCK_N)[:, None], out_features, BLOCK_N, GATED)
    if NormWeight is not None:
        touch_weight(NormWeight, K, PDL)
    if ResidualWeight is not None:
        touch_weight(ResidualWeight, K, PDL)
    if AT_REST:
        release(PDL)
    else:
        join(PDL)
    weight = tl.load(Weight + weight_row * K + feature, feature < K, 0.0, eviction_policy="evict_first")
    if AT_REST:
        join(PDL)
    x = load_row(
        X, Residual, ResidualWeight, NormWeight, Total, feature, eps,
        K, ZERO_CENTERED, RESIDUAL_EPS, RESIDUAL_ZERO_CENTERED, RESIDUAL_SCALE,
    )  # fmt: skip
    product = tl.sum(weight.to(tl.float32) * x, 1, keep_dims=True)
    if Bias is not None:
        product += tl.load(Bias + weight_row).to(tl.float32)
    row = tl.zeros([1, 1], tl.int32)
    store_tile(product, Y + row, row == 0, tile_n, out_features, 1, BLOCK_N, GATED, ACTIVATION)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
    rows: tl.tensor, out_features: tl.tensor, in_features: tl.tensor, part_k: tl.tensor, prefetch_k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, EVEN_K: tl.constexpr, THREADS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Project a 16-bit `X[rows, in_features]` by `Weight[N, in_features]` into `Y[parts, rows, out_features]`.

    The grid is (tiles of X's rows, tiles of the weight's rows, parts), and a part sums over `part_k` features. EVEN_K
    says that BLOCK_K divides `in_features`.

    The weight is the left operand, because Hopper's matrix unit takes 64 rows there and as few as 8 on the right.
    """
    first_row = tl.program_id(0) * BLOCK_M
    tile_n = tl.program_id(1)
    part = tl.program_id(2)
    start_k = part * part_k
    row = first_row + tl.arange(0, BLOCK_M)
    weight_row = tile_weight_rows(tile_n, tl.arange(0, BLOCK_N), out_features, BLOCK_N, GATED)
    if PDL:  # noqa: SIM102 (this test is made at compile time)
        if (first_row == 0) & (prefetch_k > 0):
            # While the previous kernel runs, one thread for each weight row asks for that row's first features.
            thread = tl.arange(0, THREADS)
            prefetch_bytes = tl.where(thread < BLOCK_N, tl.minimum(prefetch_k, in_features - start_k) * 2, 0)
            thread_row = tile_weight_rows(tile_n, thread % BLOCK_N, out_features, BLOCK_N, GATED)
            prefetch(Weight + thread_row * in_features + start_k, prefetch_bytes)

    join(PDL)
    product = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    feature = tl.arange(0, BLOCK_K)[None, :]
    x_pointers = X + row[:, None] * in_features + start_k + feature
    weight_pointers = Weight + weight_row[:, None] * in_features + start_k + feature
    for first_k in range(start_k, tl.minimum(start_k + part_k, in_features), BLOCK_K):
        if EVEN_K:
            x = tl.load(x_pointers, row[:, None] < rows, 0.0)
            weight = tl.load(weight_pointers)
        else:
            x = tl.load(x_pointers, (row[:, None] < rows) & (feature < in_features - first_k), 0.0)
            weight = tl.load(weight_pointers, feature < in_features - first_k, 0.0)
        product = tl.dot(weight, tl.trans(x), product)
        x_pointers += BLOCK_K
        weight_pointers += BLOCK_K
    if Bias is not None:
        product += tl.load(Bias + weight_row, part == 0, 0.0).to(tl.float32)[:, None]
    y_rows = Y + (part * rows + row[None, :]) * out_features
    store_tile(product, y_rows, row[None, :] < rows, tile_n, out_features, BLOCK_M, BLOCK_N, GATED, ACTIVATION)


def one_row(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
    transform: ResidualTransform | None = None,
    norm: RowNorm | None = None,
    slot: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the projection `[1, out_features]` of `x[1, K]`, and `x + residual`, or without a residual, `x`.

    With a `norm`, it is the RMS norm of that second result that is projected. A residual needs a norm. All the
    tensors are contiguous. With a `slot[1]`, the weight is `[slots, N, K]` and at rest, and that slot's is used.
    """
    weight_rows, in_features = weight.shape[-2:]
    slot_stride = None if slot is None else weight.stride(0)
    out_features = weight_rows // 2 if gated else weight_rows
    y = x.new_empty(1, out_features)
    total = x if residual is None else torch.empty_like(x)
    norm_weight, eps, zero_centered = (None, 0.0, False) if norm is None else norm
    residual_weight, transform_constants = transform_arguments(transform)
    norms = (norm_weight is not None) + (residual_weight is not None)
    tiles = sizes.one_row(weight_rows, in_features, gated, norms)
    launch(
        _one_row, (ceil_div(weight_rows, tiles.block_n),),
        x, residual, residual_weight, norm_weight, weight, bias, y, total, slot, out_features, eps, slot_stride,
        K=in_features, BLOCK_N=tiles.block_n, BLOCK_K=next_pow2(in_features),
        GATED=gated, ACTIVATION=activation, ZERO_CENTERED=zero_centered, **transform_constants,
        AT_REST=isinstance(weight, nn.Parameter) or slot is not None, num_warps=tiles.warps,
    )  # fmt: skip
    return y, total


def few_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tiles: sizes.FewRowsTiles, activation: str = "silu"
) -> Tensor:
    """Return the projection `[T, out_features]` of `x[T, K]`, or with split-K, its fp32 parts `[S, T, out_features]`.

    All the tensors are contiguous and 16-bit. Split-K cannot be `gated`, since a gate needs the whole sum.
    """
    rows = len(x)
    weight_rows, in_features = weight.shape
    out_features = weight_rows // 2 if gated else weight_rows
    part_k = ceil_div(in_features, tiles.split_k * tiles.block_k) * tiles.block_k
    parts = ceil_div(in_features, part_k)
    y = x.new_empty(rows, out_features) if parts == 1 else x.new_empty(parts, rows, out_features, dtype=torch.float32)
    rows_are_aligned = in_features % 8 == 0 and weight.data_ptr() % 16 == 0  # A prefetch takes multiples of 16 bytes.
    prefetch_k = min(tiles.prefetch_k, part_k) if rows_are_aligned else 0
    launch(
        _few_rows, (ceil_div(rows, tiles.block_m), ceil_div(weight_rows, tiles.block_n), parts),
        x, weight, bias, y, rows, out_features, in_features, part_k, prefetch_k,
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, BLOCK_K=tiles.block_k,
        GATED=gated, ACTIVATION=activation, EVEN_K=in_features % tiles.block_k == 0, THREADS=32 * tiles.warps,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
