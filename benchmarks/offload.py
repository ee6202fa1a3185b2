"""A long context whose KV cache is in host memory, against the same context on the GPU."""

import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import torch
from typer import Option

from twinpass import LLM, SamplingParams

from .models import write_config
from .report import MarkdownTable, print_machine, require_gpu

PROMPT_TOKENS = 131_072
DECODE_TOKENS = 12
TOP_LOGPROBS = 100
PROMPT_VOCABULARY = 200  # The warm-up uses an id beyond these, so that it leaves no prefix for the timed prompt.
PAGE_TOKENS = 64
PAGE_BYTES = 32 * 2 * 8 * PAGE_TOKENS * 128 * 2  # layers, K and V, KV heads, tokens, head size, bytes of bf16
DEVICE_CACHE_BYTES = 2 << 30


class LongContextRun(NamedTuple):
    """What one engine did with the long prompt."""

    prefill_rate: float  # prompt tokens a second
    decode_seconds: float  # the median time of a decode step
    top_logprobs: dict[int, float]  # the first generated position's likeliest ids
    kv_bytes_per_token: int


def offload(profile: Annotated[bool, Option(help="Also print the seconds of each prefill step.")] = False) -> None:
    """Measure KV offload: prefill against no offload, and decoding against the host link's bandwidth."""
    require_gpu()
    print_machine()
    link_rate = _host_link_rate()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), "Llama-3.1-8B", max_position_embeddings=PROMPT_TOKENS + PAGE_TOKENS)
        device_pages = DEVICE_CACHE_BYTES // PAGE_BYTES
        measure(folder, tokens=PROMPT_TOKENS, device_pages=device_pages, link_rate=link_rate, profile=profile)


def measure(folder: Path, *, tokens: int, device_pages: int, link_rate: float, profile: bool) -> None:
    """Run a prompt with and without offload, print both, and check that they predict nearly the same."""
    prompt = random.Random(0).choices(range(PROMPT_VOCABULARY), k=tokens)
    offloaded = _run(folder, prompt, profile, enable_cpu_offload=True, num_kv_blocks=device_pages)
    resident = _run(folder, prompt, profile, num_kv_blocks=tokens // PAGE_TOKENS + 1)

    table = MarkdownTable("Phase", "With offload", "Against", "Share")
    table.add_row(
        "Prefill",
        f"{offloaded.prefill_rate:,.0f} tok/s",
        f"no offload: {resident.prefill_rate:,.0f} tok/s",
        f"{offloaded.prefill_rate / resident.prefill_rate:.1%}",
    )
    read_rate = tokens * offloaded.kv_bytes_per_token / offloaded.decode_seconds
    table.add_row(
        "Decode",
        f"{1 / offloaded.decode_seconds:.2f} tok/s, {read_rate / 1e9:.1f} GB/s",
        f"the link: {link_rate / 1e9:.1f} GB/s",
        f"{read_rate / link_rate:.1%}",
    )
    print(f"\nWithout offload it decodes {1 / resident.decode_seconds:.1f} tok/s.")

    shared_ids = offloaded.top_logprobs.keys() & resident.top_logprobs.keys()
    print(f"The two share {len(shared_ids)} of a step's top {TOP_LOGPROBS} ids.")
    assert len(shared_ids) > TOP_LOGPROBS / 2, "offload computes something else"
    gaps = [abs(offloaded.top_logprobs[token] - resident.top_logprobs[token]) for token in shared_ids]
    print(f"Their logprobs differ by a median of {median(gaps):.3f}.")


def _run(folder: Path, prompt: list[int], profile: bool, **engine_options: Any) -> LongContextRun:
    """Time the prompt's prefill, and then time decoding in a second request that finds the prompt cached."""
    with LLM(folder, load_format="dummy", max_num_seqs=1, **engine_options) as llm:
        warm_up_prompt = [PROMPT_VOCABULARY + 1] * min(20_000, len(prompt))
        llm.generate([warm_up_prompt], SamplingParams(max_tokens=2), use_tqdm=False)

        start = time.perf_counter()
        step_times: list[float] = []
        llm.engine.observer = lambda _: step_times.append(time.perf_counter())
        llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
        end = time.perf_counter()
        if profile:
            print("Prefill steps:", *(f"{later - earlier:.2f}" for earlier, later in pairwise([*step_times, end])))

        step_times.clear()
        params = SamplingParams(max_tokens=DECODE_TOKENS, ignore_eos=True, logprobs=TOP_LOGPROBS)
        output = llm.generate([[*prompt, 0]], params, use_tqdm=False)[0]
        assert output.num_cached_tokens == len(prompt)
        return LongContextRun(
            prefill_rate=len(prompt) / (end - start),
            decode_seconds=median(later - earlier for earlier, later in pairwise(step_times)),
            top_logprobs=output.outputs[0].top_logprobs[0],
            kv_bytes_per_token=llm.engine.runner.cache.page_bytes // PAGE_TOKENS,
        )


def _host_link_rate() -> float:
    """Return the bytes a second of the fastest of five copies of 1 GiB from pinned host memory to the GPU."""
    on_host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    on_device = on_host.cuda()
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        on_device.copy_(on_host)
        seconds.append(time.perf_counter() - start)
    return on_host.nbytes / min(seconds)
