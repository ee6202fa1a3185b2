"""`lora.add` and `lora.merge`."""

import pytest
import torch

from tests.support.adapters import ATTENTION, randomise
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import default_backends, each_device, error
from twinpass import load_model, lora, parity

IDS = torch.tensor(random_prompts(9, 9))
EVERYTHING = [*ATTENTION, "gate", "gate_proj", "up_proj", "down_proj"]


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def loss(model):
    return model(IDS, labels=IDS).loss


def test_a_new_adapter_changes_nothing_and_freezes_the_rest(tiny):
    model = load_model(tiny("qwen3_moe", mlp_only_layers=[1]), "bfloat16", "cpu")
    before = model(IDS).logits
    assert lora.add(model, 4, rank_pattern={"experts.down_proj": 2}) is model
    assert torch.equal(model(IDS).logits, before)
    shapes = {name.removeprefix("model.layers."): list(own.shape) for name, own in trained(model).items()}
    assert len(shapes) == 2 * (8 + 2 + 3)
    assert shapes["0.mlp.experts.lora.gate_up_proj.B"] == [5, 40, 4]
    assert (shapes["0.mlp.experts.lora.down_proj.A"], shapes["1.mlp.down_proj.lora.A"]) == ([5, 2, 20], [4, 80])
    assert {own.dtype for own in trained(model).values()} == {torch.float32}


@default_backends
@pytest.mark.parametrize("targets", [None, EVERYTHING, ["experts.up_proj"], ["q_proj"], r".*\.0\..*(gate|o_proj)"])
def test_merging_keeps_the_function_and_gives_a_model_that_transformers_loads(tiny, tmp_path, device, targets):
    model = load_model(tiny("qwen3_moe"), "float32", device)
    before = model(IDS).logits
    expected = randomise(lora.add(model, 3, 5, targets, use_rslora=True))(IDS).logits
    assert error(expected, before) > 0.01
    with pytest.raises(ValueError, match=r"lora\.merge first"):
        model.save_pretrained(tmp_path)
    lora.merge(model).save_pretrained(tmp_path)
    assert error(reference_model(tmp_path)(IDS).logits, expected) < 1e-5


@each_device
def test_three_steps_move_every_tensor_of_a_used_expert(tiny, device):
    model = lora.add(load_model(tiny("qwen3_moe", num_hidden_layers=1), "float32", device, "triton"), 3, 5, EVERYTHING)
    model.model.layers[0].mlp.gate.register_forward_hook(lambda _, __, y: y._replace(ids=y.ids % 4))
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimiser = torch.optim.AdamW(trained(model).values(), 1e-2, weight_decay=0)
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
    model = randomise(lora.add(load_model(tiny("qwen3_moe", num_hidden_layers=1), "float32", device), 2, 5, EVERYTHING))
    parity.gradcheck(model, loss, samples=4, only="gate|down_proj|v_proj").raise_if_failed()


@pytest.mark.parametrize("target", ["self_attn.o_proj", "mlp.experts.down_proj"])
def test_dropout_acts_in_training_and_keeps_the_mean(tiny, target):
    model = randomise(lora.add(load_model(tiny("qwen3_moe"), device="cpu"), 3, 300, [target], dropout=0.25))
    module = model.model.layers[0].get_submodule(target.removesuffix(".down_proj"))
    x = torch.randn(1, getattr(module, "in_features", 48)).expand(4000, -1)
    args = (x,) if "o_proj" in target else (x, torch.tensor([[1, 3]]).expand(4000, 2), torch.ones(4000, 2))
    usual = module(*args)
    assert error(usual, usual[:1].expand_as(usual)) < 1e-6
    dropped = module.train()(*args)
    assert error(dropped.mean(0), usual[0]) < 0.05 < 0.2 < error(dropped, usual)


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
    names = list(trained(model))
    with pytest.raises(ValueError, match=cause):
        lora.add(model, **options)
    assert list(trained(model)) == names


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
