"""`twinpass serve` as a real process on loopback."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI

from benchmarks.clients import Clients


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
        until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        banner = re.search(r"Serving (\S+) at (http://127\.0\.0\.1:(\d+)/v1)", log.read_text())
        assert banner, log.read_text()
        model, base_url, port = banner.groups()
        super().__init__(int(port), model)
        self.openai = OpenAI(
            base_url=base_url, api_key=key, max_retries=0, http_client=DefaultHttpxClient(trust_env=False)
        )

    def complete(self, prompt, **options):
        """Call /v1/completions through OpenAI's client."""
        options.setdefault("model", self.model)
        return self.openai.completions.create(prompt=prompt, **options)

    def chat(self, **options):
        """Call /v1/chat/completions through OpenAI's client."""
        return self.openai.chat.completions.create(model=self.model, **options)


@contextmanager
def serving(folder, *options, key="unused"):
    """Serve a checkpoint under the name "tiny" on a free port. `key` is the API key that OpenAI's client sends."""
    command = [sys.executable, "-m", "twinpass", "serve", folder, "--port", 0, "--served-model-name", "tiny", *options]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(list(map(str, command)), stderr=log) as process:
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
