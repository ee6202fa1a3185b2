"""MoBA on the exact back end, where a query has the same bits in training, in any prefill and in decoding."""

from itertools import accumulate

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.interpreter import dot_in_order
from tests.support.rule import CPU, GPU, error
from tests.support.rwkv import masked_attention, moba_inputs
from twinpass import ops


@pytest.fixture(autouse=True)
def _sums_in_order(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)


def served(q, k, v, steps, size, past, page):
    """Return attention for one sequence `[T, H, D]` that comes in steps of these sizes, into pages full of NaN."""
    tokens, heads, dim = q.shape
    pages = torch.randperm(tokens // page + 1).tolist()
    cache = q.new_full((2, len(pages), heads, page, dim), torch.nan)
    means = q.new_full((len(pages), -(-page // size), heads, dim), torch.nan, dtype=torch.float32)
    outputs = []
    for count, length in zip(steps, accumulate(steps), strict=True):
        new = [tensor[length - count : length] for tensor in (q, k, v)]
        options = {"chunk_size": size, "past_chunks": past, "exact": True}
        batch = ops.ChunkBatch.build(new[0], cache, [count], [length], [pages], **options)
        outputs.append(ops.paged_moba(*new, cache, means, batch, backend="exact"))
    return torch.cat(outputs)


@pytest.mark.parametrize(("device", "dtype"), [CPU[1], *GPU])
def test_steps_of_any_size_have_the_bits_of_training(device, dtype):
    size, page, heads, dim = (128, 48, 3, 64) if device == "cuda" else (4, 3, 1, 16)
    steps = [1, size, 1, 2 * size - 3, 1, 1, size + 1, 1]
    tokens = sum(steps)
    q, k, _ = moba_inputs(tokens, heads, dim, device, dtype)
    inputs = [tensor.requires_grad_() for tensor in (q, k, torch.randn_like(q))]
    trained = ops.moba(*inputs, chunk_size=size, past_chunks=2, backend="exact")[0].detach()
    q, k, v = (tensor.detach()[0] for tensor in inputs)
    assert torch.equal(served(q, k, v, steps, size, past=2, page=page), trained)
    assert error(trained, masked_attention(q.double(), k.double(), v.double(), size, 2)) < 4 * torch.finfo(dtype).eps

    # By default, sequences this short would be dense attention, which sums in another order.
    for length in (size, 2 * size):
        short = (tensor[None, :length] for tensor in (q, k, v))
        assert torch.equal(ops.moba(*short, chunk_size=size, past_chunks=2, backend="exact")[0], trained[:length])
