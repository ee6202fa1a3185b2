"""Attention for sequences with several queries, on Hopper. `kernels_hopper.py` explains how a program works.

The arithmetic is that of `kernels_prefill.py` in the same order, so the two give the same bits.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..runtime.launch import join, launch, multiprocessors
from .batch import AttentionShape
from .kernels import NO_SCORE, TO_BASE_2, score_factors
from .kernels_hopper import (
    CONSUMERS,
    LARGE_HEAD_DIM,
    ROWS,
    STAGES,
    THREADS,
    Buffer,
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
    stage_of,
    start_scores,
    store_pairs,
    take_tensor_cores,
    tile_layout,
    visible_keys,
    wait_until_filled,
)
from .kernels_hopper_copies import produce_keys

ONES = gl.constexpr(8)  # The denominator is a product with this many columns of ones, the fewest that one can have.
LARGE_STAGES = gl.constexpr(5)  # tiles of large keys or values, which with the queries fill the shared memory


@gluon.jit
def _softmax_step(
    score: gl.tensor, row_max: gl.tensor, scale: gl.tensor, last_visible: gl.tensor,
    WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr, MASKED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Return the weights of `score[ROWS, ROWS]`, the factor `[ROWS]` of the earlier sums, and the new `row_max`.

    If MASKED, row i sees only the tile's keys in its window, which ends at `last_visible[i]`.
    """
    score = cap(score, CAP_SCALE)
    if MASKED:
        score = gl.where(visible_keys(last_visible, WINDOW), score, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(score, 1) * scale)
    weights = gl.exp2(gl.fma(score, scale, -new_max[:, None]))
    return weights, gl.exp2(row_max - new_max), new_max


@gluon.jit
def _start_sums(
    weights: gl.tensor, values: Buffer, ones: Buffer, numerator: gl.tensor, denominator: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Start adding `weights @ values` to the numerator, and the weights' sums to the denominator."""
    same_weights = gl.convert_layout(weights, operand_layout(ONES), assert_trivial=True)
    pending_numerator = warpgroup_mma(weights, values, numerator, is_async=True)
    return pending_numerator, warpgroup_mma(same_weights, ones.permute((1, 0)), denominator, is_async=True)


@gluon.jit
def _as_column(values: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Return `values[ROWS]` as `[ROWS, 1]`, to go with a product of this many columns."""
    return gl.convert_layout(values, row_layout(COLUMNS), assert_trivial=True)[:, None]


@gluon.jit
def _compute_now(values: gl.tensor) -> gl.tensor:
    """Return fp32 values unchanged, and keep the compiler from putting off their computation until they are used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], gl.float32, is_pure=False, pack=1)


@gluon.constexpr_function
def _rescaling_asm(count: int) -> str:
    """Return PTX that multiplies a thread's `count` values by their factors, unless all in its warp are 1.

    The operands are the results, the values and the factors. Values 0 and 2 lie in the thread's two rows.
    """
    copies = "".join(f"mov.b32 ${index}, ${count + index}; " for index in range(count))
    products = "".join(f"mul.rn.f32 ${index}, ${index}, ${2 * count + index}; " for index in range(count))
    return (
        f"{{ .reg .pred changes; setp.neu.f32 changes, ${2 * count}, 1.0; "
        f"setp.neu.or.f32 changes, ${2 * count + 2}, 1.0, changes; vote.sync.any.pred changes, changes, 0xffffffff; "
        f"{copies}@!changes bra.uni DONE; {products}DONE: }}"
    )


@gluon.constexpr_function
def _rescaling_constraints(count: int) -> str:
    return ",".join(["=f"] * count + ["f"] * (2 * count))


@gluon.jit
def _rescale(numerator: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Return `numerator[ROWS, BLOCK_D] * factors[ROWS]`. Far into a row its maximum seldom grows: the factor is 1.

    Each warp decides for itself whether to skip the products, which a branch in Gluon cannot.
    """
    count: gl.constexpr = ROWS * numerator.shape[1] // THREADS
    operands = [numerator, _as_column(factors, numerator.shape[1])]
    return gl.inline_asm_elementwise(
        _rescaling_asm(count), _rescaling_constraints(count), operands, gl.float32, is_pure=False, pack=count
    )


@gluon.jit
def _attend(
    held: Ring, held_stage: gl.tensor, streamed: Ring, step: gl.tensor, ones: Buffer, scale: gl.tensor,
    sinks: gl.tensor, last_visible: gl.tensor, key_bounds: gl.tuple,
    CONSUMER: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Attend the held queries to the keys within `key_bounds`, which the ring brings from `step` on, and drain both.

    Return the softmax's numerator `[ROWS, BLOCK_D]`, its denominator `[ROWS, ONES]`, and `row_max[ROWS]`. Row i has the
    score `sinks[i]`, if any, and its window ends at `last_visible[i]`. A tile's weights are computed while the values
    of the tile before it are summed.
    """
    q = held.buffers[0].index(CONSUMER).load(operand_layout(ROWS))
    mark_drained(held, held_stage)
    keys, values = streamed.buffers
    end_key = key_bounds[3]
    stage = wait_until_filled(streamed, step)
    score = warpgroup_mma_wait(0, deps=[start_scores(q, keys.index(stage))])
    numerator, denominator, row_max = _start_softmax(sinks, q.shape[1])
    wide_weights, rescale, row_max = _softmax_step(
        score, row_max, scale, last_visible - key_bounds[0], WINDOW, CAP_SCALE, MASKED=True
    )
    if sinks is not None:
        denominator *= _as_column(rescale, ONES)
    later_bounds = after_first_tile(key_bounds)
    wait_until_filled(streamed, step + (later_bounds[0] < end_key))  # the next tile, if any

    for loop in gl.static_range(1 if WINDOW is None else 0, 3):
        for first_key in range(later_bounds[loop], later_bounds[loop + 1], ROWS):
            step += 1
            next_stage = stage_of(streamed, step)
            weights = as_operand(wide_weights, values)
            pending_score = start_scores(q, keys.index(next_stage))
            sums = _start_sums(weights, values.index(stage), ones, numerator, denominator)
            score = warpgroup_mma_wait(2, deps=[pending_score])
            wide_weights, rescale, row_max = _softmax_step(
                score, row_max, scale, last_visible - first_key, WINDOW, CAP_SCALE, MASKED=loop != 1
            )
            wide_weights = _compute_now(wide_weights)
            # This waits for the next tile, if any. Its branch keeps ptxas from waiting for the sums before the softmax.
            wait_until_filled(streamed, step + (first_key + ROWS < end_key))
            numerator, denominator, weights = warpgroup_mma_wait(0, deps=[sums[0], sums[1], weights])
            mark_drained(streamed, stage)
            numerator = _rescale(numerator, rescale)
            denominator *= _as_column(rescale, ONES)
            stage = next_stage

    weights = as_operand(wide_weights, values)
    last_sums = _start_sums(weights, values.index(stage), ones, numerator, denominator)
    numerator, denominator, weights = warpgroup_mma_wait(0, deps=[last_sums[0], last_sums[1], weights])
    mark_drained(streamed, stage)
    return numerator, denominator, row_max


@gluon.jit
def _attend_large_heads(
    held: Ring, held_stage: gl.tensor, streamed: Ring, step: gl.tensor, ones: Buffer, scale: gl.tensor,
    sinks: gl.tensor, last_visible: gl.tensor, key_bounds: gl.tuple,
    CONSUMER: gl.constexpr, WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Do what `_attend` does, with the queries in shared memory, and keys and values in alternate steps.

    The consumers take the tensor cores in turns, each for a tile's scores and the sums of the tile before it.
    """
    queries = held.buffers[0]
    tiles = streamed.buffers[0]
    key_stage = wait_until_filled(streamed, step)
    score = warpgroup_mma_wait(0, deps=[start_scores(held_tile(queries, CONSUMER), tiles.index(key_stage))])
    mark_drained(streamed, key_stage)
    numerator, denominator, row_max = _start_softmax(sinks, tiles.shape[2])
    wide_weights, rescale, row_max = _softmax_step(
        score, row_max, scale, last_visible - key_bounds[0], WINDOW, CAP_SCALE, MASKED=True
    )
    if sinks is not None:
        denominator *= _as_column(rescale, ONES)
    later_bounds = after_first_tile(key_bounds)
    step += 1  # From here on it is the step of the values that `wide_weights` belong to.
    wait_until_filled(streamed, step)

    for loop in gl.static_range(1 if WINDOW is None else 0, 3):
        for first_key in range(later_bounds[loop], later_bounds[loop + 1], ROWS):
            weights = as_operand(wide_weights, tiles)
            value_stage = stage_of(streamed, step)
            key_stage = wait_until_filled(streamed, step + 1)
            take_tensor_cores(CONSUMER)
            pending_score = start_scores(held_tile(queries, CONSUMER), tiles.index(key_stage))
            sums = _start_sums(weights, tiles.index(value_stage), ones, numerator, denominator)
            pass_tensor_cores(CONSUMER)
            score = warpgroup_mma_wait(2, deps=[pending_score])
            mark_drained(streamed, key_stage)
            wide_weights, rescale, row_max = _softmax_step(
                score, row_max, scale, last_visible - first_key, WINDOW, CAP_SCALE, MASKED=loop != 1
            )
            wide_weights = _compute_now(wide_weights)
            step += 2
            wait_until_filled(streamed, step)  # As in `_attend`, this keeps the softmax before the next wait.
            numerator, denominator, weights = warpgroup_mma_wait(0, deps=[sums[0], sums[1], weights])
            mark_drained(streamed, value_stage)
            numerator = _rescale(numerator, rescale)
            denominator *= _as_column(rescale, ONES)

    mark_drained(held, held_stage)
    weights = as_operand(wide_weights, tiles)
    last_stage = stage_of(streamed, step)
    last_sums = _start_sums(weights, tiles.index(last_stage), ones, numerator, denominator)
    numerator, denominator, weights = warpgroup_mma_wait(0, deps=[last_sums[0], last_sums[1], weights])
    mark_drained(streamed, last_stage)
    return numerator, denominator, row_max


@gluon.jit
def _start_softmax(sinks: gl.tensor, BLOCK_D: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return the numerator, the denominator and `row_max` of rows that have seen nothing but any `sinks[ROWS]`."""
    numerator = gl.zeros([ROWS, BLOCK_D], gl.float32, product_layout(BLOCK_D))
    denominator = gl.zeros([ROWS, ONES], gl.float32, product_layout(ONES))
    if sinks is None:
        return numerator, denominator, gl.full([ROWS], NO_SCORE, gl.float32, row_layout(ROWS))
    else:
        return numerator, denominator + 1.0, gl.maximum(sinks.to(gl.float32) * TO_BASE_2, NO_SCORE)


@gluon.jit
def _consume(
    work: Work, held: Ring, streamed: Ring, ones: Buffer,
    Out: gl.tensor, Lse: gl.tensor, Sinks: gl.tensor, scale: gl.tensor,
    CONSUMER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
    WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """Attend this consumer's half of the pairs of each piece."""
    attend: gl.constexpr = _attend_large_heads if D == LARGE_HEAD_DIM else _attend
    pair_in_tile = gl.arange(0, ROWS, row_layout(ROWS))
    if D == LARGE_HEAD_DIM and CONSUMER == 1:
        pass_tensor_cores(CONSUMER)
    held_step = 0
    step = 0
    for turn in range(count_turns(work)):
        tile, kv_head, count = find_piece(work, turn, KV_HEADS)
        if count > 0:
            row, first_pair, cached_length, end_key = read_tile(tile, count, GROUP)
            key_bounds = bound_keys(first_pair, cached_length, end_key, CONSUMER, GROUP, WINDOW)
            first_pair += CONSUMER * ROWS
            last_visible = cached_length + (first_pair + pair_in_tile) // GROUP
            sinks = None if Sinks is None else gl.load(Sinks + kv_head * GROUP + (first_pair + pair_in_tile) % GROUP)
            held_stage = wait_until_filled(held, held_step)
            held_step += 1

            numerator, equal_sums, row_max = attend(
                held, held_stage, streamed, gl.cast(step, gl.int32), ones, scale,
                sinks, last_visible, key_bounds, CONSUMER, WINDOW, CAP_SCALE,
            )  # fmt: skip
            step += count_steps(streamed, key_bounds)
            denominator = gl.convert_layout(gl.max(equal_sums, 1), row_layout(ROWS), assert_trivial=True)
            out = numerator / _as_column(denominator, numerator.shape[1])
            store_pairs(Out, out, row, kv_head, first_pair, count * GROUP, KV_HEADS, GROUP, D)
            if Lse is not None:
                start, offsets = locate_pairs(row, kv_head, first_pair, pair_in_tile, KV_HEADS, GROUP)
                lse = row_max + gl.log2(denominator)
                gl.store(Lse + start + offsets, lse, first_pair + pair_in_tile < count * GROUP)
    if D == LARGE_HEAD_DIM and CONSUMER == 0:
        take_tensor_cores(CONSUMER)


@gluon.jit(do_not_specialize=["pieces"])
def _hopper_prefill(
    Q: gl.tensor, Keys: gl.tensor, Values: gl.tensor, Out: gl.tensor,
    Pages: gl.tensor, Tiles: gl.tensor, Lse: gl.tensor, Sinks: gl.tensor, pieces: gl.tensor, scale: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, PAGE: gl.constexpr,
    WINDOW: gl.constexpr, CAP_SCALE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Attend `Q[T, q_heads, D]` to its keys and values, into `Out[T, q_heads, D]` and any `Lse[T, q_heads]`."""
    work = Work(Tiles, pieces)
    held = make_ring((allocate_tiles(Q, CONSUMERS, D),), 1)
    if D == LARGE_HEAD_DIM:
        streamed = make_ring((allocate_tiles(Q, LARGE_STAGES, D),), LARGE_STAGES)
    else:
        streamed = make_ring((allocate_tiles(Q, STAGES, D), allocate_tiles(Q, STAGES, D)), STAGES)
    one_tile = gl.full([ONES, ROWS], 1.0, Q.dtype.element_ty, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(Q.dtype.element_ty, [ONES, ROWS], tile_layout(), one_tile)
    fence_async_shared()
    join(PDL)
    gl.warp_specialize(
        [
            (_consume, (work, held, streamed, ones, Out, Lse, Sinks, scale, 0, KV_HEADS, GROUP, D, WINDOW, CAP_SCALE)),
            (_consume, (work, held, streamed, ones, Out, Lse, Sinks, scale, 1, KV_HEADS, GROUP, D, WINDOW, CAP_SCALE)),
            (produce_keys, (work, held, streamed, (Q,), (Keys, Values), Pages, KV_HEADS, GROUP, D, PAGE, WINDOW)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56] if D == LARGE_HEAD_DIM else [216, 72],
    )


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
) -> None:
    """Write to `out[T, q_heads, D]`, and to any `lse[T, q_heads]`, the attention of the queries that `tiles` covers.

    The keys and values are `[pages, kv_heads, block_size, D]`, or without a page table, `[T, kv_heads, D]`.
    """
    q_heads, kv_heads, head_dim, block_size, _, window = geometry
    softmax_scale, cap_scale = score_factors(scale, softcap)
    pieces = len(tiles) * kv_heads
    launch(
        _hopper_prefill, (min(pieces, multiprocessors(q.device)),),
        q, keys, values, out, page_table, tiles, lse, sinks, pieces, softmax_scale,
        KV_HEADS=kv_heads, GROUP=q_heads // kv_heads, D=head_dim, PAGE=block_size, WINDOW=window, CAP_SCALE=cap_scale,
        num_warps=4,
    )  # fmt: skip
