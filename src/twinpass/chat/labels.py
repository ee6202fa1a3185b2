"""From a conversation to the examples that teach its assistant's turns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .marks import check_context
from .messages import Message, normalise_messages
from .plain_text import encode_continuation
from .rendering import ChatTemplate
from .turn_ends import find_turn_ends
from .turns import TurnWriter

IGNORED_LABEL = -100


class LabelledTokens(NamedTuple):
    """One example. As in transformers, the labels are not shifted."""

    token_ids: list[int]
    labels: list[int]  # the token id, or IGNORED_LABEL where there is no loss


def encode_conversation(
    tokenizer: Any, messages: Any, *, tools: Any = None, template_kwargs: Mapping[str, Any] | None = None
) -> list[LabelledTokens]:
    """Return the examples that teach each assistant's turn after the very tokens that the engine would prompt it with.

    Turns share an example as long as each prompt begins with the example so far. A turn is not learnt if it has
    "weight": 0 or is the first message, so the list may be empty. A ValueError says why a template cannot be learnt
    from, or which part of the conversation it would drop.
    """
    messages = normalise_messages(messages)
    template = ChatTemplate(tokenizer, tools=tools, template_kwargs=template_kwargs)
    if template.options.get("continue_final_message") or not template.options.get("add_generation_prompt", True):
        raise ValueError("whole turns are learnt, so leave out continue_final_message and add_generation_prompt")
    _check_learnable(messages)
    learnt = [
        index
        for index, message in enumerate(messages)
        if index > 0 and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not learnt:
        return []

    template.stop_clock()
    check_context(template, messages, learnt)
    ends = find_turn_ends(template)
    builder = _ExampleBuilder(tokenizer)
    for index in learnt:
        try:
            writer = TurnWriter(template, ends, messages[:index])
            turn = writer.write(messages[index])
        except ValueError as error:
            raise ValueError(f"message {index} cannot be learnt: {error}") from None
        ending = ends.tool_call if "tool_calls" in messages[index] else ends.answer
        builder.add_turn(writer.prompt, turn, end_token=ending.token, end_token_id=ending.token_id)
    return builder.examples


def _check_learnable(messages: list[Message]) -> None:
    """Refuse what a prompt may hold, and training cannot use."""
    for index, message in enumerate(messages):
        if message.get("weight", 1) not in (0, 1):
            raise ValueError(f"the 'weight' of message {index} must be 0 or 1, not {message['weight']!r}")
        for number, call in enumerate(message.get("tool_calls", ())):
            if not isinstance(call["function"]["arguments"], Mapping):
                raise ValueError(f"the 'arguments' of tool call {number} of message {index} are not a JSON object")


class _ExampleBuilder:
    """Tokenises turns, and adds each to the last example if its prompt continues that."""

    def __init__(self, tokenizer: Any) -> None:
        self.examples: list[LabelledTokens] = []
        self._tokenizer = tokenizer
        # The text of the last example, if tokenising it gives the example's tokens and no later text can change them.
        self._settled_text: str | None = None
        self._end_token = ""  # with which that text ends

    def add_turn(self, prompt: str, turn: str, *, end_token: str, end_token_id: int) -> None:
        """Label the tokens of `turn`, which ends with `end_token`, after the tokens that `prompt` has by itself."""
        window, window_ids = self._add_prompt(prompt)
        joined_ids = self._encode(window + turn)
        is_natural = joined_ids[: len(window_ids)] == window_ids and joined_ids[-1] == end_token_id
        if is_natural:
            turn_ids = joined_ids[len(window_ids) :]
        else:  # a token spans the end of the prompt, which the model cannot write, or swallows the end token
            turn_ids = [*encode_continuation(self._tokenizer, turn.removesuffix(end_token)), end_token_id]
        self.examples[-1].token_ids.extend(turn_ids)
        self.examples[-1].labels.extend(turn_ids)
        self._settled_text = prompt + turn if is_natural and end_token.strip() else None
        self._end_token = end_token

    def _add_prompt(self, prompt: str) -> tuple[str, list[int]]:
        """Make the last example end with the prompt's tokens. Return the end of the prompt that was tokenised."""
        if self._settled_text is not None and prompt.startswith(self._settled_text):
            # Tokenizers split a text at added tokens before all else, so what precedes one need not be read again.
            window = prompt[len(self._settled_text) - len(self._end_token) :]
            window_ids = self._encode(window)
            if window_ids[0] == self.examples[-1].token_ids[-1]:
                self._add_context(window_ids[1:])
                return window, window_ids

        prompt_ids = self._encode(prompt)
        if not self.examples or prompt_ids[: len(self.examples[-1].token_ids)] != self.examples[-1].token_ids:
            self.examples.append(LabelledTokens([], []))
        self._add_context(prompt_ids[len(self.examples[-1].token_ids) :])
        return prompt, prompt_ids

    def _add_context(self, token_ids: list[int]) -> None:
        self.examples[-1].token_ids.extend(token_ids)
        self.examples[-1].labels.extend([IGNORED_LABEL] * len(token_ids))

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the conversation is not valid Unicode: it has {text[error.start]!r}") from None
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
