"""The entry point of the HTTP process, which `host.serve` starts."""

import signal
import socket
import sys

import uvicorn

from ...children import parent
from .engine_client import EngineClient
from .routes import make_app


def main() -> None:
    """Serve HTTP on the socket that the engine process hands over, until a signal has drained the open requests."""
    engine_channel = parent()
    descriptor, settings, max_model_len, num_pages = engine_channel.receive()
    listener = socket.socket(fileno=descriptor)
    app = make_app(EngineClient(engine_channel, num_pages), settings, max_model_len)
    config = uvicorn.Config(
        app,
        timeout_graceful_shutdown=settings.drain_seconds,
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
    )
    server = uvicorn.Server(config)
    # uvicorn raises these signals again as it ends, and the default handlers would then kill the process.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, server.handle_exit)

    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if listener.family == socket.AF_INET6 else host
    print(f"Serving {settings.name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
    server.run([listener])


if __name__ == "__main__":
    main()
