"""Sweeping kernels that are long enough to be timed by themselves.

A subject is a module with `sizes`, `calls(shape, device)`, and `SEARCH`: for each call, its rule in `sizes` and that
rule's candidates by shape.
"""

import json
import multiprocessing.pool
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO
from unittest.mock import patch

from triton.runtime.errors import OutOfResources

from twinpass.ops.runtime import replay
from twinpass.ops.runtime.launch import compile_only

from . import attention, exact, mhc, moba, moe, wkv7
from .trial import replayed

SUBJECTS: dict[str, Any] = {"mhc": mhc, "moe": moe, "wkv7": wkv7, "moba": moba, "exact": exact, "attention": attention}
CALLS = 4


def trials(subject: str) -> list[list[tuple[str, str, Any, Any]]]:
    """For each call and shape: the current rule, then the candidates."""
    return [
        [(subject, name, shape, tile) for tile in (None, *tiles)]
        for name, (_, shapes) in SUBJECTS[subject].SEARCH.items()
        for shape, tiles in shapes.items()
    ]


def sweep(subject: str, pool: multiprocessing.pool.Pool, log: TextIO) -> None:
    """Prints microseconds for the current rule and the fastest candidates."""
    pool.starmap(precompile, [trial for case in trials(subject) for trial in case], 1)
    for case in trials(subject):
        name, times = f"{case[0][1]} {case[0][2]}", [(_time(*trial), trial[3]) for trial in case]
        print(json.dumps({"case": name, "times": times}), file=log, flush=True)
        best = sorted(times[1:], key=lambda pair: pair[0])[:4]
        print(
            f"{name}: {times[0][0]:.1f} ->", ", ".join(f"{time:.1f} {tuple(tile)}" for time, tile in best), flush=True
        )


def precompile(subject: str, name: str, shape: Any, tile: Any) -> None:
    with _prepared(subject, name, shape, tile, "meta") as work, compile_only():
        work()


def _time(subject: str, name: str, shape: Any, tile: Any) -> float:
    def repeated() -> None:
        for _ in range(CALLS):
            work()

    with _prepared(subject, name, shape, tile, "cuda") as work:
        try:
            return replayed(repeated) / CALLS
        except OutOfResources:
            return float("inf")


@contextmanager
def _prepared(subject: str, name: str, shape: Any, tile: Any, device: str) -> Iterator[Callable[[], Any]]:
    home = SUBJECTS[subject]
    rule = home.SEARCH[name][0]
    replay.forget()
    with patch.object(home.sizes, rule, (lambda *_: tile) if tile else getattr(home.sizes, rule)):
        yield home.calls(shape, device)[name]
