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
    for _ in range(6000):
        if result := condition():
            return result
        time.sleep(0.02)
    raise TimeoutError


class Server(Clients):
    def __init__(self, process, log, key):
        self.process, self.log = process, log
        until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        found = re.search(r"Serving (\S+) at (http://127\.0\.0\.1:(\d+)/v1)", log.read_text())
        assert found, log.read_text()
        super().__init__(int(found[3]), found[1])
        self.openai = OpenAI(
            base_url=found[2], api_key=key, max_retries=0, http_client=DefaultHttpxClient(trust_env=False)
        )

    def complete(self, prompt, **options):
        return self.openai.completions.create(**{"model": self.model, "prompt": prompt, **options})

    def chat(self, **options):
        return self.openai.chat.completions.create(model=self.model, **options)


@contextmanager
def serving(folder, *options, key="unused"):
    command = [sys.executable, "-m", "twinpass", "serve", folder, "--port", 0, "--served-model-name", "tiny", *options]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(list(map(str, command)), stderr=log) as process:
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
