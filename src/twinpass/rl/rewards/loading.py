"""From what the user gives as a reward, a function or its name, to functions."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import torch

from ..user_functions import (
    USER_EXCEPTIONS,
    UserFunctionError,
    describe_exception,
    function_name,
    load_object,
    refuse_joined_names,
)
from .function import BATCH_ARGUMENTS, parameters_of
from .shipped import SHIPPED_REWARDS

_FORMS = f"module:function, path/file.py:function, or one of {', '.join(SHIPPED_REWARDS)}"
_NO_MODELS = "a reward model is not loaded by name or given as it is; call it from a function, as docs/rewards.md shows"
# A name is followed by nothing, by arguments in brackets, or by "=" and one argument. A path may hold both signs.
_NAME_AND_ARGUMENTS = re.compile(r"(\w+|.*?:\s*[\w.]+)\s*(\(.*\)\s*|=.*|)", re.DOTALL)


class LoadedReward(NamedTuple):
    """A reward function, and a text that tells whether a resumed run has the same one."""

    function: Callable[..., Any]
    identity: str


def load_rewards(reward: Any) -> list[LoadedReward]:
    """Return the functions that a function, a name, or a list of either stands for. A name may be that of a list."""
    found, options = _load_named(reward) if isinstance(reward, str) else (reward, "")
    if isinstance(found, list | tuple):
        return [loaded for item in found for loaded in load_rewards(item)]
    if isinstance(found, torch.nn.Module):
        raise ValueError(f"the reward {function_name(found)} is a model, and {_NO_MODELS}")
    if inspect.isclass(found):
        raise ValueError(f"the reward {found.__name__} is a class; give an object of it, as in {found.__name__}()")
    if not callable(found):
        subject = f"the reward {reward}" if isinstance(reward, str) else "a reward"
        raise ValueError(f"{subject} must be a function, not the {type(found).__name__} {found!r:.60}")
    if isinstance(found, partial):
        options = _describe_options(found.args, found.keywords)
    return [LoadedReward(found, function_name(found) + options)]


def _describe_options(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    """Return the numbers and patterns among a reward's options, in brackets.

    The run's folder stores this, so strings are left out: they may be keys, or addresses that change.
    """
    prefixed_values = [("", value) for value in arguments] + [(f"{name}=", keywords[name]) for name in sorted(keywords)]
    options = []
    for prefix, value in prefixed_values:
        if isinstance(value, re.Pattern):
            options.append(f"{prefix}{value.pattern!r}")
        elif isinstance(value, int | float):
            options.append(f"{prefix}{value}")
    return f"({', '.join(options)})" if options else ""


def _load_named(text: str) -> tuple[Any, str]:
    """Return the object that a name and its arguments stand for, and a description of those arguments."""
    refuse_joined_names(text, "--reward")
    match = _NAME_AND_ARGUMENTS.fullmatch(text.lstrip())
    if match is None or not (":" in match[1] or match[1] in SHIPPED_REWARDS):
        raise _unknown_reward(text)
    name, argument_text = match.groups()
    found = SHIPPED_REWARDS.get(name) or load_object(name)
    if not argument_text:
        return found, ""

    arguments, keywords = _parse_arguments(argument_text, text)
    options = _describe_options(arguments, keywords)
    parameters = parameters_of(inspect.unwrap(found))
    if parameters.keys() & set(BATCH_ARGUMENTS):  # it is the reward itself, and does not make one
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if arguments:
            raise ValueError(f"{text}: give a reward's options by name, as in {name}(option=1)")
        for keyword in keywords:
            if keyword not in parameters and (name in SHIPPED_REWARDS or not takes_all):
                raise ValueError(f"{text}: {name} has no option {keyword!r}")
        return partial(found, **keywords), options
    try:
        return found(*arguments, **keywords), options
    except USER_EXCEPTIONS as error:
        if name in SHIPPED_REWARDS:
            raise ValueError(f"{text}: {error}") from None
        raise UserFunctionError(f"{text} raised {describe_exception(error)}") from error


def _parse_arguments(argument_text: str, text: str) -> tuple[list[Any], dict[str, Any]]:
    """Read "=TEXT" as one string, just as it is, and "(...)" as Python's literals. Nothing in it is run."""
    if argument_text.startswith("="):
        return [argument_text[1:]], {}
    try:
        call = ast.parse(f"function{argument_text}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError("it is not one call")
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise ValueError(
            f"{text}: the arguments must be Python's literals, such as (64, 'text', strict=True)"
        ) from None
    return arguments, keywords


def _unknown_reward(text: str) -> ValueError:
    message = f"the reward {text!r} names no function; write {_FORMS}"
    if text.endswith(".py"):
        return ValueError(f"the reward {text!r} names a file; add the function, as in {text}:my_reward")
    if "/" in text and ":" not in text:
        return ValueError(f"{message}. If it names a model: {_NO_MODELS}")
    matches = get_close_matches(re.split(r"[(=]", text)[0], SHIPPED_REWARDS, n=1)
    return ValueError(message + "".join(f"; did you mean {match}?" for match in matches))
