"""Incremental text for one sample, cut at stop strings."""

from collections.abc import Sequence
from typing import Any


class Text:
    """Streamed and final text are the same string, built here a token at a time."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.value = ""
        self._tokenizer, self._stops = tokenizer, stops
        self._held: list[int] = []  # tokens that end in an incomplete character
        self._restart(list(prompt[-4:]))

    def add(self, token: int) -> str | None:
        """Returns the stop string that this token completes, if any."""
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception as error:  # tokenizers raises no narrower class
            # Byte-fallback decoders turn a whole run of bytes invalid at once, even those already given out.
            if "invalid prefix" not in str(error).lower():
                raise
            stop = self.flush()
            self._restart([token])
            return stop
        return None if piece is None else self._append(piece)

    def flush(self) -> str | None:
        return self._append(self._tokenizer.decode(self._held, skip_special_tokens=True)) if self._held else None

    def settled(self) -> str:
        """The text less any end that may yet become a stop string."""
        for start in range(max(len(self.value) - max(map(len, self._stops), default=0), 0), len(self.value)):
            if any(stop.startswith(self.value[start:]) for stop in self._stops):
                return self.value[:start]
        return self.value

    def _append(self, piece: str) -> str | None:
        known, self._held = len(self.value), []
        self.value += piece
        if not self._stops:
            return None
        found = [
            (at, stop) for stop in self._stops if (at := self.value.find(stop, max(known - len(stop) + 1, 0))) >= 0
        ]
        if not found:
            return None
        at, stop = min(found)
        self.value = self.value[:at]
        return stop

    def _restart(self, context: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        # Context keeps the leading space that SentencePiece drops at the start of a text. It must be whole characters.
        while context and "\ufffd" in self._tokenizer.decode(context, skip_special_tokens=True):
            context = context[1:]
        self._stream = DecodeStream(context, skip_special_tokens=True)
