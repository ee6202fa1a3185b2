"""What a run checks before it changes its folder: that it harms no other files, and that it is the run it resumes."""

import glob
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..models.checkpoint.names import TOKENIZER_FILES
from ..models.config import config_differences
from ..models.families import Config
from . import checkpoint
from .checkpoint import CHECKPOINTS_FOLDER, STATE_FILE, CheckpointState
from .folder import LOCK_FILE, TENSORBOARD_FOLDER, RunFolder, find_model_files
from .provenance import Provenance, vocabulary_digest
from .run_record import LOG_FILE, RunRecord
from .settings import Settings

logger = logging.getLogger(__name__)

_VALUES_BEFORE_SETTINGS_EXISTED: dict[str, Any] = {
    "objective": "sft",
    "exact": False,
    "quantization": None,
    "lora_expert_rank": None,
}


def check_may_write(out: Path, settings: Settings) -> RunFolder | None:
    """Return the run that is in `out`, if there is one. Raise `ValueError` unless these settings may write there."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; give a folder")
    run = RunFolder.find(out)
    in_the_way = [*find_model_files(out), *out.glob(LOG_FILE)]
    if run is None:
        in_the_way += [*out.glob(f"{CHECKPOINTS_FOLDER}/*"), *out.glob(f"{TENSORBOARD_FOLDER}/*")]
        in_the_way += [file for file in out.glob(LOCK_FILE) if file.stat().st_size]  # locking would empty it
        if in_the_way:
            name = in_the_way[0].relative_to(out)
            raise ValueError(f"{out} is not a run's folder, and its {name} is in this run's way; give another folder")
        return None

    if not (settings.resume or settings.overwrite):
        raise ValueError(f"{out} holds a run; pass --resume to continue it or --overwrite to replace it")
    if settings.resume:
        _check_same_objective(run, settings)
    written = {out / name for name in run.written_files()}
    _check_inputs_survive(settings, out, written)
    if settings.overwrite:
        for folder in checkpoint.step_folders(out / CHECKPOINTS_FOLDER).values():
            files = [file for file in folder.glob("*") if checkpoint.is_checkpoint_file(file.name)]
            in_the_way += [folder] if folder.is_symlink() else files
    elif not run.checkpoints() and _has_progressed(run, settings):
        raise ValueError(
            f"the run in {out} has no checkpoint left to resume from, and starting again would replace its work; "
            f"restore its {CHECKPOINTS_FOLDER}/, train on from its result into another folder, or pass --overwrite"
        )
    for file in in_the_way:
        if file not in written:
            raise ValueError(f"{file} is in the way, and the run in {out} did not write it; move it elsewhere")
    return run


def describe_run(settings: Settings, tokenizer: Any, config: Config, also_fixed: Mapping[str, Any]) -> RunRecord:
    """Return the record with which a new run of these settings begins."""
    fixed = settings.fixed_on_resume() | dict(also_fixed) | {"keep_best": settings.keep_best}
    fixed["tokenizer"] = vocabulary_digest(tokenizer)
    entries = {key: value for key, value in config.to_dict().items() if key != "transformers_version"}
    return RunRecord(settings=json.loads(json.dumps(fixed)), config=entries)  # a tuple is stored as a list


def check_same_run(run: RunFolder, wanted: RunRecord, config: Config) -> None:
    """Raise `ValueError` for the first setting or config entry that differs from the run's record.

    An entry that the record lacks is not compared, so that a run from before the entry existed can be resumed.
    """
    stored = _VALUES_BEFORE_SETTINGS_EXISTED | run.record.settings
    differences = {
        name: (stored[name], value)
        for name, value in wanted.settings.items()
        if name in stored and stored[name] != value
    }
    for key, old_and_new in config_differences(run.record.config, config).items():
        differences[f"config.{key}"] = old_and_new
    if differences:
        name, (old, new) = next(iter(differences.items()))
        raise ValueError(f"the run in {run.path} has {name}={old}, not {new}; resume it as it began")


def find_resume_point(run: RunFolder, provenance: Provenance) -> tuple[Path, CheckpointState] | None:
    """Return the newest checkpoint with its state, once it has proved whole and to belong to this run and its inputs.

    Return None if the run was killed before its first.
    """
    if not (checkpoints := run.checkpoints()):
        return None
    newest = checkpoints[-1]
    state = checkpoint.verify(newest)
    for folder in checkpoints:
        if not run.has_recorded(folder / STATE_FILE) and not _is_restored_copy(folder, run.record):
            raise ValueError(f"{folder} is not a checkpoint of the run in {run.path}; rename it, or move it elsewhere")
    if state.provenance is None:
        logger.warning("%s has format 1, so neither its checksums nor its base model can be checked.", newest)
    else:
        state.provenance.check_same(provenance, newest)
    if state.step < run.record.saved_step:
        logger.warning("The checkpoint of step %d is gone, so the run resumes from %s.", run.record.saved_step, newest)
    return newest, state


def _check_same_objective(run: RunFolder, settings: Settings) -> None:
    """Refuse to resume a run as another kind of run, before its model and its data are read."""
    stored = (_VALUES_BEFORE_SETTINGS_EXISTED | run.record.settings)["objective"]
    wanted = settings.fixed_on_resume()["objective"]
    if stored != wanted:
        raise ValueError(
            f"the run in {run.path} has objective={stored}, not {wanted}; resume it as it began, or give its result "
            "as the model or the adapter of a new run in another folder"
        )


def _is_restored_copy(folder: Path, record: RunRecord) -> bool:
    """Return whether the user has put back a checkpoint of this run. The run may read it, but never removes it."""
    state = checkpoint.try_read_state(folder)
    if state is None or folder.name != f"step-{state.step}":
        return False
    return record.began_in_format == 1 if state.format == 1 else state.run_id == record.run_id


def _has_progressed(run: RunFolder, settings: Settings) -> bool:
    """Return whether a run has ever saved a checkpoint or a result. Of format 1, only the log may be left to tell."""
    if run.record.saved_step or run.result_files():
        return True
    log = run.path / LOG_FILE
    return run.record.began_in_format == 1 and log.is_file() and log.read_bytes().count(b"\n") > settings.save_every


def _check_inputs_survive(settings: Settings, out: Path, written: set[Path]) -> None:
    """Raise `ValueError` if the run would read a file that it may also remove or replace, by whatever path or link."""
    real_paths = {file.resolve() for file in written}
    for name in ("model", "adapter", "tokenizer", "chat_template", "data", "eval_data"):
        given = getattr(settings, name)
        for location in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(location, str | os.PathLike):
                continue
            path = Path(location).expanduser()
            if name == "data" and not path.exists() and not path.resolve().is_relative_to(out.resolve()):
                continue  # the reader leaves the run's folder out of a pattern that begins outside it
            for file in _files_read_from(path, out, with_tokenizer=name in ("model", "tokenizer")):
                if file.resolve() in real_paths:
                    raise ValueError(
                        f"the {name.replace('_', ' ')} is in {out}, where this run would remove or replace {file}; "
                        "copy it elsewhere, or give another folder"
                    )


def _files_read_from(location: Path, out: Path, with_tokenizer: bool) -> Iterator[Path]:
    """Yield the files that a file, a folder or a glob stands for. A model's file comes with the tokenizer beside it."""
    if location.is_dir():
        yield from location.rglob("*") if location.resolve().is_relative_to(out.resolve()) else location.iterdir()
    elif location.is_file():
        yield location
        if with_tokenizer:
            yield from (location.with_name(name) for name in TOKENIZER_FILES)
    else:
        yield from map(Path, glob.iglob(str(location), recursive=True))
