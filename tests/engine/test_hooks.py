import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.support.oracle import assert_matches, greedy, random_prompts, reference_model, run
from tests.support.rule import default_backends, error
from twinpass import LLM
from twinpass.train import Optimiser


def outputs_of(model, names):
    seen = {name: [] for name in names}
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, __, y, outputs=seen[name]: outputs.append(y))
    return seen


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_each_module_of_transformers_takes_a_hook_on_its_own(tiny, family):
    reference, (prompt,) = reference_model(tiny(family)), random_prompts(9)
    names = [name for name, _ in reference.named_modules() if name not in ("", "model.layers")]
    expected = outputs_of(reference, names)
    reference(torch.tensor([prompt]), logits_to_keep=1)
    llm = LLM(tiny(family), device="cpu", enforce_eager=True, block_size=4)
    for name in names:
        seen = []
        with llm.model.get_submodule(name).register_forward_hook(lambda _, __, y, seen=seen: seen.append(y)):
            llm.generate(prompt, greedy(2), use_tqdm=False)
        assert len(seen) == 2, name
        ours, theirs = (y if isinstance(y, torch.Tensor) else y[0] for y in (seen[0], expected[name][0]))
        assert error(ours, theirs[0]) < 1e-5, name


def check(llm, reference):
    """Returns how many tokens came from the prefix cache."""
    outputs = llm.generate(random_prompts(5, 20), greedy(logprobs=2), use_tqdm=False)
    assert_matches(outputs, reference)
    return sum(output.num_cached_tokens for output in outputs)


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.k_norm"])
def test_a_hook_can_steer_and_leaves_nothing_in_the_prefix_cache(tiny, name):
    llm, reference = LLM(tiny(), device="cpu", enforce_eager=True, block_size=8), reference_model(tiny())
    check(llm, reference)
    hooks = [m.get_submodule(name).register_forward_hook(lambda _, __, y: y + shift) for m in (llm.model, reference)]
    for shift in (0.5, -1):  # noqa: B007 (the hooks read it)
        assert check(llm, reference) == 0
    for hook in hooks:
        hook.remove()
    assert [check(llm, reference), check(llm, reference)] == [0, 16]


@default_backends
def test_changed_and_replaced_modules_take_effect(tiny, device):
    llm, reference = LLM(tiny(), device=device, block_size=8, num_kv_blocks=32), reference_model(tiny())
    check(llm, reference)
    for model in (llm.model, reference):
        with torch.no_grad():
            model.model.layers[0].self_attn.k_proj.weight.neg_()
    assert [check(llm, reference), check(llm, reference)] == [0, 16]
    replacement = nn.Linear(48, 80)
    for model in (llm.model, reference):
        first, second = model.model.layers
        second.self_attn.v_proj.weight.data = second.self_attn.v_proj.weight.data * 2
        first.mlp.gate_proj, second.mlp.act_fn = copy.deepcopy(replacement).to(model.device), nn.Tanh()
    with pytest.warns(UserWarning, match="CUDA graphs are off") if device == "cuda" else nullcontext():
        assert check(llm, reference) == 0


def test_a_stream_that_outlives_a_change_publishes_nothing(tiny):
    llm, reference = LLM(tiny(), device="cpu", block_size=4), reference_model(tiny())
    stream = llm.stream("Hello, wor", greedy(40))
    next(stream)
    (old,) = llm.engine.scheduler.running
    for model in (llm.model, reference):
        with torch.no_grad():
            model.model.layers[0].self_attn.v_proj.weight.neg_()
    llm.generate([*old.token_ids, 1], greedy(1), use_tqdm=False)
    list(stream)
    assert_matches(llm.generate(old.token_ids, greedy(2, logprobs=0), use_tqdm=False), reference)


def test_a_sibling_that_forks_after_a_change_publishes_nothing(tiny):
    llm, reference = LLM(tiny(), device="cpu", block_size=4), reference_model(tiny())
    (prompt,) = random_prompts(12)
    requests = llm._make_requests([prompt], [greedy(6, n=2)], None)
    llm.engine.add(requests)
    llm.engine.step()
    for model in (llm.model, reference):
        model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    llm.reset_prefix_cache()
    while not requests[0].done:
        llm.engine.step()
    for later_prompt in (prompt[:9], [*prompt, 20]):
        assert_matches(llm.generate(later_prompt, greedy(2, logprobs=0), use_tqdm=False), reference)


def step_with(optimiser_class):
    def step(model):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        if optimiser_class is Optimiser:
            Optimiser(model).step(0.02)
        else:
            optimiser_class(model.parameters(), lr=0.02, fused=True).step()

    return step


def swap_two_heads(model):
    weight = model.model.layers[0].self_attn.v_proj.weight.data
    weight.copy_(weight.roll(32, 0))


def change_one_bit(model):
    model.model.layers[0].self_attn.q_proj.weight.data.view(torch.int32)[3, 5] ^= 1


@default_backends
@pytest.mark.parametrize("change", [step_with(torch.optim.AdamW), step_with(Optimiser), swap_two_heads, change_one_bit])
def test_a_write_that_torch_does_not_record_empties_the_prefix_cache(tiny, device, change):
    llm, reference = LLM(tiny(), device=device, block_size=8, num_kv_blocks=32), reference_model(tiny())
    assert [check(llm, reference), check(llm, reference)] == [0, 16]
    model = llm.model
    assert check(llm, reference) == 16
    change(model)
    reference.load_state_dict(model.state_dict())
    assert [check(llm, reference), check(llm, reference)] == [0, 16]


def test_a_change_that_is_undone_during_a_stream_leaves_nothing_cached(tiny):
    llm = LLM(tiny(), device="cpu", block_size=4)
    weight = llm.model.model.layers[0].self_attn.v_proj.weight.data
    stream = llm.stream("Hello, wor", greedy(40))
    next(stream)
    (sequence,) = llm.engine.scheduler.running
    weight.neg_()
    list(stream)
    weight.neg_()
    assert_matches(llm.generate(sequence.token_ids, greedy(2, logprobs=0), use_tqdm=False), reference_model(tiny()))


def test_a_global_hook_is_noticed_on_a_model_that_was_never_handed_out(tiny):
    llm = LLM(tiny(), device="cpu", block_size=4)
    prompts = random_prompts(12)
    run(llm, prompts, greedy(1))
    assert run(llm, prompts, greedy(1))[0].num_cached_tokens
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not run(llm, prompts, greedy(1))[0].num_cached_tokens
    run(llm, prompts, greedy(1))
    assert run(llm, prompts, greedy(1))[0].num_cached_tokens


def test_a_change_through_the_engine_is_noticed(tiny):
    llm = LLM(tiny(), device="cpu", block_size=4)
    prompts = random_prompts(12)
    run(llm, prompts, greedy(1))
    with torch.no_grad():
        llm.engine.model.model.layers[0].mlp.down_proj.weight.neg_()
    assert not run(llm, prompts, greedy(1))[0].num_cached_tokens


def test_generating_does_not_hand_the_model_out(tiny, monkeypatch):
    llm = LLM(tiny(), device="cpu")
    monkeypatch.delattr("twinpass.engine.core.checksum_weights")  # which reads every weight of a shared model
    run(llm, random_prompts(5), greedy(1, hidden_states=[0]))
