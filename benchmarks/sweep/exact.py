"""The search for the exact projection's launch sizes. A shape is (rows, weight rows, input features, gated)."""

from collections.abc import Callable
from functools import lru_cache
from itertools import cycle
from typing import Any

import torch

from twinpass.ops.matmul import exact, sizes
from twinpass.ops.matmul.sizes import FewRowsTiles, ManyRowsTiles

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
_LARGE_BATCH_CANDIDATES = [
    ManyRowsTiles(block_m=128, block_n=128, block_k=64, warps=8, stages=6),
    ManyRowsTiles(block_m=128, block_n=128, block_k=128, warps=8, stages=3),
    ManyRowsTiles(block_m=128, block_n=64, block_k=128, warps=8, stages=4),
    ManyRowsTiles(block_m=64, block_n=128, block_k=128, warps=4, stages=4),
    ManyRowsTiles(block_m=128, block_n=256, block_k=64, warps=8, stages=4),
    ManyRowsTiles(block_m=128, block_n=128, block_k=64, warps=4, stages=3),
    ManyRowsTiles(block_m=64, block_n=64, block_k=256, warps=4, stages=3),
    FewRowsTiles(block_m=128, block_n=64, block_k=128, warps=4, stages=4, prefetch_k=0, split_k=1),
    FewRowsTiles(block_m=64, block_n=128, block_k=128, warps=8, stages=4, prefetch_k=0, split_k=1),
    FewRowsTiles(block_m=256, block_n=128, block_k=64, warps=8, stages=4, prefetch_k=0, split_k=1),
]
_SMALL_BATCH_CANDIDATES = [
    FewRowsTiles(block_m=32, block_n=64, block_k=256, warps=4, stages=4, prefetch_k=512, split_k=1),
    FewRowsTiles(block_m=64, block_n=64, block_k=256, warps=4, stages=3, prefetch_k=256, split_k=1),
    FewRowsTiles(block_m=16, block_n=64, block_k=256, warps=4, stages=5, prefetch_k=512, split_k=1),
    FewRowsTiles(block_m=32, block_n=32, block_k=256, warps=4, stages=6, prefetch_k=512, split_k=1),
    FewRowsTiles(block_m=16, block_n=32, block_k=512, warps=2, stages=4, prefetch_k=512, split_k=1),
]
_CANDIDATES: dict[Shape, list[Any]] = {
    (rows, *weight): candidates
    for row_counts, weights, candidates in (
        ([128], [_QKV_8B, _OUTPUT_8B, _GATE_UP_8B, _DOWN_8B], _LARGE_BATCH_CANDIDATES),
        ([16, 64], [_OUTPUT_8B, _DOWN_8B], _SMALL_BATCH_CANDIDATES),
    )
    for rows in row_counts
    for weight in weights
}
_DESCRIPTOR_SHAPES = [
    *((rows, *weight) for rows in (256, 1024, 8192) for weight in (_QKV_8B, _OUTPUT_8B, _GATE_UP_8B, _DOWN_8B)),
    *((8192, *weight) for weight in _WEIGHTS_0_6B),
]
SEARCH = {
    "linear": ("exact", _CANDIDATES),
    "descriptors": ("exact_by_descriptors", dict.fromkeys(_DESCRIPTOR_SHAPES, _DESCRIPTOR_CANDIDATES)),
    # It has no candidates, and is timed for comparison.
    "cublas": ("exact", {shape: [] for shape in (*_CANDIDATES, *_DESCRIPTOR_SHAPES)}),
}


@lru_cache(1)
def calls(shape: Shape, device: str) -> dict[str, Callable[[], Any]]:
    """Return the calls to time. They take turns with four weights, so that none stays in L2."""
    rows, weight_rows, in_features, gated = shape
    x = torch.randn(rows, in_features, device=device, dtype=torch.bfloat16)
    weights = cycle(torch.randn(4, weight_rows, in_features, device=device, dtype=torch.bfloat16) / 50)

    def project() -> torch.Tensor:
        return exact.linear(x, next(weights), bias=None, gated=gated)

    return {"linear": project, "descriptors": project, "cublas": lambda: x @ next(weights).T}
