"""MoE blocks against transformers, PEFT and the floor, and for Qwen3-30B-A3B also a training step and decoding."""

import copy
import gc
import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn
from typer import Argument, Option

from twinpass import hf, layers, load_model, lora
from twinpass.layers.moe import count_active_weights
from twinpass.layers.residual import Sublayer
from twinpass.lora.layouts import from_stacked
from twinpass.models.load import ModelLoader
from twinpass.ops.runtime.capture import record_graph

from .engine import tokens_per_second, warm_engine
from .models import QWEN3, one_request, write_config
from .report import MarkdownTable, choose_workloads, print_machine, require_gpu
from .timing import (
    TimedStep,
    assert_agrees,
    assert_most_rows_agree,
    milliseconds,
    peak_mib,
    print_profiles,
    time_and_memory,
    times_on_calling_thread,
)
from .training import make_peer_step, make_trainer_step


class MoEBlockCase(NamedTuple):
    """The forward and backward pass of one MoE block with its router."""

    tokens: int
    use_lora: bool  # Without LoRA, all weights are trained.
    floor_ms: float  # the time that the bandwidth and arithmetic of an H100 80GB HBM3 allow
    skew: int = 0  # the weight of a vector that all tokens share, which makes the router favour some experts
    is_host_bound: bool = False


BLOCKS = {
    "lora": MoEBlockCase(tokens=8192, use_lora=True, floor_ms=1.7),
    "lora-short": MoEBlockCase(tokens=1024, use_lora=True, floor_ms=0.8, is_host_bound=True),
    "full": MoEBlockCase(tokens=8192, use_lora=False, floor_ms=2.5),
    "lora-skewed": MoEBlockCase(tokens=8192, use_lora=True, floor_ms=1.7, skew=1),
}
# Blocks with other routers and experts: the entries that differ from the defaults of transformers' config classes.
OTHER_BLOCKS: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_local_experts": 32},
    "qwen3.5-35b": {"model_type": "qwen3_5_moe_text"},
    "qwen3-next-80b": {"model_type": "qwen3_next"},
    "glm-4.5-air": {"model_type": "glm4_moe", "first_k_dense_replace": 0, "head_dim": 128},
}
OTHER_BLOCK_TOKENS = 8192
DECODE_BATCHES = (1, 32)
DECODE_STEPS = 16  # Each has other tokens, so that the weights of one step's experts do not stay in L2.
# What an H100 80GB HBM3 reaches in a large copy and in a large matmul.
BYTES_PER_MS = 3.04e9
FLOPS_PER_MS = 731e9
WORKLOADS = (*BLOCKS, *OTHER_BLOCKS, "training", "decoding")
SIZE = "30B-A3B"
LORA_RANK = 16
EXPERT_TARGETS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
DECODING_FLOOR = 500  # tokens a second on an H100 80GB HBM3


def moe(
    names: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(WORKLOADS)}. Default: all.")] = None,
    profile: Annotated[bool, Option(help="Also print each workload's time by kernel.")] = False,
) -> None:
    """Measure the fused experts against transformers and PEFT."""
    names = choose_workloads(names, WORKLOADS)
    require_gpu()
    print_machine(["peft"])
    table = MarkdownTable("Workload", "Floor on an H100", "twinpass", "hf.fuse", "transformers")
    with tempfile.TemporaryDirectory() as scratch:
        our_steps = {name: _measure_block(table, name) for name in names if name in BLOCKS}
        our_steps |= {name: _measure_other_block(table, name, Path(scratch)) for name in names if name in OTHER_BLOCKS}
        if "training" in names:
            our_steps["training"] = _measure_training(table, Path(scratch))
        if profile:
            print_profiles(our_steps)
        del our_steps  # The whole model needs the memory that these steps hold.
        gc.collect()
        if "decoding" in names:
            _measure_decoding(table, Path(scratch), profile)


def _peer_config(**changes: Any) -> Any:
    """Return transformers' config of the model, set to its fastest experts."""
    from transformers import AutoConfig

    entries = QWEN3[SIZE] | changes
    config = AutoConfig.for_model(**entries, use_cache=False)
    config._experts_implementation = "grouped_mm"
    return config


def _build_blocks(use_lora: bool) -> tuple[nn.Module, nn.Module, nn.Module]:
    """Return our block, transformers' block under `hf.fuse`, and transformers' block, all with the same weights."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = _peer_config()
    with torch.device("cuda"):
        peer = Qwen3MoeSparseMoeBlock(config).bfloat16()
        ours = layers.MoE(
            config.hidden_size, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
        )
    for parameter in peer.parameters():
        nn.init.normal_(parameter, std=0.02)
    ours.load_state_dict(peer.state_dict(), assign=True)
    if use_lora:
        lora_config = LoraConfig(
            r=LORA_RANK, target_modules=[], target_parameters=EXPERT_TARGETS, init_lora_weights=False
        )
        inject_adapter_in_model(lora_config, nn.ModuleDict({"mlp": peer}))
        lora.add(ours, rank=LORA_RANK, alpha=lora_config.lora_alpha, targets=EXPERT_TARGETS)
        # PEFT wraps the experts once for each target, with one wrapper inside the other.
        for wrapper in (peer.experts, peer.experts.base_layer):
            a, b = from_stacked(wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight, config.num_experts)
            ours.experts.lora[wrapper.parameter_name].load_state_dict({"A": a, "B": b})
    return ours, hf.fuse(copy.deepcopy(peer)), peer


def _measure_block(table: MarkdownTable, name: str) -> TimedStep:
    """Add a block's rows, after checking that all three blocks compute the same. Return our step."""
    case = BLOCKS[name]
    torch.manual_seed(0)
    x = torch.randn(1, case.tokens, QWEN3[SIZE]["hidden_size"], device="cuda", dtype=torch.bfloat16)
    grad_output = torch.randn_like(x)
    x = (x + case.skew * x[0, 0]) / (1 + case.skew**2) ** 0.5
    x.requires_grad_()

    ours, fused, peer = _build_blocks(case.use_lora)
    steps = _agreeing_steps([ours, fused, peer], x, grad_output)
    cells = [time_and_memory(step) for step in steps]
    label = name
    if case.skew:
        expert_ids = ours.get_submodule("gate")(x[0]).ids
        loads = expert_ids.flatten().bincount(minlength=QWEN3[SIZE]["num_experts"])
        label += f", {int(loads.min())} to {int(loads.max()):,} tokens an expert"
    table.add_row(label, f"{case.floor_ms} ms", *cells)
    if case.is_host_bound:
        table.add_row(f"{name}, on the calling thread", "", *times_on_calling_thread(steps))
    return steps[0]


def _measure_other_block(table: MarkdownTable, name: str, folder: Path) -> TimedStep:
    """Add the rows of one of `OTHER_BLOCKS`: with all weights trained, and decoding. Return our training step."""
    torch.manual_seed(0)
    ours, peer = _build_other_blocks(name, folder, "cuda")
    fused = hf.fuse(copy.deepcopy(peer))
    x = torch.randn(1, OTHER_BLOCK_TOKENS, ours.experts.sizes.hidden, device="cuda", dtype=torch.bfloat16)
    steps = _agreeing_steps([ours, fused, peer], x.requires_grad_(), torch.randn_like(x))
    _assert_weight_gradients_agree(ours, steps[0], peer, steps[-1])
    table.add_row(name, f"{_training_floor_ms(ours):.1f} ms", *map(time_and_memory, steps))
    for tokens in DECODE_BATCHES:
        batches = torch.randn_like(x[0, : DECODE_STEPS * tokens]).split(tokens)
        floor = sum(_decoding_floor_ms(ours, batch) for batch in batches) / DECODE_STEPS
        time = _decoding_ms(ours, batches)
        table.add_row(f"{name}, decoding {tokens}", f"{1e3 * floor:.0f} µs", f"{1e3 * time:.0f} µs")
    return steps[0]


def _assert_weight_gradients_agree(ours: nn.Module, our_step: TimedStep, peer: nn.Module, peer_step: TimedStep) -> None:
    """Check a sample of each weight's gradient. The tolerance allows for the tokens whose scores tie."""

    def samples(block: nn.Module, step: TimedStep) -> dict[str, Tensor]:
        _, _, *gradients = step()
        strided = (gradient.flatten()[:: gradient.numel() // 2**20 | 1].clone() for gradient in gradients)
        return dict(zip(dict(block.named_parameters()), strided, strict=True))

    our_samples = samples(ours, our_step)
    for name, peer_sample in samples(peer, peer_step).items():
        assert_agrees(our_samples[name], peer_sample, tolerance=0.25)


def _training_floor_ms(block: layers.MoE) -> float:
    """Return the least time of both passes. A weight is in three products, and is read twice and has a gradient."""
    flops = 3 * 2 * OTHER_BLOCK_TOKENS * count_active_weights(block)
    weight_bytes = sum(weight.nbytes for weight in block.parameters())
    return max(flops / FLOPS_PER_MS, 3 * weight_bytes / BYTES_PER_MS)


@torch.no_grad()
def _decoding_floor_ms(block: layers.MoE, batch: Tensor) -> float:
    """Return the time that it takes to read, once, every weight that these tokens `[T, hidden]` meet."""
    idle_share = 1 - len(block.get_submodule(block.router_name)(batch).ids.unique()) / block.experts.sizes.experts
    idle_bytes = idle_share * sum(weight.nbytes for weight in block.experts.parameters())
    return (sum(weight.nbytes for weight in block.parameters()) - idle_bytes) / BYTES_PER_MS


@torch.no_grad()
def _decoding_ms(block: layers.MoE, batches: Sequence[Tensor]) -> float:
    """Return the block's mean time for a batch, in a graph that runs them in turn as the engine would.

    Each batch has its own copy of the router and of any shared expert, or those would stay in L2.
    """
    copies = [copy.deepcopy(block, memo={id(block.experts): block.experts}) for _ in batches]
    for module in nn.ModuleList(copies).modules():
        if isinstance(module, Sublayer):
            module.stack()

    def run() -> None:
        for block_copy, batch in zip(copies, batches, strict=True):
            block_copy(batch)

    run()  # this loads the kernels
    graph, _ = record_graph(run)
    return milliseconds(graph.replay) / len(batches)


def _build_other_blocks(name: str, folder: Path, device: str) -> tuple[layers.MoE, nn.Module]:
    """Return our block and transformers' block for one of `OTHER_BLOCKS`. They share their random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    (folder / "config.json").write_text(json.dumps(OTHER_BLOCKS[name]))
    ours = ModelLoader.read(folder, "bfloat16", device).skeleton().get_submodule("model.layers.0.mlp")
    assert isinstance(ours, layers.MoE)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    model.config._experts_implementation = "grouped_mm"
    peer = model.model.layers[0].mlp.to_empty(device=device)
    for key, weight in peer.state_dict(keep_vars=True).items():
        is_selection_bias = key.endswith("e_score_correction_bias")
        weight.data = weight.data.normal_(std=0.02).to(torch.float32 if is_selection_bias else torch.bfloat16)
    ours.load_state_dict(peer.state_dict(), assign=True)
    return ours, peer


def _agreeing_steps(blocks: list[nn.Module], x: Tensor, grad_output: Tensor) -> list[TimedStep]:
    """Return a forward and backward step of each block, after checking that all compute what the last one does."""

    def make_step(block: nn.Module) -> TimedStep:
        leaves = [x, *(parameter for parameter in block.parameters() if parameter.requires_grad)]

        def step() -> tuple[Tensor, ...]:
            output = block(x)
            if isinstance(output, tuple):  # gpt-oss's block returns its routing weights too
                output = output[0]
            return output, *torch.autograd.grad(output, leaves, grad_output)

        return step

    *steps, peer_step = map(make_step, blocks)
    for step in steps:
        # The first two results are the output and the gradient of x.
        for result, peer_result in zip(step()[:2], peer_step(), strict=False):
            assert_most_rows_agree(result, peer_result, tolerance=0.03)
    return [*steps, peer_step]


def _measure_training(table: MarkdownTable, folder: Path) -> TimedStep:
    """Time a step of eight layers on 4 x 2,048 tokens, with LoRA on attention and experts. Return our step."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    ours = load_model(write_config(folder, SIZE, num_hidden_layers=8), load_format="dummy")
    with torch.device("cuda"):
        peer = AutoModelForCausalLM.from_config(_peer_config(num_hidden_layers=8), dtype=torch.bfloat16)
    peer.load_state_dict(ours.state_dict(), assign=True)
    assert peer.config._experts_implementation == "grouped_mm"
    lora_config = LoraConfig(
        r=LORA_RANK, lora_alpha=32, target_modules=ATTENTION_TARGETS, target_parameters=EXPERT_TARGETS
    )
    peer = get_peft_model(peer, lora_config)
    ids = torch.randint(ours.config.vocab_size, (4, 2048), device="cuda")
    lora.add(ours, rank=LORA_RANK, alpha=32)

    def measure(step: TimedStep) -> str:
        return f"{milliseconds(step):.0f} ms, {peak_mib(step) / 1024:.1f} GiB"

    our_step = make_trainer_step(ours, ids, lr=1e-6)
    peer_step = make_peer_step(peer, ids, lr=1e-6)
    assert abs(our_step() - peer_step()) < 0.01, "the peer computes something else"
    our_cell = measure(our_step)
    peer_cell = measure(peer_step)
    hf.fuse(peer)
    fused_cell = measure(peer_step)
    table.add_row("training", "", our_cell, fused_cell, peer_cell)
    return our_step


def _measure_decoding(table: MarkdownTable, folder: Path, profile: bool) -> None:
    """Decode one request with the whole model."""
    with warm_engine(folder, SIZE) as llm:
        rate = median(tokens_per_second(llm, one_request()) for _ in range(3))
        table.add_row("decoding", f"{DECODING_FLOOR} tok/s", f"{rate:,.0f} tok/s")
        if profile:
            short_request = one_request()._replace(output_lengths=[64])
            print_profiles({"decoding, 64 tokens": partial(tokens_per_second, llm, short_request)}, runs=1)
