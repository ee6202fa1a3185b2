"""Samples the episodes of a batch of prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from ..chat import render_prompt, turn_end_token_ids
from ..checks import GREEDY_BELOW, integer, real
from ..engine.outputs import CompletionOutput, RequestOutput
from ..engine.sampling.params import SamplingParams
from .episodes import Episode, Messages, Prompt, PromptGroup


class TokenSampler(Protocol):
    """What rollouts need of a `Policy`."""

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its episode may have together."""

    def generate(self, prompts: list[list[int]], params: list[SamplingParams], /) -> list[RequestOutput]:
        """Continue each list of token ids."""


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
        if self.max_tool_calling_iterations is not None:
            integer("max_tool_calling_iterations", self.max_tool_calling_iterations, 0)


class PromptRenderer:
    """Turns a prompt's content into token ids. It needs no model, so data can be checked before one is loaded."""

    def __init__(
        self, tokenizer: Any, settings: RolloutSettings, tools: Sequence[Callable[..., Any]] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._template_kwargs = settings.chat_template_kwargs
        self._tools = tools

    def __call__(self, content: str | Messages) -> list[int]:
        """Return the tokens of a text, or of a conversation up to the start of the assistant's turn."""
        if isinstance(content, str):
            return self._tokenizer.encode(content, verbose=False)
        text = render_prompt(self._tokenizer, content, tools=self._tools, template_kwargs=self._template_kwargs)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


class Rollouts:
    """Has a policy complete prompts."""

    def __init__(
        self,
        policy: TokenSampler,
        tokenizer: Any,
        settings: RolloutSettings,
        tools: Sequence[Callable[..., Any]] | None = None,
    ) -> None:
        self.render = PromptRenderer(tokenizer, settings, tools)
        self._policy = policy
        self._tokenizer = tokenizer
        self._settings = settings

    def sample(self, prompts: Sequence[Prompt], seeds: Sequence[int], num_generations: int) -> list[PromptGroup]:
        """Return `num_generations` episodes for each prompt. They depend on its seed, and not on the other prompts."""
        params = [self._params(prompt, seed, num_generations) for prompt, seed in zip(prompts, seeds, strict=True)]
        results = self._policy.generate([prompt.token_ids for prompt in prompts], params)
        return [
            PromptGroup(prompt, [self._episode(prompt, output) for output in result.outputs])
            for prompt, result in zip(prompts, results, strict=True)
        ]

    def close(self) -> None:
        """Release what the tools run on."""

    @cached_property
    def _turn_end_ids(self) -> list[int]:
        return turn_end_token_ids(self._tokenizer)

    def _params(self, prompt: Prompt, seed: int, num_generations: int) -> SamplingParams:
        settings = self._settings
        return SamplingParams(
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            min_p=settings.min_p,
            max_tokens=settings.max_tokens,
            n=num_generations,
            seed=seed,
            stop_token_ids=() if isinstance(prompt.content, str) else self._turn_end_ids,
            logprobs=0,
        )

    def _episode(self, prompt: Prompt, output: CompletionOutput) -> Episode:
        assert output.token_logprobs is not None
        is_truncated = output.finish_reason == "length"
        text_ids = output.token_ids if is_truncated else output.token_ids[:-1]
        text = self._tokenizer.decode(text_ids, skip_special_tokens=True)
        return Episode(
            content=text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}],
            token_ids=output.token_ids,
            is_sampled=[True] * len(output.token_ids),
            logprobs=output.token_logprobs,
            is_truncated=is_truncated,
        )
