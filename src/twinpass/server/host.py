"""Starting the server around an engine, and ending it."""

import gc
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..children import Child
from ..engine.llm import LLM
from ..lora.reader import find_folder
from .loop import Loop
from .messages import Settings

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(llm: LLM, listener: socket.socket, settings: Settings) -> None:
    """Call it on the main thread. It takes the socket over, and returns when SIGTERM or Ctrl-C has drained it."""
    adapters = {name: str(find_folder(folder)) for name, folder in settings.adapters.items()}
    for folder in adapters.values():
        llm.adapters.each(folder, 1, llm.engine.whole)
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        front = Child(f"{__package__}.front", listener.fileno())
        public = replace(settings, adapters=dict.fromkeys(adapters, ""))
        front.send((listener.fileno(), public, llm.max_model_len, llm.engine.scheduler.pool.size))
    signals = []

    def drain(number: int, _: Any) -> None:
        signals.append(number)
        front.process.send_signal(number)

    earlier = [signal.signal(number, drain) for number in _SIGNALS]
    gc.freeze()  # or the collector would stall steps to scan the model and the vocabulary
    try:
        Loop(llm, front, adapters).run()
        if not signals:
            raise RuntimeError(f"the HTTP process ended with exit code {front.process.wait()}")
    finally:
        front.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            front.process.wait(2)  # for it to send the engine's last errors
        front.kill()
        gc.unfreeze()
        for number, handler in zip(_SIGNALS, earlier, strict=True):
            signal.signal(number, handler)
