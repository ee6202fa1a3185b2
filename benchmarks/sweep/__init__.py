"""The offline search for launch sizes, whose results are the rules in each op's `sizes.py`.

There are two ways to search. Short kernels overlap their neighbours, so `knobs.py` lists candidates that `trial.py`
times in place: in a few real layers, replayed as a CUDA graph. Long kernels are timed by themselves, in `alone.py`.
"""

import json
import multiprocessing.pool
import os
from pathlib import Path
from typing import Annotated, TextIO

from typer import Argument, BadParameter, Option

from . import alone
from .knobs import SECTIONS, SweepSection
from .trial import RuleOverrides, TimedStep, compiler_pool, precompile, time_step

SECTION_NAMES = (*SECTIONS, *alone.OP_SWEEPS)
MIN_GAIN = 0.15  # A candidate must gain this many microseconds a layer. Less is noise.


def sweep(
    sections: Annotated[list[str], Argument(help=f"Any of {', '.join(SECTION_NAMES)}.")],
    rounds: Annotated[int, Option(min=1, help="How often each knob is turned.")] = 1,
    out: Annotated[Path | None, Option(help="Write every timing to this file, as JSON lines.")] = None,
) -> None:
    """Start from the current rules, turn one knob at a time, and print what is faster, in microseconds a layer."""
    if not set(sections) <= set(SECTION_NAMES):
        raise BadParameter(f"the sections are {', '.join(SECTION_NAMES)}")
    with compiler_pool() as pool, open(out or os.devnull, "w") as log:
        for name in sections:
            if name in alone.OP_SWEEPS:
                alone.sweep(name, pool, log)
        for name in sections:
            if name in SECTIONS:
                _sweep_in_place(SECTIONS[name], rounds, pool, log)


def _sweep_in_place(section: SweepSection, rounds: int, pool: multiprocessing.pool.Pool, log: TextIO) -> None:
    """Turn each of a section's knobs in turn, keep what makes a step faster, and print the outcome for each step."""
    best: dict[TimedStep, RuleOverrides] = {step: {} for step in section.steps}
    for knob in section.knobs * rounds:
        changes = {step: [{}, *knob(step, overrides)] for step, overrides in best.items()}  # The first changes nothing.
        pool.starmap(precompile, [(step, best[step] | change) for step in best for change in changes[step]])
        for step in best:
            timings = [(time_step(step, best[step] | change), change) for change in changes[step]]
            unchanged_time, _ = timings[0]
            fastest_time, fastest_change = min(timings, key=lambda timing: timing[0])
            if fastest_time < unchanged_time - MIN_GAIN:
                best[step] |= fastest_change
            print(json.dumps({"case": step.name, "times": timings}), file=log, flush=True)
    for step, overrides in best.items():
        print(f"{step.name}: {time_step(step, {}):.1f} -> {time_step(step, overrides):.1f} {json.dumps(overrides)}")
