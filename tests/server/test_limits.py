"""Clients that send too much, send half, or do not read, and a vocabulary in which tokens share their text."""

import json
import re
import shutil
import socket
from contextlib import ExitStack
from http.client import IncompleteRead

import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.support.checkpoints import TEMPLATE
from tests.support.oracle import reference_model
from tests.support.rule import error
from tests.support.server import serving, until
from twinpass.chat import MAX_MESSAGES

# As in Llama 2's vocabulary, each printable character is a token, and so is its byte.
VOCABULARY = [f"<0x{byte:02X}>" for byte in range(128)] + [chr(byte) for byte in range(32, 127)]
VOCABULARY.append("=" * 400)  # so that a text's length alone does not show that it cannot fit
USER = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(max_position_embeddings=60_000), tmp_path_factory.mktemp("limits") / "model")
    token_ids = {token: token_id for token_id, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(token_ids, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--device", "cpu", "--max-queue", 16, "--client-timeout", 4) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def assert_still_serves(server):
    with server.send("/health") as connection:
        assert connection.getresponse().status == 200
    assert server.complete("a", max_tokens=1).usage.completion_tokens == 1


def test_no_candidate_is_lost_to_another_with_its_text(server, folder):
    prompt = list(range(30, 220, 3))
    served = server.complete(prompt, max_tokens=0, echo=True, logprobs=20).choices[0].logprobs
    truth = reference_model(folder)(torch.tensor([prompt])).logits[0].log_softmax(1)
    renamed = 0
    for position in range(1, len(prompt)):
        top = served.top_logprobs[position]
        expected_ids = list(dict.fromkeys([*truth[position - 1].topk(20).indices.tolist(), prompt[position]]))
        assert len(top) == len(expected_ids)
        assert error(list(top.values()), truth[position - 1, expected_ids]) < 1e-4
        assert top[served.tokens[position]] == served.token_logprobs[position]
        for key, token_id in zip(top, expected_ids, strict=True):
            if key.startswith("token_id:") and token_id < len(VOCABULARY):
                assert key == f"token_id:{token_id}"
                renamed += 1
    assert renamed > 0


# The entries are faulty too, so an error that names the limit shows that none of them was looked at.
@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        (
            {"messages": [{"role": "king"}] * 230_000},
            "messages",
            f"230,000 messages, and the limit is {MAX_MESSAGES:,}",
        ),
        ({"messages": [{"role": "king"}] * (MAX_MESSAGES + 1)}, "messages", "the limit is"),
        ({"messages": [USER], "chat_template_kwargs": dict.fromkeys(range(257))}, "chat_template_kwargs", "is 256"),
        ({"messages": [{"tool_calls": [1] * MAX_MESSAGES}] * 2}, "messages", "tool calls, and the limit"),
        ({"prompt": [["a"]] * 100_000}, "n", "exceed 128 choices"),
        ({"prompt": "a " * 500_000}, "prompt", "at least"),
        ({"messages": [USER | {"content": "a " * 500_000}]}, "messages", "at least"),
    ],
    ids=["many messages", "one message too many", "variables", "calls", "prompts", "a long prompt", "a long message"],
)
def test_too_much_is_refused_before_it_is_examined(server, body, param, cause):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    with server.send(route, body) as connection:
        assert_still_serves(server)
        response = connection.getresponse()
        fault = json.load(response)["error"]
    assert (response.status, fault["param"]) == (400, param)
    assert cause in fault["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_holds_its_room_in_the_queue_until_it_is_dropped(server, stream):
    # The answer has about 20 MB, which is more than the sockets' buffers take.
    body = {"prompt": [1] * 1000, "n": 16, "max_tokens": 1, "hidden_states": [0, 1, 2, -1, -2], "stream": stream}
    with server.send("/v1/completions", body) as connection:
        response = connection.getresponse()
        assert response.read(1000).count(b"hidden_states") == 1  # so the engine has finished
        with pytest.raises(openai.RateLimitError, match="holds 16 choices"):
            server.complete("a")
        until(lambda: server.gauge("choices_open") == 0)
        assert_still_serves(server)
        with pytest.raises((ConnectionResetError, IncompleteRead)):
            response.read()


def test_half_a_request_is_closed(server):
    post = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
    health = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    half_a_body = post + b"Content-Length: 9\r\n\r\n{"
    statuses_by_request = {
        b"": [],
        post: [408],
        half_a_body: [408],
        post + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n": [408],
        health + half_a_body: [200, 408],
        post + b"Content-Length: 99999999\r\n\r\n{": [413],
        b"nonsense\r\n\r\n": [400],
    }
    with ExitStack() as stack:
        patient = {"prompt": "a", "max_tokens": 50_000, "ignore_eos": True}
        stack.enter_context(server.send("/v1/completions", patient))
        clients = {}
        for request in statuses_by_request:
            clients[request] = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
            clients[request].sendall(request)
        assert_still_serves(server)
        for request, statuses in statuses_by_request.items():
            received = stack.enter_context(clients[request].makefile("rb")).read()  # until the server closes
            assert [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", received)] == statuses
            if statuses:
                assert json.loads(received.rpartition(b"\r\n\r\n")[2])["error"]["message"]
        assert server.gauge("choices_running") == 1  # a client that waits for the model is not timed out
