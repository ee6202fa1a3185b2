"""Reward curves of `grpo` in exact mode: a dense model with LoRA, an MoE with QLoRA, and Qwen3.5's architecture.

The weights are random and the vocabulary is one of bytes, so nothing is downloaded. A prompt is a number and a row of
dashes, and the task is to go on with small letters alone, which are 26 of the 320 tokens.
"""

import json
import multiprocessing
import string
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

from typer import Option

from twinpass.rl.records import GRPORecord

from .models import write_config
from .report import MarkdownTable, print_machine, require_gpu
from .rl import run_on_random_weights

VOCAB_SIZE = 320  # the bytes and the special tokens, padded to a multiple of 64
STEPS = 30
PROMPTS = 9
GENERATIONS = 8
PROMPT_TOKENS = 56  # so that a completion crosses into the next page, and into the next chunk of Gated DeltaNet
MAX_TOKENS = 16
WINDOW = 5  # steps in each mean that is printed


class Curve(NamedTuple):
    """A model whose curve is drawn: its key in the tables of `models`, and its own settings of `grpo`."""

    size: str
    options: dict[str, Any]


CURVES = {
    "Qwen3-0.6B, LoRA": Curve("0.6B", {"lr": 2e-4}),
    "Qwen3-30B-A3B, QLoRA on int4": Curve("30B-A3B", {"lr": 2e-4, "quantization": "int4", "lora_expert_rank": 8}),
    "Qwen3.5-9B, LoRA": Curve("Qwen3.5-9B", {"lr": 2e-4}),
}
MetricsByCurve = dict[str, list[dict[str, float]]]  # those of each step


def rl_curves(
    plot: Annotated[Path | None, Option(help="Draw the curves into this file.")] = None,
    records: Annotated[Path | None, Option(help="Write every step's metrics into this JSON file.")] = None,
) -> None:
    """Teach three models with random weights a task by GRPO, side by side, and print their rewards and gaps."""
    require_gpu()
    with ProcessPoolExecutor(len(CURVES), multiprocessing.get_context("spawn")) as pool:
        metrics = dict(zip(CURVES, pool.map(_measure, CURVES.values()), strict=True))
    print_machine()
    print_table(metrics)
    if records is not None:
        records.write_text(json.dumps(metrics, indent=1))
    if plot is not None:
        draw(metrics, plot)


def small_letters(completions: list[str], **columns: Any) -> list[float]:
    """Reward the small letters of a completion, as a share of the most that it can have."""
    return [sum(character in string.ascii_lowercase for character in text) / MAX_TOKENS for text in completions]


def learn(curve: Curve, steps: int = STEPS, **config_changes: Any) -> Iterator[GRPORecord]:
    """Make the steps of a curve, each on new prompts, and yield their records."""
    # The dashes give a random model's hidden states a part in common, without which an adapter learns far more slowly.
    prompts = [{"prompt": str(number).ljust(PROMPT_TOKENS, "-")} for number in range(steps * PROMPTS)]
    settings = {
        "reward": small_letters,
        "batch_size": PROMPTS,
        "num_generations": GENERATIONS,
        "max_tokens": MAX_TOKENS,
        "lora_rank": 16,
        "warmup": 0,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), curve.size, vocab_size=VOCAB_SIZE, **config_changes)
        with run_on_random_weights(folder, prompts, steps, **settings | curve.options) as run:
            for report in run.steps():
                yield report.record


def print_table(metrics: MetricsByCurve) -> None:
    """Print how each curve begins and ends, and its largest gap."""
    table = MarkdownTable("Model", "Reward, first step", f"Mean of the last {WINDOW}", "Steps", "Largest gap")
    for name, steps in metrics.items():
        last_mean = fmean(step["reward"] for step in steps[-WINDOW:])
        largest_gap = max(step["logprob_gap"] for step in steps)
        table.add_row(name, f"{steps[0]['reward']:.3f}", f"{last_mean:.3f}", str(len(steps)), f"{largest_gap:g}")


def draw(metrics: MetricsByCurve, file: Path) -> None:
    """Draw a panel for each model, with its reward and its gap."""
    from matplotlib.figure import Figure

    figure = Figure((12, 3), layout="constrained")
    for (name, steps), axes in zip(metrics.items(), figure.subplots(1, len(metrics), sharey=True), strict=True):
        numbers = range(1, len(steps) + 1)
        axes.plot(numbers, [step["reward"] for step in steps], label="mean reward")
        axes.plot(numbers, [step["logprob_gap"] for step in steps], ".", label="largest logprob gap")
        axes.set(title=name, xlabel="step", ylim=(-0.04, 1.04))
    figure.axes[0].legend(loc="center right")
    figure.savefig(file, dpi=90)


def _measure(curve: Curve) -> list[dict[str, float]]:
    return [record.metrics() for record in learn(curve)]
