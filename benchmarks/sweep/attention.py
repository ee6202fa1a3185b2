"""The search for the launch sizes of the plain kernels of packed attention. A shape is (q_heads, kv_heads, head size).

The Hopper kernels have no sizes to choose, so the head size here is one that they do not take.
"""

from collections.abc import Callable
from typing import Any

import torch

from twinpass.ops.attention import sizes
from twinpass.ops.attention.batch import AttentionShape, PackedBatch
from twinpass.ops.attention.kernels_backward import backward
from twinpass.ops.attention.kernels_prefill import prefill
from twinpass.ops.attention.sizes import AttentionBackwardTiles, AttentionTiles

__all__ = ["SEARCH", "calls", "sizes"]

_LENGTHS = (2048,) * 4
_SHAPE = (16, 8, 80)
_FORWARD_CANDIDATES = [
    AttentionTiles(pairs, warps, stages) for pairs, warps in ((64, 4), (128, 4), (128, 8)) for stages in (2, 3, 4)
]
_QUERY_CANDIDATES = [
    AttentionBackwardTiles(held_rows=64, loop_rows=64, warps=4, stages=2),
    AttentionBackwardTiles(held_rows=128, loop_rows=128, warps=8, stages=2),
    AttentionBackwardTiles(held_rows=64, loop_rows=32, warps=4, stages=4),
    AttentionBackwardTiles(held_rows=128, loop_rows=64, warps=8, stages=4),
]
_KEY_CANDIDATES = [
    AttentionBackwardTiles(held_rows=128, loop_rows=64, warps=8, stages=3),
    AttentionBackwardTiles(held_rows=128, loop_rows=64, warps=8, stages=2),
    AttentionBackwardTiles(held_rows=64, loop_rows=64, warps=4, stages=2),
    AttentionBackwardTiles(held_rows=128, loop_rows=32, warps=8, stages=4),
]
SEARCH = {
    "forward": ("prefill", {_SHAPE: _FORWARD_CANDIDATES}),
    "queries": ("queries_backward", {_SHAPE: _QUERY_CANDIDATES}),
    "keys": ("keys_backward", {_SHAPE: _KEY_CANDIDATES}),
}


def calls(shape: tuple[int, int, int], device: str) -> dict[str, Callable[[], Any]]:
    """Return the calls to time: the forward pass and the whole backward pass, on four sequences of 2,048 tokens."""
    q_heads, kv_heads, head_dim = shape
    q = torch.randn(sum(_LENGTHS), q_heads, head_dim, device=device, dtype=torch.bfloat16)
    kv = torch.randn(sum(_LENGTHS), kv_heads, head_dim, device=device, dtype=torch.bfloat16)
    lse = torch.full(q.shape[:2], 10.0, device=device)
    geometry = AttentionShape(q_heads, kv_heads, head_dim, block_size=0, dtype=q.dtype)
    batch = PackedBatch.build(geometry, _LENGTHS, q.device)
    out = torch.empty_like(q)

    def forward_pass() -> None:
        prefill(q, kv, kv, out, page_table=None, tiles=batch.tables["tiles"], geometry=geometry, scale=head_dim**-0.5)

    def backward_pass() -> Any:
        return backward(q, kv, kv, out=q, lse=lse, grad_output=q, batch=batch, scale=head_dim**-0.5)

    return {"forward": forward_pass, "queries": backward_pass, "keys": backward_pass}
