"""The Hopper kernels: in a simulator on the CPU, and against the plain kernels on a GPU."""

from functools import cache, partial
from itertools import accumulate

import pytest
import torch

from tests.ops.attention.test_attention import check_paged, packed_inputs, paged_inputs
from tests.ops.attention.test_options import check_packed_options, check_paged_options, check_query_counts
from tests.support import gluon_simulator
from tests.support.rule import check_op
from twinpass import ops
from twinpass.ops.attention import kernels_hopper_backward, kernels_hopper_prefill, packed_causal_attention
from twinpass.ops.attention.batch import AttentionShape, PackedBatch
from twinpass.ops.runtime import launch
from twinpass.ops.runtime.capture import record_graph, warm_up_for_capture


@pytest.fixture
def simulated(monkeypatch):
    """Run the Hopper kernels in the simulator on three multiprocessors, and check that the test launches one."""
    if not launch.INTERPRETED:
        pytest.skip("CPU tensors need Triton's interpreter")
    launched = []

    def simulate(kernel, *args, **constants):
        launched.append(kernel)
        gluon_simulator.launch(kernel, *args, **constants)

    monkeypatch.setattr(launch, "can_launch_gluon", lambda *tensors: True)
    for module in (kernels_hopper_prefill, kernels_hopper_backward):
        monkeypatch.setattr(module, "launch", simulate)
        monkeypatch.setattr(module, "multiprocessors", lambda device: 3)
    yield
    assert launched


@pytest.mark.parametrize("shape", [(4, 2, 128, 128), (7, 1, 64, 5), (1, 1, 64, 48)])
def test_simulated_chunks_over_pages(simulated, shape):
    check_paged([70, 9, 2, 130], [70, 140, 128, 400], shape, "cpu", torch.float16)


@pytest.mark.parametrize("shape", [(8, 2, 128), (3, 1, 64), (1, 1, 64), (8, 1, 64)])
def test_simulated_packed_sequences_and_their_gradients(simulated, shape):
    cu_seqlens = [0, 1, 1, 71, 271, 399]
    check_op(partial(ops.causal_attention, cu_seqlens=cu_seqlens), packed_inputs(cu_seqlens, shape, "cpu", torch.half))


# These are a shape, a window, and whether there are a soft cap and sinks.
@pytest.mark.parametrize(
    ("shape", "window", "extras"),
    [
        ((8, 1, 64, 16), 128, True),
        ((1, 1, 96, 64), 7, False),
        ((2, 1, 256, 48), 200, True),
        ((3, 1, 256, 64), None, False),
    ],
)
def test_simulated_options_and_large_heads(simulated, shape, window, extras):
    check_paged_options([70, 9, 130], [70, 140, 400], shape, "cpu", torch.float16, window, extras)
    check_packed_options([0, 1, 66, 400], shape[:3], "cpu", torch.float16, window, extras)


@pytest.mark.parametrize(("shape", "window"), [((3, 1, 64), None), ((4, 2, 64), 70), ((1, 1, 256), 130)])
def test_simulated_queries_after_a_prompt(simulated, shape, window):
    check_query_counts((20, 330, 140, 129), (20, 75, 139, 1), shape, "cpu", torch.float16, window)


def padded_batch(geometry, lengths, max_sequences, device):
    tables = PackedBatch.plan(geometry, lengths, max_sequences)
    return PackedBatch(geometry, {name: torch.from_numpy(table).to(device) for name, table in tables.items()})


def both_passes(qkv, sequences):
    """Return the output and the three gradients, with q as the output's gradient."""
    inputs = [x.detach().requires_grad_() for x in qkv]
    out = packed_causal_attention(*inputs, sequences, None, "triton")
    return out, *torch.autograd.grad(out, inputs, qkv[0])


def check_padding_and_a_neighbours_nan(geometry, length, device):
    """Check that a sequence's bits change neither with padding anywhere in the tables nor with NaN after its end."""
    qkv = [x[0] for x in packed_inputs([0, length + 30], geometry[:3], device, geometry.dtype)]
    for x in qkv:
        x[length:] = torch.nan
    alone = both_passes([x[:length] for x in qkv], (length,))
    padding_last = padded_batch(geometry, [length, 30], length // 7, device)
    padding_first = PackedBatch(geometry, {name: table.flip(0) for name, table in padding_last.tables.items()})
    for batch in (padding_last, padding_first):
        assert all(map(torch.equal, alone, (result[:length] for result in both_passes(qkv, batch))))


def test_simulated_padding_and_a_neighbours_nan_change_nothing(simulated):
    check_padding_and_a_neighbours_nan(AttentionShape(2, 1, dim=64, block_size=0, dtype=torch.float16), 70, "cpu")


@pytest.mark.parametrize(("version", "runs"), [("3.6.0", True), ("3.7.1+git1", True), ("3.8.0", False)])
def test_another_triton_is_logged_once(monkeypatch, caplog, version, runs):
    monkeypatch.setattr(launch, "_is_hopper", lambda device: True)
    monkeypatch.setattr(launch, "_runs_gluon", cache(launch._runs_gluon.__wrapped__))
    monkeypatch.setattr(launch.triton, "__version__", version)
    assert [launch.can_launch_gluon(torch.empty(8)) for _ in range(2)] == [runs, runs]
    assert caplog.text.count(f"need Triton 3.6 or 3.7, and this is {version}") == (0 if runs else 1)


# ---- On a GPU

QWEN3_8B = AttentionShape(32, 8, dim=128, block_size=64, dtype=torch.bfloat16)
each_geometry = pytest.mark.parametrize(
    "geometry",
    [
        QWEN3_8B,
        AttentionShape(8, 8, dim=64, block_size=48, dtype=torch.float16),
        AttentionShape(9, 3, dim=64, block_size=16, dtype=torch.bfloat16),
        AttentionShape(28, 4, dim=128, block_size=16, dtype=torch.float16),
        AttentionShape(32, 4, dim=128, block_size=256, dtype=torch.bfloat16),
    ],
    ids=lambda geometry: "-".join(map(str, geometry)),
)


@pytest.fixture
def device():
    """Return a GPU that runs the Hopper kernels."""
    if not launch.can_launch_gluon(torch.empty(8, device="cuda")):
        pytest.skip("the Hopper kernels cannot run here")
    return "cuda"


@pytest.mark.gpu
@each_geometry
def test_prefill_has_the_bits_of_the_plain_kernel_of_decoding_and_of_training(device, geometry):
    counts, lengths = [1500, 70, 2, 1000], [1500, 3000, 129, 1025]
    q, kv_cache, pages, sequence_kvs = paged_inputs(counts, lengths, geometry[:4], device, geometry.dtype)
    batch = ops.PagedBatch.build(q, kv_cache, counts, lengths, pages)
    out = ops.paged_attention(q, kv_cache, batch)

    misaligned = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    assert not launch.can_launch_gluon(misaligned)
    assert torch.equal(ops.paged_attention(misaligned, kv_cache, batch), out)

    first_q, first_out = q[:1500], out[:1500]
    decoding = ops.PagedBatch.build(q, kv_cache, [1] * 1500, list(range(1, 1501)), pages[:1] * 1500, exact=True)
    assert torch.equal(ops.paged_attention(first_q, kv_cache, decoding, backend="exact"), first_out)
    k, v = sequence_kvs[0].unbind(1)
    assert torch.equal(ops.causal_attention(first_q[None], k[None], v[None])[0], first_out)


@pytest.mark.gpu
@each_geometry
def test_gradients_are_right_and_repeat(device, geometry):
    lengths = (1, 0, 63, 64, 65, 127, 128, 129, 1500, 0, 700, *[2] * 50)
    cu_seqlens = list(accumulate(lengths, initial=0))
    qkv = packed_inputs(cu_seqlens, geometry[:3], device, geometry.dtype)
    check_op(partial(ops.causal_attention, cu_seqlens=cu_seqlens), qkv)
    first, *repeats = (both_passes([x[0] for x in qkv], lengths) for _ in range(20))
    for repeat in repeats:
        assert all(map(torch.equal, first, repeat))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "window"), [((32, 8, 128), None), ((9, 3, 64), 200), ((4, 1, 256), None), ((6, 2, 32), 200)]
)
def test_queries_after_a_prompt(device, shape, window):
    lengths = (767, 767, 1500, 300, 129, 64, 900)
    counts = (767, 511, 70, 299, 1, 33, 645)
    out, whole_out = check_query_counts(lengths, counts, shape, device, torch.bfloat16, window)
    assert torch.equal(out, whole_out)


@pytest.mark.gpu
def test_the_plain_kernels_take_the_same_heads_under_another_triton(device, monkeypatch):
    monkeypatch.setattr(launch, "can_launch_gluon", lambda *tensors: False)
    cu_seqlens = [0, 1, 1, 130, 1000]
    qkv = packed_inputs(cu_seqlens, QWEN3_8B[:3], device, QWEN3_8B.dtype)
    check_op(partial(ops.causal_attention, cu_seqlens=cu_seqlens), qkv)


@pytest.mark.gpu
def test_padding_and_a_neighbours_nan_change_nothing(device):
    check_padding_and_a_neighbours_nan(QWEN3_8B._replace(block_size=0), 1001, device)


@pytest.mark.gpu
def test_a_table_of_padding_alone_writes_nothing(device):
    q, kv_cache, pages, _ = paged_inputs([1, 1], [70, 3], QWEN3_8B[:4], device, QWEN3_8B.dtype)
    batch = ops.PagedBatch.build(q, kv_cache, [1, 1], [70, 3], pages)
    out = torch.zeros_like(q)
    for rows in (1, 40):
        tiles = batch.tiles.new_zeros(rows, 5)
        kernels_hopper_prefill.prefill(
            q, *kv_cache, out, page_table=batch.pages, tiles=tiles, geometry=QWEN3_8B, scale=0.1
        )
    assert not out.any()


@pytest.mark.gpu
def test_a_graph_between_overlapping_kernels_serves_new_inputs_and_lengths(device):
    geometry = QWEN3_8B._replace(block_size=0)
    raw_q, k, v = (x[0] for x in packed_inputs([0, 1024], geometry[:3], device, geometry.dtype))
    weight = raw_q.new_ones(geometry.dim)
    batch = padded_batch(geometry, [1024], 16, device)

    def step(sequences, wait=lambda: None):
        q = ops.rms_norm(raw_q, weight, 1e-6)
        wait()
        results = both_passes([q, k, v], sequences)
        wait()
        return [ops.rms_norm(result.detach(), weight, 1e-6) for result in reversed(results)]

    warm_up_for_capture(partial(step, batch))
    graph, replayed = record_graph(partial(step, batch))
    for lengths in [(1024,), (1, 0, 700, 323), (64,) * 16]:
        raw_q.normal_()
        for name, table in padded_batch(geometry, lengths, 16, device).tables.items():
            batch.tables[name].copy_(table)
        graph.replay()
        assert all(map(torch.equal, replayed, step(lengths, wait=torch.cuda.synchronize)))


@pytest.mark.gpu
def test_packed_rows_past_2_to_the_31(device):
    geometry = QWEN3_8B._replace(block_size=0)
    first_row = 2**31 // (geometry.q_heads * geometry.dim)
    qkv = [x[0] for x in packed_inputs([0, 200], geometry[:3], device, geometry.dtype)]
    far_qkv = [x.new_empty(first_row + 200, *x.shape[1:]) for x in qkv]
    for far, near in zip(far_qkv, qkv, strict=True):
        far[first_row:] = near
    far_batch = padded_batch(geometry, [200], None, device)
    for table in far_batch.tables.values():
        table[:, [0, 3]] += first_row  # the rows of the queries and of the keys
    far_results = [result[first_row:].clone() for result in both_passes(far_qkv, far_batch)]
    assert all(map(torch.equal, far_results, both_passes(qkv, (200,))))
