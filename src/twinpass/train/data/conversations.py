"""The ways in which datasets spell a conversation and its tools, brought into the one that `twinpass.chat` takes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...chat import STANDARD_ROLES, normalise_messages
from .files import RawRecord, parse_json
from .report import UNKNOWN_ROLE, DataReport

SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
    "system": "system",
}
_LOSS_FLAGS = ("loss", "train", "training")  # false keeps a message out of the loss


class Conversation(NamedTuple):
    """Messages in the form that chat templates read, with all else that the template is given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    template_kwargs: dict[str, Any] | None


def parse_cell(value: Any, name: str) -> Any:
    """Return a list or an object that may be held as a string of JSON, as it must be in a table's cell."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise ValueError(
            f"{name!r} must be a list or an object, or its JSON, and this string is not JSON ({error}); "
            "write it with json.dumps"
        ) from None


def to_message_list(value: Any, name: str, record: RawRecord, report: DataReport) -> list[Any]:
    """Return a field's messages, unchecked, and without the nulls that Arrow has added to tool calls."""
    messages = parse_cell(value, name)
    if not isinstance(messages, list | tuple):
        raise ValueError(f"{name!r} must be a list of objects with a 'role' and a 'content'")
    if not record.from_arrow or isinstance(value, str):
        return list(messages)
    cleaned = [
        {**message, "tool_calls": _without_nulls(message["tool_calls"])}
        if isinstance(message, Mapping) and message.get("tool_calls")
        else message
        for message in messages
    ]
    if cleaned != list(messages):
        report.count("Not used, nulls in tool calls, which Arrow cannot tell from absent keys", record.location)
    return cleaned


def is_sharegpt(messages: list[Any]) -> bool:
    """Return whether unchecked messages are in ShareGPT's spelling."""
    return any(isinstance(message, Mapping) and message.get("from") is not None for message in messages)


def from_sharegpt(turns: list[Any]) -> list[dict[str, Any]]:
    """Return ShareGPT's turns, which have 'from' and 'value', as messages."""
    messages = []
    for number, turn in enumerate(turns):
        if not isinstance(turn, Mapping) or not isinstance(turn.get("from"), str):
            raise ValueError(f"message {number} must be an object with a 'from' and a 'value'")
        speaker = turn["from"].strip().lower()
        if speaker not in SHAREGPT_ROLES:
            raise ValueError(f"message {number} is from {turn['from']!r}, not one of {', '.join(SHAREGPT_ROLES)}")
        message = {key: value for key, value in turn.items() if key not in ("from", "value")}
        message["role"] = SHAREGPT_ROLES[speaker]
        if speaker == "function_call":
            calls = parse_cell(turn.get("value"), "function_call")
            message["tool_calls"] = calls if isinstance(calls, list) else [calls]
        elif turn.get("value") is not None:
            message["content"] = turn["value"]
        elif message.get("content") is None and not (message.get("tool_calls") or message.get("function_call")):
            raise ValueError(f"the 'value' of message {number} is missing or null")
        messages.append(message)
    return messages


def from_history(history: Any) -> list[dict[str, Any]]:
    """Return Alpaca's earlier exchanges, each a question and an answer, as messages."""
    exchanges = parse_cell(history, "history") or []
    if not all(isinstance(exchange, list | tuple) and len(exchange) == 2 for exchange in exchanges):
        raise ValueError("'history' must be a list of pairs, each a question and its answer")
    return [
        {"role": role, "content": content}
        for exchange in exchanges
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]


def read_tools(value: Any, from_arrow: bool) -> list[dict[str, Any]]:
    """Return a record's tools without the nulls that a table has added, even if it was then saved as JSON.

    In a schema only a default or a constant can be null by intent. Those are kept, unless Arrow may have added them.
    """
    items = parse_cell(value, "tools") or []
    if not isinstance(items, list | tuple):
        raise ValueError("'tools' must be a list of objects")
    tools = []
    for item in items:
        tool = parse_cell(item, "tools")
        if not isinstance(tool, Mapping):
            raise ValueError("'tools' must be a list of objects")
        was_struct = from_arrow and not isinstance(value, str) and not isinstance(item, str)
        tools.append(_without_nulls(tool, kept_keys=() if was_struct else ("default", "const")))
    return tools


def wrap_bare_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return ShareGPT's tools, which are bare functions, as a client sends them to the server."""
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def read_conversation(
    messages: list[Any], *, tools: list[dict[str, Any]], template_kwargs: Any, record: RawRecord, report: DataReport
) -> Conversation:
    """Check a conversation and the arguments for its template."""
    messages = normalise_messages([respell(message) for message in messages])
    if not any(message["role"] == "assistant" for message in messages[1:]):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        raise ValueError(
            f"no message with the role 'assistant' answers another, so there is nothing to learn; the roles are {roles}"
        )
    for doubt in find_doubts(messages):
        report.count(doubt, record.location)
    return Conversation(messages, tools=tools or None, template_kwargs=read_template_kwargs(template_kwargs))


def read_template_kwargs(value: Any) -> dict[str, Any] | None:
    """Return a record's arguments for the chat template without the null ones, or None if it has none."""
    template_kwargs = parse_cell(value, "chat_template_kwargs") or {}
    if not isinstance(template_kwargs, Mapping):
        raise ValueError("'chat_template_kwargs' must be an object")
    return {name: argument for name, argument in template_kwargs.items() if argument is not None} or None


def find_doubts(messages: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the report's words for each kind of message that a template accepts but that is often a mistake."""
    if messages[0]["role"] == "assistant":
        yield "Not learnt, an answer that opens its conversation"
    if messages[-1]["role"] != "assistant":
        yield "Not learnt, messages after the last answer"
    for role in dict.fromkeys(message["role"] for message in messages):
        if role not in STANDARD_ROLES:
            yield f"{UNKNOWN_ROLE} {role!r}"
    for role in ("user", "assistant"):
        if any(message["role"] == role and _is_empty(message) for message in messages):
            yield f"Kept, an empty message from the {role}"


def _is_empty(message: dict[str, Any]) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def respell(message: Any) -> Any:
    """Return a message with its tool calls parsed, and with a weight in place of other tools' flags for it."""
    if not isinstance(message, Mapping):
        return message
    respelled = dict(message)
    if isinstance(message.get("tool_calls"), str):
        respelled["tool_calls"] = parse_cell(message["tool_calls"].strip() or None, "tool_calls")
    for flag in _LOSS_FLAGS:
        if isinstance(message.get(flag), bool) and not respelled.pop(flag):
            respelled["weight"] = 0
    return respelled


def _without_nulls(value: Any, kept_keys: tuple[str, ...] = ()) -> Any:
    """Return a copy in which no object, at any depth, has a null under any key but `kept_keys`."""
    if isinstance(value, Mapping):
        return {
            key: _without_nulls(item, kept_keys) for key, item in value.items() if item is not None or key in kept_keys
        }
    if isinstance(value, list | tuple):
        return [_without_nulls(item, kept_keys) for item in value]
    return value
