"""The files of one update. tests/server/test_updates.py reaches the same limits over HTTP."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save

from twinpass.server.http_process import uploads
from twinpass.server.http_process.engine_client import ApiError


def test_a_part_too_many_is_not_stored(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PARTS", 3)
    monkeypatch.setattr(uploads, "connection_of", Mock())

    async def stream():
        yield save({"weight": torch.zeros(1)})

    async def send_parts():
        request = SimpleNamespace(headers={}, scope={}, stream=stream)
        upload = uploads.Upload(max_bytes=1 << 20)
        for _ in range(3):
            await upload.receive(request)
        with pytest.raises(ApiError, match="at most 3 parts"):
            await upload.receive(request)
        assert len(list(upload.folder.iterdir())) == 3
        await upload.discard()

    asyncio.run(send_parts())
