"""The launch sizes of the MoBA kernels, for 65,536 tokens in chunks of 512. A shape is a head size."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from twinpass import ops
from twinpass.ops.moba import kernels, kernels_backward, kernels_route, sizes
from twinpass.ops.moba.sizes import Tiles

__all__ = ["SEARCH", "calls", "sizes"]

TOKENS, SIZE, PAST = 65_536, 512, 3
_QUERIES = [Tiles(128, 64, 4, 3), Tiles(128, 128, 8, 3), Tiles(64, 64, 4, 3), Tiles(64, 128, 4, 2), Tiles(64, 64, 4, 2)]
_KEYS = [Tiles(64, 64, 4, 5), Tiles(128, 64, 8, 5), Tiles(64, 32, 4, 5), Tiles(128, 32, 4, 5), Tiles(64, 128, 4, 3)]
SEARCH: dict[str, tuple[str, dict[int, list[Tiles]]]] = {
    "route": ("route", {64: [Tiles(128, 32, 4, 1), Tiles(64, 64, 4, 1), Tiles(32, 32, 1, 1), Tiles(128, 64, 8, 1)]}),
    "forward": ("forward", {64: _QUERIES}),
    "query_gradients": ("query_gradients", {64: _QUERIES}),
    "key_gradients": ("key_gradients", {64: _KEYS}),
}


@lru_cache(1)
def calls(dim: int, device: str) -> dict[str, Callable[[], Any]]:
    q, k, v = torch.randn(3, TOKENS, 1024 // dim, dim, dtype=torch.bfloat16, device=device)
    batch, means = (
        ops.ChunkBatch.whole([TOKENS], SIZE, PAST, 2, q.device),
        k.view(-1, SIZE, *k.shape[1:]).float().mean(1),
    )
    real = device != "meta"
    picks = kernels_route.route(q, means, batch) if real else q.new_empty(*q.shape[:2], PAST, dtype=torch.int32)
    gathered = kernels_route.gather(picks, batch, sizes.queries(2))
    out, sums = kernels.forward(q, k, v, batch, gathered) if real else (q, q[..., 0].float())
    backward = partial(kernels_backward.backward, q, k, v, out, sums, v, batch, gathered)
    return {
        "route": partial(kernels_route.route, q, means, batch),
        "forward": partial(kernels.forward, q, k, v, batch, gathered),
        "query_gradients": backward,
        "key_gradients": backward,
    }
