"""Compiling and timing one step of a model, with some rules of `sizes` replaced by constants."""

import multiprocessing.pool
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton

from tests.support.compile_sm90 import Hopper
from twinpass import SamplingParams, load_model
from twinpass.engine.config import EngineConfig
from twinpass.engine.execution.graphs import Graphs
from twinpass.engine.execution.runner import ModelRunner
from twinpass.engine.scheduling.request import Request
from twinpass.engine.scheduling.scheduler import Chunk, Step
from twinpass.models import CausalLM
from twinpass.models.config import read_config
from twinpass.ops.attention import sizes as attention
from twinpass.ops.matmul import sizes as matmul
from twinpass.ops.runtime.launch import compile_only

from ..models import write_config

LAYERS = {"0.6B": 6, "8B": 3}  # enough that no weight stays in L2
LIMITS = EngineConfig(4096, 8192, 256, 64, None, 0.9)

Rules = dict[str, Any]  # by a rule's name, and for a projection its weight's shape: "tiles 4096 1024"
# Each rule's module, and the arguments that are part of its key.
HOMES = {
    "one_row": (matmul, slice(0, 2)),
    "tiles": (matmul, slice(1, 3)),
    **dict.fromkeys(("prefill", "decode", "decode_programs"), (attention, slice(0))),
}


class Case(NamedTuple):
    size: str
    counts: tuple[int, ...]
    lengths: tuple[int, ...]
    head: bool = False  # the head alone, in place of the layers

    @property
    def name(self) -> str:
        return f"{self.size}, {sum(self.counts)} tokens, " + ("head" if self.head else f"{sum(self.lengths)} keys")


def key(*parts: Any) -> str:
    return " ".join(map(str, parts))


def time_trial(case: Case, rules: Rules) -> float:
    with _prepared(case, rules, "cuda") as work:
        return replayed(work) / LAYERS[case.size]


def replayed(work: Callable[[], Any]) -> float:
    """Microseconds as a CUDA graph."""
    graphs, events = Graphs(), []
    work()
    graphs.capture(0, work)
    for _ in range(8):
        graphs.replay(0)
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return median(events[i].elapsed_time(events[i + 1]) for i in range(2, 7)) * 1e3


def compilers() -> multiprocessing.pool.Pool:
    """Processes that fill Triton's cache without a GPU. Threads would wait on each other's Python."""
    for size in LAYERS:
        _runner(size, "meta")
    return multiprocessing.get_context("fork").Pool(None, triton.runtime.driver.set_active, (Hopper(),))


def precompile(case: Case, rules: Rules) -> None:
    with _prepared(case, rules, "meta") as work, compile_only():
        work()


@contextmanager
def _prepared(case: Case, rules: Rules, device: str) -> Iterator[Callable[[], Any]]:
    def rule(name: str, current: Callable[..., Any], *args: Any) -> Any:
        return rules.get(key(name, *args[HOMES[name][1]]), current(*args))

    runner = _runner(case.size, device)
    with ExitStack() as stack, torch.no_grad():
        for name, (module, _) in HOMES.items():
            stack.enter_context(patch.object(module, name, partial(rule, name, getattr(module, name))))
        if case.head:
            hidden = runner.model.model.embed_tokens.weight[: len(case.counts)]
            yield lambda: [runner.model.lm_head(hidden) for _ in range(LAYERS[case.size])]
        else:
            yield partial(runner.decode, runner.stage(_step(case.counts, case.lengths), None, {}), ())


@cache
def _runner(size: str, device: str) -> ModelRunner:
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), size, num_hidden_layers=1 if device == "meta" else LAYERS[size])
        if device == "meta":
            with torch.device("meta"):
                model = CausalLM(read_config(folder / "config.json", {}), "triton")
            model = model.to("meta", torch.bfloat16).eval()
        else:
            model = load_model(folder, device=device, load_format="dummy")
    runner = ModelRunner(model, LIMITS)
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
