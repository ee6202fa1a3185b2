"""What a step of `grpo` measures: the rewards of all ranks' episodes, the step's record, and the episodes to show."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..train.display import shorten
from .episodes import Episode, Messages, PromptGroup

_MAX_SHOWN_CHARACTERS = 8000  # of a prompt or a completion


@dataclass(frozen=True, kw_only=True)
class GRPORecord:
    """The metrics of one step, over all processes. A mean of rewards leaves out each None, and is NaN if all are."""

    step: int  # from 1
    reward: float  # the mean of the completions' weighted sums, before the step
    reward_std: float  # their standard deviation
    rewards: dict[str, float]  # the mean of each function, without its weight
    no_signal_share: float  # of the groups, those in which no completion has an advantage
    completion_length: float  # the mean number of sampled tokens
    truncated_share: float  # of the completions, those that a limit ended
    trained_share: float  # of the completions, those that had a backward pass
    loss: float
    grad_norm: float  # before clipping
    lr: float
    entropy: float  # in nats, for each sampled token
    clipped_share: float  # of the tokens
    kl: float | None  # from the reference, if the loss has such a term
    logprob_gap: float  # the largest difference between the sampler's logprob of a token and the trainer's
    sampling_seconds: float
    reward_seconds: float
    update_seconds: float
    tokens_per_second: float  # sampled tokens, over the time of the whole step
    peak_memory_gib: float | None = None  # on the fullest GPU, with the KV pool
    tool_calls: float | None = None  # the mean for an episode, if there are tools
    tool_failure_share: float | None = None  # of the calls, if there were any
    held_out_reward: float | None = None  # after the step, if it was evaluated
    held_out_rewards: dict[str, float] = field(default_factory=dict)  # the mean of each function
    user_metrics: dict[str, float] = field(default_factory=dict)  # what the rewards gave to `log_metric`

    def metrics(self) -> dict[str, float]:
        """Return the record's finite numbers by their names in the log."""
        return as_metrics({name: value for name, value in asdict(self).items() if name != "step"})


def as_metrics(record_fields: dict[str, Any]) -> dict[str, float]:
    """Return the finite numbers among fields of a record, where a dict's entries are named as in "rewards/NAME"."""
    flat: dict[str, Any] = {}
    for name, value in record_fields.items():
        if isinstance(value, dict):
            flat |= {f"{name}/{key}": entry for key, entry in value.items()}
        else:
            flat[name] = value
    return {name: value for name, value in flat.items() if value is not None and math.isfinite(value)}


class EpisodeCounts(NamedTuple):
    """What is logged of an episode apart from its rewards."""

    num_sampled_tokens: int
    is_truncated: bool
    num_tool_calls: int
    num_tool_failures: int

    @classmethod
    def of(cls, episode: Episode) -> "EpisodeCounts":
        """Count an episode's tokens and calls."""
        return cls(sum(episode.is_sampled), episode.is_truncated, episode.num_tool_calls, episode.num_tool_failures)


@dataclass(frozen=True)
class BatchOutcomes:
    """The rewards and the counts of some prompts' episodes. The ranks exchange these, and keep the tokens."""

    by_function: Tensor  # [prompts, generations, functions], with NaN where a function gave None
    episodes: list[EpisodeCounts]
    user_metrics: list[tuple[str, float]]  # a name comes once for each rank that logged it

    @classmethod
    def concatenate(cls, parts: Sequence["BatchOutcomes"]) -> "BatchOutcomes":
        """Join the outcomes of several ranks or batches, in their order."""
        return cls(
            torch.cat([part.by_function for part in parts]),
            list(chain.from_iterable(part.episodes for part in parts)),
            list(chain.from_iterable(part.user_metrics for part in parts)),
        )

    @property
    def num_sampled_tokens(self) -> int:
        """How many tokens the model chose in all."""
        return sum(episode.num_sampled_tokens for episode in self.episodes)

    def function_means(self, names: Sequence[str]) -> dict[str, float]:
        """Return the mean of each reward function, by its name."""
        return dict(zip(names, self.by_function.double().nanmean(dim=(0, 1)).tolist(), strict=True))

    def episode_metrics(self, has_tools: bool) -> dict[str, Any]:
        """Return the fields of a record that do not depend on the rewards' weights."""
        num_calls = sum(episode.num_tool_calls for episode in self.episodes)
        num_failures = sum(episode.num_tool_failures for episode in self.episodes)
        values_by_name: dict[str, list[float]] = {}
        for name, value in self.user_metrics:
            values_by_name.setdefault(name, []).append(value)
        return {
            "completion_length": self.num_sampled_tokens / len(self.episodes),
            "truncated_share": fmean(episode.is_truncated for episode in self.episodes),
            "tool_calls": num_calls / len(self.episodes) if has_tools else None,
            "tool_failure_share": num_failures / num_calls if num_calls else None,
            "user_metrics": {name: fmean(values) for name, values in values_by_name.items()},
        }


def standard_deviation(rewards: Tensor) -> float:
    """Return the standard deviation of the rewards that are not NaN, or NaN if there are fewer than two."""
    given = rewards[~rewards.isnan()]
    return float(given.std()) if len(given) > 1 else math.nan


def describe_completions(group: PromptGroup, columns: dict[str, list[Any]], num_shown: int) -> str:
    """Return a prompt and its first completions as plain text. Each column has a value for each completion."""
    sections = [f"=== Prompt, from {group.prompt.location}\n{_shortened(_as_text(group.prompt.content))}"]
    for index, episode in enumerate(group.episodes[:num_shown]):
        facts = [f"{name} {_as_cell(values[index])}" for name, values in columns.items()]
        if episode.is_truncated:
            facts.append("truncated")
        sections.append(f"=== Completion {index + 1}: {', '.join(facts)}\n{_shortened(_as_text(episode.content))}")
    return "\n\n".join(sections)


def _as_cell(value: Any) -> str:
    if isinstance(value, float):
        return "None" if math.isnan(value) else f"{value:.4g}"
    return _shortened(str(value))


def _as_text(content: str | Messages) -> str:
    return content if isinstance(content, str) else "\n".join(chain.from_iterable(map(_message_lines, content)))


def _message_lines(message: dict[str, Any]) -> Iterable[str]:
    """Yield a line for each part of a message, such as its reasoning, its content and its tool calls."""
    for name, part in message.items():
        if name != "role" and (part or name == "content"):
            label = message["role"] if name == "content" else f"{message['role']} {name}"
            yield f"[{label}] {part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str)}"


def _shortened(text: str) -> str:
    return shorten(text, _MAX_SHOWN_CHARACTERS)
