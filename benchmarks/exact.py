"""What `exact=True` costs."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
from typer import Argument, BadParameter, Option

from twinpass import SamplingParams, load_model
from twinpass.train import Optimiser

from .engine import THROUGHPUT, tokens_per_second, warm_engine
from .models import write_config
from .report import print_cells, print_machine, verdict
from .timing import milliseconds, print_profiles

JUDGED, BAR = ("E1", "E2", "step"), 0.2


def exact(
    names: Annotated[list[str] | None, Argument(help="Any of E1 to E4, and step. Default: E1, E2 and step.")] = None,
    repeats: Annotated[int, Option(min=1, help="Runs behind each median of E1 to E4.")] = 3,
    profile: Annotated[bool, Option(help="Also print the exact mode's time by kernel.")] = False,
) -> None:
    """Measure the exact mode against the default."""
    if not set(names or ()) <= {*THROUGHPUT, "step"} or not torch.cuda.is_available():
        raise BadParameter("needs a GPU, and names among E1 to E4 and step")
    print_machine()
    print_cells(["X1", "Default", "Exact", "Time", "Bar"])
    print_cells(["---"] * 5)
    chosen = names or JUDGED
    with tempfile.TemporaryDirectory() as scratch:
        if "step" in chosen:
            _training(Path(scratch), profile)
        for size in ("0.6B", "8B"):
            if own := [name for name in chosen if name != "step" and THROUGHPUT[name][0] == size]:
                rates = [_rates(Path(scratch), size, own, repeats, mode, mode and profile) for mode in (False, True)]
                for name, default, exactly in zip(own, *rates, strict=True):
                    _row(name, f"{default:,.0f} tok/s", f"{exactly:,.0f} tok/s", default / exactly - 1)


def _row(name: str, default: str, exactly: str, more: float) -> None:
    print_cells([name, default, exactly, f"{more:+.1%}", verdict(f"{BAR:+.0%}", more <= BAR) * (name in JUDGED)])


def _rates(scratch: Path, size: str, names: list[str], repeats: int, exact: bool, profile: bool) -> list[float]:
    with warm_engine(scratch, size, exact=exact) as llm:
        llm.generate([[1] * 2048] * 8, SamplingParams(max_tokens=1), use_tqdm=False)
        runs = {name: partial(tokens_per_second, llm, THROUGHPUT[name][1]()) for name in names}
        rates = [median(run() for _ in range(repeats)) for run in runs.values()]
        print_profiles(runs if profile else {}, 1)
    return rates


def _training(scratch: Path, profile: bool) -> None:
    """A policy gradient's step on 4 x 2,048 tokens of Qwen3-0.6B: `token_logprobs`, its gradients and AdamW."""
    sequences = torch.randint(150_000, (4, 2048)).tolist()

    def time(exact: bool) -> float:
        model = load_model(write_config(scratch, "0.6B"), load_format="dummy", exact=exact)
        optimiser = Optimiser(model)

        def step() -> None:
            torch.cat(model.token_logprobs(sequences)).mean().neg().backward()
            optimiser.step(1e-6)
            optimiser.zero_grad()

        median_time = milliseconds(step)
        print_profiles({"step": step} if profile and exact else {}, 2)
        return median_time

    default, exactly = time(False), time(True)
    _row("step", f"{default:.1f} ms", f"{exactly:.1f} ms", exactly / default - 1)
