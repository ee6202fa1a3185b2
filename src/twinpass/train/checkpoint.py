"""A run's checkpoints: torch's distributed format in safetensors, so that none is ever unpickled.

A checkpoint is a folder `step-N` with the optimiser's tensors and a `state.json`. It is written under another name and
then renamed, so one that exists is whole.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..models.checkpoint.files import describe_mismatches
from ..models.checkpoint.source import read_json
from .data.packing import DataCursor
from .optimiser import Optimiser
from .ranks import Ranks

FORMAT_VERSION = 1  # of state.json and run.json
UNFINISHED_PREFIX = ".unfinished"  # begins the name of whatever is being written or removed
_STATE_FILE = "state.json"
_CHECKPOINTS_KEPT = 2
_REMEDY = "remove that checkpoint to resume from the one before"


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder, oldest first."""
    checkpoints = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(checkpoints, key=lambda path: int(path.name.removeprefix("step-")))


def save(folder: Path, step: int, cursor: DataCursor, optimiser: Optimiser, ranks: Ranks) -> None:
    """Write the checkpoint of a step into `folder`, and remove all but the newest ones. Every rank must call this.

    `cursor` is where the next step's batch begins.
    """
    from torch.distributed import checkpoint as dcp

    non_finite = [name for name, master in optimiser.masters.items() if not master.isfinite().all()]
    for names in ranks.all_gather(non_finite):
        if names:
            raise FloatingPointError(f"step {step} left {names[0]} not finite, so it is not saved; lower lr")

    scratch = folder / UNFINISHED_PREFIX
    with ranks.failing_together():
        if ranks.is_main:
            if scratch.exists():
                shutil.rmtree(scratch)
            scratch.mkdir(parents=True)
    writer = dcp.HuggingFaceStorageWriter(str(scratch), save_distributed=True)
    with _calling_dcp():
        dcp.save(optimiser.tensors(), storage_writer=writer, no_dist=ranks.size == 1)
    with ranks.failing_together():
        if ranks.is_main:
            file_sizes = {file.name: file.stat().st_size for file in scratch.iterdir()}
            write_versioned_json(scratch / _STATE_FILE, {"step": step, "cursor": cursor._asdict(), "files": file_sizes})
            scratch.rename(folder / f"step-{step}")
            _fsync(folder)
            for outdated in list_checkpoints(folder)[:-_CHECKPOINTS_KEPT]:
                outdated.rename(scratch)  # so that a kill leaves no half of a checkpoint
                shutil.rmtree(scratch)


def load(checkpoint: Path, optimiser: Optimiser, ranks: Ranks) -> tuple[int, DataCursor]:
    """Restore the weights and the optimiser, and return the checkpoint's step and its place in the data.

    Every rank must call this. Any number of processes may have saved the checkpoint.
    """
    from torch.distributed import checkpoint as dcp

    state = read_versioned_json(checkpoint / _STATE_FILE)
    try:
        step = int(state["step"])
        cursor = DataCursor(**state["cursor"])
        file_sizes = dict(state["files"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{checkpoint / _STATE_FILE} is incomplete; {_REMEDY}") from None
    for name, size in file_sizes.items():
        file = checkpoint / name
        if not file.is_file() or file.stat().st_size != size:
            raise ValueError(f"{file} is missing or cut short; {_REMEDY}")

    reader: Any = dcp.HuggingFaceStorageReader(str(checkpoint))
    stored_shapes = {name: tuple(entry.size) for name, entry in reader.read_metadata().state_dict_metadata.items()}
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in optimiser.tensors().items()}
    if mismatches := describe_mismatches(stored_shapes, expected_shapes):
        raise ValueError(f"{checkpoint} does not fit the model; {mismatches}")
    with _calling_dcp():
        dcp.load(optimiser.tensors(), storage_reader=reader, no_dist=ranks.size == 1)
    optimiser.restored(step)
    return step, cursor


def read_versioned_json(file: Path) -> dict[str, Any]:
    """Return the content of a JSON file, and refuse one of another format version."""
    content = read_json(file)
    version = content.get("format")
    if version != FORMAT_VERSION:
        raise ValueError(f"{file} has format {version!r}, and this release reads {FORMAT_VERSION}; upgrade twinpass")
    return content


def write_versioned_json(file: Path, content: dict[str, Any]) -> None:
    """Write `content` with the format version, so that a kill leaves either the old file or the whole new one."""
    scratch = file.with_name(UNFINISHED_PREFIX + file.name)
    scratch.write_text(json.dumps({"format": FORMAT_VERSION} | content, indent=2))
    _fsync(scratch)
    scratch.replace(file)
    _fsync(file.parent)


@contextmanager
def _calling_dcp() -> Iterator[None]:
    """Around a call of `torch.distributed.checkpoint`, hide its warning about a lone process, and unwrap its errors.

    It wraps the errors of all ranks in one exception. The first is raised as itself, so a full disk is an `OSError`.
    """
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as wrapper:
        first_error, _traceback = next(iter(wrapper.failures.values()))
        raise first_error from None


def _fsync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
