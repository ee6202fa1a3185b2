"""Matching the names of modules against regular expressions from a config or a user, in bounded time."""

import math
import re
import time
from collections.abc import Iterable, Sequence

import regex

# A sane pattern matches in microseconds. One that backtracks badly would take years, and `re` cannot be stopped.
_SECONDS_FOR_A_MATCH = 1.0
_SECONDS_IN_ALL = 30.0
_MAX_REPEATS = 10_000  # `regex` writes counted repeats out as it compiles them


class Patterns:
    """Regular expressions in Python's syntax, each matched at the start of a name, or with `anywhere`, in any part.

    `origin` says in an error where they come from.
    """

    def __init__(self, patterns: Iterable[str], origin: str, *, anywhere: bool = False) -> None:
        self._origin = origin
        self._compiled = [_compile(pattern, origin) for pattern in patterns]
        self._anywhere = anywhere
        self._seconds_spent = 0.0

    def first_match(self, names: Sequence[str]) -> int | None:
        """Return the index of the first pattern that matches any of the names, or None."""
        if not self._compiled or not names:
            return None
        start = time.thread_time()
        found = next((index for index, pattern in enumerate(self._compiled) if self._matches(pattern, names)), None)
        self._seconds_spent += time.thread_time() - start
        if self._seconds_spent > _SECONDS_IN_ALL:
            raise ValueError(f"the patterns in {self._origin} take too long to match; simplify them")
        return found

    def _matches(self, pattern: "regex.Pattern[str]", names: Sequence[str]) -> bool:
        find = pattern.search if self._anywhere else pattern.match
        try:
            return any(find(name, timeout=_SECONDS_FOR_A_MATCH) for name in names)
        except TimeoutError:
            raise ValueError(f"{self._origin} has {pattern.pattern!r}, which takes too long to match") from None


def _compile(pattern: str, origin: str) -> "regex.Pattern[str]":
    if not isinstance(pattern, str):
        raise ValueError(f"{origin} must hold strings, not {pattern!r}")
    counts = re.findall(r"\{(\d{1,10})", "".join(pattern.split()))
    if math.prod(max(int(count), 1) for count in counts) > _MAX_REPEATS:
        raise ValueError(f"{origin} has {pattern!r}, which repeats too often for a module's name")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{origin} has {pattern!r}, which is no regular expression: {error}") from None
