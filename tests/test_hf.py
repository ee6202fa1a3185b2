"""Our kernels inside transformers and PEFT."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from tests.support.adapters import ATTENTION, EXPERTS, loaded_by_peft, peft_model, randomise
from tests.support.checkpoints import TINY
from tests.support.family_rows import ROWS
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import assert_rule, each_device, error
from twinpass import hf, ops

IDS = torch.tensor(random_prompts(9, 9))
# Sizes that differ from each other and from the ranks, so that a mix-up of two dimensions shows.
ODD_SIZES = {"hidden_size": 16, "moe_intermediate_size": 3, "num_experts": 11, "num_hidden_layers": 1}


def results(model, x):
    """Return the logits for the embeddings x, and the gradients of x and of each parameter that trains, by name."""
    model.zero_grad()
    x = x.to(model.device, model.dtype).detach().requires_grad_()
    logits = model(inputs_embeds=x, use_cache=False).logits
    grad_output = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    logits.backward(grad_output.to(logits))
    grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {"output": logits, "input": x.grad} | grads


def identities(named_parameters):
    return [(name, id(parameter)) for name, parameter in named_parameters]


def assert_same(ours, theirs, tolerance=1e-4):
    assert list(ours) == list(theirs)
    for name in ours:
        assert error(ours[name], theirs[name]) < tolerance, name


@pytest.fixture
def calls(monkeypatch):
    """A list to which each call of `ops.moe_experts` appends the adapters that it got."""
    adapters = []
    moe_experts = ops.moe_experts

    def recording_moe_experts(*args, **kwargs):
        adapters.append(kwargs["lora"])
        return moe_experts(*args, **kwargs)

    monkeypatch.setattr(ops, "moe_experts", recording_moe_experts)
    return adapters


@each_device
def test_outputs_and_every_gradient_stay_the_same(tiny, device, calls):
    config = {"r": 16, "rank_pattern": dict.fromkeys(EXPERTS, 4), "target_parameters": [*EXPERTS, "mlp.gate.weight"]}
    model = peft_model(tiny("qwen3_moe", **ODD_SIZES), use_rslora=True, **config).to(device)
    x = torch.randn(7, 13, 16)
    parameters = list(model.named_parameters())
    before = results(model, x)
    assert len(before) == 2 + 2 * 7  # the output, the input, and A and B for each of seven weights
    assert calls == []
    assert hf.fuse(model, backend="triton") is model
    assert_same(results(model, x), before)
    assert calls[0].gate_up.a.shape == (11, 4, 16)
    assert calls[0].down.a.shape == (11, 4, 3)
    assert identities(model.named_parameters()) == identities(parameters)


@each_device
def test_gpt_oss_with_an_adapter_and_a_limit_that_bites(tiny, device, calls):
    model = peft_model(tiny("gpt_oss", **ROWS["gpt_oss"].tiny)).to(device)
    for module in filter(hf.is_experts, model.modules()):
        module.limit = 1.0
    x = torch.randn(1, 5, 48)
    before = results(model, x)
    assert_same(results(hf.fuse(model, backend="triton"), x), before)
    assert calls[0].gate_up.b.shape == (5, 160, 3)


@pytest.mark.gpu
def test_bf16_by_the_rule(tiny):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 8}
    model = peft_model(tiny("qwen3_moe", **sizes), torch.bfloat16, r=16).cuda()
    x = torch.randn(4, 64, 128).bfloat16()
    expert_ids = torch.rand(256, 8).topk(2).indices.cuda()

    def impose_routing(router, args, output):
        """Fix the choice of experts, so that no near-tie flips in one dtype alone."""
        logits = output[0]
        return logits, logits.gather(1, expert_ids).softmax(1), expert_ids

    for layer in model.base_model.model.model.layers:
        layer.mlp.gate.register_forward_hook(impose_routing)
    truth = results(copy.deepcopy(model).double(), x)
    plain = results(model, x)
    for name, fast in results(hf.fuse(model), x).items():
        assert_rule(fast, plain[name], truth[name], torch.bfloat16, name)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "mixtral", "gpt_oss"])
def test_without_an_adapter_for_this_instance_only(tiny, family, calls):
    folder = tiny(family, **ROWS[family].tiny)
    model = reference_model(folder)
    other_model = reference_model(folder)
    x = torch.randn(2, 5, 48)
    hf.fuse(hf.fuse(model))
    before = results(other_model, x)
    assert not calls
    assert_same(results(model, x), before)
    assert len(calls) == 2
    assert_same(results(hf.unfuse(model), x), before, 1e-6)
    assert len(calls) == 2
    assert not any("forward" in vars(module) for module in model.modules())


def test_what_peft_can_do_goes_on_working(tiny, tmp_path):
    folder = tiny("qwen3_moe")
    x = torch.randn(2, 5, 48)
    plain = peft_model(folder)
    plain.add_adapter("other", LoraConfig(r=2, lora_alpha=7, target_modules=ATTENTION, target_parameters=EXPERTS))
    fused = hf.fuse(copy.deepcopy(randomise(plain)))
    with fused.disable_adapter():
        assert error(fused(IDS).logits, reference_model(folder)(IDS).logits) < 1e-5
    fused.save_pretrained(tmp_path)
    assert error(loaded_by_peft(folder, tmp_path)(IDS).logits, fused(IDS).logits) < 1e-5
    fused_copy = copy.deepcopy(fused)
    assert_same(results(fused_copy, x), results(plain, x))
    assert all(parameter.grad is None for parameter in fused.parameters())
    for model in (plain, fused):
        model.base_model.set_adapter(["default", "other"])
        model.train().gradient_checkpointing_enable()
    assert_same(results(fused, x), results(plain, x))
    expected = plain(IDS).logits
    assert error(fused.merge_and_unload()(IDS).logits, expected) < 1e-5


def test_an_adapter_added_after_fusing_is_right(tiny):
    config = LoraConfig(r=3, lora_alpha=5, target_modules=ATTENTION, target_parameters=EXPERTS)
    fused = hf.fuse(reference_model(tiny("qwen3_moe")))
    adapted_late = randomise(get_peft_model(fused, config))
    x = torch.randn(2, 5, 48)
    assert_same(results(adapted_late, x), results(peft_model(tiny("qwen3_moe")), x))


def test_trainer(tiny, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in random_prompts(*[9] * 6)]
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd", "use_cpu": True}

    def logits_after_training(model):
        arguments = TrainingArguments(tmp_path, report_to=[], gradient_checkpointing=True, **options)
        Trainer(model, arguments, train_dataset=data).train()
        return model.eval()(IDS).logits

    fused_logits = logits_after_training(hf.fuse(peft_model(tiny("qwen3_moe"))))
    plain_logits = logits_after_training(hf.unfuse(peft_model(tiny("qwen3_moe"))))
    untrained_logits = peft_model(tiny("qwen3_moe"))(IDS).logits
    assert error(fused_logits, plain_logits) < 1e-4
    assert error(fused_logits, untrained_logits) > 0.01


def test_models_that_cannot_be_fused(tiny):
    with pytest.raises(ValueError, match="no stacked experts"):
        hf.fuse(reference_model(tiny()))
    with pytest.raises(ValueError, match="activation GELU"):
        hf.fuse(reference_model(tiny("qwen3_moe", hidden_act="gelu")))
    gpt_oss = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", **TINY, num_local_experts=4))
    experts = gpt_oss.model.layers[1].mlp.experts
    clamped_gate = experts._apply_gate
    experts._apply_gate = lambda projected: clamped_gate(projected).clamp(max=experts.limit)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts have a gate of their own"):
        hf.fuse(gpt_oss)
    experts.is_concatenated = True
    with pytest.raises(ValueError, match="is_transposed=True with is_concatenated=True"):
        hf.fuse(gpt_oss)
