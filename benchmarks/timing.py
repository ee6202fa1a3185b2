"""Time and memory of one step on the GPU."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .profile import print_shares
from .report import print_cells

Step = Callable[[], Any]


def milliseconds(step: Step) -> float:
    """The median, with L2 emptied before each run."""
    from triton.testing import do_bench

    for _ in range(3):
        step()
    return float(do_bench(step, warmup=50, rep=300, return_mode="median"))


def peak_mib(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def print_on_one_thread(steps: list[Step], columns: int) -> None:
    """Handing the backward pass to autograd's thread and back can double the host's time for a short step."""
    with torch.autograd.set_multithreading_enabled(False):
        cells = ["", "with the backward pass on the calling thread", *(f"{milliseconds(own):.2f} ms" for own in steps)]
    print_cells(cells + [""] * (columns - len(cells)))


def print_profiles(steps: Mapping[str, Step], times: int = 10) -> None:
    for name, step in steps.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            for _ in range(times):
                step()
            torch.cuda.synchronize()
        print(f"\n{name}, {times} runs")
        print_shares(trace, 22)
