"""What the attention kernels share.

Their constants are KV_HEADS, GROUP (query heads for each KV head), D (the head size), PAGE (tokens in a page), and
BLOCK_D (D padded to a power of two). A pair is one query head of one token. The softmax is taken in base 2, so the
kernels' `scale` includes LOG2_E and their log-sum-exp is in base 2.
"""

import triton
import triton.language as tl

from ..runtime.backend import next_pow2
from ..runtime.launch import join
from .batch import AttentionShape

LOG2_E = 1.4426950408889634


@triton.jit
def skip_padding(PDL: tl.constexpr) -> None:
    """Do all that a program must do before it exits, if its row of the work table is padding.

    The next kernel waits for this one alone, so this one must outlast its predecessor even if every row is padding.
    """
    if tl.program_id(0) == 0:
        join(PDL)


@triton.jit
def load_kv_tile(
    Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor, first_key: tl.tensor, end_key: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return one head's keys and values `[BLOCK_N, BLOCK_D]` from position `first_key`, a multiple of BLOCK_N.

    `Keys` and `Values` point at that head, and `Pages` at the sequence's pages. Without pages, the keys are packed as
    `[tokens, KV_HEADS, D]`. If MASKED, the positions from `end_key` on read as zeros.
    """
    key_in_tile = tl.arange(0, BLOCK_N)
    channel = tl.arange(0, BLOCK_D)[None, :]
    key = first_key + key_in_tile
    if Pages is None:
        tile_start = tl.cast(first_key, tl.int64) * (KV_HEADS * D)
        key_base = Keys + tile_start
        value_base = Values + tile_start
        offsets = key_in_tile[:, None] * (KV_HEADS * D) + channel
    elif PAGE % BLOCK_N == 0:  # The tile lies within one page.
        page = tl.load(Pages + first_key // PAGE).to(tl.int64)
        tile_start = page * (KV_HEADS * PAGE * D) + first_key % PAGE * D
        key_base = Keys + tile_start
        value_base = Values + tile_start
        offsets = key_in_tile[:, None] * D + channel
    else:
        page = tl.load(Pages + key // PAGE, key < end_key, 0).to(tl.int64)
        key_base = Keys
        value_base = Values
        offsets = (page * (KV_HEADS * PAGE) + key % PAGE)[:, None] * D + channel
    if MASKED or D < BLOCK_D:
        mask = (key[:, None] < end_key) & (channel < D)
        k = tl.load(key_base + offsets, mask, 0.0)
        v = tl.load(value_base + offsets, mask, 0.0)
    else:
        k = tl.load(key_base + offsets)
        v = tl.load(value_base + offsets)
    return k, v


@triton.jit
def scores(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return `a[M, BLOCK_D] @ b[BLOCK_D, N]` in fp32.

    An fp32 dot adds its terms one by one, and the softmax magnifies that error, so it goes 32 channels at a time.
    """
    if a.dtype.is_fp32() and a.shape[1] > 32:
        chunks: tl.constexpr = a.shape[1] // 32
        a_chunks = a.reshape(a.shape[0], chunks, 32).permute(1, 0, 2)
        b_chunks = b.reshape(chunks, 32, b.shape[1])
        return tl.sum(tl.dot(a_chunks, b_chunks, input_precision="ieee"), 0)
    else:
        return tl.dot(a, b, input_precision="ieee")


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, total: tl.tensor, shrink: tl.tensor) -> tl.tensor:
    """Return `total[M, N] * shrink + a[M, K] @ b[K, N]`, one step of an online softmax's sum.

    In fp32 the product is summed apart from `total`, or every key would lengthen one chain of additions.
    """
    if a.dtype.is_fp32():
        return tl.fma(total, shrink.broadcast_to(total.shape), tl.dot(a, b, input_precision="ieee"))
    else:
        return tl.dot(a, b, total * shrink)


def padded_head_dim(head_dim: int) -> int:
    """Return BLOCK_D for a head size. A dot needs at least 16 channels."""
    return max(16, next_pow2(head_dim))


def shape_constants(geometry: AttentionShape) -> dict[str, int]:
    """Return the constants that the prefill, decode and backward kernels take from a layer's shape."""
    q_heads, kv_heads, head_dim, block_size, _, _ = geometry
    return {
        "KV_HEADS": kv_heads,
        "GROUP": q_heads // kv_heads,
        "D": head_dim,
        "PAGE": block_size,
        "BLOCK_D": padded_head_dim(head_dim),
    }
