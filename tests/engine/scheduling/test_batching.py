"""A request's result does not depend on what else the engine has done or is doing."""

import sys
import threading
from unittest.mock import patch

import pytest
import torch

from tests.support.oracle import (
    assert_idle,
    assert_matches,
    everything,
    greedy,
    ids,
    random_prompts,
    reference_model,
    run,
)
from twinpass import LLM, SamplingParams


@pytest.mark.parametrize("length", [8, 16, 17])
def test_a_prompt_that_is_cached_whole(make, tiny, length):
    llm, prompts = make(), random_prompts(length)
    first, second = (run(llm, prompts, greedy(logprobs=0)) for _ in range(2))
    assert (first[0].num_cached_tokens, second[0].num_cached_tokens) == (0, (length - 1) // 8 * 8)
    assert_matches(first + second, reference_model(tiny()))


def test_a_cached_prompt_still_gives_every_row(make, tiny):
    llm, prompts = make(), random_prompts(33)
    run(llm, prompts, greedy())
    for params in (greedy(hidden_states=[1]), greedy(prompt_logprobs=0), everything()):
        assert_matches(run(llm, prompts, params), reference_model(tiny()))


def test_a_page_is_known_by_all_that_precedes_it(make, tiny):
    llm, (a, b, shared) = make(), random_prompts(8, 8, 9)
    run(llm, [a + shared], greedy())
    outputs = run(llm, [b + shared, shared, a + shared], greedy(logprobs=0))
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 16]
    assert_matches(outputs, reference_model(tiny()))


def test_a_follow_up_reuses_the_answer(make, tiny):
    llm, (prompt, more) = make(), random_prompts(10, 3)
    follow_up = prompt + ids(run(llm, [prompt], greedy(25)))[0] + more
    outputs = run(llm, [follow_up], greedy(logprobs=0))
    assert outputs[0].num_cached_tokens == 32
    assert_matches(outputs, reference_model(tiny()))


def test_the_prefix_cache_can_be_off_or_reset(make):
    prompts, off, on = random_prompts(20), make(enable_prefix_caching=False), make()
    for llm in (off, on):
        run(llm, prompts, greedy())
    on.reset_prefix_cache()
    assert [run(llm, prompts, greedy())[0].num_cached_tokens for llm in (off, on)] == [0, 0]


def test_eight_seeded_requests_in_a_pool_that_holds_three(make):
    shared, *tails = random_prompts(16, *range(1, 9))
    prompts = [shared + tail for tail in tails]
    filters = [{}, {"top_k": 20}, {"top_p": 0.8}, {"min_p": 0.05, "frequency_penalty": 0.5}] * 2
    params = [SamplingParams(seed=i, max_tokens=30, ignore_eos=True, **more) for i, more in enumerate(filters)]
    llm = make(num_kv_blocks=18, max_num_batched_tokens=20)
    together = run(llm, prompts, params)
    assert llm.engine.scheduler.preemptions
    assert any(output.num_cached_tokens for output in together)
    alone = make(enable_prefix_caching=False)
    assert ids(together) == [
        ids(run(alone, [prompt], options))[0] for prompt, options in zip(prompts, params, strict=True)
    ]
    assert len({tuple(tokens) for tokens in ids(together)}) == 8
    assert_idle(llm)


def test_sixteen_prompts_over_the_token_budget_with_hidden_states(make, tiny):
    layers = [(-1,), (), (0, 2), (1, -2, -3)] * 4
    params = [greedy(1 + i % 5, hidden_states=numbers) for i, numbers in enumerate(layers)]
    outputs = run(make(max_num_batched_tokens=32), random_prompts(*range(20, 36)), params)
    assert [tuple(output.outputs[0].hidden_states) for output in outputs] == layers
    assert_matches(outputs, reference_model(tiny()))


def test_requests_that_end_at_different_steps_while_others_wait(make, tiny):
    prompts, llm = random_prompts(*range(3, 15)), make(max_num_seqs=3)
    full = ids(run(make(), prompts, greedy(12)))
    # Odd requests end on a token that the host sees a step late, and even ones on a length that it foresees.
    params = [everything(12, stop_token_ids=[full[i][i]]) if i % 2 else everything(i + 1) for i in range(12)]
    outputs = run(llm, prompts, params)
    assert ids(outputs) == [tokens[: tokens.index(tokens[i]) + 1 if i % 2 else i + 1] for i, tokens in enumerate(full)]
    assert [output.outputs[0].finish_reason for output in outputs] == ["length", "stop"] * 6
    assert_matches(outputs, reference_model(tiny()))
    assert_idle(llm)


@pytest.mark.parametrize("limits", [{"max_model_len": 24}, {"num_kv_blocks": 3}])
def test_growing_into_a_limit_ends_with_length(make, tiny, limits):
    outputs = run(make(**limits), random_prompts(10, 23), everything(None))
    total = 24 if "max_model_len" in limits else 25  # the last token needs no KV
    assert [len(tokens) for tokens in ids(outputs)] == [total - 10, total - 23]
    assert [output.outputs[0].finish_reason for output in outputs] == ["length"] * 2
    assert_matches(outputs, reference_model(tiny()))


@pytest.mark.parametrize("length", [1, 8, 9, 21])
@pytest.mark.parametrize("caching", [False, True])
def test_samples_share_one_prefill(make, tiny, length, caching):
    llm = make(enable_prefix_caching=caching)
    with patch.object(llm.engine.runner, "forward", wraps=llm.engine.runner.forward) as forward:
        outputs = run(llm, random_prompts(length), everything(6, n=4, temperature=1, seed=3))
    assert sum(call.args[0].num_tokens for call in forward.call_args_list) == length - 1 + 4 * 6
    assert [sample.index for sample in outputs[0].outputs] == [0, 1, 2, 3]
    assert len({tuple(tokens) for tokens in ids(outputs)}) == 4
    assert_matches(outputs, reference_model(tiny()), argmax=False)
    assert_idle(llm)


def test_more_samples_than_seats_or_pages(make, tiny):
    prompts, params = random_prompts(19, 5), everything(14, n=7, temperature=1, seed=3, presence_penalty=1)
    llm = make(max_num_seqs=4, num_kv_blocks=9, max_num_batched_tokens=7)
    outputs = run(llm, prompts, params)
    assert llm.engine.scheduler.preemptions
    assert ids(outputs) == ids(run(make(), prompts, params))
    assert_matches(outputs, reference_model(tiny()), argmax=False)
    assert_idle(llm)


def test_the_engine_seed_fixes_unseeded_requests(make):
    prompts, params = random_prompts(5) * 2, SamplingParams(max_tokens=10, ignore_eos=True)
    state = torch.get_rng_state()
    first, again, other = (ids(run(make(seed=seed), prompts, params)) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]
    assert torch.equal(state, torch.get_rng_state())


def test_threads_share_an_engine(make):
    llm, prompts, results = make(max_num_batched_tokens=16), random_prompts(9, 30, 14, 3), {}
    expected = ids(run(make(), prompts, greedy(20)))

    def work(i):
        results[i] = ids(run(llm, [prompts[i]], greedy(20)))[0]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[i] for i in range(4)] == expected
    assert_idle(llm)


def test_two_engines_take_turns(make, tiny):
    engines, params = [make(tiny("qwen2")), make(tiny("llama"))], greedy(12)
    expected = [run(llm, "Hello", params)[0].outputs[0].text for llm in engines]
    streams, texts = [llm.stream("Hello", params) for llm in engines], ["", ""]
    for turn in range(26):
        texts[turn % 2] += next(streams[turn % 2], "")
    assert texts == expected


def test_the_work_for_n_answers_is_linear(tiny):
    llm = LLM(tiny(num_hidden_layers=1), device="cpu", max_num_seqs=16, num_kv_blocks=32)

    def count_lines(n):
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            lines += event == "line"
            return trace if "/twinpass/engine/" in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            run(llm, [1, 2, 3], greedy(1, n=n, logprobs=0, hidden_states=[-1]))
        finally:
            sys.settrace(None)
        return lines

    assert count_lines(1000) < 11 * count_lines(100)
