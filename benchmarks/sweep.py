"""The offline search for launch sizes, whose results are the rules in each op's `sizes.py`.

Neighbouring kernels overlap, so each candidate is timed in place: in a few real layers, replayed as a CUDA graph.
"""

import json
import multiprocessing
import os
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import groupby, product
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from typer import Argument, BadParameter, Option

from tests.support.compile_sm90 import Hopper
from twinpass import SamplingParams, load_model
from twinpass.engine.graphs import Graphs
from twinpass.engine.limits import Limits
from twinpass.engine.request import Request
from twinpass.engine.runner import Runner
from twinpass.engine.scheduler import Chunk, Step
from twinpass.models import CausalLM
from twinpass.models.config import read_config
from twinpass.ops.attention import sizes as attention
from twinpass.ops.kernels_launch import compile_only
from twinpass.ops.matmul import sizes as matmul

from .models import QWEN3, many_requests, write_config

LAYERS = {"0.6B": 6, "8B": 3}  # enough that no weight stays in L2
LIMITS = Limits(4096, 8192, 256, 64, None, 0.9)
SHARED_MEMORY = 220 * 1024


class Trial(NamedTuple):
    """One step of a model, with some rules of `sizes` replaced by constants."""

    size: str
    counts: tuple[int, ...]
    lengths: tuple[int, ...]
    weight: tuple[int, int] | None  # the shape of the one projection that a matmul rule is replaced for
    rules: dict[str, Any]

    @property
    def case(self) -> str:
        return f"{self.size} tokens={sum(self.counts)} keys={sum(self.lengths)} weight={self.weight}"

    @property
    def head(self) -> bool:
        return self.weight is not None and self.weight[0] == QWEN3[self.size]["vocab_size"]


def _weights(size: str) -> list[tuple[int, int]]:
    config = QWEN3[size]
    hidden, inner, q = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"] * 128
    return [(q + 2048, hidden), (hidden, q), (2 * inner, hidden), (hidden, inner), (config["vocab_size"], hidden)]


def one_row(size: str) -> Iterator[Trial]:
    for weight, outputs, warps in product(_weights(size), (1, 2, 4, 8, 16, 32), (2, 4, 8, 16)):
        gated = weight == _weights(size)[2]
        if 16 <= outputs * triton.next_power_of_2(weight[1]) // (32 * warps) <= 128 and outputs > gated:
            yield Trial(size, (1,), (384,), weight, {"one_row": matmul.RowSizes(outputs, warps)})


def few_rows(size: str) -> Iterator[Trial]:
    for rows, weight in product((16, 32, 64, 128, 256), _weights(size)):
        options: list[matmul.Tiles | None] = [None]
        for m, n, k, stages in product((16, 32, 64, 128), (16, 32, 64, 128), (64, 128, 256), (3, 5)):
            programs, shared = -(-rows // m) * weight[0] // n, (m + n) * k * 2 * stages
            if m <= rows and 64 <= programs <= max(800, weight[0] // 64) and 40_000 <= shared <= SHARED_MEMORY:
                prefetches = (False, True) if weight[0] * weight[1] <= 12 << 20 else (False,)
                options += [matmul.Tiles(m, n, k, 8 if m * n > 8192 else 4, stages, own) for own in prefetches]
        for tiles in options:
            yield Trial(size, (1,) * rows, (32,) * rows, weight, {"tiles": tiles})


def decode(size: str) -> Iterator[Trial]:
    prompts = many_requests().prompts
    for rows, stages, programs in product((1, 8, 32, 64, 128, 256), (2, 3, 5), (8, 132, 264, 396, 792, 1584)):
        lengths = tuple(len(prompt) + 100 + 3 * (256 - rows) for prompt in prompts[:rows]) if rows > 1 else (384,)
        rules = {"decode": attention.Tiles(16, 4, stages), "decode_programs": programs}
        yield Trial(size, (1,) * rows, lengths, None, rules)


def prefill(size: str) -> Iterator[Trial]:
    mixed = tuple(len(prompt) for prompt in many_requests().prompts[:12])
    for counts, (rows, warps), stages in product((mixed, (4096,)), ((64, 4), (128, 4), (128, 8)), (2, 3, 4, 5)):
        yield Trial(size, counts, counts, None, {"prefill": attention.Tiles(rows, warps, stages)})


SECTIONS = {section.__name__: section for section in (one_row, few_rows, decode, prefill)}


def sweep(
    sections: Annotated[list[str], Argument(help=f"Any of {', '.join(SECTIONS)}.")],
    out: Annotated[Path | None, Option(help="Write every timing to this file, as JSON lines.")] = None,
) -> None:
    """Time launch sizes, and print the best beside the current rule, in microseconds a layer."""
    if not set(sections) <= set(SECTIONS):
        raise BadParameter(f"the sections are {', '.join(SECTIONS)}")
    trials = [trial for name in sections for size in LAYERS for trial in SECTIONS[name](size)]
    _compile_all(trials)
    with open(out or os.devnull, "w") as file:
        for case, group in groupby(trials, lambda trial: trial.case):
            own = list(group)
            current, times = _time(own[0]._replace(rules={})), [(_time(trial), trial.rules) for trial in own]
            best = sorted(times, key=lambda pair: pair[0])[:3]
            print(f"{case}: now {current:.1f};", "; ".join(f"{t:.1f} {json.dumps(rules)}" for t, rules in best))
            print(json.dumps({"case": case, "current": current, "times": times}), file=file, flush=True)


@cache
def _runner(size: str, device: str) -> Runner:
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), size, num_hidden_layers=2 if device == "meta" else LAYERS[size])
        if device == "meta":
            with torch.device("meta"):
                model = CausalLM(read_config(folder / "config.json", {}), "triton")
            model = model.to("meta", torch.bfloat16).eval()
        else:
            model = load_model(folder, device=device, load_format="dummy")
    runner = Runner(model, LIMITS)
    runner.allocate(6000)
    if device != "meta":
        runner.cache.data.normal_()
    return runner


@cache
def _step(counts: tuple[int, ...], lengths: tuple[int, ...]) -> Step:
    step, page = Step(tokens=sum(counts)), 0
    for count, length in zip(counts, lengths, strict=True):
        sample = Request(list(range(page, page + length)), SamplingParams(), limit=length + 1, seed=0).samples[0]
        sample.pages = array("i", range(page, page + triton.cdiv(length, LIMITS.block_size)))
        step.chunks.append(Chunk(sample, length - count, count, False, -1))
        page += len(sample.pages)
    return step


def _prepare(trial: Trial, device: str, stack: ExitStack) -> Callable[[], Any]:
    """Replace the rules until the stack closes, stage the inputs, and return the work to time."""

    def rule(value: Any, current: Callable[..., Any], *args: Any) -> Any:
        return value if trial.weight in (None, args[-3:-1]) else current(*args)

    module = attention if trial.weight is None else matmul
    for name, value in trial.rules.items():
        stack.enter_context(patch.object(module, name, partial(rule, value, getattr(module, name))))
    stack.enter_context(torch.no_grad())
    runner = _runner(trial.size, device)
    if trial.head:
        hidden = runner.model.model.embed_tokens.weight[: len(trial.counts)]
        return lambda: [runner.model.lm_head(hidden) for _ in range(LAYERS[trial.size])]
    inputs = runner.inputs(_step(trial.counts, trial.lengths), 0)
    runner.staging.upload(inputs.arrays)
    return lambda: runner.decode(inputs, ())


def _time(trial: Trial) -> float:
    with ExitStack() as stack:
        work, graphs = _prepare(trial, "cuda", stack), Graphs()
        work()
        graphs.capture(0, work)
    events = []
    for _ in range(10):
        graphs.replay(0)
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return median(events[i].elapsed_time(events[i + 1]) for i in range(2, 9)) * 1e3 / LAYERS[trial.size]


def _compile_all(trials: list[Trial]) -> None:
    """Fill Triton's cache from forked processes that need no GPU. Threads would wait on each other's Python."""
    for size in LAYERS:
        _runner(size, "meta")
    ordered, workers = sorted(trials, key=lambda trial: str(trial.rules)), len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(workers, triton.runtime.driver.set_active, (Hopper(),)) as pool:
        pool.map(_compile, ordered, len(ordered) // (8 * workers) + 1)


def _compile(trial: Trial) -> None:
    with ExitStack() as stack, compile_only():
        _prepare(trial, "meta", stack)()
