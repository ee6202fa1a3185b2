"""The arithmetic that the chunked kernels share.

Scaled by its decay an operand can reach e^40, which rules out fp16, and where a key repeats the products cancel, which
rules out bf16. So bf16 inputs are multiplied in TF32, fp16 ones in three TF32 products, and fp32 ones exactly.
"""

import torch
import triton
import triton.language as tl

from . import sizes

CHUNK = tl.constexpr(sizes.CHUNK)
RANGE = tl.constexpr(45.0)  # of summed log decays. Beyond it a tile goes token by token, since exp would overflow.
PRECISIONS = {torch.bfloat16: "tf32", torch.float16: "tf32x3", torch.float32: "ieee"}


@triton.jit
def operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """As a product takes it. Tensor cores truncate to TF32, so the mean loss is added first."""
    x = x.to(tl.float32)
    if PRECISION == "tf32":
        x = ((x * 1.000352).to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return x


@triton.jit
def sums(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Running sums of log decays, as their exact product with a mask."""
    if left.dtype.is_fp32() and PRECISION != "ieee":
        return tl.dot(left, right, input_precision="tf32x3")
    else:
        return tl.dot(left, right, input_precision="ieee")


@triton.jit
def ones_where(mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.where(mask, 1.0, 0.0).to(like.dtype)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)
