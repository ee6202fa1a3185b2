"""The backward pass of the experts' SwiGLU, with the adapters' products that read its results.

`passes.py` describes the pairs, the rows and the tensors. INNER is the intermediate size I. The kernel is bound by
memory, so the products cost little here, while as kernels of their own each would read a whole tensor again.

An expert's rows are cut into segments of at most SEGMENT rows, so that a popular expert does not leave the chip idle.
Two small kernels finish the sums that span several segments or several blocks of channels, in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import INTERPRETED, join, launch
from . import sizes
from .kernels_activation import activate, activate_backward
from .kernels_tiles import SortedPairs, accumulate, count_experts, find_tile, in_bounds, lora_rank, max_tiles

_HAS_PTX = tl.constexpr(not INTERPRETED and not torch.version.hip)


@triton.jit
def _round_once(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round a tile to `dtype`, behind a copy that Triton cannot see through.

    Otherwise Triton computes the tile again in the layout of each product that reads it, and runs out of registers.
    """
    tile = tile.to(dtype)
    if _HAS_PTX and dtype.primitive_bitwidth == 16:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)
    return tile


@triton.jit
def _store_segment(
    Gradient: tl.tensor, Partials: tl.tensor,  # [E, SIZE] and [segments, SIZE]
    offsets: tl.tensor, values: tl.tensor, mask: tl.tensor,
    expert: tl.tensor, segment: tl.tensor, is_whole_expert: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Store a sum over a segment: as the gradient if the expert has no other rows, and else as a part of it."""
    if is_whole_expert:
        tl.store(Gradient + expert * SIZE + offsets, values, mask)
    else:
        tl.store(Partials + segment.to(tl.int64) * SIZE + offsets, values, mask)


@triton.jit
def _moe_swiglu_backward(
    GradActivations: tl.tensor, Projected: tl.tensor,  # inputs: [rows, INNER] and [rows, 2 * INNER]
    Order: tl.tensor, Offsets: tl.tensor,
    TopkWeights: tl.tensor,  # input: [T, TOPK]
    GradProjected: tl.tensor, TopkWeightPartials: tl.tensor,  # outputs: [rows, 2 * INNER] and [pairs, blocks]
    Activations: tl.tensor,  # output: [rows, INNER], or None
    Shrunk: tl.tensor, LoraB: tl.tensor,  # inputs of gate and up's adapter: [rows, R] and [E, 2 * INNER, R], or None
    GradShrunkPartials: tl.tensor,  # its output: [rows, blocks, R]
    GradLoraB: tl.tensor, GradLoraBPartials: tl.tensor,  # its outputs: [E, 2 * INNER, R] and [segments, 2 * INNER, R]
    GradDownShrunk: tl.tensor,  # input of the down projection's adapter: [rows, DOWN_R], or None
    GradDownA: tl.tensor, GradDownAPartials: tl.tensor,  # its outputs: [E, DOWN_R, INNER] and [segments, DOWN_R, INNER]
    INNER: tl.constexpr, R: tl.constexpr, DOWN_R: tl.constexpr, E: tl.constexpr, SEGMENT: tl.constexpr,
    INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take the activations' gradient back through the routing weights and SwiGLU.

    A program has one block of BLOCK_N channels of one segment, whose rows it takes BLOCK_M at a time. If INTERLEAVED,
    gate and up alternate in `GradProjected`, and in b and its gradient, as they do in the weight.
    """
    blocks: tl.constexpr = (INNER + BLOCK_N - 1) // BLOCK_N
    dtype: tl.constexpr = Projected.dtype.element_ty
    segment = tl.program_id(0) // blocks
    block = tl.program_id(0) % blocks
    channel = block * BLOCK_N + tl.arange(0, BLOCK_N)
    channel_mask = in_bounds(channel, INNER, BLOCK_N)
    rank = tl.arange(0, BLOCK_R)[None, :]
    join(PDL)
    expert, segment_start, expert_end = find_tile(Offsets, segment, E, SEGMENT)
    if segment_start == expert_end:
        return
    end_row = tl.minimum(segment_start + SEGMENT, expert_end)
    b_offsets = channel[:, None] * (2 * R if INTERLEAVED else R) + rank  # of gate
    to_up_b: tl.constexpr = R if INTERLEAVED else INNER * R
    b_mask = channel_mask[:, None] & (rank < R)
    if Shrunk is not None:
        gate_b = tl.load(LoraB + expert * (2 * INNER * R) + b_offsets, b_mask, other=0.0).to(dtype)
        up_b = tl.load(LoraB + expert * (2 * INNER * R) + to_up_b + b_offsets, b_mask, other=0.0).to(dtype)
    grad_gate_b = tl.zeros([BLOCK_R, BLOCK_N], tl.float32)
    grad_up_b = tl.zeros([BLOCK_R, BLOCK_N], tl.float32)
    grad_down_a = tl.zeros([BLOCK_R, BLOCK_N], tl.float32)

    for first_row in tl.range(segment_start, end_row, BLOCK_M, num_stages=STAGES):
        flat_row = first_row + tl.arange(0, BLOCK_M)
        flat_mask = flat_row < end_row
        pair = tl.load(Order + flat_row, flat_mask, other=0).to(tl.int64)
        routing_weights = tl.load(TopkWeights + pair, flat_mask, other=0.0).to(tl.float32)[:, None]
        row = flat_row.to(tl.int64)[:, None]
        row_mask = flat_mask[:, None]
        mask = row_mask & channel_mask[None, :]
        activation_offsets = row * INNER + channel[None, :]
        gate_offsets = row * (2 * INNER) + channel[None, :]
        grad_activations = tl.load(GradActivations + activation_offsets, mask, other=0.0).to(tl.float32)
        gate = tl.load(Projected + gate_offsets, mask, other=0.0).to(tl.float32)
        up = tl.load(Projected + gate_offsets + INNER, mask, other=0.0)

        grad_gate, grad_up = activate_backward(grad_activations * routing_weights, gate, up, ALPHA, LIMIT)
        grad_gate = _round_once(grad_gate, dtype)
        grad_up = _round_once(grad_up, dtype)
        swiglu = activate(gate, up, ALPHA, LIMIT)
        activations = _round_once(swiglu * routing_weights, dtype)
        if INTERLEAVED:
            column = block * (2 * BLOCK_N) + tl.arange(0, 2 * BLOCK_N)[None, :]
            both_mask = row_mask & in_bounds(column, 2 * INNER, 2 * BLOCK_N)
            tl.store(GradProjected + row * (2 * INNER) + column, tl.interleave(grad_gate, grad_up), both_mask)
        else:
            tl.store(GradProjected + gate_offsets, grad_gate, mask)
            tl.store(GradProjected + gate_offsets + INNER, grad_up, mask)
        tl.store(TopkWeightPartials + pair * blocks + block, tl.sum(grad_activations * swiglu, 1), flat_mask)
        if Activations is not None:
            tl.store(Activations + activation_offsets, activations, mask)

        if Shrunk is not None:
            shrunk = tl.load(Shrunk + row * R + rank, row_mask & (rank < R), other=0.0)
            grad_gate_b = accumulate(grad_gate_b, tl.trans(shrunk), grad_gate)
            grad_up_b = accumulate(grad_up_b, tl.trans(shrunk), grad_up)
            partial = accumulate(tl.zeros([BLOCK_M, BLOCK_R], tl.float32), grad_gate, gate_b)
            partial = accumulate(partial, grad_up, up_b)
            tl.store(GradShrunkPartials + (row * blocks + block) * R + rank, partial, row_mask & (rank < R))
        if GradDownShrunk is not None:
            grad_down_shrunk = tl.load(GradDownShrunk + row * DOWN_R + rank, row_mask & (rank < DOWN_R), other=0.0)
            grad_down_a = accumulate(grad_down_a, tl.trans(grad_down_shrunk), activations)

    is_whole_expert = expert_end - tl.load(Offsets + expert) <= SEGMENT
    if Shrunk is not None:
        _store_segment(
            GradLoraB, GradLoraBPartials, b_offsets, tl.trans(grad_gate_b), b_mask,
            expert, segment, is_whole_expert, 2 * INNER * R,
        )  # fmt: skip
        _store_segment(
            GradLoraB, GradLoraBPartials, to_up_b + b_offsets, tl.trans(grad_up_b), b_mask,
            expert, segment, is_whole_expert, 2 * INNER * R,
        )  # fmt: skip
    if GradDownShrunk is not None:
        a_mask = channel_mask[:, None] & (rank < DOWN_R)
        _store_segment(
            GradDownA, GradDownAPartials, rank * INNER + channel[:, None], tl.trans(grad_down_a), a_mask,
            expert, segment, is_whole_expert, DOWN_R * INNER,
        )  # fmt: skip


@triton.jit
def _moe_sum_segments(
    Partials: tl.tensor, Offsets: tl.tensor,  # inputs: [segments, SIZE] and [E + 1]
    Gradient: tl.tensor,  # output: [E, SIZE]
    SIZE: tl.constexpr, E: tl.constexpr, SEGMENT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of each expert that has no segment or several. The grid is (blocks of SIZE, E)."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.program_id(1)
    join(PDL)
    segments = tl.cdiv(tl.load(Offsets + expert + 1) - tl.load(Offsets + expert), SEGMENT)
    if segments == 1:
        return
    experts = tl.arange(0, triton.next_power_of_2(E))
    starts = tl.load(Offsets + experts, experts < expert, other=0)
    ends = tl.load(Offsets + experts + 1, experts < expert, other=0)
    first_segment = tl.sum(tl.cdiv(ends - starts, SEGMENT)).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for i in range(segments):
        total += tl.load(Partials + (first_segment + i) * SIZE + index, index < SIZE, other=0.0)
    tl.store(Gradient + expert.to(tl.int64) * SIZE + index, total, index < SIZE)


@triton.jit(do_not_specialize=["rows"])
def _moe_sum_blocks(
    Partials: tl.tensor, Sums: tl.tensor,  # the input [rows, BLOCKS, R] and the output [rows, R]
    rows: tl.tensor, scale: tl.tensor,
    BLOCKS: tl.constexpr, R: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sum over the blocks of channels, for BLOCK_M rows in each program, and scale the sums."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    rank = tl.arange(0, triton.next_power_of_2(R))[None, :]
    mask = (row < rows) & (rank < R)
    join(PDL)
    total = tl.zeros(mask.shape, tl.float32)
    for block in tl.range(BLOCKS, loop_unroll_factor=6):
        total += tl.load(Partials + (row * BLOCKS + block) * R + rank, mask, other=0.0)
    tl.store(Sums + row * R + rank, total * scale, mask)


class SwigluGradients(NamedTuple):
    """The results of `swiglu_backward`. Those that were not asked for are None."""

    projected: Tensor  # [rows, 2 * I]
    topk_weight_partials: Tensor  # fp32 [pairs, *], whose sum over a pair is the gradient of its routing weight
    activations: Tensor | None  # [rows, I]: not a gradient, but the activations, which the forward pass did not save
    gate_up_shrunk: Tensor | None  # [rows, r], times the adapter's scale
    gate_up_b: Tensor | None  # [E, 2 * I, r]
    down_a: Tensor | None  # [E, r, I]


def swiglu_backward(
    grad_activations: Tensor,
    projected: Tensor,
    pairs: SortedPairs,
    topk_weights: Tensor,
    needs_activations: bool,
    gate_up_adapter: tuple[Tensor, Tensor, float] | None,
    down_adapter: tuple[Tensor, Tensor] | None,
    *,
    interleaved: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
) -> SwigluGradients:
    """Take the gradient of the activations `[rows, I]` back to gate and up and to the routing weights `[T, k]`.

    `gate_up_adapter` is an adapter's shrunk input `[rows, r]`, its b and its scale, and asks for the gradients of the
    first two. `down_adapter` is the gradient of an adapter's shrunk input and its a, and asks for the gradient of a.
    With `interleaved`, gate and up alternate in b and in the gradients. A `limit` makes the activation the clamped one.
    """
    order, offsets, _ = pairs
    rows = order.shape[0]
    intermediate_size = int(grad_activations.shape[1])
    shrunk, lora_b, scale = gate_up_adapter or (None, None, 1.0)
    grad_down_shrunk, down_a = down_adapter or (None, None)
    rank = lora_rank(shrunk)
    down_rank = lora_rank(grad_down_shrunk)
    block_rank = next_pow2(max(rank, down_rank, 16))
    tile = sizes.swiglu_backward(max(rank, down_rank), projected.itemsize, is_clamped=limit is not None)
    block_channels = min(tile.columns, max(next_pow2(intermediate_size), 16))
    blocks = ceil_div(intermediate_size, block_channels)
    segments = max_tiles(order, offsets, tile.rows)

    grad_projected = projected.new_empty(projected.shape)
    topk_weight_partials = projected.new_empty(rows, blocks, dtype=torch.float32)
    activations = projected.new_empty(rows, intermediate_size) if needs_activations else None
    grad_shrunk_partials = None if shrunk is None else projected.new_empty(rows, blocks, rank, dtype=torch.float32)
    grad_lora_b, grad_lora_b_partials = _new_gradient_and_partials(lora_b, segments)
    grad_down_a, grad_down_a_partials = _new_gradient_and_partials(down_a, segments)
    launch(
        _moe_swiglu_backward, (segments * blocks,),
        grad_activations, projected, order, offsets, topk_weights, grad_projected, topk_weight_partials, activations,
        shrunk, lora_b, grad_shrunk_partials, grad_lora_b, grad_lora_b_partials,
        grad_down_shrunk, grad_down_a, grad_down_a_partials,
        INNER=intermediate_size, R=rank, DOWN_R=down_rank, E=count_experts(offsets), SEGMENT=tile.rows,
        INTERLEAVED=interleaved, ALPHA=alpha, LIMIT=limit,
        BLOCK_M=tile.depth, BLOCK_N=block_channels, BLOCK_R=block_rank, STAGES=tile.stages,
        num_warps=tile.warps, maxnreg=tile.registers,
    )  # fmt: skip
    grad_shrunk = None if grad_shrunk_partials is None else _sum_blocks(grad_shrunk_partials, scale, projected.dtype)
    for gradient, partials in ((grad_lora_b, grad_lora_b_partials), (grad_down_a, grad_down_a_partials)):
        if gradient is not None and partials is not None:
            _sum_segments(partials, offsets, gradient, tile.rows)
    return SwigluGradients(grad_projected, topk_weight_partials, activations, grad_shrunk, grad_lora_b, grad_down_a)


def _new_gradient_and_partials(factor: Tensor | None, segments: int) -> tuple[Tensor | None, Tensor | None]:
    """Allocate the gradient of `factor[E, *]` and its parts `[segments, *]` in fp32, if there is a factor."""
    if factor is None:
        return None, None
    return factor.new_empty(factor.shape), factor.new_empty(segments, *factor.shape[1:], dtype=torch.float32)


def _sum_segments(partials: Tensor, offsets: Tensor, gradient: Tensor, segment_rows: int) -> None:
    """Finish `gradient[E, *]` from `partials[segments, *]`."""
    experts = count_experts(offsets)
    size = int(gradient.shape[1] * gradient.shape[2])
    block = 4096
    launch(
        _moe_sum_segments, (ceil_div(size, block), experts),
        partials, offsets, gradient,
        SIZE=size, E=experts, SEGMENT=segment_rows, BLOCK=block, num_warps=4,
    )  # fmt: skip


def _sum_blocks(partials: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Return `partials[rows, blocks, r].sum(1) * scale` in the given dtype."""
    rows = partials.shape[0]
    blocks = int(partials.shape[1])
    rank = int(partials.shape[2])
    sums = partials.new_empty(rows, rank, dtype=dtype)
    block_rows = 32
    launch(
        _moe_sum_blocks, (ceil_div(rows, block_rows),),
        partials, sums, rows, scale,
        BLOCKS=blocks, R=rank, BLOCK_M=block_rows, num_warps=4,
    )  # fmt: skip
    return sums
