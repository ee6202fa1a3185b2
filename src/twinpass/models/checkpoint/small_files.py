"""Reading, writing and copying configs and tokenizer files, and telling a Git LFS pointer from the real file."""

import codecs
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(file: Path) -> None:
    """Raise `ValueError` if the file is the few lines that a clone without Git LFS has in place of a large file."""
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
            raise ValueError(
                f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull` in {file.parent}, "
                "or download the repository with `hf download`"
            )


def read_json(file: Path) -> dict[str, Any]:
    """Read a JSON object from a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    refuse_lfs_pointer(file)
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return value


def read_optional_json(file: Path) -> dict[str, Any]:
    """Read a JSON object, which is empty if there is no such file."""
    return read_json(file) if file.is_file() else {}


def write_json(file: Path, entries: Mapping[str, Any]) -> None:
    """Write a JSON object as transformers lays out its configs."""
    file.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n", "utf-8")


def copy_for_transformers(origin: Path, names: Iterable[str | Path], target: Path) -> None:
    """Copy those files that exist. A byte order mark is dropped: transformers refuses it, or keeps it as text."""
    for name in names:
        if (origin / name).is_file():
            content = (origin / name).read_bytes().removeprefix(codecs.BOM_UTF8)
            (target / name).parent.mkdir(exist_ok=True)
            (target / name).write_bytes(content)
