"""Attention for sequences with several queries. `kernels.py` explains the constants."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .batch import AttentionShape
from .kernels import (
    NO_SCORE,
    accumulate,
    bound_keys,
    capped_scores,
    find_share,
    is_visible,
    load_kv_tile,
    load_sinks,
    score_factors,
    shape_constants,
    skip_padding,
)


@triton.jit
def _attend(
    numerator: tl.tensor, denominator: tl.tensor, row_max: tl.tensor,  # the running softmax
    q: tl.tensor, last_visible: tl.tensor,
    Keys: tl.tensor, Values: tl.tensor, Pages: tl.tensor,
    start_key: tl.tensor, window_start: tl.tensor, end_key: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, CAP_SCALE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Carry the online softmax of `q[BLOCK_M, BLOCK_D]` over one head's keys from `start_key` to `end_key`.

    Take and return its `numerator[BLOCK_M, BLOCK_D]`, its `denominator[BLOCK_M, 16]`, whose columns are all equal, and
    `row_max[BLOCK_M]`. If MASKED, row i sees only the keys in its window, which ends at `last_visible[i]`.

    A row's bits depend on BLOCK_N alone: the denominator is summed by a dot with ones, whose order is fixed, and masked
    and unmasked tiles share one formula.
    """
    ones = tl.full([BLOCK_N, 16], 1.0, q.dtype)
    for first_key in range(start_key, end_key, BLOCK_N):
        k, v = load_kv_tile(
            Keys, Values, Pages, first_key, window_start, end_key, KV_HEADS, D, PAGE, BLOCK_N, BLOCK_D, MASKED
        )
        score = capped_scores(q, tl.trans(k), CAP_SCALE)
        if MASKED:
            key = first_key + tl.arange(0, BLOCK_N)[None, :]
            score = tl.where(is_visible(key, last_visible, WINDOW), score, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(score, 1) * scale)
        weights = tl.exp2(tl.fma(score, scale, -new_max[:, None])).to(q.dtype)
        rescale = tl.exp2(row_max - new_max)[:, None]
        numerator = accumulate(weights, v, numerator, rescale)
        denominator = accumulate(weights, ones, denominator, rescale)
        row_max = new_max
    return numerator, denominator, row_max


@triton.jit
def _prefill(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Out: tl.tensor,
    Pages: tl.tensor, Tiles: tl.tensor, Lse: tl.tensor, Sinks: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CAP_SCALE: tl.constexpr, SHARES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, RESUMES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend `Q[T, q_heads, D]` to its keys and values, into `Out[T, q_heads, D]` and any `Lse[T, q_heads]`.

    The grid is `tiles * KV_HEADS * SHARES`. A program takes BLOCK_M pairs that share a KV head, so no group size wastes
    rows, and goes through their keys BLOCK_N at a time. With RESUMES a tile's keys may end before its queries do, and
    the softmax goes on from what `Out` and `Lse` hold.
    """
    table_row, kv_head, share = find_share(KV_HEADS, SHARES)
    tile = Tiles + table_row * (6 if RESUMES else 5)
    row = tl.load(tile).to(tl.int64)
    count = tl.load(tile + 1)
    length = tl.load(tile + 2)
    keys_start = tl.load(tile + 3)  # the sequence's first page, or without pages, its first row of keys
    pages = None if Pages is None else Pages + keys_start
    first_pair = tl.load(tile + 4) + share * BLOCK_M
    if first_pair >= count * GROUP:
        skip_padding(PDL)
        return

    pair = first_pair + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    token = pair // GROUP
    head_row = ((row + token) * KV_HEADS + kv_head) * GROUP + pair % GROUP  # into Q seen as [T * q_heads, D]
    q_offsets = head_row * D + channel
    q_mask = (token < count) & (channel < D)

    # The keys before `diagonal` precede every pair of the tile, so only the later ones need the causal mask.
    cached_length = length - count
    diagonal = (cached_length + first_pair // GROUP) // BLOCK_N * BLOCK_N
    end_key = tl.minimum(length, cached_length + (first_pair + BLOCK_M - 1) // GROUP + 1)
    last_visible = cached_length + token
    if RESUMES:
        key_count = tl.load(tile + 5)
        diagonal = tl.minimum(diagonal, key_count // BLOCK_N * BLOCK_N)
        end_key = tl.minimum(end_key, key_count)
        last_visible = tl.minimum(last_visible, key_count - 1)
    key_bounds, window_start = bound_keys(cached_length + first_pair // GROUP, diagonal, end_key, WINDOW, BLOCK_N)
    head_start = (keys_start.to(tl.int64) * KV_HEADS + kv_head) * D if Pages is None else kv_head * (PAGE * D)
    keys = Keys + head_start
    values = Values + head_start

    join(PDL)
    q = tl.load(Q + q_offsets, q_mask, 0.0)
    numerator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    denominator = tl.zeros([BLOCK_M, 16], tl.float32)
    row_max = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    if Sinks is not None:
        head_in_group = (first_pair + tl.arange(0, BLOCK_M)) % GROUP
        denominator = denominator + 1.0
        row_max = load_sinks(Sinks + kv_head * GROUP + head_in_group, True)
    if RESUMES:  # The earlier keys count as one key whose score is their log-sum-exp.
        numerator = tl.load(Out + q_offsets, q_mask, 0.0)
        denominator = denominator + 1.0
        row_max = tl.max(tl.load(Lse + head_row, token < count, NO_SCORE), 1)
    for loop in tl.static_range(1 if WINDOW is None else 0, 3):
        numerator, denominator, row_max = _attend(
            numerator, denominator, row_max, q, last_visible,
            keys, values, pages,
            key_bounds[loop], None if WINDOW is None else window_start, key_bounds[loop + 1], scale,
            KV_HEADS, D, PAGE, WINDOW, CAP_SCALE, BLOCK_N, BLOCK_D, MASKED=loop != 1,
        )  # fmt: skip
    tl.store(Out + q_offsets, numerator / tl.max(denominator, 1)[:, None], q_mask)
    if Lse is not None:
        tl.store(Lse + head_row, (row_max + tl.log2(tl.max(denominator, 1)))[:, None], token < count)


def prefill(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    *,
    page_table: Tensor | None,
    tiles: Tensor,
    geometry: AttentionShape,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lse: Tensor | None = None,
    resumes: bool = False,
) -> None:
    """Write to `out[T, q_heads, D]`, and to any `lse[T, q_heads]`, the attention of the queries that `tiles` covers.

    The keys and values are `[pages, kv_heads, block_size, D]`, or without a page table, `[T, kv_heads, D]`. If it
    `resumes`, the result is merged into what `out` and `lse` hold.
    """
    size_rule = sizes.partial if resumes else sizes.prefill
    size = size_rule(geometry.dim, q.itemsize)
    shares = 1 if resumes else sizes.planned_pairs(geometry.dim, q.itemsize) // size.pairs
    softmax_scale, cap_scale = score_factors(scale, softcap)
    launch(
        _prefill, (len(tiles) * geometry.kv_heads * shares,),
        q, keys, values, out, page_table, tiles, lse, sinks, softmax_scale, CAP_SCALE=cap_scale, SHARES=shares,
        BLOCK_M=size.pairs, BLOCK_N=sizes.key_tile(q.itemsize), RESUMES=resumes, **shape_constants(geometry),
        num_warps=size.warps, num_stages=size.stages,
    )  # fmt: skip
