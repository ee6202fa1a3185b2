"""Samples the episodes of a batch of prompts: a turn of each, then their tools, and so on until all have ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import islice
from typing import Protocol

from ...engine.outputs import CompletionOutput, RequestOutput
from ...engine.sampling.params import SamplingParams
from ..episodes import Episode, Messages, Prompt, PromptGroup
from .conversations import ConversationFormat, PromptRenderer, decode
from .rollout_settings import RolloutSettings
from .tools import ToolCall, ToolResult


class TokenSampler(Protocol):
    """What rollouts need of a `Policy`."""

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its episode may have together."""

    def generate(self, prompts: list[list[int]], params: list[SamplingParams], /) -> list[RequestOutput]:
        """Continue each list of token ids."""


@dataclass
class _Rollout:
    """An episode while it is sampled."""

    prompt: Prompt
    format: ConversationFormat | None  # None if the prompt is a text
    seed: int  # of its later turns
    max_tokens: int
    context_ids: list[int]  # what was last given to the model: the prompt, or results with the opening of a turn
    token_ids: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    waiting_calls: list[ToolCall] = field(default_factory=list)  # of the last turn, if they are to be run
    is_truncated: bool = False
    num_iterations: int = 0  # the turns whose calls were answered
    num_tool_calls: int = 0
    num_tool_failures: int = 0

    @property
    def room(self) -> int:
        """How many more tokens the episode may have."""
        return self.max_tokens - len(self.token_ids)

    def extend(self, token_ids: list[int], logprobs: list[float] | None) -> None:
        """Add sampled tokens with their logprobs, or others without."""
        self.token_ids += token_ids
        self.is_sampled += [logprobs is not None] * len(token_ids)
        self.logprobs += [0.0] * len(token_ids) if logprobs is None else logprobs

    def to_episode(self) -> Episode:
        """Return the finished episode."""
        return Episode(
            content=self.messages[0]["content"] if self.format is None else self.messages,
            token_ids=self.token_ids,
            is_sampled=self.is_sampled,
            logprobs=self.logprobs,
            is_truncated=self.is_truncated,
            num_tool_calls=self.num_tool_calls,
            num_tool_failures=self.num_tool_failures,
        )


class Rollouts:
    """Has a policy complete prompts, and answers its tool calls.

    An episode only ever grows by tokens, so each turn is sampled after the very tokens on which it is trained, and
    finds the turns before it in the prefix cache. `render` is what has tokenised the prompts, and it has the tools.
    """

    def __init__(self, policy: TokenSampler, render: PromptRenderer, settings: RolloutSettings) -> None:
        self._policy = policy
        self._render = render
        self._settings = settings

    def sample(self, prompts: Sequence[Prompt], seeds: Sequence[int], num_generations: int) -> list[PromptGroup]:
        """Return `num_generations` episodes for each prompt. They depend on its seed, and not on the other prompts."""
        if not prompts:
            return []
        groups = [
            [self._start(prompt, _episode_seed(seed, index)) for index in range(num_generations)]
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        # The first turns of a group are one request, so its prompt is computed once.
        params = [self._params(group[0], seed, num_generations) for group, seed in zip(groups, seeds, strict=True)]
        results = self._policy.generate([prompt.token_ids for prompt in prompts], params)
        for group, result in zip(groups, results, strict=True):
            for rollout, output in zip(group, result.outputs, strict=True):
                self._add_turn(rollout, output)

        going_on = [rollout for group in groups for rollout in group]
        while going_on := self._answer_calls(going_on):
            # The noise of a token depends on the seed and its position, so an episode's turns can share a seed.
            params = [self._params(rollout, rollout.seed, num_samples=1) for rollout in going_on]
            results = self._policy.generate(
                [rollout.prompt.token_ids + rollout.token_ids for rollout in going_on], params
            )
            for rollout, result in zip(going_on, results, strict=True):
                self._add_turn(rollout, result.outputs[0])
        return [PromptGroup(group[0].prompt, [rollout.to_episode() for rollout in group]) for group in groups]

    def _start(self, prompt: Prompt, seed: int) -> _Rollout:
        return _Rollout(
            prompt,
            format=None if isinstance(prompt.content, str) else self._render.format_for(prompt.template_kwargs),
            seed=seed,
            max_tokens=min(self._settings.max_tokens, self._policy.max_model_len - len(prompt.token_ids)),
            context_ids=prompt.token_ids,
        )

    def _params(self, rollout: _Rollout, seed: int, num_samples: int) -> SamplingParams:
        if rollout.room < 1:
            raise ValueError(
                f"{rollout.prompt.location}: the prompt has {len(rollout.prompt.token_ids)} tokens, which leaves no "
                f"room for an answer in a context of {self._policy.max_model_len}; shorten it"
            )
        return SamplingParams(
            temperature=self._settings.temperature,
            top_p=self._settings.top_p,
            top_k=self._settings.top_k,
            min_p=self._settings.min_p,
            max_tokens=rollout.room,
            n=num_samples,
            seed=seed,
            stop_token_ids=() if rollout.format is None else rollout.format.stop_token_ids,
            logprobs=0,
        )

    def _add_turn(self, rollout: _Rollout, output: CompletionOutput) -> None:
        """Add a sampled turn to an episode, and note its calls if the limits let the episode go on."""
        assert output.token_logprobs is not None
        rollout.extend(output.token_ids, output.token_logprobs)
        rollout.is_truncated = output.finish_reason == "length"
        text_ids = output.token_ids if rollout.is_truncated else output.token_ids[:-1]
        if rollout.format is None:
            rollout.messages.append({"content": decode(self._render.tokenizer, text_ids, skip_special_tokens=True)})
            return

        message = rollout.format.read_turn(text_ids, after=rollout.context_ids)
        rollout.messages.append(message)
        if "tool_calls" not in message or not rollout.format.tool_names:
            return
        if rollout.room == 0 or rollout.num_iterations == self._settings.max_tool_calling_iterations:
            rollout.is_truncated = True
        if not rollout.is_truncated:
            functions = [call["function"] for call in message["tool_calls"]]
            offered = rollout.format.tool_names
            rollout.waiting_calls = [ToolCall(call["name"], call["arguments"], offered) for call in functions]

    def _answer_calls(self, rollouts: list[_Rollout]) -> list[_Rollout]:
        """Run the waiting calls of all the episodes together, and return the episodes that have another turn."""
        waiting = [rollout for rollout in rollouts if rollout.waiting_calls]
        results = iter(self._render.toolbox.run([call for rollout in waiting for call in rollout.waiting_calls]))
        for rollout in waiting:
            self._add_results(rollout, list(islice(results, len(rollout.waiting_calls))))
            rollout.waiting_calls = []
        return [rollout for rollout in waiting if not rollout.is_truncated]

    def _add_results(self, rollout: _Rollout, results: list[ToolResult]) -> None:
        """Add the results of an episode's waiting calls, or end it without them if they leave no room for a turn."""
        assert rollout.format is not None
        assert not isinstance(rollout.prompt.content, str)
        rollout.num_tool_calls += len(results)
        rollout.num_tool_failures += sum(result.has_failed for result in results)
        texts = [result.text for result in results]
        if sum(map(len, texts)) > rollout.room * self._render.longest_token:  # tokenising it could take gigabytes
            rollout.is_truncated = True
            return
        token_ids = rollout.format.encode_results(
            rollout.prompt.content, rollout.messages, texts, end_token_id=rollout.token_ids[-1]
        )
        if len(token_ids) >= rollout.room:
            rollout.is_truncated = True
            return

        rollout.extend(token_ids, logprobs=None)
        rollout.context_ids = token_ids
        rollout.num_iterations += 1
        for call, text in zip(rollout.waiting_calls, texts, strict=True):
            rollout.messages.append({"role": "tool", "name": call.name, "content": text})


def _episode_seed(prompt_seed: int, index: int) -> int:
    return int.from_bytes(sha256(f"episode {index} of {prompt_seed}".encode()).digest()[:8])
