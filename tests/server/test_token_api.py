"""Token ids in and out, in vLLM's shapes, against transformers."""

import pytest
from transformers import AutoTokenizer

from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import error
from tests.support.sampling import all_logprobs, sampled_logprobs

GENERATE = "/inference/v1/generate"
PROMPT = [5, 6, 7, 200, 9]
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "雪"}]}


@pytest.fixture(scope="module")
def reference(sampler):
    return reference_model(sampler.folder)


def assert_scores_prompt(served, prompt, truth, num_alternatives):
    """Check vLLM's `prompt_logprobs` against `truth[len(prompt) - 1, vocabulary]`."""
    assert served[0] is None
    for by_id, token_id, row in zip(served[1:], prompt[1:], truth, strict=True):
        assert set(map(int, by_id)) == {token_id, *row.topk(num_alternatives).indices.tolist()}
        for key, entry in by_id.items():
            assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-4)
            assert entry["rank"] == (row > row[int(key)]).sum() + 1


def test_generate_has_the_trainers_logprobs(sampler, reference):
    params = {"n": 3, "max_tokens": 6, "temperature": 0.7, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1}
    status, answer = sampler.call(GENERATE, {"token_ids": PROMPT, "sampling_params": params, "request_id": "mine"})
    assert (status, answer["request_id"], answer["model"], answer["usage"]["total_tokens"]) == (200, "mine", "tiny", 23)
    assert_scores_prompt(answer["prompt_logprobs"], PROMPT, all_logprobs(reference, PROMPT, 0.7), 1)
    assert [(choice["index"], choice["finish_reason"]) for choice in answer["choices"]] == [
        (index, "length") for index in range(3)
    ]
    for choice in answer["choices"]:
        truth = all_logprobs(reference, PROMPT + choice["token_ids"], 0.7)[len(PROMPT) - 1 :]
        for entry, token_id, row in zip(choice["logprobs"]["content"], choice["token_ids"], truth, strict=True):
            assert (entry["token"], entry["token_id"]) == (f"token_id:{token_id}", token_id)
            expected_ids = list(dict.fromkeys([token_id, *row.topk(2).indices.tolist()]))
            assert [top["token_id"] for top in entry["top_logprobs"]] == expected_ids
            assert error([top["logprob"] for top in entry["top_logprobs"]], row[expected_ids]) < 1e-4
            assert entry["logprob"] == entry["top_logprobs"][0]["logprob"]


def test_a_stream_joins_to_the_whole_answer(sampler):
    params = {"n": 2, "max_tokens": 9, "seed": 3, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    body = {"token_ids": PROMPT, "sampling_params": params, "return_token_ids": True}
    _, whole = sampler.call(GENERATE, body)
    _, (*chunks, last) = sampler.call(GENERATE, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert (chunks[0]["prompt_token_ids"], chunks[0]["prompt_logprobs"]) == (PROMPT, whole["prompt_logprobs"])
    assert not any("prompt_token_ids" in chunk or "prompt_logprobs" in chunk for chunk in chunks[1:])
    for choice in whole["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        assert [token_id for part in parts for token_id in part["token_ids"]] == choice["token_ids"]
        assert [entry for part in parts for entry in part["logprobs"]["content"]] == choice["logprobs"]["content"]
        assert (parts[-1]["finish_reason"], parts[-1]["weight_versions"]) == ("length", choice["weight_versions"])


def test_generate_has_no_default_limit_and_returns_the_stop_token(sampler):
    token_ids = sampler.generate(PROMPT, seed=1, max_tokens=60, ignore_eos=True)["choices"][0]["token_ids"]
    end = max(token_ids.index(token_id) for token_id in token_ids)
    assert end > 16  # the default of /v1/completions
    # The last three are what verifiers and TRL add.
    extras = {"skip_special_tokens": False, "routed_experts_prompt_start": 3, "output_kind": 2}
    (choice,) = sampler.generate(PROMPT, seed=1, ignore_eos=True, stop_token_ids=[token_ids[end]], **extras)["choices"]
    assert (choice["token_ids"], choice["finish_reason"], choice["logprobs"]) == (token_ids[: end + 1], "stop", None)


def test_completions_take_a_whole_batch_and_return_each_choices_prompt(sampler, reference):
    prompts = random_prompts(*[3, 4] * 10)
    body = {"model": "tiny", "prompt": prompts, "n": 8, "max_tokens": 2, "logprobs": 0, "prompt_logprobs": 30}
    _, answer = sampler.call("/v1/completions", body | {"return_token_ids": True, "return_tokens_as_token_ids": True})
    assert [choice["prompt_token_ids"] for choice in answer["choices"]] == [ids for ids in prompts for _ in range(8)]
    for choice in answer["choices"][::53]:
        prompt = choice["prompt_token_ids"]
        logprobs = choice["logprobs"]
        assert logprobs["tokens"] == [f"token_id:{token_id}" for token_id in choice["token_ids"]]
        assert [list(top) for top in logprobs["top_logprobs"]] == [[token] for token in logprobs["tokens"]]
        assert error(logprobs["token_logprobs"], sampled_logprobs(reference, prompt, choice["token_ids"])) < 1e-4
        assert_scores_prompt(choice["prompt_logprobs"], prompt, all_logprobs(reference, prompt), 30)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_returns_the_rendered_prompt_once(sampler, reference, stream):
    tokenizer = AutoTokenizer.from_pretrained(sampler.folder)
    prompt = tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True)["input_ids"]
    options = {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": True, "prompt_logprobs": 0}
    _, answer = sampler.call("/v1/chat/completions", CHAT | options | {"max_tokens": 5, "stream": stream})
    first, *others = answer if stream else [answer]
    assert first["prompt_token_ids"] == prompt
    assert_scores_prompt(first["prompt_logprobs"], prompt, all_logprobs(reference, prompt), 0)
    assert not any("prompt_token_ids" in chunk for chunk in others)
    for (choice,) in (chunk["choices"] for chunk in [first, *others]):
        tokens = [entry["token"] for entry in choice["logprobs"]["content"]]
        assert tokens == [f"token_id:{token_id}" for token_id in choice["token_ids"]]


def test_only_requests_with_one_salt_share_the_prefix_cache(sampler):
    def cached_tokens(salt):
        body = {"token_ids": [77] * 70, "sampling_params": {"max_tokens": 1}, "cache_salt": salt}
        return sampler.call(GENERATE, body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(salt) for salt in ("v1", "v1", None, "v2", None)] == [0, 64, 0, 0, 64]
    assert sampler.call("/reset_prefix_cache") == (200, {"success": True})
    assert cached_tokens("v1") == 0


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"token_ids": []}, "token_ids", "required"),
        ({"token_ids": "text"}, "token_ids", "list"),
        ({"token_ids": [1, True]}, "token_ids.1", "integer"),
        ({"token_ids": [-1]}, "prompt", "-1"),
        ({"token_ids": [1] * 400_000}, "prompt", "max_model_len"),
        ({"temperature": 0.5}, "temperature", "inside sampling_params"),
        ({"sampling_params": {"stream": True}}, "stream", "beside sampling_params"),
        ({"sampling_params": 3}, "sampling_params", "object"),
        ({"features": {"mm_hashes": {}}}, "features", "not supported"),
        ({"sampling_params": {"structured_outputs": {"regex": "a"}}}, "structured_outputs", "not supported"),
        ({"sampling_params": {"n": 2049}}, "n", "2048"),
        ({"sampling_params": {"logprobs": 101}}, "logprobs", "--max-logprobs"),
        ({"sampling_params": {"prompt_logprobs": 101}}, "prompt_logprobs", "--max-logprobs"),
        ({"token_ids": [1] * 11_000, "sampling_params": {"prompt_logprobs": 100}}, "prompt_logprobs", "the limit"),
        ({"sampling_params": {"top_p": 0.9, "logprobs": 0}}, "top_p", "--logprobs-mode tempered"),
    ],
)
def test_a_bad_request_is_named(sampler, body, param, cause):
    status, answer = sampler.call(GENERATE, {"token_ids": PROMPT} | body)
    assert (status, answer["error"]["param"]) == (400, param)
    assert cause in answer["error"]["message"]
