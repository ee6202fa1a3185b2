"""Recurrent state in the prefix cache. Each answer is checked against the model's forward pass, which has no cache."""

import psutil
import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.family_rows import ROWS
from tests.support.oracle import assert_idle, greedy, random_prompts, run
from tests.support.rule import default_backends, error
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import LLM, load_model, lora

SMALL = {"max_num_seqs": 4, "block_size": 4, "num_kv_blocks": 128, "max_model_len": 200}
SCORED = greedy(6, logprobs=0)
hybrid_only = pytest.mark.parametrize("folder", ["qwen3_5"], indirect=True)


@pytest.fixture(scope="module", params=["rwkv7", "rwkv_x", "qwen3_5"])
def folder(request, tmp_path_factory, tiny):
    if request.param in ROWS:
        row = ROWS[request.param]
        return tiny(row.model_type, **row.tiny)
    return save_random(tmp_path_factory.mktemp("rwkv"), **(SPARSE if request.param == "rwkv_x" else {}))


def engine(folder, device="cpu", **options):
    llm = LLM(folder, "float32", device, **SMALL | options)
    llm.engine.overlap = True  # on the CPU too
    for group in llm.engine.runner.cache.slot_groups:
        for states in group.tensors.values():
            states[:, :-1] = torch.nan
    return llm


def cached_tokens(outputs):
    return [output.num_cached_tokens for output in outputs]


@torch.no_grad()
def assert_right(outputs, model):
    for output in outputs:
        for answer in output.outputs:
            expected = model.token_logprobs([output.prompt_token_ids + answer.token_ids])[0]
            assert error(answer.token_logprobs, expected[-len(answer.token_ids) :]) < 1e-4


@default_backends
def test_a_system_prompt_and_the_turns_of_a_chat_are_computed_once(folder, device):
    llm = engine(folder, device)
    system, reply, rewritten, *questions = random_prompts(21, 5, 7, 18, 3, 9, 6, 1)
    outputs = run(llm, [system + question for question in questions], [SCORED] * 4 + [greedy(3, logprobs=0, n=6)])
    assert cached_tokens(outputs) == [0, 20, 20, 20, 20]

    prompt, answer = outputs[0].prompt_token_ids, outputs[0].outputs[0].token_ids
    turns = run(llm, [prompt + answer + reply, prompt + rewritten + reply], SCORED)
    assert cached_tokens(turns) == [44, 36]
    assert_right(outputs + turns, load_model(folder, "float32", device))
    assert_idle(llm)


@hybrid_only
def test_each_adapter_has_its_own_snapshots(folder, tmp_path):
    llm, prompts = engine(folder), random_prompts(14)
    adapter = save_adapter(folder, tmp_path)
    outputs = [llm.generate(prompts, SCORED, use_tqdm=False, lora=name)[0] for name in (None, adapter, adapter, None)]
    assert cached_tokens(outputs) == [0, 0, 12, 12]
    assert_right(outputs[1:3], lora.load(load_model(folder, "float32", "cpu"), adapter))
    assert_right(outputs[::3], load_model(folder, "float32", "cpu"))


@hybrid_only
@pytest.mark.parametrize("event", ["reset", "sleep", "update_weights", "write_in_place"])
def test_snapshots_go_with_the_prefix_cache(folder, event):
    llm, prompts = engine(folder), random_prompts(14)
    model = load_model(folder, "float32", "cpu")
    run(llm, prompts, SCORED)
    if event == "reset":
        llm.reset_prefix_cache()
    elif event == "sleep":
        llm.sleep()
        llm.wake_up()
    else:
        embedding = model.model.embed_tokens.weight.data.uniform_(-1, 1)
        if event == "update_weights":
            llm.update_weights({"model.embed_tokens.weight": embedding})
        else:
            llm.model.model.embed_tokens.weight.data.copy_(embedding)
    outputs = run(llm, prompts * 2, SCORED)
    assert cached_tokens(outputs) == [0, 12]
    assert_right(outputs, model)


@hybrid_only
def test_hidden_states_are_whole_although_the_prompt_is_cached(folder):
    llm, prompts = engine(folder), random_prompts(14)
    first, again = (run(llm, prompts, greedy(2, hidden_states=[1]))[0] for _ in range(2))
    assert again.num_cached_tokens == 0
    assert error(again.outputs[0].hidden_states[1], first.outputs[0].hidden_states[1]) < 1e-5


@hybrid_only
def test_the_number_of_snapshots_follows_the_memory_or_the_argument(folder, monkeypatch):
    def num_snapshots(**options):
        return engine(folder, num_kv_blocks=1, **options).engine.runner.cache.num_slots - SMALL["max_num_seqs"]

    assert (num_snapshots(), num_snapshots(num_state_snapshots=3), num_snapshots(enable_prefix_caching=False)) == (
        32,
        3,
        0,
    )
    with pytest.raises(ValueError, match="num_state_snapshots needs enable_prefix_caching"):
        num_snapshots(num_state_snapshots=3, enable_prefix_caching=False)

    cache = engine(folder).engine.runner.cache
    budget = (SMALL["max_num_seqs"] + 1 + 4 * 6) * cache.slot_bytes + 2 * cache.page_bytes
    memory = psutil.virtual_memory()._replace(available=4 * budget)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert num_snapshots() == 6
    with pytest.raises(ValueError, match=r"num_state_snapshots=1000 needs .* lower it or leave it out"):
        num_snapshots(num_state_snapshots=1000)
