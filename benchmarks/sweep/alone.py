"""Sweeping kernels that are long enough to be timed by themselves.

Each op that is swept in this way has a module here with three names:

- `sizes` is the op's `sizes.py`.
- `calls(shape, device)` returns the calls to time, by name, as functions without arguments.
- `SEARCH` gives, for each call's name, the name of its rule in `sizes` and that rule's candidates by shape.
"""

import json
import multiprocessing.pool
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TextIO
from unittest.mock import patch

from triton.runtime.errors import OutOfResources

from twinpass.ops.runtime import replay
from twinpass.ops.runtime.launch import compile_only

from . import attention, exact, mhc, moba, moe, wkv7
from .trial import time_as_graph

OP_SWEEPS: dict[str, Any] = {"mhc": mhc, "moe": moe, "wkv7": wkv7, "moba": moba, "exact": exact, "attention": attention}
CALLS_PER_GRAPH = 4
CANDIDATES_SHOWN = 4


class KernelTrial(NamedTuple):
    """One call of an op at one shape, with one choice of launch sizes."""

    op: str
    call: str
    shape: Any
    tiles: Any  # None stands for what the current rule gives


def comparisons(op: str) -> list[list[KernelTrial]]:
    """Return the trials of each of an op's calls and shapes: first the current rule, and then the candidates."""
    return [
        [KernelTrial(op, call, shape, tiles) for tiles in (None, *candidates)]
        for call, (_, candidates_by_shape) in OP_SWEEPS[op].SEARCH.items()
        for shape, candidates in candidates_by_shape.items()
    ]


def sweep(op: str, pool: multiprocessing.pool.Pool, log: TextIO) -> None:
    """Print the microseconds of the current rule and of the fastest candidates, and log those of all."""
    pool.map(precompile, [trial for trials in comparisons(op) for trial in trials], chunksize=1)
    for trials in comparisons(op):
        name = f"{trials[0].call} {trials[0].shape}"
        timings = [(_time(trial), trial.tiles) for trial in trials]
        print(json.dumps({"case": name, "times": timings}), file=log, flush=True)
        (current_time, _), *candidate_timings = timings
        fastest = sorted(candidate_timings, key=lambda timing: timing[0])[:CANDIDATES_SHOWN]
        summary = ", ".join(f"{time:.1f} {tuple(tiles)}" for time, tiles in fastest)
        print(f"{name}: {current_time:.1f} -> {summary}", flush=True)


def precompile(trial: KernelTrial) -> None:
    """Put a trial's kernels into Triton's cache on disk, without a GPU."""
    with _prepared(trial, "meta") as call, compile_only():
        call()


def _time(trial: KernelTrial) -> float:
    """Return the microseconds of one call, or infinity if its kernel does not fit the chip."""
    with _prepared(trial, "cuda") as call:

        def call_repeatedly() -> None:
            for _ in range(CALLS_PER_GRAPH):
                call()

        try:
            return time_as_graph(call_repeatedly) / CALLS_PER_GRAPH
        except OutOfResources:
            return float("inf")


@contextmanager
def _prepared(trial: KernelTrial, device: str) -> Iterator[Callable[[], Any]]:
    """Yield the trial's call, while its rule gives the trial's launch sizes."""
    op_sweep = OP_SWEEPS[trial.op]
    rule, _ = op_sweep.SEARCH[trial.call]
    replay.forget()
    with patch.object(op_sweep.sizes, rule, lambda *args, **kwargs: trial.tiles) if trial.tiles else nullcontext():
        yield op_sweep.calls(trial.shape, device)[trial.call]
