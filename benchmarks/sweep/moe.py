"""The launch sizes of the MoE kernels, for Qwen3-30B-A3B with LoRA of rank 16. A shape is a number of tokens."""

from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, product
from typing import Any

import torch

from twinpass.ops.moe import kernels, kernels_backward, kernels_decode, kernels_route, sizes
from twinpass.ops.moe.sizes import Tile

__all__ = ["SEARCH", "calls", "sizes"]

E, K, H, INNER, RANK = 128, 8, 2048, 768, 16


def _tiles(*choices: Any) -> list[Tile]:
    return [Tile(*choice) for choice in product(*choices)]


_TWO_AT_ONCE = [
    Tile(128, 128, 64, 8, 3, 128),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 32, 4, 5),
    Tile(64, 256, 32, 4, 5),
]
_MANY = [*_TWO_AT_ONCE, *_tiles([128], [256], [64], [8], [3, 4]), Tile(128, 256, 32, 8, 6), Tile(256, 128, 64, 8, 4)]
_SOME = [*_TWO_AT_ONCE, *_tiles([64], [64, 128], [64, 128], [4], [3, 4]), Tile(128, 64, 64, 4, 4), _MANY[5]]
_FEW = _tiles([16], [32, 64, 128], [128, 256], [4], [3])
_PRODUCTS = {8192: _MANY, 1024: _SOME}
_SHRINK = [*_tiles([32, 64], [16], [128, 256], [2], [3]), *_tiles([64, 128], [16], [64, 128], [4], [3, 4])]
_FACTOR = _tiles([64, 128, 256], [16], [32, 64], [4], [2, 3])
# By what is timed: the rule in `sizes`, and its candidates by shape.
SEARCH: dict[str, tuple[str, dict[int, list[Tile]]]] = {
    "gate_up": ("product", _PRODUCTS | {32: _FEW}),
    "down": ("product", _PRODUCTS | {32: _FEW}),
    "gate_up_backward": ("product", _PRODUCTS),
    "x_backward": ("product", _PRODUCTS),
    "dgate_up": ("weight_backward", {8192: _MANY}),
    "ddown": ("weight_backward", {8192: _MANY}),
    "shrink_tokens": ("shrink", {8192: _SHRINK, 1024: _SHRINK}),
    "shrink_rows": ("shrink", {8192: _SHRINK}),
    "da": ("factor_backward", {8192: _FACTOR, 1024: _FACTOR}),
    "db": ("factor_backward", {8192: _FACTOR}),
    "pair_gate_up": ("pair_gate_up", {1: _tiles([1], [1, 2, 4], [2048], [2, 4, 8])}),
    "pair_down": ("pair_down", {1: _tiles([1], [1, 2, 4], [256], [2, 4, 8])}),
}


def _new(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


@cache
def _weights(device: str) -> tuple[torch.Tensor, ...]:
    shapes = (RANK, H), (2 * INNER, RANK), (RANK, INNER), (H, RANK)
    factors = (_new(device, E, *shape, dtype=torch.float32) for shape in shapes)
    return _new(device, E, 2 * INNER, H) / 50, _new(device, E, H, INNER) / 50, *factors


@cache
def calls(tokens: int, device: str) -> dict[str, Callable[[], Any]]:
    gate_up, down, a_in, b_in, a_out, b_out = _weights(device)
    x, hidden, both, z = _new(device, tokens, H), *(_new(device, tokens * K, n) for n in (INNER, 2 * INNER, RANK))
    shares, ids = _new(device, tokens, E, dtype=torch.float32).topk(K)
    groups = (
        *(kernels_route.moe_sort(ids, E) if device != "meta" else (ids.int().flatten(), ids.int().new_empty(E + 1))),
        K,
    )
    others = cycle([(ids + K * turn) % E for turn in range(4)])  # or one token's weights would stay in L2

    def by_pairs() -> torch.Tensor:
        return kernels_decode.moe_by_pairs(x, gate_up, down, next(others), shares)

    outer = kernels_backward.moe_weight_backward
    return {
        "gate_up": partial(kernels.moe_gate_up, x, *groups, gate_up, z, b_in, shares, True),
        "down": partial(kernels.moe_scatter, hidden, *groups, down, z, b_out, None, False),
        "gate_up_backward": partial(
            kernels_backward.moe_gate_up_backward, x, *groups, down, z, a_out, None, both, shares, True
        ),
        "x_backward": partial(kernels.moe_scatter, both, *groups, gate_up, z, a_in, None, True),
        "dgate_up": partial(outer, x, both, *groups, True, None, True, x.dtype),
        "ddown": partial(outer, x, hidden, *groups, True, None, False, x.dtype),
        "shrink_tokens": partial(kernels.moe_shrink, x, *groups, True, a_in, False, None, None, 2.0),
        "shrink_rows": partial(kernels.moe_shrink, both, *groups, False, b_in, True, None, None, 2.0),
        "da": partial(outer, x, z, *groups, True, None, True, torch.float32),
        "db": partial(outer, both, z, *groups, False, None, False, torch.float32),
        "pair_gate_up": by_pairs,
        "pair_down": by_pairs,
    }
