"""What the attention kernels share.

Their constants are KV_HEADS, GROUP (query heads for each KV head), D (the head size), PAGE (tokens in a page), and
BLOCK_D (D padded to a power of two). A pair is one query head of one token. The softmax is taken in base 2, so the
kernels' `scale` includes LOG2_E and their log-sum-exp is in base 2.

WINDOW is the size of a sliding window, or None. Tiles of keys lie at fixed positions whatever the window, and a tile
that a row cannot see changes none of that row's bits. With a soft cap, a dot product s counts as `tanh(s * CAP_SCALE)`,
and `scale` is the cap times LOG2_E. Without one, CAP_SCALE is None. A sink counts as a key before all others.

A program's `key_bounds` are four positions: (start, seen by all, diagonal, end). Its three loops, numbered 0 to 2, go
from one to the next. Loop 0 masks the keys before a window, loop 1 needs no mask, and loop 2 masks the keys after a
query. Without a window, loop 0 is left out.
"""

import triton
import triton.language as tl

from ..activation.kernels import tanh
from ..runtime.backend import next_pow2
from ..runtime.launch import join
from .batch import AttentionShape

LOG2_E = 1.4426950408889634
TO_BASE_2 = tl.constexpr(LOG2_E)
NO_SCORE = tl.constexpr(-1e30)  # A row's maximum before it has seen a key. It is finite, so differences are too.


@triton.jit
def skip_padding(PDL: tl.constexpr) -> None:
    """Do all that a program must do before it exits, if its row of the work table is padding.

    The next kernel waits for this one alone, so this one must outlast its predecessor even if every row is padding.
    """
    if tl.program_id(0) == 0:
        join(PDL)


@triton.jit
def load_kv_tile(
    Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor,
    first_key: tl.tensor, window_start: tl.tensor, end_key: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return one head's keys and values `[BLOCK_N, BLOCK_D]` from position `first_key`, a multiple of BLOCK_N.

    `Keys` and `Values` point at that head, and `Pages` at the sequence's pages. Without pages, the keys are packed as
    `[tokens, KV_HEADS, D]`. If MASKED, the positions from `end_key` on read as zeros. The pages that end before
    any `window_start` are not read, since they may have been given back.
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
        if window_start is not None:
            key = tl.maximum(key, window_start)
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
def capped_scores(a: tl.tensor, b: tl.tensor, CAP_SCALE: tl.constexpr) -> tl.tensor:
    """Return `scores(a, b)`, or with a soft cap, the tanh that takes their place.

    For 16-bit inputs it is a cheap form, whose error of about 1e-7 is absolute and not relative.
    """
    score = scores(a, b)
    if CAP_SCALE is None:
        return score
    elif a.dtype.is_fp32():
        return tanh(score * CAP_SCALE)
    else:
        return 1.0 - 2.0 / (1.0 + tl.exp2(score * (2 * TO_BASE_2 * CAP_SCALE)))


@triton.jit
def is_visible(key: tl.tensor, position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Return whether a query at `position` sees this key."""
    if WINDOW is None:
        return key <= position
    else:
        return (key <= position) & (key > position - WINDOW)


@triton.jit
def bound_keys(
    first_position: tl.tensor, diagonal: tl.tensor, end_key: tl.tensor, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the bounds of the loops over keys, and the first key in any window, for the queries up to `end_key`.

    There are three loops, of which only the middle one needs no mask. Without a window the first is empty.
    """
    if WINDOW is None:
        return (0, 0, diagonal, end_key), 0
    else:
        window_start = tl.maximum(first_position - (WINDOW - 1), 0)
        seen_by_all = tl.minimum(tl.cdiv(tl.maximum(end_key - WINDOW, 0), BLOCK_N) * BLOCK_N, diagonal)
        return (window_start // BLOCK_N * BLOCK_N, seen_by_all, diagonal, end_key), window_start


@triton.jit
def load_sinks(Sinks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the sinks at these pointers as scores in base 2."""
    return tl.maximum(tl.load(Sinks, mask, 0.0).to(tl.float32) * TO_BASE_2, NO_SCORE)


@triton.jit
def find_share(KV_HEADS: tl.constexpr, SHARES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's row of the table, its KV head, and which it is of the SHARES programs that have both."""
    piece = tl.program_id(0) // SHARES
    return piece // KV_HEADS, piece % KV_HEADS, tl.program_id(0) % SHARES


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


def score_factors(scale: float, softcap: float | None) -> tuple[float, float | None]:
    """Return the kernels' `scale` and CAP_SCALE."""
    return (scale * LOG2_E, None) if softcap is None else (softcap * LOG2_E, scale / softcap)


def shape_constants(geometry: AttentionShape) -> dict[str, int | None]:
    """Return the constants that the prefill, decode and backward kernels take from a layer's shape."""
    q_heads, kv_heads, head_dim, block_size, _, window = geometry
    return {
        "KV_HEADS": kv_heads,
        "GROUP": q_heads // kv_heads,
        "D": head_dim,
        "PAGE": block_size,
        "WINDOW": window,
        "BLOCK_D": padded_head_dim(head_dim),
    }
