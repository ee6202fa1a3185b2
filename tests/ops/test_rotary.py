import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.rule import check_op, everywhere, on_gpu
from twinpass import ops


def tables(tokens, dim, device="cpu"):
    angles = (100 * torch.rand(tokens, dim // 2, device=device)).repeat(1, 2)
    return angles.cos(), angles.sin()


@everywhere
@pytest.mark.parametrize(("heads", "dim"), [(1, 32), (9, 80), (16, 256)])
def test_rope(device, dtype, heads, dim):
    cos, sin = tables(5, dim, device)
    x = torch.randn(5, heads, dim, device=device, dtype=dtype)
    check_op(lambda x, backend: ops.rope(x, cos, sin, backend=backend), [x])


@everywhere
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("q_heads", "kv_heads", "dim", "block"), [(9, 3, 64, 16), (16, 8, 128, 64), (10, 10, 80, 5)])
def test_rope_cache(device, dtype, norm, q_heads, kv_heads, dim, block):
    cos, sin = tables(7, dim, device)
    slots = torch.randperm(3 * block, device=device)[:7].int()
    qkv = torch.randn(7, q_heads + 2 * kv_heads, dim, device=device, dtype=dtype)
    weights = [torch.randn(dim, device=device, dtype=dtype) if norm else None for _ in range(2)]

    def op(qkv, q_weight, k_weight, backend):
        cache = qkv.new_zeros(2, 3, kv_heads, block, dim)
        q = ops.rope_cache(qkv, cos, sin, cache, slots, q_weight, k_weight, 0.1, backend=backend)
        return q, cache[0], cache[1]

    check_op(op, [qkv, *weights], grad=False)


def test_twin_against_transformers_and_finite_differences():
    x = torch.randn(3, 2, 8, dtype=torch.float64, requires_grad=True)
    cos, sin = tables(3, 8)
    torch.testing.assert_close(ops.rope(x, cos, sin), apply_rotary_pos_emb(x, x, cos, sin)[0])
    assert torch.autograd.gradcheck(lambda x: ops.rope(x, cos, sin), [x])


@on_gpu
@pytest.mark.parametrize("dim", [32, 80, 128])
def test_the_fused_norm_has_the_same_bits_with_and_without_the_cache(device, dtype, dim):
    qkv, weight = torch.randn(5000, 14, dim, device=device, dtype=dtype), torch.randn(dim, device=device, dtype=dtype)
    angles, slots = torch.randn(5000, dim, device=device), torch.arange(5000, device=device, dtype=torch.int32)
    rope, cache = (angles.cos(), angles.sin()), qkv.new_empty(2, 100, 2, 50, dim)
    q = ops.rope_cache(qkv, *rope, cache, slots, weight, weight, 1e-6)
    assert torch.equal(q, ops.rope(qkv[:, :10], *rope, weight, 1e-6))
    assert torch.equal(cache[0].transpose(1, 2).flatten(0, 1), ops.rope(qkv[:, 10:12], *rope, weight, 1e-6))
