"""The sweep of the MoBA kernels' launch sizes, on one long bf16 sequence. `alone.py` says what such a module offers."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from twinpass import ops
from twinpass.ops.moba import kernels, kernels_backward, kernels_route, sizes
from twinpass.ops.moba.sizes import MobaTiles

__all__ = ["SEARCH", "calls", "sizes"]

TOKENS = 65_536
HIDDEN_SIZE = 1024
CHUNK_SIZE = 512
PAST_CHUNKS = 3

# A candidate is a program's rows, the rows in a step of its loop, the warps and the stages.
_ROUTE_TILES = [MobaTiles(128, 32, 4, 1), MobaTiles(64, 64, 4, 1), MobaTiles(32, 32, 1, 1), MobaTiles(128, 64, 8, 1)]
_QUERY_TILES = [
    MobaTiles(128, 64, 4, 3),
    MobaTiles(128, 128, 8, 3),
    MobaTiles(64, 64, 4, 3),
    MobaTiles(64, 128, 4, 2),
    MobaTiles(64, 64, 4, 2),
]
_KEY_TILES = [
    MobaTiles(64, 64, 4, 5),
    MobaTiles(128, 64, 8, 5),
    MobaTiles(64, 32, 4, 5),
    MobaTiles(128, 32, 4, 5),
    MobaTiles(64, 128, 4, 3),
]

# For each call: the function in `sizes` that rules it, and the candidates for that function's result by head size.
SEARCH: dict[str, tuple[str, dict[int, list[MobaTiles]]]] = {
    "route": ("route", {64: _ROUTE_TILES}),
    "forward": ("forward", {64: _QUERY_TILES}),
    "query_gradients": ("query_gradients", {64: _QUERY_TILES}),
    "key_gradients": ("key_gradients", {64: _KEY_TILES}),
}


@lru_cache(1)
def calls(dim: int, device: str) -> dict[str, Callable[[], Any]]:
    """Return the launchers that `SEARCH` names, bound to inputs of this head size. On "meta" they are only compiled."""
    heads = HIDDEN_SIZE // dim
    q, k, v = torch.randn(3, TOKENS, heads, dim, dtype=torch.bfloat16, device=device)
    batch = ops.ChunkBatch.whole([TOKENS], CHUNK_SIZE, PAST_CHUNKS, q.itemsize, q.device)
    means = k.view(-1, CHUNK_SIZE, heads, dim).float().mean(1)
    if device == "meta":
        picks = q.new_empty(TOKENS, heads, PAST_CHUNKS, dtype=torch.int32)
        sorted_picks = kernels_route.sort_picks(q, picks, batch)
        out = torch.empty_like(q)
        lse = q.new_empty(TOKENS, heads, dtype=torch.float32)
    else:
        picks = kernels_route.route(q, means, batch)
        sorted_picks = kernels_route.sort_picks(q, picks, batch)
        out, lse = kernels.forward(q, k, v, batch, sorted_picks)
    # v stands in for the result's gradient, which has the same shape and dtype.
    backward = partial(kernels_backward.backward, q, k, v, batch, sorted_picks, out=out, lse=lse, dout=v)
    return {
        "route": partial(kernels_route.route, q, means, batch),
        "forward": partial(kernels.forward, q, k, v, batch, sorted_picks),
        "query_gradients": backward,
        "key_gradients": backward,
    }
