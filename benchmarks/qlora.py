"""QLoRA on the whole of Qwen3-30B-A3B: the memory of a step on one row, and the speed of a step on four."""

import gc
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
from typer import Argument, Option

from twinpass import load_model, lora
from twinpass.models import CausalLM

from .models import QWEN3, write_config
from .report import MarkdownTable, choose_workloads, print_machine, require_gpu
from .timing import TimedStep, print_profiles
from .training import make_trainer_step

SIZE = "30B-A3B"
FLOAT = "bf16"
WORKLOADS = ("nf4", "int4", "fp8", FLOAT)
FOUR_BITS = ("nf4", "int4")  # which run by default, and under the cap
ROW_TOKENS = 2048
SPEED_ROWS = 4
ATTENTION_RANK = 16
EXPERT_RANK = 8
CAP_GIB = 23.0  # about what a card of 24 GB leaves to torch's allocator
TIMED_STEPS = 3
LEARNING_RATE = 2e-4
GIB = 2**30


def qlora(
    names: Annotated[
        list[str] | None, Argument(help=f"Any of {', '.join(WORKLOADS)}. Default: those of 4 bits.")
    ] = None,
    expert_rank: Annotated[int, Option(min=1, help="The rank of the experts' adapters.")] = EXPERT_RANK,
    recompute_attention: Annotated[bool, Option(help="Do not keep attention's outputs.")] = False,
    cap: Annotated[float, Option(min=0, help="GiB that one row may take in 4 bits. 0 is no cap.")] = CAP_GIB,
    layers: Annotated[int | None, Option(min=1, help="Keep only this many layers, for a quick trial.")] = None,
    profile: Annotated[bool, Option(help="Also print the time of four rows by kernel.")] = False,
) -> None:
    """Measure the memory and the speed of QLoRA on Qwen3-30B-A3B, with activation checkpointing and AdamW."""
    names = choose_workloads(names or FOUR_BITS, WORKLOADS)
    require_gpu()
    print_machine()
    one_row = f"1 x {ROW_TOKENS:,}"
    four_rows = f"{SPEED_ROWS} x {ROW_TOKENS:,}"
    table = MarkdownTable(
        "Weights", "Experts' rank", "Cap", f"Reserved, {one_row}", one_row, f"Reserved, {four_rows}", four_rows
    )
    for name in names:
        cap_gib = cap if name in FOUR_BITS else 0
        release_memory()
        with capped(cap_gib):  # The peak and the cap both count from before the model is loaded.
            model = load_base(name, layers)
            add_adapters(model, expert_rank, recompute_attention)
            one_row_cells = measure(make_step(model, rows=1), rows=1)
        release_memory()
        step = make_step(model, SPEED_ROWS)
        cap_cell = f"{cap_gib:g} GiB" if cap_gib else "none"
        table.add_row(name, str(expert_rank), cap_cell, *one_row_cells, *measure(step, SPEED_ROWS))
        if profile:
            print_profiles({f"{name}, {four_rows}": step}, runs=1)
        del model, step


def load_base(name: str, layers: int | None) -> CausalLM:
    """Load the model with random weights, in the format that one of `WORKLOADS` names."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), SIZE, num_hidden_layers=layers or QWEN3[SIZE]["num_hidden_layers"])
        return load_model(folder, load_format="dummy", quantization=None if name == FLOAT else name)


def add_adapters(model: CausalLM, expert_rank: int, recompute_attention: bool = False) -> None:
    """Adapt attention and the experts, and checkpoint the activations, as `twinpass train` would."""
    torch.manual_seed(0)
    lora.add(model, rank=ATTENTION_RANK, alpha=2 * ATTENTION_RANK, expert_rank=expert_rank)
    model.gradient_checkpointing_enable(recompute_attention=recompute_attention)


def make_step(model: CausalLM, rows: int) -> TimedStep:
    """Return the trainer's step on this many rows of random tokens. It holds the optimiser's state."""
    ids = torch.randint(model.config.vocab_size, (rows, ROW_TOKENS), generator=torch.Generator().manual_seed(0))
    return make_trainer_step(model, ids, LEARNING_RATE)


def measure(step: TimedStep, rows: int) -> tuple[str, str]:
    """Return two cells: the most memory reserved since `release_memory`, and the speed after one step of warm-up."""
    first_loss = loss = step()
    seconds = []
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        loss = step()
        seconds.append(time.perf_counter() - start)
    assert math.isfinite(first_loss)
    assert loss < first_loss, f"the adapters do not learn: the loss went from {first_loss} to {loss}"
    return f"{torch.cuda.max_memory_reserved() / GIB:.2f} GiB", f"{rows * ROW_TOKENS / median(seconds):,.0f} tok/s"


def release_memory() -> None:
    """Give back all that is no longer used, and begin a new peak."""
    gc.collect()  # A trainer is held by reference cycles.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@contextmanager
def capped(gib: float) -> Iterator[None]:
    """Inside this context, torch's allocator may reserve this much of the GPU. 0 stands for all of it."""
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    torch.cuda.set_per_process_memory_fraction(min(gib * GIB / total, 1.0) if gib else 1.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
