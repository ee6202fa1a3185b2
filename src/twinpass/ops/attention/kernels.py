"""What the prefill and decode kernels share."""

import triton
import triton.language as tl

from ..runtime.backend import next_pow2
from . import sizes
from .batch import AttentionShape

LOG2_E = 1.4426950408889634


@triton.jit
def load_tile(
    Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor, first: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One head's keys and values `[BN, BD]` from position `first`. If masked, zeros from `end` on.

    Without pages they are packed as the queries are.
    """
    j, d = tl.arange(0, BN), tl.arange(0, BD)[None, :]
    key = first + j
    if Pages is None:
        start = tl.cast(first, tl.int64) * (KV_HEADS * D)
        keys, values, at = Keys + start, Values + start, j[:, None] * (KV_HEADS * D) + d
    elif PAGE % BN == 0:
        start = tl.load(Pages + first // PAGE).to(tl.int64) * (KV_HEADS * PAGE * D) + first % PAGE * D
        keys, values, at = Keys + start, Values + start, j[:, None] * D + d
    else:
        page = tl.load(Pages + key // PAGE, key < end, 0).to(tl.int64)
        keys, values, at = Keys, Values, (page * (KV_HEADS * PAGE) + key % PAGE)[:, None] * D + d
    if MASKED or D < BD:
        inside = (key[:, None] < end) & (d < D)
        k, v = tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0)
    else:
        k, v = tl.load(keys + at), tl.load(values + at)
    return k, v


@triton.jit
def scores(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a[M, BD] @ b[BD, N]`. An fp32 dot adds its terms one by one, so it goes in pieces: exp magnifies its error."""
    if a.dtype.is_fp32() and a.shape[1] > 32:
        pieces: tl.constexpr = a.shape[1] // 32
        left, right = a.reshape(a.shape[0], pieces, 32).permute(1, 0, 2), b.reshape(pieces, 32, b.shape[1])
        return tl.sum(tl.dot(left, right, input_precision="ieee"), 0)
    else:
        return tl.dot(a, b, input_precision="ieee")


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, total: tl.tensor, shrink: tl.tensor) -> tl.tensor:
    """`total * shrink + a @ b`. In fp32 a tile is summed apart, or every key would lengthen one chain of additions."""
    if a.dtype.is_fp32():
        return tl.fma(total, shrink.broadcast_to(total.shape), tl.dot(a, b, input_precision="ieee"))
    else:
        return tl.dot(a, b, total * shrink)


def shape_constants(geometry: AttentionShape) -> dict[str, int]:
    q_heads, kv_heads, dim, block_size, dtype = geometry
    constants = {"KV_HEADS": kv_heads, "GROUP": q_heads // kv_heads, "D": dim, "PAGE": block_size}
    return constants | {"BN": sizes.key_tile(dtype.itemsize), "BD": max(16, next_pow2(dim))}
