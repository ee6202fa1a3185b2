"""`run.json`: what a resumed run must repeat, and the list of files that the run has written."""

import json
import os
import re
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ..lora.reader import WEIGHTS_NAME as ADAPTER_WEIGHTS
from ..models.checkpoint.files import INDEX, SINGLE_FILE
from ..models.checkpoint.names import ADAPTER_CONFIG, GENERATION_CONFIG, MODEL_CONFIG, TOKENIZER_FILES
from ..models.checkpoint.saving import explaining_write_errors
from ..models.checkpoint.small_files import read_json
from . import checkpoint
from .checkpoint import CHECKPOINTS_FOLDER, FORMAT_VERSION

RUN_FILE = "run.json"
LOG_FILE = "log.jsonl"
_MODEL_FILES = (MODEL_CONFIG, GENERATION_CONFIG, SINGLE_FILE, INDEX, *TOKENIZER_FILES)
_MODEL_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")

_WRITER = "twinpass"  # other tools write a run.json too
_FORMAT_1_KEYS = {"batch_size", "seq_len", "decay_to", "held_out", "lora_rank", "tokenizer", "config.model_type"}
_FORMAT_1_CONFIG_PREFIX = "config."


@dataclass
class RunRecord:
    """The content of `run.json`. Files are named relative to the run's folder, with forward slashes.

    A file enters `files` before it is written, and moves to `discarded` before it is removed. So wherever a kill
    falls, the record names all that the run has on the disk.
    """

    settings: dict[str, Any]  # those that a resumed run must repeat, and under "tokenizer" a digest of the vocabulary
    config: dict[str, Any]  # the model's
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    began_in_format: int = FORMAT_VERSION  # which fixes the order of the data
    saved_step: int = 0  # of the newest checkpoint that the run has saved, whether or not that is still there
    files: list[str] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        """Return the record of the run in a folder, or None if it has no `run.json`. Another tool's is refused."""
        file = folder / RUN_FILE
        if not os.path.lexists(file):
            return None
        try:
            content = read_json(file)
        except (ValueError, FileNotFoundError, IsADirectoryError):
            content = {}
        if content.get("format") == 1 and content.keys() >= _FORMAT_1_KEYS:
            return _from_format_1(folder, content)
        if content.pop("written_by", None) != _WRITER:
            raise ValueError(
                f"{folder} is not a run's folder: its {RUN_FILE} is another tool's, or is damaged; give another folder"
            )
        checkpoint.check_format(file, content.pop("format", None))
        try:
            record = cls(**content)
            is_valid = record.run_id.isalnum() and all(map(_stays_inside, record.files + record.discarded))
        except (TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            raise ValueError(f"{file} is damaged; `twinpass export` can still read each of the run's checkpoints")
        return record

    def write(self, folder: Path) -> None:
        """Write `run.json`, so that a kill leaves either the old file or the whole new one."""
        scratch = folder / f".unfinished-{_WRITER}-{RUN_FILE}"
        content = {"written_by": _WRITER, "format": FORMAT_VERSION} | asdict(self)
        with explaining_write_errors(folder / RUN_FILE):
            scratch.write_text(json.dumps(content, indent=2))
            fsync(scratch)
        scratch.replace(folder / RUN_FILE)
        fsync(folder)


def fsync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _from_format_1(folder: Path, content: dict[str, Any]) -> RunRecord:
    """Make the record of a run of format 1, which kept no list of files, from the exact names that such a run wrote."""
    prefix = _FORMAT_1_CONFIG_PREFIX
    record = RunRecord(
        settings={key: value for key, value in content.items() if key != "format" and not key.startswith(prefix)},
        config={key.removeprefix(prefix): value for key, value in content.items() if key.startswith(prefix)},
        began_in_format=1,
    )
    files = [folder / LOG_FILE, *_format_1_result(folder, record)]
    for step, checkpoint_folder in checkpoint.step_folders(folder / CHECKPOINTS_FOLDER).items():
        state = checkpoint.try_read_state(checkpoint_folder)
        if state is not None and state.format == 1 and state.step == step:
            files += [checkpoint_folder / name for name in (checkpoint.STATE_FILE, *state.files)]
            record.saved_step = step
    unfinished = folder / CHECKPOINTS_FOLDER / ".unfinished"
    files += [file for file in unfinished.glob("*") if checkpoint.is_checkpoint_file(file.name)]
    record.files = [file.relative_to(folder).as_posix() for file in files if file.is_file()]
    return record


def _format_1_result(folder: Path, record: RunRecord) -> list[Path]:
    """Return the files of the adapter or the model that a run of format 1 has left, if it came so far."""
    if record.settings["lora_rank"] or (folder / ADAPTER_WEIGHTS).is_file():
        return [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS]
    if (folder / INDEX).is_file():
        shards = set(map(str, read_json(folder / INDEX).get("weight_map", {}).values()))
        return [folder / name for name in (*_MODEL_FILES, *sorted(filter(_MODEL_SHARD.fullmatch, shards)))]
    return [folder / name for name in _MODEL_FILES] if (folder / SINGLE_FILE).is_file() else []
