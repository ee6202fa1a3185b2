"""The tokens that lead from a sampled turn, through the results of its tool calls, to the opening of the next turn.

The sampled turn is never rendered or tokenised again. A stand-in with the same calls takes its place, and only what the
template writes after the stand-in is used. So it does not matter how a template rewrites earlier turns.
"""

import re
from collections.abc import Sequence
from copy import copy

from .messages import Message
from .plain_text import Segment, SegmentEncoder
from .rendering import ANSWER_MARK, QUESTION, QUESTION_MARK, TOOL_CALL, ChatTemplate, TemplateRefusal
from .turn_ends import find_markers, find_turn_ends

_TURN_END_MARK = "TwinpassLastArgument"
_RESULT_MARK = "TwinpassResult{}End"
_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates take no other
_NOT_IN_A_NAME = re.compile(r"[^\w.-]")


class ToolResultWriter:
    """Writes tools' results under one chat template. A ValueError refuses one that cannot show tools or results."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template = template.for_whole_turns()
        self._tokenizer = template.tokenizer
        without_tools = copy(template)
        without_tools.tools = None
        if without_tools.render_prompt([QUESTION]) == template.render_prompt([QUESTION]):
            raise template.refuse_tools("does not show the model its tools")

        self._ending = find_turn_ends(template).tool_call
        try:
            self._segments([QUESTION, TOOL_CALL], [""])
        except TemplateRefusal as error:
            raise template.refuse_tools(f"takes no tool call with its result ({error})") from None
        self._terminators = self._find_terminators()
        self._encoder = SegmentEncoder(self._tokenizer)

    def encode(self, messages: list[Message], results: Sequence[str], *, end_token_id: int) -> list[int]:
        """Return the tokens after the turn that ends `messages`, which the model ended with `end_token_id`.

        The messages are normalised, and there is a result for each call of the last. No result can bring a special or
        added token into the conversation: the text of one is tokenised as ordinary text.
        """
        results = [result.encode(errors="backslashreplace").decode() for result in results]  # half a surrogate pair
        first, *rest = self._segments(messages, results)
        terminators = [self._tokenizer.decode([end_token_id]), *self._terminators]
        terminator = next((token for token in terminators if first.text.startswith(token)), "")
        first = Segment(first.text.removeprefix(terminator), is_trusted=True)
        return self._encoder.encode([first, *rest], after_token_id=end_token_id)

    def _find_terminators(self) -> list[str]:
        """Return the tokens that only close a turn. Whichever end token the model sampled stands for such a one.

        Llama may write <|eom_id|> where its template has <|eot_id|>, and OLMo 3's template has one token for the last
        turn and another for the others. GLM's <|observation|> is no terminator, since it opens the results.
        """
        after_question = self._template.render_finished([QUESTION]).rpartition(QUESTION_MARK)[2]
        tokens = [marker.token for marker in find_markers(self._tokenizer, after_question)[:1]]
        return [self._ending.token, *tokens] if self._ending.is_rendered else tokens

    def _segments(self, messages: list[Message], results: Sequence[str]) -> list[Segment]:
        """Return the template's text after the last turn's calls, and in it each result as the template spells it."""
        history = _stand_ins(messages)
        marks = [_RESULT_MARK.format(index) for index in range(len(results))]
        turn_end = self._turn_end(history)
        marked = self._text_after_turn(history, turn_end, marks)
        segments = []
        position = 0
        for index, mark in enumerate(marks):
            start = marked.find(mark, position)
            if start < 0:
                raise self._template.refuse_tools("drops the results of tools")
            before, after = marked[:start], marked[start + len(mark) :]
            # Templates trim or quote a result. With marks for the others, nothing in it can be taken for their text.
            text = self._text_after_turn(history, turn_end, [*marks[:index], results[index], *marks[index + 1 :]])
            has_same_frame = text.startswith(before) and text[start:].endswith(after)
            result = text[start : len(text) - len(after)] if has_same_frame else results[index]
            segments += [Segment(marked[position:start], is_trusted=True), Segment(result, is_trusted=False)]
            position = start + len(mark)
        return [*segments, Segment(marked[position:], is_trusted=True)]

    def _turn_end(self, history: list[Message]) -> str:
        """Return the text of the last turn from its last argument on, without its end token."""
        _, mark, rest = self._template.render_finished(history).partition(_TURN_END_MARK)
        if not mark:
            raise self._template.refuse_tools("has no way to write a tool call")
        return mark + self._ending.finish(rest).removesuffix(self._ending.token)

    def _text_after_turn(self, history: list[Message], turn_end: str, results: Sequence[str]) -> str:
        calls = history[-1]["tool_calls"]
        answers = [_result_message(call, result) for call, result in zip(calls, results, strict=True)]
        text = self._template.render_prompt([*history, *answers])
        if turn_end not in text:
            raise self._template.refuse_tools("writes a tool call in another way once its result follows")
        return text.partition(turn_end)[2]


def _stand_ins(messages: list[Message]) -> list[Message]:
    """Return a conversation without what the model and its tools wrote, which a template might refuse.

    The messages of the system and the user stay, since they may change how a turn opens, as SmolLM3's /no_think does.
    """
    stand_ins: list[Message] = []
    unanswered: list[Message] = []
    num_calls = 0
    for message in messages:
        if message["role"] == "tool" and unanswered:
            stand_ins.append(_result_message(unanswered.pop(0), ANSWER_MARK))
        elif message["role"] != "assistant":
            stand_ins.append({**message, "content": message["content"].replace(_TURN_END_MARK, "")})
        elif "tool_calls" in message:
            calls = [_stand_in_call(call, num_calls + index) for index, call in enumerate(message["tool_calls"])]
            stand_ins.append({"role": "assistant", "content": "", "tool_calls": calls})
            unanswered = list(calls)
            num_calls += len(calls)
        else:
            stand_ins.append({"role": "assistant", "content": ANSWER_MARK})
    stand_ins[-1]["tool_calls"][-1]["function"]["arguments"] = {"argument": _TURN_END_MARK}
    return stand_ins


def _stand_in_call(call: Message, number: int) -> Message:
    """Return a call without arguments. Its name and id are made harmless, since templates repeat them."""
    call_id = str(call.get("id"))
    name = _NOT_IN_A_NAME.sub("_", call["function"]["name"]).replace(_TURN_END_MARK, "_")
    return {
        "type": "function",
        "id": call_id if _CALL_ID.fullmatch(call_id) else f"call{number:05d}",
        "function": {"name": name, "arguments": {}},
    }


def _result_message(call: Message, content: str) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}
