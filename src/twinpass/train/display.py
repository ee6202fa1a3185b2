"""Users' text, made fit to be shown in a terminal or a log."""

import re

_MAX_PRINTED_CHARACTERS = 600
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def shorten(text: str, max_characters: int) -> str:
    """Return a text with its middle left out if it is much longer than `max_characters`."""
    num_hidden = len(text) - max_characters
    if num_hidden <= 100:
        return text
    half = max_characters // 2
    return f"{text[:half]} … {num_hidden:,} more characters … {text[-half:]}"


def escape(text: str) -> str:
    """Return a text with its control characters spelt out, apart from tabs and line feeds."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def printable(text: str) -> str:
    """Return a text shortened to a few lines, with its control characters spelt out."""
    return escape(shorten(text, _MAX_PRINTED_CHARACTERS))
