"""A `Policy` samples from the weights as the last update left them, with the cache's memory lent in between."""

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.adapters import randomise
from tests.support.exactness import gap
from tests.support.family_rows import ROWS
from tests.support.interpreter import dot_in_order
from tests.support.oracle import random_prompts
from tests.support.rwkv_models import save_random
from twinpass import SamplingParams, load_model, lora
from twinpass.rl.sampling.policy import Policy
from twinpass.train import Optimiser

TEMPERATURE = 0.8
QUICK_FAMILIES = ("qwen2", "qwen3_5_moe", "rwkv_x")


def make_policy(model, **options):
    options = {"eos_token_ids": (), "max_model_len": 128, "max_num_seqs": 4} | options
    return Policy(model, **options)


def folder_of(family, tiny, tmp_path):
    if family.startswith("rwkv"):
        return save_random(tmp_path, moba_layers=[1] if family == "rwkv_x" else [])
    return tiny(ROWS[family].model_type, **ROWS[family].tiny)


def spoil_cache(policy):
    """Fill all but the scratch units with NaN, as memory that an update has used may be."""
    for group in policy.engine.runner.cache.groups:
        for name, description in group.spec.tensors(group.settings).items():
            if description.dtype.is_floating_point:
                group.tensors[name].narrow(description.axis + 1, 0, group.num_units).fill_(torch.nan)


def gaps_while_training(model, policy, optimiser, *, steps=2, lengths=(70, 3), max_tokens=3):
    """Return each step's gap. The prompts repeat, and one fills a page, so a stale prefix would be found."""
    prompts = [[token % model.config.vocab_size for token in prompt] for prompt in random_prompts(*lengths)]
    params = SamplingParams(temperature=TEMPERATURE, max_tokens=max_tokens, n=2, seed=0, logprobs=0)
    gaps = []
    first_logprobs = set()
    for _ in range(steps):
        with policy.sampling():
            spoil_cache(policy)
            outputs = policy.generate(prompts, params)
        gaps.append(gap(model, outputs, [TEMPERATURE] * len(prompts), len(prompts)))
        first_logprobs.add(outputs[0].outputs[0].token_logprobs[0])
        torch.cat(model.token_logprobs(prompts)).mean().backward()
        optimiser.step(lr=1e-2)
        optimiser.zero_grad()
    assert len(first_logprobs) == steps, "the updates changed nothing"
    return gaps


@pytest.mark.parametrize("adapts", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in QUICK_FAMILIES else pytest.mark.slow)
        for family in (*ROWS, "rwkv7", "rwkv_x")
    ],
)
def test_sampling_follows_the_updates(tiny, tmp_path, family, adapts):
    model = load_model(folder_of(family, tiny, tmp_path), "float64", "cpu")
    if adapts:
        randomise(lora.add(model, rank=3))
    model.gradient_checkpointing_enable()
    optimiser = Optimiser(model)  # before the engine stacks the weights that are their own masters
    weights_before = {name: weight.detach().clone() for name, weight in optimiser.weights.items()}
    assert max(gaps_while_training(model, make_policy(model), optimiser)) < 1e-6
    for name, weight in optimiser.weights.items():
        assert torch.equal(weight, optimiser.masters[name]), name
        assert "q_proj" not in name or not torch.equal(weight, weights_before[name]), name


def test_qlora_with_separate_adapters_of_the_experts_gate_and_up(tiny):
    model = load_model(tiny("qwen3_moe", hidden_size=64, moe_intermediate_size=32), device="cpu", quantization="nf4")
    randomise(lora.add(model, rank=3, targets=["q_proj", "gate", "experts.gate_proj", "experts.up_proj"]))
    assert max(gaps_while_training(model, make_policy(model), Optimiser(model))) < 1e-4


@pytest.mark.interpreter
@pytest.mark.slow
def test_the_gap_is_zero_in_the_interpreter(tiny, monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)
    model = randomise(lora.add(load_model(tiny(num_hidden_layers=1), "float16", "cpu", "triton", exact=True), rank=5))
    assert gaps_while_training(model, make_policy(model), Optimiser(model), lengths=(4, 2), max_tokens=2) == [0, 0]


def test_there_is_one_copy_of_the_weights_and_the_trained_model_stays_as_it_is(tiny):
    model = randomise(lora.add(load_model(tiny(), device="cpu"), rank=3, dropout=0.5)).train()
    names = list(model.state_dict())
    policy = make_policy(model)
    served = dict(policy.engine.whole_model.named_parameters())
    assert served.keys() == {name for name, _ in model.named_parameters() if ".lora." not in name}
    assert all(weight is model.get_parameter(name) for name, weight in served.items())
    with policy.sampling():
        outputs = policy.generate(random_prompts(5), SamplingParams(max_tokens=4, logprobs=0))
        assert all(module.training for module in model.modules())
        assert list(model.state_dict()) == names
    assert gap(model.eval(), outputs, [1.0], 1) < 1e-4  # so nothing was dropped out


def test_the_cache_holds_memory_and_prefixes_only_while_sampling(tiny):
    policy = make_policy(load_model(tiny(), device="cpu"))
    (group,) = policy.engine.runner.cache.groups
    storage = group.tensors["kv"].untyped_storage()
    prompts = random_prompts(70)
    for _ in range(2):
        assert storage.nbytes() == 0
        with policy.sampling():
            assert storage.nbytes() == policy.cache_bytes
            calls = [policy.generate(prompts, SamplingParams(max_tokens=1)) for _ in range(2)]
            assert [outputs[0].num_cached_tokens for outputs in calls] == [0, 64]
    assert group.num_units == 4 * 2  # what 4 sequences of 128 tokens need, and no more


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_a_cache_that_holds_each_prompt_once_runs_the_whole_batch_together(tiny, tmp_path, family):
    model = load_model(folder_of(family, tiny, tmp_path), device="cpu")
    policy = make_policy(model, max_model_len=192 + 64, max_num_seqs=8, num_generations=4, max_tokens=64)
    assert policy.engine.runner.cache.num_pages == 2 * 3 + 8 * 2  # where whole sequences would take 8 * 4
    batch_sizes = []
    policy.engine.observer = lambda step: batch_sizes.append(len(step.sampling_chunks))
    with policy.sampling():
        policy.generate(random_prompts(192, 191), SamplingParams(n=4, max_tokens=64))
    assert policy.engine.scheduler.preemptions == 0
    assert batch_sizes.count(8) >= 62


def test_the_given_end_tokens_end_a_sample(tiny):
    model = load_model(tiny(), device="cpu")
    policy = make_policy(model, eos_token_ids=range(model.config.vocab_size))
    with policy.sampling():
        (output,) = policy.generate([[1, 2]], SamplingParams(max_tokens=5))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (1, "stop")


def test_misuse_is_refused_and_an_error_gives_the_memory_back(tiny):
    policy = make_policy(load_model(tiny(), device="cpu"))
    with pytest.raises(RuntimeError, match="inside `with policy"):
        policy.generate([[1]], SamplingParams())
    with pytest.raises(RuntimeError, match="sampling already"), policy.sampling(), policy.sampling():
        pass
    with pytest.raises(ValueError, match="max_model_len=128"), policy.sampling():
        policy.generate([[1] * 128], SamplingParams())
    with pytest.raises(torch.OutOfMemoryError, match="Lower gpu_memory_utilization"), policy.sampling():
        raise torch.OutOfMemoryError
    assert policy.engine.asleep


def test_no_room_for_the_cache_is_an_out_of_memory_error(tiny, monkeypatch):
    def find_no_room(self):
        raise torch.OutOfMemoryError

    policy = make_policy(load_model(tiny(), device="cpu"))
    monkeypatch.setattr("twinpass.engine.cache.lending.HostMemory.map", find_no_room)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    with pytest.raises(torch.OutOfMemoryError, match="lower gpu_memory_utilization"), policy.sampling():
        pass
    assert policy.engine.asleep


def test_the_batch_is_lowered_to_the_recurrent_states_that_fit(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("twinpass.engine.cache.memory._device_memory", lambda *_: (2**30, 2_000_000))
    policy = make_policy(load_model(folder_of("rwkv", tiny, tmp_path), device="cpu"), max_num_seqs=512)
    assert policy.engine.config.max_num_seqs == 1_000_000 // policy.engine.runner.cache.slot_bytes < 512


def test_a_cache_too_small_for_one_episode_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("twinpass.engine.cache.memory._device_memory", lambda *_: (2**30, 140_000))
    with pytest.raises(ValueError, match="room for 64; lower max_tokens"):
        make_policy(load_model(tiny(), device="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "tuning"),
    [("qwen3", "lora"), ("qwen3", "whole"), ("qwen3_moe", "qlora"), ("qwen3_5", "lora"), ("rwkv_x", "whole")],
)
def test_the_gap_is_zero_and_the_graphs_survive(tiny, tmp_path, family, tuning):
    if tuning == "qlora":
        folder = tiny(family, hidden_size=64, moe_intermediate_size=64)
    else:
        folder = tiny() if family == "qwen3" else folder_of(family, tiny, tmp_path)
    model = load_model(folder, "bfloat16", "cuda", exact=True, quantization="nf4" if tuning == "qlora" else None)
    if tuning != "whole":
        randomise(lora.add(model, rank=11))
    model.train()
    optimiser = Optimiser(model)
    policy = make_policy(model)
    runner = policy.engine.runner

    def graphs():
        decode_graphs = runner.graphs if tuning == "whole" else runner.lora_pool.graphs
        return [id(decode_graphs[bucket].forward) for bucket in (1, 2, 4)]

    graphs_before = graphs()
    assert gaps_while_training(model, policy, optimiser, steps=3, max_tokens=40) == [0, 0, 0]
    assert graphs() == graphs_before
