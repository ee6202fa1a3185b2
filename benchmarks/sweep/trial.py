"""Compiling and timing one step of a model, with some rules of launch sizes replaced by constants."""

import multiprocessing.pool
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton

from tests.support.compile_sm90 import Hopper
from twinpass import SamplingParams, load_model
from twinpass.engine.config import EngineConfig
from twinpass.engine.execution.runner import ModelRunner
from twinpass.engine.scheduling.request import Request
from twinpass.engine.scheduling.scheduler import Chunk, Step
from twinpass.models import CausalLM
from twinpass.models.config import read_config
from twinpass.ops.attention import sizes as attention_sizes
from twinpass.ops.matmul import sizes as matmul_sizes
from twinpass.ops.runtime.capture import record_graph
from twinpass.ops.runtime.launch import compile_only

from ..models import write_config

LAYERS = {"0.6B": 6, "8B": 3}  # Each model has enough layers that no weight stays in L2.
ENGINE_CONFIG = EngineConfig(
    max_model_len=4096,
    max_num_batched_tokens=8192,
    max_num_seqs=256,
    block_size=64,
    num_kv_blocks=None,
    gpu_memory_utilization=0.9,
)
CACHE_PAGES = 6000
GRAPH_REPLAYS = 8
WARM_UP_REPLAYS = 2

RuleOverrides = dict[str, Any]  # what rules return in place of their usual results, by `rule_key`


class SweptRule(NamedTuple):
    """A rule that can be overridden: its `sizes` module, and a function of its arguments that completes its key."""

    module: Any
    key_arguments: Callable[..., tuple[int, ...]] = lambda *args: ()


RULES = {
    "one_row": SweptRule(matmul_sizes, lambda weight_rows, in_features, *_: (weight_rows, in_features)),
    "few_rows": SweptRule(matmul_sizes, lambda rows, weight_rows, in_features, *_: (weight_rows, in_features)),
    "decode": SweptRule(attention_sizes),
    "decode_programs": SweptRule(attention_sizes),
}


class TimedStep(NamedTuple):
    """A step of a Qwen3 model, in which sequence i brings the last `counts[i]` of its `lengths[i]` tokens."""

    model_size: str
    counts: tuple[int, ...]
    lengths: tuple[int, ...]
    head_only: bool = False  # whether the head runs, once for each layer, in place of the layers

    @property
    def name(self) -> str:
        """The step's label in the sweep's output."""
        work = "head" if self.head_only else f"{sum(self.lengths)} keys"
        return f"{self.model_size}, {sum(self.counts)} tokens, {work}"


def rule_key(rule: str, *weight_shape: int) -> str:
    """Return the key of an override: the rule's name, and for a projection its weight's shape, as "one_row 64 32"."""
    return " ".join([rule, *map(str, weight_shape)])


def time_step(step: TimedStep, overrides: RuleOverrides) -> float:
    """Return the microseconds that one layer takes in this step."""
    with _prepared(step, overrides, "cuda") as work:
        return time_as_graph(work) / LAYERS[step.model_size]


def time_as_graph(work: Callable[[], Any]) -> float:
    """Return the median microseconds that `work` takes when it is replayed as a CUDA graph."""
    work()  # This loads the kernels.
    graph, _ = record_graph(work)
    events = []
    for _ in range(GRAPH_REPLAYS):
        graph.replay()
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairwise(events[WARM_UP_REPLAYS:])) * 1e3


def compiler_pool() -> multiprocessing.pool.Pool:
    """Return processes that fill Triton's cache without a GPU. Threads would wait on each other's Python."""
    for model_size in LAYERS:
        _runner(model_size, "meta")  # The forked processes inherit these.
    context = multiprocessing.get_context("fork")
    return context.Pool(initializer=triton.runtime.driver.set_active, initargs=(Hopper(),))


def precompile(step: TimedStep, overrides: RuleOverrides) -> None:
    """Put the step's kernels into Triton's cache on disk, without a GPU."""
    with _prepared(step, overrides, "meta") as work, compile_only():
        work()


@contextmanager
def _prepared(step: TimedStep, overrides: RuleOverrides, device: str) -> Iterator[Callable[[], Any]]:
    """Yield a function that runs the step, while the overrides are in force."""

    def overridden(name: str, usual_rule: Callable[..., Any], *args: Any) -> Any:
        key = rule_key(name, *RULES[name].key_arguments(*args))
        return overrides.get(key, usual_rule(*args))

    runner = _runner(step.model_size, device)
    with ExitStack() as stack, torch.no_grad():
        for name, rule in RULES.items():
            stack.enter_context(patch.object(rule.module, name, partial(overridden, name, getattr(rule.module, name))))
        if step.head_only:
            hidden = runner.model.model.embed_tokens.weight[: len(step.counts)]
            yield lambda: [runner.model.lm_head(hidden) for _ in range(LAYERS[step.model_size])]
        else:
            engine_step = _engine_step(step.counts, step.lengths)
            inputs = runner.upload_step(engine_step, bucket=None, lora_pool=None, last_arrays={})
            yield partial(runner.run_decoder, inputs, hidden_layers=())


@cache
def _runner(model_size: str, device: str) -> ModelRunner:
    """Return a runner of a model with random weights. On "meta", which only compiles, one layer is enough."""
    with tempfile.TemporaryDirectory() as scratch:
        layers = 1 if device == "meta" else LAYERS[model_size]
        folder = write_config(Path(scratch), model_size, num_hidden_layers=layers)
        if device == "meta":
            with torch.device("meta"):
                model = CausalLM(read_config(folder / "config.json", {}), "triton")
            model = model.to("meta", torch.bfloat16).eval()
        else:
            model = load_model(folder, device=device, load_format="dummy")
    runner = ModelRunner(model, ENGINE_CONFIG)
    runner.cache.allocate_pages(CACHE_PAGES)
    if device != "meta":
        runner.cache.paged_groups[0].tensors["kv"].normal_()
    return runner


@cache
def _engine_step(counts: tuple[int, ...], lengths: tuple[int, ...]) -> Step:
    """Return the step that the scheduler would make for these sequences, each in pages that no other has."""
    step = Step(num_tokens=sum(counts))
    next_page = 0
    for count, length in zip(counts, lengths, strict=True):
        prompt = list(range(next_page, next_page + length))
        sequence = Request(prompt, SamplingParams(), max_len=length + 1, seed=0).sequences[0]
        page_table = array("i", range(next_page, next_page + triton.cdiv(length, ENGINE_CONFIG.block_size)))
        sequence.page_tables = [page_table]
        step.chunks.append(Chunk(sequence, start=length - count, size=count, samples=False, pending_row=-1))
        next_page += len(page_table)
    return step
