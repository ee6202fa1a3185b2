"""The text that a model must write after a prompt, in order to say an assistant's message.

For most templates that is the rendering with the message, less the prompt. The rest of this file is for templates
whose prompt is not the start of that rendering, or which leave reasoning out of it.
"""

from os.path import commonprefix

from . import thinking
from .marks import REASONING_MARK, mark_parts
from .messages import Message
from .rendering import ANSWER, ANSWER_MARK, QUESTION, QUESTION_MARK, ChatTemplate
from .turn_ends import TurnEnds

_MAX_QUOTED_CHARACTERS = 40  # of a rendering, in an error
_THINKING_IS_OFF = (
    "the chat template drops its reasoning, or its prompt leaves no room for any; remove the reasoning, turn thinking "
    "on in chat_template_kwargs if the template has such a switch (often enable_thinking), or name another template"
)


class TurnWriter:
    """Writes the turn that follows one history. `prompt` is the text that the engine builds for that history."""

    def __init__(self, template: ChatTemplate, ends: TurnEnds, history: list[Message]) -> None:
        self.prompt = template.render_prompt(history)
        self._template = template
        self._ends = ends
        self._history = history
        self._tags = thinking.prompt_tags(self.prompt)
        self._gap = "\n" if ends.answer.token == "\n\n" else "\n\n"  # a blank line would end RWKV's turn

    def write(self, message: Message) -> str:
        """Return the text from the end of the prompt to the turn's end token, or raise if it would lack a part."""
        message, block = self._take_reasoning(message)
        turn = self._continuation(message, block)
        if turn is None:
            raise ValueError(
                "the chat template's prompt is not the start of its rendering of the turn, and the two cannot be "
                f"joined ({self._describe_difference(message)}); correct the template, or name another"
            )
        ending = self._ends.tool_call if "tool_calls" in message else self._ends.answer

        if message.keys() & {"tool_calls", "reasoning_content"} or message["content"].strip() not in turn:
            marked_message, parts = mark_parts(message, keep_text=False)
            marked_turn = self._continuation(marked_message, block=None) or ""
            before_end = ending.finish(marked_turn).partition(ending.token)[0] if ending.token.strip() else marked_turn
            for mark, part in parts.items():
                if mark not in before_end:
                    raise ValueError(f"the chat template drops its {part}; remove that, or name another template")
        return ending.finish(turn)

    def _describe_difference(self, message: Message) -> str:
        """Quote the prompt, and the rendering with the message, from where they first differ."""
        rendered = self._render_with(message)
        start = len(commonprefix([self.prompt, rendered]))  # noqa: RUF071, since these are not paths
        excerpt = slice(start, start + _MAX_QUOTED_CHARACTERS)
        return f"the prompt has {self.prompt[excerpt]!r} where the rendering has {rendered[excerpt]!r}"

    def _take_reasoning(self, message: Message) -> tuple[Message, thinking.Block | None]:
        """Return the message with its reasoning in the field if the template writes that, and else as a block."""
        knows_tags = bool(self._tags) or thinking.CLOSE_TAG in self._template.source
        bare_message = dict(message)
        reasoning = bare_message.pop("reasoning_content", "")
        block = thinking.Block(f"\n{reasoning.strip()}\n", self._gap) if reasoning.strip() else None
        if block is None and knows_tags and self._has_inline_reasoning(message["content"]):
            block, bare_message["content"] = thinking.split_block(message["content"])
            reasoning = block.reasoning.strip() if block else ""
        if not reasoning.strip():
            return bare_message, block

        trial = {**mark_parts(bare_message, keep_text=False)[0], "reasoning_content": REASONING_MARK}
        if REASONING_MARK in (self._continuation(trial, block=None) or ""):
            return {**bare_message, "reasoning_content": reasoning}, None
        if not knows_tags or thinking.is_closed(self._tags):
            raise ValueError(_THINKING_IS_OFF)
        return bare_message, block

    def _has_inline_reasoning(self, content: str) -> bool:
        """Return whether a closing tag in the content ends reasoning. An answer may also just mention the tag."""
        if thinking.CLOSE_TAG not in content:
            return False
        if content.lstrip().startswith(thinking.OPEN_TAG) or (self._tags and not thinking.is_closed(self._tags)):
            return True
        trial = {"role": "assistant", "content": REASONING_MARK + thinking.CLOSE_TAG + ANSWER_MARK}
        return trial["content"] not in self._template.render_finished([*self._history, trial])

    def _continuation(self, message: Message, block: thinking.Block | None) -> str | None:
        """Return the text after the prompt, as the template ends it, or None if the message cannot follow it."""
        turn = self._continuation_in_place(message, block)
        if turn is not None:
            return turn
        stand_in = _StandInWriter(self._template, self._ends)
        return stand_in._continuation_in_place(message, block) if stand_in._tags == self._tags else None

    def _continuation_in_place(self, message: Message, block: thinking.Block | None) -> str | None:
        rendered = self._render_with(message)
        if block is None and rendered.startswith(self.prompt):
            return rendered[len(self.prompt) :]

        has_reasoning = "reasoning_content" in message
        if block is None and not has_reasoning:
            # If the prompt opens the reasoning, the template knows best how to close it.
            with_reasoning = self._render_with({**message, "reasoning_content": REASONING_MARK})
            if with_reasoning.startswith(self.prompt + REASONING_MARK):
                return with_reasoning[len(self.prompt + REASONING_MARK) :]

        stem = self.prompt.removesuffix(self._tags)
        if self._tags:
            stem = stem if rendered.startswith(stem) else stem.rstrip()
        elif not rendered.startswith(stem) and not has_reasoning:
            # The prompt may add something that a finished turn lacks, such as Gemma 4's empty thought.
            header, mark, _ = self._render_with(ANSWER).rpartition(ANSWER_MARK)
            stem = header if mark and header in self.prompt else stem
        if not rendered.startswith(stem):
            return None
        turn = rendered[len(stem) :]
        if block is not None:
            turn = block.write(turn)
        return thinking.continue_tags(self._tags, turn, self._gap) if self._tags else turn

    def _render_with(self, message: Message) -> str:
        return self._template.render_finished([*self._history, message])


class _StandInWriter(TurnWriter):
    """Writes a turn after a single question, and looks only at what follows that question.

    It is for templates that rewrite the history once the turn is there, as gpt-oss's does with earlier reasoning.
    """

    def __init__(self, template: ChatTemplate, ends: TurnEnds) -> None:
        super().__init__(template, ends, [QUESTION])
        self.prompt = self.prompt.rpartition(QUESTION_MARK)[2]

    def _render_with(self, message: Message) -> str:
        return super()._render_with(message).rpartition(QUESTION_MARK)[2]
