"""Responses, streams and errors in OpenAI's shapes."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, ClassVar

from ..messages import ChoiceDelta, Failure
from .engine_client import ApiError, JobHandle
from .json_pieces import BLOCK_SIZE, in_blocks, json_pieces, to_json
from .logprob_shapes import chat_logprobs, completion_logprobs, prompt_logprobs
from .request_bodies import RequestBody

JSON_TYPE = "application/json"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
    507: "server_error",
}
_MAX_ERROR_LENGTH = 1000  # of an error's message and of its param, since both may quote the request


def error_json(failure: Failure) -> str:
    """Return a failure as OpenAI's error object."""
    error = {
        "message": failure.message[:_MAX_ERROR_LENGTH],
        "type": _ERROR_TYPES.get(failure.status, "invalid_request_error"),
        "param": None if failure.param is None else failure.param[:_MAX_ERROR_LENGTH],
        "code": failure.code,
    }
    return to_json({"error": error})


async def paced(blocks: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the blocks, and let the event loop serve other clients after each full one."""
    for block in blocks:
        yield block
        if len(block) == BLOCK_SIZE:
            await asyncio.sleep(0)


class ResponseWriter:
    """Writes the deltas of one job, either whole or as a stream. Each route's subclass gives them its shape.

    With `shows_versions`, each choice says which versions of the weights made it.
    """

    has_prompt_in_choices: ClassVar[bool] = False

    def __init__(self, handle: JobHandle, body: RequestBody, *, shows_versions: bool) -> None:
        self._handle = handle
        self._body = body
        self._shows_versions = shows_versions
        self._streamed_tokens: Counter[int] = Counter()  # by the index of the choice
        self._begun_choices: set[int] = set()  # the indices of those that have been written, in part or whole
        self._common_fields = self._identity() | {"created": int(time.time()), "model": body.model}

    def whole(self) -> Iterator[bytes]:
        """Return the JSON of the whole response, in blocks that are encoded on demand. The job must have finished."""
        response = self._response(self._handle.take_deltas()) | {"usage": self._total_usage()}
        return in_blocks(json_pieces(response))

    async def stream(self) -> AsyncIterator[bytes]:
        """Yield server-sent events as the job proceeds. A failure is the last event before [DONE]."""
        try:
            while True:
                # This is read before the yield, during which more deltas may arrive.
                finished = not self._handle.unfinished_choices
                async for block in paced(in_blocks(self._events(self._handle.take_deltas(), finished))):
                    yield block
                if finished:
                    break
                await self._handle.wait_for_event()
        except ApiError as error:
            yield f"data: {error_json(error.failure)}\n\n".encode()
        yield b"data: [DONE]\n\n"

    def _events(self, deltas: list[ChoiceDelta], finished: bool) -> Iterator[str]:
        """Yield, in pieces, an event for each choice that has something to show, and at the end one with the usage."""
        options = self._body.stream_options
        for delta in deltas:
            self._streamed_tokens[delta.choice_index] += len(delta.token_ids)
            has_lazy_part = delta.logprobs is not None or delta.prompt_logprobs or delta.hidden_states
            if not (delta.text or delta.finish_reason or has_lazy_part or self._shows_token_ids):
                continue
            chunk = self._response([delta])
            if options.continuous_usage_stats:
                chunk["usage"] = self._choice_usage(delta.choice_index)
            elif options.include_usage:
                chunk["usage"] = None
            if not has_lazy_part:  # the usual chunk
                yield f"data: {to_json(chunk)}\n\n"
            else:
                yield "data: "
                yield from json_pieces(chunk)
                yield "\n\n"
        if finished and options.include_usage:
            chunk = self._common_fields | {"choices": [], "usage": self._total_usage()}
            yield f"data: {to_json(chunk)}\n\n"

    @property
    def _shows_token_ids(self) -> bool:
        return self._body.return_token_ids

    def _identity(self) -> dict[str, Any]:
        """Return the fields that name the response, which all chunks of a stream repeat."""
        raise NotImplementedError

    def _content(self, delta: ChoiceDelta, is_first: bool) -> dict[str, Any]:
        """Return the fields of a choice that depend on the route. `is_first` says whether the delta begins it."""
        raise NotImplementedError

    def _response(self, deltas: list[ChoiceDelta]) -> dict[str, Any]:
        """Return a response or a chunk with these deltas, in the form that `json_pieces` takes."""
        # A route with one prompt describes it once, beside the choices.
        has_prompt = not self.has_prompt_in_choices and not self._begun_choices
        prompt_fields = self._prompt_fields(deltas[0]) if has_prompt else {}
        return self._common_fields | {"choices": [self._choice(delta) for delta in deltas]} | prompt_fields

    def _choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        """Return a delta as an entry of `choices`."""
        is_first = delta.choice_index not in self._begun_choices
        self._begun_choices.add(delta.choice_index)
        choice: dict[str, Any] = {"index": delta.choice_index, "logprobs": None, "finish_reason": delta.finish_reason}
        choice |= self._content(delta, is_first)
        if self._shows_token_ids:
            choice["token_ids"] = tuple(delta.token_ids)  # which `json_pieces` encodes at once
        if is_first and self.has_prompt_in_choices:
            choice |= self._prompt_fields(delta)
        if delta.hidden_states is not None:
            choice["hidden_states"] = {
                layer: {"shape": states.shape, "data": states.data} for layer, states in delta.hidden_states.items()
            }
        if delta.weight_versions is not None and self._shows_versions:
            choice["weight_versions"] = [span._asdict() for span in delta.weight_versions]
        return choice

    def _prompt_fields(self, first_delta: ChoiceDelta) -> dict[str, Any]:
        """Return what the request has asked to know of a choice's prompt."""
        fields: dict[str, Any] = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = tuple(self._handle.prompt_token_ids[first_delta.choice_index // self._body.n])
        if first_delta.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(first_delta.prompt_logprobs)
        return fields

    def _total_usage(self) -> dict[str, Any]:
        """Return the usage of the whole request, in which each prompt counts once."""
        usage = _usage(sum(self._handle.prompt_lengths), self._handle.completion_tokens)
        return usage | {"prompt_tokens_details": {"cached_tokens": self._handle.cached_tokens}}

    def _choice_usage(self, choice_index: int) -> dict[str, Any]:
        """Return one choice's usage so far, as vLLM counts it: its prompt, and its tokens that have been streamed."""
        prompt_tokens = self._handle.prompt_lengths[choice_index // self._body.n]
        return _usage(prompt_tokens, self._streamed_tokens[choice_index])


class CompletionWriter(ResponseWriter):
    """Writes the answer of /v1/completions."""

    has_prompt_in_choices = True

    def _identity(self) -> dict[str, Any]:
        return {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}

    def _content(self, delta: ChoiceDelta, is_first: bool) -> dict[str, Any]:
        content: dict[str, Any] = {"text": delta.text}
        if delta.logprobs is not None:
            content["logprobs"] = completion_logprobs(delta.logprobs, as_ids=self._body.return_tokens_as_token_ids)
        return content


class ChatWriter(ResponseWriter):
    """Writes the answer of /v1/chat/completions."""

    def _identity(self) -> dict[str, Any]:
        object_type = "chat.completion.chunk" if self._body.stream else "chat.completion"
        return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": object_type}

    def _content(self, delta: ChoiceDelta, is_first: bool) -> dict[str, Any]:
        message = {"role": "assistant"} if is_first else {}
        message["content"] = delta.text
        content: dict[str, Any] = {"delta" if self._body.stream else "message": message}
        if delta.logprobs is not None:
            content["logprobs"] = chat_logprobs(delta.logprobs, as_ids=self._body.return_tokens_as_token_ids)
        return content


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
