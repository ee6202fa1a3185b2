"""The gradients of k and v on Hopper: a program holds keys, and goes through their pairs in a fixed order.

`kernels_backward.py` explains the formulas, and `kernels_hopper.py` how a program works. With heads of 256, a consumer
has registers for one gradient alone. Both consumers then hold the same keys: the first sums the gradient of v, and the
second that of k.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from ..runtime.launch import join
from .kernels_backward import gradient_scale
from .kernels_hopper import (
    CONSUMERS,
    LARGE_HEAD_DIM,
    ROWS,
    STAGES,
    Buffer,
    Ring,
    allocate_tiles,
    as_operand,
    cap,
    held_tile,
    locate_pairs,
    make_ring,
    mark_drained,
    mark_filled,
    product_layout,
    split_columns,
    start_scores,
    store_pairs,
    tile_indices,
    wait_until_drained,
    wait_until_filled,
)
from .kernels_hopper_copies import copy_keys, copy_pairs, locate_keys

LARGE_STAGES = gl.constexpr(2)  # with heads of 256, of which no more fit the shared memory


@gluon.jit
def _find_tile(Tiles: gl.tensor, KV_HEADS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return this program's row of the table and its KV head. A row of zeros masks every access."""
    return Tiles + gl.program_id(0) // KV_HEADS * 5, gl.program_id(0) % KV_HEADS


@gluon.jit
def _read_keys(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return the sequence's first row of keys, the program's first key, and the sequence's number of keys."""
    return gl.load(tile + 3).to(gl.int64), gl.load(tile + 4), gl.load(tile + 2)


@gluon.jit
def _read_queries(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return the token of the program's first key, and the sequence's number of queries.

    A key's token is its place among the queries, which is negative if it precedes them all.
    """
    count = gl.load(tile + 1)
    return gl.load(tile + 4) - (gl.load(tile + 2) - count), count


@gluon.jit
def _first_pair_tile(token: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """Return the first tile of pairs that does not end before this token."""
    return gl.maximum(token, 0) * GROUP // ROWS


@gluon.jit
def _count_pair_tiles(end_token: gl.tensor, count: gl.tensor, GROUP: gl.constexpr, WINDOW: gl.constexpr) -> gl.tensor:
    """Return a sequence's number of tiles of pairs, without those whose windows begin at `end_token` or later."""
    tokens = count if WINDOW is None else gl.minimum(count, gl.maximum(end_token - 1 + WINDOW, 0))
    return gl.cdiv(tokens * GROUP, ROWS)


@gluon.jit
def _produce_pairs(
    Tiles: gl.tensor, held: Ring, streamed: Ring,
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, GradOut: gl.tensor, Lse: gl.tensor, Delta: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, WINDOW: gl.constexpr,
) -> None:  # fmt: skip
    """Copy the program's keys and values into `held`, and the tiles of their pairs into `streamed`.

    A sequence's last tile comes first, so that its programs read the same tiles at about the same time, from L2.
    """
    tile, kv_head = _find_tile(Tiles, KV_HEADS)
    key_row, first_key, length = _read_keys(tile)
    keys, values = held.buffers
    for index in range(keys.shape[0]):
        place = locate_keys(None, key_row, kv_head, first_key + index * ROWS, None, length, KV_HEADS, D, PAGE=0)
        copy_keys(keys.index(index), K, place)
        copy_keys(values.index(index), V, place)
    mark_filled(held, stage=0)

    queries, grad_outs, lses, deltas = streamed.buffers
    pair_in_tile = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [4], [0]))
    row = gl.load(tile).to(gl.int64)
    first_token, count = _read_queries(tile)
    end_pair = count * GROUP
    end_tile = _count_pair_tiles(first_token + keys.shape[0] * ROWS, count, GROUP, WINDOW)
    step = 0
    for pair_tile in range(end_tile - 1, _first_pair_tile(first_token, GROUP) - 1, -1):
        first_pair = pair_tile * ROWS
        stage = wait_until_drained(streamed, step)
        copy_pairs(queries.index(stage), Q, row, kv_head, first_pair, end_pair, KV_HEADS, GROUP, D)
        copy_pairs(grad_outs.index(stage), GradOut, row, kv_head, first_pair, end_pair, KV_HEADS, GROUP, D)
        start, offsets = locate_pairs(row, kv_head, first_pair, pair_in_tile, KV_HEADS, GROUP)
        mask = pair_in_tile < end_pair - first_pair
        async_copy.async_copy_global_to_shared(lses.index(stage), Lse + start + offsets, mask)
        async_copy.async_copy_global_to_shared(deltas.index(stage), Delta + start + offsets, mask)
        mark_filled(streamed, stage)
        step += 1  # noqa: SIM113 (Gluon has no enumerate)


@gluon.jit
def _probabilities(
    score: gl.tensor, negated_lse: gl.tensor, scale: gl.tensor, first_seeing_pair: gl.tensor,
    GROUP: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr, MASKED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Return the probabilities of `score[keys, pairs]`, and the same times the slope of any soft cap.

    If MASKED, the first key is seen by the tile's pairs from `first_seeing_pair` on, until it leaves their windows.
    """
    score = cap(score, CAP_SCALE)
    probabilities = gl.exp2(gl.fma(score, scale, negated_lse[None, :]))
    if MASKED:
        key_in_tile, pair_in_tile = tile_indices(ROWS, product_layout(ROWS))
        seeing_pair = first_seeing_pair + key_in_tile * GROUP
        if WINDOW is None:
            visible = seeing_pair <= pair_in_tile
        else:
            thread_pair, fixed_pair = split_columns(pair_in_tile)
            first_fixed_pair = seeing_pair - thread_pair
            visible = (fixed_pair >= first_fixed_pair) & (fixed_pair < first_fixed_pair + WINDOW * GROUP)
        probabilities = gl.where(visible, probabilities, 0.0)
    return probabilities, probabilities if CAP_SCALE is None else probabilities * (1.0 - score * score)


@gluon.jit
def _add_pairs(
    grad_k: gl.tensor, grad_v: gl.tensor, k: Buffer, v: Buffer, streamed: Ring, stage: gl.tensor, scale: gl.tensor,
    first_seeing_pair: gl.tensor, GROUP: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
    SUMS_K: gl.constexpr, SUMS_V: gl.constexpr, MASKED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Return the unscaled `grad_k` and `grad_v` `[ROWS, BLOCK_D]`, plus one stage's terms for those that it sums."""
    queries, grad_outs, lses, deltas = streamed.buffers
    q = queries.index(stage)
    grad_out = grad_outs.index(stage)
    column_layout: gl.constexpr = gl.SliceLayout(0, product_layout(ROWS))
    pending_score = start_scores(k, q)
    if SUMS_K:
        pending_grad = start_scores(v, grad_out)

    negated_lse = lses.index(stage).load(column_layout) * -1.0  # Unlike a minus sign, this folds into the fma.
    score = warpgroup_mma_wait(1 if SUMS_K else 0, deps=[pending_score])
    probabilities, slopes = _probabilities(
        score, negated_lse, scale, first_seeing_pair, GROUP, WINDOW, CAP_SCALE, MASKED
    )
    if SUMS_K:
        delta = deltas.index(stage).load(column_layout)
        grad_probabilities = warpgroup_mma_wait(0, deps=[pending_grad])
        grad_scores = as_operand(slopes * (grad_probabilities - delta[None, :]), q)
    if SUMS_V:
        weights = as_operand(probabilities, grad_out)
        pending_v = warpgroup_mma(weights, grad_out, grad_v, is_async=True)
    if SUMS_K:
        pending_k = warpgroup_mma(grad_scores, q, grad_k, is_async=True)

    if SUMS_K and SUMS_V:
        grad_v, grad_k, weights, grad_scores = warpgroup_mma_wait(0, deps=[pending_v, pending_k, weights, grad_scores])
    elif SUMS_K:
        grad_k, grad_scores = warpgroup_mma_wait(0, deps=[pending_k, grad_scores])
    else:
        grad_v, weights = warpgroup_mma_wait(0, deps=[pending_v, weights])
    return grad_k, grad_v


@gluon.jit
def _skip_tiles(streamed: Ring, step: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Drain `count` steps in which only the other consumer has work, and return the step after them."""
    for _ in range(count):
        mark_drained(streamed, wait_until_filled(streamed, step))
        step += 1
    return step


@gluon.jit
def _consume_pairs(
    Tiles: gl.tensor, held: Ring, streamed: Ring, GradK: gl.tensor, GradV: gl.tensor, scale: gl.tensor,
    CONSUMER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
    WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """Write this consumer's half of the gradients of the program's keys and values."""
    keys, values = held.buffers
    BLOCK_D: gl.constexpr = keys.shape[2]
    KEY_TILE: gl.constexpr = 0 if D == LARGE_HEAD_DIM else CONSUMER
    SUMS_K: gl.constexpr = D != LARGE_HEAD_DIM or CONSUMER == 1
    SUMS_V: gl.constexpr = D != LARGE_HEAD_DIM or CONSUMER == 0
    tile, kv_head = _find_tile(Tiles, KV_HEADS)
    key_row, program_key, length = _read_keys(tile)
    program_token, count = _read_queries(tile)
    first_key = program_key + KEY_TILE * ROWS
    first_token = program_token + KEY_TILE * ROWS
    # The tiles of pairs from `start_tile` to `end_tile` see some of these keys. Those from `clear_tile` to
    # `clear_end_tile` see all, and need no mask.
    end_tile = _count_pair_tiles(first_token + ROWS, count, GROUP, WINDOW)
    start_tile = gl.minimum(_first_pair_tile(first_token, GROUP), end_tile)
    clear_tile = gl.minimum(gl.cdiv(gl.maximum(first_token + ROWS, 0) * GROUP, ROWS), end_tile)
    clear_end_tile = end_tile
    grad_k = gl.zeros([ROWS, BLOCK_D], gl.float32, product_layout(BLOCK_D))
    grad_v = gl.zeros([ROWS, BLOCK_D], gl.float32, product_layout(BLOCK_D))
    wait_until_filled(held, step=0)
    step = gl.cast(0, gl.int32)
    if WINDOW is not None:
        clear_end_tile = gl.maximum(gl.minimum(first_token + WINDOW, count) * GROUP // ROWS, clear_tile)
        program_end_tile = _count_pair_tiles(program_token + keys.shape[0] * ROWS, count, GROUP, WINDOW)
        step = _skip_tiles(streamed, step, program_end_tile - end_tile)

    tile_bounds = end_tile, clear_end_tile, clear_tile, start_tile
    for loop in gl.static_range(1 if WINDOW is None else 0, 3):
        for pair_tile in range(tile_bounds[loop] - 1, tile_bounds[loop + 1] - 1, -1):
            stage = wait_until_filled(streamed, step)
            first_seeing_pair = first_token * GROUP - pair_tile * ROWS
            k = held_tile(keys, KEY_TILE) if D == LARGE_HEAD_DIM else keys.index(KEY_TILE)
            v = held_tile(values, KEY_TILE) if D == LARGE_HEAD_DIM else values.index(KEY_TILE)
            grad_k, grad_v = _add_pairs(
                grad_k, grad_v, k, v, streamed, stage, scale,
                first_seeing_pair, GROUP, WINDOW, CAP_SCALE, SUMS_K, SUMS_V, MASKED=loop != 1,
            )  # fmt: skip
            mark_drained(streamed, stage)
            step += 1
    _skip_tiles(streamed, step, start_tile - _first_pair_tile(program_token, GROUP))
    mark_drained(held, stage=0)  # Nothing waits for this, but every barrier of a ring must be used.
    if SUMS_K:
        grad_k *= gradient_scale(scale, CAP_SCALE)
        store_pairs(GradK, grad_k, key_row, kv_head, first_key, length, KV_HEADS, GROUP=1, D=D)
    if SUMS_V:
        store_pairs(GradV, grad_v, key_row, kv_head, first_key, length, KV_HEADS, GROUP=1, D=D)


@gluon.jit
def _hopper_keys_backward(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, GradOut: gl.tensor, Lse: gl.tensor, Delta: gl.tensor,
    GradK: gl.tensor, GradV: gl.tensor, Tiles: gl.tensor, scale: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Write `GradK` and `GradV` `[T, KV_HEADS, D]`. The grid is `tiles * KV_HEADS`, a program for each piece."""
    KEY_TILES: gl.constexpr = 1 if D == LARGE_HEAD_DIM else CONSUMERS
    PAIR_TILES: gl.constexpr = LARGE_STAGES if D == LARGE_HEAD_DIM else STAGES
    held = make_ring((allocate_tiles(Q, KEY_TILES, D), allocate_tiles(Q, KEY_TILES, D)), 1)
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    lses = gl.allocate_shared_memory(gl.float32, [PAIR_TILES, ROWS], unswizzled)
    deltas = gl.allocate_shared_memory(gl.float32, [PAIR_TILES, ROWS], unswizzled)
    streamed = make_ring((allocate_tiles(Q, PAIR_TILES, D), allocate_tiles(Q, PAIR_TILES, D), lses, deltas), PAIR_TILES)
    join(PDL)
    gl.warp_specialize(
        [
            (_consume_pairs, (Tiles, held, streamed, GradK, GradV, scale, 0, KV_HEADS, GROUP, D, WINDOW, CAP_SCALE)),
            (_consume_pairs, (Tiles, held, streamed, GradK, GradV, scale, 1, KV_HEADS, GROUP, D, WINDOW, CAP_SCALE)),
            (_produce_pairs, (Tiles, held, streamed, Q, K, V, GradOut, Lse, Delta, KV_HEADS, GROUP, D, WINDOW)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )
