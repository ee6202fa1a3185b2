"""The gradients of packed attention on Hopper. Each sum has a fixed order, and none uses atomics.

`kernels_backward.py` explains the formulas, and `kernels_hopper.py` how a program works.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from ..runtime.launch import join, launch, multiprocessors
from .batch import PackedBatch
from .kernels import LOG2_E
from .kernels_backward import LN_2
from .kernels_hopper import (
    CONSUMERS,
    ROWS,
    STAGES,
    Ring,
    Work,
    allocate_tiles,
    as_operand,
    copy_keys,
    copy_pairs,
    count_turns,
    find_piece,
    locate_pairs,
    make_ring,
    mark_drained,
    mark_filled,
    operand_layout,
    produce_keys,
    product_layout,
    read_tile,
    row_layout,
    start_scores,
    store_pairs,
    tile_indices,
    wait_until_drained,
    wait_until_filled,
)

# ---- The gradient of q: a program holds pairs, and goes through their keys


@gluon.jit
def _take_tensor_cores(CONSUMER: gl.constexpr) -> None:
    """Wait until the other consumer has started its products. The two must take the tensor cores equally often.

    They alternate by the hardware's barriers 8 and 9, which Triton leaves unused.
    """
    asm: gl.constexpr = "bar.sync 9, 256; mov.u32 $0, 0;" if CONSUMER else "bar.sync 8, 256; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(asm, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _pass_tensor_cores(CONSUMER: gl.constexpr) -> None:
    """Let the other consumer start its products."""
    asm: gl.constexpr = "bar.arrive 8, 256; mov.u32 $0, 0;" if CONSUMER else "bar.arrive 9, 256; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(asm, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _score_gradients(
    pending_score: gl.tensor, pending_grad: gl.tensor, lse: gl.tensor, delta: gl.tensor, scale: gl.tensor,
    last_visible: gl.tensor, MASKED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Wait for a tile's scores and the gradients of its probabilities, and return those of its scores `[ROWS, ROWS]`.

    If MASKED, row i sees only the tile's keys up to `last_visible[i]`.
    """
    score = warpgroup_mma_wait(1, deps=[pending_score])
    probabilities = gl.exp2(gl.fma(score, scale, -lse[:, None]))
    if MASKED:
        _, key_in_tile = tile_indices(ROWS, product_layout(ROWS))
        probabilities = gl.where(key_in_tile <= last_visible[:, None], probabilities, 0.0)
    return probabilities * (warpgroup_mma_wait(0, deps=[pending_grad]) - delta[:, None])


@gluon.jit
def _sum_over_keys(
    q: gl.tensor, grad_out: gl.tensor, lse: gl.tensor, delta: gl.tensor, streamed: Ring, step: gl.tensor,
    scale: gl.tensor, token: gl.tensor, diagonal: gl.tensor, end_key: gl.tensor, CONSUMER: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return the unscaled gradient of `q[ROWS, D]` from the keys up to `end_key`, which the ring brings from `step` on.

    Row i sees the keys up to `token[i]`, and every row sees those before `diagonal`. A tile's last product starts
    together with the first two of the next tile.
    """
    keys, values = streamed.buffers
    D: gl.constexpr = q.shape[1]
    grad_q = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    stage = wait_until_filled(streamed, step)
    first_score = start_scores(q, keys.index(stage))
    first_grad = start_scores(grad_out, values.index(stage))
    wide_grad = _score_gradients(first_score, first_grad, lse, delta, scale, token, MASKED=True)

    # The first loop takes the tiles that need no mask, and the second the rest.
    key_bounds = ROWS, gl.maximum(diagonal, ROWS), end_key
    for masked in gl.static_range(2):
        for first_key in range(key_bounds[masked], key_bounds[masked + 1], ROWS):
            step += 1
            grad_scores = as_operand(wide_grad, keys)
            next_stage = wait_until_filled(streamed, step)
            _take_tensor_cores(CONSUMER)
            pending_q = warpgroup_mma(grad_scores, keys.index(stage), grad_q, is_async=True)
            pending_score = start_scores(q, keys.index(next_stage))
            grad_q, grad_scores = warpgroup_mma_wait(1, deps=[pending_q, grad_scores])  # It frees registers.
            pending_grad = start_scores(grad_out, values.index(next_stage))
            _pass_tensor_cores(CONSUMER)
            mark_drained(streamed, stage)
            wide_grad = _score_gradients(pending_score, pending_grad, lse, delta, scale, token - first_key, masked)
            stage = next_stage

    grad_scores = as_operand(wide_grad, keys)
    last_q = warpgroup_mma(grad_scores, keys.index(stage), grad_q, is_async=True)
    grad_q, grad_scores = warpgroup_mma_wait(0, deps=[last_q, grad_scores])
    mark_drained(streamed, stage)
    return grad_q


@gluon.jit
def _consume_keys(
    work: Work, held: Ring, streamed: Ring, Lse: gl.tensor, Delta: gl.tensor, GradQ: gl.tensor, scale: gl.tensor,
    CONSUMER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Write the deltas and the gradients of this consumer's half of the pairs of each piece."""
    pair_in_tile = gl.arange(0, ROWS, row_layout(ROWS))
    if CONSUMER == 1:  # Consumer 0 goes first.
        _pass_tensor_cores(CONSUMER)
    held_step = 0
    step = 0
    for turn in range(count_turns(work)):
        tile, kv_head, length = find_piece(work, turn, KV_HEADS)
        if length > 0:
            row, first_pair, _, end_key = read_tile(tile, length, GROUP)
            first_pair += CONSUMER * ROWS
            token = (first_pair + pair_in_tile) // GROUP
            diagonal = gl.minimum(first_pair // GROUP, end_key) // ROWS * ROWS
            start, offsets = locate_pairs(row, kv_head, first_pair, pair_in_tile, KV_HEADS, GROUP)
            lse = gl.load(Lse + start + offsets, token < length, 0.0)
            held_stage = wait_until_filled(held, held_step)
            q = held.buffers[0].index(CONSUMER).load(operand_layout(ROWS))
            grad_out = held.buffers[1].index(CONSUMER).load(operand_layout(ROWS))
            out = held.buffers[2].index(CONSUMER).load(operand_layout(ROWS))
            mark_drained(held, held_stage)
            held_step += 1
            delta = gl.convert_layout(gl.sum(out.to(gl.float32) * grad_out.to(gl.float32), 1), row_layout(ROWS))
            gl.store(Delta + start + offsets, delta, token < length)

            grad_q = _sum_over_keys(
                q, grad_out, lse, delta, streamed, gl.cast(step, gl.int32), scale, token, diagonal, end_key, CONSUMER
            )
            step += gl.cdiv(end_key, ROWS)
            store_pairs(GradQ, grad_q * (scale * LN_2), row, kv_head, first_pair, length * GROUP, KV_HEADS, GROUP)
    if CONSUMER == 0:  # No arrival may stay pending on a barrier.
        _take_tensor_cores(CONSUMER)


@gluon.jit(do_not_specialize=["pieces"])
def _hopper_queries_backward(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, GradOut: gl.tensor, Lse: gl.tensor, Delta: gl.tensor, Out: gl.tensor,
    GradQ: gl.tensor, Tiles: gl.tensor, pieces: gl.tensor, scale: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Write `GradQ[T, q_heads, D]`, and `Delta[T, q_heads]` for `_hopper_keys_backward`."""
    work = Work(Tiles, pieces)
    held_tiles = allocate_tiles(Q, CONSUMERS, D), allocate_tiles(Q, CONSUMERS, D), allocate_tiles(Q, CONSUMERS, D)
    held = make_ring(held_tiles, 1)
    streamed = make_ring((allocate_tiles(Q, STAGES, D), allocate_tiles(Q, STAGES, D)), STAGES)
    join(PDL)
    gl.warp_specialize(
        [
            (_consume_keys, (work, held, streamed, Lse, Delta, GradQ, scale, 0, KV_HEADS, GROUP)),
            (_consume_keys, (work, held, streamed, Lse, Delta, GradQ, scale, 1, KV_HEADS, GROUP)),
            (produce_keys, (work, held, streamed, (Q, GradOut, Out), K, V, None, KV_HEADS, GROUP, 0)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


# ---- The gradients of k and v: a program holds keys, and goes through their pairs


@gluon.jit
def _read_key_tile(Tiles: gl.tensor, KV_HEADS: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Return this program's row, KV head, first key and sequence length. A length of 0 masks every access."""
    tile = Tiles + gl.program_id(0) // KV_HEADS * 3
    return gl.load(tile).to(gl.int64), gl.program_id(0) % KV_HEADS, gl.load(tile + 2), gl.load(tile + 1)


@gluon.jit
def _produce_pairs(
    Tiles: gl.tensor, held: Ring, streamed: Ring,
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, GradOut: gl.tensor, Lse: gl.tensor, Delta: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Copy the program's keys and values into `held`, and the tiles of their pairs into `streamed`.

    A sequence's last tile comes first, so that its programs read the same tiles at about the same time, from L2.
    """
    row, kv_head, first_key, length = _read_key_tile(Tiles, KV_HEADS)
    for consumer in range(CONSUMERS):
        copy_keys(held, consumer, K, V, None, row, kv_head, first_key + consumer * ROWS, length, KV_HEADS, PAGE=0)
    mark_filled(held, stage=0)

    queries, grad_outs, lses, deltas = streamed.buffers
    pair_in_tile = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [4], [0]))
    end_pair = length * GROUP
    step = 0
    for pair_tile in range(gl.cdiv(end_pair, ROWS) - 1, first_key // ROWS * GROUP - 1, -1):
        first_pair = pair_tile * ROWS
        stage = wait_until_drained(streamed, step)
        copy_pairs(queries.index(stage), Q, row, kv_head, first_pair, end_pair, KV_HEADS, GROUP)
        copy_pairs(grad_outs.index(stage), GradOut, row, kv_head, first_pair, end_pair, KV_HEADS, GROUP)
        start, offsets = locate_pairs(row, kv_head, first_pair, pair_in_tile, KV_HEADS, GROUP)
        mask = pair_in_tile < end_pair - first_pair
        async_copy.async_copy_global_to_shared(lses.index(stage), Lse + start + offsets, mask)
        async_copy.async_copy_global_to_shared(deltas.index(stage), Delta + start + offsets, mask)
        mark_filled(streamed, stage)
        step += 1  # noqa: SIM113 (Gluon has no enumerate)


@gluon.jit
def _add_pairs(
    grad_k: gl.tensor, grad_v: gl.tensor, held: Ring, streamed: Ring, stage: gl.tensor, scale: gl.tensor,
    first_seeing_pair: gl.tensor, CONSUMER: gl.constexpr, GROUP: gl.constexpr, MASKED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Return the unscaled `grad_k` and `grad_v` `[ROWS, D]` with the terms of one stage's pairs added.

    If MASKED, the first key is seen by the tile's pairs from `first_seeing_pair` on.
    """
    keys, values = held.buffers
    queries, grad_outs, lses, deltas = streamed.buffers
    q = queries.index(stage)
    grad_out = grad_outs.index(stage)
    column_layout: gl.constexpr = gl.SliceLayout(0, product_layout(ROWS))
    pending_score = start_scores(keys.index(CONSUMER), q)
    pending_grad = start_scores(values.index(CONSUMER), grad_out)

    negated_lse = lses.index(stage).load(column_layout) * -1.0  # Unlike a minus sign, this folds into the fma.
    score = warpgroup_mma_wait(1, deps=[pending_score])
    probabilities = gl.exp2(gl.fma(score, scale, negated_lse[None, :]))
    if MASKED:
        key_in_tile, pair_in_tile = tile_indices(ROWS, product_layout(ROWS))
        probabilities = gl.where(first_seeing_pair + key_in_tile * GROUP <= pair_in_tile, probabilities, 0.0)
    delta = deltas.index(stage).load(column_layout)
    grad_probabilities = warpgroup_mma_wait(0, deps=[pending_grad])
    grad_scores = as_operand(probabilities * (grad_probabilities - delta[None, :]), q)
    weights = as_operand(probabilities, grad_out)

    pending_v = warpgroup_mma(weights, grad_out, grad_v, is_async=True)
    pending_k = warpgroup_mma(grad_scores, q, grad_k, is_async=True)
    grad_v, grad_k, weights, grad_scores = warpgroup_mma_wait(0, deps=[pending_v, pending_k, weights, grad_scores])
    return grad_k, grad_v


@gluon.jit
def _consume_pairs(
    Tiles: gl.tensor, held: Ring, streamed: Ring, GradK: gl.tensor, GradV: gl.tensor, scale: gl.tensor,
    CONSUMER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of this consumer's half of the program's keys and values."""
    row, kv_head, first_key, length = _read_key_tile(Tiles, KV_HEADS)
    first_key += CONSUMER * ROWS
    # The tiles of pairs from `start_tile` on see some of these keys, and those from `clear_tile` on see all.
    end_tile = gl.cdiv(length * GROUP, ROWS)
    start_tile = gl.minimum(first_key // ROWS * GROUP, end_tile)
    clear_tile = gl.minimum(start_tile + GROUP, end_tile)
    tile_bounds = end_tile, clear_tile, start_tile
    grad_k = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    grad_v = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    wait_until_filled(held, step=0)
    step = 0
    for masked in gl.static_range(2):
        for pair_tile in range(tile_bounds[masked] - 1, tile_bounds[masked + 1] - 1, -1):
            stage = wait_until_filled(streamed, step)
            first_seeing_pair = first_key * GROUP - pair_tile * ROWS
            grad_k, grad_v = _add_pairs(
                grad_k, grad_v, held, streamed, stage, scale, first_seeing_pair, CONSUMER, GROUP, masked
            )
            mark_drained(streamed, stage)
            step += 1
    for _ in range((first_key // ROWS - CONSUMER) * GROUP, start_tile):  # Only consumer 0 has work in these tiles.
        mark_drained(streamed, wait_until_filled(streamed, step))
        step += 1
    mark_drained(held, stage=0)  # Nothing waits for this, but every barrier of a ring must be used.
    store_pairs(GradK, grad_k * (scale * LN_2), row, kv_head, first_key, length, KV_HEADS, GROUP=1)
    store_pairs(GradV, grad_v, row, kv_head, first_key, length, KV_HEADS, GROUP=1)


@gluon.jit
def _hopper_keys_backward(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, GradOut: gl.tensor, Lse: gl.tensor, Delta: gl.tensor,
    GradK: gl.tensor, GradV: gl.tensor, Tiles: gl.tensor, scale: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Write `GradK` and `GradV` `[T, KV_HEADS, D]`. The grid is `tiles * KV_HEADS`, a program for each piece."""
    held = make_ring((allocate_tiles(Q, CONSUMERS, D), allocate_tiles(Q, CONSUMERS, D)), 1)
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    lses = gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], unswizzled)
    deltas = gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], unswizzled)
    streamed = make_ring((allocate_tiles(Q, STAGES, D), allocate_tiles(Q, STAGES, D), lses, deltas), STAGES)
    join(PDL)
    gl.warp_specialize(
        [
            (_consume_pairs, (Tiles, held, streamed, GradK, GradV, scale, 0, KV_HEADS, GROUP, D)),
            (_consume_pairs, (Tiles, held, streamed, GradK, GradV, scale, 1, KV_HEADS, GROUP, D)),
            (_produce_pairs, (Tiles, held, streamed, Q, K, V, GradOut, Lse, Delta, KV_HEADS, GROUP)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


def backward(
    q: Tensor, k: Tensor, v: Tensor, *, out: Tensor, lse: Tensor, grad_output: Tensor, batch: PackedBatch, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q[T, q_heads, D]` and of `k` and `v` `[T, kv_heads, D]`, given the forward's results."""
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    delta = torch.empty_like(lse)
    q_heads, kv_heads, head_dim, _, _, _ = batch.geometry
    constants = {"KV_HEADS": kv_heads, "GROUP": q_heads // kv_heads, "D": head_dim}

    tiles = batch.tables["query_tiles"]
    pieces = len(tiles) * kv_heads
    launch(
        _hopper_queries_backward, (min(pieces, multiprocessors(q.device)),),
        q, k, v, grad_output, lse, delta, out, grad_q, tiles, pieces, scale * LOG2_E,
        **constants, num_warps=4,
    )  # fmt: skip
    tiles = batch.tables["key_tiles"]
    launch(
        _hopper_keys_backward, (len(tiles) * kv_heads,),
        q, k, v, grad_output, lse, delta, grad_k, grad_v, tiles, scale * LOG2_E,
        **constants, num_warps=4,
    )  # fmt: skip
    return grad_q, grad_k, grad_v
