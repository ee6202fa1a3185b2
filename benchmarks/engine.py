"""The engine with a tokenizer: its throughput against the hardware's floor, its start-up, and its speed on a CPU."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import torch
from typer import Argument, Option

from twinpass import LLM, SamplingParams, load_model

from .models import Workload, many_requests, one_request, write_config, write_tokenizer
from .report import MarkdownTable, choose_workloads, format_figure, format_range, print_machine


class ThroughputCase(NamedTuple):
    """A model, as `write_config` names it, and the requests that it serves."""

    size: str
    requests: Callable[[], Workload]
    floor: int  # the tokens a second that the bandwidth and arithmetic of an H100 80GB HBM3 allow


THROUGHPUT = {
    "0.6B-many": ThroughputCase("0.6B", many_requests, floor=26_000),
    "0.6B-one": ThroughputCase("0.6B", one_request, floor=2_500),
    "8B-many": ThroughputCase("8B", many_requests, floor=9_800),
    "8B-one": ThroughputCase("8B", one_request, floor=200),
    "Qwen3.5-9B-many": ThroughputCase("Qwen3.5-9B", many_requests, floor=9_700),
    "Qwen3.5-9B-one": ThroughputCase("Qwen3.5-9B", one_request, floor=190),
}
HIDDEN_STATES_BASELINE = "0.6B-many"
WORKLOADS = (*THROUGHPUT, "hidden-states", "start-up", "cpu")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def engine(
    names: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(WORKLOADS)}. Default: all.")] = None,
    repeats: Annotated[int, Option(min=1, help="Runs behind each median.")] = 3,
) -> None:
    """Measure the engine's throughput and start-up. `cpu` downloads a model, and the others need a GPU."""
    if names and "hidden-states" in names:
        names = [*names, HIDDEN_STATES_BASELINE]
    names = choose_workloads(names, WORKLOADS)
    on_gpu = [name for name in names if name != "cpu"]
    if on_gpu and not torch.cuda.is_available():
        print(f"{', '.join(on_gpu)}: not run, for want of a GPU", file=sys.stderr)
        names = [name for name in names if name == "cpu"]

    print_machine()
    table = MarkdownTable("Workload", "twinpass", "Range", "Against", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for size, names_of_size in group_by_size(names).items():
            with warm_engine(Path(scratch, size), size) as llm:
                for name in names_of_size:
                    rate = _measure_throughput(table, llm, name, repeats)
                    if name == HIDDEN_STATES_BASELINE and "hidden-states" in names:
                        _measure_hidden_states(table, llm, rate, repeats)
        if "start-up" in names:
            _measure_start_up(table, Path(scratch), repeats)
    if "cpu" in names:
        _measure_two_cpu_threads(table, repeats)


def group_by_size(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the throughput workloads among `names` by model size, so that each engine is started once."""
    groups: dict[str, list[str]] = {}
    for name in names:
        if name in THROUGHPUT:
            groups.setdefault(THROUGHPUT[name].size, []).append(name)
    return groups


def warm_engine(folder: Path, size: str, **options: Any) -> LLM:
    """Start an engine with random weights and a made-up tokenizer, and warm it up with one request."""
    write_config(folder, size)
    write_tokenizer(folder)
    llm = LLM(folder, load_format="dummy", max_model_len=4096, **options)
    llm.generate("Warm up", SamplingParams(max_tokens=16), use_tqdm=False)
    return llm


def tokens_per_second(llm: LLM, workload: Workload, **sampling_options: Any) -> float:
    """Return the output tokens a second over a whole `generate` call, from an empty prefix cache."""
    params = [SamplingParams(**options) for options in workload.sampling_options(**sampling_options)]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = llm.generate(workload.prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    assert [len(output.outputs[0].token_ids) for output in outputs] == workload.output_lengths
    return sum(workload.output_lengths) / seconds


def add_rate_row(table: MarkdownTable, name: str, rates: list[float], baseline: str, baseline_rate: float) -> None:
    """Add a row with the median of `rates`, their range, a named baseline's rate, and the ratio of the two."""
    table.add_row(
        name,
        f"{format_figure(median(rates))} tok/s",
        format_range(rates),
        f"{baseline}: {format_figure(baseline_rate)} tok/s",
        f"{median(rates) / baseline_rate:.2f}x",
    )


def _measure_throughput(table: MarkdownTable, llm: LLM, name: str, repeats: int) -> float:
    """Add the row of a throughput workload, and return its median rate."""
    workload = THROUGHPUT[name].requests()
    rates = [tokens_per_second(llm, workload) for _ in range(repeats)]
    add_rate_row(table, name, rates, "floor", THROUGHPUT[name].floor)
    return median(rates)


def _measure_hidden_states(table: MarkdownTable, llm: LLM, baseline_rate: float, repeats: int) -> None:
    """Repeat the baseline workload with every request asking for its last hidden states."""
    workload = THROUGHPUT[HIDDEN_STATES_BASELINE].requests()
    rates = [tokens_per_second(llm, workload, hidden_states=[-1]) for _ in range(repeats)]
    add_rate_row(table, "hidden-states", rates, HIDDEN_STATES_BASELINE, baseline_rate)


def _measure_start_up(table: MarkdownTable, scratch: Path, repeats: int) -> None:
    """Time new processes from `LLM(...)` to the first token, with Qwen3-0.6B stored as safetensors."""
    folder = write_config(scratch / "stored", "0.6B")
    write_tokenizer(folder)
    load_model(folder, load_format="dummy").save_pretrained(folder)
    torch.cuda.empty_cache()

    def seconds_to_first_token(kernel_cache: Path) -> float:
        environment = os.environ | {"TRITON_CACHE_DIR": str(kernel_cache)}
        command = [sys.executable, "-m", "benchmarks.first_token", str(folder)]
        return float(subprocess.check_output(command, env=environment))

    kernel_caches = [scratch / f"kernels-{run}" for run in range(repeats)]
    for state in ("empty", "warm"):  # The first round fills the caches that the second finds warm.
        runs = [seconds_to_first_token(kernel_cache) for kernel_cache in kernel_caches]
        table.add_row(f"start-up, {state} kernel cache", f"{format_figure(median(runs))} s", format_range(runs))


def _measure_two_cpu_threads(table: MarkdownTable, repeats: int) -> None:
    """Decode 16 prompts greedily with SmolLM2 in fp32, in turns with transformers' `generate` on a padded batch."""
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(2)
    rng = random.Random(0)
    prompts = [[rng.randint(100, 10_000) for _ in range(rng.randint(8, 128))] for _ in range(16)]
    longest = max(map(len, prompts))
    padded = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    llm = LLM(SMOLLM, dtype="float32", device="cpu")
    peer = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def generate_ours(tokens: int) -> list[list[int]]:
        llm.reset_prefix_cache()
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return [output.outputs[0].token_ids for output in llm.generate(prompts, params, use_tqdm=False)]

    def generate_peers(tokens: int) -> list[list[int]]:
        mask = (padded > 0).long()
        ids = peer.generate(padded, attention_mask=mask, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
        return ids[:, longest:].tolist()

    def rate_of(generate: Callable[[int], list[list[int]]]) -> float:
        start = time.perf_counter()
        tokens = sum(map(len, generate(64)))
        return tokens / (time.perf_counter() - start)

    assert generate_ours(4) == generate_peers(4), "the peer computes something else"
    our_rates = []
    peer_rates = []
    for _ in range(repeats):
        our_rates.append(rate_of(generate_ours))
        peer_rates.append(rate_of(generate_peers))
    add_rate_row(table, "cpu", our_rates, "transformers", median(peer_rates))
