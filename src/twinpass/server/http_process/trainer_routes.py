"""The handlers of the routes with which a trainer changes what is served. Most have vLLM's names and shapes."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Any, Literal, Self

from fastapi import Request
from pydantic import ConfigDict, Field

from ..messages import (
    NO_NCCL,
    EngineInfo,
    Failure,
    LoadAdapter,
    Pause,
    ResetPrefixCache,
    Resume,
    ServerSettings,
    UnloadAdapter,
    UpdateWeights,
)
from .body_reading import read_body
from .engine_client import ApiError, EngineClient
from .model_cards import ModelCards
from .strict_json import StrictModel, parse_object
from .uploads import MAX_HEADER_BYTES, Upload, update_not_open, update_too_large

MAX_ADAPTERS = 256  # each of which the engine process keeps in memory
MAX_OPEN_UPLOADS = 4  # besides one update in parts; each may take `max_update_bytes` of the disk
_MAX_JSON_BYTES = 1 << 16

_AdapterName = Annotated[str, Field(min_length=1, max_length=256)]


class _Query(StrictModel):
    """The parameters in a URL. An unknown one is refused, since a misspelt `update_id` would apply half an update."""

    model_config = ConfigDict(strict=False)

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls.check(dict(request.query_params))


class _UpdateQuery(_Query):
    update_id: str | None = None


class _AdapterQuery(_Query):
    lora_name: _AdapterName


class _PauseQuery(_Query):
    mode: Literal["abort", "wait", "keep"] = "abort"
    wait_for_inflight_requests: bool = False  # vLLM's older way to say "wait"
    clear_cache: bool = True


class _ResetQuery(_Query):
    reset_running_requests: bool = False
    reset_external: bool = False  # there is no cache outside the engine


class _UnloadBody(StrictModel):
    lora_name: _AdapterName


class _LoadBody(_UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False  # whether it may replace an adapter of that name
    is_3d_lora_weight: bool = False  # a hint at the layout of experts, which is read from the file instead


class TrainerRoutes:
    """Each handler returns once its change has taken effect, or raises `ApiError` and has changed nothing."""

    def __init__(self, engine: EngineClient, settings: ServerSettings, info: EngineInfo, models: ModelCards) -> None:
        self._engine = engine
        self._settings = settings
        self._info = info
        self._models = models
        self._max_update_bytes = settings.max_update_bytes or info.float32_bytes + MAX_HEADER_BYTES
        self._update_in_parts: Upload | None = None
        self._num_open_uploads = 0
        self._adapter_lock = asyncio.Lock()  # so that the cards are those of the engine's adapters
        self._is_paused = False

    async def check_allowed(self, request: Request) -> None:
        """Refuse a request unless the routes are on. Refuse one from a browser too: any web page can make it send."""
        if not self._settings.enable_weight_updates:
            message = f"{request.scope['path']} is off; start twinpass serve with --enable-weight-updates"
            raise ApiError(Failure(403, message, code="route_disabled"))
        if "origin" in request.headers:
            raise ApiError(Failure(403, "this route takes no request from a web page, and this one has an Origin"))

    async def update_weights(self, request: Request) -> dict[str, Any]:
        """Answer POST /update_weights, whose body is a whole update, or with `update_id` a part of one."""
        update_id = _UpdateQuery.of(request).update_id
        if update_id is None:
            async with self._new_upload() as upload:
                await upload.receive(request)
                return await self._write_weights(upload)
        upload = self._open_update(update_id)
        try:
            await upload.receive(request)
        except ApiError:  # the rest must not be applied without this part
            if self._update_in_parts is upload:
                self._update_in_parts = None
                await upload.discard()
            raise
        return {"update_id": upload.id, "num_parts": len(upload.files)}

    async def start_weight_update(self) -> dict[str, Any]:
        """Answer POST /start_weight_update. It drops an update that was left open, as by a trainer that died."""
        abandoned = self._update_in_parts
        upload = Upload(self._max_update_bytes)
        self._update_in_parts = upload
        if abandoned is not None:
            await abandoned.discard()
        return {"update_id": upload.id}

    async def finish_weight_update(self, request: Request) -> dict[str, Any]:
        """Answer POST /finish_weight_update, which applies all the parts of an update at once."""
        update_id = _UpdateQuery.of(request).update_id
        if update_id is None:
            message = f"update_id is missing; give the one from /start_weight_update. Note that {NO_NCCL}"
            raise ApiError(Failure(400, message, param="update_id"))
        upload = self._open_update(update_id)
        if upload.num_arriving or not upload.files:
            cause = "a part of the update is still arriving" if upload.files else "the update has no parts"
            raise ApiError(Failure(409, f"{cause}; finish it once /update_weights has answered for each part"))
        with self._counting_as_open():
            self._update_in_parts = None
            try:
                return await self._write_weights(upload)
            finally:
                await upload.discard()

    async def update_adapter(self, request: Request) -> dict[str, Any]:
        """Answer POST /update_adapter, whose body is an adapter's tensors with its config in their metadata."""
        name = _AdapterQuery.of(request).lora_name
        self._check_adapter_name(name, may_replace=True)
        async with self._new_upload() as upload:
            await upload.receive(request, self._info.adapter_file_name)
            return await self._load(LoadAdapter(name, str(upload.folder), is_upload=True), may_replace=True)

    async def load_lora_adapter(self, request: Request) -> dict[str, Any]:
        """Answer POST /v1/load_lora_adapter, which names a folder on the server's machine."""
        body = _LoadBody.check(parse_object(await read_body(request, _MAX_JSON_BYTES)))
        folder = await asyncio.to_thread(self._find_adapter_folder, body.lora_path)
        return await self._load(LoadAdapter(body.lora_name, folder, is_upload=False), may_replace=body.load_inplace)

    async def unload_lora_adapter(self, request: Request) -> dict[str, Any]:
        """Answer POST /v1/unload_lora_adapter."""
        name = _UnloadBody.check(parse_object(await read_body(request, _MAX_JSON_BYTES))).lora_name
        async with self._adapter_lock:
            await self._engine.control(UnloadAdapter(name))
            self._models.remove_adapter(name)
        return {"success": True}

    async def reset_prefix_cache(self, request: Request) -> dict[str, Any]:
        """Answer POST /reset_prefix_cache."""
        await self._engine.control(ResetPrefixCache(_ResetQuery.of(request).reset_running_requests))
        return {"success": True}

    async def reset_media_cache(self) -> dict[str, Any]:
        """Answer the POSTs that empty vLLM's caches of images, which trainers send whatever the model. We have none."""
        return {"success": True}

    async def pause(self, request: Request) -> dict[str, Any]:
        """Answer POST /pause, once no request runs."""
        query = _PauseQuery.of(request)
        self._is_paused = True
        await self._engine.control(Pause("wait" if query.wait_for_inflight_requests else query.mode, query.clear_cache))
        return {"status": "paused"}

    async def resume(self) -> dict[str, Any]:
        """Answer POST /resume."""
        self._is_paused = False
        await self._engine.control(Resume())
        return {"status": "resumed"}

    async def is_paused(self) -> dict[str, Any]:
        """Answer GET /is_paused."""
        return {"is_paused": self._is_paused}

    async def world_size(self) -> dict[str, Any]:
        """Answer GET /get_world_size."""
        return {"world_size": self._info.tensor_parallel_size}

    async def server_info(self) -> dict[str, Any]:
        """Answer GET /server_info with those entries of vLLM's config by which trainers choose how to send weights."""
        info = self._info
        config = {
            "model_config": {
                "served_model_name": self._settings.name,
                "dtype": info.dtype,
                "quantization": info.quantization,
                "max_model_len": info.max_model_len,
                "max_logprobs": self._settings.max_logprobs,
                "logprobs_mode": "processed_logprobs" if self._settings.processed_logprobs else info.logprobs_mode,
            },
            "parallel_config": {"tensor_parallel_size": info.tensor_parallel_size, "data_parallel_size": 1},
            "lora_config": {"max_loras": info.max_loras, "max_lora_rank": info.max_lora_rank},
            "weight_transfer_config": None,  # so that no trainer waits for us to join its NCCL group
        }
        return {"vllm_config": config, "max_update_bytes": self._max_update_bytes}

    async def refuse_nccl(self) -> None:
        """Answer POST /init_weight_transfer_engine."""
        raise ApiError(Failure(400, NO_NCCL, code="unsupported_route"))

    def _open_update(self, update_id: str) -> Upload:
        if self._update_in_parts is None or self._update_in_parts.id != update_id:
            raise ApiError(update_not_open(update_id))
        return self._update_in_parts

    @contextmanager
    def _counting_as_open(self) -> Iterator[None]:
        """Count an upload against the limit that bounds the use of the disk."""
        if self._num_open_uploads == MAX_OPEN_UPLOADS:
            message = f"{MAX_OPEN_UPLOADS} updates are arriving or waiting, which is the limit; try again soon"
            raise ApiError(Failure(429, message, code="rate_limit_exceeded"))
        self._num_open_uploads += 1
        try:
            yield
        finally:
            self._num_open_uploads -= 1

    @asynccontextmanager
    async def _new_upload(self) -> AsyncIterator[Upload]:
        """Yield an upload whose files are deleted afterwards."""
        with self._counting_as_open():
            upload = Upload(self._max_update_bytes)
            try:
                yield upload
            finally:
                await upload.discard()

    async def _write_weights(self, upload: Upload) -> dict[str, Any]:
        done = await self._engine.control(UpdateWeights([str(file) for file in upload.files]))
        return {"version": done.version}

    async def _load(self, control: LoadAdapter, *, may_replace: bool) -> dict[str, Any]:
        async with self._adapter_lock:
            self._check_adapter_name(control.name, may_replace=may_replace)
            done = await self._engine.control(control)
            self._models.add_adapter(control.name)
        return {"version": done.version}

    def _check_adapter_name(self, name: str, *, may_replace: bool) -> None:
        if name == self._settings.name:
            message = f"{name!r} is the model's name; give the adapter another"
        elif name in self._models and not may_replace:
            message = f"the adapter {name!r} is already loaded; set load_inplace to true to replace it"
        elif name not in self._models and self._models.num_adapters >= MAX_ADAPTERS:
            message = f"{MAX_ADAPTERS} adapters are loaded, which is the limit; call /v1/unload_lora_adapter"
        else:
            return
        raise ApiError(Failure(400, message, param="lora_name"))

    def _find_adapter_folder(self, path: str) -> str:
        """Return the absolute path of a folder, so that the engine never takes it for a hub id and downloads that."""
        if not os.path.isdir(path):
            message = f"lora_path {path!r} is no folder on the server's machine; from another one, use /update_adapter"
            raise ApiError(Failure(400, message, param="lora_path"))
        file = os.path.join(path, self._info.adapter_file_name)
        if os.path.isfile(file) and os.path.getsize(file) > self._max_update_bytes:
            raise ApiError(update_too_large(self._max_update_bytes))
        return os.path.abspath(path)
