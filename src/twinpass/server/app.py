"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .bodies import Body, Chat, Completion
from .link import GONE, Link, Refusal, Ticket
from .messages import INTERNAL, Failure, Job, Settings
from .replies import Reply, error

_JSON = "application/json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(link: Link, settings: Settings, max_model_len: int) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        link.start()
        yield

    routes = Routes(link, settings, max_model_len)
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    api = APIRouter(prefix="/v1", dependencies=[Depends(routes.authorise)])
    api.post("/completions")(routes.completions)
    api.post("/chat/completions")(routes.chat)
    api.get("/models")(routes.models)
    api.get("/models/{name:path}")(routes.model)
    app.include_router(api)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    return app


async def _refuse(request: Request, cause: Exception) -> Response:
    failure = cause.failure if isinstance(cause, Refusal) else INTERNAL
    if isinstance(cause, HTTPException):
        failure = Failure(cause.status_code, f"{cause.detail}: {request.method} {request.scope['path']}")
    headers = cause.headers if isinstance(cause, HTTPException) else _HEADERS.get(failure.status)
    return Response(error(failure), failure.status, headers, _JSON)


class Routes:
    def __init__(self, link: Link, settings: Settings, max_model_len: int) -> None:
        self._link, self._settings = link, settings
        self._watches: set[asyncio.Task[None]] = set()
        card = {"object": "model", "created": int(time.time()), "owned_by": "twinpass", "max_model_len": max_model_len}
        self._models = {settings.name: {"id": settings.name, **card}}
        self._models |= {name: {"id": name, **card, "parent": settings.name} for name in settings.adapters}

    async def authorise(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        wanted = self._settings.api_key
        if wanted and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode(), wanted.encode())
        ):
            raise Refusal(Failure(401, "send the API key as 'Authorization: Bearer KEY'", None, "invalid_api_key"))

    async def health(self) -> dict[str, str]:
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._link.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": list(self._models.values())}

    async def model(self, name: str) -> dict[str, Any]:
        if name not in self._models:
            raise Refusal(
                Failure(404, f"there is no model {name!r}; /v1/models lists them", "model", "model_not_found")
            )
        return self._models[name]

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, Completion)

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, Chat)

    async def _complete(self, request: Request, kind: type[Body]) -> Response:
        try:
            body = kind.read(await self._read(request))
            await self.model(body.model)
            self._check_room(job := body.job())
        except Refusal as refusal:
            self._link.metrics.requests.labels(refusal.failure.status).inc()
            raise
        ticket = self._link.submit(job)
        self._watches.add(watch := asyncio.create_task(self._watch(request, ticket)))
        watch.add_done_callback(self._watches.discard)
        await ticket.news()  # that the engine has taken it
        if body.stream:
            events = Reply(ticket, body).events()
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        while ticket.unfinished:
            await ticket.news()
        return Response(await asyncio.to_thread(Reply(ticket, body).whole), media_type=_JSON)

    async def _read(self, request: Request) -> bytes:
        data, most = bytearray(), self._settings.max_body_bytes
        too_large = Refusal(Failure(413, f"the body exceeds the limit of {most:,} bytes", None, "request_too_large"))
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async for part in request.stream():
                data += part
                if len(data) > most:
                    raise too_large
        except ClientDisconnect:
            raise Refusal(GONE) from None
        return bytes(data)

    def _check_room(self, job: Job) -> None:
        most, taken = self._settings.max_queue, self._link.choices
        if job.choices > most:
            raise Refusal(Failure(400, f"{job.choices} choices exceed the queue's length of {most}", "n"))
        if taken + job.choices > most:
            message = f"the queue holds {taken} choices, and the limit is {most}; try again soon"
            raise Refusal(Failure(429, message, None, "rate_limit_exceeded"))

    async def _watch(self, request: Request, ticket: Ticket) -> None:
        """ASGI also reports a disconnection once the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._link.cancel(ticket)
