"""RoPE's kernels against their twins and each other, and the twin against transformers."""

from functools import partial

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.rule import check_op, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.rotary import kernels_backward, rope_stacked


def random_cos_and_sin(tokens, dim, device="cpu"):
    angles = (100 * torch.rand(tokens, dim // 2, device=device)).repeat(1, 2)
    return angles.cos(), angles.sin()


@everywhere
@pytest.mark.parametrize(("heads", "dim"), [(1, 32), (9, 80), (16, 256)])
def test_rope(device, dtype, heads, dim):
    cos, sin = random_cos_and_sin(5, dim, device)
    x = torch.randn(5, heads, dim, device=device, dtype=dtype)
    check_op(partial(ops.rope, cos=cos, sin=sin), [x])


@everywhere
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("q_heads", "kv_heads", "dim", "block"), [(9, 3, 64, 16), (16, 8, 128, 64), (10, 10, 80, 5)])
def test_rope_cache(device, dtype, norm, q_heads, kv_heads, dim, block):
    tokens = 7
    pages = 3
    cos, sin = random_cos_and_sin(tokens, dim, device)
    slots = torch.randperm(pages * block, device=device)[:tokens].int()
    qkv = torch.randn(tokens, q_heads + 2 * kv_heads, dim, device=device, dtype=dtype)
    q_weight = torch.randn(dim, device=device, dtype=dtype) if norm else None
    k_weight = torch.randn(dim, device=device, dtype=dtype) if norm else None

    def rope_into_empty_cache(qkv, q_weight, k_weight, backend):
        cache = qkv.new_zeros(2, pages, kv_heads, block, dim)
        q = ops.rope_cache(qkv, cos, sin, cache, slots, q_weight, k_weight, eps=0.1, backend=backend)
        return q, cache[0], cache[1]

    check_op(rope_into_empty_cache, [qkv, q_weight, k_weight], grad=False)


@everywhere
@pytest.mark.parametrize("norm", [False, True])
def test_rope_stacked(device, dtype, norm, monkeypatch):
    monkeypatch.setattr(kernels_backward, "MAX_SUMMING_PROGRAMS", 2)  # so that one program takes two tokens
    cos, sin = random_cos_and_sin(3, 80, device)
    qkv = torch.randn(3, 9 + 2 * 3, 80, device=device, dtype=dtype)
    q_weight, k_weight = torch.randn(2, 80, device=device, dtype=dtype) if norm else (None, None)

    def rotate(qkv, q_weight, k_weight, backend):
        return rope_stacked(qkv, cos, sin, 3, q_weight, k_weight, eps=0.1, backend=backend)

    check_op(rotate, [qkv, q_weight, k_weight])


def test_twin_against_transformers_and_finite_differences():
    x = torch.randn(3, 2, 8, dtype=torch.float64, requires_grad=True)
    cos, sin = random_cos_and_sin(3, 8)
    expected, _ = apply_rotary_pos_emb(x, x, cos, sin)
    torch.testing.assert_close(ops.rope(x, cos, sin), expected)
    assert torch.autograd.gradcheck(partial(ops.rope, cos=cos, sin=sin), [x])


@on_gpu
@pytest.mark.parametrize("dim", [32, 80, 128])
def test_the_fused_norm_has_the_same_bits_with_and_without_the_cache(device, dtype, dim):
    qkv = torch.randn(5000, 14, dim, device=device, dtype=dtype)
    q, k, _ = qkv.split([10, 2, 2], 1)
    weight = torch.randn(dim, device=device, dtype=dtype)
    angles = torch.randn(5000, dim, device=device)
    cos, sin = angles.cos(), angles.sin()
    slots = torch.arange(5000, device=device, dtype=torch.int32)
    cache = qkv.new_empty(2, 100, 2, 50, dim)
    rotated_q = ops.rope_cache(qkv, cos, sin, cache, slots, q_weight=weight, k_weight=weight, eps=1e-6)
    cached_k = cache[0].transpose(1, 2).flatten(0, 1)
    assert torch.equal(rotated_q, ops.rope(q, cos, sin, weight, eps=1e-6))
    assert torch.equal(cached_k, ops.rope(k, cos, sin, weight, eps=1e-6))
    stacked_q, stacked_k, _ = rope_stacked(qkv, cos, sin, 2, weight, weight, eps=1e-6)
    assert torch.equal(stacked_q, rotated_q)
    assert torch.equal(stacked_k, cached_k)
