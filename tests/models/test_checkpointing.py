"""What activation checkpointing computes again on the kernels, and that it changes no bit."""

import gc
import weakref

import pytest
import torch

from tests.support.adapters import randomise
from tests.support.oracle import random_prompts
from tests.support.rule import each_device, error
from twinpass import load_model, lora
from twinpass.ops import recompute
from twinpass.ops.lora import frozen_passes

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 40}
IDS = torch.tensor(random_prompts(4))


def packed_loss(model, ids=IDS):
    torch.manual_seed(0)
    return model(ids, labels=ids, position_ids=torch.arange(ids.shape[1])[None]).loss


def gradients_of(loss, model, **options):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters, **options)])


@each_device
@pytest.mark.parametrize("kind", ["fused", "hooked"])
def test_no_bit_changes_and_neither_attention_nor_the_last_product_runs_twice(tiny, monkeypatch, device, kind):
    model = load_model(tiny(**SMALL), "float16", device, backend="triton")
    randomise(lora.add(model, rank=4, dropout=0.3 if kind == "hooked" else 0)).train()
    if kind == "hooked":  # The second hook needs the first layer's output in its backward pass.
        model.model.layers[1].register_forward_pre_hook(lambda *_: None)
        model.model.layers[0].register_forward_hook(lambda module, args, output: output.tanh())
    expected = gradients_of(packed_loss(model), model)

    computed = []
    get = recompute.KeptResults.get
    linear = frozen_passes.linear

    def record_attention(kept, compute):
        return get(kept, lambda: computed.append("attention") or compute())

    def record_product(x, weight, bias, backend):
        computed.append("down" if weight.shape == (32, 40) else "other")
        return linear(x, weight, bias, backend=backend)

    monkeypatch.setattr(recompute.KeptResults, "get", record_attention)
    monkeypatch.setattr(frozen_passes, "linear", record_product)
    model.gradient_checkpointing_enable()
    assert torch.equal(gradients_of(packed_loss(model), model), expected)
    assert computed.count("attention") == 2
    assert computed.count("down") == (3 if kind == "hooked" else 2)


@each_device
@pytest.mark.parametrize("name", ["self_attn.q_proj", "post_attention_layernorm"])
def test_a_hook_may_be_removed_before_the_backward_pass(tiny, device, name):
    model = randomise(lora.add(load_model(tiny(num_hidden_layers=1, **SMALL), "float32", device, backend="triton")))

    def gradients():
        with model.model.layers[0].get_submodule(name).register_forward_hook(lambda *_: None):
            loss = packed_loss(model)
        return gradients_of(loss, model)

    expected = gradients()
    model.gradient_checkpointing_enable()
    assert error(gradients(), expected) < 1e-5


@each_device
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_loss_that_outlives_its_backward_passes_holds_no_adapter(tiny, monkeypatch, device, is_checkpointed):
    model = randomise(lora.add(load_model(tiny(num_hidden_layers=1, **SMALL), "float32", device, backend="triton")))
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    references = []
    shrink = frozen_passes.ProjectionStack.shrink

    def record(stack, x, masks):
        partials, low_rank = shrink(stack, x, masks)
        references.extend(map(weakref.ref, (stack.lora.a, stack.lora.b, low_rank)))
        return partials, low_rank

    monkeypatch.setattr(frozen_passes.ProjectionStack, "shrink", record)
    loss = packed_loss(model)
    assert torch.equal(gradients_of(loss, model, retain_graph=True), gradients_of(loss, model))
    gc.collect()
    assert references
    assert all(reference() is None for reference in references)


@each_device
def test_attention_can_be_recomputed_too_with_the_same_bits(tiny, monkeypatch, device):
    model = randomise(lora.add(load_model(tiny(num_hidden_layers=1, **SMALL), "float16", device, backend="triton")))
    expected = gradients_of(packed_loss(model), model)
    runs = []
    get = recompute.KeptResults.get
    monkeypatch.setattr(recompute.KeptResults, "get", lambda kept, run: get(kept, lambda: runs.append(1) or run()))
    model.gradient_checkpointing_enable(recompute_attention=True)
    assert torch.equal(gradients_of(packed_loss(model), model), expected)
    assert len(runs) == 2


def test_a_kept_result_is_computed_again_if_it_was_changed():
    kept = recompute.KeptResults()

    def run():
        with kept.run():
            return [recompute.compute_once(lambda: (torch.rand(3),))[0] for _ in range(2)]

    first = run()
    first[1].zero_()
    second = run()
    assert second[0].data_ptr() == first[0].data_ptr()
    assert second[1].all()


@pytest.mark.interpreter
def test_kept_results_are_freed_without_the_garbage_collector(tiny, monkeypatch):
    alive = weakref.WeakSet()
    run = recompute.KeptResults.run
    monkeypatch.setattr(recompute.KeptResults, "run", lambda kept: alive.add(kept) or run(kept))
    model = lora.add(load_model(tiny(num_hidden_layers=1, **SMALL), "float16", "cpu", backend="triton"))
    model.gradient_checkpointing_enable()
    gc.disable()
    try:
        loss = packed_loss(model)
        assert len(alive) == 1
        loss.backward()
        assert not alive
    finally:
        gc.enable()


@pytest.mark.gpu
def test_inputs_that_wait_on_the_host_leave_the_gpu_and_change_no_bit(tiny):
    folder = tiny(num_hidden_layers=8, max_position_embeddings=8192, **SMALL | {"hidden_size": 1024})
    model = randomise(lora.add(load_model(folder, "bfloat16", "cuda")))
    ids = torch.randint(200, (1, 8192))
    expected = gradients_of(packed_loss(model, ids), model)
    held_bytes = {}
    for offload in (False, True):
        model.gradient_checkpointing_enable(offload=offload)
        before = torch.cuda.memory_allocated()
        loss = packed_loss(model, ids)
        held_bytes[offload] = torch.cuda.memory_allocated() - before
        assert torch.equal(gradients_of(loss, model, retain_graph=True), expected)
        assert torch.equal(gradients_of(loss, model), expected)
        del loss
    input_bytes = 8192 * 1024 * 2
    assert held_bytes[False] - held_bytes[True] > 6 * input_bytes  # The last of the 8 inputs stays.


def test_an_error_in_a_layer_leaves_no_hook_behind_while_its_traceback_lives(tiny):
    """A notebook keeps the last traceback, as after running out of memory."""
    model = load_model(tiny(num_hidden_layers=1, **SMALL), device="cpu")
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        packed_loss(model)
    x = torch.tensor(3.0, requires_grad=True)
    (x * x).backward()
    assert x.grad == 6
    assert raised.tb is not None
