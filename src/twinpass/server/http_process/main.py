"""The entry point of the HTTP process, which `host.serve` starts, and how that process ends."""

import asyncio
import gc
import signal
import socket
import time
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from ...children import parent
from ..messages import READY, SHUTTING_DOWN
from .app import make_app
from .connections import TimedConnection
from .engine_client import EngineClient

_LAST_WRITE_SECONDS = 1  # how long clients have to take their errors once the drain has ended


class DrainingServer(uvicorn.Server):
    """Ends the requests that outlast the drain with an error, where uvicorn would cut them off without one."""

    def __init__(self, config: uvicorn.Config, engine: EngineClient, drain_seconds: float) -> None:
        super().__init__(config)
        self._engine = engine
        self._drain_seconds = drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start the drain, or end it if this is a second Ctrl-C."""
        if self.should_exit and sig == signal.SIGINT:
            self._drain_seconds = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close the port, and return once every connection has ended."""
        ending = asyncio.create_task(self._end_requests_after_drain())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_requests_after_drain(self) -> None:
        start = time.monotonic()
        while time.monotonic() - start < self._drain_seconds:
            await asyncio.sleep(0.05)
        self._engine.shut_down()
        for connection in self._connections():
            if connection.is_receiving:
                connection.close_with(SHUTTING_DOWN)
        await asyncio.sleep(_LAST_WRITE_SECONDS)
        for connection in self._connections():
            connection.transport.abort()

    def _connections(self) -> list[TimedConnection]:
        return [connection for connection in self.server_state.connections if isinstance(connection, TimedConnection)]


def main() -> None:
    """Serve HTTP on the socket that the engine process hands over, until a signal has drained the open requests."""
    engine_channel = parent()
    descriptor, settings, engine_info = engine_channel.receive()
    engine = EngineClient(engine_channel, engine_info.num_pages)
    connection_class: Any = partial(TimedConnection, timeout=settings.client_timeout)
    config = uvicorn.Config(
        make_app(engine, settings, engine_info),
        http=connection_class,
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
    )
    server = DrainingServer(config, engine, settings.drain_seconds)
    # uvicorn handles these only while it runs, and one may come as soon as this process has said that it is ready.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, server.handle_exit)
    gc.freeze()  # or the collector would stall the event loop to scan the imported modules
    engine_channel.send(READY)
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    main()
