"""Renders conversations for the trainer, the engine and the server, so that what is trained is what is served."""

from .labels import LabelledTokens, encode_conversation
from .messages import normalise_messages
from .rendering import render_prompt
from .templates import set_chat_template, turn_end_token_ids

__all__ = [
    "LabelledTokens",
    "encode_conversation",
    "normalise_messages",
    "render_prompt",
    "set_chat_template",
    "turn_end_token_ids",
]
