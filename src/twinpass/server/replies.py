"""Answers and errors in OpenAI's shapes."""

import base64
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from .bodies import Body
from .link import Refusal, Ticket
from .messages import Failure, Piece, Score

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_LONGEST = 1000  # of a message, which may quote the request
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def error(failure: Failure) -> str:
    status, message, param, code = failure
    kind = _KINDS.get(status, "invalid_request_error")
    return _encode(
        {"error": {"message": message[:_LONGEST], "type": kind, "param": param and param[:_LONGEST], "code": code}}
    )


class Reply:
    def __init__(self, ticket: Ticket, body: Body) -> None:
        self._ticket, self._body, self._chat = ticket, body, ticket.job.chat
        self._greeted: set[int] = set()
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" + ".chunk" * body.stream if self._chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self) -> str:
        return _encode(self._head | {"choices": list(map(self._choice, self._ticket.take())), "usage": self._usage()})

    async def events(self) -> AsyncIterator[str]:
        ticket, counted, ids = self._ticket, self._body.stream_options.include_usage, self._body.return_token_ids
        head = self._head | {"usage": None} if counted else self._head
        try:
            while True:
                done = not ticket.unfinished
                pieces = (own for own in ticket.take() if own.text or own.scores or own.finish_reason or ids)
                chunks = [head | {"choices": [self._choice(piece)]} for piece in pieces]
                chunks += [head | {"choices": [], "usage": self._usage()}] if done and counted else []
                if text := "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks):
                    yield text
                if done:
                    break
                await ticket.news()
        except Refusal as refusal:
            yield f"data: {error(refusal.failure)}\n\n"
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": piece.choice, "logprobs": None, "finish_reason": piece.finish_reason}
        if self._chat:
            role = {} if piece.choice in self._greeted else {"role": "assistant"}
            choice["delta" if self._body.stream else "message"] = role | {"content": piece.text}
            self._greeted.add(piece.choice)
        else:
            choice["text"] = piece.text
        if piece.scores is not None:
            choice["logprobs"] = (_chat_logprobs if self._chat else _logprobs)(piece.scores)
        if self._body.return_token_ids:
            choice["token_ids"] = piece.ids
        if piece.hidden is not None:
            choice["hidden_states"] = {
                number: {"shape": shape, "data": base64.b64encode(data).decode()}
                for number, (shape, data) in piece.hidden.items()
            }
        return choice

    def _usage(self) -> dict[str, Any]:
        prompt, completion = self._ticket.prompt_tokens or 0, self._ticket.completion_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return usage | {"prompt_tokens_details": {"cached_tokens": self._ticket.cached_tokens}}


def _logprobs(scores: list[Score]) -> dict[str, Any]:
    """As at OpenAI, the token's own logprob is always among the top ones."""
    tops = [None if own.top is None else [*own.top, (own.token, own.logprob)] for own in scores]
    return {
        "tokens": [_spelled(own.token) for own in scores],
        "token_logprobs": [own.logprob for own in scores],
        "top_logprobs": [top and {_spelled(token): logprob for token, logprob in top} for top in tops],
        "text_offset": [own.offset for own in scores],
    }


def _chat_logprobs(scores: list[Score]) -> dict[str, Any]:
    def entry(token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": _spelled(token), "logprob": logprob, "bytes": list(token)}

    return {"content": [entry(*own[:2]) | {"top_logprobs": [entry(*top) for top in own.top or ()]} for own in scores]}


def _spelled(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
