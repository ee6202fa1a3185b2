"""Decoding tokens one at a time, in constant work for each, whatever the tokens are."""

from collections.abc import Sequence
from typing import Any

_REPLACEMENT = "\ufffd"  # what bytes decode to that are no whole character
_CONTEXT_TOKENS = 4  # enough for the longest character
_MAX_INCOMPLETE_TOKENS = 32


class TokenDecoder:
    """Gives the text of each new token, without special tokens. The pieces join to the text of all the tokens.

    `tokenizers.DecodeStream` keeps every token since the last whole character, and decodes them all again at each step.
    So it is not given a token that is known to have no text, and a long run of invalid bytes is decoded here instead,
    through a window of its last few tokens.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self.textless_tokens: dict[int, str] = {}  # `spelling_if_textless` of those that have been met
        self._tokenizer = tokenizer
        self._incomplete: list[int] = []  # tokens whose text does not end in a whole character yet
        self._released: str | None = None  # in a long run of those, the start of their text that has been given out
        self._restart(list(prompt[-_CONTEXT_TOKENS:]))

    def step(self, token_id: int) -> str:
        """Take a token, and return the text that it completes."""
        if token_id in self.textless_tokens:
            return ""
        if self._released is None:
            piece = self._step_stream(token_id)
            if piece is not None:
                return piece
        spelling = self.spelling_if_textless(token_id)
        if spelling is not None:
            self.textless_tokens[token_id] = spelling
            return ""
        self._incomplete.append(token_id)
        if self._released is None and len(self._incomplete) < _MAX_INCOMPLETE_TOKENS:
            return ""
        return self._slide_window()

    def flush(self) -> str:
        """Return the text of the tokens that end in the middle of a character, as they are."""
        text = self._decode(self._incomplete) if self._incomplete else ""
        piece = self._unreleased(text)
        self._incomplete = []
        self._released = None
        return piece

    def spelling_if_textless(self, token_id: int) -> str | None:
        """Return a special token's spelling, "" for an id that the tokenizer lacks, and None for any other token."""
        if self._decode([token_id]):
            return None
        spelling = self._tokenizer.decode([token_id], skip_special_tokens=False)
        is_leading_space = not spelling and self._tokenizer.id_to_token(token_id) is not None
        return None if is_leading_space else spelling

    def _step_stream(self, token_id: int) -> str | None:
        try:
            piece = self._stream.step(self._tokenizer, token_id)
        except Exception as error:  # tokenizers raises no narrower class
            # Byte-fallback decoders turn a whole run of bytes invalid at once, even those already given out.
            if "invalid prefix" not in str(error).lower():
                raise
            self._incomplete.append(token_id)
            self._restart([token_id])
            return self.flush()
        if piece is not None:
            self._incomplete = []
        return piece

    def _slide_window(self) -> str:
        """Give out all of the run but its last character, which the next token may complete, or end the run."""
        text = self._decode(self._incomplete)
        window = self._incomplete[-_CONTEXT_TOKENS:]
        if not text.endswith(_REPLACEMENT):
            self._restart(window)
            return self.flush()
        piece = self._unreleased(text[:-1])
        self._incomplete = window
        self._released = self._decode(window)[:-1]
        return piece

    def _unreleased(self, text: str) -> str:
        """Return the text less its start that has been given out, as far as that still reads the same."""
        released = self._released or ""
        while not text.startswith(released):
            released = released[:-1]
        return text[len(released) :]

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)

    def _restart(self, context: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        # Context keeps the leading space that SentencePiece drops at the start of a text. It must be whole characters.
        while context and _REPLACEMENT in self._decode(context):
            context = context[1:]
        self._stream = DecodeStream(context, skip_special_tokens=True)
