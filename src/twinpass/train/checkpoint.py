"""A run's checkpoints: torch's distributed format in safetensors, so that none is ever unpickled.

A checkpoint is written under another name and then renamed, so one that exists is whole.
"""

import json
import os
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from ..models.checkpoint.files import describe_mismatches
from ..models.checkpoint.source import read_json
from .optimiser import Optimiser
from .packing import Cursor
from .ranks import Ranks

FORMAT = 1
STATE, UNFINISHED = "state.json", ".unfinished"
KEPT = 2


def read_versioned(file: Path) -> dict[str, Any]:
    content = read_json(file)
    if content.get("format") != FORMAT:
        raise ValueError(
            f"{file} has format {content.get('format')!r}, and this release reads {FORMAT}; upgrade twinpass"
        )
    return content


def write_versioned(file: Path, content: dict[str, Any]) -> None:
    scratch = file.with_name(UNFINISHED + file.name)
    scratch.write_text(json.dumps({"format": FORMAT} | content, indent=2))
    _flush(scratch)
    scratch.replace(file)
    _flush(file.parent)


def existing(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (own for own in folder.glob("step-*") if re.fullmatch(r"step-\d+", own.name))
    return sorted(found, key=lambda own: int(own.name.removeprefix("step-")))


def save(folder: Path, step: int, cursor: Cursor, optimiser: Optimiser, ranks: Ranks) -> None:
    from torch.distributed.checkpoint import HuggingFaceStorageWriter

    bad = [name for name, master in optimiser.masters.items() if not master.isfinite().all()]
    if name := next((own[0] for own in ranks.gather(bad) if own), None):
        raise FloatingPointError(f"step {step} left {name} not finite, so it is not saved; lower lr")
    scratch = folder / UNFINISHED
    with ranks.together():
        if ranks.leads:
            _remove(scratch)
            scratch.mkdir(parents=True)
    _transfer("save", optimiser, ranks, storage_writer=HuggingFaceStorageWriter(str(scratch), save_distributed=True))
    with ranks.together():
        if ranks.leads:
            files = {file.name: file.stat().st_size for file in scratch.iterdir()}
            write_versioned(scratch / STATE, {"step": step, "cursor": cursor._asdict(), "files": files})
            scratch.rename(folder / f"step-{step}")
            _flush(folder)
            for earlier in existing(folder)[:-KEPT]:
                _remove(earlier.rename(scratch))


def load(checkpoint: Path, optimiser: Optimiser, ranks: Ranks) -> tuple[int, Cursor]:
    """Any number of processes may have saved it."""
    from torch.distributed.checkpoint import HuggingFaceStorageReader

    state, remedy = read_versioned(checkpoint / STATE), "remove that checkpoint to resume from the one before"
    try:
        step, cursor, files = int(state["step"]), Cursor(**state["cursor"]), dict(state["files"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{checkpoint / STATE} is incomplete; {remedy}") from None
    for name, size in files.items():
        if not (checkpoint / name).is_file() or (checkpoint / name).stat().st_size != size:
            raise ValueError(f"{checkpoint / name} is missing or cut short; {remedy}")
    reader: Any = HuggingFaceStorageReader(str(checkpoint))
    stored = {name: tuple(own.size) for name, own in reader.read_metadata().state_dict_metadata.items()}
    if faults := describe_mismatches(stored, {name: tuple(own.shape) for name, own in optimiser.tensors().items()}):
        raise ValueError(f"{checkpoint} does not fit the model; {faults}")
    _transfer("load", optimiser, ranks, storage_reader=reader)
    optimiser.restored(step)
    return step, cursor


def _transfer(direction: str, optimiser: Optimiser, ranks: Ranks, **storage: Any) -> None:
    from torch.distributed import checkpoint

    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            getattr(checkpoint, direction)(optimiser.tensors(), no_dist=ranks.size == 1, **storage)
    except checkpoint.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
