"""L1: a long context whose KV cache is in host memory."""

import random
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import torch
from typer import BadParameter, Option

from twinpass import LLM, SamplingParams

from .models import write_config
from .report import print_cells, print_machine, verdict

TOKENS, STEPS, TOP, DEVICE_BYTES = 131_072, 12, 100, 2 << 30
PAGE_BYTES = 32 * 2 * 8 * 64 * 128 * 2
PREFILL_BAR, DECODE_BAR = 0.75, 0.8


class Run(NamedTuple):
    prefill: float  # tokens a second
    step: float  # the median seconds of a decode step
    top: dict[int, float]  # the first decode step's likeliest ids and their logprobs
    token_bytes: int


def offload(profile: Annotated[bool, Option(help="Also print the seconds of each prefill step.")] = False) -> None:
    """Measure prefill against no offload, and decoding against the host link."""
    if not torch.cuda.is_available():
        raise BadParameter("this needs a GPU")
    print_machine()
    link = _link()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), "Llama-3.1-8B", max_position_embeddings=TOKENS + 64)
        measure(folder, TOKENS, DEVICE_BYTES // PAGE_BYTES, link, print if profile else lambda *_: None)


def measure(folder: Path, tokens: int, pages: int, link: float, show: Callable[..., None]) -> None:
    prompt = random.Random(0).choices(range(200), k=tokens)
    streamed = _run(folder, prompt, show, enable_cpu_offload=True, num_kv_blocks=pages)
    whole = _run(folder, prompt, show, num_kv_blocks=tokens // 64 + 1)
    rate, kept = tokens * streamed.token_bytes / streamed.step, streamed.prefill / whole.prefill
    print_cells(["L1", "Offload", "Against", "Share", "Bar"])
    print_cells(["---"] * 5)
    rates = f"{streamed.prefill:,.0f} tok/s", f"no offload: {whole.prefill:,.0f} tok/s"
    print_cells(["Prefill", *rates, f"{kept:.1%}", verdict(f"{PREFILL_BAR:.0%}", kept >= PREFILL_BAR)])
    rates = f"{1 / streamed.step:.2f} tok/s, {rate / 1e9:.1f} GB/s", f"the link: {link / 1e9:.1f} GB/s"
    print_cells(["Decode", *rates, f"{rate / link:.1%}", verdict(f"{DECODE_BAR:.0%}", rate >= DECODE_BAR * link)])
    gaps = [abs(streamed.top[token] - whole.top[token]) for token in streamed.top.keys() & whole.top.keys()]
    print(
        f"\nWithout offload it decodes {1 / whole.step:.1f} tok/s. The two share {len(gaps)} of a step's top {TOP} ids."
    )
    assert len(gaps) > TOP / 2, "offload computes something else"
    print(f"Their logprobs differ by a median of {median(gaps):.3f}.")


def _run(folder: Path, prompt: list[int], show: Callable[..., None], **options: Any) -> Run:
    with LLM(folder, load_format="dummy", max_num_seqs=1, **options) as llm:
        llm.generate([[201] * min(20_000, len(prompt))], SamplingParams(max_tokens=2), use_tqdm=False)
        began = time.perf_counter()
        marks: list[float] = []
        llm.engine.observer = lambda _: marks.append(time.perf_counter())
        llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
        prefill = len(prompt) / (time.perf_counter() - began)
        show("Prefill steps:", *(f"{b - a:.2f}" for a, b in pairwise([*marks, time.perf_counter()])))
        marks.clear()
        params = SamplingParams(max_tokens=STEPS, ignore_eos=True, logprobs=TOP)
        output = llm.generate([[*prompt, 0]], params, use_tqdm=False)[0]
        assert output.num_cached_tokens == len(prompt)
        step = median(b - a for a, b in pairwise(marks))
        return Run(prefill, step, output.outputs[0].top_logprobs[0], llm.engine.runner.cache.page_bytes // 64)


def _link() -> float:
    """Bytes a second of one large copy from pinned memory, at best."""
    host, seconds = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True), []
    device = host.cuda()
    for _ in range(5):
        began = time.perf_counter()
        device.copy_(host)
        seconds.append(time.perf_counter() - began)
    return host.nbytes / min(seconds)
