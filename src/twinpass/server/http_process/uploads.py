"""Safetensors files that a trainer sends. They go straight to disk, from where the engine process maps them."""

import asyncio
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import Request

from ..messages import NO_NCCL, Failure
from .body_reading import body_blocks
from .connections import connection_of
from .engine_client import ApiError

_log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 16 << 20  # of one file
MAX_PARTS = 4096  # of one update
_BLOCK_BYTES = 1 << 20
_LENGTH_BYTES = 8  # with which a safetensors file begins, before the JSON of its header


class Upload:
    """The files of one update, in a temporary folder of their own, with at most `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self.id = uuid.uuid4().hex
        self.files: list[Path] = []
        self.num_arriving = 0  # of the files
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._is_discarded = False
        with _explaining_disk_errors():
            self._directory = TemporaryDirectory(prefix="twinpass-update-")
        self.folder = Path(self._directory.name).resolve()

    async def receive(self, request: Request, file_name: str | None = None) -> None:
        """Store a request's body as another file, or raise `ApiError`. The event loop never waits for the disk."""
        if len(self.files) == MAX_PARTS:
            raise ApiError(Failure(413, f"an update has at most {MAX_PARTS:,} parts", code="request_too_large"))
        path = self.folder / (file_name or f"part-{len(self.files)}.safetensors")
        self.files.append(path)
        self.num_arriving += 1
        try:
            await self._write_body(request, path)
        finally:
            self.num_arriving -= 1

    async def discard(self) -> None:
        """Delete the files. Those that are still arriving fail."""
        self._is_discarded = True
        await asyncio.to_thread(self._directory.cleanup)

    async def _write_body(self, request: Request, path: Path) -> None:
        too_large = update_too_large(self._max_bytes)
        is_empty = True
        with _explaining_disk_errors(), path.open("wb") as file:
            async for block in body_blocks(request, self._max_bytes - self._num_bytes, too_large, _BLOCK_BYTES):
                if is_empty:
                    _check_start(block)
                    is_empty = False
                self._num_bytes += len(block)
                if self._num_bytes > self._max_bytes:  # with the parts that arrive beside this one
                    raise ApiError(too_large)
                await asyncio.to_thread(file.write, block)
                if self._is_discarded:
                    raise ApiError(update_not_open(self.id))
                connection_of(request.scope).restart_request_timer()
        if is_empty:
            raise ApiError(Failure(400, "the body is empty; send a safetensors file", code="invalid_update"))


def update_too_large(max_bytes: int) -> Failure:
    """Return the failure of an update that exceeds the server's limit."""
    message = f"the update exceeds the limit of {max_bytes:,} bytes; --max-update-bytes raises it"
    return Failure(413, message, code="request_too_large")


def update_not_open(update_id: str) -> Failure:
    """Return the failure of a request for an update in parts that has ended."""
    message = (
        f"the update {update_id!r} is not open: it has finished, a part of it failed, or another has started since; "
        "send all its parts again after /start_weight_update"
    )
    return Failure(409, message, param="update_id", code="update_not_open")


def _check_start(start: bytearray) -> None:
    """Refuse a body that does not begin as a safetensors file does, so that no more of it is stored."""
    header_bytes = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{" and header_bytes <= MAX_HEADER_BYTES:
        return
    if start.startswith(b'{"'):  # vLLM's route of this name takes JSON, which announces tensors
        message = f"the body is JSON, and {NO_NCCL}"
    else:
        message = (
            f"the body must be a safetensors file, with a header of at most {MAX_HEADER_BYTES:,} bytes, and no form "
            "around it; pickles, as from torch.save, are never read"
        )
    raise ApiError(Failure(400, message, code="invalid_update"))


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _log.error("An update could not be stored: %s", error)
        message = f"the server cannot store the update ({error.strerror}); start it with TMPDIR on a disk with room"
        raise ApiError(Failure(507, message)) from None
