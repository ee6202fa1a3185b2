"""Checks messages, and brings their several spellings into the one that chat templates read."""

import json
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

MAX_MESSAGES = 4096
STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# The fields in which templates and data sets keep an assistant's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MEDIA_PART_TYPES = ("image", "image_url", "input_image", "video", "video_url", "audio", "audio_url", "input_audio")
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")  # beside the content, as Ollama has them
NO_MEDIA = "twinpass takes no images, video or audio: of a multimodal model it runs the text model alone"


def normalise_messages(messages: Any) -> list[Message]:
    """Return a checked copy of a conversation, or raise a ValueError that names the message, counted from 0.

    In the copy the standard roles are in lower case, each content is a string, reasoning is in "reasoning_content", and
    tool arguments that were a JSON object in a string are a dict. Fields that are None are left out, since a table
    gives every message the fields of all the others.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("a conversation must be a non-empty list of {'role': ..., 'content': ...} messages")
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"the conversation has {len(messages)} messages, and the limit is {MAX_MESSAGES}; shorten it")
    return [_normalise_message(message, f"message {number}") for number, message in enumerate(messages)]


def _normalise_message(message: Any, name: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"].strip():
        raise ValueError(f"{name} must be a dict with a 'role' and a 'content'")
    fields = {key: value for key, value in message.items() if value is not None}
    if (role := fields["role"].strip().lower()) in STANDARD_ROLES:
        fields["role"] = role

    for field in MEDIA_FIELDS:
        media = fields.get(field, ())
        if not isinstance(media, Sized) or len(media):
            raise ValueError(f"{name} has {field!r}, and {NO_MEDIA}, so leave that out")

    tool_calls = fields.pop("tool_calls", [])
    if not tool_calls and "function_call" in fields:  # OpenAI's older spelling
        tool_calls = [fields.pop("function_call")]
    if not isinstance(tool_calls, list | tuple):
        raise ValueError(f"the 'tool_calls' of {name} must be a list")
    if tool_calls:
        fields["tool_calls"] = [
            _normalise_tool_call(call, f"tool call {number} of {name}") for number, call in enumerate(tool_calls)
        ]

    for field in REASONING_FIELDS:
        if not isinstance(fields.get(field, ""), str):
            raise ValueError(f"the '{field}' of {name} must be a string")
    reasonings = {fields.pop(field, "") for field in REASONING_FIELDS} - {""}
    if len(reasonings) > 1:
        raise ValueError(f"{name} has different texts in {', '.join(REASONING_FIELDS)}; keep one of them")
    if reasonings:
        fields["reasoning_content"] = reasonings.pop()

    # OpenAI's API lets an assistant's content be null, or absent beside tool calls.
    may_be_empty = fields["role"] == "assistant" and ("content" in message or bool(tool_calls))
    fields["content"] = _content_text(fields.get("content", "" if may_be_empty else None), name)
    return fields


def _content_text(content: Any, name: str) -> str:
    """Return a content as one string. Text parts are joined by line breaks, as vLLM joins them."""
    if isinstance(content, str):
        return content
    if content is None:
        raise ValueError(f"the 'content' of {name} is missing or null; it must be a string, or a list of text parts")
    if not isinstance(content, list | tuple):
        raise ValueError(f"the 'content' of {name} must be a string, or a list of text parts")
    for number, part in enumerate(content):
        if isinstance(part, Mapping) and part.get("type") in MEDIA_PART_TYPES:
            raise ValueError(
                f"part {number} of the 'content' of {name} is of type {part['type']!r}, and {NO_MEDIA}, so give a "
                "list of text parts"
            )
        if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"the 'content' of {name} must be a string, or a list of text parts, and its part {number} is not "
                "{'type': 'text', 'text': ...}"
            )
    return "\n".join(part["text"] for part in content)


def _normalise_tool_call(call: Any, name: str) -> dict[str, Any]:
    """Return a call as {"type": "function", "function": {"name": ..., "arguments": {...}}}, with its id if any."""
    if not isinstance(call, Mapping):
        raise ValueError(f"{name} must be a dict with a 'function'")
    fields = {key: value for key, value in call.items() if value is not None}
    if "function" not in fields:
        fields["function"] = {key: fields.pop(key) for key in ("name", "arguments") if key in fields}
    function = fields["function"]
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"{name} must have a 'function' with a 'name'")
    arguments = function.get("arguments")
    if arguments is None or arguments == "":
        arguments = {}
    elif isinstance(arguments, str):
        # A model may have written arguments that are not JSON, and a prompt repeats those as they are.
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
            arguments = parsed if isinstance(parsed, dict) else arguments
    return {"type": "function", **fields, "function": {**function, "arguments": arguments}}


def normalise_tools(tools: Any) -> list[Any] | None:
    """Return a list of tools, given as one or as a string of JSON, or None if there are none."""
    if isinstance(tools, str) and tools:
        try:
            tools = json.loads(tools)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"'tools' is a string that is not valid JSON: {error}") from None
    if not tools:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) or callable(tool) for tool in tools):
        raise ValueError("'tools' must be a list of JSON schemas or functions")
    return list(tools)
