"""The launch sizes of packed attention's backward pass. A shape is query heads, KV heads and head size."""

from collections.abc import Callable
from typing import Any

import torch

from twinpass.ops.attention import sizes
from twinpass.ops.attention.batch import AttentionShape, PackedBatch
from twinpass.ops.attention.kernels_backward import backward
from twinpass.ops.attention.sizes import Backward

__all__ = ["SEARCH", "calls", "sizes"]

_QUERIES = [Backward(64, 64, 4, 2), Backward(128, 128, 8, 2), Backward(64, 32, 4, 4), Backward(128, 64, 8, 4)]
_KEYS = [Backward(128, 64, 8, 3), Backward(128, 64, 8, 2), Backward(64, 64, 4, 2), Backward(128, 32, 8, 4)]
SEARCH = {
    "queries": ("queries_backward", {(16, 8, 128): _QUERIES}),
    "keys": ("keys_backward", {(16, 8, 128): _KEYS}),
}


def calls(shape: tuple[int, int, int], device: str) -> dict[str, Callable[[], Any]]:
    """Both time the whole pass, on 4 x 2,048 tokens."""
    q, k = (torch.randn(8192, heads, shape[2], device=device, dtype=torch.bfloat16) for heads in shape[:2])
    batch = PackedBatch.build(AttentionShape(*shape, 0, q.dtype), (2048,) * 4, q.device)
    sums = torch.full(q.shape[:2], 10.0, device=device)
    return dict.fromkeys(SEARCH, lambda: backward(q, k, k, q, sums, q, batch, shape[2] ** -0.5))
