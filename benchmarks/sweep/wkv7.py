"""The sweep of the plain WKV-7 kernels' launch sizes, for bf16 heads of 64. Those for Hopper have none to choose.

`alone.py` says what such a module offers.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from twinpass import ops
from twinpass.ops.wkv7 import kernels, kernels_backward, kernels_decode, kernels_exact, sizes
from twinpass.ops.wkv7.sizes import Wkv7Launch

from ..rwkv_ops import wkv_inputs

__all__ = ["SEARCH", "calls", "sizes"]

Shape = tuple[int, int, int]  # sequences, tokens of each, and heads
_MANY_HEADS = (8, 4096, 64)
_FEW_HEADS = (16, 2048, 12)
_DECODE = (256, 1, 64)

_INTRA_CHUNK = [
    Wkv7Launch(warps=1),
    Wkv7Launch(warps=2, registers=128),
    Wkv7Launch(warps=2, registers=96),
    Wkv7Launch(warps=4, registers=128),
    Wkv7Launch(warps=1, registers=168),
]
_UNCAPPED_SCANS = [Wkv7Launch(warps=4, stages=3), Wkv7Launch(warps=4, stages=4)]
_SCANS = [
    *_UNCAPPED_SCANS,
    Wkv7Launch(warps=4, stages=2, registers=168),
    Wkv7Launch(warps=4, stages=3, registers=168),
    Wkv7Launch(warps=4, stages=2, registers=128),
]
_GRADIENTS = [Wkv7Launch(warps=8)]
_RECURRENT = [(state_rows, Wkv7Launch(warps)) for state_rows, warps in ((8, 1), (16, 1), (16, 2), (32, 2), (32, 4))]
_STEPS = [(state_rows, Wkv7Launch(warps)) for state_rows, warps in ((16, 1), (16, 2), (32, 2), (64, 4), (64, 8))]

# For each call: the function in `sizes` that rules it, and the candidates for that function's result by shape.
SEARCH: dict[str, tuple[str, dict[Shape, list[Any]]]] = {
    "intra_chunk": ("intra_chunk", {_MANY_HEADS: _INTRA_CHUNK}),
    "scan": ("scan", {_MANY_HEADS: _SCANS, _FEW_HEADS: _UNCAPPED_SCANS}),
    "reverse": ("scan", {_MANY_HEADS: _SCANS}),
    "gradients": ("gradients", {_MANY_HEADS: _GRADIENTS}),
    "step": ("step", {_DECODE: _STEPS}),
    "recurrent": ("recurrent", {_FEW_HEADS: _RECURRENT}),
}


@lru_cache(1)
def calls(shape: Shape, device: str) -> dict[str, Callable[[], Any]]:
    """Return the launchers that `SEARCH` names, bound to inputs of this shape. On "meta" they are only compiled."""
    sequences, tokens, heads = shape
    inputs = [tensor.flatten(0, 1) for tensor in wkv_inputs(sequences, tokens, heads, device)]
    r, _, _, v, _, _ = inputs
    dim = r.shape[2]
    y = torch.empty_like(r)
    batch = ops.StateBatch.whole([tokens] * sequences, heads, r.itemsize, r.device)
    states = r.new_zeros(sequences, heads, dim, dim, dtype=torch.float32)
    split = 0  # these shapes fill the GPU with whole sequences
    u = torch.empty_like(r, dtype=torch.float32)
    block_states = states.new_empty(len(batch.blocks), heads, dim, dim)
    intra = kernels.new_intra(r, batch.blocks) if device == "meta" else kernels.intra_chunk(inputs, batch.blocks)
    outputs: dict[str, Any] = {"y": y, "u": u, "block_states": block_states}
    scan = partial(kernels.scan, inputs, intra, batch.pieces, split, initial=None, **outputs)
    if device != "meta":
        scan(final=states)
    # The forward pass's tensors stand in for their gradients, which have the same shapes and dtypes.
    gradients = partial(
        kernels_backward.block_gradients,
        inputs,
        batch.blocks,
        u=u,
        du=u,
        dy=v,
        block_states=block_states,
        block_dstates=block_states,
    )
    return {
        "intra_chunk": partial(kernels.intra_chunk, inputs, batch.blocks),
        "scan": partial(scan, final=states),
        "reverse": partial(scan, final=None, reverse=True),
        "gradients": gradients,
        "step": partial(kernels_decode.step, inputs, states, batch.sequences, y),
        "recurrent": partial(kernels_exact.recurrent, inputs, batch.sequences, initial=None, final=states, **outputs),
    }
