"""Reading a dataset's records, and checking that each is a text or a conversation."""

import glob
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..settings import PathOrName

MAX_CHARACTERS = 1 << 24  # of one record
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LINE_SUFFIXES = _TEXT_SUFFIXES + _JSON_LINES_SUFFIXES

Conversation = list[dict[str, Any]]
_Records = Iterator[tuple[str, Any]]  # unchecked records, each after its location


class Document(NamedTuple):
    """One checked record."""

    location: str  # for error messages, as in "data.jsonl, line 3"
    content: str | Conversation
    num_characters: int


def read_documents(data: PathOrName, subset: str | None, split: str) -> Iterator[Document]:
    """Return the documents of a file, a dataset's folder or a hub id, in stored order and without the blank ones.

    A missing file or an unknown suffix is refused at once. The records are read and checked lazily.
    """
    records = _open_records(data, subset, split)
    documents = (_to_document(location, record) for location, record in records)
    return (document for document in documents if document is not None)


def _open_records(data: PathOrName, subset: str | None, split: str) -> _Records:
    """Choose the reader. What is not a file goes to `datasets`, unless it looks like the name of a missing file."""
    path = Path(data).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        has_file_suffix = suffix in _LINE_SUFFIXES or suffix == ".parquet"
        if has_file_suffix or (path.is_absolute() and not path.exists()):
            raise FileNotFoundError(f"the data {data} does not exist")
        return _stream_dataset(str(path if path.is_dir() else data), subset, split)
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in _TEXT_SUFFIXES:
        return ((location, {"text": line}) for location, line in _read_lines(path))
    if suffix in _JSON_LINES_SUFFIXES:
        return ((location, _parse_json(location, line)) for location, line in _read_lines(path))
    raise ValueError(f"{data} must end in {', '.join(_LINE_SUFFIXES)} or .parquet")


def _literal_pattern(file: Path) -> str:
    """Return a pattern that matches this file alone. `datasets` takes every path for a glob pattern."""
    return glob.escape(str(file.absolute()))


def _read_lines(file: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and the text of each line of a UTF-8 file that is not blank."""
    from datasets import IterableDataset

    try:
        dataset = IterableDataset.from_text(_literal_pattern(file), encoding="utf-8-sig")
        lines = (line for batch in dataset.iter(batch_size=4096) for line in batch["text"])
        for line_number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{file}, line {line_number}", line
    except UnicodeDecodeError:
        line_number = _first_undecodable_line(file)
        raise ValueError(f"{file}, line {line_number}: this is not UTF-8; save the file as UTF-8") from None


def _first_undecodable_line(file: Path) -> int:
    """Return the number of the first line that is not UTF-8. The reader's error has only an offset in its buffer."""
    line_number = 0
    with file.open("rb") as lines, suppress(UnicodeDecodeError):
        for line in lines:
            line_number += 1
            line.decode()
    return line_number


def _parse_json(location: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"{location}: not JSON ({reason}); put one object on each line") from None


def _read_parquet(file: Path) -> _Records:
    from datasets import IterableDataset

    try:
        for row_number, record in enumerate(IterableDataset.from_parquet(_literal_pattern(file)), 1):
            yield f"{file}, row {row_number}", record
    except (ValueError, OSError) as error:
        raise ValueError(f"{file} is not a whole Parquet file: {error}") from None


def _stream_dataset(name: str, subset: str | None, split: str) -> _Records:
    """Yield the records of a dataset on the hub or in a folder."""
    from datasets import load_dataset

    try:
        records = load_dataset(name, subset, split=split, streaming=True)
    except Exception as error:  # the hub's clients share no narrower class
        reason = " ".join(str(error).split())
        raise FileNotFoundError(f"{name} is not a file, and cannot be read as a dataset: {reason}") from error
    for record_number, record in enumerate(records, 1):
        yield f"{name}, record {record_number}", record


def _to_document(location: str, record: Any) -> Document | None:
    """Check a record, and return it as a document, or None if it is blank. 'messages' takes precedence over 'text'."""
    if not isinstance(record, dict):
        raise ValueError(
            f"{location}: a record must be an object with 'text' or 'messages', not {type(record).__name__}"
        )
    content: str | Conversation
    if record.get("messages") is not None:
        content = _to_conversation(location, record["messages"])
        text = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(record.get("text"), str):
        content = text = str(record["text"])
    else:
        keys = ", ".join(record) or "nothing"
        raise ValueError(f"{location}: no string 'text' and no 'messages'; the record has {keys}")

    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{location}: {len(text):,} characters exceed a record's {MAX_CHARACTERS:,}; split it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{location}: it holds half of a surrogate pair, which is no character") from None
    return Document(location, content, len(text)) if text.strip() else None


def _to_conversation(location: str, messages: Any) -> Conversation:
    """Check a record's 'messages', and return them so that each has a 'content' and none has a null value."""
    if not isinstance(messages, list):
        raise ValueError(f"{location}: 'messages' must be a list of objects with a 'role' and a 'content'")
    conversation = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"{location}: message {number} must be an object with a 'role' and a 'content'")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f"{location}: the 'content' of message {number} must be a string")
        # Parquet gives every message the keys of all, with null for those that it lacks.
        without_nulls = {key: value for key, value in message.items() if value is not None}
        conversation.append({"content": ""} | without_nulls)
    if not any(message["role"] == "assistant" for message in conversation[1:]):
        raise ValueError(
            f"{location}: no message with the role 'assistant' answers another, so there is nothing to learn"
        )
    return conversation
