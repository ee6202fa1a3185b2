"""Finds the final answer in what a model has written."""

import re
import unicodedata
from fractions import Fraction

from ..episodes import Messages
from .numerals import LATEX_TEXT, NUMBER, only_number, prose_number

_ANSWER_PHRASE = re.compile(r"\banswer(?:\s+is\b\**:?|\** ?:)(?:\*\*(?=\s))?\s*", re.IGNORECASE)
# As in "to find what the answer is, add" and "check that the answer is right", the phrase may announce nothing.
_LEADS_TO_NO_ANSWER = re.compile(r"\b(?:what|whether|if|(?:check|verify|ensure|sure)(?: that)?) (?:\w+ ){1,2}\Z", re.I)
_ENDS_CLAUSE = re.compile(r"[,.;?!](?:\s|\Z)")
_LEAD_CHARACTERS = 40
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_WRAPPERS = (("**", "**"), ("$", "$"), ("`", "`"), (r"\(", r"\)"), (r"\[", r"\]"))


def completion_text(completion: str | Messages) -> str:
    """Return a completion's text, which of a conversation is that of the assistant's last message."""
    if isinstance(completion, str):
        return completion
    contents = [message.get("content") for message in completion if message["role"] == "assistant"]
    return (contents[-1] or "") if contents else ""


def without_reasoning(text: str) -> str:
    """Return what follows `</think>`. A text that never closes its `<think>` has given no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def marked_answer(text: str) -> str | None:
    """Return what the last `<answer>` tag or `\\boxed{}` holds, or what follows `####` on the last line."""
    before, closing_tag, _ = text.rpartition("</answer>")
    if closing_tag and "<answer>" in before:
        tagged = before.rpartition("<answer>")[2]
        boxed = _last_box(tagged)
        return tagged if boxed is None else boxed
    boxed = _last_box(text)
    if boxed is not None:
        return boxed
    _, hashes, rest = text.rpartition("####")
    first_line, _, later_lines = rest.strip().partition("\n")
    # The hashes may also begin a heading in Markdown, as in "#### Step 1: add".
    is_heading = (later_lines or ":" in first_line) and not NUMBER.fullmatch(first_line.strip())
    return first_line if hashes and not is_heading else None


def announced_answer(text: str) -> str | None:
    """Return the rest of the line after the last "answer is" or "Answer:" that announces one."""
    phrases = list(filter(_announces, _ANSWER_PHRASE.finditer(text)))
    return text[phrases[-1].end() :].partition("\n")[0] if phrases else None


def final_answer(text: str) -> str | None:
    """Return the answer that a text marks, or else the one that it announces."""
    marked = marked_answer(text)
    return announced_answer(text) if marked is None else marked


def plain_answer(answer: str) -> str:
    """Return an answer without a final full stop, without the markup around it, and with single spaces."""
    answer = " ".join(unicodedata.normalize("NFC", LATEX_TEXT.sub(r"\1", answer)).split())
    answer = answer.removesuffix(".") or answer
    for opening, closing in _WRAPPERS:
        if answer.startswith(opening) and answer.endswith(closing) and len(answer) > len(opening + closing):
            answer = answer[len(opening) : -len(closing)].strip()
    return answer.removesuffix(".") or answer


def final_number(text: str) -> Fraction | None:
    """Return the number that is marked as the answer, or else the one that is announced, or else the last."""
    marked = marked_answer(text)
    if marked is not None:
        return only_number(marked)
    return prose_number(text, announced_answer(text) or "")


def _announces(phrase: re.Match[str]) -> bool:
    text = phrase.string
    lead_start = max(phrase.start() - _LEAD_CHARACTERS, 0)
    is_incidental = _LEADS_TO_NO_ANSWER.search(text, lead_start, phrase.start()) or _ENDS_CLAUSE.match(
        text, phrase.end()
    )
    return ":" in phrase[0] or not is_incidental


def _last_box(text: str) -> str | None:
    """Return what the last box holds, which is nothing if the text was cut off inside it."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    start = boxes[-1].end()
    depth = 1
    for position in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[position], 0)
        if depth == 0:
            return text[start:position]
    return ""
