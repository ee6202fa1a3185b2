"""The gated delta rule on the engine's slots: the bits of training in any steps, and the single kernel of decoding."""

from functools import partial

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.gated_delta import delta_inputs, heads_for, poisoned_slots
from tests.support.interpreter import dot_in_order
from tests.support.rule import check_op, each_device, error, everywhere
from twinpass.ops.gated_delta import (
    DeltaBatch,
    DeltaSlots,
    delta_gates,
    gated_delta_packed,
    gated_delta_rule,
    gated_delta_slots,
)
from twinpass.ops.gated_delta.arguments import DeltaWeights
from twinpass.ops.gated_delta.layout import DeltaHeads, Projected
from twinpass.ops.gated_delta.sizes import CHUNK
from twinpass.ops.gated_delta.step import gated_delta_step
from twinpass.ops.short_conv import short_conv_packed

# The tokens that two sequences bring in each step. Chunks end in a prompt, at its end, and with a decoded token.
STEPS = [(1, 30), (2, 1), (27, 1), (1, 1), (1, 31), (40, 1), (1, 8)]


@pytest.fixture(autouse=True)
def _sum_as_a_tensor_core_does(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)


def run_in_steps(inputs, steps, slots, backend):
    """Take the sequences `inputs[i]`, each `[sequences, T, ...]`, through the steps, and return their outputs.

    After each step, every sequence moves to another slot, as it does when it continues from a snapshot.
    """
    sequences = range(len(steps[0]))
    earlier = [0 for _ in sequences]
    outputs = [[] for _ in sequences]
    for index, counts in enumerate(steps):
        slot_ids = [(sequence + index) % len(slots.states) for sequence in sequences]
        packed = [torch.cat([x[i, earlier[i] : earlier[i] + counts[i]] for i in sequences]) for x in inputs]
        batch = DeltaBatch.build(counts, earlier, slot_ids, slots.states.device)
        for sequence, output in enumerate(gated_delta_slots(*packed, slots, batch, backend=backend).split(counts)):
            outputs[sequence].append(output)
            earlier[sequence] += counts[sequence]
        slots = DeltaSlots(*(tensor.roll(1, 0) for tensor in slots))
    return torch.stack([torch.cat(pieces) for pieces in outputs])


def two_sequences(steps, heads, **options):
    tokens = sum(counts[0] for counts in steps)
    return [tensor.unflatten(1, (2, tokens))[0] for tensor in delta_inputs(2 * tokens, heads, **options)]


def test_the_twin_continues_sequences():
    heads = heads_for("cpu")
    inputs = two_sequences(STEPS, heads)
    expected, _ = gated_delta_rule(*inputs, qk_l2norm=True)
    assert error(run_in_steps(inputs, STEPS, poisoned_slots(3, heads, "cpu", torch.float64), "torch"), expected) < 1e-12


@everywhere
def test_any_steps_give_the_bits_of_training(device, dtype):
    steps = STEPS + [(1, 1)] * 200 + [(150, 150)] if device == "cuda" else STEPS
    heads = heads_for(device)
    inputs = two_sequences(steps, heads, device=device, dtype=dtype)
    expected, _ = gated_delta_rule(*(x.clone().requires_grad_() for x in inputs), qk_l2norm=True, backend="exact")
    assert torch.equal(gated_delta_rule(*inputs, qk_l2norm=True, backend="exact")[0], expected)
    assert torch.equal(run_in_steps(inputs, steps, poisoned_slots(3, heads, device, dtype), "exact"), expected)


def prefill_and_step(stacked, conv, log_rate, bias, norm, *, heads, prompts, interleaved, backend):
    """Prefill the prompts, then decode the rest of `stacked`. Return the outputs and the states.

    One step of every few takes the separate kernels, as a step that holds another sequence's prompt does.
    """
    sequences = len(prompts)
    slot_ids = list(range(sequences))[::-1]
    slots = poisoned_slots(sequences, heads, stacked.device, stacked.dtype)
    conv_state = stacked.new_full((sequences, *conv.T.shape), torch.nan)
    slots.gates[:, :, 2] = 1  # as if the slot's last sequence had known all its writes
    weights = DeltaWeights(conv, log_rate, bias, norm, eps=1e-6)

    def run_separately(rows, batch):
        projected = Projected.from_stacked(rows, heads, interleaved)
        q, k, v = heads.split(short_conv_packed(projected.qkv, conv, batch, conv_state, backend=backend))
        g, beta = delta_gates(projected.a, projected.b, log_rate, bias, backend=backend)
        gated_delta_slots(q, k, v, g, beta, slots, batch, backend=backend)

    run_separately(stacked[: sum(prompts)], DeltaBatch.build(prompts[1:], [0, 0], slot_ids[1:], stacked.device))
    outputs = []
    for step, rows in enumerate(stacked[sum(prompts) :].split(sequences)):
        batch = DeltaBatch.build([1] * sequences, [prompt + step for prompt in prompts], slot_ids, stacked.device)
        if step % 5 == 1:
            run_separately(rows, batch)
        else:
            options = {"interleaved": interleaved, "backend": backend}
            if step % 2:  # b and a come from a product of their own
                rows, options["ba"] = (part.contiguous() for part in rows.tensor_split([-2 * heads.value_heads], 1))
            outputs.append(gated_delta_step(rows, weights, conv_state, slots, batch, **options))
    return torch.stack(outputs), slots.states[:-1]


def check_decoding(heads, interleaved, device, dtype, *, steps=None, repeats_keys=False):
    prompts = [0, CHUNK - 3, CHUNK + 2]  # The first has no prompt, and the second soon ends its chunk.
    steps = steps or (70 if device == "cuda" else 4)
    stacked = torch.randn(sum(prompts) + steps * len(prompts), sum(heads.widths))
    conv = 0.5 * torch.randn(heads.conv_channels, 4)
    log_rate = torch.linspace(-5, 0, heads.value_heads)
    if repeats_keys:
        key_width = heads.widths[0]
        stacked[:, key_width : 2 * key_width] = torch.randn(key_width)
        log_rate.fill_(-30)
    tensors = [stacked, conv, log_rate, torch.randn(heads.value_heads), torch.randn(heads.value_dim)]
    op = partial(prefill_and_step, heads=heads, prompts=prompts, interleaved=interleaved)
    check_op(op, [tensor.to(device, dtype) for tensor in tensors], grad=False)


@everywhere
def test_the_single_kernel_of_a_decode_step(device, dtype):
    check_decoding(heads_for(device), False, device, dtype)


@pytest.mark.gpu
def test_the_single_kernel_does_not_drift_on_repeated_keys_without_decay():
    check_decoding(heads_for("cuda"), False, "cuda", torch.bfloat16, steps=600, repeats_keys=True)


@each_device
def test_the_single_kernel_on_interleaved_projections_and_odd_heads(device):
    check_decoding(DeltaHeads(key_heads=2, value_heads=4, key_dim=12, value_dim=10), True, device, torch.float16)


@pytest.mark.gpu
def test_the_single_kernel_on_the_largest_heads():
    check_decoding(DeltaHeads(1, 2, 256, 256), False, "cuda", torch.bfloat16)


@pytest.mark.gpu
def test_slots_whose_offsets_pass_31_bits():
    heads = heads_for("cuda")
    count = 2**31 // (heads.value_heads * heads.key_dim * heads.value_dim) + 1
    inputs = two_sequences(STEPS, heads, device="cuda", dtype=torch.bfloat16)
    one_slot = poisoned_slots(1, heads, "cuda", torch.bfloat16)
    # Only the last slot is used, and that lies elsewhere for each tensor. So all can share the largest one's memory.
    memory = one_slot.states.new_empty(count * one_slot.states.numel())
    slots = DeltaSlots(*(memory.view(x.dtype)[: count * x.numel()].view(count, *x.shape[1:]) for x in one_slot))
    expected, _ = gated_delta_rule(*inputs, qk_l2norm=True)
    for start, end in [(0, 63), (63, 64), (64, 65), (65, 70)]:
        batch = DeltaBatch.build([end - start], [start], [count - 1], "cuda")
        output = gated_delta_slots(*(tensor[0, start:end] for tensor in inputs), slots, batch)
        assert torch.equal(output, expected[0, start:end])


def test_bad_slots_and_batches_are_refused():
    heads = heads_for("cpu")
    inputs = [tensor[0] for tensor in delta_inputs(2, heads, dtype=torch.float32)]
    slots = poisoned_slots(2, heads, "cpu", torch.float32)
    batch = DeltaBatch.build([1, 1], [0, 0], [0, 1], "cpu")
    with pytest.raises(ValueError, match="a slot of its own"):
        DeltaBatch.build([1, 1], [0, 0], [1, 1], "cpu")
    with pytest.raises(ValueError, match="at least one new token"):
        DeltaBatch.build([2, 0], [0, 0], [0, 1], "cpu")
    with pytest.raises(ValueError, match=r"slots\.states"):
        gated_delta_slots(*inputs, slots, DeltaBatch.build([1, 1], [0, 0], [0, 2], "cpu"))
    with pytest.raises(ValueError, match="block length of 32"):
        gated_delta_packed(*inputs, batch)
    with pytest.raises(ValueError, match="contiguous"):
        gated_delta_slots(*inputs, slots._replace(states=slots.states.mT), batch)
    with pytest.raises(ValueError, match="no gradient"):
        gated_delta_slots(inputs[0].requires_grad_(), *inputs[1:], slots, batch)
