"""Responses, streams and errors in OpenAI's shapes."""

import base64
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from ..messages import ChoiceDelta, Failure, TokenLogprob
from .engine_client import ApiError, JobHandle
from .request_bodies import RequestBody

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_MAX_ERROR_LENGTH = 1000  # of an error's message and of its param, since both may quote the request
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def error_json(failure: Failure) -> str:
    """Return a failure as OpenAI's error object."""
    error = {
        "message": failure.message[:_MAX_ERROR_LENGTH],
        "type": _ERROR_TYPES.get(failure.status, "invalid_request_error"),
        "param": None if failure.param is None else failure.param[:_MAX_ERROR_LENGTH],
        "code": failure.code,
    }
    return _to_json({"error": error})


class ResponseWriter:
    """Writes the deltas of one job as a completion or a chat completion, either whole or as a stream."""

    def __init__(self, handle: JobHandle, body: RequestBody) -> None:
        self._handle = handle
        self._body = body
        self._is_chat = handle.job.chat
        self._choices_with_role: set[int] = set()  # only a choice's first chunk names the role
        if self._is_chat:
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            id_prefix = "cmpl"
            object_type = "text_completion"
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self) -> str:
        """Return the JSON of the whole response. The job must have finished."""
        choices = [self._choice(delta) for delta in self._handle.take_deltas()]
        return _to_json(self._common_fields | {"choices": choices, "usage": self._usage()})

    async def stream(self) -> AsyncIterator[str]:
        """Yield server-sent events as the job proceeds. A failure is the last event before [DONE]."""
        try:
            while True:
                # This is read before the yield, during which more deltas may arrive.
                finished = not self._handle.unfinished_choices
                chunks = self._take_chunks(finished)
                if chunks:
                    yield "".join(f"data: {_to_json(chunk)}\n\n" for chunk in chunks)
                if finished:
                    break
                await self._handle.wait_for_event()
        except ApiError as error:
            yield f"data: {error_json(error.failure)}\n\n"
        yield "data: [DONE]\n\n"

    def _take_chunks(self, finished: bool) -> list[dict[str, Any]]:
        """Return a chunk for each choice that has something to show, and at the end one with the usage, if asked."""
        include_usage = self._body.stream_options.include_usage
        common_fields = self._common_fields | {"usage": None} if include_usage else self._common_fields
        chunks: list[dict[str, Any]] = []
        for delta in self._handle.take_deltas():
            if delta.text or delta.logprobs or delta.finish_reason or self._body.return_token_ids:
                chunks.append(common_fields | {"choices": [self._choice(delta)]})
        if finished and include_usage:
            chunks.append(common_fields | {"choices": [], "usage": self._usage()})
        return chunks

    def _choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        """Return a delta as an entry of `choices`."""
        choice: dict[str, Any] = {"index": delta.choice_index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._is_chat:
            message = {} if delta.choice_index in self._choices_with_role else {"role": "assistant"}
            message["content"] = delta.text
            choice["delta" if self._body.stream else "message"] = message
            self._choices_with_role.add(delta.choice_index)
        else:
            choice["text"] = delta.text
        if delta.logprobs is not None:
            format_logprobs = _chat_logprobs if self._is_chat else _completion_logprobs
            choice["logprobs"] = format_logprobs(delta.logprobs)
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.hidden_states is not None:
            choice["hidden_states"] = {
                layer: {"shape": states.shape, "data": base64.b64encode(states.data).decode()}
                for layer, states in delta.hidden_states.items()
            }
        return choice

    def _usage(self) -> dict[str, Any]:
        prompt_tokens = self._handle.prompt_tokens or 0
        completion_tokens = self._handle.completion_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._handle.cached_tokens},
        }


def _completion_logprobs(entries: list[TokenLogprob]) -> dict[str, Any]:
    """Return logprobs as /v1/completions has them: four lists, each with an item for every token."""
    return {
        "tokens": [_token_text(entry.token) for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [_top_logprobs_by_text(entry) for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }


def _top_logprobs_by_text(entry: TokenLogprob) -> dict[str, float | None] | None:
    """Return the alternatives to a token. As at OpenAI, the token itself is always among them."""
    if entry.top is None:
        return None
    return {_token_text(token): logprob for token, logprob in [*entry.top, (entry.token, entry.logprob)]}


def _chat_logprobs(entries: list[TokenLogprob]) -> dict[str, Any]:
    """Return logprobs as /v1/chat/completions has them: an object for every token."""

    def describe(token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": _token_text(token), "logprob": logprob, "bytes": list(token)}

    content = []
    for entry in entries:
        described = describe(entry.token, entry.logprob)
        described["top_logprobs"] = [describe(token, logprob) for token, logprob in entry.top or ()]
        content.append(described)
    return {"content": content}


def _token_text(token: bytes) -> str:
    """Return a token's text, or its escaped bytes if it is only a part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
