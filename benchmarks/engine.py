"""The engine's throughput and start-up time."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
from typer import Argument, BadParameter, Option

from twinpass import LLM, SamplingParams, load_model

from .models import Workload, many_requests, one_request, write_config, write_tokenizer
from .report import Row, print_cells, print_header

# Model, requests, then tokens a second: nano-vllm as recorded on an H100 80GB HBM3, that card's floor, and our bar.
THROUGHPUT: dict[str, tuple[str, Callable[[], Workload], int, int, int]] = {
    "E1": ("0.6B", many_requests, 16_450, 26_000, 21_000),
    "E2": ("8B", many_requests, 7_260, 9_800, 8_000),
    "E3": ("0.6B", one_request, 520, 2_500, 800),
    "E4": ("8B", one_request, 142, 200, 158),
}
ON_GPU = (*THROUGHPUT, "E5", "E6")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def engine(
    names: Annotated[list[str] | None, Argument(help="E1 to E6 need a GPU, and C1 a download. Default: all.")] = None,
    repeats: Annotated[int, Option(min=1, help="Runs behind each median.")] = 3,
) -> None:
    """Measure the engine against its peers, floors and bars."""
    chosen = set(names or (*ON_GPU, "C1"))
    if unknown := chosen - {*ON_GPU, "C1"}:
        raise BadParameter(f"there is no workload {', '.join(sorted(unknown))}")
    if "E5" in chosen:
        chosen.add("E1")
    if not torch.cuda.is_available() and (skipped := chosen & set(ON_GPU)):
        print(f"{', '.join(sorted(skipped))}: not run, for want of a GPU", file=sys.stderr)
        chosen -= skipped
    print_header()
    with tempfile.TemporaryDirectory() as scratch:
        for row in _rows(chosen, repeats, Path(scratch)):
            print_cells(row.cells())


def tokens_per_second(llm: LLM, workload: Workload, **more: Any) -> float:
    params = workload.params(**more)
    llm.reset_prefix_cache()
    began = time.perf_counter()
    outputs = llm.generate(workload.prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert [len(output.outputs[0].token_ids) for output in outputs] == workload.lengths
    return sum(workload.lengths) / seconds


def warm_engine(folder: Path, size: str, **options: Any) -> LLM:
    write_tokenizer(write_config(folder, size))
    llm = LLM(folder, load_format="dummy", max_model_len=4096, **options)
    llm.generate("Warm up", SamplingParams(max_tokens=16), use_tqdm=False)
    return llm


def _rows(chosen: set[str], repeats: int, scratch: Path) -> Iterator[Row]:
    for size in ("0.6B", "8B"):
        if names := [name for name, entry in THROUGHPUT.items() if name in chosen and entry[0] == size]:
            with warm_engine(scratch / size, size) as llm:
                for name in names:
                    yield from _throughput(llm, name, repeats, name == "E1" and "E5" in chosen)
    if "E6" in chosen:
        yield from _start_up(scratch, repeats)
    if "C1" in chosen:
        yield _on_two_cores(repeats)


def _throughput(llm: LLM, name: str, repeats: int, hidden_states: bool) -> Iterator[Row]:
    size, requests, peer, floor, bar = THROUGHPUT[name]
    workload = requests()
    runs = [tokens_per_second(llm, workload) for _ in range(repeats)]
    plain = Row(name, f"Qwen3-{size}, batch {len(workload.prompts)}", "tok/s", runs, peer, floor, bar)
    yield plain
    if hidden_states:
        runs = [tokens_per_second(llm, workload, hidden_states=[-1]) for _ in range(repeats)]
        yield Row("E5", "E1 with the last hidden states", "tok/s", runs, None, plain.ours, 0.85 * plain.ours)


def _start_up(scratch: Path, repeats: int) -> Iterator[Row]:
    folder = write_config(scratch / "stored", "0.6B")
    write_tokenizer(folder)
    load_model(folder, load_format="dummy").save_pretrained(folder)
    torch.cuda.empty_cache()

    def seconds(cache: int) -> float:
        env = os.environ | {"TRITON_CACHE_DIR": str(scratch / f"kernels-{cache}")}
        return float(subprocess.check_output([sys.executable, "-m", "benchmarks.first_token", folder], env=env))

    for state, peer, bar in (("empty", 22, 30), ("warm", None, 8)):
        runs = [seconds(cache) for cache in range(repeats)]
        yield Row("E6", f"start to first token, {state} kernel cache", "s", runs, peer, None, bar)


def _on_two_cores(repeats: int) -> Row:
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(2)
    draw = random.Random(0).randint
    prompts = [[draw(100, 10_000) for _ in range(draw(8, 128))] for _ in range(16)]
    longest = max(map(len, prompts))
    padded = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    llm, peer = LLM(SMOLLM, "float32", "cpu"), AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def ours(tokens: int) -> list[list[int]]:
        llm.reset_prefix_cache()
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return [output.outputs[0].token_ids for output in llm.generate(prompts, params, use_tqdm=False)]

    def theirs(tokens: int) -> list[list[int]]:
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        return peer.generate(padded, attention_mask=(padded > 0).long(), **options)[:, longest:].tolist()

    assert ours(4) == theirs(4)
    runs: tuple[list[float], list[float]] = [], []
    for _ in range(repeats):
        for generate, rates in zip((ours, theirs), runs, strict=True):
            began = time.perf_counter()
            rates.append(sum(map(len, generate(64))) / (time.perf_counter() - began))
    peer_rate = median(runs[1])
    return Row("C1", "SmolLM2-135M, fp32, 2 CPU threads", "tok/s", runs[0], peer_rate, None, peer_rate)
