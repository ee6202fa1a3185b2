"""The folder of a run: whether a run may write there, whether it may resume, and the model that it leaves there."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import lora
from ..models import CausalLM
from ..models.checkpoint.source import TOKENIZER_FILES
from ..models.config import config_differences
from .checkpoint import UNFINISHED_PREFIX, read_versioned_json, write_versioned_json
from .ranks import is_sharded
from .settings import FIXED_ON_RESUME, Settings
from .trainer import Trainer

CHECKPOINTS_FOLDER = "checkpoints"
TENSORBOARD_FOLDER = "tensorboard"
LOG_FILE = "log.jsonl"
_RUN_FILE = "run.json"  # marks the folder as a run's, and holds what a resumed run must repeat
_LOCK_FILE = ".lock"
_CONFIG_PREFIX = "config."  # of the keys in run.json that hold the model's config

# All that a run may write besides run.json. Overwriting a run removes these and nothing else.
_OUTPUT_PATTERNS = (
    CHECKPOINTS_FOLDER,
    TENSORBOARD_FOLDER,
    LOG_FILE,
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    ".saving-*",
    "adapter_config.json",
    "adapter_model.safetensors",
    *TOKENIZER_FILES,
)


def check_may_write(out: Path, settings: Settings) -> None:
    """Raise `ValueError` if a run in `out` would replace what the user has not asked it to, or its own inputs."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; give a folder")
    if not (out / _RUN_FILE).is_file():
        for pattern in _OUTPUT_PATTERNS:
            for path in out.glob(pattern):
                raise ValueError(
                    f"{out} is not a run's folder, and this run would replace its {path.name}; give another"
                )
        return

    if not (settings.resume or settings.overwrite):
        raise ValueError(f"{out} holds a run; pass --resume to continue it or --overwrite to replace it")
    inputs = {"model": settings.model, "adapter": settings.adapter, "tokenizer": settings.tokenizer}
    for name, location in inputs.items():
        if location is None:
            continue
        path = Path(location).expanduser().resolve()
        input_folder = path.parent if path.is_file() else path
        if input_folder == out.resolve():
            raise ValueError(f"the {name} is in {out}, which this run would write to; give another folder")


@contextmanager
def claim(out: Path, settings: Settings, model: CausalLM, tokenizer: Any) -> Iterator[None]:
    """Lock the folder for this run. Then check that the run matches the one it resumes, or else clear the folder."""
    from filelock import FileLock, Timeout

    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another process is training in {out}; stop it or give another folder") from None
    with lock:
        check_may_write(out, settings)  # another run may have used the folder while this one was loading
        fixed_settings = _fixed_settings(settings, tokenizer)
        if settings.resume and (out / _RUN_FILE).is_file():
            _check_same_run(out, fixed_settings, model)
        else:
            for pattern in _OUTPUT_PATTERNS:
                for path in sorted(out.glob(pattern)):
                    _remove(path)
            write_versioned_json(out / _RUN_FILE, fixed_settings | _config_entries(model))
        yield


def save_adapter(out: Path, trainer: Trainer) -> None:
    """Leave the trained adapter in `out`. Every rank must call this. Adapters are not sharded, so one rank writes."""
    with trainer.ranks.failing_together():
        if trainer.ranks.is_main:
            lora.save(trainer.model, out)


def save_model(out: Path, trainer: Trainer, tokenizer: Any) -> None:
    """Leave the trained model and its tokenizer in `out`. Every rank must call this."""
    state_dict = _gather_state_dict(trainer)
    with trainer.ranks.failing_together():
        if trainer.ranks.is_main:
            trainer.model.save_pretrained(out, state_dict=state_dict)
            if trainer.model.folder is None:  # otherwise `save_pretrained` has copied the tokenizer's files from there
                tokenizer.save_pretrained(out)


def _gather_state_dict(trainer: Trainer) -> dict[str, Tensor]:
    """Return the whole weights on the CPU, where tied weights stay one tensor. Only the main rank keeps them."""
    gathered: dict[int, Any] = {}  # by the id of the weight
    for weight in trainer.weights.values():
        if id(weight) not in gathered:
            whole = weight.full_tensor() if is_sharded(weight) else weight  # type: ignore[attr-defined]
            gathered[id(weight)] = whole.detach().cpu() if trainer.ranks.is_main else None
    return {name: gathered[id(weight)] for name, weight in trainer.weights.items()}


def _fixed_settings(settings: Settings, tokenizer: Any) -> dict[str, Any]:
    """Return the settings that a resumed run must repeat, and a digest of the vocabulary, as run.json holds them."""
    entries = {name: getattr(settings, name) for name in FIXED_ON_RESUME}
    vocabulary = repr(sorted(tokenizer.get_vocab().items()))
    entries["tokenizer"] = hashlib.sha256(vocabulary.encode()).hexdigest()[:16]
    return json.loads(json.dumps(entries))  # so that a tuple equals the list that it is stored as


def _config_entries(model: CausalLM) -> dict[str, Any]:
    """Return the model's config under the keys that run.json has for it."""
    config = model.config.to_dict()
    return {_CONFIG_PREFIX + key: value for key, value in config.items() if key != "transformers_version"}


def _check_same_run(out: Path, fixed_settings: dict[str, Any], model: CausalLM) -> None:
    """Raise `ValueError` for the first setting or config entry that differs from run.json.

    An entry that run.json lacks is not compared, so that a run from before the entry existed can be resumed.
    """
    stored = read_versioned_json(out / _RUN_FILE)
    differences = {
        name: (stored[name], value)
        for name, value in fixed_settings.items()
        if name in stored and stored[name] != value
    }
    stored_config = {
        name.removeprefix(_CONFIG_PREFIX): value for name, value in stored.items() if name.startswith(_CONFIG_PREFIX)
    }
    for key, old_and_new in config_differences(stored_config, model.config).items():
        differences[_CONFIG_PREFIX + key] = old_and_new
    if differences:
        name, (old, new) = next(iter(differences.items()))
        raise ValueError(f"the run in {out} has {name}={old}, not {new}; resume it as it began")


def _remove(path: Path) -> None:
    """Remove a file or a folder. A folder is moved aside first, so that a kill leaves no half of a checkpoint."""
    if path.is_dir() and not path.is_symlink():
        with tempfile.TemporaryDirectory(prefix=UNFINISHED_PREFIX, dir=path.parent) as scratch:
            shutil.move(path, scratch)
    else:
        path.unlink()
