"""An exact RWKV-7 or RWKV-X gives the trainer's logprobs, however its prompts are cut and its requests batched."""

import pytest
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.adapters import randomise
from tests.support.exactness import gap, results, shuffled
from tests.support.interpreter import dot_in_order
from tests.support.oracle import random_prompts
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import LLM, SamplingParams, load_model, lora

ROOM = {"block_size": 16, "max_num_seqs": 8, "num_kv_blocks": 128, "max_model_len": 512}


@pytest.fixture(autouse=True)
def _sums_in_order(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)


def sampling(count, tokens, prompt_logprobs=0):
    options = {"max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": prompt_logprobs}
    return [SamplingParams(temperature=1, seed=seed, **options) for seed in range(count)]


def exact_engine(folder, dtype, device, **options):
    """Return an exact engine whose slots hold NaN."""
    llm = LLM(folder, dtype, device, "triton", exact=True, **options)
    for group in llm.engine.runner.cache.slot_groups:
        for states in group.tensors.values():
            states.fill_(float("nan"))
    return llm


@pytest.mark.interpreter
def test_rwkv_x_in_the_interpreter(tmp_path):
    folder = save_random(tmp_path, **SPARSE | {"num_hidden_layers": 2, "moba_chunk_size": 2, "hidden_size": 16})
    llm = exact_engine(folder, "float16", "cpu", max_num_seqs=2, num_kv_blocks=16, max_num_batched_tokens=5)
    outputs = llm.generate(random_prompts(6, 2), sampling(2, 2), use_tqdm=False)
    assert gap(load_model(folder, "float16", "cpu", "triton", exact=True), outputs, [1, 1], 2) == 0
    assert gap(load_model(folder, "float64", "cpu"), outputs, [1, 1], 2) < 0.05


@pytest.fixture(params=[[], [1]], ids=["rwkv7", "rwkv_x"])
def wide_heads(request, tmp_path):
    """The folder of a model with a real one's head size, and chunks of which a long prompt drops some."""
    sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 3}
    chunking = {"moba_layers": request.param, "moba_chunk_size": 64, "moba_past_chunks": 2}
    return save_random(tmp_path, **sizes | chunking)


@pytest.mark.gpu
def test_any_cut_any_batch_and_an_adapter(wide_heads):
    trainers = {name: load_model(wide_heads, "bfloat16", exact=True) for name in (None, "adapter")}
    randomise(lora.add(trainers["adapter"], rank=8), seed=0)
    engines = [exact_engine(wide_heads, "bfloat16", "cuda", max_num_batched_tokens=size, **ROOM) for size in (512, 27)]
    for llm in engines:
        llm.update_adapter("adapter", trainers["adapter"])

    prompts = random_prompts(1, 2, 63, 64, 130, 300)
    params = sampling(len(prompts), 70)
    adapters = [None, "adapter"] * 3
    outputs = shuffled(engines[0], prompts, params, adapters, batch=6, seed=0)
    assert results(outputs) == results(shuffled(engines[1], prompts, params, adapters, batch=2, seed=1))
    for first, trainer in enumerate(trainers.values()):
        for batch in (1, 3):
            assert gap(trainer, outputs[first::2], [1] * 3, batch) == 0


@pytest.mark.gpu
def test_prompts_that_resume_from_snapshots_and_are_preempted(wide_heads):
    llm = exact_engine(wide_heads, "bfloat16", "cuda", max_num_batched_tokens=512, **ROOM | {"num_kv_blocks": 36})
    system, *questions = random_prompts(200, 1, 9, 40, 77)
    params = sampling(len(questions), 90, prompt_logprobs=None)
    first_turn = llm.generate([system + question for question in questions], params, use_tqdm=False)
    chats = [output.prompt_token_ids + output.outputs[0].token_ids + [7, 8] for output in first_turn]
    second_turn = llm.generate(chats, params, use_tqdm=False)
    assert any(output.num_cached_tokens for output in first_turn)
    if llm.engine.runner.cache.paged_groups:  # The pages are too few for all requests, or to keep their answers.
        assert llm.engine.scheduler.preemptions
    else:
        assert all(output.num_cached_tokens > len(system) for output in second_turn)
    assert gap(load_model(wide_heads, "bfloat16", exact=True), first_turn + second_turn, [1] * 8, batch=3) == 0
