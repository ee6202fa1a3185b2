"""Finds the token at which an assistant's turn ends, which is where the engine must stop."""

import logging
from typing import Any, NamedTuple

from .rendering import (
    ANSWER,
    ANSWER_MARK,
    FUNCTION_MARK,
    QUESTION,
    QUESTION_MARK,
    TOOL_CALL,
    TOOL_RESULT,
    ChatTemplate,
    TemplateRefusal,
)

logger = logging.getLogger(__name__)

_EXTRA_EOS_IDS = "extra_eos_ids"  # the setting in which RWKV's World tokenizer names a blank line as an end token


class Ending(NamedTuple):
    """How a conversation's last turn ends in a template's rendering, and how it ends when the model writes it."""

    token_id: int
    token: str  # the text of the end token
    surplus: str  # ends the rendering, and the model does not write it
    is_rendered: bool  # the rendering has the end token, just before the surplus

    def finish(self, rendered_turn: str) -> str:
        """Return the text of a turn up to its end token, and with it."""
        text = rendered_turn.removesuffix(self.surplus)
        return text if self.is_rendered and text.endswith(self.token) else text + self.token


class TurnEnds(NamedTuple):
    """The endings of a template's two kinds of turn."""

    answer: Ending
    tool_call: Ending

    @property
    def token_ids(self) -> list[int]:
        """The tokens at which sampling must stop, each once."""
        return list(dict.fromkeys(ending.token_id for ending in self))


class Marker(NamedTuple):
    """An added token, which the tokenizer never joins to its neighbours, and its place in a text."""

    token_id: int
    token: str
    end: int


def turn_end_token_ids(tokenizer: Any) -> list[int]:
    """Return the tokens that end the turns which `encode_conversation` teaches. Without a template there are none."""
    if not tokenizer.chat_template:
        return []
    return find_turn_ends(ChatTemplate(tokenizer)).token_ids


def find_turn_ends(template: ChatTemplate) -> TurnEnds:
    """Return how the template ends turns, which a few short conversations reveal."""
    tokenizer = template.tokenizer

    def find() -> TurnEnds:
        answer = _answer_ending(template)
        return TurnEnds(answer, _tool_call_ending(template, answer))

    inputs = (tokenizer.eos_token, len(tokenizer.added_tokens_decoder), bool(template.tools), repr(template.options))
    return template.remember(("turn ends", inputs), find)


def _answer_ending(template: ChatTemplate) -> Ending:
    """Compare what follows an answer at the end of a conversation with what follows it in the middle."""
    tokenizer = template.tokenizer
    _, mark, at_end = template.render_finished([QUESTION, ANSWER]).rpartition(ANSWER_MARK)
    if not mark:
        raise ValueError("the chat template does not write the assistant's answers; name another template")
    try:
        continued = template.render_prompt([QUESTION, ANSWER, QUESTION])
    except TemplateRefusal:  # it allows one exchange only
        continued = ""
    in_middle = continued.partition(ANSWER_MARK)[2].partition(QUESTION_MARK)[0]

    markers = find_markers(tokenizer, at_end)
    if markers:
        shared = [marker for marker in markers if in_middle.startswith(at_end[: marker.end])]
        # Where the two differ, the template adds a suffix to every rendering, which may begin as the next turn does.
        last = markers[-1] if in_middle.startswith(at_end.rstrip()) else markers[0]
        last = next((marker for marker in shared if marker.token_id == tokenizer.eos_token_id), last)
        return Ending(last.token_id, last.token, surplus=at_end[last.end :], is_rendered=True)

    # As under GLM's templates, the model may end its turn by opening the next.
    for marker in find_markers(tokenizer, in_middle)[:1]:
        if in_middle[: marker.end] == at_end + marker.token and not at_end.strip():
            return Ending(marker.token_id, marker.token, surplus="", is_rendered=False)

    if tokenizer.eos_token_id is None:
        raise ValueError(
            f"the chat template ends a turn with {at_end!r}, which has no special token, and the tokenizer has no end "
            "token either, so the model could not learn to stop; name another template or tokenizer"
        )
    logger.warning(
        "The chat template ends a turn with %r, which has no special token of this tokenizer. "
        "The model learns to end its turns with %r instead.",
        at_end,
        tokenizer.eos_token,
    )
    return Ending(tokenizer.eos_token_id, tokenizer.eos_token, surplus=at_end, is_rendered=False)


def _tool_call_ending(template: ChatTemplate, answer: Ending) -> Ending:
    """Return the ending of a turn that calls tools, for which some templates have another token."""
    try:
        rendered = template.render_finished([QUESTION, TOOL_CALL])
        continued = "" if answer.is_rendered else template.render_prompt([QUESTION, TOOL_CALL, TOOL_RESULT])
    except TemplateRefusal:
        return answer
    if FUNCTION_MARK not in rendered:
        return answer
    after_name = rendered.rpartition(FUNCTION_MARK)[2]

    if answer.is_rendered:
        for surplus in (answer.surplus, ""):
            for marker in find_markers(template.tokenizer, after_name):
                if after_name[marker.end :] == surplus:
                    return Ending(marker.token_id, marker.token, surplus, is_rendered=True)
    elif not answer.surplus:
        next_turn = continued.partition(FUNCTION_MARK + after_name)[2]
        for marker in find_markers(template.tokenizer, next_turn)[:1]:
            if next_turn.startswith(marker.token):
                return Ending(marker.token_id, marker.token, surplus="", is_rendered=False)
    return answer


def find_markers(tokenizer: Any, text: str) -> list[Marker]:
    """Return the added and end tokens of a text in order. Some vocabularies add runs of blanks, which mark nothing."""
    tokens = {
        token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()
    }
    if tokenizer.eos_token_id is not None:
        tokens[tokenizer.eos_token_id] = tokenizer.eos_token
    for token_id in tokenizer.init_kwargs.get(_EXTRA_EOS_IDS, ()):
        tokens[token_id] = tokenizer.decode([token_id])
    markers = []
    position = 0
    for token_id in tokenizer.encode(text, add_special_tokens=False):
        if token_id in tokens and (start := text.find(tokens[token_id], position)) >= 0:
            position = start + len(tokens[token_id])
            markers.append(Marker(token_id, tokens[token_id], end=position))
    return markers
