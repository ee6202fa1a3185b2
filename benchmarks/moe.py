"""MoE with LoRA: one block and a training step beside transformers and PEFT, and decoding."""

import copy
import gc
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from typer import Argument, BadParameter, Option

from twinpass import hf, layers, load_model, lora
from twinpass.lora.layouts import from_stacked

from .engine import tokens_per_second, warm_engine
from .models import QWEN3, one_request, write_config
from .report import print_cells, print_machine, verdict
from .timing import Step, milliseconds, peak_mib, print_on_one_thread, print_profiles
from .training import peers_step, trainers_step

SIZE, RANK = "30B-A3B", 16
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# Tokens, whether LoRA trains or else all weights, skew, then milliseconds: the floor on an H100 80GB HBM3, and our bar.
BLOCKS = {
    "M1": (8192, True, 0, 1.7, 4.6),
    "M2": (1024, True, 0, 0.8, 2.0),
    "M3": (8192, False, 0, 2.5, 5.8),
    "M5": (8192, True, 1, 1.7, None),
}
M1_MEMORY, M4_BAR, T2_BAR = 1000, 200, 2.2
NAMES = (*BLOCKS, "T2", "M4")
HEADER = ["#", "Workload", "Ours", "hf.fuse", "transformers", "Floor", "Bar"]


def moe(
    names: Annotated[list[str] | None, Argument(help="Any of M1 to M5 and T2. Default: all.")] = None,
    profile: Annotated[bool, Option(help="Print each kernel's share of each workload.")] = False,
) -> None:
    """Measure fused experts against their peers, floors and bars."""
    names = names or list(NAMES)
    if not set(names) <= set(NAMES) or not torch.cuda.is_available():
        raise BadParameter(f"needs a GPU, and names among {', '.join(NAMES)}")
    print_machine(f"PEFT {version('peft')}")
    print_cells(HEADER)
    print_cells(["---"] * len(HEADER))
    with tempfile.TemporaryDirectory() as scratch:
        steps = {name: _block(name) for name in BLOCKS if name in names}
        if "T2" in names:
            steps["T2"] = _training(Path(scratch))
        print_profiles(steps if profile else {})
        del steps
        gc.collect()
        if "M4" in names:
            _decoding(Path(scratch), profile)


def _their_config(**changes: Any) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.for_model(**QWEN3[SIZE] | changes, use_cache=False)
    config._experts_implementation = "grouped_mm"
    return config


def _contenders(adapted: bool) -> list[nn.Module]:
    """Our block, and theirs with and without `hf.fuse`, with the same weights."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = _their_config()
    with torch.device("cuda"):
        theirs = Qwen3MoeSparseMoeBlock(config).bfloat16()
        ours = layers.MoE(
            config.hidden_size, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
        )
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.02)
    ours.load_state_dict(theirs.state_dict(), assign=True)
    if adapted:
        options = LoraConfig(r=RANK, target_modules=[], target_parameters=EXPERTS, init_lora_weights=False)
        wrapper: Any = inject_adapter_in_model(options, nn.ModuleDict({"mlp": theirs}))["mlp"].experts
        adapters: Any = lora.add(ours, RANK, options.lora_alpha, EXPERTS).experts.lora
        for own in (wrapper, wrapper.base_layer):
            a, b = from_stacked(own.lora_A["default"].weight, own.lora_B["default"].weight, config.num_experts)
            adapters[own.parameter_name].load_state_dict({"A": a, "B": b})
    return [ours, hf.fuse(copy.deepcopy(theirs)), theirs]


def _block(name: str) -> Step:
    tokens, adapted, skew, floor, bar = BLOCKS[name]
    torch.manual_seed(0)
    x, cotangent = (torch.randn(1, tokens, 2048, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    x = ((x + skew * x[0, 0]) / (1 + skew**2) ** 0.5).requires_grad_()  # what tokens share favours some experts

    def step(module: nn.Module, leaves: list[Tensor]) -> tuple[Tensor, ...]:
        out = module(x)
        return out, *torch.autograd.grad(out, leaves, cotangent)

    modules = _contenders(adapted)
    steps: list[Step] = [partial(step, own, [x, *(p for p in own.parameters() if p.requires_grad)]) for own in modules]
    for own in steps[:2]:
        for mine, theirs in zip(own()[:2], steps[2](), strict=False):  # by the median row, since ties go either way
            assert ((mine - theirs).norm(dim=2) / theirs.norm(dim=2)).median() < 0.03, (
                "the peer computes something else"
            )
    figures = [(milliseconds(own), peak_mib(own)) for own in steps]
    what = f"one block, {tokens:,} tokens, " + (f"LoRA of rank {RANK}" if adapted else "all weights")
    if skew:
        counts = modules[0].get_submodule("gate")(x[0]).ids.flatten().bincount(minlength=128)
        what += f", skewed: {int(counts.min())} to {int(counts.max()):,} tokens an expert"
    met = figures[0][0] <= (bar or 0) and (name != "M1" or figures[0][1] <= M1_MEMORY)
    judged = verdict(f"{bar} ms" + f", {M1_MEMORY:,} MiB" * (name == "M1"), met) if bar else ""
    print_cells([name, what, *(f"{time:.2f} ms, {memory:,.0f} MiB" for time, memory in figures), f"{floor} ms", judged])
    if name == "M2":
        print_on_one_thread(steps, len(HEADER))
    return steps[0]


def _training(scratch: Path) -> Step:
    """The loss, its gradients and AdamW, with LoRA on attention and experts."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    ours = load_model(write_config(scratch, SIZE, num_hidden_layers=8), load_format="dummy")
    with torch.device("cuda"):
        theirs = AutoModelForCausalLM.from_config(_their_config(num_hidden_layers=8), dtype=torch.bfloat16)
    theirs.load_state_dict(ours.state_dict(), assign=True)
    assert theirs.config._experts_implementation == "grouped_mm"
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    theirs = get_peft_model(
        theirs, LoraConfig(r=RANK, lora_alpha=32, target_modules=attention, target_parameters=EXPERTS)
    )
    ids = torch.randint(ours.config.vocab_size, (4, 2048), device="cuda")

    step, peer = trainers_step(lora.add(ours, RANK, 32), ids, 1e-6), peers_step(theirs, ids, 1e-6)
    assert abs(step() - peer()) < 0.01, "the peer computes something else"
    figures = [(milliseconds(own), peak_mib(own)) for own in (step, peer)]
    hf.fuse(theirs)
    figures.insert(1, (milliseconds(peer), peak_mib(peer)))
    ratio, cells = (
        figures[2][0] / figures[0][0],
        [f"{time:.0f} ms, {memory / 1024:.1f} GiB" for time, memory in figures],
    )
    what = "a LoRA step, 8 layers, 4 x 2,048 tokens"
    print_cells(["T2", what, *cells, "", f"{ratio:.2f}x: " + verdict(f"{T2_BAR}x", ratio >= T2_BAR)])
    return step


def _decoding(scratch: Path, profile: bool) -> None:
    with warm_engine(scratch, SIZE) as llm:
        rate = median(tokens_per_second(llm, one_request()) for _ in range(3))
        judged = verdict(f"{M4_BAR} tok/s", rate >= M4_BAR)
        print_cells(["M4", f"Qwen3-{SIZE}, one request", f"{rate:,.0f} tok/s", "", "", "500 tok/s", judged])
        short = one_request()._replace(lengths=[64])
        print_profiles({"M4, 64 tokens": partial(tokens_per_second, llm, short)} if profile else {}, 1)
