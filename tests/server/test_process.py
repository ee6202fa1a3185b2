"""Keys, limits, signals and failures."""

import importlib
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import psutil
import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.support.server import serving, until
from twinpass.cli import app

CPU = ("--device", "cpu")
SHORT = {"max_tokens": 20, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
ENDLESS_STREAM = SHORT | {"max_tokens": 300_000, "stream": True}


def refused(port):
    """Return whether the server has stopped listening on its port."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def assert_the_drains_end_is_reported(server, stream):
    """Interrupt a server that has an endless stream, a request for a whole answer and half a request open."""
    endless = SHORT | {"max_tokens": 300_000, "temperature": 0}
    with ThreadPoolExecutor(1) as pool, closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as half_sent:
        half_sent.request("POST", "/v1/completions", b"{", {"Authorization": "Bearer sesame", "Content-Length": "9"})
        whole = pool.submit(server.complete, [1], **endless)
        until(lambda: server.gauge("choices_running") == 2)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shut down") as in_stream:
            list(stream)
        with pytest.raises(openai.InternalServerError, match="503") as in_response:
            whole.result()
        fault = json.load(half_sent.getresponse())["error"]
    assert in_stream.value.body == in_response.value.body == fault
    assert (fault["type"], fault["code"]) == ("server_error", "shutting_down")


def test_the_key_the_limits_and_a_request_that_breaks_the_model(copy):
    folder = copy(max_position_embeddings=400_000)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][259] = float("nan")
    weights["lm_head.weight"][259] = 0
    save_file(weights, folder / "model.safetensors")
    limits = "--max-body-bytes", 500, "--max-queue", 3, "--max-num-seqs", 2, "--num-kv-blocks", 6000
    with serving(folder, *CPU, *limits, "--api-key", "sesame", "--drain-seconds", 0.2, key="sesame") as server:
        with pytest.raises(openai.AuthenticationError, match="Bearer KEY"):
            server.openai.with_options(api_key="sesam").models.list()
        for route, body, status in [("/v1/completions", {"prompt": "a"}, 401), ("/health", None, 200)]:
            with server.send(route, body) as connection:
                assert connection.getresponse().status == status
        with pytest.raises(openai.APIStatusError, match=r"413.*limit of 500 bytes"):
            server.complete("a" * 5_000_000)
        with server.send("/health") as connection:
            connection.getresponse().read()
            connection.request("POST", "/v1/completions", iter([b" " * 400] * 2), {"Authorization": "Bearer sesame"})
            assert json.load(connection.getresponse())["error"]["code"] == "request_too_large"
        endless = ENDLESS_STREAM | {"temperature": 0}
        with server.complete([1], **endless) as stream:
            with pytest.raises(openai.InternalServerError, match="not finite"):
                server.complete([259])
            with pytest.raises(openai.APIError, match="not finite"):
                list(server.complete([259], stream=True))
            with pytest.raises(openai.BadRequestError, match="queue's length of 3"):
                server.complete("a", n=4)
            with server.complete([2], n=2, **endless):
                assert until(lambda: (server.gauge("choices_running"), server.gauge("choices_waiting")) == (2, 1))
                with pytest.raises(openai.RateLimitError, match="holds 3 choices"):
                    server.complete("a")
            until(lambda: server.gauge("choices_running") == 1)
            assert server.complete("a", max_tokens=2, temperature=0).usage.prompt_tokens == 1
            assert next(stream).choices[0].finish_reason is None
            assert_the_drains_end_is_reported(server, stream)
            assert server.process.wait(60) == 0


def test_the_pool_is_reported_before_any_request(tiny):
    with serving(tiny(), *CPU, "--num-kv-blocks", 7) as server:
        assert (server.gauge("kv_pages"), server.gauge("kv_pages_held")) == (7, 0)


def test_sigterm_drains(tiny):
    """An endless stream fills the batch until the port has closed, so the other requests cannot finish too early."""
    folder = tiny(max_position_embeddings=400_000)
    with serving(folder, *CPU, "--max-num-seqs", 3) as server, ThreadPoolExecutor(1) as pool:
        http_process = psutil.Process(server.process.pid).children()[0]
        with server.complete("c", n=3, **ENDLESS_STREAM):
            until(lambda: server.gauge("choices_running") == 3)
            whole = pool.submit(server.complete, "a", n=2, **SHORT)
            stream = server.complete("b", stream=True, **SHORT)
            until(lambda: server.gauge("choices_waiting") == 3)
            server.process.terminate()
            until(lambda: refused(server.port))
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 20
        assert whole.result().usage.completion_tokens == 40
        assert server.process.wait(60) == 0
        assert not http_process.is_running()
        assert server.log.read_text().count("\n") == 1


@pytest.mark.parametrize("end", ["two interrupts", "the engine dies", "HTTP dies"])
def test_neither_process_outlives_the_other(tiny, end):
    with serving(tiny(max_position_embeddings=400_000), *CPU, "--max-num-seqs", 1) as server:
        http_process = psutil.Process(server.process.pid).children()[0]
        with server.complete("a", **ENDLESS_STREAM) as stream:
            if end == "two interrupts":
                server.process.send_signal(signal.SIGINT)
                until(lambda: refused(server.port))
                server.process.send_signal(signal.SIGINT)
                with pytest.raises(openai.APIError, match="shut down"):
                    list(stream)
            elif end == "HTTP dies":
                http_process.kill()
            else:
                server.process.kill()
            assert server.process.wait(30) == {"two interrupts": 0, "the engine dies": -9, "HTTP dies": 1}[end]
            assert until(lambda: refused(server.port))


def test_a_dead_rank_fails_the_requests_and_ends_the_server(tiny):
    folder = tiny(max_position_embeddings=400_000)
    with serving(folder, *CPU, "--tensor-parallel-size", 2, "--enable-cpu-offload") as server:
        children = psutil.Process(server.process.pid).children()
        stream = server.complete("a", **ENDLESS_STREAM)
        next(stream)
        next(child for child in children if "twinpass.engine.parallel.worker" in child.cmdline()).kill()
        with pytest.raises(openai.APIError, match="the server failed"):
            list(stream)
        assert server.process.wait(60) == 1
        assert "rank 1 died" in server.log.read_text()
        assert not any(child.is_running() for child in children)


def test_the_hint_names_packages_that_are_on_the_index(monkeypatch):
    command = importlib.import_module("twinpass.cli.serve")
    monkeypatch.setattr(command, "find_spec", {"fastapi": True}.get)
    with pytest.raises(ValueError, match=r"run pip install uvicorn prometheus_client$"):
        command.serve("unused")


def test_the_revision_reaches_the_engine(monkeypatch):
    def refuse(_llm, model, *, revision, **_options):
        raise ValueError(f"{model} has no revision {revision}")

    monkeypatch.setattr("twinpass.engine.llm.LLM.__init__", refuse)
    result = CliRunner().invoke(app, ["serve", "team/model", "--port", "0", "--revision", "v2"])
    assert str(result.exception) == "team/model has no revision v2"


def test_mistakes_end_in_one_line(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, cause in [
            (["--port", taken.getsockname()[1]], "cannot listen on 127.0.0.1"),
            (["--lora", "a"], "NAME=FOLDER"),
            (["--api-key", ""], "API key"),
            (["--port", 0, "--lora", f"a={tmp_path}"], "has no adapter_config.json"),
        ]:
            command = [sys.executable, "-m", "twinpass", "serve", tiny(), *CPU, *options]
            result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
            assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (2, 1, True), result.stderr
