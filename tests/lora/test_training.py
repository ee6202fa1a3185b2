"""Adding an adapter with `lora.add`, training it, and merging it with `lora.merge`."""

import pytest
import torch

from tests.support.adapters import ATTENTION, randomise
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import default_backends, each_device, error
from twinpass import load_model, lora, parity

IDS = torch.tensor(random_prompts(9, 9))
EVERYTHING = [*ATTENTION, "gate", "gate_proj", "up_proj", "down_proj"]


def trainable_parameters(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def loss(model):
    return model(IDS, labels=IDS).loss


def test_a_new_adapter_changes_nothing_and_freezes_the_rest(tiny):
    model = load_model(tiny("qwen3_moe", mlp_only_layers=[1]), "bfloat16", "cpu")
    before = model(IDS).logits
    assert lora.add(model, rank=4, rank_pattern={"experts.down_proj": 2}) is model
    assert torch.equal(model(IDS).logits, before)
    shapes = {
        name.removeprefix("model.layers."): list(factor.shape) for name, factor in trainable_parameters(model).items()
    }
    assert len(shapes) == 2 * (8 + 2 + 3)  # A and B for both layers' attention, the experts, and the dense MLP
    assert shapes["0.mlp.experts.lora.gate_up_proj.B"] == [5, 40, 4]
    assert shapes["0.mlp.experts.lora.down_proj.A"] == [5, 2, 20]
    assert shapes["1.mlp.down_proj.lora.A"] == [4, 80]
    assert {factor.dtype for factor in trainable_parameters(model).values()} == {torch.float32}


@default_backends
@pytest.mark.parametrize("targets", [None, EVERYTHING, ["experts.up_proj"], ["q_proj"], r".*\.0\..*(gate|o_proj)"])
def test_merging_keeps_the_function_and_gives_a_model_that_transformers_loads(tiny, tmp_path, device, targets):
    model = load_model(tiny("qwen3_moe"), "float32", device)
    before = model(IDS).logits
    randomise(lora.add(model, rank=3, alpha=5, targets=targets, use_rslora=True))
    expected = model(IDS).logits
    assert error(expected, before) > 0.01
    with pytest.raises(ValueError, match=r"lora\.merge first"):
        model.save_pretrained(tmp_path)
    lora.merge(model).save_pretrained(tmp_path)
    assert error(reference_model(tmp_path)(IDS).logits, expected) < 1e-5


@each_device
def test_three_steps_move_every_tensor_of_a_used_expert(tiny, device):
    def avoid_the_fifth_expert(router, args, routing):
        return routing._replace(ids=routing.ids % 4)

    model = load_model(tiny("qwen3_moe", num_hidden_layers=1), "float32", device, backend="triton")
    lora.add(model, rank=3, alpha=5, targets=EVERYTHING)
    model.model.layers[0].mlp.gate.register_forward_hook(avoid_the_fifth_expert)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimiser = torch.optim.AdamW(trainable_parameters(model).values(), lr=1e-2, weight_decay=0)
    for _ in range(3):
        optimiser.zero_grad()
        loss(model).backward()
        optimiser.step()
    for name, parameter in model.named_parameters():
        moved = parameter != before[name]
        if "experts.lora" in name:
            assert moved.flatten(1).any(1).tolist() == [True] * 4 + [False], name
        else:
            assert bool(moved.any()) == (".lora." in name), name


@default_backends
def test_gradcheck(tiny, device):
    model = load_model(tiny("qwen3_moe", num_hidden_layers=1), "float32", device)
    randomise(lora.add(model, rank=2, alpha=5, targets=EVERYTHING))
    parity.gradcheck(model, loss, samples=4, only="gate|down_proj|v_proj").raise_if_failed()


@pytest.mark.parametrize("target", ["self_attn.o_proj", "mlp.experts.down_proj"])
def test_dropout_acts_in_training_and_keeps_the_mean(tiny, target):
    model = load_model(tiny("qwen3_moe"), device="cpu")
    randomise(lora.add(model, rank=3, alpha=300, targets=[target], dropout=0.25))
    module = model.model.layers[0].get_submodule(target.removesuffix(".down_proj"))
    x = torch.randn(1, getattr(module, "in_features", 48)).expand(4000, -1)  # one token, many times
    expert_ids = torch.tensor([[1, 3]]).expand(4000, 2)
    args = (x,) if "o_proj" in target else (x, expert_ids, torch.ones(4000, 2))
    without_dropout = module(*args)
    assert error(without_dropout, without_dropout[:1].expand_as(without_dropout)) < 1e-6
    with_dropout = module.train()(*args)
    assert error(with_dropout.mean(0), without_dropout[0]) < 0.05
    assert error(with_dropout, without_dropout) > 0.2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"targets": ["q_proj", "w1"]}, r"targets=\['w1'\] matches no weight"),
        ({"targets": ["lm_head"]}, "matches no weight"),
        ({"targets": []}, "matches no weight"),
        ({"targets": "("}, "not a regular expression"),
        ({"rank": 0}, "rank must be an integer"),
        ({"alpha": float("nan")}, "finite"),
        ({"dropout": 1}, "below 1"),
        ({"rank_pattern": {"gate": 2}}, "'gate' matches no adapted weight"),
    ],
)
def test_bad_arguments_change_nothing(tiny, options, cause):
    model = load_model(tiny("qwen3_moe"), device="cpu")
    names = list(trainable_parameters(model))
    with pytest.raises(ValueError, match=cause):
        lora.add(model, **options)
    assert list(trainable_parameters(model)) == names


def test_calls_in_the_wrong_order_or_on_the_wrong_model(tiny):
    model = load_model(tiny(), device="cpu")
    with pytest.raises(ValueError, match="has no adapter"):
        lora.merge(model)
    with pytest.raises(ValueError, match="already has an adapter"):
        lora.add(lora.add(model))
    model.model.layers[1].mlp.up_proj.lora.B.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj is not finite"):
        lora.merge(model)
    with pytest.raises(ValueError, match=r"twinpass\.hf\.fuse"):
        lora.add(reference_model(tiny()))
