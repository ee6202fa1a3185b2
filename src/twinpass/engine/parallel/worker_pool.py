"""Rank 0's hold on the workers' processes."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

from ...children import Child
from .communicator import TIMEOUT, Communicator

_Result = TypeVar("_Result")


class RankError(RuntimeError):
    """The engine has lost a rank, and cannot go on."""


class WorkerCall(NamedTuple):
    """A call of a method of `Worker`."""

    method: str
    args: tuple[Any, ...]
    wants_reply: bool


class WorkerReply(NamedTuple):
    """What a call returned, or why the worker is ending."""

    result: Any = None
    error: str | None = None


class _Task(NamedTuple):
    """Work for the driver's thread, and where its outcome goes."""

    function: Callable[[], Any]
    outcome: Future[Any]


class WorkerPool:
    """Starts a process for each rank but 0, and ends them all when one fails or when the pool is dropped."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.children: list[Child] = []
        self._replies: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(1, communicator.size)]
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._failure: Future[str] = Future()  # set once, to the first cause
        self._shut_down = weakref.finalize(self, _shut_down, self.children, communicator, self._tasks)
        threading.Thread(target=_run_tasks, args=(self._tasks, communicator.devices[0]), daemon=True).start()
        for rank, replies in enumerate(self._replies, 1):
            child = Child(f"{__package__}.worker")
            self.children.append(child)
            threading.Thread(target=_listen, args=(rank, child, replies, self._failure), daemon=True).start()

    def run(self, function: Callable[[], _Result], timeout: timedelta | None = None) -> _Result:
        """Run work that involves the workers, on a thread of its own, so that Ctrl-C cannot leave them halfway.

        If it fails, outlasts `timeout` or a worker dies, all workers end and `RankError` is raised.
        """
        outcome: Future[Any] = Future()
        if not self._failure.done():
            self._tasks.put(_Task(function, outcome))
            seconds = None if timeout is None else timeout.total_seconds()
            if not wait([outcome, self._failure], seconds, return_when=FIRST_COMPLETED).done:
                _record_failure(self._failure, f"the ranks did not finish a step within {seconds:g} s")
        error = outcome.exception() if outcome.done() else None
        if error is not None:
            wait([self._failure], timeout=1)  # a dead worker breaks a collective before its listener has noticed
            _record_failure(self._failure, f"rank 0 failed with {error!r}")
        if self._failure.done():
            self._shut_down()
            raise RankError(f"{self._failure.result()}; make a new LLM") from error
        return outcome.result()

    def notify(self, method: str, *args: Any) -> None:
        """Have every worker call a method, and expect no reply."""
        for child in self.children:
            child.send(WorkerCall(method, args, wants_reply=False))

    def request(self, method: str, *args: Any) -> None:
        """Have every worker call a method. `replies` must follow."""
        self.request_each(method, [args] * self.communicator.size)

    def request_each(self, method: str, args_by_rank: Sequence[tuple[Any, ...]]) -> None:
        """Have every worker call a method with its rank's arguments. `replies` must follow."""
        for rank, child in enumerate(self.children, 1):
            child.send(WorkerCall(method, args_by_rank[rank], wants_reply=True))

    def replies(self, timeout: float | None = TIMEOUT.total_seconds()) -> list[Any]:
        """Wait for each worker's result of the last request."""
        return [replies.get(timeout=timeout) for replies in self._replies]

    def close(self) -> None:
        """End the workers."""
        _record_failure(self._failure, "the engine was closed")
        self._shut_down()


def _run_tasks(tasks: SimpleQueue[_Task | None], device: torch.device) -> None:
    with torch.cuda.device(device.index if device.type == "cuda" else -1), torch.no_grad():
        while task := tasks.get():
            try:
                task.outcome.set_result(task.function())
            except BaseException as error:
                task.outcome.set_exception(error)
            del task  # it holds the engine


def _listen(rank: int, child: Child, replies: SimpleQueue[Any], failure: Future[str]) -> None:
    """Pass on a worker's results until it fails or dies."""
    try:
        reply: WorkerReply = child.receive()
        while reply.error is None:
            replies.put(reply.result)
            reply = child.receive()
        _record_failure(failure, f"rank {rank} failed: {reply.error}")
    except EOFError:
        _record_failure(failure, f"rank {rank} died with exit code {child.process.wait()}")
    replies.put(None)  # so that nobody waits for it


def _record_failure(failure: Future[str], cause: str) -> None:
    with suppress(InvalidStateError):
        failure.set_result(cause)


def _shut_down(children: list[Child], communicator: Communicator, tasks: SimpleQueue[_Task | None]) -> None:
    tasks.put(None)
    for child in children:
        child.kill()
    communicator.leave()
