"""The gradient of q on Hopper: a program holds pairs, and goes through their keys in a fixed order.

`kernels_backward.py` explains the formulas, and `kernels_hopper.py` how a program works.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..runtime.launch import join
from .kernels_backward import gradient_scale
from .kernels_hopper import (
    CONSUMERS,
    LARGE_HEAD_DIM,
    ROWS,
    STAGES,
    Ring,
    Work,
    after_first_tile,
    allocate_tiles,
    as_operand,
    bound_keys,
    cap,
    count_steps,
    count_turns,
    find_piece,
    held_tile,
    locate_pairs,
    make_ring,
    mark_drained,
    operand_layout,
    pass_tensor_cores,
    product_layout,
    read_tile,
    row_layout,
    start_scores,
    store_pairs,
    take_tensor_cores,
    visible_keys,
    wait_until_filled,
)
from .kernels_hopper_copies import produce_keys

LARGE_STAGES = gl.constexpr(3)  # tiles of large keys or values, which with the held tiles fill the shared memory


@gluon.jit
def _score_slopes(
    score: gl.tensor, lse: gl.tensor, scale: gl.tensor, last_visible: gl.tensor,
    WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr, MASKED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return the probabilities of `score[ROWS, ROWS]`, times the slope of any soft cap.

    If MASKED, row i sees only the tile's keys in its window, which ends at `last_visible[i]`.
    """
    score = cap(score, CAP_SCALE)
    probabilities = gl.exp2(gl.fma(score, scale, -lse[:, None]))
    if MASKED:
        probabilities = gl.where(visible_keys(last_visible, WINDOW), probabilities, 0.0)
    return probabilities if CAP_SCALE is None else probabilities * (1.0 - score * score)


@gluon.jit
def _score_gradients(
    pending_score: gl.tensor, pending_grad: gl.tensor, lse: gl.tensor, delta: gl.tensor, scale: gl.tensor,
    last_visible: gl.tensor, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr, MASKED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Wait for a tile's scores and the gradients of its probabilities, and return those of its scores."""
    score = warpgroup_mma_wait(1, deps=[pending_score])
    slopes = _score_slopes(score, lse, scale, last_visible, WINDOW, CAP_SCALE, MASKED)
    return slopes * (warpgroup_mma_wait(0, deps=[pending_grad]) - delta[:, None])


@gluon.jit
def _sum_over_keys(
    q: gl.tensor, grad_out: gl.tensor, lse: gl.tensor, delta: gl.tensor, streamed: Ring, step: gl.tensor,
    scale: gl.tensor, position: gl.tensor, key_bounds: gl.tuple,
    CONSUMER: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return the unscaled gradient of `q[ROWS, BLOCK_D]` from the keys within `key_bounds`, from `step` on.

    The window of row i ends at `position[i]`. A tile's last product starts with the first two of the next tile.
    """
    keys, values = streamed.buffers
    BLOCK_D: gl.constexpr = q.shape[1]
    grad_q = gl.zeros([ROWS, BLOCK_D], gl.float32, product_layout(BLOCK_D))
    stage = wait_until_filled(streamed, step)
    first_score = start_scores(q, keys.index(stage))
    first_grad = start_scores(grad_out, values.index(stage))
    wide_grad = _score_gradients(
        first_score, first_grad, lse, delta, scale, position - key_bounds[0], WINDOW, CAP_SCALE, MASKED=True
    )

    later_bounds = after_first_tile(key_bounds)
    for loop in gl.static_range(1 if WINDOW is None else 0, 3):
        for first_key in range(later_bounds[loop], later_bounds[loop + 1], ROWS):
            step += 1
            grad_scores = as_operand(wide_grad, keys)
            next_stage = wait_until_filled(streamed, step)
            take_tensor_cores(CONSUMER)
            pending_q = warpgroup_mma(grad_scores, keys.index(stage), grad_q, is_async=True)
            pending_score = start_scores(q, keys.index(next_stage))
            grad_q, grad_scores = warpgroup_mma_wait(1, deps=[pending_q, grad_scores])  # It frees registers.
            pending_grad = start_scores(grad_out, values.index(next_stage))
            pass_tensor_cores(CONSUMER)
            mark_drained(streamed, stage)
            wide_grad = _score_gradients(
                pending_score, pending_grad, lse, delta, scale, position - first_key,
                WINDOW, CAP_SCALE, MASKED=loop != 1,
            )  # fmt: skip
            stage = next_stage

    grad_scores = as_operand(wide_grad, keys)
    last_q = warpgroup_mma(grad_scores, keys.index(stage), grad_q, is_async=True)
    grad_q, grad_scores = warpgroup_mma_wait(0, deps=[last_q, grad_scores])
    mark_drained(streamed, stage)
    return grad_q


@gluon.jit
def _sum_over_large_keys(
    held: Ring, held_stage: gl.tensor, lse: gl.tensor, delta: gl.tensor, streamed: Ring, step: gl.tensor,
    scale: gl.tensor, position: gl.tensor, key_bounds: gl.tuple,
    CONSUMER: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Do what `_sum_over_keys` does for q and its output's gradient in `held`, and drain that.

    Values and keys come in alternate steps. The values come first, since their one product frees their stage early.
    """
    tiles = streamed.buffers[0]
    grad_q = gl.zeros([ROWS, LARGE_HEAD_DIM], gl.float32, product_layout(LARGE_HEAD_DIM))
    for loop in gl.static_range(1 if WINDOW is None else 0, 3):
        for first_key in range(key_bounds[loop], key_bounds[loop + 1], ROWS):
            value_stage = wait_until_filled(streamed, step)
            grad_out = held_tile(held.buffers[1], CONSUMER)
            grad_probabilities = warpgroup_mma_wait(0, deps=[start_scores(grad_out, tiles.index(value_stage))])
            mark_drained(streamed, value_stage)
            key_stage = wait_until_filled(streamed, step + 1)
            q = held_tile(held.buffers[0], CONSUMER)
            score = warpgroup_mma_wait(0, deps=[start_scores(q, tiles.index(key_stage))])
            if first_key + ROWS >= key_bounds[3]:  # The next piece's pairs may come.
                mark_drained(held, held_stage)
            slopes = _score_slopes(score, lse, scale, position - first_key, WINDOW, CAP_SCALE, MASKED=loop != 1)
            grad_scores = as_operand(slopes * (grad_probabilities - delta[:, None]), tiles)
            pending_q = warpgroup_mma(grad_scores, tiles.index(key_stage), grad_q, is_async=True)
            grad_q, grad_scores = warpgroup_mma_wait(0, deps=[pending_q, grad_scores])
            mark_drained(streamed, key_stage)
            step += 2
    return grad_q


@gluon.jit
def _consume_keys(
    work: Work, held: Ring, streamed: Ring, Lse: gl.tensor, Delta: gl.tensor, GradQ: gl.tensor, scale: gl.tensor,
    CONSUMER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
    WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of this consumer's half of the pairs of each piece, and for small heads their deltas."""
    pair_in_tile = gl.arange(0, ROWS, row_layout(ROWS))
    if CONSUMER == 1:  # Consumer 0 goes first.
        pass_tensor_cores(CONSUMER)
    held_step = 0
    step = 0
    for turn in range(count_turns(work)):
        tile, kv_head, count = find_piece(work, turn, KV_HEADS)
        if count > 0:
            row, first_pair, earlier_keys, end_key = read_tile(tile, count, GROUP)
            key_bounds = bound_keys(first_pair, earlier_keys, end_key, CONSUMER, GROUP, WINDOW)
            first_pair += CONSUMER * ROWS
            token = (first_pair + pair_in_tile) // GROUP
            start, offsets = locate_pairs(row, kv_head, first_pair, pair_in_tile, KV_HEADS, GROUP)
            lse = gl.load(Lse + start + offsets, token < count, 0.0)
            if D == LARGE_HEAD_DIM:
                delta = gl.load(Delta + start + offsets, token < count, 0.0)
                grad_q = _sum_over_large_keys(
                    held, wait_until_filled(held, held_step), lse, delta, streamed, gl.cast(step, gl.int32),
                    scale, earlier_keys + token, key_bounds, CONSUMER, WINDOW, CAP_SCALE,
                )  # fmt: skip
            else:
                held_stage = wait_until_filled(held, held_step)
                q = held.buffers[0].index(CONSUMER).load(operand_layout(ROWS))
                grad_out = held.buffers[1].index(CONSUMER).load(operand_layout(ROWS))
                out = held.buffers[2].index(CONSUMER).load(operand_layout(ROWS))
                mark_drained(held, held_stage)
                delta = gl.convert_layout(gl.sum(out.to(gl.float32) * grad_out.to(gl.float32), 1), row_layout(ROWS))
                gl.store(Delta + start + offsets, delta, token < count)
                grad_q = _sum_over_keys(
                    q, grad_out, lse, delta, streamed, gl.cast(step, gl.int32),
                    scale, earlier_keys + token, key_bounds, CONSUMER, WINDOW, CAP_SCALE,
                )  # fmt: skip
            held_step += 1
            step += count_steps(streamed, key_bounds)
            grad_q *= gradient_scale(scale, CAP_SCALE)
            store_pairs(GradQ, grad_q, row, kv_head, first_pair, count * GROUP, KV_HEADS, GROUP, D)
    if CONSUMER == 0:  # No arrival may stay pending on a barrier.
        take_tensor_cores(CONSUMER)


@gluon.jit(do_not_specialize=["pieces"])
def _hopper_queries_backward(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, GradOut: gl.tensor, Lse: gl.tensor, Delta: gl.tensor, Out: gl.tensor,
    GradQ: gl.tensor, Tiles: gl.tensor, pieces: gl.tensor, scale: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Write `GradQ[T, q_heads, D]`. `Delta[T, q_heads]` is read if the heads are large, and otherwise written."""
    work = Work(Tiles, pieces)
    if D == LARGE_HEAD_DIM:
        HeldSources = Q, GradOut
        StreamedSources = V, K
        held = make_ring((allocate_tiles(Q, CONSUMERS, D), allocate_tiles(Q, CONSUMERS, D)), 1)
        streamed = make_ring((allocate_tiles(Q, LARGE_STAGES, D),), LARGE_STAGES)
    else:
        HeldSources = Q, GradOut, Out  # type: ignore[assignment]
        StreamedSources = K, V
        held_tiles = allocate_tiles(Q, CONSUMERS, D), allocate_tiles(Q, CONSUMERS, D), allocate_tiles(Q, CONSUMERS, D)
        held = make_ring(held_tiles, 1)
        streamed = make_ring((allocate_tiles(Q, STAGES, D), allocate_tiles(Q, STAGES, D)), STAGES)
    join(PDL)
    gl.warp_specialize(
        [
            (_consume_keys, (work, held, streamed, Lse, Delta, GradQ, scale, 0, KV_HEADS, GROUP, D, WINDOW, CAP_SCALE)),
            (_consume_keys, (work, held, streamed, Lse, Delta, GradQ, scale, 1, KV_HEADS, GROUP, D, WINDOW, CAP_SCALE)),
            (produce_keys, (work, held, streamed, HeldSources, StreamedSources, None, KV_HEADS, GROUP, D, 0, WINDOW)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )
