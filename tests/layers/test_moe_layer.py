"""The MoE sublayer's options that no comparison with transformers' models shows."""

import pytest
import torch
from torch import nn

from tests.support.adapters import randomise
from tests.support.rule import each_device, error
from twinpass import lora, ops
from twinpass.layers import MLP, MoE
from twinpass.layers.moe import Routing, count_active_weights, load_balancing_loss, moe_beside_mlp
from twinpass.ops.moe.arguments import SigmoidScoring


def stacked_moe(device="cpu", backend="torch"):
    """Return a layer with a gated shared expert, whose weights are stacked as in the engine."""
    moe = MoE(32, 16, 8, 2, shared_intermediate=24, shared_gate=True, backend=backend).to(device)
    moe.shared_expert.stack()
    return moe


def by_definition(moe, x):
    _, weights, ids = moe.gate(x)
    return moe.experts(x, ids, weights) + moe.shared_expert_gate(x).sigmoid() * moe.shared_expert(x)


@each_device
@pytest.mark.parametrize("tokens", [1, 5])
@torch.no_grad()
def test_one_op_runs_the_shared_expert_in_the_engine(device, tokens, monkeypatch):
    moe = stacked_moe(device, "triton")
    x = torch.randn(tokens, 32, device=device)
    expected = by_definition(moe, x)
    monkeypatch.setattr(MLP, "forward_projected", None)
    assert error(moe(x), expected) < 1e-5


@pytest.mark.parametrize(
    "name", ["experts", "shared_expert", "shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate"]
)
@torch.no_grad()
def test_hooks_beside_a_shared_expert_are_honoured(name):
    moe = stacked_moe()
    x = torch.randn(5, 32)
    before = moe(x)
    moe.get_submodule(name).register_forward_hook(lambda module, args, output: 3 * output)
    assert error(moe(x), by_definition(moe, x)) < 1e-5
    assert error(moe(x), before) > 0.01


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@torch.no_grad()
def test_a_shared_expert_that_is_no_submodule(activation):
    moe = MoE(32, 16, 8, 2)
    mlp = MLP(32, 24, activation=activation)
    mlp.stack()
    x = torch.randn(5, 32)
    assert error(moe_beside_mlp(moe, mlp, x), moe(x) + mlp(x)) < 1e-5
    moe.register_forward_hook(lambda module, args, output: 0 * output)
    assert error(moe_beside_mlp(moe, mlp, x), mlp(x)) < 1e-5


@each_device
def test_adapters_on_a_sigmoid_router_and_a_shared_expert_equal_merged_weights(device):
    moe = MoE(32, 16, 8, 2, sigmoid=SigmoidScoring(2, 1), shared_intermediate=24, shared_gate=True, backend="triton")
    targets = ["gate", "shared_expert_gate", "gate_proj", "up_proj", "down_proj"]
    randomise(lora.add(moe.to(device), rank=3, targets=targets))
    x = torch.randn(5, 32, device=device)
    adapted = moe(x)
    adapted.sum().backward()
    assert all(weight.grad.any() for weight in moe.parameters() if weight.requires_grad)
    assert error(adapted, lora.merge(moe)(x)) < 1e-5


def test_casting_a_model_leaves_the_selection_bias_in_fp32():
    moe = MoE(32, 16, 8, 2, sigmoid=SigmoidScoring())
    bias = 7 + torch.arange(8) / 1000
    moe.gate.e_score_correction_bias.copy_(bias)
    nn.Sequential(moe).to(torch.bfloat16)
    assert moe.gate.weight.dtype == torch.bfloat16
    assert torch.equal(moe.gate.e_score_correction_bias, bias)
    assert moe.gate(torch.zeros(1, 32, dtype=torch.bfloat16)).ids.tolist() == [[7, 6]]
    assert moe.to("meta", torch.float16).gate.e_score_correction_bias.is_meta


def test_the_load_balancing_loss_of_sigmoid_scores():
    logits = torch.randn(50, 8, dtype=torch.float64)
    weights, ids = ops.moe_route(logits, 2, sigmoid=SigmoidScoring())
    probabilities = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
    expected = 8 * (ids.flatten().bincount(minlength=8).double() / 50) @ probabilities.mean(0)
    assert error(load_balancing_loss([Routing(logits, weights, ids)], sigmoid=True), expected) < 1e-12


def test_a_token_meets_its_share_of_the_experts_and_all_of_a_shared_one():
    moe = MoE(32, 16, 8, 2, bias=True, transposed=True, shared_intermediate=24, shared_gate=True)
    one_expert = 3 * 32 * 16 + 2 * 16 + 32
    router = 8 * 32 + 8
    assert count_active_weights(moe) == 2 * one_expert + router + 3 * 32 * 24 + 32
