"""The `<think>` block, which a prompt may open or close, and which a record may keep in an answer's content."""

import re
from typing import NamedTuple

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"

# RWKV's prompts stop before a tag's last character.
_PROMPT_END = re.compile(r"(<think>?\s*(</think>?\s*)?|</think>\s*)\Z")
_PROMPT_END_LENGTH = 64
_EMPTY_BLOCK = re.compile(r"(<think>)?\s*</think>\s*")


class Block(NamedTuple):
    """The text between the tags, and the blanks after them."""

    reasoning: str
    gap: str

    def write(self, turn: str) -> str:
        """Return a turn with this block at its start, in place of an empty one."""
        text = turn.lstrip()
        indent = turn[: len(turn) - len(text)]
        if empty_block := _EMPTY_BLOCK.match(text):
            text = text[empty_block.end() :]
        return f"{indent}{OPEN_TAG}{self.reasoning}{CLOSE_TAG}{self.gap}{text}"


def split_block(text: str) -> tuple[Block | None, str]:
    """Return the block with which a text begins, whose opening tag may be missing, and the rest of the text."""
    reasoning, tag, rest = text.partition(CLOSE_TAG)
    if not tag:
        return None, text
    if reasoning.lstrip().startswith(OPEN_TAG):
        reasoning = reasoning.lstrip().removeprefix(OPEN_TAG)
    answer = rest.lstrip()
    return Block(reasoning, gap=rest[: len(rest) - len(answer)]), answer


def prompt_tags(prompt: str) -> str:
    """Return the tags with which a prompt ends, with their blanks, or an empty string."""
    tags = _PROMPT_END.search(prompt[-_PROMPT_END_LENGTH:])
    return tags[0] if tags else ""


def is_closed(tags: str) -> bool:
    """Return whether a prompt's tags leave no room for reasoning."""
    return CLOSE_TAG[:-1] in tags


def continue_tags(tags: str, turn: str, gap: str) -> str | None:
    """Return what follows a prompt's tags in a turn that was written without regard to them.

    The result is None if the turn has reasoning and the tags are closed. `gap` follows a block that the turn lacks.
    """
    has_block = turn.lstrip().startswith((OPEN_TAG, CLOSE_TAG))
    block, answer = split_block(turn) if has_block else (None, turn)
    rest_of_tag = "" if tags.rstrip().endswith(">") else ">"
    if is_closed(tags):
        return None if block and block.reasoning.strip() else rest_of_tag + answer
    block = block or Block("\n", gap)
    reasoning = block.reasoning.removeprefix(tags[len(tags.rstrip()) :]) if block.reasoning.strip() else block.reasoning
    return f"{rest_of_tag}{reasoning}{CLOSE_TAG}{block.gap}{answer}"
