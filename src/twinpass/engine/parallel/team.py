"""Rank 0's hold on the other ranks' processes."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from ...children import Child
from .group import TIMEOUT, Group

_Result = TypeVar("_Result")


class RankError(RuntimeError):
    """The engine has lost a rank, and cannot go on."""


class Team:
    """Work that involves the others runs on a thread of its own, so Ctrl-C cannot leave them halfway through it."""

    def __init__(self, group: Group) -> None:
        self.group, self.children = group, list[Child]()
        self._answers: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(1, group.size)]
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._lost: Future[str] = Future()
        self._end = weakref.finalize(self, _end, self.children, group, self._work)
        threading.Thread(target=_work, args=(self._work, group.devices[0]), daemon=True).start()
        for rank, answers in enumerate(self._answers, 1):
            self.children.append(child := Child(f"{__package__}.follower"))
            threading.Thread(target=_listen, args=(rank, child, answers, self._lost), daemon=True).start()

    def run(self, work: Callable[[], _Result]) -> _Result:
        """If it fails or a rank dies, all ranks end."""
        done: Future[Any] = Future()
        if not self._lost.done():
            self._work.put((work, done))
            wait([done, self._lost], return_when=FIRST_COMPLETED)
        if done.done() and done.exception() is not None:
            wait([self._lost], 1)  # a dead rank breaks a collective before its listener has noticed
            _settle(self._lost, f"rank 0 failed with {done.exception()!r}")
        if self._lost.done():
            self._end()
            raise RankError(f"{self._lost.result()}; make a new LLM") from done.exception() if done.done() else None
        return done.result()

    def tell(self, name: str, *args: Any) -> None:
        """Have every other rank call a method of `Follower`."""
        for child in self.children:
            child.send((False, name, args))

    def ask(self, name: str, args: Callable[[int], tuple[Any, ...]]) -> None:
        """The same with arguments by rank. `answers` waits for the results."""
        for rank, child in enumerate(self.children, 1):
            child.send((True, name, args(rank)))

    def answers(self, timeout: float | None = TIMEOUT.total_seconds()) -> list[Any]:
        return [own.get(timeout=timeout) for own in self._answers]

    def close(self) -> None:
        _settle(self._lost, "the engine was closed")
        self._end()


def _work(queue: SimpleQueue[Any], device: torch.device) -> None:
    with torch.cuda.device(device.index if device.type == "cuda" else -1), torch.no_grad():
        while job := queue.get():
            try:
                job[1].set_result(job[0]())
            except BaseException as error:
                job[1].set_exception(error)
            del job  # it holds the engine


def _listen(rank: int, child: Child, answers: SimpleQueue[Any], lost: Future[str]) -> None:
    try:
        while (message := child.receive())[0]:
            answers.put(message[1])
        _settle(lost, f"rank {rank} failed: {message[1]}")
    except EOFError:
        _settle(lost, f"rank {rank} died with exit code {child.process.wait()}")
    answers.put(None)


def _settle(lost: Future[str], cause: str) -> None:
    with suppress(InvalidStateError):
        lost.set_result(cause)


def _end(children: list[Child], group: Group, work: SimpleQueue[Any]) -> None:
    work.put(None)
    for child in children:
        child.kill()
    group.leave()
