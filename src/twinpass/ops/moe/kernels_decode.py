"""The experts for a token or a few, as in decoding, where the time goes into reading the weights.

Nothing is sorted. Each pair of a token and an expert reads that expert's weights for itself, at the memory's full rate,
and multiplies them on the CUDA cores. INNER is the intermediate size I. An id outside `[0, E)` names no expert.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import silu_and_mul
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes


@triton.jit
def _moe_decode_gate_up(
    X: tl.tensor, Weight: tl.tensor,  # inputs: [T, H] and [E, 2 * INNER, H]
    TopkIds: tl.tensor, TopkWeights: tl.tensor,  # inputs: [T, TOPK]
    Activations: tl.tensor,  # output: [pairs, INNER]
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute SwiGLU of a pair's gate and up, times its routing weight. The grid is (blocks of INNER, pairs)."""
    pair = tl.program_id(1)
    channel = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    join(PDL)
    expert = tl.load(TopkIds + pair).to(tl.int64)
    routing_weight = tl.load(TopkWeights + pair).to(tl.float32)
    GateRows = Weight + (expert * (2 * INNER) + channel) * H
    mask = (channel < INNER) & (expert >= 0) & (expert < E)
    gate_terms = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    up_terms = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for first_k in range(0, H, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(X + pair // TOPK * H + k, k < H, other=0.0).to(tl.float32)
        gate_terms += x * tl.load(GateRows + k, mask & (k < H), other=0.0, eviction_policy="evict_first")
        up_terms += x * tl.load(GateRows + INNER * H + k, mask & (k < H), other=0.0, eviction_policy="evict_first")
    gate = tl.sum(gate_terms, 1, keep_dims=True)
    up = tl.sum(up_terms, 1, keep_dims=True)
    ActivationsTile = Activations + pair * INNER + channel
    swiglu = silu_and_mul(
        gate.to(X.dtype.element_ty), up.to(X.dtype.element_ty)
    )  # rounded as the grouped kernel rounds them
    tl.store(ActivationsTile, swiglu * routing_weight, mask)


@triton.jit
def _moe_decode_down(
    Activations: tl.tensor, Weight: tl.tensor, TopkIds: tl.tensor,  # inputs: [pairs, INNER], [E, H, INNER], [T, TOPK]
    Y: tl.tensor,  # output: [T, H]
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the down projections of all of a token's experts.

    The grid is (blocks of H, T). A program's tiles are `[BLOCK_N outputs, the token's experts, BLOCK_K channels]`.
    """
    token = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    choices = tl.arange(0, triton.next_power_of_2(TOPK))
    join(PDL)
    experts = tl.load(TopkIds + token * TOPK + choices, choices < TOPK, other=-1).to(tl.int64)[None, :, None]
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
    tl.store(Y + token * H + column, tl.sum(tl.sum(terms, 2), 1), column < H)


@compilable
def moe_decode(x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Return the experts' output `[T, H]`, with no adapter and no gradient. The shapes are those of `moe_experts`."""
    experts, hidden_size, intermediate_size = map(int, down.shape)
    tokens = topk_ids.shape[0]
    k = int(topk_ids.shape[1])
    activations = x.new_empty(tokens * k, intermediate_size)
    y = x.new_empty(tokens, hidden_size)

    tile = sizes.decode_gate_up()
    block_n, block_k = _block_sizes(tile, depth=hidden_size)
    launch(
        _moe_decode_gate_up, (ceil_div(intermediate_size, block_n), tokens * k),
        x, gate_up, topk_ids, topk_weights, activations,
        E=experts, TOPK=k, H=hidden_size, INNER=intermediate_size, BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=tile.warps,
    )  # fmt: skip

    tile = sizes.decode_down()
    block_n, block_k = _block_sizes(tile, depth=intermediate_size)
    launch(
        _moe_decode_down, (ceil_div(hidden_size, block_n), tokens),
        activations, down, topk_ids, y,
        E=experts, TOPK=k, H=hidden_size, INNER=intermediate_size, BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=tile.warps,
    )  # fmt: skip
    return y


def _block_sizes(tile: sizes.MoETile, depth: int) -> tuple[int, int]:
    """Return BLOCK_N and BLOCK_K. If the weight is shallower than the tile, a program takes up to 16 times the rows."""
    padded_depth = next_pow2(depth)
    widening = min(max(tile.depth // padded_depth, 1), 16)
    return tile.columns * widening, min(tile.depth, padded_depth)
