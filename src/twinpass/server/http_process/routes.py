"""The handlers of the routes that generate."""

import asyncio
import gc
from itertools import chain

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from ..messages import LARGE_BODY_BYTES, SHUTTING_DOWN, Failure, Job, ServerSettings
from .body_reading import read_body
from .engine_client import ApiError, EngineClient, JobHandle
from .json_pieces import BLOCK_SIZE
from .model_cards import ModelCards
from .request_bodies import ChatBody, CompletionBody, RequestBody
from .responses import JSON_TYPE, ChatWriter, CompletionWriter, ResponseWriter, paced
from .token_api import TokenBody, TokenWriter

# The JSON parser holds the GIL, so other clients would starve if it ran on one body after another without a pause.
_SECONDS_BETWEEN_LARGE_BODIES = 0.01


class GenerationRoutes:
    """Turns requests into jobs, and their events into responses. A request is refused by raising `ApiError`."""

    def __init__(self, engine: EngineClient, settings: ServerSettings, models: ModelCards) -> None:
        self._engine = engine
        self._settings = settings
        self._models = models
        self._disconnect_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self._large_body_lock = asyncio.Lock()

    async def completions(self, request: Request) -> Response:
        """Answer POST /v1/completions."""
        return await self._generate(request, CompletionBody, CompletionWriter)

    async def chat(self, request: Request) -> Response:
        """Answer POST /v1/chat/completions."""
        return await self._generate(request, ChatBody, ChatWriter)

    async def tokens(self, request: Request) -> Response:
        """Answer POST /inference/v1/generate."""
        return await self._generate(request, TokenBody, TokenWriter)

    async def _generate(
        self, request: Request, body_class: type[RequestBody], writer_class: type[ResponseWriter]
    ) -> Response:
        """Check a request, submit it to the engine, and respond with a stream or with the whole result."""
        try:
            body, job = await self._parse(await read_body(request, self._settings.max_body_bytes), body_class)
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
        writer = writer_class(handle, body, shows_versions=self._settings.enable_weight_updates)
        if body.stream:
            events = writer.stream()
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        while handle.unfinished_choices:
            await handle.wait_for_event()
        blocks = writer.whole()
        first_block = next(blocks)
        if len(first_block) < BLOCK_SIZE:
            return Response(first_block, media_type=JSON_TYPE)
        return StreamingResponse(paced(chain([first_block], blocks)), media_type=JSON_TYPE)

    async def _parse(self, raw_body: bytes, body_class: type[RequestBody]) -> tuple[RequestBody, Job]:
        """Return the checked body and its job. Large bodies take turns on a thread, while the event loop goes on."""
        is_large = len(raw_body) > LARGE_BODY_BYTES

        def parse() -> tuple[RequestBody, Job]:
            body = body_class.parse(raw_body, self._settings)
            self._models.check_exists(body.model)
            return body, body.to_job()._replace(is_large=is_large, is_adapter=body.model != self._settings.name)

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
