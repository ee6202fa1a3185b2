"""From the text of a model's turn to a message, with its reasoning and tool calls apart, by transformers' parser."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from . import thinking
from .call_formats import CALL_FORMATS, CallFormat, Field
from .messages import REASONING_FIELDS, Message
from .python_calls import parse_python_calls
from .rendering import ANSWER, ANSWER_MARK, FUNCTION_MARK, QUESTION, TOOL, TOOL_CALL, ChatTemplate
from .turn_ends import find_turn_ends
from .turns import TurnWriter

_PARSING_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
_CALL_KEYS = {"type", "id", "name", "arguments", "parameters"}
_FROM_THE_START = {"start_anchor_pattern": r"\A"}  # our templates get no more of the prompt than its `<think>` tags
_CONTENT: Field = {"repeats": True, "join": "", "content_args": {"strip": False}}
_THINK_TAGS: Field = {"open_pattern": r"\A\s*<think>", "close": "</think>"}
_MISTRAL_THINK_TAGS: Field = {"open_pattern": r"\A\s*\[THINK\]", "close": "[/THINK]"}
_ONE_CALL = {**_FROM_THE_START, "fields": {"call": {"content": "json"}}}


class _ResponseFormat(NamedTuple):
    """A response template, compiled with and without its tool calls."""

    name: str
    with_calls: Any
    without_calls: Any
    marker: str | None  # as in `CallFormat`. It is None in a checkpoint's own template, which reads the whole prompt.


def parse_response(
    tokenizer: Any, text: str, *, prompt: str, tools: Any = None, template_kwargs: Mapping[str, Any] | None = None
) -> Message:
    """Return the message that a model wrote as `text` after `prompt`. See `TurnReader.read`."""
    return TurnReader(ChatTemplate(tokenizer, tools=tools, template_kwargs=template_kwargs)).read(text, prompt=prompt)


class TurnReader:
    """Reads the turns that a model writes under one chat template.

    It uses the checkpoint's own response template, or else the first of ours, that reads back a turn as the chat
    template writes it. If tools are given and none can read a call, a ValueError says so.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._tools = template.tools
        own_template = getattr(template.tokenizer, "response_template", None)
        inputs = (bool(template.tools), repr(template.options), repr(own_template))
        self._format = template.remember(("response format", inputs), lambda: _find_format(template, own_template))

    @property
    def format_name(self) -> str:
        """The family whose way of writing is read, or "the checkpoint's"."""
        return self._format.name

    def read(self, text: str, *, prompt: str) -> Message:
        """Return the message of a turn, given as text with its special tokens and without its end token.

        The message has a "content", and "reasoning_content" and "tool_calls" if the turn has any. Calls are looked for
        only if the template has tools. If one is malformed, all the turn's calls stay in the content as text.
        """
        return _read(self._format, text, prompt, self._tools)


def _read(response_format: _ResponseFormat, text: str, prompt: str, tools: list[Any] | None) -> Message:
    from transformers.utils import chat_parsing

    if response_format.marker is not None:
        tags = thinking.prompt_tags(prompt)
        prompt = "" if tags.startswith(thinking.CLOSE_TAG) else tags
    if tools:
        try:
            fields = chat_parsing.parse_response(text, response_format.with_calls, prefix=prompt, tools=tools)
            calls = [_standard_call(call, tools) for call in _each_call(fields.pop("tool_calls", []))]
        except _PARSING_ERRORS:
            calls = []
        if calls and not (response_format.marker and response_format.marker in fields.get("content", "")):
            return {**_message(fields), "tool_calls": calls}
    try:
        return _message(chat_parsing.parse_response(text, response_format.without_calls, prefix=prompt))
    except _PARSING_ERRORS:  # a checkpoint's template may demand a field, or JSON in one
        return _message({"content": text})


def _message(fields: dict[str, Any]) -> Message:
    """Return parsed fields as a message, whose reasoning is in "reasoning_content" whatever else it is called."""
    content = fields.get("content") or ""
    message = {"role": "assistant", **fields, "content": content.strip() if isinstance(content, str) else content}
    for name in REASONING_FIELDS:
        if fields.get(name):
            message["reasoning_content"] = fields[name]
    return message


def _each_call(parsed: Any) -> Iterator[Any]:
    """Yield the calls of a turn's regions, each of which has a call, a list of calls, or Python's text of some."""
    for region in parsed if isinstance(parsed, list) else [parsed]:
        calls = parse_python_calls(region) if isinstance(region, str) else region
        if not calls:
            raise ValueError("a region has no call")
        yield from calls if isinstance(calls, list) else [calls]


def _standard_call(call: Any, tools: list[Any]) -> dict[str, Any]:
    """Return a parsed call in OpenAI's shape, with its arguments as a dict, or raise if anything would be lost."""
    from transformers.utils import chat_parsing

    is_standard = isinstance(call, dict) and call.keys() <= {"type", "id", "function"} and "function" in call
    function = call["function"] if is_standard else call
    if not isinstance(function, dict) or function.keys() - _CALL_KEYS or {"arguments", "parameters"} <= function.keys():
        raise ValueError("a call has unknown keys")
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    if not isinstance(name, str) or not name or not isinstance(arguments, dict | None):
        raise ValueError("a call needs a name and an object of arguments")

    standard = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    json.dumps(call, ensure_ascii=False, allow_nan=False).encode()  # raises for NaN and for half a surrogate pair
    if not is_standard:  # transformers casts arguments to the types of their schemas, but only in this shape
        standard = chat_parsing.parse_response(json.dumps(standard), _ONE_CALL, prefix="", tools=tools)["call"]
    return {**standard, "id": str(call["id"])} if call.get("id") else standard


def _find_format(template: ChatTemplate, own_template: dict[str, Any] | None) -> _ResponseFormat:
    """Return the first format that reads back a call, or without tools an answer, as the chat template writes it."""
    template = template.for_whole_turns()
    ends = find_turn_ends(template)
    writer = TurnWriter(template, ends, [QUESTION])
    message, ending = (TOOL_CALL, ends.tool_call) if template.tools else (ANSWER, ends.answer)
    try:
        turn = writer.write(message).removesuffix(ending.token)
    except ValueError:
        if template.tools:
            raise template.refuse_tools("has no way to write a tool call") from None
        turn = ANSWER_MARK

    reasoning = _MISTRAL_THINK_TAGS if _MISTRAL_THINK_TAGS["close"] in template.source else _THINK_TAGS
    for candidate in _candidates(template, own_template, reasoning):
        read_back = _read(candidate, turn, writer.prompt, [TOOL] if template.tools else None)
        functions = [call["function"] for call in read_back.get("tool_calls", ())]
        if read_back["content"] == message["content"] and functions == _functions(message):
            return candidate
    if template.tools:
        raise ValueError(
            f"{template.name} writes a tool call as {turn.replace(FUNCTION_MARK, 'NAME')!r}, which twinpass cannot "
            "parse; put a response_template for it in tokenizer_config.json, or name another template with "
            "chat_template= (--chat-template)"
        )
    return _our_format(CALL_FORMATS[0], reasoning)  # without tools, this only takes the reasoning apart


def _functions(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _candidates(
    template: ChatTemplate, own_template: dict[str, Any] | None, reasoning: Field
) -> Iterator[_ResponseFormat]:
    if own_template is not None:
        yield _own_format(own_template)
    for call_format in CALL_FORMATS:
        if template.calls_as_text in (None, call_format.as_text):
            yield _our_format(call_format, reasoning)


def _our_format(call_format: CallFormat, reasoning: Field) -> _ResponseFormat:
    fields = call_format.other_fields or {"reasoning_content": reasoning, "content": _CONTENT}
    spec = {**_FROM_THE_START, "fields": {**fields, "tool_calls": {**call_format.calls, "repeats": True}}}
    return _compile(call_format.name, spec, call_format.marker)


def _own_format(spec: dict[str, Any]) -> _ResponseFormat:
    """Return a checkpoint's response template, changed so that text after a call is added to that before it."""
    try:
        content = spec["fields"].get("content", {})
        if content.get("content", "text") == "text" and not content.keys() & {"repeats", "transform"}:
            spec = {**spec, "fields": {**spec["fields"], "content": {**content, "repeats": True, "join": "\n"}}}
        return _compile("the checkpoint's", spec, marker=None)
    except (*_PARSING_ERRORS, AttributeError) as error:
        raise ValueError(
            f"transformers cannot use the response_template in tokenizer_config.json ({error}); correct or remove "
            "it, or upgrade transformers"
        ) from None


def _compile(name: str, spec: dict[str, Any], marker: str | None) -> _ResponseFormat:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields = {key: value for key, value in spec["fields"].items() if key != "tool_calls"}
    if all(field.keys() & {"open", "open_pattern"} for field in fields.values()):
        fields["content"] = _CONTENT  # or the text of a malformed call would belong to no field
    return _ResponseFormat(
        name, load_response_template(spec), load_response_template({**spec, "fields": fields}), marker
    )
