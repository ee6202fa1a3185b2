"""Tokens as clients see them in logprobs: their bytes, and their places in a text."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from ..models.tokenizer.world import BYTE_TO_CHARACTER
from .messages import Score

_BYTES = {character: byte for byte, character in BYTE_TO_CHARACTER.items()}
_LOWEST = -9999.0  # JSON has no infinity


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = None if tokenizer is None else tokenizer.backend_tokenizer
        self._added = {} if self._backend is None else self._backend.get_added_tokens_decoder()
        self._byte_level = self._backend is not None and "ByteLevel" in repr(self._backend.decoder)
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        piece = None if self._backend is None else self._backend.id_to_token(token)
        if piece is None:
            return b"token_id:%d" % token
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return piece.translate(_BYTES).encode("latin-1", "replace")
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def is_silent(self, token: int) -> bool:
        """Whether decoding leaves it out."""
        if token in self._added:
            return self._added[token].special
        return self._backend is None or self._backend.id_to_token(token) is None


class Scorer:
    """Scores one choice's tokens in order."""

    def __init__(self, spelling: Spelling, offset: int = 0) -> None:
        self._spelling, self._offset = spelling, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def scores(
        self,
        tokens: Iterable[int],
        own: Iterable[float | None],
        tops: Iterable[dict[int, float] | None],
        text: str = "",
    ) -> Iterator[Score]:
        """`text` is given for a prompt, which may spell special tokens out, and may lack the first token's space."""
        spell = self._spelling.bytes_of
        for token, logprob, top in zip(tokens, own, tops, strict=True):
            best = None if top is None else [(spell(other), max(value, _LOWEST)) for other, value in top.items()]
            yield Score(spell(token), None if logprob is None else max(logprob, _LOWEST), best, self._offset)
            piece = self._decoder.decode(spell(token))
            if text and not text.startswith(piece, self._offset):
                piece = piece.removeprefix(" ")
            if not self._spelling.is_silent(token) or text.startswith(piece, self._offset):
                self._offset += len(piece)
