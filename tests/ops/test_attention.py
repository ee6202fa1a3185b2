from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.rule import check_op, error, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.attention import sizes
from twinpass.ops.attention.batch import AttentionShape, plan, plan_size


def paged(counts, lengths, q_heads, kv_heads, dim, block, device, dtype):
    """Random queries and a cache in shuffled pages, with NaN in every slot that no token owns."""
    needed = [-(-length // block) for length in lengths]
    pages = [own.tolist() for own in torch.randperm(sum(needed) + 2)[2:].split(needed)]
    cache = torch.full((2, sum(needed) + 2, kv_heads, block, dim), torch.nan, device=device, dtype=dtype)
    flat = [torch.randn(length, 2, kv_heads, dim, device=device, dtype=dtype) for length in lengths]
    for own, kv in zip(pages, flat, strict=True):
        position = torch.arange(len(kv))
        cache[:, torch.tensor(own)[position // block], :, position % block] = kv
    return 2 * torch.randn(sum(counts), q_heads, dim, device=device, dtype=dtype), cache, pages, flat


def check(counts, lengths, *shape):
    q, cache, pages, _ = paged(counts, lengths, *shape)

    def op(q, cache, backend):
        out = ops.paged_attention(q, cache, ops.PagedBatch.build(q, cache, counts, lengths, pages), backend=backend)
        return out.split(counts)  # each sequence meets the rule on its own

    check_op(op, [q, cache], grad=False)


SHAPES = [(2, 2, 32, 16), (6, 2, 64, 64), (7, 1, 80, 5), (4, 2, 128, 128), (2, 1, 256, 64), (20, 1, 32, 1)]


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_chunks_and_decode_in_one_batch(device, dtype, shape):
    check([70, 1, 9, 1, 1, 2], [70, 131, 140, 1, 64, 128], *shape, device, dtype)


@everywhere
@pytest.mark.parametrize("programs", [1, 6])
def test_decode_over_several_tiles(device, dtype, programs, monkeypatch):
    monkeypatch.setattr(sizes, "decode_programs", lambda: programs)
    check([1, 1, 1], [450, 3, 129], 4, 2, 32, 64, device, dtype)


@on_gpu
@pytest.mark.parametrize("shape", [(16, 8, 128, 64), (28, 4, 128, 16), (9, 3, 64, 256), (32, 8, 128, 64)])
def test_real_shapes(device, dtype, shape):
    check([1500, 700, 1, 1], [1500, 5000, 20_000, 2], *shape, device, dtype)
    check([1], [3000], *shape, device, dtype)
    check([1] * 200, torch.randint(1, 2000, (200,)).tolist(), *shape, device, dtype)


@on_gpu
def test_bits_do_not_depend_on_chunking(device, dtype):
    q, cache, pages, _ = paged([900], [900], 16, 8, 128, 64, device, dtype)
    whole = ops.paged_attention(q, cache, ops.PagedBatch.build(q, cache, [900], [900], pages))
    for start, end in [(0, 13), (13, 777), (777, 900)]:
        batch = ops.PagedBatch.build(q, cache, [end - start], [end], pages)
        assert torch.equal(ops.paged_attention(q[start:end], cache, batch), whole[start:end])


@pytest.mark.gpu
def test_pages_past_2_to_the_31():
    cache = torch.empty(2, 33_000, 8, 64, 128, device="cuda", dtype=torch.bfloat16)
    qkv, angles = torch.randn(100, 32, 128, device="cuda", dtype=torch.bfloat16), torch.zeros(100, 128, device="cuda")
    results = []
    for first in (0, 32_998):
        slots = torch.arange(100, device="cuda", dtype=torch.int32) + first * 64
        q = ops.rope_cache(qkv, angles.cos(), angles.sin(), cache, slots)
        batch = ops.PagedBatch.build(q, cache, [99, 1], [99, 100], [[first, first + 1]] * 2)
        results.append(ops.paged_attention(q, cache, batch))
    assert torch.equal(*results)


def test_twin_against_the_formula():
    counts, lengths = [5, 1, 1, 3], [5, 9, 14, 11]
    q, cache, pages, flat = paged(counts, lengths, 6, 2, 8, 4, "cpu", torch.float64)
    out = ops.paged_attention(q, cache, ops.PagedBatch.build(q, cache, counts, lengths, pages), 0.3)
    for own_q, own_out, kv in zip(q.split(counts), out.split(counts), flat, strict=True):
        k, v = kv.repeat_interleave(3, 2).unbind(1)
        for back in range(1, len(own_q) + 1):
            seen = len(kv) - back + 1
            weights = (0.3 * (own_q[-back] * k[:seen]).sum(2)).softmax(0)
            assert error(own_out[-back], (weights[:, :, None] * v[:seen]).sum(0)) < 1e-12


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from([1, 1, 1, 2, 300]), st.integers(0, 40_000)), min_size=1, max_size=70),
    st.sampled_from([1, 3, 8, 40]),
)
def test_a_plan_covers_every_key_once_and_fits_its_bound(sequences, kv_heads):
    counts, past = np.array(sequences).T
    geometry, lengths = AttentionShape(3 * kv_heads, kv_heads, 128, 16, torch.bfloat16), counts + past
    tiles, parts, merges = plan(geometry, counts, lengths)
    assert tiles.size + parts.size + merges.size <= plan_size(geometry, counts.sum(), len(counts))
    for row, count, length in zip(counts.cumsum() - counts, counts, lengths, strict=True):
        spans = sorted(parts[(parts[:, 0] == row) & (parts[:, 3] > 0), 2:4].tolist())
        if count == 1:
            assert [0] + [end for _, end in spans] == [start for start, _ in spans] + [length]
            assert len(spans) <= sizes.MAX_PARTS
            assert merges[merges[:, 0] == row, 2].sum() == (len(spans) if len(spans) > 1 else 0)
        else:
            assert sorted(tiles[tiles[:, 0] == row, 4]) == list(range(0, 3 * count, sizes.prefill(128, 2).rows))


def packed(ends, q_heads, kv_heads, dim, device, dtype):
    return [torch.randn(1, ends[-1], heads, dim, device=device, dtype=dtype) for heads in (q_heads, kv_heads, kv_heads)]


@everywhere
@pytest.mark.parametrize("shape", [(2, 2, 16), (3, 1, 80), (2, 1, 256)])
def test_packed_sequences_and_their_gradients(device, dtype, shape):
    ends = [0, 1, 1, 71, 90] if device == "cpu" else [0, 1, 1, 300, 321]
    op = partial(ops.causal_attention, cu_seqlens=ends, scale=0.7 * shape[2] ** -0.5)
    check_op(op, packed(ends, *shape, device, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 8, 128), (9, 3, 64)])
def test_packed_gradients_are_right_and_repeat_at_real_shapes(shape):
    ends = [0, 2048, 2100, 4097]
    op, qkv = partial(ops.causal_attention, cu_seqlens=ends), packed(ends, *shape, "cuda", torch.bfloat16)
    check_op(op, qkv)
    qkv, cotangent = [x.requires_grad_() for x in qkv], torch.randn_like(qkv[0])
    assert all(map(torch.equal, *(torch.autograd.grad(op(*qkv), qkv, cotangent) for _ in range(2))))


@on_gpu
@pytest.mark.parametrize("shape", [(16, 8, 128, 64), (9, 3, 64, 16)])
def test_exact_decoding_has_the_bits_of_packed_attention(device, dtype, shape):
    q, cache, pages, (kv,) = paged([900], [900], *shape, device, dtype)
    whole, lengths = ops.causal_attention(q[None], kv[None, :, 0], kv[None, :, 1])[0], list(range(1, 901))
    batch = ops.PagedBatch.build(q, cache, [1] * 900, lengths, pages * 900, exact=True)
    assert torch.equal(ops.paged_attention(q, cache, batch, backend="exact"), whole)
    with pytest.raises(ValueError, match="exact=True"):
        ops.paged_attention(q, cache, ops.PagedBatch.build(q, cache, [1] * 900, lengths, pages * 900), backend="exact")


def in_windows(counts, lengths, pages, span, q, cache, backend):
    """Each call brings the next `span` pages of every sequence, last ones first."""
    so_far, block = ops.Partial.blank(q), cache.shape[3]
    for at in reversed(range(0, max(map(len, pages)), span)):
        windows = []
        for row, count, length, own in zip(np.cumsum([0, *counts]).tolist(), counts, lengths, pages, strict=False):
            early, keys = max(at * block - (length - count), 0), min(length - at * block, span * block)
            if keys > 0:
                position = length - count + early - at * block
                windows.append((row + early, count - early, position, keys, own[at : at + span]))
        ops.partial_attention(q, cache, ops.WindowBatch.build(q, cache, windows), so_far, backend=backend)
    return so_far.out.to(q.dtype).split(counts)


@everywhere
@pytest.mark.parametrize(("shape", "span"), [((6, 2, 64, 64), 1), ((7, 1, 80, 5), 15), ((1, 1, 32, 16), 3)])
def test_partial_attention(device, dtype, shape, span):
    counts, lengths = [70, 1, 9, 1], [70, 131, 140, 1]
    q, cache, pages, _ = paged(counts, lengths, *shape, device, dtype)
    op = partial(in_windows, counts, lengths, pages, span)
    whole = ops.PagedBatch.build(q.double(), cache, counts, lengths, pages)
    truth = ops.paged_attention(q.double(), cache.double(), whole, backend="torch")
    assert error(torch.cat(op(q.double(), cache.double(), "torch")), truth) < 1e-12
    check_op(op, [q, cache], grad=False)


@pytest.mark.parametrize(
    "windows",
    [[], [(0, 2, 0, 2, [0]), (1, 1, 0, 1, [1])], [(0, 1, 9, 9, [0])], [(0, 1, 0, 1, [2])], [(2, 2, 0, 1, [0])]],
)
def test_windows_that_do_not_fit_are_refused(windows):
    q, cache = torch.zeros(3, 1, 16), torch.zeros(2, 2, 1, 8, 16)
    with pytest.raises(ValueError, match=r"window|q must have shape"):
        ops.partial_attention(q, cache, ops.WindowBatch.build(q, cache, windows), ops.Partial.blank(q))
