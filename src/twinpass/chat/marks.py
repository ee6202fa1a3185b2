"""Finds out whether a template drops a part of a conversation.

Templates trim, escape and quote what they write, so a part cannot be looked for by its text. It is given a mark.
"""

from copy import copy

from .messages import Message
from .rendering import ChatTemplate

REASONING_MARK = "TwinpassReasoning"


def mark_parts(message: Message, *, keep_text: bool, number: int = 0) -> tuple[Message, dict[str, str]]:
    """Return a copy of a message with a mark in each part that says something, and the parts' names by their marks.

    `number` sets these marks apart from those of other messages. With `keep_text` the content precedes its mark.
    """
    parts: dict[str, str] = {}

    def new_mark(part: str) -> str:
        mark = f"TwinpassMessage{number}Part{len(parts)}End"
        parts[mark] = part
        return mark

    marked = dict(message)
    if message["content"].strip():
        marked["content"] = (message["content"] if keep_text else "") + new_mark("content")
    if "reasoning_content" in message and not keep_text:
        marked["reasoning_content"] = new_mark("reasoning")
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for index, call in enumerate(message["tool_calls"]):
            function = {**call["function"], "name": new_mark(f"tool_calls (call {index})")}
            if function["arguments"]:
                function["arguments"] = {"argument": new_mark(f"tool_calls (the arguments of call {index})")}
            marked["tool_calls"].append({**call, "function": function})
    return marked, parts


def check_context(template: ChatTemplate, messages: list[Message], learnt: list[int]) -> None:
    """Raise unless the prompts show the tools, and each message that comes before a turn and is not learnt itself.

    `learnt` has the indices of the learnt turns, in order. Templates may drop the reasoning of earlier turns.
    """
    history = messages[: learnt[-1]]
    if template.tools:
        without_tools = copy(template)
        without_tools.tools = None
        if without_tools.render_prompt(history) == template.render_prompt(history):
            raise ValueError("the chat template drops the 'tools'; remove them, or name a template that writes tools")

    marked_history = list(history)
    parts_by_index = {}
    for index in sorted(set(range(len(history))) - set(learnt)):
        marked_history[index], parts_by_index[index] = mark_parts(history[index], keep_text=True, number=index)
    last_prompt = template.render_prompt(marked_history)
    for index, parts in parts_by_index.items():
        for mark, part in parts.items():
            if mark in last_prompt:
                continue
            next_turn = next(turn for turn in learnt if turn > index)
            if mark not in template.render_prompt(marked_history[:next_turn]):
                raise ValueError(
                    f"the chat template drops the {part} of message {index}, whose role is "
                    f"{history[index]['role']!r}; change or remove the message, or name another template"
                )
