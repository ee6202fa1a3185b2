"""Windows, soft caps, sinks and the output gate: the twins against transformers, and the kernels against the twins."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.ops.attention.test_attention import packed_inputs, paged_inputs
from tests.support.rule import check_op, error, everywhere
from twinpass import ops
from twinpass.layers.state import KVState
from twinpass.ops.attention import gate_output, packed_causal_attention, reference, sizes
from twinpass.ops.attention.batch import AttentionShape

SOFTCAP = 3.0  # small enough to bend most scores


def windowed_inputs(counts, lengths, shape, device, dtype, window):
    """Return `paged_inputs`, with a page of NaN in place of each that lies before its sequence's first window."""
    q, cache, pages, sequence_kvs = paged_inputs(counts, lengths, shape, device, dtype)
    nan_page = min(set(range(cache.shape[1])).difference(*pages))
    for count, length, sequence_pages in zip(counts, lengths, pages, strict=True):
        stale_pages = 0 if window is None else max(length - count - window + 1, 0) // shape[3]
        sequence_pages[:stale_pages] = [nan_page] * stale_pages
    return q, cache, pages, sequence_kvs


def check_paged_options(counts, lengths, shape, device, dtype, window, extras):
    """Hold each sequence of paged attention to the error rule. The `extras` are a soft cap and sinks."""
    q, cache, pages, _ = windowed_inputs(counts, lengths, shape, device, dtype, window)

    def op(q, cache, sinks, backend):
        batch = ops.PagedBatch.build(q, cache, counts, lengths, pages, window=window)
        softcap = SOFTCAP if extras else None
        return ops.paged_attention(q, cache, batch, softcap=softcap, sinks=sinks, backend=backend).split(counts)

    check_op(op, [q, cache, q.new_empty(shape[0]).normal_(3, 2) if extras else None], grad=False)


def check_packed_options(cu_seqlens, shape, device, dtype, window, extras):
    """Hold packed attention and its gradients to the error rule, and the sinks' gradient to a bound of its own."""
    qkv = packed_inputs(cu_seqlens, shape, device, dtype)
    attend = partial(ops.causal_attention, cu_seqlens=cu_seqlens, window=window, softcap=SOFTCAP if extras else None)
    sinks = qkv[0].new_empty(shape[0]).normal_(3, 2) if extras else None
    check_op(partial(attend, sinks=sinks), qkv)
    if extras:
        # A head's gradient is one sum of rounded terms. With random signs it can come so near zero that a relative
        # error says nothing, so the loss here is the squared output, whose terms all have one sign.
        def sink_gradient(tensors, backend):
            *qkv, sinks = (x.detach().requires_grad_() for x in tensors)
            return torch.autograd.grad(attend(*qkv, sinks=sinks, backend=backend).double().square().sum(), sinks)[0]

        truth = sink_gradient([x.double() for x in (*qkv, sinks)], "torch")
        assert error(sink_gradient([*qkv, sinks], "triton"), truth) < max(torch.finfo(dtype).eps, 1e-6)


def check_query_counts(lengths, counts, shape, device, dtype, window):
    """Hold attention from the sequences' last tokens to the error rule, and its twin to that of whole sequences.

    Return the kernels' result, and the same rows of their result for the whole sequences.
    """
    whole_q, k, v = (x[0] for x in packed_inputs([0, sum(lengths)], shape, device, dtype))
    is_query = torch.cat(
        [torch.arange(length) >= length - count for length, count in zip(lengths, counts, strict=True)]
    )
    q = whole_q[is_query]
    attend = partial(packed_causal_attention, lengths=lengths, scale=None, window=window)
    check_op(partial(attend, query_counts=counts), [q, k, v])
    wide_kv = k.double(), v.double()
    twin_out = attend(q.double(), *wide_kv, query_counts=counts, backend="torch")
    assert error(twin_out, attend(whole_q.double(), *wide_kv, backend="torch")[is_query]) < 1e-12
    return attend(q, k, v, query_counts=counts, backend="triton"), attend(whole_q, k, v, backend="triton")[is_query]


@pytest.mark.interpreter
@pytest.mark.parametrize("window", [None, 70])
def test_queries_after_a_prompt(window, monkeypatch):
    monkeypatch.setattr(reference, "MASKED_QUERIES_AT_ONCE", 32)
    check_query_counts((9, 290, 70), (9, 100, 1), (3, 1, 16), "cpu", torch.float16, window)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_twins_compute_what_transformers_does(family, monkeypatch):
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    monkeypatch.setattr(reference, "MASKED_QUERIES_AT_ONCE", 8)
    length, count, window = 30, 9, 6
    q, cache, pages, (kv,) = windowed_inputs([count], [length], (6, 2, 8, 4), "cpu", torch.float64, window)
    all_q = torch.cat([q.new_empty(length - count, 6, 8).normal_(), q])
    qkv = [x[None] for x in (all_q, *kv.unbind(1))]
    sinks = torch.randn(6, dtype=torch.float64)
    options = {"softcap": SOFTCAP} if family == "gemma2" else {"sinks": sinks}

    visible = torch.ones(length, length).tril().triu(1 - window)
    module = SimpleNamespace(num_key_value_groups=3, sinks=sinks, training=False)
    expected, _ = modeling.eager_attention_forward(
        module, *(x.transpose(1, 2) for x in qkv), visible.log(), scaling=0.3, softcap=SOFTCAP
    )
    assert error(ops.causal_attention(*qkv, scale=0.3, window=window, **options), expected) < 1e-6
    batch = ops.PagedBatch.build(q, cache, [count], [length], pages, window=window)
    assert error(ops.paged_attention(q, cache, batch, 0.3, **options), expected[0, -count:]) < 1e-6


# These are a shape, a window, and whether there are a soft cap and sinks.
VARIANTS = [((3, 1, 32, 16), 130, True), ((1, 1, 16, 64), 5, False)]


@everywhere
@pytest.mark.parametrize(("shape", "window", "extras"), [*VARIANTS, ((2, 1, 256, 5), None, True)])
def test_paged_attention_never_reads_the_pages_before_a_window(device, dtype, shape, window, extras):
    check_paged_options([40, 1, 9, 1, 1], [40, 131, 270, 1, 300], shape, device, dtype, window, extras)


@everywhere
def test_a_decode_step_that_splits_no_keys_counts_the_sinks_once(device, dtype, monkeypatch):
    monkeypatch.setattr(sizes, "decode_programs", lambda head_dim: 1)
    check_paged_options([1, 1], [200, 3], (4, 2, 32, 16), device, dtype, window=100, extras=True)


@everywhere
@pytest.mark.parametrize(("shape", "window", "extras"), VARIANTS)
def test_packed_attention_and_its_gradients(device, dtype, shape, window, extras):
    check_packed_options([0, 1, 230], shape[:3], device, dtype, window, extras)


@pytest.mark.interpreter
def test_a_window_skips_the_tiles_that_it_cannot_see():
    """A tile that was computed and then masked would spread its NaN, since zero times NaN is NaN."""
    q, k, v = packed_inputs([0, 400], (1, 1, 16), "cpu", torch.float16)
    for x in (q, k, v):
        x[0, 0] = x[0, -1] = torch.nan
        x.requires_grad_()
    out = ops.causal_attention(q, k, v, window=10, backend="triton")
    for result in (out, *torch.autograd.grad(out, [q, k, v], torch.ones_like(out))):
        assert result[0, 192:256].isfinite().all()


@everywhere
@pytest.mark.filterwarnings("ignore:overflow")
def test_sinks_may_take_none_or_all_of_the_weight(device, dtype):
    counts, lengths = [3, 1, 1], [70, 200, 2]
    q, cache, pages, _ = paged_inputs(counts, lengths, (2, 1, 16, 64), device, dtype)
    batch = ops.PagedBatch.build(q, cache, counts, lengths, pages, window=130)
    out = ops.paged_attention(q, cache, batch, sinks=q.new_tensor([-torch.inf, 1000]), backend="triton")
    assert torch.equal(out[:, 0], ops.paged_attention(q, cache, batch, backend="triton")[:, 0])
    assert not out[:, 1].any()


@everywhere
def test_the_output_gate_reads_a_view(device, dtype):
    attended = torch.randn(5, 3, 400, device=device, dtype=dtype)
    stack = 4 * torch.randn(5, 8, 400, device=device, dtype=dtype)
    check_op(
        lambda attended, stack, backend: gate_output(attended, stack[:, 1:6:2], backend=backend), [attended, stack]
    )
    assert error(gate_output(attended, stack[:, :3]), attended.double() * stack[:, :3].double().sigmoid()) < 1e-2


@pytest.mark.parametrize(
    "option", [{"window": 0}, {"window": 2.5}, {"window": 2**31 - 1}, {"softcap": 0.0}, {"softcap": 1e7}]
)
def test_a_bad_option_is_refused_by_name(option):
    q = torch.zeros(1, 4, 2, 16)
    (name,) = option
    with pytest.raises(ValueError, match=f"{name} must be"):
        ops.causal_attention(q, q, q, **option)
    with pytest.raises(ValueError, match=f"{name} must be"):
        KVState(0, 2, 2, 16, **option)


def test_partial_attention_refuses_a_sliding_window():
    geometry = AttentionShape(2, 1, dim=16, block_size=16, dtype=torch.float32, window=8)
    with pytest.raises(ValueError, match="no sliding window"):
        ops.WindowBatch.plan(geometry, [], torch.device("cpu"))


def test_sinks_must_be_one_for_each_query_head():
    q = torch.zeros(1, 4, 2, 16)
    with pytest.raises(ValueError, match="sinks must have shape"):
        ops.causal_attention(q, q, q, sinks=torch.zeros(3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "window", "extras"),
    [
        ((16, 4, 256, 64), None, False),
        ((64, 8, 64, 16), 128, True),
        ((8, 4, 256, 16), 300, True),
        ((4, 4, 96, 64), 511, False),
    ],
)
def test_real_heads_are_right_and_have_one_set_of_bits(shape, window, extras):
    dtype = torch.bfloat16
    check_paged_options([700, 70, 1, 1], [700, 3000, 5000, 2], shape, "cuda", dtype, window, extras)
    check_packed_options([0, 1, 66, 1100], shape[:3], "cuda", dtype, window, extras)

    q, cache, pages, (kv,) = paged_inputs([900], [900], shape, "cuda", dtype)
    options = {"softcap": SOFTCAP, "sinks": q.new_empty(shape[0]).normal_(3, 2)} if extras else {}
    inputs = [x[None].clone().requires_grad_() for x in (q, *kv.unbind(1))]
    whole, again = (ops.causal_attention(*inputs, window=window, **options)[0] for _ in range(2))
    assert all(map(torch.equal, torch.autograd.grad(whole, inputs, q), torch.autograd.grad(again, inputs, q)))
    for start, end in [(0, 13), (13, 777), (777, 900)]:
        chunk = ops.PagedBatch.build(q, cache, [end - start], [end], pages, window=window)
        assert torch.equal(ops.paged_attention(q[start:end], cache, chunk, **options), whole[start:end])
    decoding = ops.PagedBatch.build(q, cache, [1] * 900, list(range(1, 901)), pages * 900, exact=True, window=window)
    assert torch.equal(ops.paged_attention(q, cache, decoding, **options, backend="exact"), whole)
