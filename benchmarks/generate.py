"""`LLM.generate` of twinpass or of vLLM on the same requests, with token ids in and out.

One run measures one engine, since either takes nearly all of the GPU's memory.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from safetensors.torch import save_file
from typer import Argument, BadParameter, Option

import twinpass
from twinpass.ops.quantized.quantizers import SCHEMES

from .models import QWEN3, QWEN3_5, TokenCount, draw_requests, write_config
from .report import MarkdownTable, choose_workloads, print_machine


@dataclass(frozen=True)
class Traffic:
    """The recipe of a workload: its requests, what its rate counts, and the options that it needs."""

    requests: int
    tokens_in: TokenCount
    tokens_out: TokenCount
    counts: Literal["output", "prompt", "nothing"] = "output"
    sampling_options: dict[str, Any] = field(default_factory=dict)
    engine_options: dict[str, Any] = field(default_factory=dict)


WORKLOADS = {
    "many": Traffic(256, tokens_in=(100, 1024), tokens_out=(100, 1024)),
    "one": Traffic(1, tokens_in=128, tokens_out=512),
    "batch32": Traffic(32, tokens_in=128, tokens_out=512),
    "short": Traffic(2000, tokens_in=(50, 300), tokens_out=(5, 40)),
    "turnover": Traffic(300, tokens_in=(50, 300), tokens_out=(20, 100), engine_options={"max_num_seqs": 16}),
    "groups": Traffic(32, tokens_in=256, tokens_out=512, sampling_options={"n": 8, "logprobs": 0}),
    "prefill": Traffic(32, tokens_in=4095, tokens_out=1, counts="prompt"),
    "long-prompt": Traffic(
        1, tokens_in=32_768, tokens_out=1, counts="prompt", engine_options={"max_model_len": 40_960}
    ),
    "first-token": Traffic(1, tokens_in=128, tokens_out=1, counts="nothing"),
}
WARM_UPS = (Traffic(1, tokens_in=8, tokens_out=1), Traffic(256, tokens_in=100, tokens_out=16))
ENGINE_OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 4096,
    "max_num_seqs": 256,
    "gpu_memory_utilization": 0.92,
}
# These keep vLLM off the network and let it run without FlashInfer. A variable that is already set wins.
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
# vLLM does not round to int4 as it loads, so it gets the config of a checkpoint with the layout of our "int4".
VLLM_INT4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*in_proj_[ab]$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "type": "int",
                "num_bits": 4,
                "symmetric": True,
                "strategy": "group",
                "group_size": 128,
            },
        }
    },
}
# A model's path is part of the key of vLLM's compile cache, so a temporary folder would make it compile on every run.
MODELS_FOLDER = Path("~/.cache/twinpass/benchmarks")
LORA_RANK = 16
MODELS = (*QWEN3, *QWEN3_5)


@dataclass(frozen=True)
class EngineUnderTest:
    """The three calls that a run needs, in the same form for both engines."""

    sampling_params: Callable[..., Any]
    generate: Callable[[list[list[int]], list[Any]], list[Any]]
    reset_prefix_cache: Callable[[], Any]


def generate(
    engine: Annotated[str, Argument(help="twinpass or vllm.")],
    model: Annotated[str, Argument(help=f"The size of a Qwen3, or another model: {', '.join(MODELS)}.")],
    names: Annotated[list[str], Argument(help=f"Any of {', '.join(WORKLOADS)}.")],
    adapters: Annotated[
        int, Option(min=0, help="Deal the requests among this many adapters, of rank 16 on every projection.")
    ] = 0,
    exact: Annotated[bool, Option(help="Use our exact mode, or vLLM's batch-invariant one.")] = False,
    repeats: Annotated[int, Option(min=1, help="Runs of each workload, of which the fastest counts.")] = 2,
    quantization: Annotated[str | None, Option(help=f"Quantise the weights: {', '.join(SCHEMES)}.")] = None,
) -> None:
    """Measure twinpass or vLLM on serving workloads."""
    if engine not in ENGINE_STARTERS or model not in MODELS:
        raise BadParameter(f"the engines are {', '.join(ENGINE_STARTERS)}, and the models {', '.join(MODELS)}")
    if adapters and (model not in QWEN3 or "num_experts" in QWEN3[model]):
        raise BadParameter("--adapters takes a dense Qwen3")
    if quantization not in (None, *SCHEMES):
        raise BadParameter(f"--quantization takes one of {', '.join(SCHEMES)}")
    if engine == "vllm" and quantization == "nf4":
        raise BadParameter("vLLM makes NF4 only from stored weights, and these are random; use fp8 or int4")
    names = choose_workloads(names, WORKLOADS)
    for name in names:
        if WORKLOADS[name].engine_options and len(names) > 1:
            raise BadParameter(f"{name} starts the engine with other options, so run it alone")

    folder = write_config(MODELS_FOLDER.expanduser() / model, model)
    adapter_folders = [write_adapter(folder / f"adapter-{number}", QWEN3[model]) for number in range(adapters)]
    options = ENGINE_OPTIONS | WORKLOADS[names[0]].engine_options
    if adapters:
        options |= {"max_loras": adapters, "max_lora_rank": LORA_RANK}
    if quantization is not None:
        options |= {"quantization": quantization}
    # Nothing may touch CUDA before this line, because vLLM forks its worker.
    llm = ENGINE_STARTERS[engine](folder, adapter_folders, options, exact)
    for traffic in WARM_UPS:
        _run(llm, traffic)

    print_machine(["vllm"] if engine == "vllm" else [])
    table = MarkdownTable("Engine", "Model", "Workload", "Time", "Rate")
    model_label = f"Qwen3-{model}" if model in QWEN3 else model
    if adapters:
        model_label += f", adapters: {adapters}"
    if quantization is not None:
        model_label += f", {quantization}"
    if exact:
        model_label += ", exact"
    for name in names:
        traffic = WORKLOADS[name]
        seconds, tokens = min(_run(llm, traffic) for _ in range(repeats))
        rate = "" if traffic.counts == "nothing" else f"{tokens / seconds:,.0f} {traffic.counts} tok/s"
        table.add_row(engine, model_label, name, f"{seconds * 1e3:,.1f} ms", rate)


def _run(llm: EngineUnderTest, traffic: Traffic) -> tuple[float, int]:
    """Serve the traffic from an empty prefix cache. Return the seconds taken, and the tokens that its rate counts."""
    workload = draw_requests(traffic.requests, traffic.tokens_in, traffic.tokens_out)
    params = [llm.sampling_params(**options) for options in workload.sampling_options(**traffic.sampling_options)]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = llm.generate(workload.prompts, params)
    seconds = time.perf_counter() - start

    output_tokens = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    assert output_tokens == sum(workload.output_lengths) * traffic.sampling_options.get("n", 1)
    if traffic.counts == "prompt":
        return seconds, sum(map(len, workload.prompts))
    return seconds, output_tokens


def _dealt(adapters: list[Any], num_requests: int) -> list[Any] | None:
    """Return the adapter of each request, taking them in turn, or None if there are none."""
    return list(islice(cycle(adapters), num_requests)) or None


def _start_twinpass(folder: Path, adapters: list[Path], options: dict[str, Any], exact: bool) -> EngineUnderTest:
    llm = twinpass.LLM(folder, exact=exact, **options)

    def generate_from_ids(prompts: list[list[int]], params: list[Any]) -> list[Any]:
        return llm.generate(prompts, params, use_tqdm=False, lora=_dealt(adapters, len(prompts)))

    return EngineUnderTest(
        sampling_params=twinpass.SamplingParams,
        generate=generate_from_ids,
        reset_prefix_cache=llm.reset_prefix_cache,
    )


def _start_vllm(folder: Path, adapters: list[Path], options: dict[str, Any], exact: bool) -> EngineUnderTest:
    for variable, value in VLLM_ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    if exact:
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    try:
        import vllm
        from vllm.lora.request import LoRARequest
    except ImportError as error:
        raise BadParameter(f"vLLM cannot be imported ({error}); install a release built for your torch") from error

    if folder.name in QWEN3_5:
        options = options | {"language_model_only": True}
    if folder.name in QWEN3_5 and find_spec("flashinfer") is None:
        print("FlashInfer is not installed, so vLLM runs Gated DeltaNet's prompts on its Triton kernels.")
        options = options | {"additional_config": {"gdn_prefill_backend": "triton"}}
    if options.get("quantization") == "int4":
        options = options | {"quantization": None, "hf_overrides": {"quantization_config": VLLM_INT4_CONFIG}}
    llm = vllm.LLM(str(folder), enable_lora=bool(adapters), **options)
    lora_requests = [LoRARequest(adapter.name, number, str(adapter)) for number, adapter in enumerate(adapters, 1)]

    def generate_from_ids(prompts: list[list[int]], params: list[Any]) -> list[Any]:
        token_prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        return llm.generate(token_prompts, params, use_tqdm=False, lora_request=_dealt(lora_requests, len(prompts)))

    return EngineUnderTest(
        sampling_params=partial(vllm.SamplingParams, detokenize=False),
        generate=generate_from_ids,
        reset_prefix_cache=llm.reset_prefix_cache,
    )


ENGINE_STARTERS = {"twinpass": _start_twinpass, "vllm": _start_vllm}


def write_adapter(folder: Path, config: dict[str, Any]) -> Path:
    """Write a random LoRA adapter for every projection of a dense model, in PEFT's format, and return its folder."""
    hidden = config["hidden_size"]
    intermediate = config["intermediate_size"]
    q_width = config["num_attention_heads"] * config["head_dim"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    weight_shapes = {
        "self_attn.q_proj": (q_width, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, q_width),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for projection, (out_features, in_features) in weight_shapes.items():
            prefix = f"base_model.model.model.layers.{layer}.{projection}"
            tensors[f"{prefix}.lora_A.weight"] = 0.01 * torch.randn(LORA_RANK, in_features).bfloat16()
            tensors[f"{prefix}.lora_B.weight"] = 0.01 * torch.randn(out_features, LORA_RANK).bfloat16()
    adapter_config = {
        "peft_type": "LORA",
        "r": LORA_RANK,
        "lora_alpha": 2 * LORA_RANK,
        "bias": "none",
        "target_modules": [projection.split(".")[-1] for projection in weight_shapes],
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(adapter_config))
    return folder
