"""What `exact=True` costs, in the engine and in a training step."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import torch
from typer import Argument, Option

from twinpass import SamplingParams, load_model, lora
from twinpass.train import Optimiser

from .engine import THROUGHPUT, group_by_size, tokens_per_second, warm_engine
from .models import write_config
from .report import MarkdownTable, choose_workloads, print_machine, require_gpu
from .timing import milliseconds, print_profiles


class PolicyStep(NamedTuple):
    """A policy-gradient step of a model on `rows` sequences of `tokens` tokens, with LoRA of rank 16 or whole."""

    size: str
    rows: int
    tokens: int
    use_lora: bool


TRAINING = {
    "training": PolicyStep("0.6B", rows=4, tokens=2048, use_lora=False),
    "4B-lora": PolicyStep("4B", rows=8, tokens=768, use_lora=True),
    "Qwen3.5-9B-lora": PolicyStep("Qwen3.5-9B", rows=8, tokens=768, use_lora=True),
}
WORKLOADS = (*THROUGHPUT, *TRAINING)
DEFAULTS = ("0.6B-many", "8B-many", "Qwen3.5-9B-many", *TRAINING)


def exact(
    names: Annotated[
        list[str] | None, Argument(help=f"Any of {', '.join(WORKLOADS)}. Default: {', '.join(DEFAULTS)}.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Runs behind each median of the engine's workloads.")] = 3,
    profile: Annotated[bool, Option(help="Also print the exact mode's time by kernel.")] = False,
) -> None:
    """Measure the exact mode against the default."""
    names = choose_workloads(names or DEFAULTS, WORKLOADS)
    require_gpu()
    print_machine()
    table = MarkdownTable("Workload", "Default", "Exact", "Extra time")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in (name for name in names if name in TRAINING):
            default_ms = _training_milliseconds(folder, TRAINING[name], exact=False, profile=False)
            exact_ms = _training_milliseconds(folder, TRAINING[name], exact=True, profile=profile)
            table.add_row(name, f"{default_ms:.1f} ms", f"{exact_ms:.1f} ms", f"{exact_ms / default_ms - 1:+.1%}")
        for size, names_of_size in group_by_size(names).items():
            default_rates = _engine_rates(folder, size, names_of_size, repeats, exact=False, profile=False)
            exact_rates = _engine_rates(folder, size, names_of_size, repeats, exact=True, profile=profile)
            for name, default_rate, exact_rate in zip(names_of_size, default_rates, exact_rates, strict=True):
                extra_time = default_rate / exact_rate - 1
                table.add_row(name, f"{default_rate:,.0f} tok/s", f"{exact_rate:,.0f} tok/s", f"{extra_time:+.1%}")


def _engine_rates(
    folder: Path, size: str, names: list[str], repeats: int, *, exact: bool, profile: bool
) -> list[float]:
    """Return the median tokens a second of each named workload, all on one engine."""
    with warm_engine(folder, size, exact=exact) as llm:
        llm.generate([[1] * 2048] * 8, SamplingParams(max_tokens=1), use_tqdm=False)  # warms up a full prefill step
        runs = {name: partial(tokens_per_second, llm, THROUGHPUT[name].requests()) for name in names}
        rates = [median(run() for _ in range(repeats)) for run in runs.values()]
        if profile:
            print_profiles(runs, runs=1)
    return rates


def _training_milliseconds(folder: Path, case: PolicyStep, *, exact: bool, profile: bool) -> float:
    """Time a policy-gradient step: `token_logprobs` of random sequences, its gradients and AdamW."""
    torch.manual_seed(0)
    sequences = torch.randint(150_000, (case.rows, case.tokens)).tolist()
    model = load_model(write_config(folder, case.size), load_format="dummy", exact=exact)
    if case.use_lora:
        lora.add(model, rank=16)
    optimiser = Optimiser(model)

    def step() -> None:
        loss = -torch.cat(model.token_logprobs(sequences)).mean()
        loss.backward()
        optimiser.step(1e-6)
        optimiser.zero_grad()

    step_ms = milliseconds(step)
    if profile:
        print_profiles({"training": step}, runs=2)
    return step_ms
