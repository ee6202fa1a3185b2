"""Renders conversations for the trainer, the engine and the server, so that what is trained is what is served."""

from .labels import LabelledTokens, encode_conversation
from .messages import MAX_MESSAGES, MEDIA_FIELDS, MEDIA_PART_TYPES, NO_MEDIA, STANDARD_ROLES, normalise_messages
from .rendering import ChatTemplate, render_prompt
from .responses import TurnReader, parse_response
from .templates import read_chat_template, set_chat_template
from .tool_results import ToolResultWriter
from .turn_ends import turn_end_token_ids

__all__ = [
    "MAX_MESSAGES",
    "MEDIA_FIELDS",
    "MEDIA_PART_TYPES",
    "NO_MEDIA",
    "STANDARD_ROLES",
    "ChatTemplate",
    "LabelledTokens",
    "ToolResultWriter",
    "TurnReader",
    "encode_conversation",
    "normalise_messages",
    "parse_response",
    "read_chat_template",
    "render_prompt",
    "set_chat_template",
    "turn_end_token_ids",
]
