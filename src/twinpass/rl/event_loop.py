"""The event loop on which users' async rewards and tools run."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Sequence
from functools import cache
from typing import Any

from .user_functions import USER_EXCEPTIONS


def run_together(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Await all at once, and return for each its result, or the exception that it raised.

    They run on an event loop that has a thread of its own and lasts as long as the process. So the caller may be inside
    a loop, as a notebook is, and a client that binds itself to its first loop keeps working.
    """
    if not awaitables:
        return []

    async def outcome(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except USER_EXCEPTIONS as error:
            return error

    async def outcomes() -> list[Any]:
        return await asyncio.gather(*map(outcome, awaitables))

    future = asyncio.run_coroutine_threadsafe(outcomes(), _event_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C nothing may run on


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start the event loop of a process. A forked child needs its own, since it inherits no thread."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # from a user's task, whose awaiter gets it too
                continue

    threading.Thread(target=run, name="twinpass-event-loop", daemon=True).start()
    return loop
