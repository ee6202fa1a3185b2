"""Rounding a product's input to FP8, with a scale for each token and group of features."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch
from .kernels_tiles import round_groups
from .reference import RoundedInput

_MIN_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["rows"])
def _round_rows(
    X: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, rows: tl.tensor,
    K: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Round `X[rows, K]` into `Codes[rows, K]` and `Scales[rows, groups]`. A program takes BLOCK_GROUPS groups."""
    groups: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
    group = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    row = group // groups
    index = tl.arange(0, BLOCK_K)[None, :]
    feature = group % groups * GROUP_SIZE + index
    is_inside = (row < rows) & (index < GROUP_SIZE) & (feature < K)
    join(PDL)
    codes, scales = round_groups(tl.load(X + row * K + feature, is_inside, 0.0))
    tl.store(Codes + row * K + feature, codes, is_inside)
    tl.store(Scales + group, scales, row < rows)


def round_rows(x: Tensor, group_size: int) -> RoundedInput:
    """Return what the twin of this name does, bit for bit, for a contiguous `x[T, K]`."""
    rows, features = x.shape
    codes = x.new_empty(rows, features, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, ceil_div(features, group_size), dtype=torch.float32)
    block_k = next_pow2(group_size)
    block_groups = max(_MIN_TILE_ELEMENTS // block_k, 1)
    launch(
        _round_rows, (ceil_div(scales.numel(), block_groups),),
        x, codes, scales, rows, K=features, GROUP_SIZE=group_size, BLOCK_GROUPS=block_groups, BLOCK_K=block_k,
        num_warps=min(max(block_k // 1024, 4), 16),
    )  # fmt: skip
    return RoundedInput(codes, scales)
