"""Reading and checking a dataset's records."""

import glob
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .settings import Name

MAX_CHARACTERS = 1 << 24  # of one record
TEXT, JSON_LINES = (".txt", ".text", ".md"), (".jsonl", ".ndjson", ".json")


class Document(NamedTuple):
    where: str
    content: str | list[dict[str, Any]]  # a text or a conversation
    size: int  # in characters


def read_documents(data: Name, subset: str | None, split: str) -> Iterator[Document]:
    """In stored order, and lazily. Blank lines and blank texts are left out."""
    path = Path(data).expanduser()
    if not path.is_file():
        if path.suffix.lower() in (*TEXT, *JSON_LINES, ".parquet") or (not path.exists() and path.is_absolute()):
            raise FileNotFoundError(f"the data {data} does not exist")
        records = _from_hub(str(path if path.is_dir() else data), subset, split)
    elif (suffix := path.suffix.lower()) == ".parquet":
        records = _from_parquet(path)
    elif suffix in (*TEXT, *JSON_LINES):
        records = ((where, {"text": line} if suffix in TEXT else _parse(line, where)) for where, line in _lines(path))
    else:
        raise ValueError(f"{data} must end in {', '.join((*TEXT, *JSON_LINES))} or .parquet")
    return filter(None, (_checked(*record) for record in records))


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    from datasets import IterableDataset

    try:
        lines = IterableDataset.from_text(glob.escape(str(file.absolute())), encoding="utf-8-sig")
        for number, line in enumerate((line for batch in lines.iter(4096) for line in batch["text"]), 1):
            if line.strip():
                yield f"{file}, line {number}", line
    except UnicodeDecodeError:
        raise ValueError(
            f"{file}, line {_first_undecodable(file)}: this is not UTF-8; save the file as UTF-8"
        ) from None


def _first_undecodable(file: Path) -> int:
    number = 0
    with file.open("rb") as lines, suppress(UnicodeDecodeError):
        for line in lines:
            number += 1
            line.decode()
    return number


def _parse(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: not JSON ({getattr(error, 'msg', error)}); put one object on each line") from None


def _from_parquet(file: Path) -> Iterator[tuple[str, Any]]:
    from datasets import IterableDataset

    try:
        for number, record in enumerate(IterableDataset.from_parquet(glob.escape(str(file.absolute()))), 1):
            yield f"{file}, row {number}", record
    except (ValueError, OSError) as error:
        raise ValueError(f"{file} is not a whole Parquet file: {error}") from None


def _from_hub(name: str, subset: str | None, split: str) -> Iterator[tuple[str, Any]]:
    from datasets import load_dataset

    try:
        records = load_dataset(name, subset, split=split, streaming=True)
    except Exception as error:  # the hub's clients share no narrower class
        reason = " ".join(str(error).split())
        raise FileNotFoundError(f"{name} is not a file, and cannot be read as a dataset: {reason}") from error
    for number, record in enumerate(records, 1):
        yield f"{name}, record {number}", record


def _checked(where: str, record: Any) -> Document | None:
    if not isinstance(record, dict):
        raise ValueError(f"{where}: a record must be an object with 'text' or 'messages', not {type(record).__name__}")
    messages, text = record.get("messages"), record.get("text")
    if messages is None and not isinstance(text, str):
        raise ValueError(
            f"{where}: no string 'text' and no 'messages'; the record has {', '.join(record) or 'nothing'}"
        )
    content = str(text) if messages is None else _conversation(where, messages)
    whole = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    if len(whole) > MAX_CHARACTERS:
        raise ValueError(f"{where}: {len(whole):,} characters exceed a record's {MAX_CHARACTERS:,}; split it")
    try:
        whole.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where}: it holds half of a surrogate pair, which is no character") from None
    return Document(where, content, len(whole)) if whole.strip() else None


def _conversation(where: str, messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        raise ValueError(f"{where}: 'messages' must be a list of objects with a 'role' and a 'content'")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"{where}: message {number} must be an object with a 'role' and a 'content'")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f"{where}: the 'content' of message {number} must be a string")
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError(f"{where}: no message with the role 'assistant' answers another, so there is nothing to learn")
    # Parquet gives every message the keys of all.
    return [{"content": ""} | {key: value for key, value in own.items() if value is not None} for own in messages]
