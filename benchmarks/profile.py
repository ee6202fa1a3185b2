"""Where the GPU's time goes in the engine's throughput workloads."""

import tempfile
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument

from .engine import THROUGHPUT, group_by_size, tokens_per_second, warm_engine
from .report import choose_workloads, require_gpu
from .timing import print_kernel_shares


def profile(names: Annotated[list[str], Argument(help=f"Any of {', '.join(THROUGHPUT)}.")]) -> None:
    """Print each kernel's share of an engine workload."""
    names = choose_workloads(names, THROUGHPUT)
    require_gpu()
    for size, names_of_size in group_by_size(names).items():
        with tempfile.TemporaryDirectory() as scratch, warm_engine(Path(scratch), size) as llm:
            for name in names_of_size:
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                    rate = tokens_per_second(llm, THROUGHPUT[name].requests())
                print(f"\n{name}: {rate:,.0f} tok/s under the profiler")
                print_kernel_shares(trace, max_lines=14)
