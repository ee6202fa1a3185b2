"""What the WKV-7 kernels share: the layout of their tables, and the arithmetic on their tiles.

Scaled by its decay an operand can reach e^40, which rules out fp16, and where a key repeats the products cancel, which
rules out bf16. So bf16 inputs are multiplied in TF32, fp16 ones in three TF32 products, and fp32 ones exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import can_launch_gluon
from . import batch, sizes

CHUNK = tl.constexpr(sizes.CHUNK)
MAX_LOG_DECAY = tl.constexpr(45.0)  # summed over a tile. Beyond it exp would overflow, so the tile goes token by token.
LOG2_E = tl.constexpr(1.4426950408889634)
PRECISIONS = {torch.bfloat16: "tf32", torch.float16: "tf32x3", torch.float32: "ieee"}  # `tl.dot`'s, by input dtype

# The columns of the tables that `batch.py` describes. Column 0 of each is the first row.
SEQUENCE_COLUMNS = tl.constexpr(batch.SEQUENCE_COLUMNS)
SEQUENCE_TOKENS, SEQUENCE_SLOT, SEQUENCE_FRESH = map(tl.constexpr, range(1, batch.SEQUENCE_COLUMNS))
BLOCK_COLUMNS = tl.constexpr(batch.BLOCK_COLUMNS)
BLOCK_END = tl.constexpr(1)
PIECE_COLUMNS = tl.constexpr(batch.PIECE_COLUMNS)
PIECE_END, PIECE_FIRST_BLOCK, PIECE_SLOT, PIECE_FRESH, PIECE_RANK, PIECE_SIBLINGS = map(
    tl.constexpr, range(1, batch.PIECE_COLUMNS)
)


@triton.jit
def operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return x in fp32, rounded as a product of this precision will take it.

    Tensor cores truncate to TF32, which would shrink every operand. So the mean relative loss is added first, and then
    the 13 bits that TF32 lacks are cleared.
    """
    x = x.to(tl.float32)
    if PRECISION == "tf32":
        bits = (x * 1.000352).to(tl.int32, bitcast=True)
        x = (bits & -8192).to(tl.float32, bitcast=True)
    return x


@triton.jit
def masked_sums(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return running sums of log decays as `left @ right`, without loss. One of the two is a mask from `ones_where`."""
    if left.dtype.is_fp32() and PRECISION != "ieee":
        return tl.dot(left, right, input_precision="tf32x3")
    else:
        return tl.dot(left, right, input_precision="ieee")


@triton.jit
def ones_where(mask: tl.tensor, log_w: tl.tensor) -> tl.tensor:
    """Return a boolean mask as ones and zeros in the dtype of `log_w`, for `masked_sums`."""
    return tl.where(mask, 1.0, 0.0).to(log_w.dtype)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Return e^x through the hardware's exponential in base 2."""
    return tl.exp2(x * LOG2_E)


def suits_hopper(tensors: list[Tensor]) -> bool:
    """Return whether the kernels for Hopper can take these contiguous tensors `[T, H, N]`."""
    has_their_type = all(tensor.dtype == torch.bfloat16 for tensor in tensors)
    return has_their_type and tensors[0].shape[2] == sizes.HOPPER_HEAD_SIZE and can_launch_gluon(*tensors)
