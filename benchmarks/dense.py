"""Training steps of a dense Qwen3, against transformers with Liger's kernels, cuDNN attention and PEFT."""

import gc
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from typer import Argument, Option

from twinpass import load_model, lora

from .models import QWEN3, write_config
from .report import MarkdownTable, choose_workloads, print_machine, require_gpu
from .timing import TimedStep
from .training import make_peer_step, make_trainer_step


class DenseCase(NamedTuple):
    """A model, a batch of `rows` sequences of `tokens` tokens, and how the model is trained."""

    size: str
    rows: int
    tokens: int
    timed_steps: int
    use_lora: bool = True
    checkpoint_activations: bool = False


class StepFigures(NamedTuple):
    """What a trainer's steps came to."""

    first_loss: float
    milliseconds: float
    peak_gib: float  # everything on the GPU, with the weights and the optimiser's state

    def __str__(self) -> str:
        return f"{self.milliseconds:,.0f} ms, {self.peak_gib:.1f} GiB"


WORKLOADS = {
    "8B-lora": DenseCase("8B", rows=4, tokens=2048, timed_steps=3),
    "8B-lora-short": DenseCase("8B", rows=1, tokens=512, timed_steps=7),
    "8B-lora-long": DenseCase("8B", rows=1, tokens=32_768, timed_steps=1, checkpoint_activations=True),
    "0.6B-full-short": DenseCase("0.6B", rows=1, tokens=512, timed_steps=7, use_lora=False),
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA_RANK = 16
LORA_ALPHA = 32
LEARNING_RATE = 1e-6


def dense(
    names: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(WORKLOADS)}. Default: all.")] = None,
    layers: Annotated[int | None, Option(min=1, help="Keep only this many layers, for a quick trial.")] = None,
) -> None:
    """Measure dense training steps against transformers with Liger, cuDNN attention and PEFT."""
    names = choose_workloads(names, WORKLOADS)
    require_gpu()
    print_machine(["liger-kernel", "peft"])
    table = MarkdownTable("Workload", "Layers", "twinpass", "transformers + Liger", "Our speed", "First losses")
    for name in names:
        case = WORKLOADS[name]
        depth = layers or QWEN3[case.size]["num_hidden_layers"]
        torch.manual_seed(0)
        ids = torch.randint(QWEN3[case.size]["vocab_size"], (case.rows, case.tokens), device="cuda")
        # Each side is built, measured and freed in turn, so that its peak memory is its own.
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_config(Path(scratch), case.size, num_hidden_layers=depth)
            ours = _measure(_our_step(folder, case, ids), case.timed_steps)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                peers = _measure(_peer_step(folder, case, ids), case.timed_steps)
        speed = f"{peers.milliseconds / ours.milliseconds:.2f}x"
        table.add_row(name, str(depth), str(ours), str(peers), speed, f"{ours.first_loss:.3f}, {peers.first_loss:.3f}")
        assert abs(ours.first_loss - peers.first_loss) < 0.05, "the peer computes something else"


def _our_step(folder: Path, case: DenseCase, ids: Tensor) -> TimedStep:
    """Build our model as `twinpass train` would, and return its step."""
    model = load_model(folder, load_format="dummy")
    if case.use_lora:
        lora.add(model, rank=LORA_RANK, alpha=LORA_ALPHA, targets=PROJECTIONS)
    if case.checkpoint_activations:
        model.gradient_checkpointing_enable()
    return make_trainer_step(model, ids, LEARNING_RATE)


def _peer_step(folder: Path, case: DenseCase, ids: Tensor) -> TimedStep:
    """Build transformers' model with our weights and Liger's RMSNorm, RoPE, SwiGLU and loss, and return its step."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    apply_liger_kernel_to_qwen3()
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    with torch.device(ids.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    model.load_state_dict(load_model(folder, load_format="dummy").state_dict())  # Dummy weights have a fixed seed.
    if case.checkpoint_activations:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if case.use_lora:
        lora_config = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=PROJECTIONS)
        # PEFT's default of fp32 adapters would cost it time and an fp32 copy of each projection's input.
        model = get_peft_model(model, lora_config, autocast_adapter_dtype=False)
    return make_peer_step(model, ids, LEARNING_RATE, use_cache=False)


def _measure(step: TimedStep, timed_steps: int) -> StepFigures:
    """Take one step to warm up, and then time `timed_steps` more by the wall clock, each until its loss is read."""
    gc.collect()  # An earlier model may be held by reference cycles alone.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # The first step counts, because replaying a CUDA graph allocates nothing.
    first_loss = float(step())
    seconds = []
    for _ in range(timed_steps):
        start = time.perf_counter()
        float(step())
        seconds.append(time.perf_counter() - start)
    return StepFigures(first_loss, median(seconds) * 1e3, torch.cuda.max_memory_allocated() / 2**30)
