"""What snapshots of recurrent state cost where no prompt is shared, and what they save where one is."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated

from typer import Option

from twinpass import LLM, SamplingParams

from .models import Workload, draw_requests, many_requests, write_config
from .report import MarkdownTable, print_machine, require_gpu

MODEL = "Qwen3.5-9B"
FIRST_TOKEN_PROMPTS = (128, 300, 1000, 4000)


def snapshots(repeats: Annotated[int, Option(min=1, help="Runs behind each median.")] = 3) -> None:
    """Time Qwen3.5-9B with its prefix cache and without."""
    require_gpu()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        compare(write_config(Path(scratch), MODEL), workloads(), repeats)


def workloads() -> dict[str, Workload]:
    """Return the workloads by name. Only the last has prompts that begin alike."""
    named = {f"first token of {tokens:,}": draw_requests(1, tokens, 1) for tokens in FIRST_TOKEN_PROMPTS}
    named["many"] = many_requests()
    system_prompt, *_ = draw_requests(1, 2000, 1).prompts
    questions = draw_requests(64, (20, 100), 32)
    prompts = [system_prompt + question for question in questions.prompts]
    return named | {"64 questions after 2,000 shared tokens": questions._replace(prompts=prompts)}


def compare(folder: Path, named_workloads: dict[str, Workload], repeats: int) -> None:
    """Print the time of each workload from an empty prefix cache, beside that of an engine without one."""
    seconds = {}
    for caching in (False, True):
        options = {"max_model_len": 4096, "enable_prefix_caching": caching}
        with LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options) as llm:
            for name, workload in named_workloads.items():
                seconds_of(llm, workload._replace(output_lengths=[1] * len(workload.prompts)))  # captures its graphs
                seconds[name, caching] = median(seconds_of(llm, workload) for _ in range(repeats))
    table = MarkdownTable("Workload", "With snapshots", "Without a prefix cache", "Ratio")
    for name in named_workloads:
        cached, uncached = seconds[name, True], seconds[name, False]
        table.add_row(name, f"{1e3 * cached:,.1f} ms", f"{1e3 * uncached:,.1f} ms", f"{cached / uncached:.3f}")


def seconds_of(llm: LLM, workload: Workload) -> float:
    """Return the time of one `generate` call, from an empty prefix cache."""
    params = [SamplingParams(**options) for options in workload.sampling_options()]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    llm.generate(workload.prompts, params, use_tqdm=False)
    return time.perf_counter() - start
