"""Rounding a product's input to FP8, alone or as the end of the RMS norm that makes it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..norm.arguments import ResidualTransform, RowNorm
from ..norm.kernels import inverse_rms, load_gain, load_update, touch_weight, transform_arguments, transform_tile
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from .kernels_tiles import round_groups
from .reference import RoundedInput

_MIN_TILE_ELEMENTS = 2048
_SCALE_ROWS_MULTIPLE = 16  # Each group's scales begin at whole 16 bytes, and a new length compiles nothing.


@triton.jit(do_not_specialize=["rows"])
def _round_rows(
    X: tl.tensor, Codes: tl.tensor,  # [rows, K]
    Scales: tl.tensor,  # [rows, groups], or with a `scale_stride`, [groups, scale_stride]
    rows: tl.tensor, scale_stride: tl.tensor,
    K: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Round X into its codes and scales. A program takes BLOCK_GROUPS groups, counted through all rows."""
    groups: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
    number = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    row = number // groups
    group = number % groups
    index = tl.arange(0, BLOCK_K)[None, :]
    feature = group * GROUP_SIZE + index
    is_inside = (row < rows) & (index < GROUP_SIZE) & (feature < K)
    join(PDL)
    codes, scales = round_groups(tl.load(X + row * K + feature, is_inside, 0.0))
    tl.store(Codes + row * K + feature, codes, is_inside)
    tl.store(Scales + (number if scale_stride is None else group * scale_stride + row), scales, row < rows)


def round_rows(x: Tensor, group_size: int, *, by_group: bool = False) -> RoundedInput:
    """Return what the twin of this name does, bit for bit, for a contiguous `x[T, K]`.

    The scales are contiguous, or with `by_group`, those of one group lie together, as the dense kernels want them.
    """
    rows, features = x.shape
    rounded = new_rounded_input(x, group_size, by_group)
    block_k = next_pow2(group_size)
    block_groups = max(_MIN_TILE_ELEMENTS // block_k, 1)
    launch(
        _round_rows, (ceil_div(rounded.scales.numel(), block_groups),),
        x, *rounded, rows, rounded.scales.stride(1) if by_group else None,
        K=features, GROUP_SIZE=group_size, BLOCK_GROUPS=block_groups, BLOCK_K=block_k,
        num_warps=min(max(block_k // 1024, 4), 16),
    )  # fmt: skip
    return rounded


@triton.jit(do_not_specialize=["rows"])
def _norm_and_round(
    X: tl.tensor,  # [rows, K]
    Residual: tl.tensor,  # [rows, K] if PARTS is 0, else [PARTS, rows, K]; or None
    ResidualWeight: tl.tensor, Weight: tl.tensor,  # [K], of the residual's norm, which may be None, and of the norm
    Codes: tl.tensor, Scales: tl.tensor,  # [rows, K] and [groups, scale_stride]
    Normed: tl.tensor, Total: tl.tensor,  # [rows, K]; the first may be None, and the second needs a residual
    rows: tl.tensor, scale_stride: tl.tensor, eps: tl.tensor,
    K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_GROUP: tl.constexpr, PARTS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    RESIDUAL_EPS: tl.constexpr, RESIDUAL_ZERO_CENTERED: tl.constexpr, RESIDUAL_SCALE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Do for one row what `_norm_forward` and then `_round_rows` do. A group is BLOCK_GROUP features, or the row."""
    dtype: tl.constexpr = X.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    # Storing 16 codes from each thread would take shared memory, which a product that still runs has used up.
    feature = tl.max_contiguous(tl.arange(0, BLOCK_K), 8)[None, :]
    offsets = row * K + feature
    is_inside = feature < K
    touch_weight(Weight, K, PDL)
    if ResidualWeight is not None:
        touch_weight(ResidualWeight, K, PDL)
    join(PDL)
    gain = load_gain(Weight, feature, K, ZERO_CENTERED)
    x = tl.load(X + offsets, is_inside, 0.0).to(tl.float32)
    if Residual is not None:
        residual_dtype: tl.constexpr = dtype if PARTS else Residual.dtype.element_ty
        residual = load_update(Residual, row, feature, is_inside, rows, residual_dtype, K, PARTS)
        residual = transform_tile(
            residual, residual_dtype, ResidualWeight, feature, K, RESIDUAL_EPS, RESIDUAL_ZERO_CENTERED, RESIDUAL_SCALE
        )
        total = (x + residual).to(dtype)
        tl.store(Total + offsets, total, is_inside)
        x = total.to(tl.float32)
    normed = (x * inverse_rms(x, K, eps) * gain).to(dtype)
    if Normed is not None:
        tl.store(Normed + offsets, normed, is_inside)
    codes, scales = round_groups(tl.reshape(normed, [BLOCK_K // BLOCK_GROUP, BLOCK_GROUP]))
    tl.store(Codes + offsets, tl.reshape(codes, [1, BLOCK_K]), is_inside)
    group = tl.arange(0, BLOCK_K // BLOCK_GROUP)[:, None]
    tl.store(Scales + group.to(tl.int64) * scale_stride + row, scales, group * BLOCK_GROUP < K)


def norm_and_round(
    x: Tensor,
    residual: Tensor | None,
    norm: RowNorm,
    transform: ResidualTransform | None,
    group_size: int,
    *,
    keep_normed: bool,
) -> tuple[RoundedInput, Tensor | None, Tensor]:
    """Return the norm of `total = x + residual` rounded `by_group`, that norm itself if `keep_normed`, and the total.

    The arguments are as for `norm_forward`. A group is the whole row, or a power of two.
    """
    rows, features = x.shape
    rounded = new_rounded_input(x, group_size, by_group=True)
    normed = torch.empty_like(x) if keep_normed else None
    total = x if residual is None else torch.empty_like(x)
    parts = len(residual) if residual is not None and residual.ndim > x.ndim else 0
    residual_weight, transform_constants = transform_arguments(transform)
    block_k = next_pow2(features)
    launch(
        _norm_and_round, (rows,),
        x, residual, residual_weight, norm.weight, *rounded, normed, total, rows, rounded.scales.stride(1), norm.eps,
        K=features, BLOCK_K=block_k, BLOCK_GROUP=next_pow2(group_size), PARTS=parts, ZERO_CENTERED=norm.zero_centered,
        **transform_constants, num_warps=min(max(block_k // 512, 2), 16),
    )  # fmt: skip
    return rounded, normed, total


def new_rounded_input(x: Tensor, group_size: int, by_group: bool) -> RoundedInput:
    """Return empty codes and scales for `x[T, K]`."""
    rows, features = x.shape
    groups = ceil_div(features, group_size)
    strides = (1, ceil_div(rows, _SCALE_ROWS_MULTIPLE) * _SCALE_ROWS_MULTIPLE) if by_group else (groups, 1)
    codes = x.new_empty(rows, features, dtype=torch.float8_e4m3fn)
    return RoundedInput(codes, x.new_empty_strided((rows, groups), strides, dtype=torch.float32))
