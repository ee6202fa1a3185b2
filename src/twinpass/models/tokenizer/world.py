"""RWKV's World tokenizer, a greedy longest match on bytes, as a transformers tokenizer."""

import ast
import re
from pathlib import Path
from typing import Any

END = "<|rwkv_tokenizer_end_of_text|>"  # id 0
MAX_TOKEN_BYTES = 256
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_LINE = re.compile(r"(\d{1,9}) (b?['\"].*['\"]) (\d{1,9})\s*")
# The characters by which `tokenizers` spells bytes: printable ones stand for themselves, and the rest follow U+00FF.
_HIDDEN = [*range(33), *range(127, 161), 173]
BYTE_TO_CHARACTER = {byte: 256 + number for number, byte in enumerate(_HIDDEN)}


def world_tokenizer(file: Path, chat_template: str | None = None) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    ids = {token.decode("latin-1").translate(BYTE_TO_CHARACTER): number for token, number in _read(file).items()}
    trie: dict[str, Any] = {}
    for token in ids:
        node = trie
        for character in token:
            node = node.setdefault(character, {})
        node[""] = {}
    backend = Tokenizer(models.WordLevel({END: 0} | ids, END))
    backend.normalizer, backend.decoder = normalizers.ByteLevel(), decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_longest_match(trie)), "isolated")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=chat_template or CHAT_TEMPLATE, name_or_path=str(file)
    )


def _longest_match(node: dict[str, Any]) -> str:
    """A regular expression that goes as deep into the trie as the text does, and backs up to the last whole token."""
    branches = [re.escape(character) + _longest_match(child) for character, child in node.items() if character]
    if len(branches) > 1 or (branches and "" in node):
        return f"(?:{'|'.join(branches)}){'?' * ('' in node)}"
    return "".join(branches)


def _read(file: Path) -> dict[bytes, int]:
    """Each line is an id, a Python literal and its length in bytes."""
    ids: dict[bytes, int] = {}
    for number, line in enumerate(file.read_text("utf-8-sig", errors="replace").split("\n"), 1):
        if not line.strip():
            continue
        match = _LINE.fullmatch(line) if len(line) < 8 * MAX_TOKEN_BYTES else None
        try:
            value = match and ast.literal_eval(match[2])
            token = value.encode() if isinstance(value, str) else value
        except (SyntaxError, ValueError, TypeError):
            token = None
        if not (match and isinstance(token, bytes) and 0 < len(token) == int(match[3]) <= MAX_TOKEN_BYTES):
            raise ValueError(f"{file}, line {number}: expected an id, a quoted token and its length, as `34 '!' 1`")
        ids[token] = int(match[1])
    if not all(bytes([byte]) in ids for byte in range(256)) or len({0, *ids.values()}) <= len(ids):
        raise ValueError(f"{file} is not a whole World vocabulary: each byte needs a token, and each token its own id")
    return ids
