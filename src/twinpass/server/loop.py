"""The engine's side of the server: it takes jobs between steps, and reports after each."""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import torch

from ..children import Channel
from ..engine.input_processor import PromptTooLong
from ..engine.llm import LLM
from .answers import Answer
from .messages import INTERNAL, Accepted, Event, Failure, Job, Load
from .tokens import Spelling

_log = logging.getLogger("twinpass.server")


class Loop:
    def __init__(self, llm: LLM, front: Channel, adapters: Mapping[str, str]) -> None:
        self._llm, self._front, self._adapters, self._spelling = llm, front, adapters, Spelling(llm.tokenizer)
        self._inbox: SimpleQueue[tuple[int, Answer | Failure | None] | None] = SimpleQueue()
        self._preparing: set[int] = set()  # and not cancelled
        self._open: dict[int, Answer] = {}
        self._events: list[tuple[int, Event]] = []

    def run(self) -> None:
        """Until the HTTP process ends. Running out of memory fails the open requests, and any other error is raised."""
        threading.Thread(target=self._listen, daemon=True).start()
        while self._admit():
            try:
                if self._open:
                    self._llm.engine.step()
            except torch.OutOfMemoryError:
                _log.exception("A step failed")
            finally:
                self._report()

    def _listen(self) -> None:
        """Templates, tokenising and reading adapters happen beside the steps."""
        with ThreadPoolExecutor(4) as pool, suppress(EOFError):
            while True:
                number, job = self._front.receive()
                if job is None:
                    self._inbox.put((number, None))
                else:
                    self._preparing.add(number)
                    pool.submit(self._prepare, number, job)
        self._inbox.put(None)

    def _prepare(self, number: int, job: Job) -> None:
        result: Answer | Failure
        try:  # an adapter's errors name its folder, which is no business of clients
            adapter = self._llm.adapters.each(self._adapters.get(job.model), 1, self._llm.engine.whole)[0]
            try:
                result = Answer(job, self._llm, adapter, self._spelling)
            except PromptTooLong as error:
                result = Failure(400, str(error), "messages" if job.chat else "prompt", "context_length_exceeded")
            except ValueError as error:
                first, names = str(error).partition(" ")[0], {*job.params, "prompt", "echo", "chat_template_kwargs"}
                result = Failure(400, str(error), first if first in names else None)
        except Exception:
            _log.exception("A request could not be prepared")
            result = INTERNAL
        self._inbox.put((number, result))

    def _admit(self) -> bool:
        """Waits if there is nothing to do. False at the end."""
        new: dict[int, Answer] = {}
        idle = not self._open
        while idle or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            (number, result), idle = message, False
            if result is None:
                new.pop(number, None)
                self._drop(number)
            elif number in self._preparing and isinstance(result, Answer):
                new[number] = result
            elif number in self._preparing and isinstance(result, Failure):
                self._events.append((number, result))
            self._preparing.discard(number)
        if new:
            self._open |= new
            self._events += [(number, Accepted(answer.prompt_tokens)) for number, answer in new.items()]
            self._llm.engine.add([request for answer in new.values() for request in answer.requests])
        return True

    def _drop(self, number: int) -> None:
        if answer := self._open.pop(number, None):
            self._llm.engine.abort(answer.requests)

    def _report(self) -> None:
        events, self._events, choices = self._events, [], 0
        for number, answer in list(self._open.items()):
            if (error := answer.error) is not None:
                events.append((number, Failure(500, str(error)) if isinstance(error, FloatingPointError) else INTERNAL))
                self._drop(number)
                continue
            events += [(number, piece) for piece in answer.pieces()]
            choices += len(answer.open)
            if not answer.open:
                del self._open[number]
        scheduler = self._llm.engine.scheduler
        running, pool = len(scheduler.running), scheduler.pool
        with suppress(OSError):  # `_listen` reports the end
            load = Load(running, choices - running, pool.size - pool.free, scheduler.preemptions)
            self._front.send((events, load))
