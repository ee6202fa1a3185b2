"""Encoding JSON a piece at a time, so that a large response neither blocks the event loop nor is whole in memory."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

BLOCK_SIZE = 1 << 16  # the most bytes that are handed to a connection at once
_ITEMS_PER_PIECE = 64
_BYTES_PER_PIECE = 3 << 14  # a multiple of 3, so that base64 pads only the last piece

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode  # its output is ASCII


@dataclass(frozen=True)
class LazyList:
    """Stands for `[convert(item) for item in items]`, of which only a few entries exist at a time."""

    convert: Callable[[Any], Any]
    items: Sequence[Any]


def json_pieces(value: Any) -> Iterator[str]:
    """Yield strings that join to the JSON of `value`, which may contain `LazyList`s, and bytes to write in base64."""
    if isinstance(value, dict):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else ''}{to_json(str(key))}:"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for number, item in enumerate(value):
            yield "," if number else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, LazyList):
        yield "["
        for start in range(0, len(value.items), _ITEMS_PER_PIECE):
            entries = [value.convert(item) for item in value.items[start : start + _ITEMS_PER_PIECE]]
            yield ("," if start else "") + to_json(entries)[1:-1]
        yield "]"
    elif isinstance(value, bytes):
        yield '"'
        for start in range(0, len(value), _BYTES_PER_PIECE):
            yield base64.b64encode(value[start : start + _BYTES_PER_PIECE]).decode()
        yield '"'
    else:
        yield to_json(value)


def in_blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    """Yield the pieces joined and cut into blocks of `BLOCK_SIZE` bytes. Only the last block may be shorter."""
    pending = bytearray()
    for piece in pieces:
        pending += piece.encode()
        while len(pending) >= BLOCK_SIZE:
            yield bytes(pending[:BLOCK_SIZE])
            del pending[:BLOCK_SIZE]
    if pending:
        yield bytes(pending)
