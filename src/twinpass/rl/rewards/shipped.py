"""The rewards that come with twinpass. Each gives 1 or 0, and None where a record has no answer to compare with."""

import logging
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...checks import real
from ..episodes import Messages
from .answers import completion_text, final_answer, final_number, plain_answer, without_reasoning
from .numerals import only_number

logger = logging.getLogger(__name__)

Completions = Sequence[str | Messages]

_FLOAT_TOLERANCE = 1e-12  # a float cannot hold a third
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


def exact_match(
    completions: Completions, answer: Sequence[Any], *, ignore_case: bool = False, **columns: Any
) -> list[float | None]:
    """Give 1 where a completion, or the final answer in it, is the record's `answer`, or one of a list of them."""
    return [
        _compare_texts(without_reasoning(completion_text(completion)), references, ignore_case)
        for completion, references in zip(completions, answer, strict=True)
    ]


def number_match(
    completions: Completions, answer: Sequence[Any], *, rel_tol: float = 0.0, **columns: Any
) -> list[float | None]:
    """Give 1 where a completion's final number is that of the record's `answer`, or is within the share `rel_tol`."""
    real("rel_tol", rel_tol, low=0, high=1)
    return [
        _compare_numbers(without_reasoning(completion_text(completion)), references, rel_tol)
        for completion, references in zip(completions, answer, strict=True)
    ]


def regex_match(pattern: str | re.Pattern[str]) -> Callable[..., list[float | None]]:
    """Return a reward that gives 1 where `pattern` is found in a completion. In a string, `.` also matches a line end.

    If the pattern has a group `(?P<answer>...)`, what that holds in the last match must also be the record's `answer`.
    """
    compiled = _compile(pattern)
    reward = partial(_match_answer if "answer" in compiled.groupindex else _match_format, compiled)
    reward.__name__ = "regex_match"  # type: ignore[attr-defined]
    return reward


SHIPPED_REWARDS: dict[str, Callable[..., Any]] = {
    "exact_match": exact_match,
    "number_match": number_match,
    "regex_match": regex_match,
}


def _compile(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if isinstance(pattern, re.Pattern):
        return pattern
    if not isinstance(pattern, str) or not pattern:
        raise ValueError(f"the pattern must be a string that is not empty, not {pattern!r}")
    if "\b" in pattern:
        raise ValueError(r"\b in the pattern has become a backspace; write r'...' in Python, or single quotes in YAML")
    try:
        return re.compile(pattern, re.DOTALL)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern is not a regular expression: {error}") from None


def _match_format(pattern: re.Pattern[str], /, completions: Completions, **columns: Any) -> list[float | None]:
    return [float(pattern.search(completion_text(completion)) is not None) for completion in completions]


def _match_answer(
    pattern: re.Pattern[str], /, completions: Completions, answer: Sequence[Any], **columns: Any
) -> list[float | None]:
    rewards = []
    for completion, references in zip(completions, answer, strict=True):
        matches = list(pattern.finditer(completion_text(completion)))
        found = (matches[-1]["answer"] or "") if matches else ""
        rewards.append(_compare_texts(found, references, ignore_case=bool(pattern.flags & re.IGNORECASE)))
    return rewards


def _references(value: Any) -> list[Any]:
    """Return the answers that a record accepts, each a string or a number."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    references = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, dict) and "role" in item:  # the answer is a message
            item = item.get("content")
        if isinstance(item, dict | list):
            raise ValueError(f"an answer must be a text, a number or a list of these, not {item!r:.60}")
        if item is not None and item == item and str(item).strip():  # pandas has NaN for an empty cell
            references += [item, *_other_spellings(item)]
    return references


def _other_spellings(reference: Any) -> list[str]:
    """Return how an answer may have been written before a table changed its type.

    pandas makes floats of a column of integers that has an empty cell, and writes them to a CSV file as "42.0".
    """
    text = str(reference).strip()
    if isinstance(reference, bool):
        return [text.lower()]
    if _WHOLE_FLOAT.fullmatch(text):
        return [text.removesuffix(".0")]
    if not isinstance(reference, float):
        return []
    spellings = [text]
    if not reference.is_integer() and float(np.float32(reference)) == reference:  # 0.1 has become 0.10000000149
        spellings.append(str(np.float32(reference)))
    return [format(Decimal(spelling), "f") for spelling in spellings]  # without an exponent


def _compare_texts(text: str, answer: Any, ignore_case: bool) -> float | None:
    references = _references(answer)
    if not references:
        return None
    given = _plain_forms(text, ignore_case)
    return float(any(given & _plain_forms(without_reasoning(str(reference)), ignore_case) for reference in references))


def _plain_forms(text: str, ignore_case: bool) -> set[str]:
    """Return a whole text and its final answer as they are compared. An empty one matches nothing, and is left out."""
    forms = {plain_answer(text), plain_answer(final_answer(text) or "")}
    forms.discard("")
    return {form.casefold() for form in forms} if ignore_case else forms


def _compare_numbers(text: str, answer: Any, rel_tol: float) -> float | None:
    found = final_number(text)
    outcomes = []
    for reference in _references(answer):
        expected = _reference_number(str(reference))
        if expected is not None:
            tolerance = max(rel_tol, _FLOAT_TOLERANCE) if isinstance(reference, float) else rel_tol
            outcomes.append(found is not None and abs(found - expected) <= Fraction(tolerance) * abs(expected))
    return float(any(outcomes)) if outcomes else None


@lru_cache(maxsize=4096)  # so that an answer's warning is not repeated for each of its completions
def _reference_number(reference: str) -> Fraction | None:
    """Return the number of a record's answer, which may be a worked solution that marks or announces its result."""
    text = without_reasoning(reference)
    number = only_number(text) if final_answer(text) is None else final_number(text)
    if number is None:
        logger.warning("number_match gives None for the answer %.80r, which is not one number.", reference)
    return number
