"""What a request asks for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...checks import GREEDY_BELOW, integer, real

MAX_LOGPROBS = 1024
MAX_SAMPLES = 16384


@dataclass(kw_only=True)
class SamplingParams:
    """How to sample and what to return. Penalties apply first, then temperature, top-k, top-p and min-p.

    Logprobs are taken before all of these, unless the engine's `logprobs_mode` adds the temperature. `logprobs=0` asks
    for that of each sampled token, and `logprobs=k` adds the k likeliest ids. `prompt_logprobs` does so for the prompt.
    `hidden_states` are layer numbers as transformers counts them: 0 is the embeddings, -1 is after the final norm.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int | None = 256
    n: int = 1
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    hidden_states: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.temperature = real("temperature", self.temperature, 0, 1e6)
        self.top_k = integer("top_k", self.top_k, -1)
        self.top_p = real("top_p", self.top_p, 0, 1, above=True)
        self.min_p = real("min_p", self.min_p, 0, 1)
        self.n = integer("n", self.n, 1, MAX_SAMPLES)
        self.repetition_penalty = real("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        self.presence_penalty = real("presence_penalty", self.presence_penalty, -1e6, 1e6)
        self.frequency_penalty = real("frequency_penalty", self.frequency_penalty, -1e6, 1e6)
        if self.max_tokens is not None:
            self.max_tokens = integer("max_tokens", self.max_tokens, 1)
        if self.seed is not None:
            self.seed = integer("seed", self.seed)
        if self.logprobs is not None:
            self.logprobs = integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)
        if self.ignore_eos not in (True, False):
            raise ValueError(f"ignore_eos must be True or False, not {self.ignore_eos!r}")
        self.stop = _as_tuple(self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must be non-empty strings, not {self.stop!r}")
        self.stop_token_ids = tuple(
            integer("stop_token_ids", token_id, 0) for token_id in _as_tuple(self.stop_token_ids)
        )
        self.hidden_states = tuple(integer("hidden_states", layer) for layer in _as_tuple(self.hidden_states))

    @property
    def greedy(self) -> bool:
        """Whether the likeliest token is always taken."""
        return self.temperature < GREEDY_BELOW

    @property
    def filtered(self) -> bool:
        """Whether top-k, top-p or min-p has an effect."""
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalties(self) -> tuple[float, float, float]:
        """The repetition, presence and frequency penalties, in the order that `ops.penalize` takes them."""
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @property
    def penalized(self) -> bool:
        """Whether any penalty has an effect."""
        return self.penalties != (1, 0, 0)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """Return None, one value or several as a tuple. A string is one value."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
