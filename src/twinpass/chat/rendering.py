"""From messages to text, through a tokenizer's chat template."""

import json
import re
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from datetime import datetime
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from .call_formats import CALL_FORMATS, CallsAsText
from .messages import REASONING_FIELDS, Message, normalise_messages, normalise_tools

# Texts by which a message is found again in a rendering. No template writes, trims or escapes them.
QUESTION_MARK = "TwinpassQuestion"
ANSWER_MARK = "TwinpassAnswer"
FUNCTION_MARK = "TwinpassFunction"

QUESTION: Message = {"role": "user", "content": QUESTION_MARK}
ANSWER: Message = {"role": "assistant", "content": ANSWER_MARK}
TOOL = {
    "type": "function",
    "function": {
        "name": FUNCTION_MARK,
        "description": "A function.",
        "parameters": {"type": "object", "properties": {"k": {"type": "string", "description": "An argument."}}},
    },
}
_CALL_ID = "call00001"  # Mistral's templates demand nine characters
TOOL_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": _CALL_ID, "function": {"name": FUNCTION_MARK, "arguments": {"k": "v"}}}],
}
TOOL_RESULT: Message = {"role": "tool", "tool_call_id": _CALL_ID, "content": QUESTION_MARK}

_CLOCK_READING = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_HUB_CACHE_FOLDER = re.compile(r"models--([^/\\]+)[/\\]snapshots")
_PREFILL_OPTIONS = ("continue_final_message", "add_generation_prompt")
_MAX_FINDINGS = 64  # for each tokenizer
_findings: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()

Finding = TypeVar("Finding")


class TemplateRefusal(ValueError):
    """A chat template raised an error for a conversation."""


class _Spelling(NamedTuple):
    """The form in which a template expects messages."""

    content_as_parts: bool = False  # as the templates of models that also see images do
    arguments_as_json: bool = False  # as DeepSeek's do
    null_beside_calls: bool = False  # an empty content beside tool calls is None
    calls_as_text: CallsAsText | None = None  # the template leaves out `tool_calls`, as Granite 3's and SmolLM3's do
    tools_in_system_message: bool = False  # as JSON in its "tools" field, which Phi-4-mini's template reads


_SPELLINGS = (
    _Spelling(),
    _Spelling(arguments_as_json=True),
    _Spelling(arguments_as_json=True, null_beside_calls=True),
    _Spelling(content_as_parts=True),
)


def render_prompt(
    tokenizer: Any, messages: Any, *, tools: Any = None, template_kwargs: Mapping[str, Any] | None = None
) -> str:
    """Return the text of a conversation, up to the start of the assistant's turn.

    The text has its special tokens already, so tokenise it with `add_special_tokens=False`.
    """
    messages = normalise_messages(messages)
    return ChatTemplate(tokenizer, tools=tools, template_kwargs=template_kwargs).render_prompt(messages)


class ChatTemplate:
    """A tokenizer's template with the tools and options of one conversation. It renders normalised messages."""

    def __init__(self, tokenizer: Any, *, tools: Any = None, template_kwargs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(template_kwargs, Mapping | None):
            raise ValueError(f"chat_template_kwargs must be a dict, not {type(template_kwargs).__name__}")
        self.tokenizer = tokenizer
        self.options = dict(template_kwargs or {})
        tools_among_options = self.options.pop("tools", None)
        if tools and tools_among_options:
            raise ValueError("tools were given twice, by themselves and in chat_template_kwargs; give them once")
        self.tools = normalise_tools(tools or tools_among_options)
        chosen_template = self.options.pop("chat_template", None)
        if not (chosen_template or tokenizer.chat_template):
            raise ValueError("'messages' need a chat template, and the tokenizer has none; name one with chat_template")
        self.source: str = tokenizer.get_chat_template(chosen_template, self.tools)
        self._clock_readings: dict[str, str] = {}
        self._spelling = self.remember("spelling", self._find_spelling)

    def render_prompt(self, messages: list[Message]) -> str:
        """Return the text after which the model writes the next turn."""
        return self._render(messages, self._spelling, {"add_generation_prompt": True, **self.options})

    def render_finished(self, messages: list[Message]) -> str:
        """Return the text of a conversation that ends with its last message."""
        return self._render(messages, self._spelling, {**self.options, "add_generation_prompt": False})

    @property
    def name(self) -> str:
        """What an error calls the template."""
        model = self.tokenizer.name_or_path
        if cached := _HUB_CACHE_FOLDER.search(model):
            model = cached[1].replace("--", "/")
        return f"the chat template of {model}" if model else "the chat template"

    @property
    def calls_as_text(self) -> CallsAsText | None:
        """How tool calls are written for this template, if it does not write them itself."""
        return self._spelling.calls_as_text

    def refuse_tools(self, fault: str) -> ValueError:
        """Return the error for a template with which tools cannot be used."""
        return ValueError(
            f"{self.name} {fault}, so it cannot be used with tools; name one that can with chat_template= "
            "(--chat-template)"
        )

    def for_whole_turns(self) -> "ChatTemplate":
        """Return a copy whose renderings can be compared: its clock stands still, and it continues no message."""
        template = copy(self)
        template.options = {key: value for key, value in self.options.items() if key not in _PREFILL_OPTIONS}
        template._clock_readings = dict(self._clock_readings)
        template.stop_clock()
        return template

    def stop_clock(self) -> None:
        """Make all later renderings show the present date and time, so that they can be compared."""
        now = datetime.now()

        def as_variable(reading: re.Match[str]) -> str:
            name = f"twinpass_time_{len(self._clock_readings)}"
            self._clock_readings[name] = now.strftime(reading[2])
            return name

        self.source = _CLOCK_READING.sub(as_variable, self.source)

    def remember(self, name: Hashable, find: Callable[[], Finding]) -> Finding:
        """Return something that is found out by trying the template, and try only once for each tokenizer."""
        findings = _findings.setdefault(self.tokenizer, {})
        key = (name, self.source)
        finding = findings.get(key)
        if finding is None:
            if len(findings) >= _MAX_FINDINGS:
                findings.clear()
            finding = findings[key] = find()
        return finding

    def _find_spelling(self) -> _Spelling:
        """Return the first spelling in which the template shows a tool call, or else at least a question."""

        def trial(messages: list[Message], spelling: _Spelling, tools: list[Any] | None = None) -> str:
            options = {**self.options, "tools": tools, "continue_final_message": False}
            try:
                return self._render(messages, spelling, options)
            except TemplateRefusal:
                return ""

        for spelling in _SPELLINGS:
            text = trial([QUESTION, TOOL_CALL], spelling)
            if QUESTION_MARK in text and FUNCTION_MARK in text and "{'k': 'v'}" not in text:
                return spelling
        for tools_in_system_message in (False, True):
            spelling = _Spelling(tools_in_system_message=tools_in_system_message)
            offer = trial([QUESTION], spelling, [TOOL])
            for call_format in CALL_FORMATS:
                if call_format.as_text and call_format.as_text.cue in offer:
                    return spelling._replace(calls_as_text=call_format.as_text)
        showing_question = (spelling for spelling in _SPELLINGS if QUESTION_MARK in trial([QUESTION], spelling))
        return next(showing_question, _Spelling())

    def _render(self, messages: list[Message], spelling: _Spelling, options: dict[str, Any]) -> str:
        from jinja2 import TemplateError

        options = {"tools": self.tools, **options, **self._clock_readings, "tokenize": False}
        spelt_messages = [_spell(message, spelling) for message in messages]
        try:
            if spelling.tools_in_system_message and options["tools"]:
                spelt_messages = _with_tools_in_system_message(spelt_messages, options["tools"])
            return self.tokenizer.apply_chat_template(spelt_messages, chat_template=self.source, **options)
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise TemplateRefusal(f"the model's chat template refused the conversation: {error}") from None


def _spell(message: Message, spelling: _Spelling) -> Message:
    """Return a copy of a normalised message in a template's spelling."""
    spelt = dict(message)
    if "reasoning_content" in message:
        spelt.update(dict.fromkeys(REASONING_FIELDS, message["reasoning_content"]))
    if spelling.content_as_parts:
        spelt["content"] = [{"type": "text", "text": message["content"]}]
    if "tool_calls" in message and spelling.calls_as_text:
        calls = spelling.calls_as_text.write(spelt.pop("tool_calls"))
        spelt["content"] = f"{message['content']}\n{calls}" if message["content"] else calls
    elif "tool_calls" in message:
        if spelling.arguments_as_json:
            spelt["tool_calls"] = [_with_json_arguments(call) for call in message["tool_calls"]]
        if spelling.null_beside_calls and not message["content"]:
            spelt["content"] = None
    return spelt


def _with_tools_in_system_message(messages: list[Message], tools: list[Any]) -> list[Message]:
    from transformers.utils import get_json_schema

    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    text = json.dumps([schema.get("function", schema) for schema in schemas], ensure_ascii=False)
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return [{"tools": text, **messages[0]}, *messages[1:]]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return {**call, "function": {**call["function"], "arguments": text}}
