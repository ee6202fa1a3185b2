"""WKV-7 on the exact back end, where a token has the same bits in training, in any prefill and in decoding."""

from itertools import accumulate

import pytest
import torch

from tests.support.rule import check_op, everywhere
from tests.support.rwkv import wkv_inputs
from twinpass import ops
from twinpass.ops.wkv7.kernels_exact import recurrent
from twinpass.ops.wkv7.kernels_tiles import suits_hopper


def sizes_for(device):
    """Return the lengths of some sequences, which cross blocks, and then their heads and head size."""
    return ([131, 1, 70], 3, 64) if device == "cuda" else ([18, 1, 6], 1, 16)


@everywhere
def test_outputs_and_gradients_are_accurate(device, dtype):
    lengths, heads, dim = sizes_for(device)
    cu_seqlens = [0, 0, *accumulate(lengths)]
    inputs = wkv_inputs(1, sum(lengths), heads, dim, device=device, dtype=dtype)

    def run(*inputs, backend):
        backend = "exact" if backend == "triton" else backend
        return ops.wkv7(*inputs[:6], initial_state=inputs[6], cu_seqlens=cu_seqlens, backend=backend)

    check_op(run, [*inputs, torch.randn(len(lengths) + 1, heads, dim, dim, device=device)])


@everywhere
def test_steps_of_any_size_from_copied_slots_have_the_bits_of_training(device, dtype):
    lengths, heads, dim = sizes_for(device)
    cu_seqlens = [0, *accumulate(lengths)]
    inputs = wkv_inputs(1, sum(lengths), heads, dim, device=device, dtype=dtype)
    trained = [tensor.clone().requires_grad_() for tensor in inputs]
    expected_y, expected_states = ops.wkv7(*trained, cu_seqlens=cu_seqlens, backend="exact")

    y = torch.full_like(inputs[0][0], torch.nan)
    states = torch.full((2 * len(lengths), heads, dim, dim), torch.nan, device=device)
    done = [0] * len(lengths)
    first_slot = 0
    for size in (1, 3, 1, 1, 5, 1, max(lengths)):
        states = states.roll(len(lengths), 0)  # each sequence goes on from a copy of its slot
        first_slot = len(lengths) - first_slot
        running = [sequence for sequence, length in enumerate(lengths) if done[sequence] < length]
        counts = [min(size + sequence // 2, lengths[sequence] - done[sequence]) for sequence in running]
        fresh = [done[sequence] == 0 for sequence in running]
        rows = []
        for sequence, count in zip(running, counts, strict=True):
            start = cu_seqlens[sequence] + done[sequence]
            rows += range(start, start + count)
            done[sequence] += count
        step_inputs = [tensor[0, rows] for tensor in inputs]
        batch = ops.StateBatch.build(step_inputs[0], counts, [first_slot + sequence for sequence in running], fresh)
        y[rows] = ops.wkv7_slots(*step_inputs, states, batch, backend="exact")
    assert torch.equal(y, expected_y[0])
    assert torch.equal(states[first_slot : first_slot + len(lengths)], expected_states)


@pytest.mark.gpu
def test_the_kernel_for_hopper_has_the_bits_of_the_plain_one():
    inputs = wkv_inputs(202, 3, 64, device="cuda", dtype=torch.bfloat16)
    if not suits_hopper(inputs):
        pytest.skip("needs Hopper")
    batch = ops.StateBatch.whole([131, 1, 70], heads=3, itemsize=2, device=inputs[0].device)
    initial = torch.randn(3, 3, 64, 64, device="cuda")
    results = []
    for on_hopper in (False, True):
        y, final = torch.empty_like(inputs[0]), torch.empty_like(initial)
        recurrent(inputs, batch.sequences, initial=initial, final=final, y=y, on_hopper=on_hopper)
        results.append((y, final))
    assert all(map(torch.equal, *results))
