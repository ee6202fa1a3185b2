"""Where a model's files are: a folder, a config file, a `.pth` file or a hub id."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .files import INDEX
from .names import (
    ADAPTER_CONFIG,
    AUTOGPTQ_FILES,
    AWQ_CONFIG,
    GENERATION_CONFIG,
    GPTQ_CONFIG,
    MODEL_CONFIG,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    TOKENIZER_PATTERNS,
)
from .saving import finish_interrupted_save
from .small_files import read_json

_SMALL_FILES = (
    MODEL_CONFIG,
    ADAPTER_CONFIG,
    GPTQ_CONFIG,
    AWQ_CONFIG,
    GENERATION_CONFIG,
    *TOKENIZER_PATTERNS,
    *PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
)


@dataclass(frozen=True)
class Source:
    """A model whose config is on this machine. Its weights may still be on the hub."""

    config_file: Path  # or a `.pth` file, whose shapes imply a config
    hub_id: str | None = None
    commit: str | None = None  # of the hub repository; every file of the model comes from this one

    @classmethod
    def find(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Source":
        """Find the model that a path or a hub id names. `revision` is a branch, a tag or a commit on the hub.

        For a hub id this downloads the small files only, so that a model is refused before its weights come.
        """
        path = Path(name).expanduser()
        if revision is not None and (not isinstance(revision, str) or not revision):
            raise ValueError(f"revision must be the name of a branch, a tag or a commit, not {revision!r}")
        if revision is not None and path.exists():
            raise ValueError(f"{name} is on this machine, and only a hub id has revisions; leave out {revision!r}")
        if path.is_file():
            if path.suffix not in (".json", ".pth"):
                raise ValueError(f"{name} is a file; give the model's folder, which holds config.json, or a .pth file")
            if path.name == ADAPTER_CONFIG:
                raise _adapter_error(path.parent, path)
            return cls(path.absolute())
        if path.is_dir():
            finish_interrupted_save(path)
            return cls(_find_config(path.absolute(), name))
        if path.suffix == ".pth":
            raise FileNotFoundError(f"{name} does not exist; give a .pth file that is on this machine")
        snapshot = download(str(name), list(_SMALL_FILES), revision)
        return cls(_find_config(snapshot.absolute(), name), hub_id=str(name), commit=snapshot.name)

    @property
    def name(self) -> str:
        """The hub id or the absolute path by which the model can be found again."""
        return self.hub_id or str(self.config_file if self.is_pth else self.folder)

    @property
    def folder(self) -> Path:
        """The folder that holds the config, and the tokenizer if there is one."""
        return self.config_file.parent

    @property
    def is_pth(self) -> bool:
        """Whether the model is one `.pth` file."""
        return self.config_file.suffix == ".pth"

    def pin(self, name: str | os.PathLike[str]) -> str | os.PathLike[str]:
        """Return the folder of this model's commit if `name` is its hub id, and any other name as it is."""
        return self.folder if name == self.hub_id else name

    def fetch_weights(self) -> Path:
        """Download the weights if they are on the hub, and return the folder that holds them."""
        if self.hub_id is None:
            return self.folder
        older_files = [AUTOGPTQ_FILES] if (self.folder / GPTQ_CONFIG).is_file() else []
        return download(self.hub_id, ["model*.safetensors", INDEX, *older_files], self.commit)


def download(hub_id: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download the files of a hub repository that match the patterns, or find them in the cache when offline.

    Return their folder in the cache, whose name is the commit that the revision stands for.
    """
    from huggingface_hub.errors import HFValidationError, RevisionNotFoundError

    try:
        return _snapshot(hub_id, patterns, revision)
    except HFValidationError:
        raise FileNotFoundError(f"{hub_id} is neither a folder nor a hub id; check the path") from None
    except RevisionNotFoundError:
        raise FileNotFoundError(f"{hub_id} has no branch, tag or commit {revision!r}; check the revision") from None
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        at_revision = f" at revision {revision}" if revision else ""
        raise FileNotFoundError(
            f"{hub_id} is not a folder and could not be downloaded{at_revision} ({reason}); "
            "check the name, or run `hf auth login` for a gated model"
        ) from error


def _snapshot(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    """Call the hub's client, and turn to its cache if the hub cannot be reached.

    huggingface_hub 1 does that itself for a branch, but for a commit it raises the error of the connection.
    """
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns, revision=revision))
    except Exception as error:
        # Its HTTP library, and so the class of a failed connection, depends on its version.
        if not {"ConnectionError", "TransportError"} & {base.__name__ for base in type(error).__mro__}:
            raise
        with suppress(OSError):
            cached = Path(snapshot_download(hub_id, allow_patterns=patterns, revision=revision, local_files_only=True))
            if any(any(cached.glob(pattern)) for pattern in patterns):
                return cached
        raise ConnectionError(str(error)) from error


def _find_config(folder: Path, name: str | os.PathLike[str]) -> Path:
    """Return a folder's `config.json`, or else its one `.pth` file. `name` is what the user calls the folder."""
    if (folder / MODEL_CONFIG).is_file():
        return folder / MODEL_CONFIG
    if (folder / ADAPTER_CONFIG).is_file():  # before the .pth files, since transformers' Trainer leaves rng_state.pth
        raise _adapter_error(name, folder / ADAPTER_CONFIG)
    pth_files = sorted(folder.glob("*.pth"))
    if len(pth_files) > 1:
        raise ValueError(f"{name} holds {len(pth_files)} .pth files; name one, such as {pth_files[0]}")
    if not pth_files:
        raise FileNotFoundError(f"{name} has no config.json; give a model saved by transformers")
    return pth_files[0]


def _adapter_error(name: str | os.PathLike[str], adapter_config: Path) -> FileNotFoundError:
    """Return the error for an adapter that was given in place of a model."""
    base = read_json(adapter_config).get("base_model_name_or_path")
    base_model = f"its base model, {base}," if base else "its base model"
    return FileNotFoundError(
        f"{name} is a LoRA adapter, with no config.json; load {base_model} and pass the adapter as lora= (--lora in "
        "a command that samples), as --adapter to `twinpass train` or `twinpass rl`, or to lora.load; or make a model "
        f"of it with `twinpass merge {name} --out FOLDER`"
    )
