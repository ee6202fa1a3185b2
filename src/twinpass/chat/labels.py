"""From a conversation to the examples that teach its assistant's turns."""

from typing import Any, NamedTuple

from .messages import normalise_messages
from .rendering import render_prompt

IGNORED_LABEL = -100


class LabelledTokens(NamedTuple):
    """One example. As in transformers, the labels are not shifted."""

    token_ids: list[int]
    labels: list[int]  # the token id, or IGNORED_LABEL where there is no loss


def encode_conversation(
    tokenizer: Any, messages: Any, *, tools: Any = None, template_kwargs: Any = None
) -> list[LabelledTokens]:
    """Return the examples that teach each assistant's turn after the prompt that the engine builds for it."""
    messages = normalise_messages(messages)
    examples: list[LabelledTokens] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0 or message.get("weight") == 0:
            continue
        prompt = render_prompt(tokenizer, messages[:index], tools=tools, template_kwargs=template_kwargs)
        closed = {**(template_kwargs or {}), "add_generation_prompt": False}
        text = render_prompt(tokenizer, messages[: index + 1], tools=tools, template_kwargs=closed)
        if not text.startswith(prompt):
            raise ValueError(f"the chat template's prompt for message {index} is not the start of its rendering")
        prompt_ids = tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
        answer_ids = tokenizer.encode(text[len(prompt) :].rstrip(), add_special_tokens=False, verbose=False)
        labels = [IGNORED_LABEL] * len(prompt_ids)
        if examples and prompt_ids[: len(examples[-1].token_ids)] == examples[-1].token_ids:
            earlier = examples.pop()
            labels[: len(earlier.labels)] = earlier.labels
        examples.append(LabelledTokens(prompt_ids + answer_ids, labels + answer_ids))
    return examples
