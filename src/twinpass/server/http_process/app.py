"""The FastAPI application: the table of routes, who may call them, and how errors are answered."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ..messages import INTERNAL_ERROR, EngineInfo, Failure, ServerSettings
from .connections import connection_of
from .engine_client import ApiError, EngineClient
from .model_cards import ModelCards
from .responses import JSON_TYPE, error_json
from .routes import GenerationRoutes
from .trainer_routes import TrainerRoutes

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(engine: EngineClient, settings: ServerSettings, info: EngineInfo) -> FastAPI:
    """Return the application. Every route but /health and /metrics needs the API key."""

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        engine.start()
        yield

    async def authorise(request: Request) -> None:
        if settings.api_key:
            _check_key(request, settings.api_key)

    async def health() -> dict[str, str]:
        return {"status": "ok"}  # this process starts only once the model is loaded

    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for error_class in (ApiError, HTTPException, Exception):
        app.add_exception_handler(error_class, _error_response)
    models = ModelCards(settings, info.max_model_len)
    for router in (
        _client_router(GenerationRoutes(engine, settings, models), models),
        _trainer_router(TrainerRoutes(engine, settings, info, models)),
    ):
        app.include_router(router, dependencies=[Depends(authorise)])
    app.get("/health")(health)
    app.get("/metrics")(metrics)
    return app


def _client_router(routes: GenerationRoutes, models: ModelCards) -> APIRouter:
    router = APIRouter()
    router.post("/v1/completions")(routes.completions)
    router.post("/v1/chat/completions")(routes.chat)
    router.post("/inference/v1/generate")(routes.tokens)
    router.get("/v1/models")(models.list_all)
    router.get("/v1/models/{name:path}")(models.describe)
    return router


def _trainer_router(routes: TrainerRoutes) -> APIRouter:
    router = APIRouter(dependencies=[Depends(routes.check_allowed)])
    router.post("/update_weights")(routes.update_weights)
    router.post("/start_weight_update")(routes.start_weight_update)
    router.post("/finish_weight_update")(routes.finish_weight_update)
    router.post("/update_adapter")(routes.update_adapter)
    router.post("/v1/load_lora_adapter")(routes.load_lora_adapter)
    router.post("/v1/unload_lora_adapter")(routes.unload_lora_adapter)
    router.post("/reset_prefix_cache")(routes.reset_prefix_cache)
    router.post("/reset_encoder_cache")(routes.reset_media_cache)
    router.post("/reset_mm_cache")(routes.reset_media_cache)
    router.post("/pause")(routes.pause)
    router.post("/resume")(routes.resume)
    router.get("/is_paused")(routes.is_paused)
    router.get("/get_world_size")(routes.world_size)
    router.get("/server_info")(routes.server_info)
    router.post("/init_weight_transfer_engine")(routes.refuse_nccl)
    return router


def _check_key(request: Request, api_key: str) -> None:
    scheme, _, sent_key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(sent_key.strip().encode(), api_key.encode()):
        raise ApiError(Failure(401, "send the API key as 'Authorization: Bearer KEY'", code="invalid_api_key"))


class _ErrorResponse(Response):
    """Is sent at once, but ends only when the rest of the request's body has arrived and been dropped.

    Most clients read nothing until they have sent all. If the connection closed before that, as it does after a request
    with "Connection: close", they would see it reset, and never learn why.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        while connection_of(scope).is_receiving and (await receive())["type"] != "http.disconnect":
            pass
        await send({"type": "http.response.body"})


async def _error_response(request: Request, error: Exception) -> Response:
    """Answer any exception with an error in OpenAI's shape."""
    if isinstance(error, HTTPException):  # from the router: an unknown route or the wrong method
        failure = Failure(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
        headers = error.headers
    else:
        failure = error.failure if isinstance(error, ApiError) else INTERNAL_ERROR
        headers = _HEADERS_BY_STATUS.get(failure.status)
    return _ErrorResponse(error_json(failure), status_code=failure.status, headers=headers, media_type=JSON_TYPE)
