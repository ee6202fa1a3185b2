"""The gradients of MoBA with packed keys, as in FlashAttention. Each sum has a fixed order, and none uses atomics.

The probabilities p are recomputed from each query's log-sum-exp. Over the keys that a query sees,

    delta = sum(out * dout)      dscore = p * (dout @ v.T - delta) / sqrt(D)
    dq = dscore @ k              dk = dscore.T @ q              dv = p.T @ dout

dq takes a past and a current pass, as the forward does. For dk and dv a program holds keys, and visits the queries that
saw them. `kernels_tiles.py` explains places and the kernels' constants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.kernels import scores
from ..attention.kernels_backward import LN_2, add_product
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels import current_grid, pass_constants, past_grid, softmax_scale
from .kernels_route import SortedPicks
from .kernels_tiles import (
    TILE_BASE,
    TILE_FIRST_CHUNK,
    TILE_LENGTH,
    load_keys_and_values,
    load_rows,
    locate_queries,
    locate_rows,
    store_rows,
)

_DELTA_ROWS = 32  # of a program of `_moba_delta`


@triton.jit(do_not_specialize=["queries"])
def _moba_delta(
    Out: tl.tensor, DOut: tl.tensor,  # [queries, D], where queries is T * H
    Delta: tl.tensor,  # [queries], written
    queries: tl.tensor,
    D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `sum(out * dout)`, the mean of a query's gradients of p under p. The grid is `(ceil(queries / BM),)`."""
    places = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    join(PDL)
    mask = places < queries
    out = load_rows(Out, places, mask, D, BD)
    dout = load_rows(DOut, places, mask, D, BD)
    tl.store(Delta + places, tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1), mask)


@triton.jit(do_not_specialize=["chunk_size"])
def _moba_query_gradients(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor,  # [T, H, D]
    Lse: tl.tensor, Delta: tl.tensor,  # [T, H]
    PastDQ: tl.tensor,  # the result of the past pass, or None
    DQ: tl.tensor,  # written: [T, H, D], or in the past pass [T, H, PAST, D]
    Tiles: tl.tensor, Order: tl.tensor, Chunks: tl.tensor,  # as `locate_queries` takes them
    chunk_size: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write one chunk's part of dq for BM queries of one head. The current pass adds the past pass's parts to its own.

    Given an Order, it is the past pass. The grid is `past_grid` or `current_grid`.
    """
    join(PDL)
    head, places, out_places, mask, base, key_bounds, last_visible, valid_picks = locate_queries(
        Tiles, Order, Chunks, chunk_size, H, PAST, TILE, BM, BN
    )
    key_end = key_bounds[2]
    if key_bounds[0] >= key_end:
        return
    q = load_rows(Q, places, mask, D, BD)
    dout = load_rows(DOut, places, mask, D, BD)
    dq = tl.zeros([BM, BD], tl.float32)
    lse = tl.load(Lse + places, mask, 0.0)[:, None]
    delta = tl.load(Delta + places, mask, 0.0)[:, None]
    # First come the steps whose keys every query sees, and then those that need a mask. An even past chunk has none.
    for masked in tl.static_range(1 if EVEN and Order is not None else 2):
        for first_key in range(key_bounds[masked], key_bounds[masked + 1], BN):
            k, v = load_keys_and_values(K, V, None, base, first_key, key_end, head, H, D, PAGE, BN, BD, EVEN, masked)
            p = tl.exp2(tl.fma(scores(q, tl.trans(k)), scale, -lse))
            if masked:
                p = tl.where(first_key + tl.arange(0, BN)[None, :] <= last_visible[:, None], p, 0.0)
            dscore = p * (scores(dout, tl.trans(v)) - delta)
            dq = add_product(dscore, k, dq)
    dq *= scale * LN_2
    if PastDQ is not None:
        for pick in range(valid_picks):
            dq += load_rows(PastDQ, places * PAST + pick, mask, D, BD)
    store_rows(DQ, out_places, mask, dq, D)


@triton.jit(do_not_specialize=["chunk_size"])
def _moba_key_gradients(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor,  # [T, H, D]
    Lse: tl.tensor, Delta: tl.tensor,  # [T, H]
    DK: tl.tensor, DV: tl.tensor,  # [T, H, D], written
    Order: tl.tensor, Offsets: tl.tensor,  # those of a `SortedPicks`, or None
    Tiles: tl.tensor,  # the batch's table
    chunk_size: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write dk and dv for BM keys of one head. The grid is `current_grid`, since packed keys lie as the queries do.

    The keys meet the queries of their chunk from the first key on, and then the queries that picked the chunk. Scores
    are transposed here, `[BM keys, BN queries]`.
    """
    join(PDL)
    entry, head, places, first_position, count = locate_rows(Tiles, H, TILE, BM)
    if count <= 0:
        return
    base = tl.load(entry + TILE_BASE).to(tl.int64)
    length = tl.load(entry + TILE_LENGTH)
    chunk = first_position // chunk_size
    key = tl.arange(0, BM)
    key_mask = key < count
    k = load_rows(K, places, key_mask, D, BD)
    v = load_rows(V, places, key_mask, D, BD)
    dk = tl.zeros([BM, BD], tl.float32)
    dv = tl.zeros([BM, BD], tl.float32)
    chunk_end = (chunk + 1) * chunk_size
    # `start`, `end` and `query` count positions for the chunk's queries, and entries of Order for those that picked it.
    start = first_position
    end = tl.minimum(chunk_end, length)
    for picked in tl.static_range(1 if Order is None else 2):
        if picked:
            group_offset = Offsets + (tl.load(entry + TILE_FIRST_CHUNK) + chunk) * H + head
            is_whole = chunk_end <= length  # a sequence's unfinished last chunk has no group
            start = tl.load(group_offset, is_whole, 0)
            end = tl.load(group_offset + 1, is_whole, 0)
        for first_query in range(start, end, BN):
            query = first_query + tl.arange(0, BN)
            query_places = tl.load(Order + query, query < end, 0) // PAST if picked else (base + query) * H + head
            query_mask = query < end
            q = load_rows(Q, query_places, query_mask, D, BD)
            dout = load_rows(DOut, query_places, query_mask, D, BD)
            lse = tl.load(Lse + query_places, query_mask, 0.0)
            delta = tl.load(Delta + query_places, query_mask, 0.0)
            p = tl.exp2(tl.fma(scores(k, tl.trans(q)), scale, -lse[None, :]))
            if not picked:
                p = tl.where(first_position + key[:, None] <= query[None, :], p, 0.0)
            dv = add_product(p, dout, dv)
            dscore = p * (scores(v, tl.trans(dout)) - delta[None, :])
            dk = add_product(dscore, q, dk)
    store_rows(DK, places, key_mask, dk * (scale * LN_2), D)
    store_rows(DV, places, key_mask, dv, D)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: ChunkBatch,
    sorted_picks: SortedPicks | None,
    *,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, dk and dv, given the results `out` and `lse[T, H]` of `kernels.forward`, and out's gradient.

    All other tensors are contiguous `[T, H, D]`.
    """
    tokens, heads, dim = q.shape
    chunk_size, past, _ = batch.chunking
    scale = softmax_scale(dim)
    constants = pass_constants(q, batch, sizes.query_gradients(dim, q.itemsize))

    delta = torch.empty_like(lse)
    grid = (ceil_div(tokens * heads, _DELTA_ROWS),)
    launch(_moba_delta, grid, out, dout, delta, tokens * heads, D=dim, BD=constants["BD"], BM=_DELTA_ROWS)
    inputs = (q, k, v, dout, lse, delta)

    past_dq = None
    if sorted_picks is not None:
        past_dq = lse.new_empty(tokens, heads, past, dim)
        launch(
            _moba_query_gradients, past_grid(sorted_picks, constants), *inputs,
            None, past_dq,
            sorted_picks.tiles, sorted_picks.order, batch.chunks,
            chunk_size, scale, **constants,
        )  # fmt: skip
    dq = torch.empty_like(q)
    launch(
        _moba_query_gradients, current_grid(batch, constants), *inputs,
        past_dq, dq,
        batch.tiles, None, None,
        chunk_size, scale, **constants,
    )  # fmt: skip
    del past_dq  # dk and dv can take its memory

    dk = torch.empty_like(k)
    dv = torch.empty_like(v)
    order = offsets = None
    if sorted_picks is not None:
        order, offsets, _ = sorted_picks
    constants = pass_constants(q, batch, sizes.key_gradients(dim, q.itemsize))
    launch(
        _moba_key_gradients, current_grid(batch, constants), *inputs,
        dk, dv,
        order, offsets, batch.tiles,
        chunk_size, scale, **constants,
    )  # fmt: skip
    return dq, dk, dv
