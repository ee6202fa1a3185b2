"""The inputs on which RoPE's kernels are checked and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import rope_stacked


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield the calls in which `twinpass check` compares the kernels with their twins."""
    tokens = new.size(real=500, small=5)
    kv_heads = new.size(real=8, small=1)
    q_heads = 2 * kv_heads
    head_dim = new.size(real=128, small=32)
    pages = 8
    block_size = 64
    angles = new(tokens, head_dim // 2, std=50, dtype=torch.float32).repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()
    slots = torch.randperm(pages * block_size, device=new.device)[:tokens].int()

    def rope_with_norm(x: Tensor, weight: Tensor, backend: str) -> Tensor:
        return ops.rope(x, cos, sin, weight, eps=1e-6, backend=backend)

    def rope_of_stack(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, backend: str) -> tuple[Tensor, ...]:
        return rope_stacked(qkv, cos, sin, kv_heads, q_weight, k_weight, eps=1e-6, backend=backend)

    def rope_into_empty_cache(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, backend: str) -> tuple[Tensor, ...]:
        cache = qkv.new_zeros(2, pages, kv_heads, block_size, head_dim)
        q = ops.rope_cache(qkv, cos, sin, cache, slots, q_weight=q_weight, k_weight=k_weight, eps=1e-6, backend=backend)
        keys, values = cache
        return q, keys, values

    def partial_gated_rope(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, backend: str) -> tuple[Tensor, ...]:
        return rope_stacked(
            qkv, cos[:, ::4], sin[:, ::4], kv_heads, q_weight, k_weight,
            eps=1e-6, zero_centered=True, gated=True, backend=backend,
        )  # fmt: skip

    yield Case("rope", partial(ops.rope, cos=cos, sin=sin), [new(tokens, q_heads, head_dim)])
    yield Case("rope with its norm", rope_with_norm, [new(tokens, q_heads, head_dim), new(head_dim)])
    qkv = new(tokens, q_heads + 2 * kv_heads, head_dim)
    yield Case("rope_stacked", rope_of_stack, [qkv, new(head_dim), new(head_dim)])
    yield Case("rope_cache", rope_into_empty_cache, [qkv, new(head_dim), new(head_dim)], grad=False)
    weights_across_heads = [new(q_heads * head_dim), new(kv_heads * head_dim)]
    yield Case("rope_stacked with norms across heads", rope_of_stack, [qkv, *weights_across_heads])
    gated_qkv = new(tokens, 2 * q_heads + 2 * kv_heads, head_dim)
    yield Case("rope_stacked, partial and with gates", partial_gated_rope, [gated_qkv, new(head_dim), new(head_dim)])


def launch_at_real_shapes() -> None:
    """Launch every kernel at the shapes of real models, so that a machine without a GPU can compile it."""
    for tokens in (256, 8192):  # which take different numbers of warps
        _launch_rope(tokens)
        _launch_rope_cache(tokens, q_heads=16, kv_heads=8, head_dim=128, block_size=64)  # Qwen3-0.6B
    _launch_rope_cache(1, q_heads=32, kv_heads=8, head_dim=128, block_size=64)  # Qwen3-8B
    _launch_rope_cache(1001, q_heads=28, kv_heads=4, head_dim=128, block_size=16, dtype=torch.float16)  # Qwen2.5-7B
    _launch_rope_cache(1001, q_heads=9, kv_heads=3, head_dim=64, block_size=64, dtype=torch.float32)  # SmolLM2
    _launch_rope_cache(1001, q_heads=8, kv_heads=8, head_dim=32, block_size=256)
    _launch_rope_cache(1001, q_heads=16, kv_heads=2, head_dim=256, block_size=64)

    angles = meta_tensor(1001, 64, dtype=torch.float32)  # Qwen3.5-9B
    weight = meta_tensor(256).requires_grad_()
    qkv = meta_tensor(1001, 40, 256).requires_grad_()
    q, _, _ = rope_stacked(qkv, angles, angles, 4, weight, weight, zero_centered=True, gated=True, backend="triton")
    q.sum().backward()


def launch_at_other_lengths() -> None:
    """Launch every kernel with other numbers of tokens, which must compile nothing new."""
    for tokens in (35, 1001):
        _launch_rope(tokens)
        _launch_rope_cache(tokens, q_heads=16, kv_heads=8, head_dim=128, block_size=64)


def _launch_rope(tokens: int) -> None:
    """Launch the forward and backward pass for the queries of Qwen3-8B, and for its stacked q, k and v."""
    q = meta_tensor(tokens, 32, 128).requires_grad_()
    cos = sin = meta_tensor(tokens, 128, dtype=torch.float32)
    ops.rope(q, cos, sin, weight=meta_tensor(128).requires_grad_(), eps=1e-6, backend="triton").sum().backward()
    qkv = meta_tensor(tokens, 48, 128).requires_grad_()
    q, _, _ = rope_stacked(qkv, cos, sin, 8, meta_tensor(128), meta_tensor(128), eps=1e-6, backend="triton")
    q.sum().backward()


def _launch_rope_cache(
    tokens: int, *, q_heads: int, kv_heads: int, head_dim: int, block_size: int, dtype: torch.dtype = torch.bfloat16
) -> None:
    ops.rope_cache(
        qkv=meta_tensor(tokens, q_heads + 2 * kv_heads, head_dim, dtype=dtype),
        cos=meta_tensor(tokens, head_dim, dtype=torch.float32),
        sin=meta_tensor(tokens, head_dim, dtype=torch.float32),
        cache=meta_tensor(2, 20_000, kv_heads, block_size, head_dim, dtype=dtype),
        slots=meta_tensor(tokens, dtype=torch.int32),
        q_weight=meta_tensor(head_dim),
        k_weight=meta_tensor(head_dim),
        eps=1e-6,
        backend="triton",
    )
