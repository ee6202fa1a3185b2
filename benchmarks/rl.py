"""The time and the memory of a step of `grpo`: LoRA on Qwen3-4B, with the workload `groups`, in exact mode."""

import random
import string
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import torch
from typer import Option

from twinpass.models.load import ModelLoader
from twinpass.models.tokenizer import load_tokenizer
from twinpass.rl.loop import GRPORun
from twinpass.rl.records import GRPORecord
from twinpass.rl.settings import GRPOSettings
from twinpass.train.data.encoding import byte_tokenizer
from twinpass.train.model_setup import ModelSetup
from twinpass.train.ranks import Ranks

from .models import QWEN3, TEMPERATURE, write_config, write_tokenizer
from .report import MarkdownTable, print_machine, require_gpu
from .timing import print_kernel_shares

SIZE = "4B"
PROMPTS = 32
PROMPT_TOKENS = 256
GENERATIONS = 8
COMPLETION_TOKENS = 512
LORA_RANK = 16


class _EndlessSetup(ModelSetup):
    """A model with no end token, so that every completion has its full length."""

    def end_token_ids(self, has_conversations: bool) -> list[int]:
        return []


def rl(
    steps: Annotated[int, Option(min=1, help="Steps to print. The first also loads kernels.")] = 4,
    layers: Annotated[int | None, Option(min=1, help="Keep only this many layers, for a quick trial.")] = None,
    profile: Annotated[bool, Option(help="Also print the time of one more step by kernel.")] = False,
) -> None:
    """Time steps of GRPO with LoRA on Qwen3-4B: 32 prompts of 256 tokens, and 8 completions of 512 for each."""
    require_gpu()
    print_machine()
    table = MarkdownTable("Step", "Time", "Sampling", "Reward", "Update", "Peak memory", "Gap")
    with groups_run(steps + profile, layers) as run:
        reports = run.steps()
        for _ in range(steps):
            table.add_row(*_cells(next(reports).record))
        if profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                next(reports)
            print()
            print_kernel_shares(trace, max_lines=30)


@contextmanager
def groups_run(steps: int, layers: int | None = None, **options: Any) -> Iterator[GRPORun]:
    """Yield the run that `rl` times. `options` replace its settings."""
    rng = random.Random(0)
    # The made-up tokenizer merges no punctuation, so each of these characters is a token.
    texts = ["".join(rng.choices(string.punctuation, k=PROMPT_TOKENS)) for _ in range(steps * PROMPTS)]
    settings = {
        "reward": mean_token_id,
        "batch_size": PROMPTS,
        "num_generations": GENERATIONS,
        "max_tokens": COMPLETION_TOKENS,
        "temperature": TEMPERATURE,
        "lora_rank": LORA_RANK,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), SIZE, num_hidden_layers=layers or QWEN3[SIZE]["num_hidden_layers"])
        write_tokenizer(folder)
        records = [{"prompt": text} for text in texts]
        with run_on_random_weights(folder, records, steps, setup_class=_EndlessSetup, **settings | options) as run:
            yield run


def mean_token_id(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """Reward a number that differs between any two completions, so that every one gets a backward pass."""
    return [fmean(token_ids) for token_ids in completion_ids]


@contextmanager
def run_on_random_weights(
    folder: Path,
    records: list[dict[str, Any]],
    steps: int,
    *,
    setup_class: type[ModelSetup] = ModelSetup,
    **options: Any,
) -> Iterator[GRPORun]:
    """Yield a run of `grpo`, exact if there is a GPU, on random weights for the config in `folder`.

    It uses that folder's tokenizer, or one of bytes. Its `steps()` neither log nor save.
    """
    exact = torch.cuda.is_available()
    settings = GRPOSettings(folder, records, folder / "run", steps, held_out=0, quiet=True, exact=exact, **options)
    with Ranks.join(settings.device) as ranks, ExitStack() as resources:
        loader = ModelLoader.read(
            folder, device=ranks.device, exact=exact, load_format="dummy", quantization=settings.quantization
        )
        tokenizer = load_tokenizer(folder, loader.config) or byte_tokenizer()
        setup = setup_class(
            loader, tokenizer, tokenizer_is_bundled=False, seq_len=loader.config.max_position_embeddings
        )
        yield GRPORun(settings, ranks, resources, setup)


def _cells(record: GRPORecord) -> list[str]:
    """Check that a step has done all the work, and return its row."""
    assert record.completion_length == COMPLETION_TOKENS
    assert record.trained_share == 1
    assert record.grad_norm > 0
    step_seconds = PROMPTS * GENERATIONS * COMPLETION_TOKENS / record.tokens_per_second
    seconds = (step_seconds, record.sampling_seconds, record.reward_seconds, record.update_seconds)
    times = [f"{part:.2f} s" for part in seconds]
    return [str(record.step), *times, f"{record.peak_memory_gib:.1f} GiB", f"{record.logprob_gap:g}"]
