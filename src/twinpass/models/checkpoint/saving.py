"""Saving a model or an adapter into a folder, so that the folder never holds a part of one or a mixture of two.

A save goes through three hidden subfolders, whose names say how far it has come:

1. The files are written into `.saving-new`. A failure or a kill here leaves the folder as it was.
2. That is renamed `.saving-whole`. The earlier save's files are removed, beginning with its config.
3. That is renamed `.saving-moving`. Its files are moved into the folder, ending with the config.

No loader takes a folder without a config. After a kill in step 2 or 3, the next load or save finishes the steps.
"""

import errno
import filecmp
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .names import (
    ADAPTER_CONFIG,
    AUTOGPTQ_FILES,
    AWQ_CONFIG,
    GENERATION_CONFIG,
    GPTQ_CONFIG,
    MODEL_CONFIG,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    QUANTIZATION_CONFIG,
    TEMPLATES_FOLDER,
    TEXT_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    WORLD_VOCABULARY,
)
from .small_files import read_json

logger = logging.getLogger(__name__)

_NEW = ".saving-new"
_WHOLE = ".saving-whole"
_MOVING = ".saving-moving"
_LOCK = ".saving-lock"
# These are no files of the tokenizer's own, but transformers would take them for it or for the template.
_OTHER_TOKENIZER_FILES = (PROCESSOR_TEMPLATE, "tekken.json", "tiktoken.model")


@dataclass(frozen=True)
class SavedKind:
    """What a folder can hold: a model or an adapter."""

    description: str
    config_name: str
    config_key: str  # which tells such a config from a user's file of the same name
    weights_pattern: str  # a regular expression for the names of its weights' files, shards and indices

    def weight_files(self, folder: Path) -> list[Path]:
        """Return the files in a folder that hold or list weights of this kind."""
        return [file for file in sorted(folder.glob("*")) if re.fullmatch(self.weights_pattern, file.name)]

    def files(self, folder: Path) -> list[Path]:
        """Return the files in a folder that a loader would take for parts of this kind, the config first."""
        names = [self.config_name, GENERATION_CONFIG, *TOKENIZER_FILES, *_OTHER_TOKENIZER_FILES]
        if TEXT_CONFIG in self._read_config(folder):  # beside a text model, these would be a user's own files
            names += PROCESSOR_FILES
        is_autogptq = self.config_name == MODEL_CONFIG and any(folder.glob(AUTOGPTQ_FILES))
        if is_autogptq or QUANTIZATION_CONFIG in self._read_config(folder):  # these describe the weights that go
            names += [GPTQ_CONFIG, AWQ_CONFIG]
        named_files = [folder / name for name in names if os.path.lexists(folder / name)]
        templates = folder / TEMPLATES_FOLDER
        template_files = [templates] if templates.is_symlink() else sorted(templates.glob("*.jinja"))
        return named_files + template_files + self.weight_files(folder)

    def has_config(self, folder: Path) -> bool:
        """Return whether a folder has a config of this kind."""
        return self.config_key in self._read_config(folder)

    def is_in(self, folder: Path) -> bool:
        """Return whether a folder has a config or weights of this kind."""
        return bool(self.weight_files(folder)) or self.has_config(folder)

    def _read_config(self, folder: Path) -> dict[str, Any]:
        """Return the entries of the file that has the config's name, or none if it is absent or no JSON object."""
        try:
            return read_json(folder / self.config_name)
        except (FileNotFoundError, ValueError):
            return {}


MODEL = SavedKind(
    description="a model",
    config_name=MODEL_CONFIG,
    config_key="model_type",
    weights_pattern=(
        r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
        r"|pytorch_model(-\d+-of-\d+)?\.bin|pytorch_model\.bin\.index\.json|gptq_model.*\.safetensors"
    ),
)
ADAPTER = SavedKind(
    description="an adapter",
    config_name=ADAPTER_CONFIG,
    config_key="peft_type",
    weights_pattern=r"adapter_model\.(safetensors|bin)",
)


def save_folder(folder: Path, kind: SavedKind, write_files: Callable[[Path], None]) -> list[Path]:
    """Replace the model or the adapter in a folder, and return the paths of the new files. Other files stay.

    `write_files` is given an empty folder to write into. Saves into one folder from several processes take turns.
    """
    check_destination(folder, kind)
    is_new_folder = not folder.exists()
    try:
        with explaining_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                _recover(folder)
                check_destination(folder, kind)
                names = _write_aside(folder, kind, write_files)
                _move_in(folder, kind)
    except BaseException:
        if is_new_folder:
            with suppress(OSError):  # it is not empty
                folder.rmdir()
        raise
    return [folder / name for name in names]


def check_destination(folder: Path, kind: SavedKind) -> None:
    """Raise `ValueError` if the path is a file, or a folder that holds the other kind."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder")
    other_kind = ADAPTER if kind is MODEL else MODEL
    if other_kind.is_in(folder):
        raise ValueError(
            f"{folder} holds {other_kind.description}, which loaders would mix up with {kind.description} beside it; "
            "give another folder"
        )


def finish_interrupted_save(folder: Path) -> None:
    """Finish a save that was killed after it had written all its files and removed the earlier config, if any was."""
    if _interrupted_kind(folder) is not None:
        with _locked(folder):
            _recover(folder)


@contextmanager
def explaining_write_errors(destination: Path) -> Iterator[None]:
    """Turn the system's refusal of a write, such as a full disk, into an `OSError` that names the destination."""
    try:
        yield
    except Exception as error:  # safetensors, tokenizers and torch each wrap it in a class of their own
        code = _system_error_code(error)
        if code is None:
            raise
        remedy = "free some space or save elsewhere" if code in (errno.ENOSPC, errno.EDQUOT) else "save elsewhere"
        raise OSError(code, f"could not save {destination}: {os.strerror(code)}; {remedy}") from error


def flush_to_disk(file: Path) -> None:
    """Wait until a file is on the disk. Some file systems report only now that they are full."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def _system_error_code(error: BaseException | None) -> int | None:
    """Return the `errno` behind an exception, if there is one. Libraries in Rust give it only in their message."""
    while error is not None:
        if isinstance(error, OSError):
            return error.errno
        if in_message := re.search(r"\(os error (\d+)\)", str(error)):
            return int(in_message[1])
        error = error.__context__ if isinstance(error, RuntimeError) else None
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait until no other process is saving into the folder, and keep others out."""
    from filelock import FileLock

    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes the file itself, once it is closed
                (folder / _LOCK).unlink()


def _write_aside(folder: Path, kind: SavedKind, write_files: Callable[[Path], None]) -> list[Path]:
    """Write all files into the subfolder for a whole save, and return their paths within it."""
    scratch = folder / _NEW
    scratch.mkdir()
    try:
        write_files(scratch)
        files = _files_within(scratch)
        ordinary_mode = (scratch / kind.config_name).stat().st_mode
        for file in files:
            if file.stat().st_mode != ordinary_mode:  # safetensors lets only the owner read its files
                file.chmod(ordinary_mode)
            flush_to_disk(file)
        _check_nothing_is_lost(folder, kind, scratch)
        scratch.rename(folder / _WHOLE)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return [file.relative_to(scratch) for file in files]


def _check_nothing_is_lost(folder: Path, kind: SavedKind, scratch: Path) -> None:
    """Raise if a file that must go is the user's, and no part of an earlier model, adapter or tokenizer."""
    if kind.is_in(folder):
        return
    has_tokenizer = (folder / TOKENIZER_CONFIG).is_file()
    protected_names = (kind.config_name, GENERATION_CONFIG, *_OTHER_TOKENIZER_FILES)
    for file in _earlier_files(folder, kind):
        if has_tokenizer and file.name not in protected_names:  # the caller has chosen to keep or to replace it
            continue
        new_file = scratch / file.relative_to(folder)
        if not (new_file.is_file() and filecmp.cmp(file, new_file, shallow=False)):
            raise ValueError(
                f"{file} is no part of {kind.description}, but loaders would take it for one; "
                "move it away or give another folder"
            )


def _earlier_files(folder: Path, kind: SavedKind) -> list[Path]:
    """Return the files that must go before a save is moved in, the config first."""
    files = kind.files(folder)
    if any(folder.glob("*.pth")):  # the vocabulary is that file's, which stays
        return [file for file in files if file.name != WORLD_VOCABULARY]
    return files


def _move_in(folder: Path, kind: SavedKind) -> None:
    """Put a whole save in the place of the earlier one. After a kill at any point, this can be called again."""
    moving = folder / _MOVING
    if (folder / _WHOLE).is_dir():
        for file in _earlier_files(folder, kind):
            file.unlink()
        with suppress(OSError):  # it is absent, or holds other files
            (folder / TEMPLATES_FOLDER).rmdir()
        (folder / _WHOLE).rename(moving)
    for file in sorted(_files_within(moving), key=lambda file: file.name == kind.config_name):
        destination = folder / file.relative_to(moving)
        destination.parent.mkdir(exist_ok=True)
        file.replace(destination)
    shutil.rmtree(moving)


def _interrupted_kind(folder: Path) -> SavedKind | None:
    """Return the kind of the whole save that waits in a folder which has no config of its own, or None."""
    for kind in (MODEL, ADAPTER):
        is_waiting = any((folder / stage / kind.config_name).is_file() for stage in (_WHOLE, _MOVING))
        if is_waiting and not (MODEL.has_config(folder) or ADAPTER.has_config(folder)):
            return kind
    return None


def _recover(folder: Path) -> None:
    """Finish a killed save, or if the earlier one is still whole, remove what it left. The caller holds the lock."""
    if kind := _interrupted_kind(folder):
        logger.warning("Finishing the interrupted save of %s in %s", kind.description, folder)
        _move_in(folder, kind)
    for stage in (_NEW, _WHOLE, _MOVING):
        shutil.rmtree(folder / stage, ignore_errors=True)


def _files_within(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]
