"""What only paged MoBA has: writing the KV cache, and attention for singles, the sequences with one query.

`kernels_tiles.py` explains places and the kernels' constants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.kernels_decode import merge
from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels import softmax_scale
from .kernels_tiles import (
    ROW_COLUMNS,
    ROW_POSITION,
    TILE_BASE,
    TILE_COLUMNS,
    TILE_POSITION,
    key_places,
    load_rows,
    shape_constants,
    store_rows,
)

_WRITE_ROWS = 16  # of a program of `_moba_write_cache`


@triton.jit(do_not_specialize=["new_keys"])
def _moba_write_cache(
    K: tl.tensor, V: tl.tensor,  # [new_keys, D], where new_keys is T * H
    KCache: tl.tensor, VCache: tl.tensor,  # [pages, H, PAGE, D], written
    Pages: tl.tensor, Rows: tl.tensor,  # the batch's tables
    new_keys: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, BM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Copy BM new keys and values to their pages. The grid is `(ceil(new_keys / BM),)`."""
    places = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    entry = Rows + places // H * ROW_COLUMNS
    mask = places < new_keys
    join(PDL)
    base = tl.load(entry, mask, 0)
    position = tl.load(entry + ROW_POSITION, mask, 0)
    cache_places = key_places(Pages, base, position, places % H, mask, H, PAGE)
    store_rows(KCache, cache_places, mask, load_rows(K, places, mask, D, BD), D)
    store_rows(VCache, cache_places, mask, load_rows(V, places, mask, D, BD), D)


@triton.jit(do_not_specialize=["chunk_size"])
def _moba_decode(
    Q: tl.tensor,  # [T, H, D]
    KCache: tl.tensor, VCache: tl.tensor,  # [pages, H, PAGE, D]
    Pages: tl.tensor, Singles: tl.tensor,  # the batch's tables
    Picks: tl.tensor,  # [T, H, PAST]
    PartOut: tl.tensor, PartLse: tl.tensor,  # [singles * parts, H, D] and [singles * parts, H], written
    chunk_size: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr, BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend one head of a single to one part of its keys (split-K). The grid is `(singles * H, parts)`.

    The keys are numbered through the picked chunks and then the current one. Each of a step's BN lanes keeps a separate
    online softmax in base 2, so that the loop has no reduction over keys.
    """
    single = tl.program_id(0) // H
    head = tl.program_id(0) % H
    channel = tl.arange(0, BD)
    join(PDL)
    entry = Singles + single * TILE_COLUMNS
    query_place = tl.load(entry).to(tl.int64) * H + head
    position = tl.load(entry + TILE_POSITION)
    base = tl.load(entry + TILE_BASE)
    current_chunk = position // chunk_size
    valid_picks = tl.minimum(current_chunk, PAST)
    visible_keys = valid_picks * chunk_size + position % chunk_size + 1
    parts = tl.num_programs(1)
    part_length = tl.cdiv(visible_keys, BN * parts) * BN
    q = tl.load(Q + query_place * D + channel, channel < D, 0.0).to(tl.float32)
    part = tl.program_id(1)
    part_end = tl.minimum((part + 1) * part_length, visible_keys)

    acc = tl.zeros([BN, BD], tl.float32)
    denominator = tl.zeros([BN], tl.float32)
    running_max = tl.full([BN], -1e30, tl.float32)
    for first_key in range(part * part_length, part_end, BN):
        key = first_key + tl.arange(0, BN)
        chunk = tl.zeros([BN], tl.int32) + current_chunk
        if PAST:
            chunk = tl.load(Picks + query_place * PAST + key // chunk_size, key // chunk_size < valid_picks, chunk)
        key_positions = chunk * chunk_size + key % chunk_size
        mask = key < part_end
        places = key_places(Pages, base, key_positions, head, mask, H, PAGE)
        k = load_rows(KCache, places, mask, D, BD)
        v = load_rows(VCache, places, mask, D, BD)
        score = tl.where(mask, tl.sum(k * q[None, :], 1) * scale, -float("inf"))
        new_max = tl.maximum(running_max, score)
        p = tl.exp2(score - new_max)
        rescale = tl.exp2(running_max - new_max)
        acc = acc * rescale[:, None] + v * p[:, None]
        denominator = denominator * rescale + p
        running_max = new_max

    # Merge the lanes.
    lane_weights = tl.exp2(running_max - tl.max(running_max))
    out_place = (single.to(tl.int64) * parts + part) * H + head
    total = tl.sum(denominator * lane_weights)
    total = tl.where(total == 0, 1.0, total)  # a part without keys keeps a log-sum-exp of -1e30
    tl.store(PartOut + out_place * D + channel, tl.sum(acc * lane_weights[:, None], 0) / total, channel < D)
    tl.store(PartLse + out_place, tl.max(running_max) + tl.log2(total))


def write_cache(k: Tensor, v: Tensor, cache: Tensor, batch: ChunkBatch) -> None:
    """Write the new k and v, contiguous `[T, H, D]`, to their pages of `cache[2, pages, H, block_size, D]`."""
    new_keys = k.shape[0] * k.shape[1]
    grid = (ceil_div(new_keys, _WRITE_ROWS),)
    launch(
        _moba_write_cache, grid, k, v, cache[0], cache[1], batch.pages, batch.rows, new_keys,
        BM=_WRITE_ROWS, **shape_constants(k, batch),
    )  # fmt: skip


def decode(q: Tensor, cache: Tensor, picks: Tensor, batch: ChunkBatch, out: Tensor) -> None:
    """Write the attention of the batch's singles to their rows of `out`.

    q and out are `[T, H, D]`, `cache` is `[2, pages, H, block_size, D]`, and `picks` is `[T, H, past]`.
    """
    _, heads, dim = q.shape
    chunk_size, past, _ = batch.chunking
    singles = len(batch.singles)
    parts = sizes.decode_parts(singles, heads)
    part_out = q.new_empty(singles * parts, heads, dim, dtype=torch.float32)
    part_lse = q.new_empty(singles * parts, heads, dtype=torch.float32)
    launch(
        _moba_decode, (singles * heads, parts), q, cache[0], cache[1], batch.pages, batch.singles, picks,
        part_out, part_lse,
        chunk_size, softmax_scale(dim),
        PAST=past, BN=64, **shape_constants(q, batch),
    )  # fmt: skip
    merge(part_out, part_lse, batch.merges, out)
