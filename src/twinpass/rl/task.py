"""What a run of `grpo` is to learn: its prompts, its rewards and its tools, read and checked before any weight is."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ..models.config import context_length
from ..train.model_setup import ModelSetup
from .data.prompts import PromptData
from .rewards import RewardFunctions
from .sampling.conversations import PromptRenderer
from .settings import GRPOSettings


@dataclass(frozen=True)
class Task:
    """The prompts, with the functions that score their completions and those that the model may call."""

    data: PromptData
    rewards: RewardFunctions
    render: PromptRenderer

    @classmethod
    def read(cls, settings: GRPOSettings, setup: ModelSetup, resources: ExitStack) -> "Task":
        """Import the functions and read the prompts, which stay open until `resources` is closed."""
        rewards = RewardFunctions(settings.reward, settings.reward_weights)
        render = PromptRenderer(setup.tokenizer, settings, settings.tools)
        config = setup.loader.config
        seq_len = settings.seq_len or context_length(config)
        if settings.max_tokens >= seq_len:
            limit = f"seq_len={seq_len}" if settings.seq_len else f"the model's context of {seq_len}"
            raise ValueError(f"max_tokens={settings.max_tokens} leaves no room for a prompt in {limit}; lower it")
        data = PromptData(
            settings,
            setup.tokenizer,
            render,
            max_prompt_tokens=seq_len - settings.max_tokens,
            vocab_size=config.vocab_size,
        )
        resources.callback(data.close)
        rewards.check_columns(data.column_names)
        return cls(data, rewards, render)

    @property
    def tools(self) -> dict[str, Callable[..., Any]]:
        """The functions that the model may call, by the names by which it calls them."""
        return self.render.toolbox.functions

    def fixed_on_resume(self) -> dict[str, Any]:
        """Return what a resumed run must repeat. A function's code is not among it, so that it can be mended."""
        return {"reward": self.rewards.identities, "reward_weights": self.rewards.weights, "tools": list(self.tools)}
