"""Responses, streams and errors in OpenAI's shapes."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from operator import attrgetter
from typing import Any

from ..messages import ChoiceDelta, Failure, TokenLogprob
from .engine_client import ApiError, JobHandle
from .json_pieces import BLOCK_SIZE, LazyList, in_blocks, json_pieces, to_json
from .request_bodies import RequestBody

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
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
    """Writes the deltas of one job as a completion or a chat completion, either whole or as a stream."""

    def __init__(self, handle: JobHandle, body: RequestBody) -> None:
        self._handle = handle
        self._body = body
        self._is_chat = handle.job.chat
        self._choices_with_role: set[int] = set()  # only a choice's first chunk names the role
        self._streamed_tokens: Counter[int] = Counter()  # by the index of the choice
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

    def whole(self) -> Iterator[bytes]:
        """Return the JSON of the whole response, in blocks that are encoded on demand. The job must have finished."""
        choices = [self._choice(delta) for delta in self._handle.take_deltas()]
        return in_blocks(json_pieces(self._common_fields | {"choices": choices, "usage": self._total_usage()}))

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
            if not (delta.text or delta.logprobs or delta.finish_reason or self._body.return_token_ids):
                continue
            chunk = self._common_fields | {"choices": [self._choice(delta)]}
            if options.continuous_usage_stats:
                chunk["usage"] = self._choice_usage(delta.choice_index)
            elif options.include_usage:
                chunk["usage"] = None
            if delta.logprobs is None and delta.hidden_states is None:  # the usual chunk, which has no lazy part
                yield f"data: {to_json(chunk)}\n\n"
            else:
                yield "data: "
                yield from json_pieces(chunk)
                yield "\n\n"
        if finished and options.include_usage:
            chunk = self._common_fields | {"choices": [], "usage": self._total_usage()}
            yield f"data: {to_json(chunk)}\n\n"

    def _choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        """Return a delta as an entry of `choices`, in the form that `json_pieces` takes."""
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
            choice["token_ids"] = tuple(delta.token_ids)  # which `json_pieces` encodes at once
        if delta.hidden_states is not None:
            choice["hidden_states"] = {
                layer: {"shape": states.shape, "data": states.data} for layer, states in delta.hidden_states.items()
            }
        return choice

    def _total_usage(self) -> dict[str, Any]:
        """Return the usage of the whole request, in which each prompt counts once."""
        usage = _usage(sum(self._handle.prompt_lengths), self._handle.completion_tokens)
        return usage | {"prompt_tokens_details": {"cached_tokens": self._handle.cached_tokens}}

    def _choice_usage(self, choice_index: int) -> dict[str, Any]:
        """Return one choice's usage so far, as vLLM counts it: its prompt, and its tokens that have been streamed."""
        prompt_tokens = self._handle.prompt_lengths[choice_index // self._body.n]
        return _usage(prompt_tokens, self._streamed_tokens[choice_index])


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _completion_logprobs(entries: list[TokenLogprob]) -> dict[str, Any]:
    """Return logprobs as /v1/completions has them: four lists, each with an item for every token."""
    return {
        "tokens": LazyList(lambda entry: _token_text(entry.token), entries),
        "token_logprobs": LazyList(attrgetter("logprob"), entries),
        "top_logprobs": LazyList(_top_logprobs_by_text, entries),
        "text_offset": LazyList(attrgetter("offset"), entries),
    }


def _top_logprobs_by_text(entry: TokenLogprob) -> dict[str, float | None] | None:
    """Return the alternatives to a token. As at OpenAI, the token itself is always among them.

    Where several have one text, it is the key of the token itself or else of the likeliest. The rest go by their ids.
    """
    if entry.top is None:
        return None
    chosen_text = _token_text(entry.token)
    logprobs: dict[str, float | None] = {}
    for token_id, token, logprob in entry.top:
        key = _token_text(token)
        if token_id != entry.token_id and (key == chosen_text or key in logprobs):
            key = f"token_id:{token_id}"
        logprobs[key] = logprob
    logprobs[chosen_text] = entry.logprob
    return logprobs


def _chat_logprobs(entries: list[TokenLogprob]) -> dict[str, Any]:
    """Return logprobs as /v1/chat/completions has them: an object for every token."""

    def describe(token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": _token_text(token), "logprob": logprob, "bytes": list(token)}

    def describe_with_alternatives(entry: TokenLogprob) -> dict[str, Any]:
        alternatives = [describe(token, logprob) for _, token, logprob in entry.top or ()]
        return describe(entry.token, entry.logprob) | {"top_logprobs": alternatives}

    return {"content": LazyList(describe_with_alternatives, entries)}


def _token_text(token: bytes) -> str:
    """Return a token's text, or its escaped bytes if it is only a part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
