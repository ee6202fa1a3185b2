"""RWKV-7 and RWKV-X: the ops, a training step and decoding."""

import json
import random
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
from typer import Argument, BadParameter, Option

from twinpass import LLM, load_model
from twinpass.models.rwkv_config import RANKS

from . import rwkv_ops
from .engine import tokens_per_second
from .models import Workload, one_request
from .report import print_cells, print_machine, verdict
from .timing import Step, milliseconds, peak_mib, print_profiles
from .training import peers_step, trainers_step

NAMES = ("R1", "R2", "R3", "T1", "R4", "growth")
SMALL = {"hidden_size": 768, "num_hidden_layers": 12, "vocab_size": 65_536}
LARGE = {"hidden_size": 4096, "num_hidden_layers": 32, "vocab_size": 65_536}
LARGE |= dict(zip(RANKS, (128, 128, 96, 480), strict=True))
T1_BAR = 250_000
DECODING = {1: (218, 130), 256: (24_000, 13_000)}  # by batch: the floor on an H100 80GB HBM3 and our bar, in tok/s


def rwkv(
    names: Annotated[list[str] | None, Argument(help="R1 to R4, T1 and growth. Default: all.")] = None,
    fla: Annotated[bool, Option(help="Also run flash-linear-attention, which first autotunes for minutes.")] = False,
    profile: Annotated[bool, Option(help="Also print each workload's time by kernel.")] = False,
) -> None:
    """Measure RWKV-7 and RWKV-X against their peers, floors and bars."""
    chosen = set(names or NAMES)
    if unknown := chosen - set(NAMES):
        raise BadParameter(f"there is no workload {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        raise BadParameter("these workloads need a GPU")
    print_machine(*[f"fla {version('fla-core')}"] if fla else [])
    print_cells(["#", "Workload", "Ours", "Peer", "Floor", "Bar"])
    print_cells(["---"] * 6)
    torch.manual_seed(0)
    steps = {name: rwkv_ops.wkv(name, fla) for name in rwkv_ops.WKV if name in chosen}
    if "R3" in chosen:
        steps["R3"] = rwkv_ops.moba()
    with tempfile.TemporaryDirectory() as scratch:
        if "T1" in chosen:
            steps["T1"] = _training(Path(scratch), fla)
        if "R4" in chosen:
            steps |= _decoding(Path(scratch))
    if "growth" in chosen:
        rwkv_ops.print_growth()
    print_profiles(steps if profile else {}, 2)


def write_rwkv(folder: Path, sizes: dict[str, Any]) -> Path:
    config = {"model_type": "rwkv7", "dtype": "bfloat16", "rwkv_init": "random", **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _training(scratch: Path, fla: bool) -> Step:
    ids = torch.randint(SMALL["vocab_size"], (16, 2048), device="cuda")
    ours = load_model(write_rwkv(scratch, SMALL), load_format="dummy")
    steps = [trainers_step(ours, ids, 1e-4)]
    if fla:
        from fla.models.rwkv7 import RWKV7ForCausalLM

        ours.save_pretrained(scratch / "stored")
        theirs = RWKV7ForCausalLM.from_pretrained(scratch / "stored", dtype=torch.bfloat16).cuda().train()
        mine, peers = (model(ids).logits[0].detach().float() for model in (ours, partial(theirs, use_cache=False)))
        assert (mine - peers).norm() < 0.05 * peers.norm(), "the peer computes something else"
        steps.append(peers_step(theirs, ids, 1e-4, use_cache=False))
    figures = [(ids.numel() / milliseconds(own) * 1e3, peak_mib(own) / 1024) for own in steps]
    cells = [*(f"{rate:,.0f} tok/s, {memory:.1f} GiB" for rate, memory in figures), ""][:2]
    judged = verdict(f"{T1_BAR:,} tok/s", figures[0][0] >= T1_BAR)
    print_cells(["T1", "a training step, 12 blocks, 16 x 2,048 tokens", *cells, "870,000 tok/s", judged])
    return steps[0]


def _decoding(scratch: Path) -> dict[str, Step]:
    """The prompts are part of the time."""
    llm, steps = LLM(write_rwkv(scratch, LARGE), load_format="dummy"), {}
    prompts = [random.Random(seed).choices(range(10_000), k=4) for seed in range(256)]
    for workload in (one_request(), Workload(prompts, [256] * 256)):
        batch = len(workload.prompts)
        floor, bar = DECODING[batch]
        short = steps[f"R4, batch {batch}"] = partial(tokens_per_second, llm, workload._replace(lengths=[32] * batch))
        short()
        rate = median(tokens_per_second(llm, workload) for _ in range(3))
        judged = verdict(f"{bar:,} tok/s", rate >= bar)
        print_cells(["R4", f"RWKV-7 7.2B, batch {batch}", f"{rate:,.0f} tok/s", "", f"{floor:,} tok/s", judged])
    return dict(steps)
