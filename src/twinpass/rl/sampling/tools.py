"""Python functions as a model's tools: their schemas, and running the calls that the model writes."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from ...chat import MEDIA_PART_TYPES, NO_MEDIA
from ..event_loop import run_together
from ..user_functions import USER_EXCEPTIONS, describe_exception, load_object, refuse_joined_names

logger = logging.getLogger(__name__)

_TEXT_KEYS = {"type", "text"}

Tool = Callable[..., Any]
Tools = Tool | str | Sequence[Tool | str] | None  # a string is `module:function`


class ToolCall(NamedTuple):
    """A call that the model wrote."""

    name: str
    arguments: Mapping[str, Any]
    offered: Collection[str]  # the names of the tools that its prompt shows, which alone it may call


class ToolResult(NamedTuple):
    """What the model is told of a call."""

    text: str
    has_failed: bool = False


class Toolbox:
    """The tools of a run, by name. A ValueError names one that cannot be described to a model."""

    def __init__(self, tools: Tools) -> None:
        self.functions: dict[str, Tool] = {}
        self.schemas: list[dict[str, Any]] = []
        self._logged_errors: set[tuple[str, type]] = set()
        for tool in [tools] if isinstance(tools, str) or callable(tools) else tools or ():
            if isinstance(tool, str):
                refuse_joined_names(tool, "--tool")
            function = load_object(tool) if isinstance(tool, str) else tool
            schema = _schema(function)
            name = schema["function"]["name"]
            if name in self.functions:
                raise ValueError(f"two tools are called {name}, and the model calls them by name; rename one")
            self.functions[name] = function
            self.schemas.append(schema)

    def run(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """Return the result of each call, in order. Plain functions run one by one, and then async ones all at once.

        A tool's error is its result, and so is that of an unknown name or of arguments that the function does not take.
        """
        outcomes = [self._call(call) for call in calls]
        pending = [index for index, outcome in enumerate(outcomes) if inspect.isawaitable(outcome)]
        finished = run_together([outcomes[index] for index in pending])
        for index, outcome in zip(pending, finished, strict=True):
            outcomes[index] = outcome
        return [self._result(call, outcome) for call, outcome in zip(calls, outcomes, strict=True)]

    def _call(self, call: ToolCall) -> Any:
        """Return a call's value, its error, or an awaitable of the value."""
        if call.name not in call.offered:
            return ValueError(f"Tool {call.name} not found.")
        try:
            # The rewards get the arguments too, and a tool may change a list among them.
            return self.functions[call.name](**deepcopy(call.arguments))
        except USER_EXCEPTIONS as error:
            return error

    def _result(self, call: ToolCall, outcome: Any) -> ToolResult:
        """Return a tool's value or error as the text that TRL gives to the model."""
        if _has_media(outcome):
            raise ValueError(f"the tool {call.name} returned an image or other media, and {NO_MEDIA}; return text")
        if not isinstance(outcome, BaseException):
            try:
                return ToolResult(_as_text(outcome))
            except USER_EXCEPTIONS as error:  # as for an integer of thousands of digits
                outcome = error
        if call.name in call.offered and (call.name, type(outcome)) not in self._logged_errors:
            # The fault may be the tool's own, and only the model would ever see it.
            self._logged_errors.add((call.name, type(outcome)))
            logger.warning(
                "The tool %s raised %r. The model gets such errors as results, and further ones are only counted.",
                call.name,
                describe_exception(outcome),
            )
        return ToolResult(_as_text({"error": str(outcome) or type(outcome).__name__}), has_failed=True)


def _schema(function: Any) -> dict[str, Any]:
    """Return the JSON schema that transformers makes of a function's signature and docstring."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise ValueError(f"a tool must be a function or a method, or its name as module:function, not {function!r}")
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise ValueError(
            f"the tool {function.__name__} cannot be described to the model: {error}. Give it a type hint for each "
            "argument, and a docstring with a line for each under 'Args:'"
        ) from None


def _has_media(value: Any) -> bool:
    """Return whether a value is a list of content parts, as TRL takes them, with an image or the like among them."""
    return isinstance(value, list) and any(
        isinstance(part, dict) and part.get("type") in MEDIA_PART_TYPES and part["type"] in part for part in value
    )


def _as_text(value: Any) -> str:
    """Return a value as the model reads it, which for a list of text parts is their lines."""
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and part.keys() == _TEXT_KEYS for part in value)
    if is_parts and {str(part["type"]) for part in value} == {"text"}:
        value = "\n".join(str(part["text"]) for part in value)
    return str(value).encode(errors="backslashreplace").decode()  # half a surrogate pair could not be logged
