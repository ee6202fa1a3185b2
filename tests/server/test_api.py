"""The answers, against transformers and the offline engine, through OpenAI's client."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.oracle import greedy, reference_model, run
from tests.support.rule import error
from tests.support.server import serving, until
from twinpass import LLM, SamplingParams

IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(max_position_embeddings=400_000)


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    return [save_adapter(folder, tmp_path_factory.mktemp("lora"), seed) for seed in range(2)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(folder, adapters, request, tmp_path_factory):
    doomed = shutil.copytree(adapters[1], tmp_path_factory.mktemp("secret") / "doomed")
    names = [f"--lora=team/a={adapters[0]}", f"--lora=b={adapters[1]}", f"--lora=doomed={doomed}"]
    options = ["--device", request.param, "--dtype", "float32", "--num-kv-blocks", 6000, "--max-num-seqs", 32]
    with serving(folder, *options, *names) as own:
        own.doomed = doomed
        yield own
        assert own.pages_held() == 0


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, device="cpu", max_model_len=512)


def test_completions_of_several_prompts_are_the_offline_ones(server, llm):
    options = {"n": 2, "seed": 5, "max_tokens": 12, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}
    prompts, more = ["雪 falls", [1, 2, 3]], {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1}
    reply = server.complete(prompts, **options, extra_body=more | {"return_token_ids": True})
    expected = [own for output in run(llm, prompts, SamplingParams(**options, **more)) for own in output.outputs]
    assert [(own.index, own.text, own.token_ids, own.finish_reason) for own in reply.choices] == [
        (index, own.text, own.token_ids, own.finish_reason) for index, own in enumerate(expected)
    ]
    tokens = sum(len(own.token_ids) for own in expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        12,
        tokens,
        12 + tokens,
    )
    type(reply).model_validate(reply.to_dict(), strict=True)


def test_streams_join_to_the_whole_and_stop_across_tokens(server, llm):
    options = {"n": 3, "seed": 1, "max_tokens": 60, "logprobs": 1, "echo": True, "extra_body": IDS}
    text = server.complete("Hi", **options).choices[0].text
    options["stop"] = stop = next(text[at : at + 2] for at in range(9, 60) if "\ufffd" not in text[at : at + 2])
    whole = server.complete("Hi", **options)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text[: text.index(stop, 2)], "stop")
    *chunks, last = server.complete("Hi", **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert [x for piece in own for x in getattr(piece.logprobs, name)] == getattr(choice.logprobs, name)


def test_echo_logprobs_and_hidden_states_against_transformers(server, folder, llm):
    prompt = "a雪<|turn|>b"
    choice = server.complete(
        prompt, max_tokens=4, temperature=0, echo=True, logprobs=3, extra_body=IDS | {"hidden_states": [1, -1]}
    ).choices[0]
    ids = torch.tensor([llm.tokenizer.encode(prompt) + choice.token_ids])
    truth = reference_model(folder)(ids[:, :-1], output_hidden_states=True)
    logprobs, scores = truth.logits[0].log_softmax(1), choice.logprobs
    assert choice.text.startswith(prompt)
    assert scores.tokens[:6] == ["a", "bytes:\\xe9", "bytes:\\x9b", "bytes:\\xaa", "<|turn|>", "b"]
    assert scores.text_offset[:7] == [0, 1, 1, 1, 2, 10, 11]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert error(scores.token_logprobs[1:], logprobs.gather(1, ids[0, 1:, None])[:, 0]) < 1e-4
    assert error([list(top.values())[:3] for top in scores.top_logprobs[1:]], logprobs.topk(3).values) < 1e-4
    for layer, states in choice.hidden_states.items():
        rows = np.frombuffer(base64.b64decode(states["data"]), "<f4").reshape(states["shape"])
        assert error(rows.copy(), truth.hidden_states[int(layer)][0]) < 1e-4
    scored = server.complete(ids[0, :6].tolist(), max_tokens=0, echo=True, logprobs=0)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (prompt, 0)
    assert error(scored.choices[0].logprobs.token_logprobs[1:], scores.token_logprobs[1:6]) < 1e-4


def test_chat(server, llm):
    said = [{"role": "system", "content": "Be\nbrief"}, {"role": "user", "content": "你好"}]
    parts = [{"role": "developer", "content": [{"type": "text", "text": word} for word in ("Be", "brief")]}, said[1]]
    expected = llm.chat(said, greedy(9, logprobs=2), False, chat_template_kwargs={"speaker": "bot"})[0].outputs[0]
    options = {"messages": parts, "temperature": 0, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2}
    options |= {
        "extra_body": IDS | {"chat_template_kwargs": {"speaker": "bot"}},
        "user": "x",
        "tools": [],
        "seed": None,
    }
    reply = server.chat(**options)
    type(reply).model_validate(reply.to_dict(), strict=True)
    message, scores = reply.choices[0].message, reply.choices[0].logprobs.content
    assert (message.role, message.content) == ("assistant", expected.text)
    assert error([own.logprob for own in scores], expected.token_logprobs) < 1e-4
    assert [len(own.top_logprobs) for own in scores] == [2] * 9
    assert bytes(own.bytes[0] for own in scores if len(own.bytes) == 1).decode(errors="replace") == expected.text
    with server.openai.chat.completions.stream(model="tiny", **options | {"tools": openai.omit}) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot.choices[0]
    assert (joined.message.role, joined.message.content, joined.finish_reason) == ("assistant", expected.text, "length")
    assert server.chat(messages=[*said, message.model_dump(), said[1]], max_tokens=1).usage.completion_tokens == 1


def test_adapters_by_name_share_batches(server, folder, adapters):
    assert [own.id for own in server.openai.models.list()] == ["tiny", "team/a", "b", "doomed"]
    assert server.openai.models.retrieve("team/a").parent == "tiny"
    oracles = {"tiny": reference_model(folder), "team/a": loaded_by_peft(folder, adapters[0])}
    oracles["b"] = loaded_by_peft(folder, adapters[1])
    with server.complete([1], max_tokens=300_000, stream=True, extra_body=IDS), ThreadPoolExecutor(3) as pool:
        replies = pool.map(
            lambda name: server.complete([5, 6], model=name, max_tokens=6, logprobs=0, extra_body=IDS), oracles
        )
        for reply, oracle in zip(replies, oracles.values(), strict=True):
            ids = torch.tensor([[5, 6, *reply.choices[0].token_ids]])
            truth = oracle(ids).logits[0, 1:-1].log_softmax(1).gather(1, ids[0, 2:, None])[:, 0]
            assert error(reply.choices[0].logprobs.token_logprobs, truth) < 1e-4
        assert until(lambda: server.gauge("choices_running") == 1)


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
    with server.send("/v1/completions", {"prompt": "a", "n": 2, "max_tokens": 300_000, "stream": stream, **IDS}):
        until(lambda: server.gauge("choices_running") == 2)
        assert server.gauge("kv_pages_held") >= 2
    assert server.pages_held() == server.gauge("choices_running") == 0


USER = {"role": "user", "content": "a"}
BAD = [
    ({"logit_bias": {"1": 2}}, "logit_bias"),
    ({"suffix": "x"}, "suffix"),
    ({"best_of": 3}, "best_of"),
    ({"guided_regex": "a"}, "guided_regex"),
    ({"n": 129}, "n"),
    ({"prompt": ["a"] * 65, "n": 2}, "n"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 0}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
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
]


def test_bad_requests_are_named_and_harm_no_other(server):
    with server.complete([1], max_tokens=300_000, stream=True, extra_body=IDS) as stream:
        for body, param in BAD:
            route, body = ("chat/completions", body) if "messages" in body else ("completions", {"prompt": "a"} | body)
            with server.send(f"/v1/{route}", body | {"stream": True}) as connection:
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
    ids=lambda own: repr(own)[:20],
)
def test_raw_requests(server, route, body, status):
    with server.send(route, body) as connection:
        response = connection.getresponse()
        assert (response.status, "error" in json.load(response)) == (status, status != 200)


def test_metrics_and_cached_tokens(server):
    def read():
        with server.send("/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {(own.name, *own.labels.values()): own.value for family in families for own in family.samples}

    server.complete([7] * 130, max_tokens=1)
    before, reply, after = read(), server.complete([7] * 130, max_tokens=5, extra_body=IDS), read()
    assert reply.usage.prompt_tokens_details.cached_tokens == 128
    names = [("prompt_tokens_total",), ("generated_tokens_total",), ("requests_total", "200")]
    names = [(f"twinpass_{name}", *labels) for name, *labels in [*names, ("time_to_first_token_seconds_count",)]]
    assert [after[name] - before[name] for name in names] == [130, 5, 1, 1]


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_soak_leaves_no_page_held(server, count):
    assert server.soak(count) == {"answered": count * 0.8, "cancelled": count / 10, "malformed": count / 10}
    assert server.pages_held() == 0
    assert "Exception in ASGI" not in server.log.read_text()
