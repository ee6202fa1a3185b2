"""`twinpass serve`, which starts the OpenAI-compatible server."""

import socket
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from ..server.messages import NO_NCCL, ServerSettings
from .options import (
    Backend,
    CpuOffload,
    Device,
    Dtype,
    MaxModelLen,
    Model,
    Overrides,
    Quantization,
    Revision,
    TensorParallelSize,
    Tokenizer,
    read_overrides,
)

_VLLM_LOGPROBS_MODES = {"raw_logprobs": "raw", "processed_logprobs": "tempered"}


def serve(
    model: Model,
    host: Annotated[str, Option(help="The address to listen on. Give 0.0.0.0 for other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="TWINPASS_API_KEY", help="The key that clients must send.")] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name for clients. Default: MODEL.")] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="NAME=FOLDER", help="Serve an adapter under a name. May be repeated.")
    ] = None,
    max_body_bytes: Annotated[int, Option(help="Larger requests get 413.")] = ServerSettings.max_body_bytes,
    max_queue: Annotated[int, Option(help="Choices not yet answered. More get 429.")] = ServerSettings.max_queue,
    drain_seconds: Annotated[
        float, Option(help="How long SIGTERM waits for open requests.")
    ] = ServerSettings.drain_seconds,
    dtype: Dtype = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    max_model_len: MaxModelLen = None,
    max_num_seqs: Annotated[
        int | None, Option(help="Choices that run at once: 256, or as many recurrent states as fit.")
    ] = None,
    max_num_batched_tokens: Annotated[int | None, Option(help="Tokens in one step.")] = None,
    block_size: Annotated[int, Option(help="Tokens in a KV page.")] = 64,
    num_kv_blocks: Annotated[int | None, Option(help="KV pages on the device.")] = None,
    gpu_memory_utilization: Annotated[float, Option(help="The engine's share of the GPU.")] = 0.9,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="No CUDA graphs.")] = False,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the state of earlier prompts.")] = True,
    max_loras: Annotated[int, Option(help="Adapters in one step.")] = 4,
    max_lora_rank: Annotated[int | None, Option(help="Keep GPU memory for adapters of up to this rank.")] = None,
    enable_cpu_offload: CpuOffload = False,
    num_host_blocks: Annotated[int | None, Option(help="KV pages on the host, with offload.")] = None,
    tensor_parallel_size: TensorParallelSize = 1,
    exact: Annotated[bool, Option("--exact", help="Results that do not depend on the batch.")] = False,
    logprobs_mode: Annotated[
        str, Option(help="raw, or tempered for logprobs after the temperature. Also vLLM's processed_logprobs.")
    ] = "raw",
    seed: Annotated[int | None, Option(help="Seeds the requests that have no seed.")] = None,
    tokenizer: Tokenizer = None,
    load_format: Annotated[str, Option(help="dummy draws random weights.")] = "auto",
    overrides: Overrides = None,
    client_timeout: Annotated[
        float, Option(help="Seconds that a client may take to send a request, or leave an answer unread.")
    ] = ServerSettings.client_timeout,
    revision: Revision = None,
    num_state_snapshots: Annotated[
        int | None, Option(help="Slots for a recurrent model's prefix cache, beside those of --max-num-seqs.")
    ] = None,
    quantization: Quantization = None,
    max_logprobs: Annotated[
        int, Option(help="The most alternatives to a token that a request may ask for.")
    ] = ServerSettings.max_logprobs,
    enable_weight_updates: Annotated[
        bool, Option("--enable-weight-updates", help="Let clients replace weights and adapters, pause and resume.")
    ] = False,
    max_update_bytes: Annotated[
        int | None, Option(help="Larger updates get 413. Default: the model's size in float32.")
    ] = None,
    weight_transfer_config: Annotated[str | None, Option(hidden=True)] = None,  # vLLM's, which TRL's errors ask for
) -> None:
    """Serve a model through OpenAI's HTTP API."""
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise ValueError(f"serving needs {' and '.join(missing)}; run pip install {' '.join(missing)}")
    if weight_transfer_config is not None:
        raise ValueError(f"leave out --weight-transfer-config, and give --enable-weight-updates: {NO_NCCL}")
    settings = ServerSettings(
        name=model if served_model_name is None else served_model_name,
        adapters=_read_adapters(lora or []),
        api_key=api_key,
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        client_timeout=client_timeout,
        max_logprobs=max_logprobs,
        processed_logprobs=logprobs_mode == "processed_logprobs",
        enable_weight_updates=enable_weight_updates,
        max_update_bytes=max_update_bytes,
    )
    config_overrides = read_overrides(overrides)

    # The socket comes first, so that a port that is taken fails before the model has loaded.
    with _listen(host, port) as listener:
        from ..engine.llm import LLM
        from ..server.host import serve as run_server

        with LLM(
            model,
            dtype=dtype,
            device=device,
            backend=backend,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            num_kv_blocks=num_kv_blocks,
            gpu_memory_utilization=gpu_memory_utilization,
            enforce_eager=enforce_eager,
            enable_prefix_caching=enable_prefix_caching,
            max_loras=max_loras,
            max_lora_rank=max_lora_rank,
            enable_cpu_offload=enable_cpu_offload,
            num_host_blocks=num_host_blocks,
            tensor_parallel_size=tensor_parallel_size,
            exact=exact,
            logprobs_mode=_VLLM_LOGPROBS_MODES.get(logprobs_mode, logprobs_mode),
            seed=seed,
            tokenizer=tokenizer,
            load_format=load_format,
            config_overrides=config_overrides,
            revision=revision,
            quantization=quantization,
            num_state_snapshots=num_state_snapshots,
        ) as llm:
            run_server(llm, listener, settings)


def _read_adapters(entries: list[str]) -> dict[str, str]:
    """Return the folder of each adapter by its name, from the NAME=FOLDER entries of `--lora`."""
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, folder = entry.partition("=")
        if not name or not folder or name in adapters:
            raise ValueError("--lora takes NAME=FOLDER, with another name each time")
        adapters[name] = folder
    return adapters


def _listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. An empty host is refused, since it would silently mean every interface."""
    if not host:
        raise ValueError("--host is empty; give an address, or 0.0.0.0 for all")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; change --host or --port") from None
