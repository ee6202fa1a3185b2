"""The launch sizes of the exact projections. A shape is rows, outputs, width and whether it is gated."""

from collections.abc import Callable
from functools import lru_cache
from itertools import cycle
from typing import Any

import torch

from twinpass.ops.matmul import exact, sizes
from twinpass.ops.matmul.sizes import Block, Tiles

__all__ = ["SEARCH", "calls", "sizes"]

Shape = tuple[int, int, int, bool]
_LARGE = [(6144, 4096, False), (4096, 4096, False), (24576, 4096, True), (4096, 12288, False)]
_SMALL = [(4096, 1024, False), (1024, 3072, False), (6144, 1024, True)]
_MANY = [Block(128, 256, 64, 8, 4), Block(256, 128, 64, 8, 4), Block(128, 128, 64, 4, 3), Block(128, 128, 64, 8, 3)]
_SOME = [Block(128, 128, 64, 8, 6), Block(128, 128, 128, 8, 3), Block(128, 64, 128, 8, 4), Block(64, 128, 128, 4, 4)]
_SOME += [Block(128, 256, 64, 8, 4), Block(128, 128, 64, 4, 3), Block(64, 64, 256, 4, 3)]
_SOME += [Tiles(128, 64, 128, 4, 4, 0, 1), Tiles(64, 128, 128, 8, 4, 0, 1), Tiles(256, 128, 64, 8, 4, 0, 1)]  # type: ignore[list-item]
_FEW = [Tiles(32, 64, 256, 4, 4, 512, 1), Tiles(64, 64, 256, 4, 3, 256, 1), Tiles(16, 64, 256, 4, 5, 512, 1)]
_FEW += [Tiles(32, 32, 256, 4, 6, 512, 1), Tiles(16, 32, 512, 2, 4, 512, 1)]
_SHAPES: dict[Shape, list[Any]] = {(8192, *own): _MANY for own in (*_LARGE[1:], *_SMALL)}
_SHAPES |= {(rows, *own): _SOME for rows in (128, 256) for own in _LARGE}
_SHAPES |= {(rows, *own): _FEW for rows in (16, 64) for own in _LARGE[1::2]}
SEARCH = {"linear": ("exact", _SHAPES), "cublas": ("exact", {shape: [] for shape in _SHAPES})}


@lru_cache(1)
def calls(shape: Shape, device: str) -> dict[str, Callable[[], Any]]:
    rows, outputs, width, gated = shape
    x = torch.randn(rows, width, device=device, dtype=torch.bfloat16)
    weights = cycle(torch.randn(4, outputs, width, device=device, dtype=torch.bfloat16) / 50)  # more than L2 holds
    return {"linear": lambda: exact.linear(x, next(weights), None, gated), "cublas": lambda: x @ next(weights).T}
