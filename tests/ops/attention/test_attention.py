"""The attention kernels against their twins, the twins against the formula, and the plans of their work."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.rule import check_op, error, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.attention import packed_causal_attention, sizes
from twinpass.ops.attention.batch import AttentionShape, PackedBatch, plan, plan_size
from twinpass.ops.runtime.backend import ceil_div


def paged_inputs(counts, lengths, shape, device, dtype):
    """Return random queries, a cache, each sequence's pages, and each one's `[length, 2, kv_heads, D]` keys and values.

    The pages are shuffled, and every slot that holds no token is NaN.
    """
    q_heads, kv_heads, head_dim, block_size = shape
    page_counts = [ceil_div(length, block_size) for length in lengths]
    cache_pages = sum(page_counts) + 2
    pages = [sequence_pages.tolist() for sequence_pages in torch.randperm(cache_pages)[2:].split(page_counts)]
    cache = torch.full((2, cache_pages, kv_heads, block_size, head_dim), torch.nan, device=device, dtype=dtype)
    sequence_kvs = [torch.randn(length, 2, kv_heads, head_dim, device=device, dtype=dtype) for length in lengths]
    for sequence_pages, kv in zip(pages, sequence_kvs, strict=True):
        position = torch.arange(len(kv))
        cache[:, torch.tensor(sequence_pages)[position // block_size], :, position % block_size] = kv
    q = 2 * torch.randn(sum(counts), q_heads, head_dim, device=device, dtype=dtype)
    return q, cache, pages, sequence_kvs


def check_paged(counts, lengths, shape, device, dtype):
    """Hold paged attention to the error rule, which each sequence has to meet by itself."""
    q, cache, pages, _ = paged_inputs(counts, lengths, shape, device, dtype)

    def op(q, cache, backend):
        batch = ops.PagedBatch.build(q, cache, counts, lengths, pages)
        return ops.paged_attention(q, cache, batch, backend=backend).split(counts)

    check_op(op, [q, cache], grad=False)


# A shape is (q_heads, kv_heads, head size, block size). Packed attention's has no block size.
SHAPES = [(2, 2, 32, 16), (6, 2, 64, 64), (7, 1, 80, 5), (4, 2, 128, 128), (2, 1, 256, 64), (20, 1, 32, 1)]


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_chunks_and_decode_in_one_batch(device, dtype, shape):
    check_paged([70, 1, 9, 1, 1, 2], [70, 131, 140, 1, 64, 128], shape, device, dtype)


@everywhere
@pytest.mark.parametrize("programs", [1, 6])
def test_decode_over_several_tiles(device, dtype, programs, monkeypatch):
    monkeypatch.setattr(sizes, "decode_programs", lambda head_dim: programs)
    check_paged([1, 1, 1], [450, 3, 129], (4, 2, 32, 64), device, dtype)


@on_gpu
@pytest.mark.parametrize("shape", [(16, 8, 128, 64), (28, 4, 128, 16), (9, 3, 64, 256), (32, 8, 128, 64)])
def test_real_shapes(device, dtype, shape):
    check_paged([1500, 700, 1, 1], [1500, 5000, 20_000, 2], shape, device, dtype)
    check_paged([1], [3000], shape, device, dtype)
    check_paged([1] * 200, torch.randint(1, 2000, (200,)).tolist(), shape, device, dtype)


@on_gpu
def test_bits_do_not_depend_on_chunking(device, dtype):
    q, cache, pages, _ = paged_inputs([900], [900], (16, 8, 128, 64), device, dtype)
    whole = ops.paged_attention(q, cache, ops.PagedBatch.build(q, cache, [900], [900], pages))
    for start, end in [(0, 13), (13, 777), (777, 900)]:
        batch = ops.PagedBatch.build(q, cache, [end - start], [end], pages)
        assert torch.equal(ops.paged_attention(q[start:end], cache, batch), whole[start:end])


@pytest.mark.gpu
def test_pages_past_2_to_the_31():
    cache = torch.empty(2, 33_000, 8, 64, 128, device="cuda", dtype=torch.bfloat16)
    qkv = torch.randn(100, 32, 128, device="cuda", dtype=torch.bfloat16)
    angles = torch.zeros(100, 128, device="cuda")
    results = []
    for first_page in (0, 32_998):
        slots = torch.arange(100, device="cuda", dtype=torch.int32) + first_page * 64
        q = ops.rope_cache(qkv, angles.cos(), angles.sin(), cache, slots)
        batch = ops.PagedBatch.build(q, cache, [99, 1], [99, 100], [[first_page, first_page + 1]] * 2)
        results.append(ops.paged_attention(q, cache, batch))
    assert torch.equal(*results)


def test_twin_against_the_formula():
    counts, lengths = [5, 1, 1, 3], [5, 9, 14, 11]
    q, cache, pages, sequence_kvs = paged_inputs(counts, lengths, (6, 2, 8, 4), "cpu", torch.float64)
    out = ops.paged_attention(q, cache, ops.PagedBatch.build(q, cache, counts, lengths, pages), scale=0.3)
    for queries, outputs, kv in zip(q.split(counts), out.split(counts), sequence_kvs, strict=True):
        k, v = kv.repeat_interleave(3, 2).unbind(1)
        for from_end in range(1, len(queries) + 1):
            visible = len(kv) - from_end + 1
            weights = (0.3 * (queries[-from_end] * k[:visible]).sum(2)).softmax(0)
            assert error(outputs[-from_end], (weights[:, :, None] * v[:visible]).sum(0)) < 1e-12


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from([1, 1, 1, 2, 300]), st.integers(0, 40_000)), min_size=1, max_size=70),
    st.sampled_from([1, 3, 8, 40]),
    st.sampled_from([None, 1, 128, 4097]),
)
def test_a_plan_covers_every_visible_key_once_and_fits_its_bound(sequences, kv_heads, window):
    counts, cached_lengths = np.array(sequences).T
    lengths = counts + cached_lengths
    geometry = AttentionShape(3 * kv_heads, kv_heads, dim=128, block_size=16, dtype=torch.bfloat16, window=window)
    tiles, parts, merges = plan(geometry, counts, lengths)
    assert tiles.size + parts.size + merges.size <= plan_size(geometry, counts.sum(), len(counts))
    tokens = int(counts.sum())
    for exact in (False, True):
        padded = plan(geometry, counts, lengths, exact, max_sequences=70)
        lone_prompt = plan(geometry, np.array([tokens]), np.array([tokens]), exact, max_sequences=70)
        assert [table.shape for table in padded] == [table.shape for table in lone_prompt]
        assert sum(table.size for table in padded) <= plan_size(geometry, tokens, 70)
    for row, count, length in zip(counts.cumsum() - counts, counts, lengths, strict=True):
        spans = sorted(parts[(parts[:, 0] == row) & (parts[:, 3] > 0), 2:4].tolist())
        if count == 1:
            first_key = 0 if window is None else max(length - window, 0)
            assert [first_key] + [end for _, end in spans] == [start for start, _ in spans] + [length]
            assert len(spans) <= sizes.MAX_PARTS
            assert merges[merges[:, 0] == row, 2].sum() == (len(spans) if len(spans) > 1 else 0)
        else:
            assert sorted(tiles[tiles[:, 0] == row, 4]) == list(range(0, 3 * count, sizes.planned_pairs(128, 2)))


@everywhere
@pytest.mark.parametrize("counts", [[3, 1], [4], [1, 1, 1, 1]])
def test_padding_rows_change_nothing_in_paged_attention(device, dtype, counts):
    lengths = [70, 131, 5, 1][: len(counts)]
    q, cache, pages, _ = paged_inputs(counts, lengths, (2, 1, 32, 64), device, dtype)
    batch = ops.PagedBatch.build(q, cache, counts, lengths, pages)
    padded = plan(batch.geometry, batch.counts, batch.lengths, max_sequences=5)
    tiles, parts, merges = (torch.from_numpy(table).to(device) for table in padded)
    out = ops.paged_attention(q, cache, replace(batch, tiles=tiles, parts=parts, merges=merges), backend="triton")
    assert torch.equal(out, ops.paged_attention(q, cache, batch, backend="triton"))


def packed_inputs(cu_seqlens, shape, device, dtype):
    """Return random q, k and v for one row of packed sequences."""
    q_heads, kv_heads, head_dim = shape
    return [
        torch.randn(1, cu_seqlens[-1], heads, head_dim, device=device, dtype=dtype)
        for heads in (q_heads, kv_heads, kv_heads)
    ]


@everywhere
@pytest.mark.parametrize("shape", [(2, 2, 16), (3, 1, 80), (2, 1, 256)])
def test_packed_sequences_and_their_gradients(device, dtype, shape):
    cu_seqlens = [0, 1, 1, 71, 90] if device == "cpu" else [0, 1, 1, 300, 321]
    op = partial(ops.causal_attention, cu_seqlens=cu_seqlens, scale=0.7 * shape[2] ** -0.5)
    check_op(op, packed_inputs(cu_seqlens, shape, device, dtype))


@everywhere
def test_padded_tables_of_a_packed_batch_can_be_refilled_in_place(device, dtype):
    geometry = AttentionShape(q_heads=2, kv_heads=1, dim=32, block_size=0, dtype=dtype)
    qkv = [x[0].requires_grad_() for x in packed_inputs([0, 70], geometry[:3], device, dtype)]
    grad_output = torch.randn_like(qkv[0])
    first_tables = PackedBatch.plan(geometry, [70], max_sequences=4)
    batch = PackedBatch(geometry, {name: torch.from_numpy(table).to(device) for name, table in first_tables.items()})

    def both_passes(sequences):
        out = packed_causal_attention(*qkv, sequences, None, "triton")
        return out, *torch.autograd.grad(out, qkv, grad_output)

    for lengths in [(70,), (1, 0, 66, 3)]:
        for name, table in PackedBatch.plan(geometry, lengths, max_sequences=4).items():
            batch.tables[name].copy_(torch.from_numpy(table))
        assert all(map(torch.equal, both_passes(batch), both_passes(lengths)))
    with pytest.raises(ValueError, match="max_sequences is 1"):
        PackedBatch.plan(geometry, [1, 69], max_sequences=1)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 8, 128), (9, 3, 64)])
def test_packed_gradients_are_right_and_repeat_at_real_shapes(shape):
    cu_seqlens = [0, 2048, 2100, 4097]
    op = partial(ops.causal_attention, cu_seqlens=cu_seqlens)
    qkv = packed_inputs(cu_seqlens, shape, "cuda", torch.bfloat16)
    check_op(op, qkv)
    qkv = [x.requires_grad_() for x in qkv]
    grad_output = torch.randn_like(qkv[0])
    gradients = torch.autograd.grad(op(*qkv), qkv, grad_output)
    repeated = torch.autograd.grad(op(*qkv), qkv, grad_output)
    assert all(map(torch.equal, gradients, repeated))


@on_gpu
@pytest.mark.parametrize("shape", [(16, 8, 128, 64), (9, 3, 64, 16)])
def test_exact_decoding_has_the_bits_of_packed_attention(device, dtype, shape):
    q, cache, pages, (kv,) = paged_inputs([900], [900], shape, device, dtype)
    whole = ops.causal_attention(q[None], kv[None, :, 0], kv[None, :, 1])[0]
    lengths = list(range(1, 901))
    batch = ops.PagedBatch.build(q, cache, [1] * 900, lengths, pages * 900, exact=True)
    assert torch.equal(ops.paged_attention(q, cache, batch, backend="exact"), whole)
    with pytest.raises(ValueError, match="exact=True"):
        ops.paged_attention(q, cache, ops.PagedBatch.build(q, cache, [1] * 900, lengths, pages * 900), backend="exact")


def attend_in_windows(counts, lengths, pages, window_pages, q, cache, backend):
    """Return each sequence's attention, from calls that each bring `window_pages` of its pages, last ones first."""
    so_far = ops.Partial.blank(q)
    block_size = cache.shape[3]
    rows = np.cumsum([0, *counts[:-1]]).tolist()
    for first_page in reversed(range(0, max(map(len, pages)), window_pages)):
        first_key = first_page * block_size
        windows = []
        for row, count, length, sequence_pages in zip(rows, counts, lengths, pages, strict=True):
            keys = min(length - first_key, window_pages * block_size)
            if keys > 0:
                cached_length = length - count
                skipped = max(first_key - cached_length, 0)  # These queries come before every key of the window.
                position = cached_length + skipped - first_key
                key_pages = sequence_pages[first_page : first_page + window_pages]
                windows.append((row + skipped, count - skipped, position, keys, key_pages))
        ops.partial_attention(q, cache, ops.WindowBatch.build(q, cache, windows), so_far, backend=backend)
    return so_far.out.to(q.dtype).split(counts)


@everywhere
@pytest.mark.parametrize(("shape", "window_pages"), [((6, 2, 64, 64), 1), ((7, 1, 80, 5), 15), ((1, 1, 32, 16), 3)])
def test_partial_attention(device, dtype, shape, window_pages):
    counts, lengths = [70, 1, 9, 1], [70, 131, 140, 1]
    q, cache, pages, _ = paged_inputs(counts, lengths, shape, device, dtype)
    op = partial(attend_in_windows, counts, lengths, pages, window_pages)
    whole = ops.PagedBatch.build(q.double(), cache, counts, lengths, pages)
    truth = ops.paged_attention(q.double(), cache.double(), whole, backend="torch")
    assert error(torch.cat(op(q.double(), cache.double(), "torch")), truth) < 1e-12
    check_op(op, [q, cache], grad=False)


@pytest.mark.parametrize(
    "windows",
    [[], [(0, 2, 0, 2, [0]), (1, 1, 0, 1, [1])], [(0, 1, 9, 9, [0])], [(0, 1, 0, 1, [2])], [(2, 2, 0, 1, [0])]],
)
def test_windows_that_do_not_fit_are_refused(windows):
    q = torch.zeros(3, 1, 16)
    cache = torch.zeros(2, 2, 1, 8, 16)
    with pytest.raises(ValueError, match=r"window|q must have shape"):
        ops.partial_attention(q, cache, ops.WindowBatch.build(q, cache, windows), ops.Partial.blank(q))
