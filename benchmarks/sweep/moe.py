"""Candidate launch sizes of the MoE kernels, and the calls that time them.

The layer is that of Qwen3-30B-A3B, with LoRA of rank 16. A shape is a number of tokens.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import cycle, product
from typing import Any

import torch

from twinpass.ops.moe import kernels, kernels_route, moe_experts, sizes
from twinpass.ops.moe.arguments import FlatKind
from twinpass.ops.moe.kernels_backward import weight_gradient
from twinpass.ops.moe.kernels_swiglu import swiglu_backward
from twinpass.ops.moe.kernels_tiles import SortedPairs
from twinpass.ops.moe.sizes import MoETile

__all__ = ["SEARCH", "calls", "sizes"]

EXPERTS = 128
TOPK = 8
HIDDEN = 2048
INTERMEDIATE = 768
RANK = 16


def _tiles(**choices: Iterable[int]) -> list[MoETile]:
    """Return a tile for each combination of the fields' choices."""
    return [MoETile(**dict(zip(choices, values, strict=True))) for values in product(*choices.values())]


# With these tiles, two programs fit one multiprocessor.
_TWO_AT_ONCE = [
    MoETile(rows=128, columns=128, depth=64, warps=8, stages=3, registers=128),
    MoETile(rows=128, columns=128, depth=64, warps=4, stages=3),
    MoETile(rows=128, columns=128, depth=32, warps=4, stages=5),
    MoETile(rows=64, columns=256, depth=32, warps=4, stages=5),
]
_MANY_ROWS = [
    *_TWO_AT_ONCE,
    *_tiles(rows=[128], columns=[256], depth=[64], warps=[8], stages=[3, 4]),
    MoETile(rows=128, columns=256, depth=32, warps=8, stages=6),
    MoETile(rows=256, columns=128, depth=64, warps=8, stages=4),
]
_TAILS = _tiles(rows=[128], columns=[256], depth=[64], warps=[8], stages=[4], tail_rows=[16, 32, 64])
_SOME_ROWS = [
    *_TWO_AT_ONCE,
    *_tiles(rows=[64], columns=[64, 128], depth=[64, 128], warps=[4], stages=[3, 4]),
    *_tiles(rows=[64], columns=[128], depth=[64], warps=[4], stages=[4], tail_rows=[16, 32]),
    MoETile(rows=128, columns=64, depth=64, warps=4, stages=4),
    MoETile(rows=128, columns=256, depth=64, warps=8, stages=4),
]
_FEW_ROWS = _tiles(rows=[16], columns=[32, 64, 128], depth=[128, 256], warps=[4], stages=[3])
_SHRINK = [
    *_tiles(rows=[32, 64], columns=[16], depth=[128, 256], warps=[2], stages=[3]),
    *_tiles(rows=[64, 128], columns=[16], depth=[64, 128], warps=[4], stages=[3, 4]),
]
_SWIGLU = [
    *_tiles(rows=[640, 1024], columns=[128], depth=[16], warps=[4], stages=[3, 5], registers=[168]),
    *_tiles(rows=[640], columns=[64, 128], depth=[16, 32], warps=[4], stages=[5]),
]
_FACTOR = _tiles(rows=[64, 128, 256], columns=[16], depth=[32, 64], warps=[4], stages=[2, 3])

# For each call that is timed: the name of its rule in `sizes`, and that rule's candidates by shape.
SEARCH: dict[str, tuple[str, dict[int, list[MoETile]]]] = {
    "gate_up": ("product", {8192: _MANY_ROWS + _TAILS, 1024: _SOME_ROWS, 32: _FEW_ROWS}),
    "down": ("product", {8192: _MANY_ROWS + _TAILS, 1024: _SOME_ROWS, 32: _FEW_ROWS}),
    "swiglu_backward": ("swiglu_backward", {8192: _SWIGLU, 1024: _SWIGLU}),
    "down_backward": ("product", {8192: _MANY_ROWS + _TAILS, 1024: _SOME_ROWS}),
    "x_backward": ("product", {8192: _MANY_ROWS + _TAILS, 1024: _SOME_ROWS}),
    "grad_gate_up": ("weight_backward", {8192: _MANY_ROWS}),
    "grad_down": ("weight_backward", {8192: _MANY_ROWS}),
    "shrink_tokens": ("lora_shrink", {8192: _SHRINK, 1024: _SHRINK}),
    "shrink_rows": ("lora_shrink", {8192: _SHRINK}),
    "grad_a": ("factor_backward", {8192: _FACTOR, 1024: _FACTOR}),
    "grad_b": ("factor_backward", {8192: _FACTOR}),
    "decode_gate_up": ("decode_gate_up", {1: _tiles(rows=[1], columns=[1, 2, 4], depth=[2048], warps=[2, 4, 8])}),
    "decode_down": ("decode_down", {1: _tiles(rows=[1], columns=[1, 2, 4], depth=[256], warps=[2, 4, 8])}),
}


def _new(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


@cache
def _weights(device: str) -> tuple[torch.Tensor, ...]:
    """Return the two base weights, and then the a and b of each one's adapter. All shapes share them."""
    gate_up = _new(device, EXPERTS, 2 * INTERMEDIATE, HIDDEN) / 50
    down = _new(device, EXPERTS, HIDDEN, INTERMEDIATE) / 50
    gate_up_a = _new(device, EXPERTS, RANK, HIDDEN, dtype=torch.float32)
    gate_up_b = _new(device, EXPERTS, 2 * INTERMEDIATE, RANK, dtype=torch.float32)
    down_a = _new(device, EXPERTS, RANK, INTERMEDIATE, dtype=torch.float32)
    down_b = _new(device, EXPERTS, HIDDEN, RANK, dtype=torch.float32)
    return gate_up, down, gate_up_a, gate_up_b, down_a, down_b


def _sort(topk_ids: torch.Tensor) -> SortedPairs:
    """Sort the pairs by expert. On the meta device, where no kernel can run, make only the shapes."""
    if topk_ids.is_meta:
        order = topk_ids.int().flatten()
        return SortedPairs(order, order.new_empty(EXPERTS + 1), TOPK)
    order, offsets = kernels_route.moe_sort(topk_ids, EXPERTS)
    return SortedPairs(order, offsets, TOPK)


@cache
def calls(tokens: int, device: str) -> dict[str, Callable[[], Any]]:
    """Return the call for each name in `SEARCH`. Values do not matter, so a tensor also stands for its gradient."""
    gate_up, down, gate_up_a, gate_up_b, down_a, down_b = _weights(device)
    rows = tokens * TOPK
    x = _new(device, tokens, HIDDEN)  # it also stands for the output
    activations = _new(device, rows, INTERMEDIATE)
    projected = _new(device, rows, 2 * INTERMEDIATE)
    shrunk = _new(device, rows, RANK)
    topk_weights, topk_ids = _new(device, tokens, EXPERTS, dtype=torch.float32).topk(TOPK)
    pairs = _sort(topk_ids)
    keep = None
    bias = None
    kind = FlatKind()
    for_backward = True
    # Decoding takes other experts each time, or one token's weights would stay in L2.
    rotating_ids = cycle([(topk_ids + TOPK * turn) % EXPERTS for turn in range(4)])

    def swiglu() -> Any:
        return swiglu_backward(
            activations,
            projected,
            pairs,
            topk_weights,
            needs_activations=False,
            gate_up_adapter=(shrunk, gate_up_b, 2.0),
            down_adapter=(shrunk, down_a),
        )

    def decode() -> torch.Tensor:
        return moe_experts(x, gate_up, down, next(rotating_ids), topk_weights, backend="triton")

    return {
        "gate_up": partial(
            kernels.moe_gate_up, x, *pairs, gate_up, bias, shrunk, gate_up_b, topk_weights, *kind, for_backward
        ),
        "down": partial(
            kernels.moe_down, activations, *pairs, down, bias, shrunk, down_b, topk_weights, kind.transposed
        ),
        "down_backward": partial(kernels.moe_down_backward, x, *pairs, down, shrunk, down_a, keep, kind.transposed),
        "swiglu_backward": swiglu,
        "x_backward": partial(
            kernels.moe_x_backward, projected, *pairs, gate_up, shrunk, gate_up_a, keep, kind.transposed
        ),
        "grad_gate_up": partial(weight_gradient, gate_up, x, projected, pairs, gather=True, transpose=True),
        "grad_down": partial(weight_gradient, down, x, activations, pairs, gather=True),
        "shrink_tokens": partial(kernels.lora_shrink, x, pairs, gate_up_a, gather=True, scale=2.0),
        "shrink_rows": partial(kernels.lora_shrink, projected, pairs, gate_up_b, transposed=True, scale=2.0),
        "grad_a": partial(weight_gradient, gate_up_a, x, shrunk, pairs, gather=True, transpose=True),
        "grad_b": partial(weight_gradient, gate_up_b, projected, shrunk, pairs),
        "decode_gate_up": decode,
        "decode_down": decode,
    }
