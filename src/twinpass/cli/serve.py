"""`twinpass serve`."""

import socket
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from ..server.messages import Settings
from .options import (
    Backend,
    Device,
    Dtype,
    MaxModelLen,
    Model,
    Offload,
    Overrides,
    Ranks,
    Tokenizer,
    read_overrides,
)


def serve(
    model: Model,
    host: Annotated[str, Option(help="The address to listen on. Give 0.0.0.0 for other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="TWINPASS_API_KEY", help="The key that clients must send.")] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name for clients. Default: MODEL.")] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="NAME=FOLDER", help="Serve an adapter under a name. May be repeated.")
    ] = None,
    max_body_bytes: Annotated[int, Option(help="Larger requests get 413.")] = Settings.max_body_bytes,
    max_queue: Annotated[int, Option(help="Choices that run or wait. More get 429.")] = Settings.max_queue,
    drain_seconds: Annotated[float, Option(help="How long SIGTERM waits for open requests.")] = Settings.drain_seconds,
    dtype: Dtype = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    max_model_len: MaxModelLen = None,
    max_num_seqs: Annotated[int, Option(help="Choices that run at once.")] = 256,
    max_num_batched_tokens: Annotated[int | None, Option(help="Tokens in one step.")] = None,
    block_size: Annotated[int, Option(help="Tokens in a KV page.")] = 64,
    num_kv_blocks: Annotated[int | None, Option(help="KV pages on the device.")] = None,
    gpu_memory_utilization: Annotated[float, Option(help="The engine's share of the GPU.")] = 0.9,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="No CUDA graphs.")] = False,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the pages of earlier prompts.")] = True,
    max_loras: Annotated[int, Option(help="Adapters in one step.")] = 4,
    enable_cpu_offload: Offload = False,
    num_host_blocks: Annotated[int | None, Option(help="KV pages on the host, with offload.")] = None,
    tensor_parallel_size: Ranks = 1,
    exact: Annotated[bool, Option("--exact", help="Results that do not depend on the batch.")] = False,
    logprobs_mode: Annotated[str, Option(help="raw, or tempered for logprobs after the temperature.")] = "raw",
    seed: Annotated[int | None, Option(help="Seeds the requests that have no seed.")] = None,
    tokenizer: Tokenizer = None,
    load_format: Annotated[str, Option(help="dummy draws random weights.")] = "auto",
    overrides: Overrides = None,
) -> None:
    """Serve a model through OpenAI's HTTP API."""
    given = dict(locals())
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise ValueError(f"serving needs {' and '.join(missing)}; run pip install 'twinpass[serve]'")
    adapters = {name: folder for name, _, folder in (entry.partition("=") for entry in lora or ()) if name and folder}
    if len(adapters) != len(lora or ()):
        raise ValueError("--lora takes NAME=FOLDER, with another name each time")
    name = model if served_model_name is None else served_model_name
    settings = Settings(name, adapters, api_key, max_body_bytes, max_queue, drain_seconds)
    options = {key: given[key] for key in given.keys() - {*vars(settings), "host", "port", "served_model_name", "lora"}}
    options["config_overrides"] = read_overrides(options.pop("overrides"))

    with _listen(host, port) as listener:
        from ..engine.llm import LLM
        from ..server.host import serve as run

        with LLM(**options) as llm:
            run(llm, listener, settings)


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise ValueError("--host is empty; give an address, or 0.0.0.0 for all")
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; change --host or --port") from None
