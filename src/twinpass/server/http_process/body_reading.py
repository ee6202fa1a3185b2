"""Reading a request's body within a limit."""

from collections.abc import AsyncIterator

from fastapi import Request
from starlette.requests import ClientDisconnect

from ..messages import Failure
from .engine_client import CLIENT_GONE, ApiError


async def read_body(request: Request, limit: int) -> bytes:
    """Return the request's body. One that exceeds the limit is refused before all of it has been read."""
    too_large = Failure(413, f"the body exceeds the limit of {limit:,} bytes", code="request_too_large")
    return b"".join([block async for block in body_blocks(request, limit, too_large, block_size=limit)])


async def body_blocks(request: Request, limit: int, too_large: Failure, block_size: int) -> AsyncIterator[bytearray]:
    """Yield the body in blocks of at least `block_size` bytes, but for the last. Past `limit`, raise `too_large`."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(too_large)
    num_bytes = 0
    block = bytearray()
    try:
        async for piece in request.stream():
            num_bytes += len(piece)
            if num_bytes > limit:  # a chunked body declares no length
                raise ApiError(too_large)
            block += piece
            if len(block) >= block_size:
                yield block
                block = bytearray()
    except ClientDisconnect:
        raise ApiError(CLIENT_GONE) from None
    if block:
        yield block
