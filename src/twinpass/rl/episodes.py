"""What passes from the data to the sampler, and on to the rewards and the update: prompts and their episodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    """One record of the data, ready to be completed."""

    content: str | Messages  # as the reward functions get it
    token_ids: list[int]  # of a conversation, these end with the template's opening of the assistant's turn
    columns: Mapping[str, Any]  # the record's other columns, which the reward functions get by name
    location: str  # the file and the place in it, for an error to name
    template_kwargs: Mapping[str, Any] | None = None  # the record's own, with the schemas of its tools under "tools"


@dataclass(frozen=True)
class Episode:
    """All that follows a prompt in one attempt at it: the model's turns, and between them what its tools returned."""

    content: str | Messages  # as the reward functions get it: text after text, and messages after a conversation
    token_ids: list[int]
    is_sampled: list[bool]  # for each token, whether the model chose it. Only such tokens get a loss.
    logprobs: list[float]  # for each token, the sampler's at the sampling temperature, or 0 if it was not sampled
    is_truncated: bool  # a limit ended it, and not the model
    num_tool_calls: int = 0
    num_tool_failures: int = 0

    def __post_init__(self) -> None:
        assert len(self.token_ids) == len(self.is_sampled) == len(self.logprobs)


@dataclass(frozen=True)
class PromptGroup:
    """A prompt with its episodes, whose rewards are compared with each other."""

    prompt: Prompt
    episodes: list[Episode]
