"""Turning a sequence's tokens into text as they are sampled, and finding stop strings in it."""

from collections.abc import Iterable, Sequence
from typing import Any

from .token_decoder import TokenDecoder

_Match = tuple[int, str]  # where in the text a stop string begins, and that string


class Detokenizer:
    """Builds `text` a token at a time, so that streamed and final text are the same string.

    The text has no special tokens. A stop string that spells one out is therefore also looked for in the end of the
    text as it would read with them.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop_strings: Sequence[str]) -> None:
        self.text = ""
        self._decoder = TokenDecoder(tokenizer, prompt)
        self._stop_strings = stop_strings
        self._longest_stop = max(map(len, stop_strings), default=0)
        self._stops_with_special: set[str] = set()  # those that spell out a special token which has occurred
        self._marked_ending = ""  # the end of the text with its special tokens
        self._marked_places: list[int] = []  # for each character of that, its place in `text`

    def add(self, token_id: int) -> str | None:
        """Decode one more token, and return the stop string that it completes, if there is one."""
        piece = self._decoder.step(token_id)
        special_token = self._decoder.textless_tokens.get(token_id)
        if special_token and self._stop_strings:
            return self._add_special(special_token)
        return self._append(piece)

    def add_stop_token(self, token_id: int) -> str | None:
        """Take a token that ends the sequence and adds no text. Return the stop string that spells it out, if any."""
        if not self._stop_strings:
            return None
        special_token = self._decoder.spelling_if_textless(token_id)
        return self._add_special(special_token) if special_token else None

    def flush(self) -> str | None:
        """Decode the tokens of an incomplete character as they are, and return the stop string that they complete."""
        return self._append(self._decoder.flush())

    def settled_text(self) -> str:
        """Return the text that is safe to stream: all but an ending that may yet become a stop string."""
        if not self._stop_strings:
            return self.text
        end = self._start_of_unfinished_stop(self.text)
        marked_end = self._start_of_unfinished_stop(self._marked_ending)
        if marked_end < len(self._marked_ending):
            end = min(end, self._marked_places[marked_end])
        return self.text[:end]

    def _append(self, piece: str) -> str | None:
        """Extend the text. If that completes a stop string, cut the text before the earliest one and return it."""
        searched = len(self.text)
        self.text += piece
        if not (piece and self._stop_strings):
            return None
        matches = _find_stops(self.text, self._stop_strings, searched)
        return self._cut_at_first(matches + self._extend_marked(piece, range(searched, len(self.text))))

    def _add_special(self, special_token: str) -> str | None:
        self._stops_with_special.update(stop for stop in self._stop_strings if special_token in stop)
        return self._cut_at_first(self._extend_marked(special_token, [len(self.text)] * len(special_token)))

    def _extend_marked(self, piece: str, places: Iterable[int]) -> list[_Match]:
        """Add to the ending that has special tokens, and return the stop strings with such tokens that it completes."""
        searched = len(self._marked_ending)
        ending = self._marked_ending + piece
        ending_places = [*self._marked_places, *places]
        self._marked_ending = ending[-self._longest_stop :]
        self._marked_places = ending_places[-self._longest_stop :]
        return [(ending_places[start], stop) for start, stop in _find_stops(ending, self._stops_with_special, searched)]

    def _cut_at_first(self, matches: list[_Match]) -> str | None:
        if not matches:
            return None
        start, stop_string = min(matches)
        self.text = self.text[:start]
        return stop_string

    def _start_of_unfinished_stop(self, text: str) -> int:
        """Return where the longest ending of a text begins that is the start of a stop string, or else its length."""
        earliest = len(text)
        for stop_string in self._stop_strings:
            start = text.find(stop_string[0], max(len(text) - len(stop_string), 0), earliest)
            while start >= 0 and not stop_string.startswith(text[start:]):
                start = text.find(stop_string[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest


def _find_stops(text: str, stop_strings: Iterable[str], searched: int) -> list[_Match]:
    """Return the first occurrence of each stop string that reaches beyond the first `searched` characters."""
    starts = ((text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in stop_strings)
    return [(start, stop) for start, stop in starts if start >= 0]
