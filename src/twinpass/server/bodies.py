"""The requests that clients may send. `SamplingParams` checks the ranges of the numbers that it takes."""

import json
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..engine.sampling.params import SamplingParams
from .link import Refusal
from .messages import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS, MAX_TOP_LOGPROBS, Failure, Job

# These have no bearing on the answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# These are taken only with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **{"logit_bias": ({},), "suffix": ("",), "best_of": (1,), "modalities": (["text"],)},
    **{"tools": ([],), "functions": ([],), "response_format": ({"type": "text"},)},
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
}
_SAMPLING = {own.name for own in fields(SamplingParams)}
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Integers = Annotated[list[int], Field(max_length=1024, fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """Clients send null or an empty list for what they leave unsaid."""
        return {key: own for key, own in given.items() if own not in (None, [])} if isinstance(given, dict) else given


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                kind = part.get("type") if isinstance(part, dict) else None
                raise ValueError(f"parts must have the type 'text' and a string 'text'; one has the type {kind!r}")
        return "\n".join(part["text"] for part in content)


class Body(_Strict):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: list[_Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # Extensions.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    stop_token_ids: _Integers = []
    hidden_states: _Integers = []
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            given = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise Refusal(Failure(400, f"the body is not JSON: {error}")) from None
        if not isinstance(given, dict):
            raise Refusal(Failure(400, "the body must be a JSON object"))
        neutral = _NEUTRAL | {"best_of": (given.get("n") or 1,)}
        given = {key: own for key, own in given.items() if key not in _IGNORED and own not in neutral.get(key, ())}
        for key in (key for key, own in given.items() if key not in cls.model_fields and own not in (None, [])):
            raise Refusal(Failure(400, f"{key} is not supported; leave it out", key, "unsupported_parameter"))
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                raise Refusal(Failure(400, f"{param} is not supported", param, "unsupported_parameter")) from None
            raise Refusal(Failure(400, f"{param}: {cause}", param)) from None

    def job(self) -> Job:
        raise NotImplementedError

    def _params(self, **more: Any) -> dict[str, Any]:
        return self.model_dump(include=_SAMPLING) | more


class Completion(Body):
    prompt: Any
    max_tokens: int = Field(16, ge=0)
    logprobs: _Top | None = None
    echo: bool = False

    def job(self) -> Job:
        several = isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list)
        prompts: list[Any] = list(self.prompt) if several else [self.prompt]
        if not all(isinstance(own, str) or (isinstance(own, list) and set(map(type, own)) <= {int}) for own in prompts):
            raise Refusal(Failure(400, "prompt must be a string, a list of token ids or a list of those", "prompt"))
        if len(prompts) * self.n > MAX_CHOICES:
            raise Refusal(Failure(400, f"{len(prompts)} prompts times n={self.n} exceed {MAX_CHOICES} choices", "n"))
        if not self.max_tokens and not self.echo:
            raise Refusal(Failure(400, "max_tokens must be at least 1 without echo", "max_tokens"))
        params = self._params(prompt_logprobs=self.logprobs if self.echo else None)
        return Job(self.model, prompts, params, False, self.echo, {})


class Chat(Body):
    messages: list[Message] = Field(fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Top = 0
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(Failure(400, "top_logprobs needs logprobs to be true", "top_logprobs"))
        if len(lengths := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal(Failure(400, "max_tokens and max_completion_tokens differ; give one", "max_tokens"))
        messages = [own.model_dump(exclude_none=True) for own in self.messages]
        messages = [own | {"role": "system"} if own["role"] == "developer" else own for own in messages]
        params = self._params(
            max_tokens=next(iter(lengths), None), logprobs=self.top_logprobs if self.logprobs else None
        )
        return Job(self.model, [messages], params, True, False, self.chat_template_kwargs)
