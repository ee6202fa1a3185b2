"""The bodies that clients may send, and how each becomes a `Job`.

The types and the server's limits are checked here. `SamplingParams` checks the ranges of its numbers later, in the
engine process.
"""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator

from ...chat import MAX_MESSAGES
from ...engine.sampling.params import SamplingParams
from ..messages import MAX_SALT_LENGTH, MAX_STOP_LENGTH, MAX_STOPS, MAX_TEMPLATE_KWARGS, Failure, Job, ServerSettings
from .chat_messages import Message
from .engine_client import ApiError
from .strict_json import StrictModel, is_unset, parse_object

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
    "use_beam_search": [False],
    "length_penalty": [1],
    "priority": [0],
}
# The parameters that shape vLLM's processed logprobs and never ours, with the values at which they do nothing.
_PROCESSING_DEFAULTS = {
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}

TopLogprobCount = Annotated[int, Field(ge=0)]
_IntegerList = Annotated[list[int], Field(max_length=1024, fail_fast=True)]
_StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class StreamOptions(StrictModel):
    """OpenAI's `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's extension: each chunk has its choice's usage so far
    include_obfuscation: bool = False  # accepted, and has no effect


class RequestBody(StrictModel):
    """The parameters that all routes which generate share."""

    neutral_values: ClassVar[dict[str, list[Any]]] = _NEUTRAL_VALUES
    logprobs_param: ClassVar[str] = "logprobs"  # the one that gives `sampled_logprobs`

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    n: int = Field(1, ge=1)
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
    stop_token_ids: _IntegerList = Field([])
    hidden_states: _IntegerList = Field([])
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: TopLogprobCount | None = None
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, raw_body: bytes, settings: ServerSettings) -> Self:
        """Return the checked body, or raise an `ApiError` that names the first parameter at fault."""
        params = cls._flatten(parse_object(raw_body), settings)
        supported = {}
        for name, value in params.items():
            if name in cls.model_fields:
                supported[name] = value
            elif not cls._asks_for_nothing(name, params):
                message = f"{name} is not supported; leave it out"
                raise ApiError(Failure(400, message, param=name, code="unsupported_parameter"))
        body = cls.check(supported)
        body._check_limits(settings)
        return body

    @classmethod
    def _flatten(cls, entries: dict[str, Any], settings: ServerSettings) -> dict[str, Any]:
        """Return the parameters in a body's JSON under the names of this class's fields."""
        return entries

    @classmethod
    def _asks_for_nothing(cls, name: str, params: dict[str, Any]) -> bool:
        """Return whether the answer would be the same if the unsupported parameter `name` were supported."""
        value = params[name]
        if name in _IGNORED_PARAMS or is_unset(value):
            return True
        if name == "best_of":
            return value == (params.get("n") or 1)
        if name == "logit_bias":
            return isinstance(value, dict) and all(bias == 0 for bias in value.values())
        return value in cls.neutral_values.get(name, ())

    @property
    def num_prompts(self) -> int:
        """The number of prompts, which is known before any of them is checked."""
        return 1

    @property
    def sampled_logprobs(self) -> int | None:
        """The number of alternatives to each sampled token, or None if the request asks for no logprobs of those."""
        raise NotImplementedError

    def to_job(self) -> Job:
        """Return the job for the engine, or raise `ApiError` if the parameters do not go together."""
        raise NotImplementedError

    def _check_limits(self, settings: ServerSettings) -> None:
        """Refuse what the server's options rule out."""
        if self.num_prompts * self.n > settings.max_choices:
            message = f"{self.num_prompts} prompts times n={self.n} exceed {settings.max_choices} choices"
            raise ApiError(Failure(400, message, param="n"))
        counts = {self.logprobs_param: self.sampled_logprobs, "prompt_logprobs": self.prompt_logprobs}
        for name, count in counts.items():
            if count is not None and count > settings.max_logprobs:
                message = f"{name} is {count}, and the limit is {settings.max_logprobs}; --max-logprobs raises it"
                raise ApiError(Failure(400, message, param=name))
        if settings.processed_logprobs and self.sampled_logprobs is not None:
            for name, defaults in _PROCESSING_DEFAULTS.items():
                if getattr(self, name) not in defaults:
                    message = (
                        f"{name} never affects logprobs here, as --logprobs-mode processed_logprobs would have it; "
                        "leave it out, or serve with --logprobs-mode tempered for logprobs after the temperature alone"
                    )
                    raise ApiError(Failure(400, message, param=name, code="unsupported_parameter"))

    def _make_job(self, prompts: list[Any], **overrides: Any) -> Job:
        """Return a job that completes the prompts as they are. `overrides` are arguments of `SamplingParams`."""
        return Job(
            self.model,
            prompts,
            self._sampling_arguments() | overrides,
            chat=False,
            echo=False,
            template_kwargs={},
            returns_prompt_ids=self.return_token_ids,
            returns_prompt_logprobs=self.prompt_logprobs is not None,
            cache_salt=self.cache_salt,
        )

    def _sampling_arguments(self) -> dict[str, Any]:
        """Return the arguments of `SamplingParams`, most of which have our fields' names."""
        arguments = self.model_dump(include=_SAMPLING_FIELDS)
        arguments["logprobs"] = self.sampled_logprobs
        arguments["stop"] = [stop_string for stop_string in self.stop if stop_string]
        if self.top_p == 0:  # the smallest nucleus is the likeliest token alone
            arguments |= {"top_p": 1.0, "top_k": 1}
        return arguments


class CompletionBody(RequestBody):
    """The body of POST /v1/completions."""

    neutral_values = _NEUTRAL_VALUES | {"add_special_tokens": [True]}

    prompt: Any  # a string, a list of token ids, or a list of those
    max_tokens: int = Field(16, ge=0)
    logprobs: TopLogprobCount | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        """The prompts as a list, even if there is one."""
        is_batch = isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list)
        return self.prompt if is_batch else [self.prompt]

    @property
    def num_prompts(self) -> int:
        return len(self.prompts)

    @property
    def sampled_logprobs(self) -> int | None:
        return self.logprobs

    def to_job(self) -> Job:
        if not all(_is_prompt(prompt) for prompt in self.prompts):
            message = "prompt must be a string, a list of token ids or a list of those"
            raise ApiError(Failure(400, message, param="prompt"))
        prompt_logprobs = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            if prompt_logprobs not in (None, self.logprobs):
                message = "with echo, logprobs scores the prompt too, so prompt_logprobs must equal it or be left out"
                raise ApiError(Failure(400, message, param="prompt_logprobs"))
            prompt_logprobs = self.logprobs
        return self._make_job(self.prompts, prompt_logprobs=prompt_logprobs)._replace(echo=self.echo)


class ChatBody(RequestBody):
    """The body of POST /v1/chat/completions."""

    neutral_values = _NEUTRAL_VALUES | {
        "add_generation_prompt": [True],
        "continue_final_message": [False],
        "add_special_tokens": [False],
        "echo": [False],
    }
    logprobs_param = "top_logprobs"

    messages: list[Message] = Field(fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)  # OpenAI's newer name for `max_tokens`
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    chat_template_kwargs: dict[str, bool | int | float | str] = Field({})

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

    @property
    def sampled_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def to_job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(Failure(400, "top_logprobs needs logprobs to be true", param="top_logprobs"))
        token_limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(token_limits) > 1:
            raise ApiError(Failure(400, "max_tokens and max_completion_tokens differ; give one", param="max_tokens"))
        conversation = [message.for_template() for message in self.messages]
        job = self._make_job([conversation], max_tokens=self.max_tokens or self.max_completion_tokens)
        return job._replace(chat=True, template_kwargs=self.chat_template_kwargs)


def _check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"there are {count:,} {things}, and the limit is {limit:,}")


def _is_prompt(value: Any) -> bool:
    """Return whether a value is a string or a list of token ids. JSON's true and false are not token ids."""
    if isinstance(value, list):
        return set(map(type, value)) <= {int}
    return isinstance(value, str)
