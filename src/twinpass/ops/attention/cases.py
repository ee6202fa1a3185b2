"""The inputs on which the attention kernels are checked and compiled. `runtime/cases.py` describes these functions."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import causal_attention, gate_output, packed_causal_attention, paged_attention, partial_attention
from .batch import AttentionShape, PagedBatch, Partial, WindowBatch, plan

_QWEN3_0_6B = AttentionShape(q_heads=16, kv_heads=8, dim=128, block_size=64, dtype=torch.bfloat16)


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield prefill and decode over shuffled pages, attention in two parts, and packed sequences with gradients."""
    kv_heads = new.size(8, 1)
    q_heads = 2 * kv_heads
    head_dim = new.size(128, 32)
    block_size = 64

    lengths = [new.size(4000, 600), 17, 131]
    page_counts = [ceil_div(length, block_size) for length in lengths]
    for phase, counts in (("prefill", [lengths[0] // 8, 17, 70]), ("decode", [1, 1, 1])):
        pages = [sequence_pages.tolist() for sequence_pages in torch.randperm(sum(page_counts)).split(page_counts)]
        q = new(sum(counts), q_heads, head_dim, std=2)
        cache = new(2, sum(page_counts), kv_heads, block_size, head_dim)
        attend = partial(_attend_to_pages, counts=counts, lengths=lengths, pages=pages)
        yield Case(f"paged_attention, {phase}", attend, [q, cache], grad=False)

    q = new(18, q_heads, head_dim, std=2)
    cache = new(2, 3, kv_heads, block_size, head_dim)
    yield Case("partial_attention", _attend_in_two_parts, [q, cache], grad=False)

    cu_seqlens = [0, 17, new.size(900, 90)]
    qkv = [new(1, cu_seqlens[-1], heads, head_dim) for heads in (q_heads, kv_heads, kv_heads)]
    yield Case("causal_attention", partial(causal_attention, cu_seqlens=cu_seqlens), qkv)

    def attend_after_a_prompt(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
        return packed_causal_attention(q, k, v, (17, cu_seqlens[-1] - 17), None, backend, query_counts=(17, 40))

    q, k, v = (x[0] for x in qkv)
    yield Case("causal_attention after a shared prompt", attend_after_a_prompt, [q[:57], k, v])

    options: dict[str, Any] = {"window": new.size(100, 30), "softcap": 5.0}
    sinks = new(q_heads)
    counts = [70, 1, 1]
    q = new(sum(counts), q_heads, head_dim, std=2)
    cache = new(2, sum(page_counts), kv_heads, block_size, head_dim)
    attend = partial(_attend_to_pages, counts=counts, lengths=lengths, pages=pages, **options)
    yield Case("paged_attention with a window, a cap and sinks", attend, [q, cache, sinks], grad=False)

    def attend_with_options(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
        return causal_attention(q, k, v, cu_seqlens=cu_seqlens, sinks=sinks, **options, backend=backend)

    qkv = [new(1, cu_seqlens[-1], heads, new.size(256, 32)) for heads in (q_heads, kv_heads, kv_heads)]
    yield Case("causal_attention with a window, a cap and sinks", attend_with_options, qkv)
    yield Case("gate_output", gate_output, [new(5, q_heads, head_dim), new(5, q_heads, head_dim)])


def _attend_to_pages(
    q: Tensor,
    cache: Tensor,
    sinks: Tensor | None = None,
    *,
    counts: list[int],
    lengths: list[int],
    pages: list[list[int]],
    window: int | None = None,
    softcap: float | None = None,
    backend: str,
) -> Sequence[Tensor]:
    """Return each sequence's attention apart, so that a long sequence cannot hide a short one's error."""
    batch = PagedBatch.build(q, cache, counts, lengths, pages, window=window)
    return paged_attention(q, cache, batch, softcap=softcap, sinks=sinks, backend=backend).split(counts)


def _attend_in_two_parts(q: Tensor, cache: Tensor, backend: str) -> Tensor:
    """Attend 17 queries to keys that arrive in two calls, and one more query to keys that arrive in the first."""
    # A window is (row, count, position, keys, pages).
    first_windows = [(0, 17, 100, 64, [2]), (17, 1, 30, 31, [0])]
    second_windows = [(0, 17, 36, 53, [1])]
    so_far = Partial.blank(q)
    for windows in (first_windows, second_windows):
        partial_attention(q, cache, WindowBatch.build(q, cache, windows), so_far, backend=backend)
    return so_far.out.to(q.dtype)


def launch_at_real_shapes() -> None:
    """Launch the kernels at the shapes of real models, and at the smallest and largest head size."""
    prefill_and_decode = [1000, 1]
    _launch_paged(_QWEN3_0_6B, prefill_and_decode)
    _launch_paged(_QWEN3_0_6B._replace(q_heads=32), counts=[1])  # Qwen3-8B
    for geometry in (
        AttentionShape(q_heads=28, kv_heads=4, dim=128, block_size=16, dtype=torch.float16),  # Qwen2.5-7B
        AttentionShape(q_heads=9, kv_heads=3, dim=64, block_size=64, dtype=torch.float32),  # SmolLM2
        AttentionShape(q_heads=8, kv_heads=8, dim=32, block_size=256, dtype=torch.bfloat16),
        AttentionShape(q_heads=16, kv_heads=2, dim=256, block_size=64, dtype=torch.bfloat16),
    ):
        _launch_paged(geometry, prefill_and_decode)
    gpt_oss = AttentionShape(q_heads=64, kv_heads=8, dim=64, block_size=64, dtype=torch.bfloat16, window=128)
    _launch_paged(gpt_oss, prefill_and_decode, sinks=meta_tensor(64))

    for head_dim in (128, 96, 80):  # The Hopper kernels take the first two, and the plain ones the last.
        q = meta_tensor(1, 8192, 32, head_dim).requires_grad_()
        kv = meta_tensor(1, 8192, 8, head_dim).requires_grad_()
        causal_attention(q, kv, kv, cu_seqlens=[0, 5, 8192], backend="triton").sum().backward()
    q = meta_tensor(1, 8192, 16, 256).requires_grad_()  # Gemma 2 9B
    kv = meta_tensor(1, 8192, 8, 256).requires_grad_()
    causal_attention(q, kv, kv, window=4096, softcap=50.0, backend="triton").sum().backward()
    gate = meta_tensor(8192, 40, 256).requires_grad_()[:, 1:32:2]  # Qwen3.5-9B
    gate_output(q[0], gate, backend="triton").sum().backward()


def launch_at_other_lengths() -> None:
    """Launch the kernels on other counts of queries."""
    _launch_paged(_QWEN3_0_6B, counts=[1, 17, 1, 16])


def _launch_paged(geometry: AttentionShape, counts: list[int], sinks: Tensor | None = None) -> None:
    """Launch paged attention on sequences with these counts of queries, and partial attention if the first prefills."""
    tokens = sum(counts)
    q = meta_tensor(tokens, geometry.q_heads, geometry.dim, dtype=geometry.dtype)
    cache = meta_tensor(2, 20_000, geometry.kv_heads, geometry.block_size, geometry.dim, dtype=geometry.dtype)
    count_array = np.array(counts)
    lengths = count_array + 2000
    tiles, parts, merges = (
        meta_tensor(*table.shape, dtype=torch.int32) for table in plan(geometry, count_array, lengths)
    )
    batch = PagedBatch(geometry, count_array, lengths, tiles, parts, merges, pages=meta_tensor(5000, dtype=torch.int32))
    paged_attention(q, cache, batch, sinks=sinks, backend="triton")
    if counts[0] > 1 and geometry.window is None:
        windows = WindowBatch.build(q, cache, [(0, tokens, 5000, 4000, list(range(4000)))])
        partial_attention(q, cache, windows, Partial.blank(q), backend="triton")
