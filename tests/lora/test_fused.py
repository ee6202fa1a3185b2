"""Dense LoRA on the kernels, where q, k and v are one product and the MLP is one op, against PEFT."""

import pytest
import safetensors.torch
import torch
from torch.autograd.graph import saved_tensors_hooks

from tests.support.adapters import peft_model, randomise
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import assert_rule, each_device, error
from twinpass import load_model, lora
from twinpass.ops.lora import frozen_passes

IDS = torch.tensor(random_prompts(7, 7))
POSITIONS = torch.arange(7).expand(2, -1)  # With these, attention runs on our kernel.
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 64}


def loss_and_gradients(model):
    """Return the loss, and the trainable parameters' gradients as one vector, in the order of the modules."""
    loss = model(IDS, labels=IDS, position_ids=POSITIONS).loss
    gradients = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.fixture
def base_products(monkeypatch):
    """A list that gets the shape of the weight in each base product of a frozen projection that is one matrix."""
    shapes = []
    linear = frozen_passes.linear

    def record(x, weight, bias, backend):
        shapes.append(tuple(weight.shape))
        return linear(x, weight, bias, backend=backend)

    monkeypatch.setattr(frozen_passes, "linear", record)
    return shapes


@each_device
@pytest.mark.parametrize(("family", "targets"), [("qwen3", PROJECTIONS), ("qwen2", ["q_proj", "v_proj", "up_proj"])])
def test_gradients_are_pefts_with_one_product_for_each_input(tiny, tmp_path, base_products, device, family, targets):
    folder = tiny(family, **SMALL)
    patterns = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"up_proj": 9}}
    oracle = peft_model(folder, torch.float64, target_modules=targets, target_parameters=None, **patterns)
    oracle.save_pretrained(tmp_path)
    model = lora.load(load_model(folder, "float32", device, backend="triton"), tmp_path)
    _, gradients = loss_and_gradients(model)
    assert error(gradients, loss_and_gradients(oracle)[1]) < 1e-5
    assert base_products.count((128, 32)) == 4  # q, k and v, and gate and up, in both layers


@each_device
def test_a_hook_is_called_and_a_moved_model_gives_the_same(tiny, tmp_path, device):
    model = load_model(tiny(num_hidden_layers=1, **SMALL), "float16", device, backend="triton")
    randomise(lora.add(model, rank=4)).float()
    _, fused = loss_and_gradients(model)
    calls = []
    layer = model.model.layers[0]
    for module in (layer.self_attn.k_proj, layer.mlp.down_proj):
        module.register_forward_hook(lambda *_: calls.append(1))
    _, hooked = loss_and_gradients(model)
    assert len(calls) == 2
    assert error(fused, hooked) < 1e-5


@each_device
def test_a_model_whose_weights_were_stacked_merges_and_saves(tiny, tmp_path, device):
    model = randomise(lora.add(load_model(tiny(num_hidden_layers=1, **SMALL), "float32", device, backend="triton")))
    with torch.no_grad():
        expected = model(IDS).logits
    lora.merge(model).save_pretrained(tmp_path)
    assert error(reference_model(tmp_path)(IDS).logits, expected) < 1e-5


@each_device
def test_safetensors_saves_and_loads_a_model_whose_weights_were_stacked(tiny, tmp_path, device):
    model = lora.add(load_model(tiny(num_hidden_layers=1, **SMALL), "float16", device, backend="triton"))
    weight = model.model.layers[0].self_attn.k_proj.weight
    expected = weight.clone()
    safetensors.torch.save_model(model, str(tmp_path / "model.safetensors"))
    model.state_dict()["model.layers.0.self_attn.k_proj.weight"].zero_()
    assert not weight.any()
    safetensors.torch.load_model(model, tmp_path / "model.safetensors")
    assert torch.equal(weight, expected)


@each_device
def test_weights_can_train_after_a_merge_in_inference_mode(tiny, device):
    model = load_model(tiny(num_hidden_layers=1, **SMALL), "float32", device, backend="triton")
    with torch.inference_mode():
        lora.merge(lora.add(model))
    projection = model.model.layers[0].mlp.up_proj.requires_grad_()
    projection(torch.ones(2, 32, device=device)).sum().backward()
    assert (projection.weight.grad == 2).all()


@each_device
def test_the_backward_pass_keeps_no_output_of_swiglu(tiny, device):
    folder = tiny(num_hidden_layers=1, **SMALL | {"intermediate_size": 40})
    model = lora.add(load_model(folder, "float32", device, backend="triton"))
    shapes = []
    with saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
        model(IDS, labels=IDS, position_ids=POSITIONS)
    assert (IDS.numel(), 80) in shapes
    assert (IDS.numel(), 40) not in shapes


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_in_bfloat16_keep_the_error_rule(tiny, autocast):
    def gradients(backend, dtype):
        model = load_model(tiny(**SMALL), "bfloat16", "cuda", backend=backend)
        torch.manual_seed(0)
        randomise(lora.add(model))
        if dtype == torch.float64:
            model.double()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast and dtype != torch.float64):
            return loss_and_gradients(model)[1]

    fast = gradients("triton", torch.bfloat16)
    assert_rule(fast, gradients("torch", torch.bfloat16), gradients("torch", torch.float64), torch.bfloat16)
