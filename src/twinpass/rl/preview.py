"""`twinpass rl --dry-run`: the prompts as the model would see them, and the functions that a run would call."""

from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch

from ..train.data.report import counted
from ..train.display import escape, printable
from ..train.model_setup import ModelSetup
from ..train.preview import describe_length, preview_arguments
from .episodes import Prompt
from .settings import GRPOSettings
from .task import Task

_NUM_SHOWN = 3  # prompts


def describe_task(**arguments: Any) -> str:
    """Return the first prompts and a summary, for the arguments of `grpo`. This reads no weights and writes no file."""
    settings = GRPOSettings(**preview_arguments(arguments))
    setup = ModelSetup.from_settings(settings, torch.device("cpu"))
    setup.check_new_adapter(settings)
    with ExitStack() as resources:
        task = Task.read(settings, setup, resources)
        prompts = enumerate(islice(task.data.prompts(), _NUM_SHOWN), 1)
        shown = [_describe_prompt(number, prompt, setup.tokenizer) for number, prompt in prompts]
        weighted = zip(task.rewards.names, task.rewards.weights, strict=True)
        lines = [
            task.data.summary(),
            f"Rewards: {', '.join(f'{name} (weight {weight:g})' for name, weight in weighted)}.",
        ]
        if task.tools:
            lines.append(f"Tools: {', '.join(task.tools)}.")
        if settings.epochs is not None:
            lines.append(describe_length(settings, task.data.count_steps(settings.epochs, settings.batch_size)))
    return "\n\n".join([*shown, escape("\n".join(lines))])


def _describe_prompt(number: int, prompt: Prompt, tokenizer: Any) -> str:
    heading = f"Prompt {number}: {counted(len(prompt.token_ids), 'token')}, from {prompt.location}"
    text = tokenizer.decode(prompt.token_ids, clean_up_tokenization_spaces=False)
    columns = [f"  {name} = {value!r}" for name, value in prompt.columns.items()]
    return "\n".join(map(printable, [heading, f"⟦{text}⟧", *columns]))
