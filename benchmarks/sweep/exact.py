"""The search for the exact projection's launch sizes. A shape is (rows, weight rows, input features, gated)."""

from collections.abc import Callable
from functools import lru_cache
from itertools import cycle, product
from typing import Any

import torch

from twinpass.ops.matmul import exact, sizes
from twinpass.ops.matmul.sizes import FewRowsTiles, HopperTiles, ManyRowsTiles

__all__ = ["SEARCH", "calls", "sizes"]

Shape = tuple[int, int, int, bool]

# Each weight is a shape without its rows.
_QKV_8B = (6144, 4096, False)
_OUTPUT_8B = (4096, 4096, False)
_GATE_UP_8B = (24576, 4096, True)
_DOWN_8B = (4096, 12288, False)
_WEIGHTS_0_6B = [(4096, 1024, False), (1024, 3072, False), (6144, 1024, True)]

_DESCRIPTOR_CANDIDATES = [
    ManyRowsTiles(block_m=128, block_n=256, block_k=64, warps=8, stages=3),
    ManyRowsTiles(block_m=256, block_n=128, block_k=64, warps=8, stages=3),
    ManyRowsTiles(block_m=128, block_n=128, block_k=64, warps=4, stages=6),
    ManyRowsTiles(block_m=128, block_n=64, block_k=128, warps=4, stages=4),
    ManyRowsTiles(block_m=64, block_n=128, block_k=128, warps=4, stages=4),
]
_SMALL_BATCH_CANDIDATES = [
    FewRowsTiles(block_m=32, block_n=64, block_k=256, warps=4, stages=4, prefetch_k=512, split_k=1),
    FewRowsTiles(block_m=64, block_n=64, block_k=256, warps=4, stages=3, prefetch_k=256, split_k=1),
    FewRowsTiles(block_m=16, block_n=64, block_k=256, warps=4, stages=5, prefetch_k=512, split_k=1),
    FewRowsTiles(block_m=32, block_n=32, block_k=256, warps=4, stages=6, prefetch_k=512, split_k=1),
    FewRowsTiles(block_m=16, block_n=32, block_k=512, warps=2, stages=4, prefetch_k=512, split_k=1),
]
_CANDIDATES = {(rows, *weight): _SMALL_BATCH_CANDIDATES for rows in (16, 64) for weight in (_OUTPUT_8B, _DOWN_8B)}
_HOPPER_CANDIDATES = {
    (rows, *weight): [
        HopperTiles(block_m, consumers, block_k=64, stages=1800 // (64 * consumers + block_m), prefetch_k=256)
        for block_m, consumers in product((rows, rows // 2), (1, 2, 3))
    ]
    for rows in (96, 160, 256)
    for weight in (_QKV_8B, _OUTPUT_8B, _GATE_UP_8B, _DOWN_8B)
}
_DESCRIPTOR_SHAPES = [
    *((rows, *weight) for rows in (1024, 8192) for weight in (_QKV_8B, _OUTPUT_8B, _GATE_UP_8B, _DOWN_8B)),
    *((8192, *weight) for weight in _WEIGHTS_0_6B),
]
SEARCH = {
    "linear": ("exact", _CANDIDATES),
    "hopper": ("hopper_few_rows", _HOPPER_CANDIDATES),
    "descriptors": ("exact_by_descriptors", dict.fromkeys(_DESCRIPTOR_SHAPES, _DESCRIPTOR_CANDIDATES)),
    # It has no candidates, and is timed for comparison.
    "cublas": ("exact", {shape: [] for shape in (*_CANDIDATES, *_HOPPER_CANDIDATES, *_DESCRIPTOR_SHAPES)}),
}


@lru_cache(1)
def calls(shape: Shape, device: str) -> dict[str, Callable[[], Any]]:
    """Return the calls to time. They take turns with four weights, so that none stays in L2."""
    rows, weight_rows, in_features, gated = shape
    x = torch.randn(rows, in_features, device=device, dtype=torch.bfloat16)
    weights = cycle(torch.randn(4, weight_rows, in_features, device=device, dtype=torch.bfloat16) / 50)

    def project() -> torch.Tensor:
        return exact.linear(x, next(weights), bias=None, gated=gated)

    return {"linear": project, "hopper": project, "descriptors": project, "cublas": lambda: x @ next(weights).T}
