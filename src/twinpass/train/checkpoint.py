"""The files of one checkpoint: torch's distributed format in safetensors, so that none is ever unpickled.

A checkpoint is a folder `step-N` with the optimiser's tensors, a folder `setup` with the model's config and tokenizer,
and a `state.json` that has the checksums of the rest. `folder.RunFolder` decides where and how long it is kept.
"""

import hashlib
import json
import math
import re
import shlex
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..lora.base_quantization import BaseQuantization
from ..models import CausalLM
from ..models.checkpoint.files import describe_mismatches
from ..models.checkpoint.small_files import read_json, write_json
from ..models.load import stored_buffers
from ..models.remainder import Remainder
from .optimiser import Optimiser
from .provenance import HASHING_THREADS, Provenance, file_checksum
from .ranks import Ranks

FORMAT_VERSION = 2  # of state.json and run.json
CHECKPOINTS_FOLDER = "checkpoints"
STATE_FILE = "state.json"
SETUP_FOLDER = "setup"
_BUFFERS_FILE = "buffers.safetensors"  # in the setup of a model that stores buffers
_REMAINDER_FILE = "remainder.json"  # in the setup of a model whose source has more than it runs
_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
_WEIGHT_PREFIX = "weight/"  # of the weights' names in `Optimiser.tensors`


class DamagedCheckpointError(ValueError):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class AdapterSettings:
    """What an adapter's tensors do not say about it."""

    scales: dict[str, float]  # by the name of the adapted weight
    dropout: float
    rslora: bool
    base_quantization: BaseQuantization | None = None

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "AdapterSettings":
        """Undo `dataclasses.asdict`. A checkpoint from before QLoRA has no `base_quantization`."""
        base = content.get("base_quantization")
        return cls(content["scales"], content["dropout"], content["rslora"], base and BaseQuantization(*base))


@dataclass(frozen=True)
class CheckpointState:
    """The content of `state.json`. Format 1 has the first four fields only."""

    step: int
    cursor: dict[str, Any]  # where the next step's batch begins
    files: dict[str, int] = field(default_factory=dict)  # the size of each, by its name within the checkpoint
    format: int = FORMAT_VERSION
    checksums: dict[str, str] = field(default_factory=dict)
    run_id: str | None = None
    provenance: Provenance | None = None
    held_out_loss: float | None = None
    eos_token_ids: list[int] = field(default_factory=list)
    adapter: AdapterSettings | None = None
    held_out_reward: float | None = None  # which takes the place of the held-out loss in reinforcement learning
    optimiser_steps: int | None = None  # if they are not one to a step


def ranking_loss(held_out_loss: float | None, held_out_reward: float | None) -> float:
    """Return the number by which `keep_best` ranks a step. Lower is better, and a step with no result has infinity."""
    loss = held_out_loss if held_out_reward is None else -held_out_reward
    return loss if loss is not None and math.isfinite(loss) else math.inf


def step_folders(parent: Path) -> dict[int, Path]:
    """Return the folders that are named as checkpoints are, by their steps, oldest first."""
    folders = [path for path in parent.glob("step-*") if re.fullmatch(r"step-[1-9][0-9]*", path.name)]
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in folders))


def is_checkpoint_file(name: str) -> bool:
    """Return whether a checkpoint gives this name to its state or to a file of its tensors."""
    return name == STATE_FILE or _SHARD.fullmatch(name) is not None


def check_format(file: Path, version: Any) -> None:
    """Refuse a file from a later release."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{file} has format {version!r}, and this release reads up to {FORMAT_VERSION}; upgrade twinpass"
        )


def write_tensors(folder: Path, optimiser: Optimiser, ranks: Ranks) -> None:
    """Write the weights and the optimiser's moments into a folder, a file for each rank. Every rank must call this."""
    from torch.distributed import checkpoint as dcp

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    with _calling_dcp():
        dcp.save(optimiser.tensors(), storage_writer=writer, no_dist=ranks.size == 1)


def write_untrained_parts(setup_folder: Path, model: CausalLM, *, with_buffers: bool) -> None:
    """Write the model's stored buffers, and a description of what its source has beside it."""
    if with_buffers and (buffers := stored_buffers(model)):
        save_file({name: buffer.cpu() for name, buffer in buffers.items()}, setup_folder / _BUFFERS_FILE)
    if model.remainder is not None:
        write_json(setup_folder / _REMAINDER_FILE, asdict(model.remainder) | {"folder": str(model.remainder.folder)})


def read_buffers(folder: Path) -> dict[str, Tensor]:
    """Return the stored buffers of a checkpoint's model, by name."""
    file = folder / SETUP_FOLDER / _BUFFERS_FILE
    return load_file(file) if file.is_file() else {}


def read_remainder(folder: Path) -> Remainder | None:
    """Return what the base model of a checkpoint has beside the model that was trained."""
    file = folder / SETUP_FOLDER / _REMAINDER_FILE
    if not file.is_file():
        return None
    fields = read_json(file)
    return Remainder(Path(fields.pop("folder")), **fields)


def write_state(folder: Path, state: CheckpointState) -> None:
    """Complete a checkpoint with its `state.json`, which gets the size and the checksum of every file in the folder."""
    names = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()]
    sizes = {name: (folder / name).stat().st_size for name in names}
    write_state_file(folder, replace(state, files=sizes, checksums=_checksums(folder, names)))


def write_state_file(folder: Path, state: CheckpointState) -> None:
    """Write the `state.json` of a state that lists its checkpoint's files already."""
    content = asdict(state)
    (folder / STATE_FILE).write_text(json.dumps(content | {"checksum": _state_checksum(content)}, indent=2))


def read_state(folder: Path) -> CheckpointState:
    """Return a checkpoint's state, without looking at its other files."""
    file = folder / STATE_FILE
    try:
        content = read_json(file)
        version = content["format"]
    except (FileNotFoundError, ValueError, KeyError):
        raise DamagedCheckpointError(f"{file} is missing or damaged") from None
    check_format(file, version)
    if version == 1:
        try:
            state = CheckpointState(int(content["step"]), dict(content["cursor"]), dict(content["files"]), format=1)
        except (KeyError, TypeError, ValueError):
            raise DamagedCheckpointError(f"{file} is incomplete") from None
        if not all(map(is_checkpoint_file, state.files)):
            raise DamagedCheckpointError(f"{file} is damaged: it lists a file that is no checkpoint's")
        return state
    if content.pop("checksum", None) != _state_checksum(content):
        raise DamagedCheckpointError(f"{file} is damaged: its checksum is not the one that was saved")
    content["provenance"] = Provenance.from_json(content["provenance"])
    content["adapter"] = content["adapter"] and AdapterSettings.from_json(content["adapter"])
    return CheckpointState(**content)


def try_read_state(folder: Path) -> CheckpointState | None:
    """Return a checkpoint's state, or None if it cannot be read."""
    try:
        return read_state(folder)
    except ValueError:
        return None


def verify(folder: Path) -> CheckpointState:
    """Check every file of a checkpoint, and return its state. The error for damage offers the newest whole one."""
    try:
        return _check_files(folder)
    except DamagedCheckpointError as damage:
        raise DamagedCheckpointError(f"{damage}. {_remedy(folder)}") from None


def find_best(folders: Sequence[Path]) -> Path | None:
    """Return the checkpoint with the best held-out result, and the earliest of equals. None if none has a result."""
    losses = {}
    for folder in folders:
        state = try_read_state(folder)
        loss = math.inf if state is None else ranking_loss(state.held_out_loss, state.held_out_reward)
        if loss < math.inf:
            losses[folder] = loss
    return min(losses, key=losses.__getitem__, default=None)


def load(folder: Path, state: CheckpointState, optimiser: Optimiser, ranks: Ranks) -> None:
    """Restore the weights and the optimiser. Every rank must call this. Any number of processes may have saved them."""
    from torch.distributed import checkpoint as dcp

    with _open_reader(folder, state) as (reader, stored):
        stored_shapes = {name: tuple(entry.size) for name, entry in stored.items()}
        expected_shapes = {name: tuple(tensor.shape) for name, tensor in optimiser.tensors().items()}
        if mismatches := describe_mismatches(stored_shapes, expected_shapes):
            raise ValueError(f"{folder} does not fit the model; {mismatches}")
        with _calling_dcp():
            dcp.load(optimiser.tensors(), storage_reader=reader, no_dist=ranks.size == 1)
    optimiser.restored(state.step if state.optimiser_steps is None else state.optimiser_steps)


def read_weights(folder: Path, state: CheckpointState) -> dict[str, Tensor]:
    """Return the trained weights whole, on the CPU, by their names in the model. The moments are not read."""
    from torch.distributed import checkpoint as dcp

    with _open_reader(folder, state) as (reader, stored), _calling_dcp():
        weights = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            for name, entry in stored.items()
            if name.startswith(_WEIGHT_PREFIX)
        }
        dcp.load(weights, storage_reader=reader, no_dist=True)
    return {name.removeprefix(_WEIGHT_PREFIX): weight for name, weight in weights.items()}


def _check_files(folder: Path) -> CheckpointState:
    """Return a checkpoint's state, or raise `DamagedCheckpointError` for the first file that differs from it."""
    state = read_state(folder)
    for name, size in state.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise DamagedCheckpointError(f"{folder / name} is missing or cut short")
    for name, checksum in _checksums(folder, list(state.checksums)).items():
        if checksum != state.checksums[name]:
            raise DamagedCheckpointError(f"{folder / name} is damaged: its checksum is not the one that was saved")
    for name in filter(_SHARD.fullmatch, state.files):  # format 1 has no checksums, but a header can be checked
        try:
            with safe_open(folder / name, "pt"):
                pass
        except SafetensorError as error:
            raise DamagedCheckpointError(f"{folder / name} is damaged ({error})") from None
    return state


def _remedy(damaged: Path) -> str:
    """Say how to go on from a whole checkpoint beside a damaged one, and delete nothing."""
    set_aside = [damaged]
    for folder in reversed(step_folders(damaged.parent).values()):
        if folder == damaged:
            continue
        try:
            _check_files(folder)
        except ValueError:
            set_aside.append(folder)
            continue
        moves = " && ".join(shlex.join(["mv", str(path), str(_unused_name(path))]) for path in set_aside)
        return (
            f"The checkpoint {folder.name} is whole: to resume from it, run `{moves}` and resume again; "
            f"to use its weights, run `twinpass export {shlex.quote(str(folder))} --out DIR`"
        )
    return "No other checkpoint beside it is whole; restore it from a copy, or start another run"


def _unused_name(folder: Path) -> Path:
    candidates = (folder.with_name(f"damaged-{number}-{folder.name}") for number in count(1))
    return next(path for path in candidates if not path.exists())


def _checksums(folder: Path, names: Sequence[str]) -> dict[str, str]:
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return dict(zip(names, pool.map(file_checksum, [folder / name for name in names]), strict=True))


def _state_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def _open_reader(folder: Path, state: CheckpointState) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield torch's reader for a checkpoint's tensors, and the shape and dtype of each by name.

    That reader takes every safetensors file in a folder, even a user's, so it is given a folder of links to ours.
    """
    from torch.distributed import checkpoint as dcp

    with tempfile.TemporaryDirectory() as links:
        for name in filter(_SHARD.fullmatch, state.files):
            Path(links, name).symlink_to((folder / name).absolute())
        reader: Any = dcp.HuggingFaceStorageReader(links)
        yield reader, reader.read_metadata().state_dict_metadata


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
