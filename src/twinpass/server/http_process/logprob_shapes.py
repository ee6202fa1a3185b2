"""Logprobs in the JSON of each route. All of them are lazy, for `json_pieces` to encode."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from ..messages import PromptLogprobs, TokenLogprob
from .json_pieces import LazyList

_TokenNamer = Callable[[int, bytes], str]  # is given a token's id and its bytes


def completion_logprobs(entries: list[TokenLogprob], *, as_ids: bool) -> dict[str, Any]:
    """Return logprobs as /v1/completions has them: four lists, each with an item for every token."""
    name = _name_by_id if as_ids else _name_by_text
    return {
        "tokens": LazyList(lambda entry: name(entry.token_id, entry.token), entries),
        "token_logprobs": LazyList(attrgetter("logprob"), entries),
        "top_logprobs": LazyList(lambda entry: _top_logprobs_by_name(entry, name), entries),
        "text_offset": LazyList(attrgetter("offset"), entries),
    }


def chat_logprobs(entries: list[TokenLogprob], *, as_ids: bool) -> dict[str, Any]:
    """Return logprobs as /v1/chat/completions has them: an object for every token."""
    name = _name_by_id if as_ids else _name_by_text

    def describe(token_id: int, token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": name(token_id, token), "logprob": logprob, "bytes": list(token)}

    def describe_with_alternatives(entry: TokenLogprob) -> dict[str, Any]:
        alternatives = [describe(*alternative) for alternative in entry.top or ()]
        return describe(entry.token_id, entry.token, entry.logprob) | {"top_logprobs": alternatives}

    return {"content": LazyList(describe_with_alternatives, entries)}


def token_logprobs(entries: list[TokenLogprob]) -> dict[str, Any]:
    """Return logprobs as /inference/v1/generate has them, where the sampled token leads its own alternatives.

    Clients of vLLM before 0.32 read a token's id from `token`, and later ones from `token_id`, so both are there.
    """

    def describe(token_id: int, logprob: float | None) -> dict[str, Any]:
        return {"token": _name_by_id(token_id), "token_id": token_id, "logprob": logprob}

    def describe_with_alternatives(entry: TokenLogprob) -> dict[str, Any]:
        sampled = describe(entry.token_id, entry.logprob)
        others = [describe(token_id, logprob) for token_id, _, logprob in entry.top or () if token_id != entry.token_id]
        return sampled | {"top_logprobs": [sampled, *others]}

    return {"content": LazyList(describe_with_alternatives, entries)}


def prompt_logprobs(prompt: PromptLogprobs) -> LazyList:
    """Return vLLM's `prompt_logprobs`: null for the first token, and for each other one, it and its rivals by id."""

    def describe(token: bytes, logprob: float | None, rank: int) -> dict[str, Any]:
        return {"logprob": logprob, "rank": rank, "decoded_token": _token_text(token)}

    def describe_position(position: int) -> dict[int, Any] | None:
        entry = prompt.entries[position]
        if entry.top is None:
            return None
        # A token that only ties with the last alternative comes after it, so that no two have one rank.
        rank = max(prompt.ranks[position - 1], len(entry.top) + 1)
        by_id = {entry.token_id: describe(entry.token, entry.logprob, rank)}
        for rank, (token_id, token, logprob) in enumerate(entry.top, start=1):
            by_id[token_id] = describe(token, logprob, rank)
        return by_id

    return LazyList(describe_position, range(len(prompt.entries)))


def _top_logprobs_by_name(entry: TokenLogprob, name: _TokenNamer) -> dict[str, float | None] | None:
    """Return the alternatives to a token. As at OpenAI, the token itself is always among them.

    Where several have one text, it is the key of the token itself or else of the likeliest. The rest go by their ids.
    """
    if entry.top is None:
        return None
    chosen_key = name(entry.token_id, entry.token)
    logprobs: dict[str, float | None] = {}
    for token_id, token, logprob in entry.top:
        key = name(token_id, token)
        if token_id != entry.token_id and (key == chosen_key or key in logprobs):
            key = _name_by_id(token_id)
        logprobs[key] = logprob
    logprobs[chosen_key] = entry.logprob
    return logprobs


def _name_by_id(token_id: int, _token: bytes = b"") -> str:
    return f"token_id:{token_id}"


def _name_by_text(_token_id: int, token: bytes) -> str:
    return _token_text(token)


def _token_text(token: bytes) -> str:
    """Return a token's text, or its escaped bytes if it is only a part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
