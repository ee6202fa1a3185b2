"""Causal attention against cuDNN's."""

from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from typer import Option

from twinpass import ops

from .report import MarkdownTable, print_machine, require_gpu
from .timing import assert_agrees, forward_and_backward_steps, milliseconds


def attention(
    tokens: Annotated[int, Option(min=1, help="The length of the one sequence.")] = 16_384,
    q_heads: Annotated[int, Option(min=1, help="The number of query heads.")] = 32,
    kv_heads: Annotated[int, Option(min=1, help="The number of key and value heads.")] = 8,
    head_dim: Annotated[int, Option(min=1, help="The size of a head.")] = 128,
) -> None:
    """Measure `ops.causal_attention` against cuDNN, by default with the heads of Qwen3-8B."""
    require_gpu()
    print_machine()
    torch.manual_seed(0)
    qkv = [
        torch.randn(1, tokens, heads, head_dim, device="cuda", dtype=torch.bfloat16)
        for heads in (q_heads, kv_heads, kv_heads)
    ]
    table = MarkdownTable(f"{tokens:,} tokens", "twinpass", "cuDNN", "Our speed")

    def add_row(passes: str, our_ms: float, cudnn_ms: float) -> None:
        table.add_row(passes, f"{our_ms:.2f} ms", f"{cudnn_ms:.2f} ms", f"{cudnn_ms / our_ms:.2f}x")

    add_row("forward", milliseconds(partial(ops.causal_attention, *qkv)), milliseconds(partial(cudnn_attention, *qkv)))
    our_step, cudnn_step = forward_and_backward_steps(qkv, [ops.causal_attention, cudnn_attention])
    add_row("forward and backward", milliseconds(our_step), milliseconds(cudnn_step))
    for ours, peers in zip(our_step(), cudnn_step(), strict=True):
        assert_agrees(ours, peers, tolerance=0.03)


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend causally with cuDNN. q and the result are `[B, T, q_heads, D]`, and k and v `[B, T, kv_heads, D]`."""
    is_grouped = k.shape[2] != q.shape[2]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        output = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=is_grouped
        )
    return output.transpose(1, 2)
