"""The Triton kernels of RMSNorm and LayerNorm. A program holds whole rows, so it reads each of them once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, contiguous_or_none, next_pow2
from ..runtime.launch import join, launch, touch
from .arguments import ResidualTransform

MAX_BACKWARD_PROGRAMS = 528  # four for each of an H100's 132 SMs


class NormTile(NamedTuple):
    """The launch sizes of the kernels: the tile that a program holds at a time, and its warps."""

    rows: int
    columns: int
    warps: int


def _tile(width: int) -> NormTile:
    """Return launch sizes that depend on the width alone, so that the batch never changes the order of a row's sum."""
    columns = next_pow2(width)
    rows = max(1, 1024 // columns)
    warps = min(max(columns // 512, 4), 16)
    return NormTile(rows, columns, warps)


@triton.jit
def inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Return `1 / sqrt(mean(x ** 2) + eps)` as `[rows, 1]`, for an fp32 tile whose columns past `width` are zero."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)


@triton.jit
def load_gain(Weight: tl.tensor, columns: tl.tensor, C: tl.constexpr, ZERO_CENTERED: tl.constexpr) -> tl.tensor:
    """Return the fp32 factors by which a norm scales these columns: `Weight[C]`, or if ZERO_CENTERED, 1 plus that."""
    gain = tl.load(Weight + columns, mask=columns < C, other=0.0).to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    return gain


@triton.jit
def _subtract_mean(x: tl.tensor, columns: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Return the tile `x[rows, columns]` less the mean of each row. Columns past C are zero, and stay so."""
    return tl.where(columns < C, x - tl.sum(x, 1, keep_dims=True) / C, 0.0)


@triton.jit
def touch_weight(Weight: tl.tensor, C: tl.constexpr, PDL: tl.constexpr) -> None:
    """Have the first program prefetch `Weight[C]` into L2, at 256 evenly spaced addresses. Call it before `join`."""
    if tl.program_id(0) == 0:
        touch(Weight + tl.arange(0, 256) * C // 256, PDL)


@triton.jit
def load_update(
    Update: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, num_rows: tl.tensor,
    dtype: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load an fp32 tile of `Update[num_rows, C]`, or the sum of its PARTS, rounded to `dtype` as a whole one is."""
    update = tl.load(Update + (rows * C + columns), mask=mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        update += tl.load(Update + (part * num_rows + rows) * C + columns, mask=mask, other=0.0).to(tl.float32)
    if PARTS:
        update = update.to(dtype).to(tl.float32)
    return update


@triton.jit
def transform_tile(
    residual: tl.tensor, dtype: tl.constexpr, NormWeight: tl.tensor, columns: tl.tensor, C: tl.constexpr,
    EPS: tl.constexpr, ZERO_CENTERED: tl.constexpr, SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply a `ResidualTransform` to an fp32 tile of whole rows. Each step rounds to `dtype`, as its own op would."""
    if NormWeight is not None:
        gain = load_gain(NormWeight, columns, C, ZERO_CENTERED)
        residual = (residual * inverse_rms(residual, C, EPS) * gain).to(dtype).to(tl.float32)
    if SCALE != 1:
        residual = (residual * SCALE).to(dtype).to(tl.float32)
    return residual


def transform_arguments(transform: ResidualTransform | None) -> tuple[Tensor | None, dict[str, Any]]:
    """Return the weight of a transform's norm, if it has one, and the constants of a kernel that applies it."""
    norm, scale = ResidualTransform() if transform is None else transform
    weight, eps, zero_centered = (None, 0.0, False) if norm is None else norm
    constants = {"RESIDUAL_EPS": float(eps), "RESIDUAL_ZERO_CENTERED": zero_centered, "RESIDUAL_SCALE": float(scale)}
    return contiguous_or_none(weight), constants


@triton.jit(do_not_specialize=["num_rows"])
def _norm_forward(
    X: tl.tensor,  # [num_rows, C]
    Residual: tl.tensor,  # [num_rows, C] if PARTS is 0, else [PARTS, num_rows, C]; or None
    ResidualWeight: tl.tensor,  # [C], of a norm of the residual; or None
    Weight: tl.tensor, Bias: tl.tensor,  # [C]; the bias may be None
    Output: tl.tensor, Total: tl.tensor,  # [num_rows, C]; the total is written only if there is a residual
    num_rows: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
    RESIDUAL_EPS: tl.constexpr, RESIDUAL_ZERO_CENTERED: tl.constexpr, RESIDUAL_SCALE: tl.constexpr,
    PARTS: tl.constexpr, SUBTRACT_MEAN: tl.constexpr, ZERO_CENTERED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `Total = X + Residual` and its norm. The grid has one program for each BLOCK_ROWS rows."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_C)[None, :]
    offsets = rows * C + columns
    mask = (rows < num_rows) & (columns < C)
    touch_weight(Weight, C, PDL)
    if ResidualWeight is not None:
        touch_weight(ResidualWeight, C, PDL)
    join(PDL)
    gain = load_gain(Weight, columns, C, ZERO_CENTERED)
    x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
    if Residual is not None:
        # Each step is rounded where a separate op would have stored its result.
        dtype: tl.constexpr = Total.dtype.element_ty if PARTS else Residual.dtype.element_ty
        residual = load_update(Residual, rows, columns, mask, num_rows, dtype, C, PARTS)
        residual = transform_tile(
            residual, dtype, ResidualWeight, columns, C, RESIDUAL_EPS, RESIDUAL_ZERO_CENTERED, RESIDUAL_SCALE
        )
        total = (x + residual).to(Total.dtype.element_ty)
        tl.store(Total + offsets, total, mask=mask)
        x = total.to(tl.float32)
    if SUBTRACT_MEAN:
        x = _subtract_mean(x, columns, C)
    output = x * inverse_rms(x, C, eps) * gain
    if Bias is not None:
        output += tl.load(Bias + columns, mask=columns < C, other=0.0).to(tl.float32)
    tl.store(Output + offsets, output, mask=mask)


def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,
    zero_centered: bool = False,
    transform: ResidualTransform | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the norm of `total = x + residual`, and that total, which is x itself if there is no residual.

    All tensors are contiguous. x is `[..., C]`, and the residual has that shape or is split-K parts `[S, ..., C]`.
    """
    width = x.shape[-1]
    rows = x.numel() // width
    tile = _tile(width)
    parts = len(residual) if residual is not None and residual.ndim > x.ndim else 0
    output = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    residual_weight, transform_constants = transform_arguments(transform)
    launch(
        _norm_forward, (ceil_div(rows, tile.rows),),
        x, residual, residual_weight, weight, bias,  # inputs
        output, total,  # outputs
        rows, eps,
        C=width, BLOCK_ROWS=tile.rows, BLOCK_C=tile.columns, PARTS=parts, SUBTRACT_MEAN=subtract_mean,
        ZERO_CENTERED=zero_centered, **transform_constants, num_warps=tile.warps,
    )  # fmt: skip
    return output, total


@triton.jit(do_not_specialize=["num_rows"])
def _norm_add_forward(
    Update: tl.tensor,  # [num_rows, C] if PARTS is 0, else [PARTS, num_rows, C]
    X: tl.tensor,  # [num_rows, C]
    Weight: tl.tensor,  # [C]
    Total: tl.tensor,  # [num_rows, C]
    num_rows: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
    PARTS: tl.constexpr, ZERO_CENTERED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `Total = X + rms_norm(Update)`. The grid has one program for each BLOCK_ROWS rows."""
    update_dtype: tl.constexpr = Total.dtype.element_ty if PARTS else Update.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_C)[None, :]
    offsets = rows * C + columns
    mask = (rows < num_rows) & (columns < C)
    touch_weight(Weight, C, PDL)
    join(PDL)
    gain = load_gain(Weight, columns, C, ZERO_CENTERED)
    x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
    update = load_update(Update, rows, columns, mask, num_rows, update_dtype, C, PARTS)
    normed = (update * inverse_rms(update, C, eps) * gain).to(update_dtype)  # rounded, as a separate norm's result is
    tl.store(Total + offsets, x + normed.to(tl.float32), mask=mask)


def norm_add_forward(update: Tensor, x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """Return `x[..., C] + rms_norm(update)`. All are contiguous, and the update may be split-K parts `[S, ..., C]`."""
    width = x.shape[-1]
    rows = x.numel() // width
    tile = _tile(width)
    parts = len(update) if update.ndim > x.ndim else 0
    total = torch.empty_like(x)
    launch(
        _norm_add_forward, (ceil_div(rows, tile.rows),),
        update, x, weight, total, rows, eps,
        C=width, BLOCK_ROWS=tile.rows, BLOCK_C=tile.columns, PARTS=parts, ZERO_CENTERED=zero_centered,
        num_warps=tile.warps,
    )  # fmt: skip
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _norm_backward(
    GradOutput: tl.tensor, GradTotal: tl.tensor,  # [num_rows, C]; the second may be None
    Total: tl.tensor,  # [num_rows, C], which the forward pass normalised
    Weight: tl.tensor,  # [C]
    GradX: tl.tensor,  # [num_rows, C]
    PartialSums: tl.tensor,  # fp32 [programs, 2, C] with SUBTRACT_MEAN, else [programs, 1, C]; or None
    num_rows: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
    SUBTRACT_MEAN: tl.constexpr, ZERO_CENTERED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of the input, and each program's partial sums of the weight's and then the bias's gradient.

    The grid may have any number of programs. They take turns at the tiles of BLOCK_ROWS rows.
    """
    join(PDL)
    columns = tl.arange(0, BLOCK_C)[None, :]
    gain = load_gain(Weight, columns, C, ZERO_CENTERED)
    grad_weight = tl.zeros([BLOCK_ROWS, BLOCK_C], tl.float32)
    grad_bias = tl.zeros([BLOCK_ROWS, BLOCK_C], tl.float32)
    for first_row in range(tl.program_id(0) * BLOCK_ROWS, num_rows, tl.num_programs(0) * BLOCK_ROWS):
        rows = (first_row + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        offsets = rows * C + columns
        mask = (rows < num_rows) & (columns < C)
        x = tl.load(Total + offsets, mask=mask, other=0.0).to(tl.float32)
        grad_output = tl.load(GradOutput + offsets, mask=mask, other=0.0).to(tl.float32)
        if SUBTRACT_MEAN:
            x = _subtract_mean(x, columns, C)
            grad_bias += grad_output
        # With an eps of 0, a row past the end would have an infinite scale, and put NaN into the weight's gradient.
        scale = tl.where(rows < num_rows, inverse_rms(x, C, eps), 0.0)
        normed = x * scale
        grad_normed = grad_output * gain
        if SUBTRACT_MEAN:
            grad_normed = _subtract_mean(grad_normed, columns, C)
        grad_x = scale * (grad_normed - normed * tl.sum(grad_normed * normed, 1, keep_dims=True) / C)
        if GradTotal is not None:
            grad_x += tl.load(GradTotal + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(GradX + offsets, grad_x, mask=mask)
        grad_weight += grad_output * normed
    if PartialSums is not None:
        program_stride: tl.constexpr = 2 * C if SUBTRACT_MEAN else C
        ProgramSums = PartialSums + tl.program_id(0) * program_stride + columns
        tl.store(ProgramSums, tl.sum(grad_weight, 0, keep_dims=True), mask=columns < C)
        if SUBTRACT_MEAN:
            tl.store(ProgramSums + C, tl.sum(grad_bias, 0, keep_dims=True), mask=columns < C)


def norm_backward(
    grad_output: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    subtract_mean: bool,
    is_frozen: bool = False,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of `total[..., C]`, of `weight[C]`, and of the bias, which is fp32, or None for RMSNorm.

    All tensors are contiguous. `grad_total` is the gradient that reaches the total from its uses outside the norm.
    If the norm `is_frozen`, its parameters' gradients are None.
    """
    width = total.shape[-1]
    rows = total.numel() // width
    tile = _tile(width)
    programs = ceil_div(rows, tile.rows)
    grad_x = torch.empty_like(total)
    partial_sums = None
    if not is_frozen:
        # Each program sums the parameters' gradients over its rows. With no atomics, the result is deterministic.
        programs = min(programs, MAX_BACKWARD_PROGRAMS)
        partial_sums = total.new_empty(programs, 2 if subtract_mean else 1, width, dtype=torch.float32)
    launch(
        _norm_backward, (programs,),
        grad_output, grad_total, total, weight,  # inputs
        grad_x, partial_sums,  # outputs
        rows, eps,
        C=width, BLOCK_ROWS=tile.rows, BLOCK_C=tile.columns, SUBTRACT_MEAN=subtract_mean,
        ZERO_CENTERED=zero_centered, num_warps=tile.warps,
    )  # fmt: skip
    if partial_sums is None:
        return grad_x, None, None
    sums = partial_sums.sum(0)
    grad_weight = sums[0].to(weight.dtype)
    grad_bias = sums[1] if subtract_mean else None
    return grad_x, grad_weight, grad_bias
