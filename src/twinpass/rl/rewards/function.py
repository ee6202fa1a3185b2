"""One reward function: the arguments that it gets, and the checks of what it returns."""

import copy
import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..episodes import Episode, Prompt
from ..user_functions import UserFunctionError

logger = logging.getLogger(__name__)

BATCH_ARGUMENTS = ("prompts", "completions", "completion_ids")
# No column is passed under these names. A method has "self" already.
RESERVED_ARGUMENTS = (*BATCH_ARGUMENTS, "trainer_state", "log_metric", "log_extra", "self")
MAX_REWARD = 1e15  # the squares in a standard deviation must fit in float32
_MAX_QUOTED_CHARACTERS = 300  # of a prompt or a completion, in an error
_MIN_SIMILARITY = 0.8  # of two spellings of one name. By difflib's default, "solution" is like "question".
_ANSWER_NAMES = ("answer", "solution", "ground_truth", "reference", "target", "label")


class RewardError(UserFunctionError):
    """A reward function has raised an exception, which is then the `__cause__`, or has returned no rewards."""


class PromptedCompletion(NamedTuple):
    """One completion with its prompt."""

    prompt: Prompt
    episode: Episode

    def describe(self) -> str:
        """Return the prompt's place in the data, the prompt and the completion, on one line."""
        prompt = _quote(self.prompt.content)
        return f"{self.prompt.location}, with the prompt {prompt} and the completion {_quote(self.episode.content)}"


@dataclass
class RewardLog:
    """What one call of a function reports beside its rewards, through the callbacks that it is given."""

    metrics: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extra_columns: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        """Report a number. Those of one name are averaged over the step."""
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Report a value for each completion, to be shown beside it."""
        self.extra_columns[str(column)].extend(values.tolist() if hasattr(values, "tolist") else values)


class RewardFunction:
    """A user's function under a name that is unique in the run."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name = name
        self._function = function
        self._bound_names = _bound_names(function)
        parameters = parameters_of(function).values()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [
            parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        self._parameter_names = {parameter.name for parameter in named}
        self._required_names = [parameter.name for parameter in named if parameter.default is parameter.empty]

    def check_columns(self, column_names: Collection[str]) -> None:
        """Raise `ValueError` if the function needs an argument that neither the run nor the data has."""
        for name in self._required_names:
            if name not in RESERVED_ARGUMENTS and name not in column_names:
                raise ValueError(self._explain_missing(name, column_names))
        for name in sorted(self._bound_names.intersection(column_names)):
            logger.warning("The reward %s keeps its own %s, and does not get the column of that name.", self.name, name)

    def call(self, completions: Sequence[PromptedCompletion], trainer_state: Any, log: RewardLog) -> Any:
        """Call the function on copies, so that it can spoil nothing. The result may be an awaitable."""
        lists: dict[str, list[Any]] = {
            "prompts": [completion.prompt.content for completion in completions],
            "completions": [completion.episode.content for completion in completions],
        }
        for name in dict.fromkeys(name for completion in completions for name in completion.prompt.columns):
            if name not in RESERVED_ARGUMENTS:
                lists[name] = [completion.prompt.columns.get(name) for completion in completions]
        arguments = {name: _copy_containers(values) for name, values in lists.items() if self._takes(name)}
        others = {
            "completion_ids": [list(completion.episode.token_ids) for completion in completions],
            "trainer_state": copy.deepcopy(trainer_state),
            "log_metric": log.log_metric,
            "log_extra": log.log_extra,
        }
        arguments |= {name: value for name, value in others.items() if self._takes(name)}
        result = self._function(**arguments)
        # A generator's code has not run yet, and its exceptions belong to this call.
        return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result

    def read_result(self, result: Any, completions: Sequence[PromptedCompletion]) -> list[float]:
        """Return a number for each completion, which is NaN where the function gave None, or raise `RewardError`."""
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
            returned = "None" if values is None else f"the {type(values).__name__} {values!r:.60}"
            raise RewardError(
                f"the reward {self.name} returned {returned}, and must return a list with a number or None for each "
                f"completion; the first of the {len(completions)} is that of {completions[0].describe()}"
            )
        values = list(values)
        if len(values) != len(completions):
            raise RewardError(
                f"the reward {self.name} returned a list of {len(values)} for {len(completions)} completions, and must "
                f"return a number or None for each; the first is that of {completions[0].describe()}"
            )
        return [self._read_value(value, completion) for value, completion in zip(values, completions, strict=True)]

    def _read_value(self, value: Any, completion: PromptedCompletion) -> float:
        if hasattr(value, "tolist"):  # a scalar of NumPy's or a tensor
            value = value.tolist()
        if isinstance(value, list) and len(value) == 1:  # a row of a classifier's [completions, 1]
            value = value[0]
        if value is None:
            return math.nan
        if isinstance(value, Decimal):
            value = float(value)
        if not isinstance(value, Real):
            problem = f"the {type(value).__name__} {value!r:.60}, which is not a number,"
        elif value != value:
            problem = "NaN, and not a number or None,"
        elif not -MAX_REWARD <= value <= MAX_REWARD:  # type: ignore[operator]
            problem = f"{Decimal(value if isinstance(value, int) else float(value)):.3g}, beyond ±{MAX_REWARD:g},"
        else:
            return float(value)
        raise RewardError(f"the reward {self.name} returned {problem} for {completion.describe()}")

    def _takes(self, name: str) -> bool:
        return (self._takes_all or name in self._parameter_names) and name not in self._bound_names

    def _explain_missing(self, name: str, column_names: Collection[str]) -> str:
        need = f"the reward {self.name} needs the argument {name!r}"
        if not self._takes_all and not self._parameter_names.intersection(BATCH_ARGUMENTS):
            return (
                f"{need}. A reward is called on a whole batch, as in def reward(prompts, completions, **columns), and "
                f"returns a list. If {self.name} makes a reward, give its arguments, as in {self.name}({name}=...)"
            )
        if f"{name}s" in BATCH_ARGUMENTS:
            return f"{need}; it is called {name}s, and is a list with an item for each completion"
        if name == "environments":
            return f"{need}, and twinpass has no environments; give their methods as tools"
        return (
            f"{need}, and the data has no such column; it has {', '.join(column_names) or 'only prompts'}. To pass "
            f"another in its place, give --column {name}={_likely_column(name, column_names)}"
        )


def _likely_column(name: str, column_names: Collection[str]) -> str:
    """Return the column that is another spelling or a synonym of an argument's name, or else a placeholder."""
    by_spelling = {column.casefold(): column for column in column_names}
    matches = get_close_matches(name.casefold(), by_spelling, n=1, cutoff=_MIN_SIMILARITY)
    if name.casefold() in _ANSWER_NAMES:
        matches += [synonym for synonym in _ANSWER_NAMES if synonym in by_spelling]
    return by_spelling[matches[0]] if matches else "COLUMN"


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """Return a function's parameters. Those of a decorator's wrapper count, since it may supply others itself."""
    try:
        return inspect.signature(function, follow_wrapped=False).parameters
    except (TypeError, ValueError):  # a compiled function need not tell them
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def _bound_names(function: Any) -> set[str]:
    """Return the parameters to which a `partial` has given values."""
    if not isinstance(function, partial):
        return set()
    filled = list(parameters_of(function.func).values())[: len(function.args)]
    positional_names = [parameter.name for parameter in filled if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    return {*function.keywords, *positional_names}


def _copy_containers(value: Any) -> Any:
    """Copy lists, dicts and the like at every depth. Other objects, such as a client, may not bear copying."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy_containers, value))
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return copy.deepcopy(value) if isinstance(value, list | dict | set | bytearray | np.ndarray) else value


def _quote(content: Any) -> str:
    """Return a text or messages as a literal, with the middle of a long one left out."""
    text = repr(content)
    half = _MAX_QUOTED_CHARACTERS // 2
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:half]} … {text[-half:]}"
