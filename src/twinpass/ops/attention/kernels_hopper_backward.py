"""The launches of packed attention's backward pass on Hopper. Each sum has a fixed order, and none uses atomics."""

import torch
from torch import Tensor

from ..runtime.launch import launch, multiprocessors
from . import sizes
from .batch import PackedBatch
from .kernels import score_factors
from .kernels_backward import write_deltas
from .kernels_hopper_keys_backward import _hopper_keys_backward
from .kernels_hopper_queries_backward import _hopper_queries_backward


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    batch: PackedBatch,
    scale: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of `q[T, q_heads, D]` and of `k` and `v` `[T, kv_heads, D]`, and `delta[T, q_heads]`."""
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    delta = torch.empty_like(lse)
    q_heads, kv_heads, head_dim, _, _, window = batch.geometry
    softmax_scale, cap_scale = score_factors(scale, softcap)
    constants = {"KV_HEADS": kv_heads, "GROUP": q_heads // kv_heads, "D": head_dim, "WINDOW": window}

    if head_dim == sizes.LARGE_HEAD_DIM:  # The next kernel has no room for the output.
        write_deltas(out, grad_output, delta)
    tiles = batch.tables["query_tiles"]
    pieces = len(tiles) * kv_heads
    launch(
        _hopper_queries_backward, (min(pieces, multiprocessors(q.device)),),
        q, k, v, grad_output, lse, delta, out, grad_q, tiles, pieces, softmax_scale,
        **constants, CAP_SCALE=cap_scale, num_warps=4,
    )  # fmt: skip
    tiles = batch.tables["key_tiles"]
    launch(
        _hopper_keys_backward, (len(tiles) * kv_heads,),
        q, k, v, grad_output, lse, delta, grad_k, grad_v, tiles, softmax_scale,
        **constants, CAP_SCALE=cap_scale, num_warps=4,
    )  # fmt: skip
    return grad_q, grad_k, grad_v, delta
