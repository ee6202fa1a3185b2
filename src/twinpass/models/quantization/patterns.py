"""Matching the names of modules against regular expressions that come from a config or a user."""

import regex

_TIMEOUT_SECONDS = 1.0  # A sane pattern takes microseconds, and one that backtracks badly would take years.


def check_pattern(pattern: object, origin: str) -> str:
    """Return the pattern if it is a regular expression. `origin` says where it was found."""
    if not isinstance(pattern, str):
        raise ValueError(f"{origin} must hold strings, not {pattern!r}")
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{origin} has {pattern!r}, which is no regular expression: {error}") from None
    return pattern


def matches(pattern: str, name: str, *, anywhere: bool = False) -> bool:
    """Return whether the pattern matches the start of the name, or with `anywhere`, any part of it."""
    find = regex.search if anywhere else regex.match
    try:
        return find(pattern, name, timeout=_TIMEOUT_SECONDS) is not None
    except TimeoutError:
        raise ValueError(f"the pattern {pattern!r} takes too long to match {name}; simplify it") from None
