"""The ways in which models write tool calls, as fields of transformers' `response_template`.

Most checkpoints carry no response template. `responses.py` picks the one that reads what a chat template writes.
"""

import json
from dataclasses import dataclass, field
from typing import Any

Field = dict[str, Any]  # one entry of a response template's "fields"

_NAME = r"(?P<name>[^\s<>\[\]]+)"
# transformers compiles these patterns with the package `regex`, in which `X(*SKIP)(*FAIL)` matches nothing, and makes
# the search go on after X. Here X is a string of JSON. So in `{"a": "</tool_call>"}</tool_call>`, the pattern
# `</tool_call>` with this after it finds the second tag.
_NOT_IN_A_STRING = r'|"(?:\\.|[^"\\])*+"?(*SKIP)(*FAIL)'
# The place after the first closing bracket, outside strings, that no comma or further such bracket follows. In
# `[{"a": "}"}, {}] Done`, that is before " Done". The brackets of Mistral's two markers do not count.
_END_OF_JSON = r"(?<=[}\]])(?<!\[TOOL_CALLS\]|\[ARGS\])(?!\s*[,}\]])" + _NOT_IN_A_STRING
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class CallsAsText:
    """How to write calls into a turn's content, for a template that offers tools and leaves out `tool_calls`."""

    cue: str  # a prompt that offers tools has this text
    opening: str
    closing: str
    is_list: bool  # all the calls of a turn share one opening, as a JSON list

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Return the text of a normalised message's calls."""
        objects = [{"name": call["function"]["name"], "arguments": call["function"]["arguments"]} for call in calls]
        values: list[Any] = [objects] if self.is_list else objects
        texts = (json.dumps(value, ensure_ascii=False, default=str) for value in values)
        return "\n".join(self.opening + text + self.closing for text in texts)


@dataclass(frozen=True)
class CallFormat:
    """One way of writing tool calls."""

    name: str
    calls: Field  # gives a call, a list of calls, or the text of calls in Python's syntax
    marker: str  # begins a call, so a turn whose content still has it has a malformed one
    other_fields: dict[str, Field] = field(default_factory=dict)  # in place of the usual content and reasoning
    as_text: CallsAsText | None = None


def _tagged_arguments(*, header: str, key: str, value: str, footer: str) -> Field:
    """Return the field of calls with a tag for each argument, given regular expressions for their parts.

    transformers skips whatever lies between such tags, so a call opens only if all of it is well formed. The search
    ends at the first that is not, or a model that repeats an opening would make it take quadratic time.
    """
    argument = key.format(r"[^<>\n]+") + value.format(".*?")
    return {
        # This matches the header alone, if whole arguments and the footer follow. Otherwise `.*+(*SKIP)(*FAIL)` passes
        # over the rest of the turn, as it does after `<tool_call>f<arg_key>a</tool_call>`.
        "open_pattern": rf"{header}(?:(?=(?>\s*{argument})*+\s*{footer})|.*+(*SKIP)(*FAIL))",
        # `\G` ties this to the end of the header, and `\K` leaves the arguments out of the match. So in
        # `<arg_key>a</arg_key><arg_value></tool_call></arg_value></tool_call>` it matches the last tag alone.
        "close_pattern": rf"\G(?>\s*{argument})*+\K\s*{footer}",
        "content": "xml-inline",
        "content_args": {"tag_pattern": key.format(r"(?P<key>[^<>\n]+)") + value.format("(?P<value>.*?)")},
        "transform": _NAMED_CALL,
    }


_HARMONY_START = r"(?:<\|start\|>assistant)?"
_HARMONY_RECIPIENT = rf" to=functions\.{_NAME}"
_HARMONY_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"

CALL_FORMATS = (
    CallFormat(
        name="Hermes",  # also Qwen2.5, Qwen3, Granite 4 and SmolLM3
        marker="<tool_call>",
        calls={"open": "<tool_call>", "close_pattern": "</tool_call>" + _NOT_IN_A_STRING, "content": "json"},
        as_text=CallsAsText(
            cue="within <tool_call></tool_call> XML tags",
            opening="<tool_call>\n",
            closing="\n</tool_call>",
            is_list=False,
        ),
    ),
    CallFormat(
        name="Qwen3.5",  # also Qwen3-Coder
        marker="<tool_call>",
        calls=_tagged_arguments(
            header=rf"<tool_call>\s*<function={_NAME}>",
            key="<parameter={}>",
            value=r"\n?{}\n?</parameter>",
            footer=r"</function>\s*</tool_call>",
        ),
    ),
    CallFormat(
        name="GLM-4.5",
        marker="<tool_call>",
        calls=_tagged_arguments(
            header=rf"<tool_call>\s*{_NAME}",
            key=r"<arg_key>{}</arg_key>\s*",
            value="<arg_value>{}</arg_value>",
            footer="</tool_call>",
        ),
    ),
    CallFormat(
        name="Llama 3",
        marker="<|python_tag|>",
        # A call is a bare JSON object, which only its keys tell from an answer. Semicolons separate several.
        calls={
            "open_pattern": r"(?:\A|;|<\|python_tag\|>)\s*"
            r'(?=\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")',
            "close_pattern": _END_OF_JSON,
            "content": "json",
        },
    ),
    CallFormat(
        name="Mistral",
        marker="[TOOL_CALLS]",
        calls={"open": "[TOOL_CALLS]", "close_pattern": _END_OF_JSON, "content": "json"},
    ),
    CallFormat(
        name="Ministral 3",  # also Mistral Small 3.2, which writes the ids
        marker="[TOOL_CALLS]",
        calls={
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]",
            "close_pattern": _END_OF_JSON,
            "content": "json",
            "transform": {**_NAMED_CALL, "id": "{id}"},
        },
    ),
    CallFormat(
        name="Phi-4-mini",
        marker="<|tool_call|>",
        calls={"open_pattern": r"<\|tool_call\|>|functools(?=\[)", "close": "<|/tool_call|>", "content": "json"},
        as_text=CallsAsText(cue="<|/tool|>", opening="<|tool_call|>", closing="<|/tool_call|>", is_list=True),
    ),
    CallFormat(
        name="Granite 3",
        marker="<|tool_call|>",
        calls={
            "open": ["<|tool_call|>", "<tool_call>"],  # Granite 3.1 writes the second
            "close_pattern": _END_OF_JSON,
            "content": "json",
        },
        as_text=CallsAsText(
            cue="<|tool_call|> followed by a JSON list", opening="<|tool_call|>", closing="", is_list=True
        ),
    ),
    CallFormat(
        name="OLMo 3",
        marker="<function_calls>",
        calls={"open": "<function_calls>", "close": "</function_calls>", "content": "text"},
    ),
    CallFormat(
        name="gpt-oss",
        marker=" to=functions.",
        # The template names the function before the channel, and the model names it after.
        calls={
            "open_pattern": rf"{_HARMONY_START}(?:{_HARMONY_RECIPIENT}{_HARMONY_CHANNEL}|{_HARMONY_CHANNEL}"
            rf"{_HARMONY_RECIPIENT}(?:{_HARMONY_CHANNEL})?)\s*(?:<\|constrain\|>)?\w*\s*<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
            "transform": _NAMED_CALL,
        },
        other_fields={
            "thinking": {
                "open_pattern": rf"{_HARMONY_START}<\|channel\|>analysis<\|message\|>",
                "close": "<|end|>",
                "repeats": True,
                "join": "\n",
            },
            "content": {
                "close_pattern": rf"{_HARMONY_START}<\|channel\|>(?:final|commentary)\s*(?:<\|constrain\|>\w*)?"
                r"<\|message\|>|<\|end\|>",
                "repeats": True,
                "join": "\n",
            },
        },
    ),
)
