"""The HTTP process's open requests, and its connection to the engine."""

import asyncio
import threading
import time
from contextlib import suppress
from itertools import count
from queue import SimpleQueue

from ..children import Channel
from .messages import Accepted, Event, Failure, Job, Order, Piece, Report
from .metrics import Metrics

GONE = Failure(499, "the client has closed the connection")


class Refusal(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Ticket:
    """Pieces that arrive while its handler is busy or its client is slow wait here, and leave joined."""

    def __init__(self, number: int, job: Job) -> None:
        self.number, self.job, self.unfinished, self.began = number, job, job.choices, time.perf_counter()
        self.prompt_tokens: int | None = None
        self.completion_tokens = self.cached_tokens = 0
        self._failure: Failure | None = None
        self._pieces: dict[int, list[Piece]] = {}
        self._news = asyncio.Event()

    def hear(self, event: Event) -> None:
        if isinstance(event, Piece):
            self._pieces.setdefault(event.choice, []).append(event)
            self.completion_tokens += len(event.ids)
            self.cached_tokens += event.cached_tokens
            self.unfinished -= event.finish_reason is not None
        elif isinstance(event, Accepted):
            self.prompt_tokens = event.prompt_tokens
        else:
            self._failure, self.unfinished = event, 0
        self._news.set()

    async def news(self) -> None:
        await self._news.wait()
        self._news.clear()
        self._raise_if_failed()

    def take(self) -> list[Piece]:
        self._raise_if_failed()
        pieces, self._pieces = self._pieces, {}
        return [own[0] if len(own) == 1 else _joined(own) for _, own in sorted(pieces.items())]

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise Refusal(self._failure)


def _joined(pieces: list[Piece]) -> Piece:
    text, ids = "".join(own.text for own in pieces), [token for own in pieces for token in own.ids]
    scores = None if pieces[0].scores is None else [score for own in pieces for score in own.scores or ()]
    return pieces[-1]._replace(text=text, ids=ids, scores=scores)


class Link:
    """Two threads do all the waiting for the engine."""

    def __init__(self, engine: Channel, pages: int) -> None:
        self.metrics, self.choices = Metrics(pages), 0  # of the open requests
        self._engine, self._numbers = engine, count()
        self._tickets: dict[int, Ticket] = {}
        self._orders: SimpleQueue[Order] = SimpleQueue()

    def start(self) -> None:
        for work, args in ((self._send, ()), (self._receive, (asyncio.get_running_loop(),))):
            threading.Thread(target=work, args=args, daemon=True).start()

    def submit(self, job: Job) -> Ticket:
        ticket = Ticket(next(self._numbers), job)
        self._tickets[ticket.number] = ticket
        self.choices += job.choices
        self._orders.put((ticket.number, job))
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        if ticket.unfinished:
            self._orders.put((ticket.number, None))
            self._hear(ticket, GONE)

    def _send(self) -> None:
        with suppress(OSError):  # this process ends with the engine's
            while True:
                self._engine.send(self._orders.get())

    def _receive(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(EOFError, RuntimeError):  # the engine's process or the event loop has ended
            while True:
                loop.call_soon_threadsafe(self._deliver, self._engine.receive())

    def _deliver(self, report: Report) -> None:
        (events, self.metrics.load), tokens = report, 0
        for number, event in events:
            if ticket := self._tickets.get(number):
                if isinstance(event, Piece):
                    tokens += len(event.ids)
                    if event.ids and not ticket.completion_tokens:
                        self.metrics.first_token.observe(time.perf_counter() - ticket.began)
                elif isinstance(event, Accepted):
                    self.metrics.prompt_tokens.inc(event.prompt_tokens)
                self._hear(ticket, event)
        self.metrics.generated_tokens.inc(tokens)

    def _hear(self, ticket: Ticket, event: Event) -> None:
        ticket.hear(event)
        if not ticket.unfinished:
            del self._tickets[ticket.number]
            self.choices -= ticket.job.choices
            self.metrics.requests.labels(event.status if isinstance(event, Failure) else 200).inc()
            self.metrics.duration.observe(time.perf_counter() - ticket.began)
