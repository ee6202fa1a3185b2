"""Runs all of a run's reward functions on a batch, and finds the completion on which one fails."""

import inspect
import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch

from ...checks import real
from ..episodes import PromptGroup
from ..event_loop import run_together
from ..user_functions import USER_EXCEPTIONS, describe_exception, function_name
from .function import PromptedCompletion, RewardError, RewardFunction, RewardLog
from .loading import load_rewards

logger = logging.getLogger(__name__)

_MAX_WEIGHT = 1e6

Item = TypeVar("Item")


@dataclass(frozen=True)
class BatchRewards:
    """The rewards of a batch, with all that the functions have logged."""

    by_function: torch.Tensor  # [prompts, generations, functions], unweighted, and NaN where a function gave None
    metrics: dict[str, float]  # from `log_metric`, the mean for each name
    extra_columns: dict[str, list[Any]]  # from `log_extra`, with a value for each completion


class RewardFunctions:
    """The reward functions of a run, with their weights.

    `reward` is a function, a name as `load_rewards` reads it, or a list of either.
    """

    def __init__(self, reward: Any, weights: Sequence[float] | None = None) -> None:
        loaded = load_rewards(reward)
        if not loaded:
            raise ValueError("give at least one reward")
        functions = [function for function, _ in loaded]
        self.identities = [identity for _, identity in loaded]  # names with options, which a resumed run must repeat
        self.names = _unique_names([function_name(function) for function in functions])
        self.weights = _check_weights(weights, self.names)
        self._functions = [RewardFunction(function, name) for function, name in zip(functions, self.names, strict=True)]
        self._warned_topics: set[str] = set()

    def check_columns(self, column_names: Collection[str]) -> None:
        """Raise `ValueError` if a function needs a column that the data lacks, so that the run need not begin."""
        for function in self._functions:
            function.check_columns(column_names)

    def score(self, groups: Sequence[PromptGroup], *, trainer_state: Any = None) -> BatchRewards:
        """Call each function once on all the completions, or raise `RewardError`.

        The plain functions run in turn on this thread, where they may use signals. Then the async ones run together.
        """
        if not groups:
            return BatchRewards(torch.empty(0, 0, len(self.names)), metrics={}, extra_columns={})
        completions_by_group = [
            [PromptedCompletion(group.prompt, episode) for episode in group.episodes] for group in groups
        ]
        completions = list(chain.from_iterable(completions_by_group))
        logs = [RewardLog() for _ in self._functions]
        results = _call_all(self._functions, completions, trainer_state, logs)

        rewards = []
        for function, result in zip(self._functions, results, strict=True):
            if isinstance(result, BaseException):
                raise _explain_exception(function, result, completions_by_group, trainer_state) from result
            rewards.append(function.read_result(result, completions))
        by_function = torch.tensor(rewards, dtype=torch.float32).T.reshape(len(groups), -1, len(self.names))

        is_unscored = by_function.isnan().all(dim=-1)
        if is_unscored.any():
            completion = completions[int(is_unscored.flatten().nonzero()[0])]
            self._warn_once("unscored", f"Every reward function returned None for {completion.describe()}.")
        return BatchRewards(by_function, _mean_metrics(logs), self._extra_columns(logs, len(completions)))

    def _extra_columns(self, logs: Sequence[RewardLog], num_completions: int) -> dict[str, list[Any]]:
        """Join the functions' extra columns. One whose name is taken gets its function's name before it."""
        columns: dict[str, list[Any]] = {}
        for name, log in zip(self.names, logs, strict=True):
            for column, values in log.extra_columns.items():
                if len(values) == num_completions:
                    columns[f"{name}/{column}" if column in columns else column] = values
                else:
                    self._warn_once(
                        f"{name}/{column}",
                        f"The reward {name} gave log_extra {len(values)} values of {column!r} for {num_completions} "
                        "completions, so they are not shown.",
                    )
        return columns

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            logger.warning("%s Later cases are not reported.", message)


def _unique_names(names: list[str]) -> list[str]:
    """Number the names that come again, as in "length" and "length_2"."""
    unique: list[str] = []
    for name in names:
        candidate = name
        number = 1
        while candidate in unique:
            number += 1
            candidate = f"{name}_{number}"
        unique.append(candidate)
    return unique


def _check_weights(weights: Sequence[float] | None, names: list[str]) -> list[float]:
    if weights is None:
        return [1.0] * len(names)
    if not isinstance(weights, Collection) or isinstance(weights, str | dict) or len(weights) != len(names):
        raise ValueError(f"reward_weights must be a list with a number for each of {', '.join(names)}, not {weights!r}")
    return [
        real(f"the weight of {name}", weight, -_MAX_WEIGHT, _MAX_WEIGHT)
        for name, weight in zip(names, weights, strict=True)
    ]


def _mean_metrics(logs: Sequence[RewardLog]) -> dict[str, float]:
    values_by_name: defaultdict[str, list[float]] = defaultdict(list)
    for log in logs:
        for name, values in log.metrics.items():
            values_by_name[name] += values
    return {name: sum(values) / len(values) for name, values in values_by_name.items() if values}


def _call_all(
    functions: Sequence[RewardFunction],
    completions: Sequence[PromptedCompletion],
    trainer_state: Any,
    logs: Sequence[RewardLog],
) -> list[Any]:
    """Return each function's result, or the exception that it raised."""
    results = []
    for function, log in zip(functions, logs, strict=True):
        try:
            results.append(function.call(completions, trainer_state, log))
        except USER_EXCEPTIONS as error:
            results.append(error)
    awaited = iter(run_together([result for result in results if inspect.isawaitable(result)]))
    return [next(awaited) if inspect.isawaitable(result) else result for result in results]


def _explain_exception(
    function: RewardFunction,
    error: BaseException,
    completions_by_group: list[list[PromptedCompletion]],
    trainer_state: Any,
) -> RewardError:
    """Call a function again on ever smaller parts of the batch, to name the completion on which it raises.

    Whole groups are tried first, since a function may compare the completions of a prompt with each other.
    """

    def fails_alike(completions: Sequence[PromptedCompletion]) -> bool:
        (result,) = _call_all([function], completions, trainer_state, [RewardLog()])
        return type(result) is type(error) and _raising_line(result) == _raising_line(error)

    groups = _narrow(completions_by_group, lambda part: fails_alike(list(chain.from_iterable(part))))
    completions = _narrow(groups[0], fails_alike) if len(groups) == 1 else list(chain.from_iterable(groups))
    failure = f"the reward {function.name} raised {describe_exception(error)}"
    if len(completions) == 1:
        return RewardError(
            f"{failure}; it does so on {completions[0].describe()}{_hint_at_form(error, completions[0])}"
        )
    return RewardError(
        f"{failure}; it did so on {len(completions)} completions, and on neither half of them when called again. "
        f"The first is that of {completions[0].describe()}"
    )


def _hint_at_form(error: BaseException, completion: PromptedCompletion) -> str:
    """Return advice if a function seems to be written for conversations and has met text, or the reverse."""
    if not isinstance(error, TypeError | AttributeError):
        return ""
    is_text = isinstance(completion.episode.content, str)
    if is_text and "string indices" in str(error):
        return ". A prompt that is a string has a string as its completion; --column user=prompt makes both messages"
    if not is_text and "'list'" in str(error):
        return ". A conversation's completion is a list of messages, whose text is completion[-1]['content']"
    return ""


def _narrow(items: Sequence[Item], fails: Callable[[Sequence[Item]], bool]) -> Sequence[Item]:
    """Halve items that fail together, for as long as one of the halves fails alone."""
    while len(items) > 1:
        middle = len(items) // 2
        failing_half = next(filter(fails, (items[:middle], items[middle:])), None)
        if failing_half is None:
            break
        items = failing_half
    return items


def _raising_line(error: BaseException) -> list[tuple[str, int]]:
    """Return the file and the line at which an exception was raised, as a list of one."""
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)][-1:]
