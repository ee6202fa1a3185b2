import pytest
import torch
from torch import nn

from tests.support.oracle import assert_matches, everything, greedy, random_prompts, reference_model
from tests.support.rule import error
from twinpass import LLM


def outputs_of(model, names):
    seen = {name: [] for name in names}
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, __, y, own=seen[name]: own.append(y))
    return seen


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_each_module_of_transformers_takes_a_hook_on_its_own(tiny, family):
    reference, (prompt,) = reference_model(tiny(family)), random_prompts(9)
    names = [name for name, _ in reference.named_modules() if name not in ("", "model.layers")]
    expected = outputs_of(reference, names)
    reference(torch.tensor([prompt]), logits_to_keep=1)
    llm = LLM(tiny(family), device="cpu", enforce_eager=True, enable_prefix_caching=False)
    for name in names:
        seen = []
        with llm.model.get_submodule(name).register_forward_hook(lambda _, __, y, seen=seen: seen.append(y)):
            llm.generate(prompt, greedy(2), use_tqdm=False)
        assert len(seen) == 2, name
        ours, theirs = (y if isinstance(y, torch.Tensor) else y[0] for y in (seen[0], expected[name][0]))
        assert error(ours, theirs[0]) < 1e-5, name


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.1.mlp.up_proj", "model.layers.0.self_attn.k_norm"])
def test_a_hook_can_steer(tiny, name):
    llm, reference = LLM(tiny(), device="cpu", enforce_eager=True), reference_model(tiny())
    for model in (llm.model, reference):
        model.get_submodule(name).register_forward_hook(lambda _, __, y: y + 0.5, prepend=True)
    assert_matches(llm.generate(random_prompts(5, 12), everything(), use_tqdm=False), reference)


def test_changed_and_replaced_modules_take_effect(tiny):
    llm, reference = LLM(tiny(), device="cpu", enforce_eager=True), reference_model(tiny())
    replacement = nn.Linear(48, 80)
    for model in (llm.model, reference):
        first, second = model.model.layers
        first.self_attn.k_proj.weight.data.mul_(-1)
        second.self_attn.v_proj.weight.data = second.self_attn.v_proj.weight.data * 2
        first.mlp.gate_proj, second.mlp.act_fn = replacement, nn.Tanh()
    assert_matches(llm.generate(random_prompts(5, 12), everything(), use_tqdm=False), reference)
