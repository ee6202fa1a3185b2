"""Gives a tokenizer a chat template, and finds the tokens with which that template ends a turn."""

import os
from pathlib import Path
from typing import Any

from .labels import encode_conversation


def set_chat_template(tokenizer: Any, source: str | os.PathLike[str]) -> None:
    """Give the tokenizer the template of a .jinja file, or of a model's folder or hub id."""
    from transformers import AutoTokenizer

    if Path(source).is_file():
        tokenizer.chat_template = Path(source).read_text(encoding="utf-8-sig")
    else:
        tokenizer.chat_template = AutoTokenizer.from_pretrained(source).chat_template


def turn_end_token_ids(tokenizer: Any) -> list[int]:
    """Return the tokens with which the template ends an assistant's turn."""
    if not tokenizer.chat_template:
        return []
    exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    return encode_conversation(tokenizer, exchange)[0].token_ids[-1:]
