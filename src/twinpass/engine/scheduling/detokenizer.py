"""Turning a sequence's tokens into text as they are sampled, and finding stop strings in it."""

from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 4  # of the prompt, which is enough for the longest character


class Detokenizer:
    """Builds `text` a token at a time, so that streamed and final text are the same string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop_strings: Sequence[str]) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._incomplete: list[int] = []  # tokens that end in the middle of a character
        self._restart(list(prompt[-_CONTEXT_TOKENS:]))

    def add(self, token_id: int) -> str | None:
        """Decode one more token, and return the stop string that it completes, if there is one."""
        self._incomplete.append(token_id)
        try:
            piece = self._stream.step(self._tokenizer, token_id)
        except Exception as error:  # tokenizers raises no narrower class
            # Byte-fallback decoders turn a whole run of bytes invalid at once, even those already given out.
            if "invalid prefix" not in str(error).lower():
                raise
            stop_string = self.flush()
            self._restart([token_id])
            return stop_string
        return None if piece is None else self._append(piece)

    def flush(self) -> str | None:
        """Decode the tokens of an incomplete character as they are, and return the stop string that they complete."""
        if not self._incomplete:
            return None
        return self._append(self._tokenizer.decode(self._incomplete, skip_special_tokens=True))

    def settled_text(self) -> str:
        """Return the text that is safe to stream: all but an ending that may yet become a stop string."""
        longest = max(map(len, self._stop_strings), default=0)
        for start in range(max(len(self.text) - longest, 0), len(self.text)):
            ending = self.text[start:]
            if any(stop_string.startswith(ending) for stop_string in self._stop_strings):
                return self.text[:start]
        return self.text

    def _append(self, piece: str) -> str | None:
        """Extend the text. If that completes a stop string, cut the text before the earliest one and return it."""
        searched = len(self.text)
        self.text += piece
        self._incomplete = []
        matches = []
        for stop_string in self._stop_strings:
            start = self.text.find(stop_string, max(searched - len(stop_string) + 1, 0))
            if start >= 0:
                matches.append((start, stop_string))
        if not matches:
            return None
        start, stop_string = min(matches)
        self.text = self.text[:start]
        return stop_string

    def _restart(self, context: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        # Context keeps the leading space that SentencePiece drops at the start of a text. It must be whole characters.
        while context and "\ufffd" in self._tokenizer.decode(context, skip_special_tokens=True):
            context = context[1:]
        self._stream = DecodeStream(context, skip_special_tokens=True)
