"""`twinpass serve` as a real process on loopback."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI

from benchmarks.clients import Clients

# The method and the path of each route that --enable-weight-updates turns on.
TRAINER_ROUTES = [
    ("POST", "/update_weights"),
    ("POST", "/start_weight_update"),
    ("POST", "/finish_weight_update"),
    ("POST", "/update_adapter"),
    ("POST", "/v1/load_lora_adapter"),
    ("POST", "/v1/unload_lora_adapter"),
    ("POST", "/reset_prefix_cache"),
    ("POST", "/reset_encoder_cache"),
    ("POST", "/reset_mm_cache"),
    ("POST", "/pause"),
    ("POST", "/resume"),
    ("POST", "/init_weight_transfer_engine"),
    ("GET", "/is_paused"),
    ("GET", "/get_world_size"),
    ("GET", "/server_info"),
]


def until(condition):
    """Poll for up to two minutes, and return the first true result of `condition()`."""
    for _ in range(6000):
        if result := condition():
            return result
        time.sleep(0.02)
    raise TimeoutError


class Server(Clients):
    """Clients of a server process, both plain HTTP and OpenAI's. Making one waits for the server to listen."""

    def __init__(self, process, log, key):
        self.process = process
        self.log = log
        self.key = key
        until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        banner = re.search(r"Serving (\S+) at (http://127\.0\.0\.1:(\d+)/v1)", log.read_text())
        assert banner, log.read_text()
        model, base_url, port = banner.groups()
        super().__init__(int(port), model)
        self.url = base_url.removesuffix("/v1")
        self.openai = OpenAI(
            base_url=base_url, api_key=key, max_retries=0, http_client=DefaultHttpxClient(trust_env=False)
        )

    def call(self, route, body=b"", *, method="POST", headers=None):
        """Send JSON, bytes or an iterator of bytes with the key. Return the status, and the JSON or the chunks."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, route, data, {"Authorization": f"Bearer {self.key}"} | (headers or {}))
            response = connection.getresponse()
            text = response.read().decode()
        if not text.startswith("data: "):
            return response.status, json.loads(text)
        *events, last_event = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
        assert last_event == "[DONE]"
        return response.status, [json.loads(event) for event in events]

    def generate(self, token_ids, model=None, **sampling_params):
        """Return the answer of /inference/v1/generate, which must succeed."""
        body = {"model": model, "token_ids": token_ids, "sampling_params": sampling_params}
        status, answer = self.call("/inference/v1/generate", body)
        assert status == 200, answer
        return answer

    def complete(self, prompt, **options):
        """Call /v1/completions through OpenAI's client."""
        options.setdefault("model", self.model)
        return self.openai.completions.create(prompt=prompt, **options)

    def chat(self, **options):
        """Call /v1/chat/completions through OpenAI's client."""
        return self.openai.chat.completions.create(model=self.model, **options)


@contextmanager
def serving(folder, *options, key="unused", env=None):
    """Serve a checkpoint under the name "tiny" on a free port. `key` is the API key that OpenAI's client sends."""
    command = [sys.executable, "-m", "twinpass", "serve", folder, "--port", 0, "--served-model-name", "tiny", *options]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stderr=log, env=env) as process,
    ):
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
