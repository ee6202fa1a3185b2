"""One long prompt on a model with sliding windows, against the same model with full attention in every layer."""

import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

from typer import Option

from twinpass import LLM, SamplingParams

from .report import MarkdownTable, print_machine, require_gpu

PROMPT_TOKENS = 32_768
STEP_SIZES = (8192, 16_384, 32_768)  # the windowless model runs with each as its `max_num_batched_tokens`
TOP_LOGPROBS = 100
GEMMA_3_4B: dict[str, Any] = {
    "model_type": "gemma3_text",
    "dtype": "bfloat16",
    "hidden_size": 2560,
    "intermediate_size": 10_240,
    "num_hidden_layers": 34,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


class PrefillRun(NamedTuple):
    """What one engine took for the prompt."""

    kv_bytes: int  # all that its cache has allocated, which no step adds to
    seconds: float  # to the first token
    num_steps: int
    top_logprobs: dict[int, float]  # of the first token


def windows(repeats: Annotated[int, Option(min=1, help="Runs behind each median.")] = 3) -> None:
    """Measure the KV memory and the time of a prompt of 32,768 tokens on Gemma 3 4B, with windows and without."""
    require_gpu()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        compare(write_gemma(Path(scratch)), PROMPT_TOKENS, STEP_SIZES, repeats)


def write_gemma(folder: Path, **changes: Any) -> Path:
    """Write the `config.json` of Gemma 3 4B's text model, with `changes` applied, and return the folder."""
    (folder / "config.json").write_text(json.dumps(GEMMA_3_4B | changes))
    return folder


def compare(folder: Path, tokens: int, step_sizes: tuple[int, ...], repeats: int) -> None:
    """Print each engine's memory and time as shares of those of the fastest engine without windows."""
    prompt = random.Random(0).choices(range(10_000), k=tokens)
    num_layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    no_windows = {"layer_types": ["full_attention"] * num_layers}
    windowless = {
        f"no windows, `max_num_batched_tokens={size}`": run_prompt(
            folder, prompt, repeats, max_num_batched_tokens=size, config_overrides=no_windows
        )
        for size in step_sizes
    }
    baseline = min(windowless.values(), key=lambda run: run.seconds)
    windowed = run_prompt(folder, prompt, repeats)
    # With room for more sequences, the windowed pool holds larger chunks.
    roomy = run_prompt(folder, prompt, repeats, max_num_seqs=8, num_kv_blocks=-(-tokens // 64))

    table = MarkdownTable("Engine", "Steps", "KV memory", "Share", "Time", "Share")
    for name, run in (windowless | {"windows": windowed, "windows, `max_num_seqs=8`": roomy}).items():
        table.add_row(
            name,
            str(run.num_steps),
            f"{run.kv_bytes / 2**20:,.0f} MiB",
            f"{run.kv_bytes / baseline.kv_bytes:.1%}",
            f"{1e3 * run.seconds:,.0f} ms",
            f"{run.seconds / baseline.seconds:.1%}",
        )
    shared_ids = windowed.top_logprobs.keys() & roomy.top_logprobs.keys()
    print(f"\nThe two engines with windows share {len(shared_ids)} of the first token's top {TOP_LOGPROBS} ids.")
    assert len(shared_ids) > TOP_LOGPROBS / 2, "the size of the chunks changes the result"


def run_prompt(folder: Path, prompt: list[int], repeats: int, **options: Any) -> PrefillRun:
    """Start an engine that holds one such prompt, unless `options` say otherwise, and time the prompt."""
    options = {"max_num_seqs": 1, "max_model_len": len(prompt) + 1} | options
    with LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options) as llm:
        step_sizes: list[int] = []
        llm.engine.observer = lambda step: step_sizes.append(step.num_tokens)
        (warm_up,) = llm.generate([prompt], SamplingParams(max_tokens=1, logprobs=TOP_LOGPROBS), use_tqdm=False)
        llm.engine.observer = None
        assert sum(step_sizes) == len(prompt)
        assert warm_up.outputs[0].top_logprobs is not None

        seconds = []
        for _ in range(repeats):
            llm.reset_prefix_cache()
            start = time.perf_counter()
            llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
            seconds.append(time.perf_counter() - start)
        return PrefillRun(
            kv_bytes=sum(
                tensor.nbytes for group in llm.engine.runner.cache.groups for tensor in group.tensors.values()
            ),
            seconds=median(seconds),
            num_steps=len(step_sizes),
            top_logprobs=warm_up.outputs[0].top_logprobs[0],
        )
