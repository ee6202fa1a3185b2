"""The FP8 projection in plain Triton, for every card with FP8 tensor cores, every dtype and every shape."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..matmul.kernels import store_tile, tile_weight_rows
from ..matmul.kernels_prefill import locate_tile
from ..quantized import QuantizedWeight
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, prefetch
from . import sizes
from .kernels_tiles import add_step, load_scales
from .reference import RoundedInput

_MIN_STEP_FEATURES = 32  # One instruction of the FP8 tensor cores takes this many.


@triton.jit(do_not_specialize=["rows", "part_steps"])
def _fp8_product(
    Y: tl.tensor,  # [parts, rows, out_features]
    X: tl.tensor, XScales: tl.tensor,  # [rows, K] and [groups, scale_stride]
    Weight: tl.tensor, Scales: tl.tensor,  # [N, K] and [N, groups]
    Bias: tl.tensor,  # [N], or None
    rows: tl.tensor, out_features: tl.tensor, scale_stride: tl.tensor, part_steps: tl.tensor, prefetch_k: tl.tensor,
    K: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, WIDEN: tl.constexpr, THREADS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Project the rounded X by the weight into Y. If GATED, `out_features` is N / 2.

    The grid is (tiles, parts), and a part sums over `part_steps` steps of BLOCK_K features. The weight is the left
    operand, because Hopper's matrix unit takes 64 rows there and as few as 8 on the right.
    """
    groups: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
    group_steps: tl.constexpr = (GROUP_SIZE + BLOCK_K - 1) // BLOCK_K
    tile_outputs: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.cdiv(out_features, tile_outputs))
    part = tl.program_id(1)
    first_step = part * part_steps
    if PDL:  # noqa: SIM102 (this test is made at compile time)
        if (tile_m == 0) & (prefetch_k > 0):
            # While the previous kernel runs, one thread for each weight row asks for that row's first features.
            thread = tl.arange(0, THREADS)
            prefetch_bytes = tl.where(thread < BLOCK_N, tl.minimum(prefetch_k, K - first_step * BLOCK_K), 0)
            thread_row = tile_weight_rows(tile_n, thread % BLOCK_N, out_features, BLOCK_N, GATED)
            prefetch(Weight + thread_row * K + first_step * BLOCK_K, prefetch_bytes)

    # Rows past the end of either operand are clamped, so that the loads need no mask for them.
    row = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    input_row = tl.minimum(row, rows - 1)
    weight_row = tile_weight_rows(tile_n, tl.arange(0, BLOCK_N), out_features, BLOCK_N, GATED)
    index = tl.arange(0, BLOCK_K)[None, :]
    x_pointers = X + input_row.to(tl.int64)[:, None] * K + index
    weight_pointers = Weight + weight_row[:, None] * K + index
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)

    join(PDL)
    for step in range(first_step, tl.minimum(first_step + part_steps, groups * group_steps)):
        group = step // group_steps
        first_in_group = step % group_steps * BLOCK_K
        first_k = group * GROUP_SIZE + first_in_group
        if GROUP_SIZE % BLOCK_K == 0 and K % GROUP_SIZE == 0:
            x = tl.load(x_pointers + first_k)
            weight = tl.load(weight_pointers + first_k)
        else:
            is_inside = (index < GROUP_SIZE - first_in_group) & (index < K - first_k)
            x = tl.load(x_pointers + first_k, is_inside, 0.0)
            weight = tl.load(weight_pointers + first_k, is_inside, 0.0)
        if groups == 1:
            total = add_step(total, weight, tl.trans(x), None, WIDEN)
        else:
            input_scales = tl.load(XScales + group.to(tl.int64) * scale_stride + input_row)
            scales = input_scales[None, :] * load_scales(Scales + weight_row * groups + group)[:, None]
            total = add_step(total, weight, tl.trans(x), scales, WIDEN)

    if Bias is not None:
        bias = tl.load(Bias + weight_row, part == 0, 0.0).to(tl.float32)[:, None]
    if groups == 1:
        row_scales = tl.load(XScales + input_row)[None, :] * load_scales(Scales + weight_row)[:, None]
        total = total * row_scales if Bias is None else tl.fma(total, row_scales, bias)
    elif Bias is not None:
        total += bias
    y_rows = Y + (part * rows + row[None, :]).to(tl.int64) * out_features
    store_tile(total, y_rows, row[None, :] < rows, tile_n, out_features, BLOCK_M, BLOCK_N, GATED, ACTIVATION)


def product(
    x: RoundedInput,
    weight: QuantizedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiles: sizes.PlainTiles,
    *,
    gated: bool = False,
    activation: str = "silu",
) -> Tensor:
    """Return the projection `[T, N]` of x in `dtype`, or if `gated`, `[T, N / 2]`, or fp32 split-K parts `[S, T, N]`.

    The scales of x lie `by_group`, and all else is contiguous. Split-K cannot be `gated`: a gate needs the whole sum.
    """
    rows, in_features = x.codes.shape
    codes = weight.codes.view(torch.float8_e4m3fn)
    out_features = len(codes) // 2 if gated else len(codes)
    group_size = weight.group_size
    block_k = min(max(next_pow2(group_size), _MIN_STEP_FEATURES), sizes.STEP_FEATURES)
    steps = ceil_div(in_features, group_size) * ceil_div(group_size, block_k)
    part_steps = ceil_div(steps, tiles.split_k)
    parts = ceil_div(steps, part_steps)
    if parts == 1:
        y = codes.new_empty(rows, out_features, dtype=dtype)
    else:
        y = codes.new_empty(parts, rows, out_features, dtype=torch.float32)
    # A prefetch takes multiples of 16 bytes, and finds a part's start by counting whole steps.
    can_prefetch = in_features % 16 == 0 and codes.data_ptr() % 16 == 0 and group_size % block_k == 0
    launch(
        _fp8_product, (ceil_div(rows, tiles.block_m) * ceil_div(len(codes), tiles.block_n), parts),
        y, x.codes, x.scales, codes, weight.scales, bias,
        rows, out_features, x.scales.stride(1), part_steps, tiles.prefetch_k if can_prefetch else 0,
        K=in_features, GROUP_SIZE=group_size, BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, BLOCK_K=block_k,
        GATED=gated, ACTIVATION=activation, WIDEN=dtype == torch.float32, THREADS=32 * tiles.warps,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
