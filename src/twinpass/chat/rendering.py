"""From messages to text, through a tokenizer's chat template."""

from typing import Any

from .messages import normalise_messages


def render_prompt(tokenizer: Any, messages: Any, *, tools: Any = None, template_kwargs: Any = None) -> str:
    """Return the text of a conversation, up to the start of the assistant's turn."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template")
    options = {"add_generation_prompt": True, "tools": tools, **(template_kwargs or {}), "tokenize": False}
    try:
        return tokenizer.apply_chat_template(normalise_messages(messages), **options)
    except TemplateError as error:
        raise ValueError(f"the model's chat template refused the conversation: {error}") from None
