"""The experts for a token or a few, as in decoding, where the time goes into reading the weights.

Nothing is sorted. Each pair of a token and an expert reads that expert's weights for itself, at the memory's full rate,
and multiplies them on the CUDA cores. INNER is the intermediate size I. An id outside `[0, E)` names no expert.

A shared expert of intermediate size SHARED runs in the same two kernels. Transposed weights have kernels of their own,
in which a program takes some columns and goes down their rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels import sum_over_experts
from .kernels_activation import activate


@triton.jit
def _gate_and_up(
    XRow: tl.tensor, GateRows: tl.tensor, mask: tl.tensor,  # a token's [H], and [BLOCK_N, 1] twice
    H: tl.constexpr, INNER: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return a token's products `[BLOCK_N, 1]` with these rows of gate, and with the rows of up INNER further on."""
    gate_terms = tl.zeros([GateRows.shape[0], BLOCK_K], tl.float32)
    up_terms = tl.zeros([GateRows.shape[0], BLOCK_K], tl.float32)
    for first_k in range(0, H, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(XRow + k, k < H, other=0.0).to(tl.float32)
        gate_terms += x * tl.load(GateRows + k, mask & (k < H), other=0.0, eviction_policy="evict_first")
        up_terms += x * tl.load(GateRows + INNER * H + k, mask & (k < H), other=0.0, eviction_policy="evict_first")
    return tl.sum(gate_terms, 1, keep_dims=True), tl.sum(up_terms, 1, keep_dims=True)


@triton.jit
def _shared_activations(
    XRow: tl.tensor, Weight: tl.tensor, GateWeight: tl.tensor,  # inputs: [H], [2 * SHARED, H], and [H] or None
    ActivationsRow: tl.tensor,  # output: [SHARED]
    channel: tl.tensor,  # [BLOCK_N, 1]
    H: tl.constexpr, SHARED: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Compute some channels of the shared expert's SwiGLU for one token, times the sigmoid of the expert's gate.

    Each program computes that gate for itself, which is cheaper than a launch.
    """
    dtype: tl.constexpr = XRow.dtype.element_ty
    gate_logit_terms = tl.zeros([1, BLOCK_K], tl.float32)
    if GateWeight is not None:
        for first_k in tl.static_range(0, H, BLOCK_K):
            k = first_k + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(XRow + k, k < H, other=0.0).to(tl.float32)
            gate_logit_terms += x * tl.load(GateWeight + k, k < H, other=0.0)
    gate, up = _gate_and_up(XRow, Weight + channel.to(tl.int64) * H, channel < SHARED, H, SHARED, BLOCK_K)
    activated = activate(gate.to(dtype), up.to(dtype), None, None)
    if GateWeight is not None:
        activated *= tl.sigmoid(tl.sum(gate_logit_terms, 1, keep_dims=True).to(dtype).to(tl.float32))
    tl.store(ActivationsRow + channel, activated, channel < SHARED)


@triton.jit
def _moe_decode_gate_up(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,  # inputs: [T, H], [E, 2 * INNER, H], and [E, 2 * INNER] or None
    TopkIds: tl.tensor, TopkWeights: tl.tensor,  # inputs: [T, TOPK]
    SharedWeight: tl.tensor, SharedGate: tl.tensor,  # inputs: [2 * SHARED, H] and [1, H], or None
    Activations: tl.tensor, SharedActivations: tl.tensor,  # outputs: [pairs, INNER], and [T, SHARED] or None
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the activation of a pair's gate and up, times its routing weight.

    The grid is (blocks of INNER, T * slots). A token has a slot for each INNER channels of the shared expert, and then
    one for each of its pairs.
    """
    shared_slots: tl.constexpr = (SHARED + INNER - 1) // INNER
    token = tl.program_id(1) // (shared_slots + TOPK)
    channel = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    join(PDL)
    if SharedWeight is None:
        pair = tl.program_id(1)
    else:
        slot = tl.program_id(1) % (shared_slots + TOPK)
        if slot < shared_slots:
            shared_channel = slot * tl.num_programs(0) * BLOCK_N + channel
            SharedRow = SharedActivations + token * SHARED
            _shared_activations(X + token * H, SharedWeight, SharedGate, SharedRow, shared_channel, H, SHARED, BLOCK_K)
            return
        pair = token * TOPK + slot - shared_slots
    expert = tl.load(TopkIds + pair).to(tl.int64)
    routing_weight = tl.load(TopkWeights + pair).to(tl.float32)
    gate_row = expert * (2 * INNER) + channel
    mask = (channel < INNER) & (expert >= 0) & (expert < E)
    if Bias is not None:
        gate_bias = tl.load(Bias + gate_row, mask, other=0.0)
        up_bias = tl.load(Bias + gate_row + INNER, mask, other=0.0)
    gate, up = _gate_and_up(X + token * H, Weight + gate_row * H, mask, H, INNER, BLOCK_K)
    if Bias is not None:
        gate += gate_bias
        up += up_bias
    dtype: tl.constexpr = X.dtype.element_ty
    activated = activate(gate.to(dtype), up.to(dtype), ALPHA, LIMIT)  # rounded as the grouped kernel rounds them
    tl.store(Activations + pair * INNER + channel, activated * routing_weight, mask)


@triton.jit
def _moe_decode_down(
    Activations: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,  # inputs: [pairs, INNER], [E, H, INNER], [E, H] or None
    TopkIds: tl.tensor, TopkWeights: tl.tensor,  # inputs: [T, TOPK]
    SharedActivations: tl.tensor, SharedWeight: tl.tensor,  # inputs: [T, SHARED] and [H, SHARED], or None
    Y: tl.tensor,  # output: [T, H]
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_S: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the down projections of all of a token's experts, and that of the shared expert.

    The grid is (blocks of H, T). A program's tiles are `[BLOCK_N outputs, the token's experts, BLOCK_K channels]`, and
    for the shared expert `[BLOCK_N outputs, BLOCK_S channels]`.
    """
    token = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    choices = tl.arange(0, triton.next_power_of_2(TOPK))
    join(PDL)
    flat_experts = tl.load(TopkIds + token * TOPK + choices, choices < TOPK, other=-1).to(tl.int64)
    if SharedWeight is not None:
        shared_terms = tl.zeros([BLOCK_N, BLOCK_S], tl.float32)
        SharedRows = SharedWeight + column[:, None].to(tl.int64) * SHARED
        for first_channel in tl.static_range(0, SHARED, BLOCK_S):
            channel = first_channel + tl.arange(0, BLOCK_S)[None, :]
            shared_activations = tl.load(SharedActivations + token * SHARED + channel, channel < SHARED, other=0.0)
            shared_mask = (channel < SHARED) & (column[:, None] < H)
            shared_weight = tl.load(SharedRows + channel, shared_mask, other=0.0, eviction_policy="evict_first")
            shared_terms += shared_activations.to(tl.float32) * shared_weight
    experts = flat_experts[None, :, None]
    WeightRows = Weight + (experts * H + column[:, None, None]) * INNER
    has_expert = (experts >= 0) & (experts < E)
    terms = tl.zeros([BLOCK_N, choices.shape[0], BLOCK_K], tl.float32)
    for first_k in tl.range(0, INNER, BLOCK_K, loop_unroll_factor=3):
        k = first_k + tl.arange(0, BLOCK_K)[None, None, :]
        pair = token * TOPK + choices[None, :, None]
        activations = tl.load(Activations + pair * INNER + k, has_expert & (k < INNER), other=0.0)
        WeightTile = WeightRows + k
        weight_mask = has_expert & (k < INNER) & (column[:, None, None] < H)
        weight = tl.load(WeightTile, weight_mask, other=0.0, eviction_policy="evict_first")
        terms += activations.to(tl.float32) * weight
    by_expert = tl.sum(terms, 2)
    if Bias is not None:
        is_expert = (flat_experts >= 0) & (flat_experts < E)
        routing_weights = tl.load(TopkWeights + token * TOPK + choices, is_expert, other=0.0).to(tl.float32)
        bias_mask = is_expert[None, :] & (column[:, None] < H)
        bias = tl.load(Bias + flat_experts[None, :] * H + column[:, None], bias_mask, other=0.0)
        by_expert += routing_weights[None, :] * bias
    y = tl.sum(by_expert, 1)
    if SharedWeight is not None:
        y += tl.sum(shared_terms, 1)
    tl.store(Y + token * H + column, y, column < H)


@triton.jit
def _times_columns(
    Vector: tl.tensor, Matrix: tl.tensor, column: tl.tensor,  # [K], [K, N] and [BLOCK_N]
    N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the vector's products `[BLOCK_N]` with these columns of the matrix, in fp32."""
    terms = tl.zeros([BLOCK_K, column.shape[0]], tl.float32)
    for first_k in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        k = first_k + tl.arange(0, BLOCK_K)
        vector = tl.load(Vector + k, k < K, other=0.0).to(tl.float32)
        mask = (k < K)[:, None] & (column < N)[None, :]
        matrix = tl.load(Matrix + k[:, None] * N + column[None, :], mask, other=0.0, eviction_policy="evict_first")
        terms += vector[:, None] * matrix
    return tl.sum(terms, 0)


@triton.jit
def _moe_decode_transposed_gate_up(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,  # inputs: [T, H], [E, H, 2 * INNER], and [E, 2 * INNER] or None
    TopkIds: tl.tensor, TopkWeights: tl.tensor,  # inputs: [T, TOPK]
    Activations: tl.tensor,  # output: [pairs, INNER]
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a pair's activation times its routing weight. The grid is (blocks of 2 * INNER, pairs)."""
    pair = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    join(PDL)
    expert = tl.load(TopkIds + pair).to(tl.int64)
    if (expert < 0) | (expert >= E):
        return
    routing_weight = tl.load(TopkWeights + pair).to(tl.float32)
    Matrix = Weight + expert * (H * 2 * INNER)
    projected = _times_columns(X + pair // TOPK * H, Matrix, column, 2 * INNER, H, BLOCK_K, STAGES)
    if Bias is not None:
        projected += tl.load(Bias + expert * (2 * INNER) + column, column < 2 * INNER, other=0.0)
    gate, up = tl.split(tl.reshape(projected.to(X.dtype.element_ty), [BLOCK_N // 2, 2]))
    channel = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    tl.store(Activations + pair * INNER + channel, activate(gate, up, ALPHA, LIMIT) * routing_weight, channel < INNER)


@triton.jit
def _moe_decode_transposed_down(
    Activations: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,  # inputs: [pairs, INNER], [E, INNER, H], [E, H] or None
    TopkIds: tl.tensor, TopkWeights: tl.tensor,  # inputs: [T, TOPK]
    PairOutputs: tl.tensor,  # output: [pairs, H]
    E: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a pair's down projection. The grid is (blocks of H, pairs)."""
    pair = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    join(PDL)
    expert = tl.load(TopkIds + pair).to(tl.int64)
    if (expert < 0) | (expert >= E):
        return
    output = _times_columns(
        Activations + pair * INNER, Weight + expert * (INNER * H), column, H, INNER, BLOCK_K, STAGES
    )
    if Bias is not None:
        routing_weight = tl.load(TopkWeights + pair).to(tl.float32)
        output += routing_weight * tl.load(Bias + expert * H + column, column < H, other=0.0)
    tl.store(PairOutputs + pair * H + column, output, column < H)


@compilable
def moe_decode(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    alpha: float | None,
    limit: float | None,
    shared_gate_up: Tensor | None,
    shared_down: Tensor | None,
    shared_gate: Tensor | None,
) -> Tensor:
    """Return the experts' output `[T, H]`, with no adapter and no gradient. The shapes are those of `moe_experts`.

    `alpha` and `limit` are the fields of a `ClampedSwiglu`, and the last three those of a `SharedExpert`, or None.
    """
    experts, hidden_size, intermediate_size = map(int, down.shape)
    tokens = topk_ids.shape[0]
    k = int(topk_ids.shape[1])
    shared_size = 0 if shared_down is None else int(shared_down.shape[1])
    activations = x.new_empty(tokens * k, intermediate_size)
    shared_activations = x.new_empty(tokens, shared_size) if shared_size else None
    y = x.new_empty(tokens, hidden_size)
    constants = {"E": experts, "TOPK": k, "H": hidden_size, "INNER": intermediate_size, "SHARED": shared_size}

    tile = sizes.decode_gate_up()
    block_n, block_k = _block_sizes(tile, depth=hidden_size)
    slots = ceil_div(shared_size, intermediate_size) + k
    launch(
        _moe_decode_gate_up, (ceil_div(intermediate_size, block_n), tokens * slots),
        x, gate_up, gate_up_bias, topk_ids, topk_weights, shared_gate_up, shared_gate, activations, shared_activations,
        **constants, ALPHA=alpha, LIMIT=limit, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=tile.warps,
    )  # fmt: skip

    tile = sizes.decode_down()
    block_n, block_k = _block_sizes(tile, depth=intermediate_size)
    block_shared = min(next_pow2(shared_size), next_pow2(k) * block_k)
    launch(
        _moe_decode_down, (ceil_div(hidden_size, block_n), tokens),
        activations, down, down_bias, topk_ids, topk_weights, shared_activations, shared_down, y,
        **constants, BLOCK_N=block_n, BLOCK_K=block_k, BLOCK_S=block_shared, num_warps=tile.warps,
    )  # fmt: skip
    return y


@compilable
def moe_decode_transposed(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    alpha: float | None,
    limit: float | None,
) -> Tensor:
    """Compute `moe_decode` for transposed weights, without a shared expert."""
    experts, intermediate_size, hidden_size = map(int, down.shape)
    k = int(topk_ids.shape[1])
    pairs = topk_ids.shape[0] * k
    activations = x.new_empty(pairs, intermediate_size)
    pair_outputs = x.new_empty(pairs, hidden_size)
    constants = {"E": experts, "H": hidden_size, "INNER": intermediate_size}

    tile = sizes.decode_transposed_gate_up()
    launch(
        _moe_decode_transposed_gate_up, (ceil_div(2 * intermediate_size, tile.columns), pairs),
        x, gate_up, gate_up_bias, topk_ids, topk_weights, activations,
        **constants, TOPK=k, ALPHA=alpha, LIMIT=limit, BLOCK_N=tile.columns, BLOCK_K=tile.depth, STAGES=tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip

    tile = sizes.decode_transposed_down()
    launch(
        _moe_decode_transposed_down, (ceil_div(hidden_size, tile.columns), pairs),
        activations, down, down_bias, topk_ids, topk_weights, pair_outputs,
        **constants, BLOCK_N=tile.columns, BLOCK_K=tile.depth, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return sum_over_experts(pair_outputs, topk_ids, experts)


def _block_sizes(tile: sizes.MoETile, depth: int) -> tuple[int, int]:
    """Return BLOCK_N and BLOCK_K. If the weight is shallower than the tile, a program takes up to 16 times the rows."""
    padded_depth = next_pow2(depth)
    widening = min(max(tile.depth // padded_depth, 1), 16)
    return tile.columns * widening, min(tile.depth, padded_depth)
