"""Where the GPU's time goes in one of the engine's workloads."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, BadParameter

from .engine import THROUGHPUT, tokens_per_second, warm_engine


def profile(names: Annotated[list[str], Argument(help="Any of E1 to E4.")]) -> None:
    """Print each kernel's share of a workload.

    Kernels overlap, so each is charged the time from the end of all earlier ones to its own end.
    """
    if not set(names) <= set(THROUGHPUT) or not torch.cuda.is_available():
        raise BadParameter(f"needs a GPU, and names among {', '.join(THROUGHPUT)}")
    for size in dict.fromkeys(THROUGHPUT[name][0] for name in names):
        with tempfile.TemporaryDirectory() as scratch, warm_engine(Path(scratch), size) as llm:
            for name in (name for name in names if THROUGHPUT[name][0] == size):
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                    rate = tokens_per_second(llm, THROUGHPUT[name][1]())
                print(f"\n{name}: {rate:,.0f} tok/s under the profiler")
                print_shares(trace)


def print_shares(trace: torch.profiler.profile, most: int = 14) -> None:
    events, on_gpu = trace.profiler.kineto_results.events(), torch.autograd.DeviceType.CUDA
    spans = sorted((e.end_ns(), e.start_ns(), e.name()) for e in events if e.device_type() == on_gpu)
    time: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    now = spans[0][1]
    for end, start, name in spans:
        name = "cuBLAS" if name.startswith(("nvjet", "sm90_xmma")) else name[:50]
        gap = "idle, over 20 us" if start - now > 20_000 else "idle, between kernels"
        for part, spent in ((gap, start - now), (name, end - max(start, now))):
            time[part] += max(spent, 0)
            calls[part] += spent > 0
        now = end
    for name, spent in time.most_common(most):
        each = spent / max(calls[name], 1) / 1e3
        print(f"{spent / 1e6:9.1f} ms {spent / time.total():6.1%} {calls[name]:7} x {each:8.1f} us  {name}")
