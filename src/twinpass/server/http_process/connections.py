"""Time limits on clients, which uvicorn lacks: it waits for ever for half a request, or for an answer to be read."""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..messages import Failure
from .responses import error_json

_SCOPE_KEY = "twinpass.connection"


class TimedConnection(H11Protocol):
    """One client's connection. It has `timeout` seconds to send each request, and to take each block of an answer."""

    def __init__(self, *args: Any, timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout = timeout
        self._request_timer: asyncio.TimerHandle | None = None  # runs until the request has arrived whole
        self._answer_timer: asyncio.TimerHandle | None = None  # runs while some of the answer waits to be sent

    @property
    def is_receiving(self) -> bool:
        """Whether the server is waiting for a request, or for the rest of one."""
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    @property
    def is_idle(self) -> bool:
        """Whether no byte of the next request has arrived."""
        unparsed_bytes, _ = self.conn.trailing_data
        return self.conn.their_state is h11.IDLE and not unparsed_bytes

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # so that `pause_writing` reports even a last unsent byte
        self._start_request_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in (self._request_timer, self._answer_timer):
            if timer is not None:
                timer.cancel()

    def handle_events(self) -> None:
        super().handle_events()
        if self.scope is not None:
            cast(dict[str, Any], self.scope)[_SCOPE_KEY] = self
        if self._request_timer is None:
            if self.is_receiving and not self.is_idle:  # between requests, uvicorn's keep-alive timer runs
                self._start_request_timer()
        elif not self.is_receiving:
            self._request_timer.cancel()
            self._request_timer = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._answer_timer = self.loop.call_later(self._timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._answer_timer is not None:
            self._answer_timer.cancel()

    def send_400_response(self, msg: str) -> None:
        self.close_with(Failure(400, "the request is not valid HTTP, or its header is too large"))

    def close_with(self, failure: Failure) -> None:
        """Close the connection, after answering with the failure if a request has begun and has no response yet."""
        may_respond = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self.transport.is_closing()
        if may_respond and not self.is_idle:
            body = error_json(failure).encode()
            header = (
                f"HTTP/1.1 {failure.status} {HTTPStatus(failure.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(header.encode() + body)
        self.transport.close()

    def restart_request_timer(self) -> None:
        """Give the client the whole time again. An upload of gigabytes gets it for each block that arrives."""
        if self._request_timer is not None and not self.transport.is_closing():
            self._request_timer.cancel()
            self._start_request_timer()

    def _start_request_timer(self) -> None:
        message = f"the request did not arrive whole within {self._timeout:g} seconds"
        failure = Failure(408, message, code="request_timeout")
        self._request_timer = self.loop.call_later(self._timeout, self.close_with, failure)


def connection_of(scope: Mapping[str, Any]) -> TimedConnection:
    """Return the connection on which the request with this ASGI scope has arrived."""
    return scope[_SCOPE_KEY]
