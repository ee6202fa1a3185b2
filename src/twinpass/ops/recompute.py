"""What an op knows of activation checkpointing: that its layer will run again, and how to spare that run some work."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from .runtime.private import write_count


class KeptResults:
    """The results that ops keep from a checkpointed layer's first run for its later ones, in the order of the calls.

    Unless `keeps_results`, it holds only the `decisions`, and every run computes everything.
    """

    def __init__(self, keeps_results: bool = True) -> None:
        self._keeps_results = keeps_results
        self.decisions: dict[Hashable, bool] = {}  # of `decide_once`
        self._results: list[tuple[Tensor, ...]] = []
        self._write_counts: list[list[int]] = []
        self._next_call = 0

    @contextmanager
    def run(self) -> Iterator[None]:
        """Mark the code inside this context as one run of the layer."""
        self._next_call = 0
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def get(self, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """Return what this call gave in the first run. If this is that run, compute it and keep it."""
        if not self._keeps_results:
            return compute()
        call = self._next_call
        self._next_call += 1
        if call == len(self._results):
            results = compute()
            self._results.append(_detached(results))
            self._write_counts.append([write_count(result) for result in results])
            return results
        kept = self._results[call]
        if [write_count(result) for result in kept] != self._write_counts[call]:  # A hook has changed one in place.
            return compute()
        return _detached(kept)


_current: ContextVar[KeptResults | None] = ContextVar("kept_results", default=None)


def is_checkpointed() -> bool:
    """Return whether the caller is inside a layer that the backward pass computes again."""
    return _current.get() is not None


def compute_once(compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Return `compute()`. In a checkpointed layer the results are kept, so the backward pass does not call it again.

    It is for the `forward` of an autograd function whose results are small beside their cost. `compute` must draw no
    random numbers, or the draws after it would differ between the runs.
    """
    kept = _current.get()
    return compute() if kept is None else kept.get(compute)


def decide_once(question: Hashable, answer: bool) -> bool:
    """Return `answer`, or in a checkpointed layer, the one that its first run gave to this question.

    It is for a choice between paths that save different tensors. Both runs must take the same one, even if a hook was
    removed between them.
    """
    kept = None if torch.compiler.is_compiling() else _current.get()
    return answer if kept is None else kept.decisions.setdefault(question, answer)


def _detached(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return aliases of the tensors. One that autograd attached to the graph would make a cycle that is never freed."""
    return tuple(tensor.detach() for tensor in tensors)
