"""flash-linear-attention's MoBA, which is the sparse peer of ours.

It calls the varlen kernels of the flash-attn package. Where that is not installed, it is given the FlashAttention-2
kernels that are built into torch. Those have no public call that takes a log-sum-exp for the backward pass, so this
module calls their ATen ops. They ignore fla's request for a deterministic backward pass, which favours the peer.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def fla_moba(q: Tensor, k: Tensor, v: Tensor, *, chunk_size: int, past_chunks: int) -> Tensor:
    """Compute `ops.moba` with fla, for one sequence `[1, T, H, N]` that is longer than a chunk."""
    tokens = q.shape[1]
    cu_seqlens = _cu_seqlens(tokens, q.device)
    topk = past_chunks + 1  # fla counts the query's own chunk
    return _parallel_moba()(q, k, v, cu_seqlens, max_seqlen=tokens, chunk_size=chunk_size, topk=topk)


@cache
def _cu_seqlens(tokens: int, device: torch.device) -> Tensor:
    """Return the same tensor on every call, because fla keeps its chunk tables for as long as it sees that one."""
    return torch.tensor([0, tokens], dtype=torch.int32, device=device)


@cache
def _parallel_moba() -> Callable[..., Tensor]:
    """Import fla's `parallel_moba`, and give it torch's kernels if it found no flash-attn."""
    from fla.ops.moba import parallel

    if parallel.flash_attn_varlen_func is None:
        parallel.flash_attn_varlen_func = _refuse_dense_attention
        parallel._flash_attn_varlen_forward = _varlen_forward
        parallel._flash_attn_varlen_backward = _varlen_backward
    return parallel.parallel_moba


def _refuse_dense_attention(*args: Any, **kwargs: Any) -> Tensor:
    raise ValueError("fla's MoBA has no chunk to choose, and would run dense attention; use a longer sequence")


def _varlen_forward(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """Attend within packed sequences `[T, H, N]`. Return the output and the log-sum-exp `[H, T]`."""
    output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
        query=q,
        key=k,
        value=v,
        cum_seq_q=cu_seqlens_q,
        cum_seq_k=cu_seqlens_k,
        max_q=max_seqlen_q,
        max_k=max_seqlen_k,
        dropout_p=dropout_p,
        is_causal=causal,
        return_debug_mask=False,
        scale=softmax_scale,
    )
    return output, log_sum_exp


def _varlen_backward(
    *,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    dropout_p: float,
    **ignored: Any,
) -> None:
    """Fill dq, dk and dv, given the output and the log-sum-exp of the whole softmax that these keys are a part of."""
    gradients = torch.ops.aten._flash_attention_backward(
        grad_out=dout,
        query=q,
        key=k,
        value=v,
        out=out,
        logsumexp=softmax_lse,
        cum_seq_q=cu_seqlens_q,
        cum_seq_k=cu_seqlens_k,
        max_q=max_seqlen_q,
        max_k=max_seqlen_k,
        dropout_p=dropout_p,
        is_causal=causal,
        rng_state=torch.empty(2, dtype=torch.uint64, device=q.device),  # Only dropout reads it.
        unused=torch.empty(0, device=q.device),
        scale=softmax_scale,
    )
    for target, gradient in zip((dq, dk, dv), gradients, strict=True):
        target.set_(gradient)  # This takes over the storage. A copy would be charged to the peer.
