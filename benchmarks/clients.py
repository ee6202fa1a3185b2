"""HTTP clients for the server's benchmark and tests.

The benchmark runs this module as a process of its own, without torch, so that the clients take no time from the engine.
"""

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

COMPLETIONS = "/v1/completions"
CHAT_COMPLETIONS = "/v1/chat/completions"
SOAK_CLIENTS = 64
SOAK_VARIANTS = ({}, {"temperature": 0}, {"top_p": 0.9}, {"presence_penalty": 1}, {"hidden_states": [-1]})
# Bytes are sent as the whole body, and a dict replaces fields of a good body.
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
    """Sends requests for one model to a server on this machine's loopback."""

    def __init__(self, port: int, model: str) -> None:
        self.port = port
        self.model = model

    @contextmanager
    def send(self, route: str, body: dict[str, Any] | bytes | None = None) -> Iterator[HTTPConnection]:
        """Send a POST, or a GET if there is no body, and yield its connection. Leaving the block disconnects.

        A dict is sent as JSON, with this model's name unless it has another.
        """
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            data = json.dumps({"model": self.model} | body).encode() if isinstance(body, dict) else body
            connection.request("GET" if data is None else "POST", route, data)
            yield connection

    def gauge(self, name: str) -> float:
        """Return the value of the Prometheus metric `twinpass_<name>`."""
        with self.send("/metrics") as connection:
            text = connection.getresponse().read().decode()
        return float(re.findall(rf"^twinpass_{re.escape(name)} (.*)", text, re.MULTILINE)[0])

    def pages_held(self) -> float:
        """Return how many KV pages are held, after waiting up to ten seconds for cancellations to free them all."""
        for _ in range(200):
            held = self.gauge("kv_pages_held")
            if not held:
                break
            time.sleep(0.05)
        return held

    def stream_all(self, prompts: list[list[int]], output_lengths: list[int]) -> tuple[float, list[float]]:
        """Stream each prompt's completion with a client of its own, all starting at once.

        Return the seconds until the last client has finished, and each client's seconds to its first chunk.
        """
        start = 0.0

        def start_clock() -> None:
            nonlocal start
            start = time.perf_counter()

        barrier = threading.Barrier(len(prompts), action=start_clock)

        def stream(prompt: list[int], output_length: int) -> list[float]:
            body = {
                "prompt": prompt,
                "max_tokens": output_length,
                "temperature": 0.6,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            arrivals = []
            barrier.wait()
            with self.send(COMPLETIONS, body) as connection:
                for chunk in _read_chunks(connection.getresponse()):
                    arrivals.append(time.perf_counter() - start)
                    last_chunk = chunk
            assert last_chunk["usage"]["completion_tokens"] == output_length
            return arrivals

        with ThreadPoolExecutor(len(prompts)) as pool:
            arrivals_by_client = list(pool.map(stream, prompts, output_lengths))
        seconds = max(arrivals[-1] for arrivals in arrivals_by_client)
        return seconds, [arrivals[0] for arrivals in arrivals_by_client]

    def soak(self, count: int) -> Counter[str]:
        """Send `count` mixed requests from many clients, and count their outcomes. A wrong answer raises.

        A tenth of the requests are malformed, and a tenth are cancelled.
        """
        with ThreadPoolExecutor(SOAK_CLIENTS) as pool:
            return Counter(pool.map(self._send_soak_request, range(count)))

    def _send_soak_request(self, number: int) -> str:
        """Send the request that `number` seeds, check what comes back, and return the outcome's name."""
        rng = random.Random(number)
        prompt = f"Request {number}: " + "".join(rng.choices("abc 雪", k=rng.randrange(60)))
        options = {
            "max_tokens": rng.randint(1, 24),
            "n": rng.choice((1, 1, 3)),
            "stream": rng.random() < 0.5,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        options |= rng.choice(SOAK_VARIANTS)
        completion = options | {"prompt": prompt, "echo": True, "logprobs": rng.choice((None, None, 2))}
        if number % 10 == 3:
            fault = rng.choice(MALFORMED)
            self._expect_refusal(completion | fault if isinstance(fault, dict) else fault)
            return "malformed"
        if number % 10 == 7:
            self._disconnect_early(completion | {"max_tokens": 300}, delay=rng.random() / 20)
            return "cancelled"
        if rng.random() < 0.3:
            self._expect_answer(CHAT_COMPLETIONS, options | {"messages": [{"role": "user", "content": prompt}]})
        else:
            self._expect_answer(COMPLETIONS, completion)
        return "answered"

    def _expect_refusal(self, body: dict[str, Any] | bytes) -> None:
        with self.send(COMPLETIONS, body) as connection:
            response = connection.getresponse()
            assert response.status in (400, 404)
            assert json.load(response)["error"]["message"]

    def _disconnect_early(self, body: dict[str, Any], delay: float) -> None:
        """Leave a stream after its first chunk, and any other request after `delay` seconds."""
        with self.send(COMPLETIONS, body) as connection:
            if body["stream"]:
                next(_read_chunks(connection.getresponse()))
            else:
                time.sleep(delay)

    def _expect_answer(self, route: str, body: dict[str, Any]) -> None:
        """Check that each of the `n` choices runs to `max_tokens`, and that a completion echoes its own prompt."""
        with self.send(route, body) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            chunks = list(_read_chunks(response)) if body["stream"] else [json.load(response)]
        for index in range(body["n"]):
            parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
            assert sum(len(part["token_ids"]) for part in parts) == body["max_tokens"]
            assert parts[-1]["finish_reason"] == "length"
            if route == COMPLETIONS:
                assert parts[0]["text"].startswith(body["prompt"])


def _read_chunks(response: HTTPResponse) -> Iterator[Any]:
    """Yield the JSON of each server-sent event, up to `[DONE]`."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise EOFError("the stream ended early")


def _serve_parent() -> None:
    """Take the port and the model's name from the parent process, and then call the methods that it names."""
    channel = parent()
    port, model = channel.receive()
    clients = Clients(port, model)
    while True:
        method, *args = channel.receive()
        channel.send(getattr(clients, method)(*args))


if __name__ == "__main__":
    _serve_parent()
