"""What the MoBA kernels share: the layout of their tables, finding keys, packed or paged, and a program's queries.

A **place** is an index into a tensor seen as `[-1, D]`, so a query's place is `row * H + head`. `Pages` is the batch's
page table, or None for packed keys. The kernels' constants are:

    H, D      the heads, and the head size             BD      D rounded up to a power of two, at least 16
    PAGE      tokens in a page                         PAST    picks of a query
    TILE      queries in a full tile of the tables     BM      rows that a program holds, which divides TILE
    BN        rows in a step of a program's loop       EVEN    whether BN divides the chunk size
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import next_pow2
from . import batch as tables
from .batch import ChunkBatch

# The columns of the tables that `batch.py` describes, from column 1 on.
ROW_COLUMNS = tl.constexpr(tables.ROW_COLUMNS)  # column 0 is the base
ROW_POSITION = tl.constexpr(1)
TILE_COLUMNS = tl.constexpr(tables.TILE_COLUMNS)  # column 0 is the first row
TILE_QUERIES, TILE_POSITION, TILE_BASE, TILE_FIRST_CHUNK, TILE_LENGTH = map(tl.constexpr, range(1, tables.TILE_COLUMNS))
CHUNK_COLUMNS = tl.constexpr(tables.CHUNK_COLUMNS)  # column 0 is the base
CHUNK_POSITION = tl.constexpr(1)
# The columns of `SortedPicks.tiles`.
PAIR_TILE_COLUMNS = tl.constexpr(3)  # column 0 is the group
PAIR_TILE_START = tl.constexpr(1)
PAIR_TILE_END = tl.constexpr(2)


@triton.jit
def key_places(
    Pages: tl.tensor, base: tl.tensor, position: tl.tensor, head: tl.tensor, mask: tl.tensor,
    H: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the places of a head's keys, or values, at these positions. The page table is read only under `mask`."""
    if Pages is None:
        return (base.to(tl.int64) + position) * H + head
    else:
        page = tl.load(Pages + base + position // PAGE, mask, 0).to(tl.int64)
        return (page * H + head) * PAGE + position % PAGE


@triton.jit
def mean_places(
    Pages: tl.tensor, base: tl.tensor, first_position: tl.tensor, chunk_size: tl.tensor, mask: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the indices, into the means seen as `[-1, H, D]`, of the chunks that start at these positions.

    With pages, a mean is kept with the page of its chunk's last key. The page table is read only under `mask`.
    """
    last_position = first_position + chunk_size - 1
    if Pages is None:
        return ((base + first_position) // chunk_size).to(tl.int64)
    else:
        page = tl.load(Pages + base + last_position // PAGE, mask, 0).to(tl.int64)
        return page * tl.cdiv(PAGE, chunk_size) + last_position % PAGE // chunk_size


@triton.jit
def load_rows(X: tl.tensor, places: tl.tensor, mask: tl.tensor, D: tl.constexpr, BD: tl.constexpr) -> tl.tensor:
    """Load `[len(places), BD]` from `X[-1, D]`, with zeros beyond D and outside `mask`, which may be None."""
    channel = tl.arange(0, BD)[None, :]
    if mask is not None:
        return tl.load(X + places[:, None] * D + channel, mask[:, None] & (channel < D), 0.0)
    elif D < BD:
        return tl.load(X + places[:, None] * D + channel, channel < D, 0.0)
    else:
        return tl.load(X + places[:, None] * D + channel)


@triton.jit
def store_rows(X: tl.tensor, places: tl.tensor, mask: tl.tensor, rows: tl.tensor, D: tl.constexpr) -> None:
    """Store those of `rows[len(places), BD]` that are under `mask` to `X[-1, D]`."""
    channel = tl.arange(0, rows.shape[1])[None, :]
    tl.store(X + places[:, None] * D + channel, rows, mask[:, None] & (channel < D))


@triton.jit
def load_keys_and_values(
    K: tl.tensor, V: tl.tensor, Pages: tl.tensor,
    base: tl.tensor, first_position: tl.tensor, end_position: tl.tensor, head: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, EVEN: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Load a head's keys and values `[BN, BD]` from `first_position` on. If MASKED, they are zeros from the end on.

    If EVEN, `first_position` is a multiple of BN.
    """
    step = tl.arange(0, BN)
    if Pages is None or (EVEN and PAGE % BN == 0):  # the keys are evenly spaced, so only the first is looked up
        start = key_places(Pages, base, first_position, head, True, H, PAGE) * D
        places = step * (H if Pages is None else 1)
    else:
        start = 0
        places = key_places(Pages, base, first_position + step, head, first_position + step < end_position, H, PAGE)
    if MASKED:
        k = load_rows(K + start, places, first_position + step < end_position, D, BD)
        v = load_rows(V + start, places, first_position + step < end_position, D, BD)
    else:
        k = load_rows(K + start, places, None, D, BD)
        v = load_rows(V + start, places, None, D, BD)
    return k, v


@triton.jit
def locate_rows(Tiles: tl.tensor, H: tl.constexpr, TILE: tl.constexpr, BM: tl.constexpr) -> tuple:
    """Find this program's BM rows of a tile of `Tiles`, in a grid of `(tiles * H * TILE // BM,)`.

    Returns the pointer to the tile's entry, the head, the rows' places `[BM]`, the first row's position, and how many
    of the rows exist, which can be 0 or less.
    """
    head = tl.program_id(0) // (TILE // BM) % H
    row_in_tile = tl.program_id(0) % (TILE // BM) * BM
    entry = Tiles + tl.program_id(0) // (TILE // BM * H) * TILE_COLUMNS
    places = (tl.load(entry).to(tl.int64) + row_in_tile + tl.arange(0, BM)) * H + head
    first_position = tl.load(entry + TILE_POSITION) + row_in_tile
    count = tl.minimum(tl.load(entry + TILE_QUERIES) - row_in_tile, BM)
    return entry, head, places, first_position, count


@triton.jit
def locate_queries(
    Tiles: tl.tensor, Order: tl.tensor, Chunks: tl.tensor, chunk_size: tl.tensor,
    H: tl.constexpr, PAST: tl.constexpr, TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> tuple:  # fmt: skip
    """Find this program's BM queries, which attend to one chunk with one head.

    In the current pass, Order and Chunks are None, and Tiles is the batch's. In the past pass, Tiles and Order are
    those of a `SortedPicks`, Chunks is the batch's, and the grid is `(tiles * TILE // BM,)`.

    Returns:
        head: The queries' head.
        places: `[BM]`, where the queries are.
        out_places: `[BM]`, where their results go. In the past pass, that is a place in `[T, H, PAST, D]`.
        mask: `[BM]`, which of the queries exist.
        base: The base of their sequence.
        key_bounds: The positions at which the keys start, begin to need a mask, and end. Without queries the end is 0.
        last_visible: `[BM]`, the position of the last key that each query sees.
        valid_picks: How many partial results each query has from the past pass. In that pass itself it is 0.
    """
    query = tl.arange(0, BM)
    if Order is None:
        entry, head, places, first_position, count = locate_rows(Tiles, H, TILE, BM)
        out_places = places
        base = tl.load(entry + TILE_BASE)
        key_start = first_position // chunk_size * chunk_size
        key_end = first_position + count
        masked_start = key_start + (first_position - key_start) // BN * BN
        last_visible = first_position + query
        valid_picks = tl.minimum(first_position // chunk_size, PAST)
    else:
        entry = Tiles + tl.program_id(0) // (TILE // BM) * PAIR_TILE_COLUMNS
        group = tl.load(entry)
        first_pair = tl.load(entry + PAIR_TILE_START) + tl.program_id(0) % (TILE // BM) * BM
        head = group % H
        count = tl.load(entry + PAIR_TILE_END) - first_pair
        out_places = tl.load(Order + first_pair + query, query < count, 0)
        chunk_entry = Chunks + group // H * CHUNK_COLUMNS
        base = tl.load(chunk_entry)
        key_start = tl.load(chunk_entry + CHUNK_POSITION)
        places = out_places // PAST
        masked_start = key_start + chunk_size // BN * BN
        key_end = key_start + chunk_size
        last_visible = key_end - 1 + 0 * query
        valid_picks = 0
    mask = query < count
    key_bounds = (key_start, masked_start, tl.where(count > 0, key_end, 0))
    return head, places, out_places, mask, base, key_bounds, last_visible, valid_picks


@triton.jit
def locate_pick_of_single(
    Singles: tl.tensor, Picks: tl.tensor, chunk_size: tl.tensor,
    H: tl.constexpr, PAST: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> tuple:  # fmt: skip
    """Find the one query and picked chunk of this program, in a past pass whose grid is `(singles * H * PAST,)`.

    `Singles` is the batch's table, and `Picks` is `[T, H, PAST]`. It returns what `locate_queries` does.
    """
    query = tl.arange(0, BM)
    pick = tl.program_id(0) % PAST
    head = tl.program_id(0) // PAST % H
    entry = Singles + tl.program_id(0) // (PAST * H) * TILE_COLUMNS
    place = tl.load(entry).to(tl.int64) * H + head
    is_void = pick >= tl.load(entry + TILE_POSITION) // chunk_size
    key_start = tl.load(Picks + place * PAST + pick) * chunk_size
    key_end = key_start + chunk_size
    key_bounds = (key_start, key_start + chunk_size // BN * BN, tl.where(is_void, 0, key_end))
    places = place + 0 * query
    last_visible = key_end - 1 + 0 * query
    return head, places, places * PAST + pick, query == 0, tl.load(entry + TILE_BASE), key_bounds, last_visible, 0


def shape_constants(q: Tensor, batch: ChunkBatch) -> dict[str, Any]:
    """Return the constants H, D, BD and PAGE for inputs like `q[T, H, D]`."""
    _, heads, dim = q.shape
    return {"H": heads, "D": dim, "BD": max(next_pow2(dim), 16), "PAGE": batch.chunking.page}
