"""The bodies that clients may send, and how each becomes a `Job`.

The types and the server's limits are checked here. `SamplingParams` checks the ranges of its numbers later, in the
engine process.
"""

import json
from dataclasses import fields
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ...chat import MAX_MESSAGES, MEDIA_PART_TYPES, NO_MEDIA
from ...engine.sampling.params import SamplingParams
from ..messages import (
    MAX_CHOICES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TEMPLATE_KWARGS,
    MAX_TOP_LOGPROBS,
    Failure,
    Job,
)
from .engine_client import ApiError

# These parameters of OpenAI's have no bearing on the answer.
_IGNORED_PARAMS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",  # a guess at the answer, which may only make it come sooner
}
# These are not supported, but are accepted with the listed values, which ask for nothing.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "suffix": [""],
    "modalities": [["text"]],
    "tools": [[]],
    "functions": [[]],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "verbosity": ["medium"],
    # The rest are the defaults of vLLM's extensions, which its clients often send.
    "min_tokens": [0],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "return_tokens_as_token_ids": [False],
    "use_beam_search": [False],
    "length_penalty": [1],
    "priority": [0],
}
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}

_TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_IntegerList = Annotated[list[int], Field(max_length=1024, fail_fast=True)]
_StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


def _is_unset(value: Any) -> bool:
    """Return whether a value is null or an empty list, which clients send for what they leave unsaid."""
    return value in (None, [])


class _StrictModel(BaseModel):
    """A JSON object that takes no unknown key and converts no types."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_values(cls, entries: Any) -> Any:
        """Drop unset values, and all unknown keys but the first, since pydantic would describe each of a million."""
        if not isinstance(entries, dict):
            return entries
        names = cls.model_fields
        known = {key: entries[key] for key in names if not _is_unset(entries.get(key))}
        unknown = ((key, value) for key, value in entries.items() if key not in names and not _is_unset(value))
        return known | dict(islice(unknown, 1))


class StreamOptions(_StrictModel):
    """OpenAI's `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's extension: each chunk has its choice's usage so far
    include_obfuscation: bool = False  # accepted, and has no effect


class CalledFunction(_StrictModel):
    """The function of a tool call."""

    name: str
    arguments: str = ""  # a JSON object, as text


class ToolCall(_StrictModel):
    """A call that the assistant made in an earlier turn."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)  # its place in the list, which a call joined from a stream keeps


class Message(_StrictModel):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_assistant_content(cls, message: Any) -> Any:
        """An assistant's content may be null or absent. A refusal is what the assistant said, so it is the content."""
        if not isinstance(message, dict) or message.get("role") != "assistant":
            return message
        message = dict(message)
        if _is_unset(message.get("content")):
            message["content"] = ""
        if message["content"] == "" and isinstance(message.get("refusal"), str):
            message["content"] = message.pop("refusal")
        return message

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        """Turn a list of text and refusal parts into one string, and refuse parts of any other type."""
        if not isinstance(content, list):
            return content
        for part in content:
            part_type = part.get("type") if isinstance(part, dict) else None
            if part_type in MEDIA_PART_TYPES:
                raise ValueError(f"a part has the type {part_type!r}, and {NO_MEDIA}, so give text parts")
            # Each of the two types keeps its string under the type's name.
            if part_type not in ("text", "refusal") or not isinstance(part.get(part_type), str):
                raise ValueError(f"parts must have the type 'text' and a string 'text'; one has the type {part_type!r}")
        return "\n".join(part[part["type"]] for part in content)

    def for_template(self) -> dict[str, Any]:
        """Return the message as a chat template takes it. Templates know "developer" by its older name, "system"."""
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        return message


class RequestBody(_StrictModel):
    """The parameters that completions and chat completions share."""

    neutral_values: ClassVar[dict[str, list[Any]]] = _NEUTRAL_VALUES

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = 1.0
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: list[_StopString] = Field([], max_length=MAX_STOPS, fail_fast=True)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # The rest are extensions of OpenAI's API.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    stop_token_ids: _IntegerList = []
    hidden_states: _IntegerList = []
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, raw_body: bytes) -> Self:
        """Return the checked body, or raise an `ApiError` that names the first parameter at fault."""
        try:
            params = json.loads(raw_body)
        except (ValueError, RecursionError) as error:
            raise ApiError(Failure(400, f"the body is not JSON: {error}")) from None
        if not isinstance(params, dict):
            raise ApiError(Failure(400, "the body must be a JSON object"))
        supported = {}
        for name, value in params.items():
            if name in cls.model_fields:
                supported[name] = value
            elif not cls._asks_for_nothing(name, params):
                message = f"{name} is not supported; leave it out"
                raise ApiError(Failure(400, message, param=name, code="unsupported_parameter"))
        try:
            return cls.model_validate(supported)
        except ValidationError as error:
            raise ApiError(_validation_failure(error)) from None

    @classmethod
    def _asks_for_nothing(cls, name: str, params: dict[str, Any]) -> bool:
        """Return whether the answer would be the same if the unsupported parameter `name` were supported."""
        value = params[name]
        if name in _IGNORED_PARAMS or _is_unset(value):
            return True
        if name == "best_of":
            return value == (params.get("n") or 1)
        if name == "logit_bias":
            return isinstance(value, dict) and all(bias == 0 for bias in value.values())
        return value in cls.neutral_values.get(name, ())

    def to_job(self) -> Job:
        """Return the job for the engine, or raise `ApiError` if the parameters do not go together."""
        raise NotImplementedError

    def _sampling_arguments(self, **overrides: Any) -> dict[str, Any]:
        """Return the arguments of `SamplingParams`, most of which have our fields' names, with `overrides` applied."""
        arguments = self.model_dump(include=_SAMPLING_FIELDS)
        arguments["stop"] = [stop_string for stop_string in self.stop if stop_string]
        if self.top_p == 0:  # the smallest nucleus is the likeliest token alone
            arguments |= {"top_p": 1.0, "top_k": 1}
        return arguments | overrides


class CompletionBody(RequestBody):
    """The body of POST /v1/completions."""

    neutral_values = _NEUTRAL_VALUES | {"add_special_tokens": [True]}

    prompt: Any  # a string, a list of token ids, or a list of those
    max_tokens: int = Field(16, ge=0)
    logprobs: _TopLogprobCount | None = None
    echo: bool = False

    def to_job(self) -> Job:
        is_batch = isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list)
        prompts: list[Any] = list(self.prompt) if is_batch else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            message = f"{len(prompts)} prompts times n={self.n} exceed {MAX_CHOICES} choices"
            raise ApiError(Failure(400, message, param="n"))
        if not all(_is_prompt(prompt) for prompt in prompts):
            message = "prompt must be a string, a list of token ids or a list of those"
            raise ApiError(Failure(400, message, param="prompt"))
        params = self._sampling_arguments(prompt_logprobs=self.logprobs if self.echo else None)
        return Job(self.model, prompts, params, chat=False, echo=self.echo, template_kwargs={})


class ChatBody(RequestBody):
    """The body of POST /v1/chat/completions."""

    neutral_values = _NEUTRAL_VALUES | {
        "add_generation_prompt": [True],
        "continue_final_message": [False],
        "add_special_tokens": [False],
        "echo": [False],
    }

    messages: list[Message] = Field(fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)  # OpenAI's newer name for `max_tokens`
    logprobs: bool = False
    top_logprobs: _TopLogprobCount = 0
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    # These two count entries before pydantic validates any of them.

    @field_validator("messages", mode="before")
    @classmethod
    def _count_messages(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            _check_count(len(messages), MAX_MESSAGES, "messages")
            call_lists = (message.get("tool_calls") for message in messages if isinstance(message, dict))
            num_calls = sum(len(calls) for calls in call_lists if isinstance(calls, list))
            _check_count(num_calls, MAX_MESSAGES, "tool calls")  # since a message answers each
        return messages

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _count_template_kwargs(cls, variables: Any) -> Any:
        if isinstance(variables, dict):
            _check_count(len(variables), MAX_TEMPLATE_KWARGS, "variables")
        return variables

    def to_job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(Failure(400, "top_logprobs needs logprobs to be true", param="top_logprobs"))
        token_limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(token_limits) > 1:
            raise ApiError(Failure(400, "max_tokens and max_completion_tokens differ; give one", param="max_tokens"))
        conversation = [message.for_template() for message in self.messages]
        params = self._sampling_arguments(
            max_tokens=self.max_tokens or self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return Job(self.model, [conversation], params, chat=True, echo=False, template_kwargs=self.chat_template_kwargs)


def _check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"there are {count:,} {things}, and the limit is {limit:,}")


def _validation_failure(error: ValidationError) -> Failure:
    """Describe the first of pydantic's complaints. A nested parameter is named by its path, as in messages.0.role."""
    complaint = error.errors(include_input=False)[0]
    param = ".".join(map(str, complaint["loc"]))
    if complaint["type"] == "extra_forbidden":
        return Failure(400, f"{param} is not supported", param=param, code="unsupported_parameter")
    cause = complaint["msg"].removeprefix("Value error, ")
    return Failure(400, f"{param}: {cause}", param=param)


def _is_prompt(value: Any) -> bool:
    """Return whether a value is a string or a list of token ids. JSON's true and false are not token ids."""
    if isinstance(value, list):
        return set(map(type, value)) <= {int}
    return isinstance(value, str)
