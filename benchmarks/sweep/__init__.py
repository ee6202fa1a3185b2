"""The offline search for launch sizes, whose results are the rules in each op's `sizes.py`.

Neighbouring kernels overlap, so each candidate is timed in place: in a few real layers, replayed as a CUDA graph.
"""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from . import alone
from .knobs import SECTIONS
from .trial import Case, Rules, compilers, precompile, time_trial

NAMES = (*SECTIONS, *alone.SUBJECTS)
NOISE = 0.15  # microseconds a layer that a candidate must gain


def sweep(
    sections: Annotated[list[str], Argument(help=f"Any of {', '.join(NAMES)}.")],
    rounds: Annotated[int, Option(min=1, help="How often each knob is turned.")] = 1,
    out: Annotated[Path | None, Option(help="Write every timing to this file, as JSON lines.")] = None,
) -> None:
    """Start from the current rules, turn one knob at a time, and print what is faster, in microseconds a layer."""
    if not set(sections) <= set(NAMES):
        raise BadParameter(f"the sections are {', '.join(NAMES)}")
    with compilers() as pool, open(out or os.devnull, "w") as log:
        for subject in filter(alone.SUBJECTS.__contains__, sections):
            alone.sweep(subject, pool, log)
        for cases, knobs in (SECTIONS[name] for name in sections if name in SECTIONS):
            best: dict[Case, Rules] = {case: {} for case in cases}
            for knob in knobs * rounds:
                changes = {case: [{}, *knob(case, rules)] for case, rules in best.items()}
                pool.starmap(precompile, [(case, best[case] | own) for case in cases for own in changes[case]])
                for case in cases:
                    times = [(time_trial(case, best[case] | own), own) for own in changes[case]]
                    fastest, change = min(times, key=lambda pair: pair[0])
                    if fastest < times[0][0] - NOISE:
                        best[case] |= change
                    print(json.dumps({"case": case.name, "times": times}), file=log, flush=True)
            for case, rules in best.items():
                print(f"{case.name}: {time_trial(case, {}):.1f} -> {time_trial(case, rules):.1f} {json.dumps(rules)}")
