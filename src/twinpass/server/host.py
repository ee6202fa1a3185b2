"""Starting the server's two processes around an engine, and ending them."""

import gc
import ipaddress
import logging
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..children import Child
from ..engine.config import MAX_LORA_RANK
from ..engine.llm import LLM
from ..lora.base_quantization import BaseQuantization
from ..lora.reader import WEIGHTS_NAME, find_folder
from .engine_process.loop import EngineLoop
from .engine_process.updates import float32_bytes
from .messages import READY, EngineInfo, ServerSettings

_log = logging.getLogger(__name__)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(llm: LLM, listener: socket.socket, settings: ServerSettings) -> None:
    """Serve `llm` on a listening socket until SIGTERM or Ctrl-C has drained the open requests.

    The calling process becomes the engine process, and a child takes the socket over. Call this on the main thread,
    since it handles signals.
    """
    adapter_folders = {name: str(find_folder(folder)) for name, folder in settings.adapters.items()}
    for folder in adapter_folders.values():  # a bad adapter fails now, and not at its first request
        llm.adapters.resolve(folder, 1, llm.engine.whole_model)
    url = _base_url(listener)
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if settings.enable_weight_updates and not (is_local or settings.api_key):
        _log.warning("Anyone who can reach this port can replace the weights; give --api-key")
    http = _start_http_process(llm, listener, settings)
    received_signals = []

    def forward_signal(signal_number: int, _frame: Any) -> None:
        """The HTTP process drains its requests and exits, which ends the engine's loop."""
        received_signals.append(signal_number)
        http.process.send_signal(signal_number)

    previous_handlers = {number: signal.signal(number, forward_signal) for number in _STOP_SIGNALS}
    gc.freeze()  # or the collector would stall steps to scan the model and the vocabulary
    try:
        if _becomes_ready(http):
            _log.info("Serving %s at %s", settings.name, url)
            EngineLoop(llm, http, adapter_folders).run()
        if not received_signals:
            raise RuntimeError(f"the HTTP process ended with exit code {http.process.wait()}")
    finally:
        http.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            http.process.wait(2)  # for it to send the engine's last errors
        http.kill()
        gc.unfreeze()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _base_url(listener: socket.socket) -> str:
    """Return the URL that OpenAI's clients take as `base_url`."""
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if listener.family == socket.AF_INET6 else host
    return f"http://{address}:{port}/v1"


def _becomes_ready(http: Child) -> bool:
    """Wait until the HTTP process has started or ended, and return whether it has started."""
    try:
        return http.receive() == READY
    except EOFError:
        return False


def _start_http_process(llm: LLM, listener: socket.socket, settings: ServerSettings) -> Child:
    """Start the HTTP process, hand it the socket, and close this process's copy of the socket."""
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        http = Child(f"{__package__}.http_process.main", listener.fileno())
        settings_without_folders = replace(settings, adapters=dict.fromkeys(settings.adapters, ""))
        http.send((listener.fileno(), settings_without_folders, _describe_engine(llm)))
    return http


def _describe_engine(llm: LLM) -> EngineInfo:
    engine = llm.engine
    quantization = BaseQuantization.of(engine.runner.model)
    return EngineInfo(
        max_model_len=llm.max_model_len,
        num_pages=engine.scheduler.pages.num_pages,
        dtype=str(engine.whole_model.dtype),
        quantization=None if quantization is None else quantization.formats,
        logprobs_mode=engine.config.logprobs_mode,
        tensor_parallel_size=engine.config.tensor_parallel_size,
        max_loras=engine.config.max_loras,
        max_lora_rank=engine.config.max_lora_rank or MAX_LORA_RANK,
        adapter_file_name=WEIGHTS_NAME,
        float32_bytes=float32_bytes(engine.whole_model),
    )
