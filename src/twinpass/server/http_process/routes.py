"""The FastAPI application and the handlers of its routes."""

import asyncio
import gc
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..messages import INTERNAL_ERROR, LARGE_BODY_BYTES, SHUTTING_DOWN, Failure, Job, ServerSettings
from .engine_client import CLIENT_GONE, ApiError, EngineClient, JobHandle
from .json_pieces import BLOCK_SIZE
from .request_bodies import ChatBody, CompletionBody, RequestBody
from .responses import ResponseWriter, error_json, paced

_JSON = "application/json"
# The JSON parser holds the GIL, so other clients would starve if it ran on one body after another without a pause.
_SECONDS_BETWEEN_LARGE_BODIES = 0.01
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(engine: EngineClient, settings: ServerSettings, max_model_len: int) -> FastAPI:
    """Return the application. The routes under /v1 need the API key, and /health and /metrics do not."""

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        engine.start()
        yield

    routes = Routes(engine, settings, max_model_len)
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for error_class in (ApiError, HTTPException, Exception):
        app.add_exception_handler(error_class, _error_response)
    api = APIRouter(prefix="/v1", dependencies=[Depends(routes.authorise)])
    api.post("/completions")(routes.completions)
    api.post("/chat/completions")(routes.chat)
    api.get("/models")(routes.models)
    api.get("/models/{name:path}")(routes.model)
    app.include_router(api)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """Answer any exception with an error in OpenAI's shape."""
    if isinstance(error, HTTPException):  # from the router: an unknown route or the wrong method
        failure = Failure(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
        headers = error.headers
    else:
        failure = error.failure if isinstance(error, ApiError) else INTERNAL_ERROR
        headers = _HEADERS_BY_STATUS.get(failure.status)
    return Response(error_json(failure), status_code=failure.status, headers=headers, media_type=_JSON)


class Routes:
    """The handlers of the routes. They refuse a request by raising `ApiError`."""

    def __init__(self, engine: EngineClient, settings: ServerSettings, max_model_len: int) -> None:
        self._engine = engine
        self._settings = settings
        self._disconnect_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self._large_body_lock = asyncio.Lock()
        card = {"object": "model", "created": int(time.time()), "owned_by": "twinpass", "max_model_len": max_model_len}
        self._model_cards = {settings.name: {"id": settings.name, **card}}
        for name in settings.adapters:
            self._model_cards[name] = {"id": name, **card, "parent": settings.name}

    async def authorise(self, request: Request) -> None:
        """Refuse a request without the API key, if the server has one."""
        api_key = self._settings.api_key
        if not api_key:
            return
        scheme, _, sent_key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(sent_key.strip().encode(), api_key.encode()):
            raise ApiError(Failure(401, "send the API key as 'Authorization: Bearer KEY'", code="invalid_api_key"))

    async def health(self) -> dict[str, str]:
        """Answer GET /health. This process starts only once the model is loaded."""
        return {"status": "ok"}

    async def metrics(self) -> Response:
        """Answer GET /metrics in Prometheus' format."""
        return Response(generate_latest(self._engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> dict[str, Any]:
        """Answer GET /v1/models with the model and its adapters."""
        return {"object": "list", "data": list(self._model_cards.values())}

    async def model(self, name: str) -> dict[str, Any]:
        """Answer GET /v1/models/NAME."""
        self._check_model_exists(name)
        return self._model_cards[name]

    async def completions(self, request: Request) -> Response:
        """Answer POST /v1/completions."""
        return await self._generate(request, CompletionBody)

    async def chat(self, request: Request) -> Response:
        """Answer POST /v1/chat/completions."""
        return await self._generate(request, ChatBody)

    async def _generate(self, request: Request, body_class: type[RequestBody]) -> Response:
        """Check a request, submit it to the engine, and respond with a stream or with the whole result."""
        try:
            body, job = await self._parse(await self._read_body(request), body_class)
            self._check_not_shut_down()
            self._check_queue_has_room(job)
        except ApiError as error:
            self._engine.metrics.requests.labels(error.failure.status).inc()
            raise

        handle = self._engine.submit(job)
        watcher = asyncio.create_task(self._release_on_disconnect(request, handle))
        self._disconnect_watchers.add(watcher)
        watcher.add_done_callback(self._disconnect_watchers.discard)

        # A stream's status cannot change once it has begun, so wait until the engine has accepted the job.
        await handle.wait_for_event()
        if body.stream:
            events = ResponseWriter(handle, body).stream()
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        while handle.unfinished_choices:
            await handle.wait_for_event()
        blocks = ResponseWriter(handle, body).whole()
        first_block = next(blocks)
        if len(first_block) < BLOCK_SIZE:
            return Response(first_block, media_type=_JSON)
        return StreamingResponse(paced(chain([first_block], blocks)), media_type=_JSON)

    async def _parse(self, raw_body: bytes, body_class: type[RequestBody]) -> tuple[RequestBody, Job]:
        """Return the checked body and its job. Large bodies take turns on a thread, while the event loop goes on."""
        is_large = len(raw_body) > LARGE_BODY_BYTES

        def parse() -> tuple[RequestBody, Job]:
            body = body_class.parse(raw_body)
            self._check_model_exists(body.model)
            return body, body.to_job()._replace(is_large=is_large)

        if not is_large:
            return parse()
        async with self._large_body_lock:
            self._check_not_shut_down()
            await asyncio.sleep(_SECONDS_BETWEEN_LARGE_BODIES)
            gc.disable()  # JSON has no cycles, and collecting among millions of new lists takes longer than parsing
            try:
                return await asyncio.to_thread(parse)
            except ApiError as error:
                failure = error.failure  # the error itself would keep all that was parsed alive, in its traceback
            finally:
                gc.enable()
        raise ApiError(failure)

    async def _read_body(self, request: Request) -> bytes:
        """Return the request's body. One that exceeds the limit is refused before all of it has been read."""
        limit = self._settings.max_body_bytes
        too_large = Failure(413, f"the body exceeds the limit of {limit:,} bytes", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(too_large)
        body = bytearray()
        try:
            async for part in request.stream():
                body += part
                if len(body) > limit:  # a chunked body declares no length
                    raise ApiError(too_large)
        except ClientDisconnect:
            raise ApiError(CLIENT_GONE) from None
        return bytes(body)

    def _check_model_exists(self, name: str) -> None:
        if name not in self._model_cards:
            message = f"there is no model {name!r}; /v1/models lists them"
            raise ApiError(Failure(404, message, param="model", code="model_not_found"))

    def _check_not_shut_down(self) -> None:
        if self._engine.is_shut_down:
            raise ApiError(SHUTTING_DOWN)

    def _check_queue_has_room(self, job: Job) -> None:
        """Refuse a job with 400 if it could never fit in the queue, and with 429 if it does not fit now."""
        limit = self._settings.max_queue
        queued = self._engine.queued_choices
        if job.num_choices > limit:
            raise ApiError(Failure(400, f"{job.num_choices} choices exceed the queue's length of {limit}", param="n"))
        if queued + job.num_choices > limit:
            message = f"the queue holds {queued} choices, and the limit is {limit}; try again soon"
            raise ApiError(Failure(429, message, code="rate_limit_exceeded"))

    async def _release_on_disconnect(self, request: Request, handle: JobHandle) -> None:
        """Release the job when its client leaves.

        ASGI also reports a disconnection once the response is complete, so this task always ends.
        """
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._engine.release(handle)
