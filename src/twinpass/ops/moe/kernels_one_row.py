"""Quantised experts for a token or a few, in two kernels that sort nothing, as `kernels_decode.py` has for floats.

`quantized/kernels_vector.py` describes runs and pieces. Both weights are so small that waiting for their first bytes
takes much of the time. So the second kernel loads its rows while the first still runs.

A token has SLOTS slots: its TOPK choices, and then any shared expert, which has a routed expert's sizes and layout.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..fp8.kernels_tiles import round_groups
from ..quantized.kernels_vector import (
    columns_by_thread,
    in_column_order,
    load_runs,
    multiply_runs,
    prepare_vector,
    run_columns,
)
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch, release
from . import sizes
from .kernels_activation import activate
from .kernels_tiles import gate_up_columns


@triton.jit
def _round_inputs(x: tl.tensor, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Return the values of `x[1, inputs * PADDED]` once each of its inputs of COLUMNS features is rounded to FP8."""
    group_size: tl.constexpr = PADDED if GROUP_SIZE == COLUMNS else GROUP_SIZE
    codes, scales = round_groups(x.reshape(x.shape[1] // group_size, group_size))
    return (codes.to(tl.float32) * scales).reshape(1, x.shape[1])


@triton.jit
def _shared_or_routed(is_shared: tl.tensor, Shared: tl.tensor, Routed: tl.tensor) -> tl.tensor:
    """Return the pointer to the shared expert's tensor where `is_shared`, if there is one, and else to the routed."""
    if Shared is None:
        return Routed
    else:
        return tl.where(is_shared, Shared, Routed)


@triton.jit
def _moe_one_row_gate_up(
    X: tl.tensor,  # input: [T, H]
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor,  # the weight [E, 2 * INNER, H]
    Bias: tl.tensor,  # input: [E, 2 * INNER], or None
    TopkIds: tl.tensor, TopkWeights: tl.tensor,  # inputs: [T, TOPK]
    SharedCodes: tl.tensor, SharedScales: tl.tensor, SharedZeros: tl.tensor,  # the weight [2 * INNER, H], or None
    SharedGate: tl.tensor,  # input: [1, H], or None
    Activations: tl.tensor,  # output: [T, SLOTS, INNER]
    E: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, ROUNDS_INPUT: tl.constexpr,
    INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    PADDED: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the activation of a slot's gate and up, times its routing weight or the shared expert's gate.

    The grid is (blocks of 2 * INNER, T * SLOTS). The next kernel starts only once all before this one have finished.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    block = tl.program_id(0)
    token = tl.program_id(1) // SLOTS
    slot = tl.program_id(1) % SLOTS
    is_shared = slot == TOPK if SLOTS > TOPK else False
    pair = token * TOPK + tl.minimum(slot, TOPK - 1)
    column = columns_by_thread(X, PADDED, FORMAT, BLOCK_K)
    # A tile's rows count from its first, so that their offsets are constants.
    first_output = block * (BLOCK_N if INTERLEAVED else BLOCK_N // 2)
    tile_row, _ = gate_up_columns(0, tl.arange(0, BLOCK_N)[:, None], INNER, INTERLEAVED, BLOCK_N)
    if 2 * INNER % BLOCK_N != 0:
        tile_row = tl.minimum(tile_row, 2 * INNER - 1 - first_output)
    join(PDL, HOLD=True)
    chosen = tl.load(TopkIds + pair).to(tl.int64)
    routing_weight = tl.where(is_shared, 1.0, tl.load(TopkWeights + pair).to(tl.float32))
    # The next kernel ignores a pair without an expert.
    expert = tl.where(is_shared, 0, tl.minimum(tl.maximum(chosen, 0), E - 1))
    first_row = expert * (2 * INNER) + first_output
    first_group = first_row * ((COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE)
    row_width: tl.constexpr = COLUMNS if Codes.dtype.element_ty == tl.uint8 else (COLUMNS + 31) // 32 * 4
    pieces = load_runs(
        _shared_or_routed(is_shared, SharedCodes, Codes) + first_row * row_width,
        _shared_or_routed(is_shared, SharedScales, Scales) + first_group,
        None if Zeros is None else _shared_or_routed(is_shared, SharedZeros, Zeros) + first_group,
        tile_row.to(tl.int64), FORMAT, COLUMNS, GROUP_SIZE, BLOCK_K,
    )  # fmt: skip
    tl.debug_barrier()  # or the compiler would prepare x before it asks for the weight

    x = tl.load(X + token * H + column, column < COLUMNS, 0.0).to(tl.float32)
    if SharedGate is not None:  # noqa: SIM102 (this test is made at compile time)
        if is_shared:
            gate_logit = tl.sum(x * tl.load(SharedGate + column, column < COLUMNS, 0.0))
            routing_weight = tl.sigmoid(gate_logit.to(dtype).to(tl.float32))
    x = in_column_order(x, X, FORMAT, BLOCK_K)
    if ROUNDS_INPUT:
        x = _round_inputs(x, COLUMNS, GROUP_SIZE, PADDED)
    projected = multiply_runs(pieces, prepare_vector(x, FORMAT, BLOCK_K, dtype), FORMAT)
    if Bias is not None:
        projected += tl.load(Bias + first_row + tile_row).to(tl.float32)
    # Every thread has all the sums. Gathering them leaves each the activation of one channel.
    tile_channel = tl.arange(0, BLOCK_N // 2)
    gate = tl.gather(projected.reshape(BLOCK_N), 2 * tile_channel, 0).to(dtype)  # rounded as in the grouped kernel
    up = tl.gather(projected.reshape(BLOCK_N), 2 * tile_channel + 1, 0).to(dtype)
    channel = block * (BLOCK_N // 2) + tile_channel
    activations = activate(gate, up, ALPHA, LIMIT) * routing_weight
    tl.store(Activations + tl.program_id(1) * INNER + channel, activations, channel < INNER)


@triton.jit
def _load_experts(TokenIds: tl.tensor, E: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr) -> tl.tuple:
    """Return the experts of a token's slots as scalars: -1 for a choice that names none, and 0 for a shared expert.

    This may precede `join`, so the loads pass by L1, which could still hold older ids.
    """
    experts: tl.tuple = ()
    for choice in tl.static_range(TOPK):
        expert = tl.load(TokenIds + choice, cache_modifier=".cg")
        experts += (tl.where((expert >= 0) & (expert < E), expert, -1).to(tl.int32),)
    if SLOTS > TOPK:
        experts += (0,)
    return experts


@triton.jit
def _expert_of(slot: tl.tensor, experts: tl.tuple) -> tl.tensor:
    """Return the experts of a tile of slots, or -1. A load of such a tile would have to move between threads."""
    expert = tl.full(slot.shape, -1, tl.int32)
    for index in tl.static_range(len(experts)):
        expert = tl.where(slot == index, experts[index], expert)
    return expert.to(tl.int64)


@triton.jit
def _load_chosen_runs(
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor,
    SharedCodes: tl.tensor, SharedScales: tl.tensor, SharedZeros: tl.tensor,
    experts: tl.tuple, first_output: tl.tensor, tile_row: tl.tensor, TOPK: tl.constexpr, N: tl.constexpr,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Do what `load_runs` does, for long rows that hold one row of each of a token's experts, end to end.

    Those are the rows `first_output + tile_row[rows, 1]`. Each expert's part is padded to PADDED columns.
    """
    run: tl.constexpr = run_columns(FORMAT)
    row_runs: tl.constexpr = (COLUMNS + run - 1) // run
    padded_runs: tl.constexpr = PADDED // run
    groups: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    runs: tl.constexpr = BLOCK_K // run
    rows: tl.constexpr = tile_row.shape[0]
    pieces: tl.tuple = ()
    for first_run in tl.static_range(0, len(experts) * padded_runs, runs):
        long_word = 4 * first_run + tl.arange(0, 4 * runs)[None, :]
        expert = _expert_of(long_word // (4 * padded_runs), experts)
        word = long_word % (4 * padded_runs)
        Words = _shared_or_routed(long_word // (4 * padded_runs) == TOPK, SharedCodes, Codes)
        FirstWords = Words.to(tl.pointer_type(tl.int32)) + ((expert * N + first_output) * (4 * row_runs) + word)
        WordsTile = FirstWords + tile_row * (4 * row_runs)
        words = tl.load(WordsTile, (expert >= 0) & (word < 4 * row_runs), 0, eviction_policy="evict_first")

        # Loaded flat and with this hint, a run's scale goes to the thread that has its codes.
        long_run = (first_run + tl.arange(0, runs)[None, :]).broadcast_to(rows, runs)
        expert = _expert_of(long_run // padded_runs, experts)
        run_number = long_run % padded_runs
        group = (expert * N + first_output) * groups + run_number * run // GROUP_SIZE + tile_row * groups
        group = tl.max_contiguous(group.reshape(rows * runs), 1)
        is_read = ((expert >= 0) & (run_number < row_runs)).reshape(rows * runs)
        is_shared = (long_run // padded_runs == TOPK).reshape(rows * runs)
        scales = tl.load(_shared_or_routed(is_shared, SharedScales, Scales) + group, is_read, 0)
        piece: tl.tuple = (words, scales.reshape(rows, runs))
        if Zeros is not None:
            zeros = tl.load(_shared_or_routed(is_shared, SharedZeros, Zeros) + group, is_read, 0)
            piece += (zeros.reshape(rows, runs),)
        pieces += (piece,)
    return pieces


@triton.jit
def _moe_one_row_down(
    Activations: tl.tensor,  # input: [T, SLOTS, INNER]
    Codes: tl.tensor, Scales: tl.tensor, Zeros: tl.tensor,  # the weight [E, H, INNER]
    Bias: tl.tensor,  # input: [E, H], or None
    TopkIds: tl.tensor, TopkWeights: tl.tensor,  # inputs: [T, TOPK]
    SharedCodes: tl.tensor, SharedScales: tl.tensor, SharedZeros: tl.tensor,  # the weight [H, INNER], or None
    Y: tl.tensor,  # output: [T, H]
    E: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, ROUNDS_INPUT: tl.constexpr,
    PADDED: tl.constexpr, PADDED_SLOTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the down projections of all of a token's experts. The grid is (blocks of H, T).

    It must directly follow `_moe_one_row_gate_up`, since it reads all but the activations before `join`.
    """
    token = tl.program_id(1)
    first_output = tl.program_id(0) * BLOCK_N
    tile_row = tl.arange(0, BLOCK_N)[:, None]
    output = first_output + tile_row
    if H % BLOCK_N != 0:
        tile_row = tl.minimum(tile_row, H - 1 - first_output)
    release(PDL)
    experts = _load_experts(TopkIds + token * TOPK, E, TOPK, SLOTS)
    pieces = _load_chosen_runs(
        Codes, Scales, Zeros, SharedCodes, SharedScales, SharedZeros, experts, first_output, tile_row,
        TOPK, H, FORMAT, COLUMNS, GROUP_SIZE, PADDED, BLOCK_K,
    )  # fmt: skip
    long_column = columns_by_thread(Activations, PADDED_SLOTS * PADDED, FORMAT, BLOCK_K)
    neighbours: tl.constexpr = 128 // Activations.dtype.element_ty.primitive_bitwidth  # which a thread loads at once
    slot = tl.max_constancy(long_column // PADDED, [1, neighbours])
    column = tl.max_contiguous(tl.multiple_of(long_column % PADDED, [1, neighbours]), [1, neighbours])
    expert = _expert_of(slot, experts)
    is_read = (expert >= 0) & (column < COLUMNS)

    join(PDL)
    x = tl.load(Activations + (token * SLOTS + slot) * INNER + column, is_read, 0.0).to(tl.float32)
    x = in_column_order(x, Activations, FORMAT, BLOCK_K)
    if ROUNDS_INPUT:
        x = _round_inputs(x, COLUMNS, GROUP_SIZE, PADDED)
    y = multiply_runs(pieces, prepare_vector(x, FORMAT, BLOCK_K, Y.dtype.element_ty), FORMAT)
    if Bias is not None:
        choices = tl.arange(0, PADDED_SLOTS)[None, :]
        chosen = _expert_of(choices, experts)
        routing_weights = tl.load(TopkWeights + token * TOPK + choices, chosen >= 0, 0.0).to(tl.float32)
        bias = tl.load(Bias + chosen * H + first_output + tile_row, chosen >= 0, 0.0)
        y += tl.sum(routing_weights * bias, 1, keep_dims=True)
    tl.store(Y + token * H + output, y, output < H)


@compilable
def moe_one_row(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor,
    gate_up_codes: Tensor, gate_up_scales: Tensor, gate_up_zeros: Tensor | None,
    gate_up_format: str, gate_up_group_size: int, gate_up_rounds_input: bool, gate_up_bias: Tensor | None,
    down_codes: Tensor, down_scales: Tensor, down_zeros: Tensor | None,
    down_format: str, down_group_size: int, down_rounds_input: bool, down_bias: Tensor | None,
    shared_gate_up_codes: Tensor | None, shared_gate_up_scales: Tensor | None, shared_gate_up_zeros: Tensor | None,
    shared_down_codes: Tensor | None, shared_down_scales: Tensor | None, shared_down_zeros: Tensor | None,
    shared_gate: Tensor | None,
    interleaved: bool, alpha: float | None, limit: float | None,
) -> Tensor:  # fmt: skip
    """Return the experts' output `[T, H]`, with no adapter and no gradient.

    Each projection comes as the tensors and the settings of a `QuantizedWeight` with no input order, and its bias. A
    shared expert needs routed ones with SwiGLU, and without biases.
    """
    tokens = x.shape[0]
    k = int(topk_ids.shape[1])
    experts, hidden_size, _ = map(int, down_codes.shape)
    intermediate_size = int(gate_up_codes.shape[1]) // 2
    slots = k if shared_down_codes is None else k + 1
    activations = x.new_empty(tokens * slots, intermediate_size)
    y = x.new_empty(tokens, hidden_size)
    constants = {"E": experts, "TOPK": k, "SLOTS": slots, "H": hidden_size, "INNER": intermediate_size}

    layout = _layout_constants(hidden_size, gate_up_format, gate_up_group_size, gate_up_rounds_input)
    tile = sizes.one_row(layout["PADDED"], gate_up_format)
    layout["PADDED"] = max(layout["PADDED"], tile.depth)
    launch(
        _moe_one_row_gate_up, (ceil_div(2 * intermediate_size, tile.columns), tokens * slots),
        x, gate_up_codes, gate_up_scales, gate_up_zeros, gate_up_bias, topk_ids, topk_weights,
        shared_gate_up_codes, shared_gate_up_scales, shared_gate_up_zeros, shared_gate, activations,
        **constants, **layout, INTERLEAVED=interleaved, ALPHA=alpha, LIMIT=limit,
        BLOCK_N=tile.columns, BLOCK_K=tile.depth, num_warps=tile.warps,
    )  # fmt: skip

    layout = _layout_constants(intermediate_size, down_format, down_group_size, down_rounds_input)
    tile = sizes.one_row(next_pow2(slots) * layout["PADDED"], down_format)
    launch(
        _moe_one_row_down, (ceil_div(hidden_size, tile.columns), tokens),
        activations, down_codes, down_scales, down_zeros, down_bias, topk_ids, topk_weights,
        shared_down_codes, shared_down_scales, shared_down_zeros, y,
        **constants, **layout, PADDED_SLOTS=max(next_pow2(slots), tile.depth // layout["PADDED"]),
        BLOCK_N=tile.columns, BLOCK_K=tile.depth, num_warps=tile.warps,
    )  # fmt: skip
    return y


def _layout_constants(columns: int, format: str, group_size: int, rounds_input: bool) -> dict[str, Any]:
    """Return the constants that describe a weight of this many columns to either kernel."""
    return {
        "FORMAT": format,
        "COLUMNS": columns,
        "GROUP_SIZE": group_size,
        "ROUNDS_INPUT": rounds_input,
        "PADDED": max(next_pow2(columns), 32),
    }
