"""The HTTP process."""

import signal
import socket
import sys

import uvicorn

from ..children import parent
from .app import make_app
from .link import Link


def main() -> None:
    engine = parent()
    descriptor, settings, max_model_len, pages = engine.receive()
    listener, app = socket.socket(fileno=descriptor), make_app(Link(engine, pages), settings, max_model_len)
    options = {"log_level": "warning", "access_log": False, "server_header": False, "ws": "none"}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=settings.drain_seconds, **options))  # type: ignore[arg-type]
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again as it ends
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if listener.family == socket.AF_INET6 else host
    print(f"Serving {settings.name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
    server.run([listener])


if __name__ == "__main__":
    main()
