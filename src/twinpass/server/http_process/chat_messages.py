"""The messages of a chat request, and how a chat template is given them."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from ...chat import MEDIA_PART_TYPES, NO_MEDIA
from .strict_json import StrictModel, is_unset


class CalledFunction(StrictModel):
    """The function of a tool call."""

    name: str
    arguments: str = ""  # a JSON object, as text


class MessageToolCall(StrictModel):
    """A call that the assistant made in an earlier turn."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)  # its place in the list, which a call joined from a stream keeps


class Message(StrictModel):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_assistant_content(cls, message: Any) -> Any:
        """An assistant's content may be null or absent. A refusal is what the assistant said, so it is the content."""
        if not isinstance(message, dict) or message.get("role") != "assistant":
            return message
        message = dict(message)
        if is_unset(message.get("content")):
            message["content"] = ""
        if message["content"] == "" and isinstance(message.get("refusal"), str):
            message["content"] = message.pop("refusal")
        return message

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        """Turn a list of text and refusal parts into one string, and refuse parts of any other type."""
        if not isinstance(content, list):
            return content
        for part in content:
            part_type = part.get("type") if isinstance(part, dict) else None
            if part_type in MEDIA_PART_TYPES:
                raise ValueError(f"a part has the type {part_type!r}, and {NO_MEDIA}, so give text parts")
            # Each of the two types keeps its string under the type's name.
            if part_type not in ("text", "refusal") or not isinstance(part.get(part_type), str):
                raise ValueError(f"parts must have the type 'text' and a string 'text'; one has the type {part_type!r}")
        return "\n".join(part[part["type"]] for part in content)

    def for_template(self) -> dict[str, Any]:
        """Return the message as a chat template takes it. Templates know "developer" by its older name, "system"."""
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        return message
