"""The answers, against transformers and the offline engine, through OpenAI's client."""

import base64
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer, GenerationConfig

from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.oracle import greedy, reference_model, run
from tests.support.rule import error
from tests.support.server import TRAINER_ROUTES, serving, until
from twinpass import LLM, SamplingParams

WITH_IDS = {"return_token_ids": True, "ignore_eos": True}
USER = {"role": "user", "content": "a"}
# What the adapter "team/a" carries. Its template writes out each message whole.
TUNED_TEMPLATE = "{% for m in messages %}{{ m | tojson(sort_keys=true) }}{% endfor %}>"
TUNED_END_TOKENS = list(range(0, 256, 3))


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(max_position_embeddings=400_000)


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    return [save_adapter(folder, tmp_path_factory.mktemp("lora"), seed) for seed in range(2)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(folder, adapters, request, tmp_path_factory):
    tuned = shutil.copytree(adapters[0], tmp_path_factory.mktemp("tuned") / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TUNED_TEMPLATE
    tokenizer.add_tokens(["<tuned>"])
    tokenizer.save_pretrained(tuned)
    GenerationConfig(eos_token_id=TUNED_END_TOKENS).save_pretrained(tuned)
    doomed = shutil.copytree(adapters[1], tmp_path_factory.mktemp("secret") / "doomed")
    lora_options = [f"--lora=team/a={tuned}", f"--lora=b={adapters[1]}", f"--lora=doomed={doomed}"]
    options = ["--device", request.param, "--dtype", "float32", "--num-kv-blocks", 6000, "--max-num-seqs", 32]
    with serving(folder, *options, *lora_options) as server:
        server.doomed = doomed  # an adapter's folder that a test deletes
        yield server
        assert server.pages_held() == 0


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, device="cpu", max_model_len=512)


def test_completions_of_several_prompts_are_the_offline_ones(server, llm):
    options = {"n": 2, "seed": 5, "max_tokens": 12, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}
    prompts = ["雪 falls", [1, 2, 3]]
    extensions = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1}
    reply = server.complete(prompts, **options, extra_body=extensions | {"return_token_ids": True})
    outputs = run(llm, prompts, SamplingParams(**options, **extensions))
    expected = [sample for output in outputs for sample in output.outputs]
    assert [(choice.index, choice.text, choice.token_ids, choice.finish_reason) for choice in reply.choices] == [
        (index, sample.text, sample.token_ids, sample.finish_reason) for index, sample in enumerate(expected)
    ]
    generated = sum(len(sample.token_ids) for sample in expected)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (12, generated, 12 + generated)
    type(reply).model_validate(reply.to_dict(), strict=True)


def test_streams_join_to_the_whole_and_stop_across_tokens(server, llm):
    options = {"n": 3, "seed": 1, "max_tokens": 60, "logprobs": 1, "echo": True, "extra_body": WITH_IDS}
    text = server.complete("Hi", **options).choices[0].text
    character_pairs = (text[start : start + 2] for start in range(9, 60))
    stop = next(pair for pair in character_pairs if "\ufffd" not in pair)
    options["stop"] = stop
    whole = server.complete("Hi", **options)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text[: text.index(stop, 2)], "stop")
    *chunks, last = server.complete("Hi", **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(delta.text for delta in deltas) == choice.text
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            streamed = [item for delta in deltas for item in getattr(delta.logprobs, name)]
            assert streamed == getattr(choice.logprobs, name)


def test_echo_logprobs_and_hidden_states_against_transformers(server, folder, llm):
    prompt = "a雪<|turn|>b"
    choice = server.complete(
        prompt, max_tokens=4, temperature=0, echo=True, logprobs=3, extra_body=WITH_IDS | {"hidden_states": [1, -1]}
    ).choices[0]
    ids = torch.tensor([llm.tokenizer.encode(prompt) + choice.token_ids])
    truth = reference_model(folder)(ids[:, :-1], output_hidden_states=True)
    logprobs = truth.logits[0].log_softmax(1)
    served = choice.logprobs
    assert choice.text.startswith(prompt)
    assert served.tokens[:6] == ["a", "bytes:\\xe9", "bytes:\\x9b", "bytes:\\xaa", "<|turn|>", "b"]
    assert served.text_offset[:7] == [0, 1, 1, 1, 2, 10, 11]
    assert (served.token_logprobs[0], served.top_logprobs[0]) == (None, None)
    assert error(served.token_logprobs[1:], logprobs.gather(1, ids[0, 1:, None])[:, 0]) < 1e-4
    assert error([list(top.values())[:3] for top in served.top_logprobs[1:]], logprobs.topk(3).values) < 1e-4
    for layer, states in choice.hidden_states.items():
        rows = np.frombuffer(base64.b64decode(states["data"]), "<f4").reshape(states["shape"])
        assert error(rows.copy(), truth.hidden_states[int(layer)][0]) < 1e-4
    scored = server.complete(ids[0, :6].tolist(), max_tokens=0, echo=True, logprobs=0)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (prompt, 0)
    assert error(scored.choices[0].logprobs.token_logprobs[1:], served.token_logprobs[1:6]) < 1e-4


def test_chat(server, llm):
    conversation = [{"role": "system", "content": "Be\nbrief"}, {"role": "user", "content": "你好"}]
    parts = [{"type": "text", "text": word} for word in ("Be", "brief")]
    (output,) = llm.chat(conversation, greedy(9, logprobs=2), use_tqdm=False, chat_template_kwargs={"speaker": "bot"})
    expected = output.outputs[0]
    options = {
        "messages": [{"role": "developer", "content": parts}, conversation[1]],
        "temperature": 0,
        "max_completion_tokens": 9,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": WITH_IDS | {"chat_template_kwargs": {"speaker": "bot"}},
        "user": "x",
        "tools": [],
        "seed": None,
    }
    reply = server.chat(**options)
    type(reply).model_validate(reply.to_dict(), strict=True)
    message = reply.choices[0].message
    entries = reply.choices[0].logprobs.content
    assert (message.role, message.content) == ("assistant", expected.text)
    assert error([entry.logprob for entry in entries], expected.token_logprobs) < 1e-4
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 9
    text_bytes = bytes(entry.bytes[0] for entry in entries if len(entry.bytes) == 1)
    assert text_bytes.decode(errors="replace") == expected.text
    options["tools"] = openai.omit
    with server.openai.chat.completions.stream(model="tiny", **options) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot.choices[0]
    assert (joined.message.role, joined.message.content, joined.finish_reason) == ("assistant", expected.text, "length")
    continued = [*conversation, message.model_dump(), conversation[1]]
    assert server.chat(messages=continued, max_tokens=1).usage.completion_tokens == 1


def test_adapters_by_name_share_batches(server, folder, adapters):
    assert [card.id for card in server.openai.models.list()] == ["tiny", "team/a", "b", "doomed"]
    assert server.openai.models.retrieve("team/a").parent == "tiny"
    oracles = {
        "tiny": reference_model(folder),
        "team/a": loaded_by_peft(folder, adapters[0]),
        "b": loaded_by_peft(folder, adapters[1]),
    }
    with server.complete([1], max_tokens=300_000, stream=True, extra_body=WITH_IDS), ThreadPoolExecutor(3) as pool:
        replies = pool.map(
            lambda name: server.complete([5, 6], model=name, max_tokens=6, logprobs=0, extra_body=WITH_IDS), oracles
        )
        for reply, oracle in zip(replies, oracles.values(), strict=True):
            ids = torch.tensor([[5, 6, *reply.choices[0].token_ids]])
            truth = oracle(ids).logits[0, 1:-1].log_softmax(1).gather(1, ids[0, 2:, None])[:, 0]
            assert error(reply.choices[0].logprobs.token_logprobs, truth) < 1e-4
        assert until(lambda: server.gauge("choices_running") == 1)


def assert_chat_is_completion(server, messages, prompt):
    """Assert that the adapter with a template answers the messages as it continues the text."""
    options = {"model": "team/a", "max_tokens": 2, "temperature": 0, "extra_body": WITH_IDS}
    chat = server.openai.chat.completions.create(messages=messages, logprobs=True, **options)
    completion = server.complete(prompt, logprobs=0, **options)
    assert chat.usage.prompt_tokens == completion.usage.prompt_tokens
    logprobs = [entry.logprob for entry in chat.choices[0].logprobs.content]
    assert error(logprobs, completion.choices[0].logprobs.token_logprobs) < 1e-4


def test_an_adapter_is_served_with_its_template_and_end_tokens(server):
    assert_chat_is_completion(server, [USER], '{"content": "a", "role": "user"}>')
    options = {"messages": [USER], "max_tokens": 40, "n": 4, "seed": 0, "extra_body": {"return_token_ids": True}}
    for choice in server.openai.chat.completions.create(model="team/a", **options).choices:
        assert choice.finish_reason == "stop"
        assert not set(choice.token_ids[:-1]) & set(TUNED_END_TOKENS)
    echoed = server.complete([258], model="team/a", max_tokens=0, echo=True, logprobs=0).choices[0]
    assert (echoed.text, echoed.logprobs.tokens) == ("<tuned>", ["<tuned>"])
    plain = server.openai.chat.completions.create(model="b", **options)
    assert plain.usage.prompt_tokens == len("user:aassistant:") + 3
    assert set(plain.choices[0].token_ids[:-1]) & set(TUNED_END_TOKENS)


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
RENDERED_CALL = CALL | {"function": {"name": "f", "arguments": {"x": 1}}}


@pytest.mark.parametrize(
    ("sent", "rendered"),
    [
        ({"content": None}, {"content": ""}),
        ({}, {"content": ""}),
        ({"content": None, "refusal": "No"}, {"content": "No"}),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, {"content": "No"}),
        ({"content": None, "tool_calls": [CALL | {"index": 0}]}, {"content": "", "tool_calls": [RENDERED_CALL]}),
    ],
)
def test_the_assistant_messages_that_openai_allows(server, sent, rendered):
    assistant = {"role": "assistant"}
    prompt = "".join(json.dumps(message, sort_keys=True) for message in (USER, assistant | rendered, USER)) + ">"
    assert_chat_is_completion(server, [USER, assistant | sent, USER], prompt)


def test_a_template_that_ignores_tool_calls_is_reported_once(server):
    messages = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
    for model in ("tiny", "tiny", "team/a"):
        server.openai.chat.completions.create(model=model, messages=messages, max_tokens=1)
    assert re.findall(r"template of (\S+) ignores tool_calls", server.log.read_text()) == ["tiny"]


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 1.5, "top_p": 0},
        {"stop": ""},
        {"stop": ["", "never"]},
        {"logit_bias": {"5": 0}, "verbosity": "medium", "prediction": {"type": "content", "content": "a"}},
        {"min_tokens": 0, "skip_special_tokens": True, "length_penalty": 1.0, "include_stop_str_in_output": False},
    ],
    ids=lambda values: repr(values)[:30],
)
def test_values_that_leave_the_greedy_answer_as_it_is(server, llm, values):
    options = {"max_tokens": 6, "temperature": 0}
    completion = server.complete("a", **options, extra_body=WITH_IDS | values)
    assert completion.choices[0].token_ids == run(llm, ["a"], greedy(6))[0].outputs[0].token_ids
    chat_defaults = {"add_generation_prompt": True, "continue_final_message": False, "echo": False}
    chat = server.chat(messages=[USER], **options, extra_body=WITH_IDS | values | chat_defaults)
    assert chat.choices[0].token_ids == llm.chat([USER], greedy(6), use_tqdm=False)[0].outputs[0].token_ids


def test_a_completion_of_no_tokens(server):
    reply = server.complete("abc", max_tokens=0)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.total_tokens) == ("", "length", 3)


def test_each_chunk_can_carry_its_choices_usage(server):
    stream_options = {"include_usage": True, "continuous_usage_stats": True}
    options = {"n": 2, "max_tokens": 5, "stream": True, "stream_options": stream_options, "extra_body": WITH_IDS}
    *chunks, last = server.complete(["a", "bcd"], **options)
    streamed = [0] * 4
    for chunk in chunks:
        (choice,) = chunk.choices
        streamed[choice.index] += len(choice.token_ids)
        expected = ([1, 1, 3, 3][choice.index], streamed[choice.index])
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == expected
        assert chunk.usage.total_tokens == sum(expected)
    assert streamed == [5] * 4
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 4, 20)


def test_clients_name_no_paths_and_see_none(server, folder, adapters):
    for path in (folder, adapters[0], "../b"):
        with pytest.raises(openai.NotFoundError, match="there is no model"):
            server.complete("a", model=str(path))
    shutil.rmtree(server.doomed)
    with pytest.raises(openai.InternalServerError) as caught:
        server.complete("a", model="doomed")
    assert "secret" not in str(caught.value)
    assert "secret" in server.log.read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    with server.send("/v1/completions", {"prompt": "a", "n": 2, "max_tokens": 300_000, "stream": stream, **WITH_IDS}):
        until(lambda: server.gauge("choices_running") == 2)
        assert server.gauge("kv_pages_held") >= 2
        assert 0 < server.gauge("kv_cache_usage") <= 1
    assert server.pages_held() == server.gauge("choices_running") == 0


# Each faulty body, with the parameter that the error must name.
BAD_BODIES = [
    ({"logit_bias": {"1": 2}}, "logit_bias"),
    ({"suffix": "x"}, "suffix"),
    ({"best_of": 3}, "best_of"),
    ({"guided_regex": "a"}, "guided_regex"),
    ({"n": 129}, "n"),
    ({"prompt": ["a"] * 65, "n": 2}, "n"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": -0.1}, "top_p"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"min_tokens": 1}, "min_tokens"),
    ({"skip_special_tokens": False}, "skip_special_tokens"),
    ({"prompt": "a" * 140_000, "echo": True, "n": 128}, "echo"),
    ({"logprobs": 21}, "logprobs"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": ["a", [260]]}, "prompt"),
    ({"prompt": [10**30]}, "prompt"),
    ({"prompt": "\ud800"}, "prompt"),
    ({"prompt": [1] * 400_000}, "prompt"),
    ({"prompt": [1] * 20_000, "echo": True, "logprobs": 20}, "echo"),
    ({"hidden_states": [9]}, "hidden_states"),
    ({"hidden_states": [0], "max_tokens": 380_000}, "hidden_states"),
    ({"stream_options": {"continuous": True}}, "stream_options.continuous"),
    ({"messages": [USER], "tools": [{"type": "function"}]}, "tools"),
    ({"messages": [USER], "response_format": {"type": "json_object"}}, "response_format"),
    ({"messages": [USER], "top_logprobs": 1}, "top_logprobs"),
    ({"messages": [USER], "max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    ({"messages": [USER], "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"messages": [USER | {"role": "king"}]}, "messages.0.role"),
    ({"messages": [USER | {"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, "messages.0.content"),
    ({"messages": []}, "messages"),
    ({"messages": [USER], "add_generation_prompt": False}, "add_generation_prompt"),
    ({"messages": [USER | {"content": None}]}, "messages.0.content"),
    ({"messages": [USER | {"mood": 1}]}, "messages.0.mood"),
]


def test_a_trainers_routes_are_off_and_name_their_flag(server):
    for method, route in TRAINER_ROUTES:
        status, answer = server.call(route, method=method)
        assert (status, "--enable-weight-updates" in answer["error"]["message"]) == (403, True)
    (choice,) = server.generate([1, 2], max_tokens=3, ignore_eos=True)["choices"]
    assert len(choice["token_ids"]) == 3
    assert "weight_versions" not in choice


def test_bad_requests_are_named_and_harm_no_other(server):
    with server.complete([1], max_tokens=300_000, stream=True, extra_body=WITH_IDS) as stream:
        for body, param in BAD_BODIES:
            if "messages" in body:
                route = "/v1/chat/completions"
            else:
                route = "/v1/completions"
                body = {"prompt": "a"} | body
            with server.send(route, body | {"stream": True}) as connection:
                response = connection.getresponse()
                fault = json.load(response)["error"]
            assert (response.status, fault["type"], fault["param"]) == (400, "invalid_request_error", param), fault
            assert param in fault["message"]
        assert next(stream).choices[0].finish_reason is None
        assert server.gauge("choices_running") == 1


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", b'{"model": "tiny", "prompt": "\xff"}', 400),
        ("/v1/completions", b'\xef\xbb\xbf{"model": "tiny",\r\n"prompt": "a", "max_tokens": 1}', 200),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
        ("/health", None, 200),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_raw_requests(server, route, body, status):
    with server.send(route, body) as connection:
        response = connection.getresponse()
        assert (response.status, "error" in json.load(response)) == (status, status != 200)


def test_metrics_and_cached_tokens(server):
    def read_metrics():
        with server.send("/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    server.complete([7] * 130, max_tokens=1)
    before = read_metrics()
    reply = server.complete([7] * 130, max_tokens=5, extra_body=WITH_IDS)
    after = read_metrics()
    assert reply.usage.prompt_tokens_details.cached_tokens == 128
    increases = {
        ("twinpass_prompt_tokens_total",): 130,
        ("twinpass_generated_tokens_total",): 5,
        ("twinpass_requests_total", "200"): 1,
        ("twinpass_time_to_first_token_seconds_count",): 1,
    }
    assert {series: after[series] - before[series] for series in increases} == increases


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_soak_leaves_no_page_held(server, count):
    assert server.soak(count) == {"answered": count * 0.8, "cancelled": count / 10, "malformed": count / 10}
    assert server.pages_held() == 0
    assert "Exception in ASGI" not in server.log.read_text()
