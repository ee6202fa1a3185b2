"""Rounding a float weight to codes, with no calibration data.

Every step is an element-wise operation in fp32 or a maximum, so a CPU and a GPU give the same codes and scales.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import ceil_div
from .formats import FORMATS, FP4_LEVELS, FP8_MAX, NF4_LEVELS, pack_codes, packed_width
from .weight import QuantizedWeight

SCHEMES = ("fp8", "int4", "nf4")
INT4_GROUP_SIZES = (128, 64, 32)  # the first that divides a row is taken, since other libraries need whole groups
NF4_BLOCK_SIZE = 64

# A weight is rounded about this many elements at a time, which bounds the temporaries. A CPU keeps them in its cache.
_PIECE_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}
_EXPONENT_BIAS = 127


def quantize(weight: Tensor, scheme: str) -> QuantizedWeight:
    """Round `weight[N, K]` or `weight[E, N, K]` to one of `SCHEMES`.

    "fp8" has a scale for each row. "int4" is symmetric, with a scale for each 128 columns, or 64 or 32 if 128 does not
    divide K. "nf4" has the codes and the scales that bitsandbytes gives each matrix.
    """
    if scheme not in SCHEMES:
        raise ValueError(f"quantization must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    return round_to_format(weight, scheme, default_group_size(scheme, weight.shape[-1]))


def default_group_size(scheme: str, in_features: int) -> int:
    """Return how many elements share a scale when `quantize` rounds a weight with rows of this length."""
    if scheme == "int4":
        return next((size for size in INT4_GROUP_SIZES if in_features % size == 0), INT4_GROUP_SIZES[0])
    return NF4_BLOCK_SIZE if scheme == "nf4" else in_features


def round_to_format(weight: Tensor, format: str, group_size: int) -> QuantizedWeight:
    """Round `weight[..., N, K]` to any of `FORMATS`, with a scale for each `group_size` elements and no zero points.

    If the weight has 16 bits, its dtype can hold every scale. NF4's groups run on from one row of a matrix into the
    next, as in bitsandbytes, so the result holds each scale once for every `gcd(K, group_size)` columns.
    """
    if weight.ndim not in (2, 3) or not weight.is_floating_point() or not weight.numel():
        raise ValueError(f"only a float matrix or a stack of them can be quantised, not {weight.dtype} {weight.shape}")
    *rows, in_features = weight.shape
    held_group_size = math.gcd(in_features, group_size) if format == "nf4" else min(in_features, group_size)
    narrow_dtype = weight.dtype if weight.itemsize == 2 else torch.float32
    bits = FORMATS[format].bits
    codes_dtype = torch.uint8 if bits == 8 else torch.int32
    scales_dtype = {"fp8": torch.float32, "fp4": torch.uint8}.get(format, narrow_dtype)
    codes = weight.new_empty((*rows, packed_width(in_features, bits)), dtype=codes_dtype)
    scales = weight.new_empty((*rows, ceil_div(in_features, held_group_size)), dtype=scales_dtype)

    is_finite = weight.new_ones((), dtype=torch.bool)
    for piece in _pieces(weight, group_size if format == "nf4" else 1):
        values = weight.detach()[piece].to(torch.float32, memory_format=torch.contiguous_format)
        is_finite &= torch.stack(values.aminmax()).isfinite().all()
        if format == "nf4":
            piece_codes, piece_scales = _round_to_nf4(values, group_size)
        else:
            piece_codes, piece_scales = _round_rows(values, format, held_group_size, narrow_dtype)
        codes[piece] = pack_codes(piece_codes, bits)
        scales[piece] = piece_scales
    if not is_finite:
        raise ValueError("a weight that holds NaN or infinity cannot be quantised")
    return QuantizedWeight(
        format, codes, scales, in_features=in_features, group_size=held_group_size, dtype=weight.dtype
    )


def spread_block_scales(scales: Tensor, block_size: int, rows: int, columns: int) -> Tensor:
    """Turn `scales[..., blocks]`, whose blocks run over a flattened matrix, into `[..., rows, groups]`.

    A group has `gcd(columns, block_size)` columns, so none spans two blocks.
    """
    group_size = math.gcd(columns, block_size)
    repeated = scales.repeat_interleave(block_size // group_size, -1)
    return repeated[..., : rows * columns // group_size].unflatten(-1, (rows, -1))


def _pieces(weight: Tensor, row_multiple: int) -> Iterator[tuple[int | slice, ...]]:
    """Yield indices that cover the weight: several whole experts, or rows of one matrix from a multiple on."""
    rows, in_features = weight.shape[-2:]
    elements = _PIECE_ELEMENTS.get(weight.device.type, _PIECE_ELEMENTS["cuda"])
    if weight.ndim == 3 and (experts_at_once := elements // (rows * in_features)):
        yield from ((slice(start, start + experts_at_once),) for start in range(0, len(weight), experts_at_once))
        return
    rows_at_once = max(elements // in_features // row_multiple, 1) * row_multiple
    matrices = [()] if weight.ndim == 2 else [(expert,) for expert in range(len(weight))]
    for matrix in matrices:
        yield from ((*matrix, slice(start, start + rows_at_once)) for start in range(0, rows, rows_at_once))


def _in_groups(values: Tensor, group_size: int) -> Tensor:
    """Return `values[..., K]` as `[..., groups, group_size]`, with zeros to fill the last group."""
    padding = -values.shape[-1] % group_size
    return (F.pad(values, (0, padding)) if padding else values).unflatten(-1, (-1, group_size))


def _round_rows(values: Tensor, format: str, group_size: int, narrow_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return uint8 codes `[..., K]` and scales `[..., groups]` for a format whose groups lie within a row."""
    groups = _in_groups(values, group_size)
    if format == "fp8":
        codes, scales = _round_to_fp8(groups, narrow_dtype)
    elif format == "fp4":
        codes, scales = _round_to_mxfp4(groups)
    else:
        codes, scales = _round_to_integers(groups, FORMATS[format].bits, narrow_dtype)
    return codes.flatten(-2)[..., : values.shape[-1]], scales.squeeze(-1)


def _round_to_fp8(groups: Tensor, narrow_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = _narrowed(groups.abs().amax(-1, keepdim=True) * (1 / FP8_MAX), narrow_dtype)
    return (groups / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _round_to_integers(groups: Tensor, bits: int, narrow_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    middle = 2 ** (bits - 1)
    scales = _narrowed(groups.abs().amax(-1, keepdim=True) * (1 / (middle - 0.5)), narrow_dtype)
    return (groups / scales).round_().clamp_(-middle, middle - 1).add_(middle).to(torch.uint8), scales


def _round_to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return e2m1 codes, and as biased exponents the smallest powers of two that keep each group within the levels."""
    magnitudes = groups.abs()
    levels = groups.new_tensor(FP4_LEVELS[:8])
    mantissas, exponents = torch.frexp(magnitudes.amax(-1, keepdim=True) * (1 / max(FP4_LEVELS)))
    exponents = (exponents - (mantissas == 0.5).int()).clamp(min=-126)  # A power of two needs no rounding up.
    codes = _nearest_level(torch.ldexp(magnitudes, -exponents), levels) + 8 * (groups < 0).to(torch.uint8)
    return codes, exponents + _EXPONENT_BIAS


def _round_to_nf4(values: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Return uint8 codes and scales for the matrices `values[..., N, K]`, with bitsandbytes' very arithmetic."""
    rows, columns = values.shape[-2:]
    blocks = _in_groups(values.flatten(-2), block_size)
    largest = blocks.abs().amax(-1, keepdim=True)
    divisors = largest.clamp(min=1e-38)
    scaled = blocks * divisors.reciprocal()
    if rows * columns % block_size:  # It divides a short last block, which can round another way.
        scaled[..., -1, :] = blocks[..., -1, :] / divisors[..., -1, :]
    codes = _nearest_level(scaled, values.new_tensor(NF4_LEVELS)).flatten(-2)[..., : rows * columns]
    return codes.unflatten(-1, (rows, columns)), spread_block_scales(largest.squeeze(-1), block_size, rows, columns)


def _nearest_level(values: Tensor, levels: Tensor) -> Tensor:
    """Return, as uint8, the index of the nearest of some rising levels. A tie goes to the lower."""
    return torch.bucketize(values, (levels[1:] + levels[:-1]) * 0.5, out_int32=True).to(torch.uint8)


def _narrowed(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 scales away from zero to values that `dtype` holds. A group of zeros gets the scale 1."""
    scales = scales.where(scales != 0, 1.0)
    if dtype == torch.float32:
        return scales
    nearest = scales.to(dtype)
    fell_short = nearest.float().abs() < scales.abs()
    return (nearest.view(torch.int16) + fell_short).view(dtype).float()  # The next bits are the next magnitude.
