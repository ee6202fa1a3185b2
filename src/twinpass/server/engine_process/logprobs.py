"""Logprobs as clients see them: with each token's bytes, and its offset in the text."""

import codecs
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from ...models.tokenizer.world import BYTE_TO_CHARACTER
from ..messages import TokenLogprob

# A byte-level vocabulary, such as GPT-2's, spells each byte as one printable character.
_CHARACTER_TO_BYTE = {character: byte for byte, character in BYTE_TO_CHARACTER.items()}
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class TokenBytes:
    """Finds the bytes that a single token stands for. Decoding cannot, since a token may be part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = None if tokenizer is None else tokenizer.backend_tokenizer
        self._added_tokens = {} if self._backend is None else self._backend.get_added_tokens_decoder()
        self._is_byte_level = self._backend is not None and "ByteLevel" in repr(self._backend.decoder)
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token_id: int) -> bytes:
        """Return the token's bytes, or a placeholder with its id if the tokenizer does not have it."""
        token = None if self._backend is None else self._backend.id_to_token(token_id)
        if token is None:
            return b"token_id:%d" % token_id
        if token_id in self._added_tokens:
            return token.encode()
        if self._is_byte_level:
            return token.translate(_CHARACTER_TO_BYTE).encode("latin-1", "replace")
        # SentencePiece spells a lone byte in hexadecimal, and has a mark in place of the space.
        if lone_byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(lone_byte[1])
        return token.replace("▁", " ").encode()

    def is_skipped(self, token_id: int) -> bool:
        """Return whether generated text leaves the token out, as it does special tokens and unknown ids."""
        if token_id in self._added_tokens:
            return self._added_tokens[token_id].special
        return self._backend is None or self._backend.id_to_token(token_id) is None


class LogprobFormatter:
    """Makes the logprob entries of one choice. Give it the tokens in order, since it tracks the offset in the text."""

    def __init__(self, token_bytes: TokenBytes, offset: int = 0) -> None:
        self._token_bytes = token_bytes
        self._offset = offset
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def format(
        self,
        token_ids: Iterable[int],
        logprobs: Iterable[float | None],
        top_logprobs: Iterable[dict[int, float] | None],
        prompt_text: str = "",
    ) -> list[TokenLogprob]:
        """Return an entry for each of the next tokens. `prompt_text` is given when they are an echoed prompt."""
        bytes_of = self._token_bytes.bytes_of
        entries = []
        for token_id, logprob, top in zip(token_ids, logprobs, top_logprobs, strict=True):
            if logprob is not None:
                logprob = max(logprob, _LOWEST_LOGPROB)
            alternatives = None
            if top is not None:
                alternatives = [
                    (top_id, bytes_of(top_id), max(value, _LOWEST_LOGPROB)) for top_id, value in top.items()
                ]
            entries.append(TokenLogprob(token_id, bytes_of(token_id), logprob, alternatives, self._offset))
            self._advance_offset(token_id, prompt_text)
        return entries

    def _advance_offset(self, token_id: int, prompt_text: str) -> None:
        """Move the offset past the characters that the token completes.

        Unlike generated text, a prompt may spell special tokens out, and may lack the space of its first token.
        """
        characters = self._utf8_decoder.decode(self._token_bytes.bytes_of(token_id))
        if prompt_text and not prompt_text.startswith(characters, self._offset):
            characters = characters.removeprefix(" ")
        if not self._token_bytes.is_skipped(token_id) or prompt_text.startswith(characters, self._offset):
            self._offset += len(characters)
