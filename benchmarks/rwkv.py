"""RWKV-7 and RWKV-X: their ops, a training step against flash-linear-attention (fla), decoding and exactness."""

import json
import random
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
from typer import Argument, Option

from twinpass import LLM, load_model

from . import rwkv_ops
from .engine import tokens_per_second
from .models import Workload, many_requests, one_request
from .report import MarkdownTable, choose_workloads, print_machine, require_gpu
from .timing import TimedStep, assert_agrees, milliseconds, peak_mib, print_profiles
from .training import make_peer_step, make_trainer_step

WORKLOADS = (*rwkv_ops.WKV7_CASES, "moba", "training", "decoding", "exact", "scaling")
TRAINING_MODEL = {"hidden_size": 768, "num_hidden_layers": 12, "vocab_size": 65_536}
TRAINING_BATCH = (16, 2048)  # rows and tokens
DECODING_MODEL = {  # RWKV-7 7.2B
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "vocab_size": 65_536,
    "decay_low_rank_dim": 128,
    "a_low_rank_dim": 128,
    "v_low_rank_dim": 96,
    "gate_low_rank_dim": 480,
}
# The tokens a second that the bandwidth and arithmetic of an H100 80GB HBM3 allow.
TRAINING_FLOOR = 870_000
DECODING_FLOORS = {1: 218, 256: 24_000}  # by batch size


def rwkv(
    names: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(WORKLOADS)}. Default: all.")] = None,
    fla: Annotated[
        bool, Option(help="Also time flash-linear-attention. Except for moba, it first autotunes for minutes.")
    ] = False,
    profile: Annotated[bool, Option(help="Also print each workload's time by kernel.")] = False,
) -> None:
    """Measure RWKV-7 and RWKV-X against flash-linear-attention and dense attention."""
    names = choose_workloads(names, WORKLOADS)
    require_gpu()
    print_machine(["fla-core"] if fla else [])
    table = MarkdownTable("Workload", "Floor", "twinpass", "fla", "Dense cuDNN attention")
    torch.manual_seed(0)
    our_steps = {name: rwkv_ops.measure_wkv7(table, name, fla) for name in names if name in rwkv_ops.WKV7_CASES}
    if "moba" in names:
        our_steps["moba"] = rwkv_ops.measure_moba(table, fla)
    with tempfile.TemporaryDirectory() as scratch:
        if "training" in names:
            our_steps["training"] = _measure_training(table, Path(scratch), fla)
        if "decoding" in names:
            our_steps |= _measure_decoding(table, Path(scratch))
        if "exact" in names:
            _measure_exact(Path(scratch))
    if "scaling" in names:
        rwkv_ops.measure_scaling()
    if profile:
        print_profiles(our_steps, runs=2)


def _write_config(folder: Path, sizes: dict[str, Any]) -> Path:
    """Write the config of an RWKV-7 whose dummy weights are all random, and return the folder."""
    config = {"model_type": "rwkv7", "dtype": "bfloat16", "rwkv_init": "random"} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _measure_training(table: MarkdownTable, folder: Path, fla: bool) -> TimedStep:
    """Time a training step, and return ours."""
    ids = torch.randint(TRAINING_MODEL["vocab_size"], TRAINING_BATCH, device="cuda")
    ours = load_model(_write_config(folder, TRAINING_MODEL), load_format="dummy")
    our_step = make_trainer_step(ours, ids, lr=1e-4)
    steps = [our_step]
    if fla:
        from fla.models.rwkv7 import RWKV7ForCausalLM

        ours.save_pretrained(folder / "stored")
        peer = RWKV7ForCausalLM.from_pretrained(folder / "stored", dtype=torch.bfloat16).cuda().train()
        our_logits = ours(ids).logits[0].detach().float()
        peer_logits = peer(ids, use_cache=False).logits[0].detach().float()
        assert_agrees(our_logits, peer_logits, tolerance=0.05)
        steps.append(make_peer_step(peer, ids, lr=1e-4, use_cache=False))

    def measure(step: TimedStep) -> str:
        rate = ids.numel() / milliseconds(step) * 1e3
        return f"{rate:,.0f} tok/s, {peak_mib(step) / 1024:.1f} GiB"

    table.add_row("training", f"{TRAINING_FLOOR:,} tok/s", *map(measure, steps))
    return our_step


def _measure_decoding(table: MarkdownTable, folder: Path) -> dict[str, TimedStep]:
    """Decode one request and then 256, with the prompts in the time. Return a short run of each, to be profiled."""
    llm = LLM(_write_config(folder, DECODING_MODEL), load_format="dummy")
    prompts = [random.Random(seed).choices(range(10_000), k=4) for seed in range(256)]
    short_runs: dict[str, TimedStep] = {}
    for workload in (one_request(), Workload(prompts, output_lengths=[256] * len(prompts))):
        batch_size = len(workload.prompts)
        label = f"decoding, batch {batch_size}"
        short_runs[label] = partial(tokens_per_second, llm, workload._replace(output_lengths=[32] * batch_size))
        short_runs[label]()  # warm-up
        rate = median(tokens_per_second(llm, workload) for _ in range(3))
        table.add_row(label, f"{DECODING_FLOORS[batch_size]:,} tok/s", f"{rate:,.0f} tok/s")
    return short_runs


def _measure_exact(folder: Path) -> None:
    """Print what `exact=True` adds to the training step, and to serving nano-vllm's 256 requests."""
    print("\nRWKV-7 in exact mode\n")
    table = MarkdownTable("Workload", "Default", "Exact", "Extra time")
    for name, measure in (("training", _training_rate), ("many, one run each", _serving_rate)):
        default_rate = measure(folder, exact=False)
        exact_rate = measure(folder, exact=True)
        extra_time = default_rate / exact_rate - 1
        table.add_row(name, f"{default_rate:,.0f} tok/s", f"{exact_rate:,.0f} tok/s", f"{extra_time:+.1%}")


def _training_rate(folder: Path, exact: bool) -> float:
    """Return the tokens a second of the `training` workload."""
    torch.manual_seed(0)
    ids = torch.randint(TRAINING_MODEL["vocab_size"], TRAINING_BATCH, device="cuda")
    model = load_model(_write_config(folder, TRAINING_MODEL), load_format="dummy", exact=exact)
    return ids.numel() / milliseconds(make_trainer_step(model, ids, lr=1e-4)) * 1e3


def _serving_rate(folder: Path, exact: bool) -> float:
    """Return the output tokens a second of one run of nano-vllm's requests."""
    workload = many_requests()
    with LLM(_write_config(folder, DECODING_MODEL), load_format="dummy", exact=exact) as llm:
        tokens_per_second(llm, Workload(workload.prompts[:32], output_lengths=[2] * 32))  # warm-up
        return tokens_per_second(llm, workload)
