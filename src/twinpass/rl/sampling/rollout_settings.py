"""How an RL run samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...checks import GREEDY_BELOW, integer, real
from ...engine.sampling.params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """How episodes are sampled. `max_tokens` bounds a whole episode: all its turns, and what its tools return."""

    max_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_tool_calling_iterations: int | None = None  # how many of an episode's turns have their calls answered

    def __post_init__(self) -> None:
        integer("max_tokens", self.max_tokens, 1)
        real("temperature", self.temperature, GREEDY_BELOW, 1e6)
        SamplingParams(top_p=self.top_p, top_k=self.top_k, min_p=self.min_p)  # which checks them
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ValueError(f"chat_template_kwargs must be a dict, not {type(self.chat_template_kwargs).__name__}")
        if self.max_tool_calling_iterations is not None:
            integer("max_tool_calling_iterations", self.max_tool_calling_iterations, 0)
