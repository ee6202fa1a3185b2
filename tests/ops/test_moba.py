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
    ends, inputs = [0, 1, 1, 61, 70, 230], [torch.randn(1, 230, 2, 8).double().requires_grad_() for _ in range(3)]
    ours = ops.moba(*inputs, chunk_size=size, past_chunks=past, cu_seqlens=ends)[0]
    parts = [[x[0, start:end] for x in inputs] for start, end in pairwise(ends) if start < end]
    theirs, cotangent = torch.cat([masked_attention(*part, size, past) for part in parts]), torch.randn_like(ours)
    ours, theirs = ([y, *torch.autograd.grad(y, inputs, cotangent)] for y in (ours, theirs))
    assert max(map(error, ours, theirs)) < 1e-12


@each_device
def test_enough_past_chunks_is_dense_attention(device):
    q, k, v = torch.randn(3, 2, 37, 2, 16, device=device)
    dense = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)
    for backend in ("torch", "triton"):
        assert error(ops.moba(q, k, v, chunk_size=4, past_chunks=10**9, backend=backend), dense) < 2e-6


@each_device
def test_of_equal_chunks_the_earliest_win(device):
    q, k, v = moba_inputs(72, 1, 16, device)
    k = k[:, :2].repeat(1, 36, 1, 1)
    for backend in ("torch", "triton"):
        y = ops.moba(q, k, v, chunk_size=2, past_chunks=2, backend=backend)
        assert error(y[0, -1], masked_attention(*(x[0, [0, 1, 2, 3, 70, 71]] for x in (q, k, v)), 2, 2)[-1]) < 2e-6


@everywhere
@pytest.mark.parametrize(("size", "past", "dim", "ends"), [(4, 2, 24, [0, 1, 1, 23, 30]), (64, 1, 64, [0, 200])])
def test_kernels(device, dtype, size, past, dim, ends):
    inputs = moba_inputs(ends[-1], 1 + (size == 4), dim, device, dtype)
    check_op(partial(ops.moba, chunk_size=size, past_chunks=past, cu_seqlens=ends), inputs)


@on_gpu
@pytest.mark.parametrize(("size", "past", "dim"), [(256, 3, 64), (300, 2, 128), (16, 40, 16)])
def test_kernels_at_length(device, dtype, size, past, dim):
    inputs = moba_inputs(3001, 3, dim, device, dtype)
    check_op(partial(ops.moba, chunk_size=size, past_chunks=past, cu_seqlens=[0, 700, 3001]), inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_65537_tokens(device):
    dtype, size = (torch.bfloat16, 256) if device == "cuda" else (torch.float32, 128)
    inputs = moba_inputs(65537, 3 if device == "cuda" else 1, 64 if device == "cuda" else 8, device, dtype)
    y = ops.moba(*inputs, chunk_size=size, past_chunks=3)[0, -70:]
    truth = masked_attention(*(x[0].double() for x in inputs), size, 3, 70)
    assert_rule(y, truth.to(dtype), truth, dtype)


@everywhere
@pytest.mark.parametrize(("size", "page"), [(4, 8), (8, 3), (64, 64)])
def test_paged_steps_equal_one_pass(device, dtype, size, page):
    """Two sequences, in steps that mix prefill and decode and cross chunk boundaries."""
    if size == 64 and device == "cpu" and dtype == torch.float16:
        pytest.skip("fp32 takes the same path")
    steps = [(3 * size - 2, 1), (1, size + 2), (1, 1), (size + 1, 1)]
    inputs = [x[0] for x in moba_inputs(sum(map(sum, steps)), 1 + (size == 4), 16, device, dtype)]
    totals = [sum(counts) for counts in zip(*steps, strict=True)]
    most = totals[0] // page + 1
    pages = [own.tolist() for own in torch.randperm(2 * most).split(most)]

    def run(*x, backend):
        cache = x[0].new_full((2, 2 * most, x[0].shape[1], page, 16), torch.nan)
        means = x[0].new_full(
            (2 * most, -(-page // size), *x[0].shape[1:]),
            torch.nan,
            dtype=torch.promote_types(x[0].dtype, torch.float32),
        )
        y, lengths = torch.empty_like(x[0]), [0, 0]
        for counts in steps:
            rows = [s * totals[0] + lengths[s] + i for s in range(2) for i in range(counts[s])]
            lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
            batch = ops.ChunkBatch.build(x[0], cache, counts, lengths, pages, chunk_size=size, past_chunks=1)
            y[rows] = ops.paged_moba(*(own[rows] for own in x), cache, means, batch, backend=backend)
        return y

    check_op(run, inputs, False)
    wide = [x.double() for x in inputs]
    whole = [masked_attention(*parts, size, 1) for parts in zip(*(x.split(totals) for x in wide), strict=True)]
    assert error(run(*wide, backend="torch"), torch.cat(whole)) < 1e-12


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    inputs = [x.requires_grad_() for x in moba_inputs(5000, 3, 64, "cuda", torch.bfloat16)]
    runs = [torch.autograd.grad(ops.moba(*inputs, chunk_size=256, past_chunks=3), inputs, inputs[2]) for _ in range(2)]
    assert all(map(torch.equal, *runs))


@each_device
def test_bad_arguments_are_named(device):
    inputs = moba_inputs(600, 1, 16, device)
    for size, past, message in [
        (0, 1, "chunk_size"),
        (2.0, 1, "chunk_size"),
        (2, -1, "past_chunks"),
        (1, 300, "256 past"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.moba(*inputs, chunk_size=size, past_chunks=past, backend="triton")
    with pytest.raises(ValueError, match="v must have shape"):
        ops.moba(*inputs[:2], inputs[2][:, :5], chunk_size=2, past_chunks=1)
