"""The launch sizes of the WKV-7 kernels, for heads of 64. A shape is sequences, tokens and heads."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from twinpass import ops
from twinpass.ops.wkv7 import functions, kernels, kernels_backward, kernels_decode, sizes
from twinpass.ops.wkv7.sizes import Launch

from ..rwkv_ops import wkv_inputs

__all__ = ["SEARCH", "calls", "sizes"]

Shape = tuple[int, int, int]
_WIDE, _FEW, _STEP = (8, 4096, 64), (16, 2048, 12), (256, 1, 64)
_SCANS = [Launch(4, 3), Launch(4, 4), Launch(4, 2, 168), Launch(4, 3, 168), Launch(4, 2, 128)]
SEARCH: dict[str, tuple[str, dict[Shape, list[Any]]]] = {
    "pairs": ("pairs", {_WIDE: [Launch(1), Launch(2, 1, 128), Launch(2, 1, 96), Launch(4, 1, 128), Launch(1, 1, 168)]}),
    "scan": ("scan", {_WIDE: _SCANS, _FEW: _SCANS[:2]}),
    "reverse": ("scan", {_WIDE: _SCANS}),
    "sides": ("side", {_WIDE: [Launch(4, 1), Launch(8, 2), Launch(8, 1)]}),
    "step": ("step", {_STEP: [(rows, Launch(warps)) for rows, warps in ((16, 1), (16, 2), (32, 2), (64, 4), (64, 8))]}),
}


@lru_cache(1)
def calls(shape: Shape, device: str) -> dict[str, Callable[[], Any]]:
    inputs = [x.flatten(0, 1) for x in wkv_inputs(*shape, device)]
    (r, log_w, k, v, a, b), y = inputs, torch.empty_like(inputs[0])
    batch = ops.StateBatch.whole([shape[1]] * shape[0], shape[2], 2, r.device)
    states = r.new_zeros(shape[0], shape[2], 64, 64, dtype=torch.float32)
    if device == "meta":
        pairs, u, marks = (states.new_empty(1) for _ in range(3))
    else:
        pairs, u, marks = functions.wkv7_forward(*inputs, None, batch.blocks, batch.pieces, 0, shape[0], True)[2:]
    scan = partial(kernels.scan, inputs, pairs, batch.pieces, 0)
    return {
        "pairs": partial(kernels.find_pairs, inputs, batch.blocks),
        "scan": partial(scan, False, None, states, y, u, marks),
        "reverse": partial(scan, True, None, None, y, u, marks),
        "sides": partial(kernels_backward.gradients, log_w, [a, r, u, v, marks], [b, k, u, v, marks], batch.blocks),
        "step": partial(kernels_decode.step, inputs, states, batch.sequences, y),
    }
