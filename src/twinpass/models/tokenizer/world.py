"""RWKV's World tokenizer, a greedy longest match on bytes, as a transformers tokenizer."""

import ast
import logging
import re
from pathlib import Path
from typing import Any

from ..checkpoint.small_files import refuse_lfs_pointer

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|rwkv_tokenizer_end_of_text|>"  # id 0, which the vocabulary's file leaves out
EXTRA_EOS_IDS = "extra_eos_ids"  # a setting of the tokenizer: the ids of ordinary tokens that end a text too
MAX_TOKEN_BYTES = 256
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# The characters by which `tokenizers` spells bytes: printable ones stand for themselves, and the rest follow U+00FF.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
BYTE_TO_CHARACTER = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE_BYTES)}

_VOCABULARY_LINE = re.compile(r"(\d{1,9}) (b?['\"].*['\"]) (\d{1,9})\s*")
_TOKEN_ENDS = ""  # the key that marks a node of the trie at which a token ends


def world_tokenizer(file: Path, chat_template: str | None = None, eos_token: str | None = None) -> Any:
    """Build a fast tokenizer from a vocabulary file. A regular expression splits a text into whole tokens.

    `eos_token` ends a text as id 0 does. fla-hub's folders name a blank line. It stays an ordinary token, because a
    special one would be cut out of the longer tokens that hold it, and dropped from decoded text.
    """
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {
        token.decode("latin-1").translate(BYTE_TO_CHARACTER): token_id
        for token, token_id in _read_vocabulary(file).items()
    }
    trie: dict[str, Any] = {}
    for token in vocabulary:
        node = trie
        for character in token:
            node = node.setdefault(character, {})
        node[_TOKEN_ENDS] = {}
    backend = Tokenizer(models.WordLevel({END_OF_TEXT: 0} | vocabulary, END_OF_TEXT))
    backend.normalizer = normalizers.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_longest_match(trie)), "isolated")
    backend.decoder = decoders.ByteLevel()
    settings = {}
    if eos_token not in (None, END_OF_TEXT):
        eos_ids = backend.encode(str(eos_token)).ids
        if len(eos_ids) == 1:
            settings[EXTRA_EOS_IDS] = eos_ids
        else:
            logger.warning("The end token %r is not one token of %s, so only id 0 ends a text", eos_token, file)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        chat_template=chat_template or CHAT_TEMPLATE,
        name_or_path=str(file),
        **settings,
    )


def _longest_match(node: dict[str, Any]) -> str:
    """Return a regular expression that goes as deep into the trie as the text does, and backs up to a whole token."""
    branches = [
        re.escape(character) + _longest_match(child) for character, child in node.items() if character != _TOKEN_ENDS
    ]
    alternatives = "|".join(branches)
    if branches and _TOKEN_ENDS in node:
        return f"(?:{alternatives})?"
    return f"(?:{alternatives})" if len(branches) > 1 else alternatives


def _read_vocabulary(file: Path) -> dict[bytes, int]:
    """Return the id of each token in a vocabulary file."""
    refuse_lfs_pointer(file)
    vocabulary: dict[bytes, int] = {}
    lines = file.read_text("utf-8-sig", errors="replace").split("\n")
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        parsed = _parse_line(line)
        if parsed is None:
            raise ValueError(
                f"{file}, line {line_number}: expected an id, a quoted token and its length, as `34 '!' 1`"
            )
        token, token_id = parsed
        vocabulary[token] = token_id
    has_every_byte = all(bytes([byte]) in vocabulary for byte in range(256))
    ids_are_distinct = len({0, *vocabulary.values()}) == len(vocabulary) + 1
    if not (has_every_byte and ids_are_distinct):
        raise ValueError(f"{file} is not a whole World vocabulary: each byte needs a token, and each token its own id")
    return vocabulary


def _parse_line(line: str) -> tuple[bytes, int] | None:
    """Return the token and the id from a line of an id, a Python literal and its length in bytes, or else None."""
    match = _VOCABULARY_LINE.fullmatch(line) if len(line) < 8 * MAX_TOKEN_BYTES else None
    if match is None:
        return None
    token_id, literal, length = match.groups()
    try:
        value = ast.literal_eval(literal)
        token = value.encode() if isinstance(value, str) else value
    except (SyntaxError, ValueError, TypeError):
        return None
    if not isinstance(token, bytes) or len(token) != int(length) or not 0 < len(token) <= MAX_TOKEN_BYTES:
        return None
    return token, int(token_id)
