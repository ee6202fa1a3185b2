"""Our kernels inside transformers and PEFT."""

import copy

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from tests.support.adapters import ATTENTION, EXPERTS, loaded_by_peft, peft_model, randomise
from tests.support.checkpoints import TINY
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import assert_rule, each_device, error
from twinpass import hf, ops

IDS = torch.tensor(random_prompts(9, 9))
ODD = {"hidden_size": 16, "moe_intermediate_size": 3, "num_experts": 11, "num_hidden_layers": 1}


def results(model, x):
    model.zero_grad()
    x = x.to(model.device, model.dtype).detach().requires_grad_()
    y = model(inputs_embeds=x, use_cache=False).logits
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    return {"output": y, "input": x.grad} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(ours, theirs, tolerance=1e-4):
    assert list(ours) == list(theirs)
    for name in ours:
        assert error(ours[name], theirs[name]) < tolerance, name


@pytest.fixture
def calls(monkeypatch):
    """The adapters that each call of our op got."""
    seen, op = [], ops.moe_experts
    monkeypatch.setattr(ops, "moe_experts", lambda *args, **kw: (seen.append(kw["lora"]), op(*args, **kw))[1])
    return seen


@each_device
def test_outputs_and_every_gradient_stay_the_same(tiny, device, calls):
    config = {"r": 16, "rank_pattern": dict.fromkeys(EXPERTS, 4), "target_parameters": [*EXPERTS, "mlp.gate.weight"]}
    model = peft_model(tiny("qwen3_moe", **ODD), use_rslora=True, **config).to(device)
    x, parameters = torch.randn(7, 13, 16), list(model.named_parameters())
    before = results(model, x)
    assert (len(before), calls) == (2 + 2 * 7, [])
    assert hf.fuse(model, backend="triton") is model
    assert_same(results(model, x), before)
    assert [list(own.a.shape) for own in (calls[0].gate_up, calls[0].down)] == [[11, 4, 16], [11, 4, 3]]
    assert [(name, id(own)) for name, own in model.named_parameters()] == [(name, id(own)) for name, own in parameters]


@pytest.mark.gpu
def test_bf16_by_the_rule(tiny):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 8}
    model = peft_model(tiny("qwen3_moe", **sizes), torch.bfloat16, r=16).cuda()
    x, choices = torch.randn(4, 64, 128).bfloat16(), torch.rand(256, 8).topk(2).indices.cuda()
    for layer in model.base_model.model.model.layers:  # so that no near-tie flips in one dtype alone
        layer.mlp.gate.register_forward_hook(lambda _, __, y: (y[0], y[0].gather(1, choices).softmax(1), choices))
    truth, plain = results(copy.deepcopy(model).double(), x), results(model, x)
    for name, fast in results(hf.fuse(model), x).items():
        assert_rule(fast, plain[name], truth[name], torch.bfloat16, name)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "mixtral"])
def test_without_an_adapter_for_this_instance_only(tiny, family, calls):
    model, other, x = reference_model(tiny(family)), reference_model(tiny(family)), torch.randn(2, 5, 48)
    hf.fuse(hf.fuse(model))
    before = results(other, x)
    assert not calls
    assert_same(results(model, x), before)
    assert len(calls) == 2
    assert_same(results(hf.unfuse(model), x), before, 1e-6)
    assert len(calls) == 2
    assert not any("forward" in vars(module) for module in model.modules())


def test_what_peft_can_do_goes_on_working(tiny, tmp_path):
    folder, x = tiny("qwen3_moe"), torch.randn(2, 5, 48)
    plain = peft_model(folder)
    plain.add_adapter("other", LoraConfig(r=2, lora_alpha=7, target_modules=ATTENTION, target_parameters=EXPERTS))
    fused = hf.fuse(copy.deepcopy(randomise(plain)))
    with fused.disable_adapter():
        assert error(fused(IDS).logits, reference_model(folder)(IDS).logits) < 1e-5
    fused.save_pretrained(tmp_path)
    assert error(loaded_by_peft(folder, tmp_path)(IDS).logits, fused(IDS).logits) < 1e-5
    twin = copy.deepcopy(fused)
    assert_same(results(twin, x), results(plain, x))
    assert all(parameter.grad is None for parameter in fused.parameters())
    for model in (plain, fused):
        model.base_model.set_adapter(["default", "other"])
        model.train().gradient_checkpointing_enable()
    assert_same(results(fused, x), results(plain, x))
    expected = plain(IDS).logits
    assert error(fused.merge_and_unload()(IDS).logits, expected) < 1e-5


def test_an_adapter_added_after_fusing_is_right(tiny):
    from peft import get_peft_model

    config = LoraConfig(r=3, lora_alpha=5, target_modules=ATTENTION, target_parameters=EXPERTS)
    late, x = randomise(get_peft_model(hf.fuse(reference_model(tiny("qwen3_moe"))), config)), torch.randn(2, 5, 48)
    assert_same(results(late, x), results(peft_model(tiny("qwen3_moe")), x))


def test_trainer(tiny, tmp_path):
    data, found = [{"input_ids": row, "labels": row} for row in random_prompts(*[9] * 6)], []
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd", "use_cpu": True}
    for change in (hf.fuse, hf.unfuse):
        model = change(peft_model(tiny("qwen3_moe")))
        arguments = TrainingArguments(tmp_path, report_to=[], gradient_checkpointing=True, **options)
        Trainer(model, arguments, train_dataset=data).train()
        found.append(model.eval()(IDS).logits)
    assert error(*found) < 1e-4 < 0.01 < error(found[0], peft_model(tiny("qwen3_moe"))(IDS).logits)


def test_models_that_cannot_be_fused(tiny):
    with pytest.raises(ValueError, match="no stacked experts"):
        hf.fuse(reference_model(tiny()))
    with pytest.raises(ValueError, match="activation GELU"):
        hf.fuse(reference_model(tiny("qwen3_moe", hidden_act="gelu")))
    with pytest.raises(ValueError, match="has_bias=True"):
        hf.fuse(AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", **TINY, num_local_experts=4)))
