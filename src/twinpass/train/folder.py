"""The folder of a run. All that a run puts there or removes goes through `RunFolder`, which keeps the record of it."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..models.checkpoint.names import ADAPTER_CONFIG, MODEL_CONFIG
from ..models.checkpoint.saving import ADAPTER, MODEL
from . import checkpoint
from .checkpoint import CHECKPOINTS_FOLDER, STATE_FILE
from .run_record import LOG_FILE, RunRecord, fsync

TENSORBOARD_FOLDER = "tensorboard"
LOCK_FILE = ".lock"
_CURVES_PREFIX = "events.out.tfevents."
# Without its file of these, nothing opens a checkpoint, a model or an adapter. So they come last and go first.
_KEY_FILES = (STATE_FILE, MODEL_CONFIG, ADAPTER_CONFIG)


class RunFolder:
    """A folder and the record of the run in it. Only the main rank changes it, and only while it holds the lock."""

    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path = path
        self.record = record

    @classmethod
    def find(cls, path: Path) -> "RunFolder | None":
        """Return the run in a folder, or None if the folder is absent or has no `run.json`."""
        record = RunRecord.read(path)
        return None if record is None else cls(path, record)

    def new_curves_file(self) -> Path:
        """Return the path for a new event file. The run's id marks it as the run's, and the time sorts it last."""
        (self.path / TENSORBOARD_FOLDER).mkdir(exist_ok=True)
        return self.path / TENSORBOARD_FOLDER / f"{_CURVES_PREFIX}{time.time():.6f}.{self.record.run_id}"

    @contextmanager
    def explaining_write_errors(self, what: str) -> Iterator[None]:
        """If the system refuses a write, as on a full disk, say what failed and what the user still has."""
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise OSError(
                error.errno,
                f"{what} could not be written to {self.path}: {cause}. "
                "The checkpoints that were saved are whole: put that right, and pass --resume",
            ) from error

    def written_files(self) -> list[str]:
        """Return the names of all files that the run has written and not yet removed, apart from `run.json`."""
        curves = self.path.glob(f"{TENSORBOARD_FOLDER}/{_CURVES_PREFIX}*.{self.record.run_id}")
        names = [*self.record.files, *self.record.discarded, *map(self._name_of, curves)]
        return [name for name in names if (self.path / name).is_file()]

    def result_files(self) -> list[str]:
        """Return the names of the files of the model or adapter that the run has left."""
        return [name for name in self.record.files if name != LOG_FILE and not name.startswith(CHECKPOINTS_FOLDER)]

    def checkpoints(self) -> list[Path]:
        """Return the checkpoints, oldest first, without any that a kill left half written or half removed."""
        found = []
        for step, folder in checkpoint.step_folders(self.path / CHECKPOINTS_FOLDER).items():
            if (folder / STATE_FILE).exists():
                is_checkpoint = self._name_of(folder / STATE_FILE) not in self.record.discarded
            else:  # one that was saved whole and has lost its state is damaged, and not to be passed over
                is_checkpoint = step == self.record.saved_step and any(
                    (self.path / name).exists() for name in self._files_under(folder)
                )
            if is_checkpoint:
                found.append(folder)
        return found

    def has_recorded(self, file: Path) -> bool:
        """Return whether the record lists this file as the run's."""
        return self._name_of(file) in self.record.files

    def begin(self, replacing: "RunFolder | None") -> None:
        """Begin a new run. One write of `run.json` ends one that it is `replacing`, whose files are then removed."""
        if replacing is not None:
            replacing.remove_scratch()
            self.record.discarded = replacing.written_files()
        self.start(step=0)

    def start(self, step: int) -> None:
        """Go on after `step`: clear what a kill has left half done, and forget the files that the user has removed."""
        self.record.saved_step = step
        present = [name for name in self.record.files if name != LOG_FILE and (self.path / name).is_file()]
        self.record.files = [LOG_FILE, *present]
        later = checkpoint.step_folders(self.path / CHECKPOINTS_FOLDER)
        self._discard([name for number in later if number > step for name in self._files_under(later[number])])
        self.remove_scratch()

    def make_scratch(self, subfolder: str = "") -> Path:
        """Make a folder to write into before publishing. It is beside the destination, so on the same file system."""
        scratch = self._scratch(subfolder)
        scratch.mkdir(parents=True)
        return scratch

    def remove_scratch(self) -> None:
        """Remove what was written and not published."""
        for scratch in (self._scratch(""), self._scratch(CHECKPOINTS_FOLDER)):
            if scratch.exists():
                shutil.rmtree(scratch)

    def publish_checkpoint(self, scratch: Path, step: int) -> None:
        """Make the files in a scratch folder the checkpoint of a step."""
        self._publish(scratch, self.path / CHECKPOINTS_FOLDER / f"step-{step}")
        self.record.saved_step = step
        self.record.write(self.path)

    def replace_state(self, scratch: Path, checkpoint_folder: Path) -> None:
        """Give a checkpoint the `state.json` in a scratch folder, so that a kill leaves the old one or the new."""
        fsync(scratch / STATE_FILE)
        (scratch / STATE_FILE).replace(checkpoint_folder / STATE_FILE)
        fsync(checkpoint_folder)
        self.remove_scratch()

    def publish_result(self, scratch: Path) -> None:
        """Make the files in a scratch folder the run's model or adapter, in place of an earlier one."""
        self._publish(scratch, self.path, replacing=self.result_files())

    def prune_checkpoints(self, keep_newest: int, keep_best: bool) -> None:
        """Remove the run's checkpoints but for the newest ones and, if asked, the one with the best held-out result."""
        checkpoints = self.checkpoints()
        best = checkpoint.find_best(checkpoints) if keep_best else None
        outdated = [folder for folder in checkpoints[:-keep_newest] if folder != best]
        if names := [name for folder in outdated for name in self._files_under(folder)]:
            self._discard(names)

    def _publish(self, scratch: Path, destination: Path, replacing: Collection[str] = ()) -> None:
        """Record the files in `scratch` and move them, after removing the run's files that they are `replacing`."""
        staged = sorted((file for file in scratch.rglob("*") if file.is_file()), key=_is_key_file)
        targets = {file: destination / file.relative_to(scratch) for file in staged}
        for file, target in targets.items():
            if os.path.lexists(target) and self._name_of(target) not in replacing:
                raise ValueError(f"{target} is in the way, and this run did not write it; move it, and pass --resume")
            fsync(file)
        if replacing:
            self._discard(replacing)
        self.record.files += map(self._name_of, targets.values())
        self.record.write(self.path)
        if destination.exists():
            for file, target in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
            self.remove_scratch()
        else:
            scratch.rename(destination)
        for folder in {scratch.parent, *(target.parent for target in targets.values())}:
            fsync(folder)

    def _discard(self, names: Collection[str]) -> None:
        """Remove these recorded files, any whose removal a kill interrupted, and the folders that this leaves empty."""
        self.record.files = [name for name in self.record.files if name not in names]
        self.record.discarded += names
        self.record.write(self.path)
        if not self.record.discarded:
            return
        for name in sorted(self.record.discarded, key=lambda name: not _is_key_file(Path(name))):
            # `checkpoints` may be a link to a larger disk. A link further down leads to what the user has put away.
            subfolders = [self.path / parent for parent in Path(name).parents[:-2]]
            if (self.path / name).is_dir() or any(folder.is_symlink() for folder in subfolders):
                continue
            (self.path / name).unlink(missing_ok=True)
            for folder in subfolders:
                with suppress(OSError):  # it holds more files
                    folder.rmdir()
        self.record.discarded = []
        self.record.write(self.path)

    def _scratch(self, subfolder: str) -> Path:
        return self.path / subfolder / f".unfinished-{self.record.run_id}"

    def _files_under(self, folder: Path) -> list[str]:
        prefix = self._name_of(folder) + "/"
        return [name for name in self.record.files if name.startswith(prefix)]

    def _name_of(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other runs out of it."""
    from filelock import FileLock, Timeout

    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another process is training in {path}; stop it or give another folder") from None
    with lock:
        yield


def find_model_files(path: Path) -> list[Path]:
    """Return what a folder holds that would be read as a part of a model or an adapter that was saved there."""
    return list(dict.fromkeys(MODEL.files(path) + ADAPTER.files(path)))


def _is_key_file(file: Path) -> bool:
    return file.name in _KEY_FILES and file.parent.name != checkpoint.SETUP_FOLDER
