"""Finds the final answer in what a model has written, and the number in an answer."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from ..episodes import Messages

_ANSWER_PHRASE = re.compile(r"\banswer(?:\s+is\b\**:?|\** ?:)(?:\*\*(?=\s))?\s*", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_WRAPPERS = (("**", "**"), ("$", "$"), ("`", "`"), (r"\(", r"\)"), (r"\[", r"\]"))

_DIGIT_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3})")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))")
_POWER_OF_A_UNIT = re.compile(r"(?<=[A-Za-z]m|ft|in| m)\^(?:\d|\{\d\})")
_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+"
# A hyphen after a word or a number is no sign, as in "10-3". Digits after a letter are no number, as in "H2O".
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![A-Za-z\d)\]-])-(?:\\?\$|[£€])?)?
    (?<![A-Za-z\d])(?P<numerator>(?:{_UNSIGNED})(?:[eE][-+]?(?P<exponent>\d+))?)
    (?:[ ]?/[ ]?(?P<denominator>{_UNSIGNED}))?""",
    re.VERBOSE,
)
_FORMULA = re.compile(
    r"""\\(?:sqrt|pi|[dt]?frac|log|ln|sin|cos|tan|infty|pm)(?![a-z]) | [√π±]
    | \b[a-z]\s*[-+*^]\s*\d | \d\s*[-+*^]\s*[a-z]\b | \d[xyzn]\b  # a variable beside the number""",
    re.VERBOSE,
)
_CALCULATION = re.compile(r"(?:[^A-Za-z,.=]|[,.]\d|\\[a-z]+|\b[A-Za-z]\b)*+=")  # up to an "=", and without words
# Arithmetic on larger numbers than these is slow.
_MAX_NUMBER_CHARACTERS = 10_000
_MAX_EXPONENT_DIGITS = 3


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
    is_heading = (later_lines or ":" in first_line) and not _NUMBER.fullmatch(first_line.strip())
    return first_line if hashes and not is_heading else None


def announced_answer(text: str) -> str | None:
    """Return the rest of the line after the last "answer is" or "Answer:"."""
    phrases = list(_ANSWER_PHRASE.finditer(text))
    return text[phrases[-1].end() :].partition("\n")[0] if phrases else None


def plain_answer(answer: str) -> str:
    """Return an answer without a final full stop, without the markup around it, and with single spaces."""
    answer = " ".join(unicodedata.normalize("NFC", _LATEX_TEXT.sub(r"\1", answer)).split())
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
    announced = announced_answer(text) or ""
    while calculation := _CALCULATION.match(announced):  # as in "The answer is 5 + 3 = 8"
        announced = announced[calculation.end() :]
    numbers = _find_numbers(_plain_numerals(announced))[:1] or _find_numbers(_plain_numerals(text))[-1:]
    return _value(numbers[0]) if numbers else None


def only_number(answer: str) -> Fraction | None:
    """Return the number in a short answer, such as "x = 5 cm". A choice of several, or a formula, is no number."""
    answer = _plain_numerals(answer.rpartition("=")[2])
    numbers = _find_numbers(answer)
    return _value(numbers[0]) if len(numbers) == 1 and not _FORMULA.search(answer) else None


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


def _plain_numerals(text: str) -> str:
    """Return a text in which the numbers of LaTeX and of typography are spelt as on a keyboard."""
    text = _LATEX_TEXT.sub(r" \1", text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-"))
    text = _DIGIT_GROUP_SEPARATOR.sub(",", _POWER_OF_A_UNIT.sub("", text))
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)  # the digits of a mixed number must not run together
    return _LATEX_FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text)


def _find_numbers(text: str) -> list[re.Match[str]]:
    return list(_NUMBER.finditer(text))


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_NUMBER_CHARACTERS or len(number["exponent"] or "") > _MAX_EXPONENT_DIGITS:
        return None
    numerator = Fraction(Decimal(number["numerator"].replace(",", "")))
    denominator = Fraction(Decimal((number["denominator"] or "1").replace(",", "")))
    if denominator == 0:
        return None
    return (-numerator if number["minus"] else numerator) / denominator
