"""The Hopper kernels: in a simulator on the CPU, and against the plain kernels on a GPU."""

from functools import partial

import pytest
import torch

from tests.ops.attention.test_attention import check_paged, packed_inputs, paged_inputs
from tests.support import gluon_simulator
from tests.support.rule import check_op
from twinpass import ops
from twinpass.ops.attention import kernels_hopper_backward, kernels_hopper_prefill, packed_causal_attention
from twinpass.ops.attention.batch import AttentionShape, PackedBatch
from twinpass.ops.runtime import launch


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


@pytest.mark.parametrize("shape", [(4, 2, 128, 128), (7, 1, 64, 5)])
def test_simulated_chunks_over_pages(simulated, shape):
    check_paged([70, 9, 2, 130], [70, 140, 128, 400], shape, "cpu", torch.float16)


@pytest.mark.parametrize("shape", [(8, 2, 128), (3, 1, 64), (1, 1, 64)])
def test_simulated_packed_sequences_and_their_gradients(simulated, shape):
    cu_seqlens = [0, 1, 1, 71, 271, 399]
    check_op(partial(ops.causal_attention, cu_seqlens=cu_seqlens), packed_inputs(cu_seqlens, shape, "cpu", torch.half))


def test_simulated_padding_and_a_neighbours_nan_change_nothing(simulated):
    geometry = AttentionShape(q_heads=2, kv_heads=1, dim=64, block_size=0, dtype=torch.float16)
    tables = PackedBatch.plan(geometry, [70, 30], max_sequences=9)
    padded = PackedBatch(geometry, {name: torch.from_numpy(table) for name, table in tables.items()})
    qkv = [x[0] for x in packed_inputs([0, 100], geometry[:3], "cpu", torch.float16)]
    for x in qkv:
        x[70:] = torch.nan

    def both_passes(tokens, sequences):
        inputs = [x[:tokens].clone().requires_grad_() for x in qkv]
        out = packed_causal_attention(*inputs, sequences, None, "triton")
        return [result[:70] for result in (out, *torch.autograd.grad(out, inputs, qkv[0][:tokens]))]

    assert all(map(torch.equal, both_passes(100, padded), both_passes(70, (70,))))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 8, 128, 64), (9, 3, 64, 16)])
def test_a_misaligned_q_takes_the_plain_kernel_and_gets_the_same_bits(shape):
    counts, lengths = [1500, 70, 2], [1500, 3000, 129]
    q, cache, pages, _ = paged_inputs(counts, lengths, shape, "cuda", torch.bfloat16)
    if not launch.can_launch_gluon(q):
        pytest.skip("the Hopper kernels cannot run here")
    misaligned = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    assert not launch.can_launch_gluon(misaligned)
    batch = ops.PagedBatch.build(q, cache, counts, lengths, pages)
    assert torch.equal(ops.paged_attention(q, cache, batch), ops.paged_attention(misaligned, cache, batch))
