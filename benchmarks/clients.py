"""HTTP clients. They run in a process of their own, without torch, so that they take nothing from the engine."""

import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from twinpass.children import parent

MALFORMED = (
    b"{",
    b"\xff\xfe\xfd",
    {"prompt": [10**9]},
    {"prompt": ""},
    {"temperature": -1},
    {"n": 10**6},
    {"logit_bias": {"1": 5}},
    {"model": "../other"},
)


class Clients:
    def __init__(self, port: int, model: str) -> None:
        self.port, self.model = port, model

    @contextmanager
    def send(self, route: str, body: dict[str, Any] | bytes | None = None) -> Iterator[HTTPConnection]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            data = json.dumps({"model": self.model} | body).encode() if isinstance(body, dict) else body
            connection.request("GET" if data is None else "POST", route, data)
            yield connection

    def gauge(self, name: str) -> float:
        with self.send("/metrics") as connection:
            text = connection.getresponse().read().decode()
        return float(re.findall(rf"^twinpass_{re.escape(name)} (.*)", text, re.MULTILINE)[0])

    def pages_held(self) -> float:
        """Once the last cancellations have had time to arrive."""
        for _ in range(200):
            if not (held := self.gauge("kv_pages_held")):
                break
            time.sleep(0.05)
        return held

    def stream_all(self, prompts: list[list[int]], lengths: list[int]) -> tuple[float, list[float]]:
        """A client for each prompt, all at once. Returns the seconds of all, and of each to its first text."""
        starts: list[float] = []
        together = threading.Barrier(len(prompts), lambda: starts.append(time.perf_counter()))

        def stream(prompt: list[int], length: int) -> tuple[float, float]:
            body = {"prompt": prompt, "max_tokens": length, "temperature": 0.6, "ignore_eos": True, "stream": True}
            together.wait()
            with self.send("/v1/completions", body | {"stream_options": {"include_usage": True}}) as connection:
                chunks = [(time.perf_counter(), chunk) for chunk in _chunks(connection.getresponse())]
            assert chunks[-1][1]["usage"]["completion_tokens"] == length
            return chunks[0][0] - starts[0], chunks[-1][0] - starts[0]

        with ThreadPoolExecutor(len(prompts)) as pool:
            firsts, lasts = zip(*pool.map(stream, prompts, lengths), strict=True)
        return max(lasts), list(firsts)

    def soak(self, count: int) -> Counter[str]:
        """Mixed requests from 64 clients. A tenth are malformed and a tenth cancelled. A wrong answer raises."""
        with ThreadPoolExecutor(64) as pool:
            return Counter(pool.map(self._mixed, range(count)))

    def _mixed(self, number: int) -> str:
        rng = random.Random(number)
        prompt = f"Request {number}: " + "".join(rng.choices("abc 雪", k=rng.randrange(60)))
        body = {"max_tokens": rng.randint(1, 24), "n": rng.choice((1, 1, 3)), "stream": rng.random() < 0.5}
        body |= {"ignore_eos": True, "return_token_ids": True}
        body |= rng.choice(({}, {"temperature": 0}, {"top_p": 0.9}, {"presence_penalty": 1}, {"hidden_states": [-1]}))
        route, asked = "/v1/completions", {"prompt": prompt, "echo": True, "logprobs": rng.choice((None, None, 2))}
        if number % 10 == 3:
            fault = rng.choice(MALFORMED)
            with self.send(route, body | asked | fault if isinstance(fault, dict) else fault) as connection:
                response = connection.getresponse()
                assert response.status in (400, 404)
                assert json.load(response)["error"]["message"]
            return "malformed"
        if number % 10 == 7:
            with self.send(route, body | asked | {"max_tokens": 300}) as connection:
                if body["stream"]:
                    next(_chunks(connection.getresponse()))
                else:
                    time.sleep(rng.random() / 20)
            return "cancelled"
        if rng.random() < 0.3:
            route, asked = "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}
        with self.send(route, body | asked) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            chunks = list(_chunks(response)) if body["stream"] else [json.load(response)]
        for index in range(body["n"]):
            own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
            assert sum(len(choice["token_ids"]) for choice in own) == body["max_tokens"]
            assert own[-1]["finish_reason"] == "length"
            assert "messages" in asked or own[0]["text"].startswith(prompt)
        return "answered"


def _chunks(response: HTTPResponse) -> Iterator[Any]:
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise EOFError("the stream ended early")


if __name__ == "__main__":
    channel = parent()
    clients = Clients(*channel.receive())
    while True:
        name, *args = channel.receive()
        channel.send(getattr(clients, name)(*args))
