"""Rounding a tile to FP8, and summing products of FP8 tiles, for every kernel that does either.

Hopper's FP8 tensor cores keep only about 14 bits of a sum. So a product goes through the features in steps of
`STEP_FEATURES`, each of which is summed from zero and then added to a total in fp32. A group of features that share
their scales begins a new step. Kernels that keep to those steps, in order, give the same bits.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..quantized.formats import FP8_MAX
from ..quantized.kernels_tiles import widen_scales
from ..runtime.launch import INTERPRETED
from . import sizes
from .reference import MIN_LARGEST

STEP_FEATURES = tl.constexpr(sizes.STEP_FEATURES)
_SCALE_PER_LARGEST = tl.constexpr(1 / FP8_MAX)
_MIN_LARGEST = tl.constexpr(MIN_LARGEST)
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Return the bits of `abs(x)` in fp32. They are ordered like the magnitudes, and a NaN's are the largest."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest_bits: tl.tensor) -> tl.tensor:
    """Return the scale of a group, given the largest of its `magnitude_bits`."""
    largest = largest_bits.to(tl.float32, bitcast=True)
    return tl.where(largest < _MIN_LARGEST, _MIN_LARGEST, largest) * _SCALE_PER_LARGEST


@triton.jit
def to_codes(x: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Return the FP8 codes of x, given scales from `scale_for` that broadcast to it."""
    scaled = x.to(tl.float32) * tl.div_rn(1.0, scales)
    if _INTERPRETED or not cuda_capability_geq(9):
        # Here Triton's cast is right only for values that FP8 holds: on Ada it goes through fp16. Adding 2^20 times a
        # value's leading bit leaves three bits after that one.
        bits = scaled.to(tl.int32, bitcast=True)
        leading_bit = tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6)
        magnitude = tl.abs(scaled) + leading_bit * 2.0**20 - leading_bit * 2.0**20
        scaled = (magnitude.to(tl.int32, bitcast=True) | bits >> 31 << 31).to(tl.float32, bitcast=True)
    return scaled.to(tl.float8e4nv)


@triton.jit
def round_groups(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the FP8 codes of `x[groups, features]` and its fp32 scales `[groups, 1]`, with the twin's bits.

    Each row of the tile is one whole group, which zeros may pad.
    """
    scales = scale_for(tl.max(magnitude_bits(x), 1, keep_dims=True))
    return to_codes(x, scales), scales


@triton.jit
def load_scales(pointers: tl.tensor) -> tl.tensor:
    """Load a weight's scales as fp32."""
    return widen_scales(tl.load(pointers))


@triton.jit
def add_step(total: tl.tensor, left: tl.tensor, right: tl.tensor, scales: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """Return fp32 `total[M, N] + left[M, step] @ right[step, N] * scales`. The operands are FP8.

    `scales` broadcast to the total, and are the input's times the weight's. Where a row is one group they are None, and
    the caller scales the finished total. A step has 32 to `STEP_FEATURES` features. M is at least 64, with 4 warps or
    more: Hopper gives smaller tiles to other instructions, with other bits.

    WIDEN multiplies on the 16-bit tensor cores, whose sums are precise enough for a result in fp32.
    """
    if WIDEN:
        left = left.to(tl.float16)
        right = right.to(tl.float16)
    # Triton would fold a plain addition into the tensor cores' own sum.
    if scales is None:
        return tl.fma(tl.dot(left, right), 1.0, total)
    else:
        return tl.fma(tl.dot(left, right), scales, total)
