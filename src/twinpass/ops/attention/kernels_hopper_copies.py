"""How the producer of a Hopper kernel copies tiles into shared memory. `kernels_hopper.py` explains its role.

The copies are masked `cp.async` and not TMA. They fill the end of a sequence's last tile with zeros, where memory may
hold NaN, they follow any page size and group size, and the host has no descriptors to encode.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from .kernels_hopper import (
    CONSUMERS,
    ROWS,
    THREADS,
    Buffer,
    Ring,
    Work,
    count_turns,
    find_piece,
    find_window_start,
    locate_pairs,
    mark_filled,
    mask_padding,
    read_tile,
    tile_channels,
    tile_indices,
    wait_until_drained,
)


@gluon.jit
def _copy_indices(D: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return a tile's rows as the sum of a part that depends on the thread and a fixed part, and its channels.

    The producer has few registers, and a fixed part that is added to a pointer last takes none.
    """
    BLOCK_D: gl.constexpr = tile_channels(D)
    rows, channel = tile_indices(BLOCK_D, gl.BlockedLayout([1, 8], [256 // BLOCK_D, BLOCK_D // 8], [4, 1], [1, 0]))
    rows_at_once: gl.constexpr = THREADS * 8 // BLOCK_D
    return rows & (rows_at_once - 1), rows & -rows_at_once, channel


@gluon.jit
def copy_pairs(
    buffer: Buffer, Source: gl.tensor, row: gl.tensor, kv_head: gl.tensor, first_pair: gl.tensor, end_pair: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
) -> None:  # fmt: skip
    """Start copying pairs of `Source[T, q_heads, D]` into `buffer[ROWS, BLOCK_D]`, with zeros from `end_pair` on."""
    thread_row, fixed_row, channel = _copy_indices(D)
    if 8 % GROUP == 0 and THREADS * 8 // tile_channels(D) % GROUP == 0:  # The fixed part is a whole number of tokens.
        start, offsets = locate_pairs(row, kv_head, first_pair, thread_row, KV_HEADS, GROUP)
        pointers = Source + start * D + (offsets * D + channel) + fixed_row * (KV_HEADS * D)
    else:
        start, offsets = locate_pairs(row, kv_head, first_pair, thread_row + fixed_row, KV_HEADS, GROUP)
        pointers = Source + start * D + (offsets * D + channel)
    mask = mask_padding(fixed_row < end_pair - first_pair - thread_row, channel, D)
    async_copy.async_copy_global_to_shared(buffer, pointers, mask, cache_modifier=".cg")


@gluon.jit
def locate_keys(
    Pages: gl.tensor, row: gl.tensor, kv_head: gl.tensor,
    first_key: gl.tensor, window_start: gl.tensor, end_key: gl.tensor,
    KV_HEADS: gl.constexpr, D: gl.constexpr, PAGE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Return where `copy_keys` finds a tile of keys or values, as two terms, and the mask of those before `end_key`.

    `Pages` points at the sequence's pages, of which those that end before any `window_start` are not read. Without
    pages, the keys are packed as `[T, KV_HEADS, D]` from `row` on.
    """
    thread_row, fixed_row, channel = _copy_indices(D)
    mask = fixed_row < end_key - first_key - thread_row
    if Pages is None:
        start = ((row + first_key) * KV_HEADS + kv_head) * D + (thread_row * (KV_HEADS * D) + channel)
        offsets = fixed_row * (KV_HEADS * D)
    elif PAGE % ROWS == 0:  # The tile lies within one page.
        page = gl.load(Pages + first_key // PAGE).to(gl.int64)
        start = ((page * KV_HEADS + kv_head) * PAGE + first_key % PAGE) * D + (thread_row * D + channel)
        offsets = fixed_row * D
    else:
        key = first_key + thread_row + fixed_row
        if window_start is not None:
            key = gl.maximum(key, window_start)
        page = gl.load(Pages + key // PAGE, mask, 0).to(gl.int64)
        start = ((page * KV_HEADS + kv_head) * PAGE + key % PAGE) * D
        offsets = channel
    return start, offsets, mask_padding(mask, channel, D)


@gluon.jit
def copy_keys(buffer: Buffer, Source: gl.tensor, place: gl.tuple) -> None:
    """Start copying the keys or values that `locate_keys` found into `buffer[ROWS, BLOCK_D]`, or zeros if masked."""
    start, offsets, mask = place
    async_copy.async_copy_global_to_shared(buffer, Source + start + offsets, mask, cache_modifier=".cg")


@gluon.jit
def produce_keys(
    work: Work, held: Ring, streamed: Ring, Sources: gl.tuple, KeysAndValues: gl.tuple, Pages: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, PAGE: gl.constexpr, WINDOW: gl.constexpr,
) -> None:  # fmt: skip
    """Be the producer of a program that holds pairs and goes through their keys.

    `held` has one stage. Each of its buffers gets a tile for each consumer from one of the `Sources[T, q_heads, D]`.
    `streamed` gets a tile of both `KeysAndValues` in each step, or if it has one buffer, a tile of each in turn.
    """
    held_step = 0
    step = 0
    for turn in range(count_turns(work)):
        tile, kv_head, count = find_piece(work, turn, KV_HEADS)
        if count > 0:
            row, first_pair, cached_length, end_key = read_tile(tile, count, GROUP)
            window_start = find_window_start(cached_length + first_pair // GROUP, WINDOW)
            keys_start = gl.load(tile + 3)  # the sequence's first page, or without pages, its first row of keys
            pages = None if Pages is None else Pages + keys_start
            held_stage = wait_until_drained(held, held_step)
            for consumer in range(CONSUMERS):
                for source in gl.static_range(len(Sources)):
                    copy_pairs(
                        held.buffers[source].index(consumer), Sources[source],
                        row, kv_head, first_pair + consumer * ROWS, count * GROUP, KV_HEADS, GROUP, D,
                    )  # fmt: skip
            mark_filled(held, held_stage)
            held_step += 1
            for first_key in range(window_start // ROWS * ROWS, end_key, ROWS):
                stage = wait_until_drained(streamed, step)
                place = locate_keys(
                    pages, keys_start.to(gl.int64), kv_head,
                    first_key, None if WINDOW is None else window_start, end_key, KV_HEADS, D, PAGE,
                )  # fmt: skip
                copy_keys(streamed.buffers[0].index(stage), KeysAndValues[0], place)
                if len(streamed.buffers) == 1:
                    mark_filled(streamed, stage)
                    step += 1
                    stage = wait_until_drained(streamed, step)
                copy_keys(streamed.buffers[len(streamed.buffers) - 1].index(stage), KeysAndValues[1], place)
                mark_filled(streamed, stage)
                step += 1
