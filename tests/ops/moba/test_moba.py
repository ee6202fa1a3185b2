"""MoBA: the twin against dense attention under a mask, and the kernels against the twin."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import assert_rule, check_op, each_device, error, everywhere, on_gpu
from tests.support.rwkv import masked_attention, moba_inputs
from twinpass import ops


@pytest.mark.parametrize(("size", "past"), [(1, 2), (3, 0), (5, 1), (8, 3), (200, 1)])
def test_the_twin_is_masked_attention(size, past):
    cu_seqlens = [0, 1, 1, 61, 70, 230]
    inputs = [torch.randn(1, 230, 2, 8).double().requires_grad_() for _ in range(3)]
    out = ops.moba(*inputs, chunk_size=size, past_chunks=past, cu_seqlens=cu_seqlens)[0]
    sequences = [[tensor[0, start:end] for tensor in inputs] for start, end in pairwise(cu_seqlens) if start < end]
    expected = torch.cat([masked_attention(q, k, v, size, past) for q, k, v in sequences])
    grad_output = torch.randn_like(out)
    grads = torch.autograd.grad(out, inputs, grad_output)
    expected_grads = torch.autograd.grad(expected, inputs, grad_output)
    assert max(map(error, [out, *grads], [expected, *expected_grads])) < 1e-12


@each_device
def test_enough_past_chunks_is_dense_attention(device):
    q, k, v = torch.randn(3, 2, 37, 2, 16, device=device)
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    dense = F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    for backend in ("torch", "triton"):
        assert error(ops.moba(q, k, v, chunk_size=4, past_chunks=10**9, backend=backend), dense) < 2e-6


@each_device
def test_of_equal_chunks_the_earliest_win(device):
    q, k, v = moba_inputs(72, 1, 16, device)
    k = k[:, :2].repeat(1, 36, 1, 1)
    visible = [0, 1, 2, 3, 70, 71]  # to the last query: the first two chunks, and its current one
    expected = masked_attention(q[0, visible], k[0, visible], v[0, visible], chunk_size=2, past_chunks=2)
    for backend in ("torch", "triton"):
        out = ops.moba(q, k, v, chunk_size=2, past_chunks=2, backend=backend)
        assert error(out[0, -1], expected[-1]) < 2e-6


@everywhere
@pytest.mark.parametrize(("size", "past", "dim", "ends"), [(4, 2, 24, [0, 1, 1, 23, 30]), (64, 1, 64, [0, 200])])
def test_kernels(device, dtype, size, past, dim, ends):
    heads = 2 if size == 4 else 1
    inputs = moba_inputs(ends[-1], heads, dim, device, dtype)
    check_op(partial(ops.moba, chunk_size=size, past_chunks=past, cu_seqlens=ends), inputs)


@on_gpu
@pytest.mark.parametrize(("size", "past", "dim"), [(256, 3, 64), (300, 2, 128), (16, 40, 16)])
def test_kernels_at_length(device, dtype, size, past, dim):
    inputs = moba_inputs(3001, 3, dim, device, dtype)
    check_op(partial(ops.moba, chunk_size=size, past_chunks=past, cu_seqlens=[0, 700, 3001]), inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_65537_tokens(device):
    if device == "cuda":
        chunk_size = 256
        q, k, v = moba_inputs(65537, heads=3, dim=64, device=device, dtype=torch.bfloat16)
    else:
        chunk_size = 128
        q, k, v = moba_inputs(65537, heads=1, dim=8, device=device, dtype=torch.float32)
    out = ops.moba(q, k, v, chunk_size=chunk_size, past_chunks=3)[0, -70:]
    truth = masked_attention(q[0].double(), k[0].double(), v[0].double(), chunk_size, past_chunks=3, last_queries=70)
    assert_rule(out, truth.to(q.dtype), truth, q.dtype)


@everywhere
@pytest.mark.parametrize(("size", "page"), [(4, 8), (8, 3), (64, 64)])
def test_paged_steps_equal_one_pass(device, dtype, size, page):
    """Two sequences, in steps that mix prefill and decode and cross chunk boundaries."""
    if size == 64 and device == "cpu" and dtype == torch.float16:
        pytest.skip("fp32 takes the same path")
    steps = [(3 * size - 2, 1), (1, size + 2), (1, 1), (size + 1, 1)]  # the tokens that each sequence brings
    final_lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    first_rows = [0, final_lengths[0]]
    heads = 2 if size == 4 else 1
    dim = 16
    inputs = [tensor[0] for tensor in moba_inputs(sum(final_lengths), heads, dim, device, dtype)]
    pages_each = final_lengths[0] // page + 1
    pages = torch.randperm(2 * pages_each).view(2, pages_each).tolist()
    means_per_page = (page + size - 1) // size

    def run(q, k, v, backend):
        cache = q.new_full((2, 2 * pages_each, heads, page, dim), torch.nan)
        means_dtype = torch.promote_types(q.dtype, torch.float32)
        means = q.new_full((2 * pages_each, means_per_page, heads, dim), torch.nan, dtype=means_dtype)
        out = torch.empty_like(q)
        lengths = [0, 0]
        for counts in steps:
            rows = []
            for sequence, count in enumerate(counts):
                start = first_rows[sequence] + lengths[sequence]
                rows += range(start, start + count)
                lengths[sequence] += count
            batch = ops.ChunkBatch.build(q, cache, counts, lengths, pages, chunk_size=size, past_chunks=1)
            out[rows] = ops.paged_moba(q[rows], k[rows], v[rows], cache, means, batch, backend=backend)
        return out

    check_op(run, inputs, grad=False)
    doubles = [tensor.double() for tensor in inputs]
    sequences = zip(*(tensor.split(final_lengths) for tensor in doubles), strict=True)
    expected = torch.cat([masked_attention(q, k, v, size, past_chunks=1) for q, k, v in sequences])
    assert error(run(*doubles, backend="torch"), expected) < 1e-12


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    q, k, v = (tensor.requires_grad_() for tensor in moba_inputs(5000, 3, 64, "cuda", torch.bfloat16))

    def gradients():
        out = ops.moba(q, k, v, chunk_size=256, past_chunks=3)
        return torch.autograd.grad(out, (q, k, v), grad_outputs=v)

    assert all(map(torch.equal, gradients(), gradients()))


@each_device
def test_bad_arguments_are_named(device):
    q, k, v = moba_inputs(600, 1, 16, device)
    for size, past, message in [
        (0, 1, "chunk_size"),
        (2.0, 1, "chunk_size"),
        (2, -1, "past_chunks"),
        (1, 300, "256 past"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.moba(q, k, v, chunk_size=size, past_chunks=past, backend="triton")
    with pytest.raises(ValueError, match="v must have shape"):
        ops.moba(q, k, v[:, :5], chunk_size=2, past_chunks=1)
