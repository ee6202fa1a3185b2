"""Tokenises text of which some parts come from outside, so that those parts cannot forge a turn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_SEPARATOR = "\ue000"  # a private-use character, which no vocabulary joins to what follows


class Segment(NamedTuple):
    """A part of a text. In one that is not trusted, the text of a special or added token is just text."""

    text: str
    is_trusted: bool


def encode_continuation(tokenizer: Any, text: str) -> list[int]:
    """Tokenise a text without the space that SentencePiece's tokenizers put before the start of one."""
    separator_ids = tokenizer.encode(_SEPARATOR, add_special_tokens=False)
    token_ids = tokenizer.encode(_SEPARATOR + text, add_special_tokens=False, verbose=False)
    if token_ids[: len(separator_ids)] == separator_ids:
        return token_ids[len(separator_ids) :]
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


class SegmentEncoder:
    """Tokenises segments as one text, and then spells out each added token that an untrusted segment has a part in."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Some vocabularies add runs of blanks, which mark nothing. Tags such as Qwen's <tool_response> are not special.
        self._marker_ids = {
            token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()
        }

    def encode(self, segments: Sequence[Segment], *, after_token_id: int) -> list[int]:
        """Return the tokens of the segments where they follow a given token, which may swallow blanks after it."""
        previous = self._tokenizer.decode([after_token_id]) if after_token_id in self._marker_ids else _SEPARATOR
        text = previous
        untrusted = []
        for segment in segments:
            if not segment.is_trusted and segment.text:
                untrusted.append(range(len(text), len(text) + len(segment.text)))
            text += segment.text

        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        token_ids = []
        for token_id, (start, end) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True):
            if start < len(previous):
                continue
            if token_id in self._marker_ids and _overlaps(text, start, end, untrusted):
                token_ids += self._spell(text[start:end])
            else:
                token_ids.append(token_id)
        return token_ids

    def _spell(self, text: str) -> list[int]:
        """Tokenise a text without added tokens, by cutting characters off its start until none is left whole."""
        token_ids = encode_continuation(self._tokenizer, text)
        if len(text) == 1 or self._marker_ids.isdisjoint(token_ids):
            return token_ids
        return self._spell(text[0]) + self._spell(text[1:])


def _overlaps(text: str, start: int, end: int, spans: list[range]) -> bool:
    """Return whether a token reaches into a span, apart from the blanks that it swallows on either side."""
    token = text[start:end]
    start += len(token) - len(token.lstrip())
    end -= len(token) - len(token.rstrip())
    return any(start < span.stop and span.start < end for span in spans)
