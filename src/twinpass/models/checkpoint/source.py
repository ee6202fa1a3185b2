"""Where a model's files are: a folder, a config file, a `.pth` file or a hub id."""

import codecs
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORLD_VOCABULARY = "rwkv_vocab_v20230424.txt"

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    WORLD_VOCABULARY,
)


@dataclass(frozen=True)
class Source:
    """A model whose config is on this machine. Its weights may still be on the hub."""

    config_file: Path  # or a `.pth` file, whose shapes imply a config
    hub_id: str | None = None

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "Source":
        """Find the model that a path or a hub id names.

        For a hub id this downloads the small files only, so that a model is refused before its weights come.
        """
        path = Path(name).expanduser()
        if path.is_file():
            if path.suffix not in (".json", ".pth"):
                raise ValueError(f"{name} is a file; give the model's folder, which holds config.json, or a .pth file")
            return cls(path.absolute())
        if path.suffix == ".pth" and not path.is_dir():
            raise FileNotFoundError(f"{name} does not exist; give a .pth file that is on this machine")
        if path.is_dir() and not (path / "config.json").is_file():
            pth_files = sorted(path.glob("*.pth"))
            if len(pth_files) > 1:
                raise ValueError(f"{name} holds {len(pth_files)} .pth files; name one, such as {pth_files[0]}")
            if pth_files:
                return cls(pth_files[0].absolute())
        hub_id = None if path.is_dir() else str(name)
        if hub_id is not None:
            path = download(hub_id, ["config.json", "generation_config.json", *TOKENIZER_FILES])
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{name} has no config.json; give a model saved by transformers")
        return cls(path.absolute() / "config.json", hub_id)

    @property
    def folder(self) -> Path:
        """The folder that holds the config, and the tokenizer if there is one."""
        return self.config_file.parent

    @property
    def is_pth(self) -> bool:
        """Whether the model is one `.pth` file."""
        return self.config_file.suffix == ".pth"

    def fetch_weights(self) -> Path:
        """Download the weights if they are on the hub, and return the folder that holds them."""
        if self.hub_id is None:
            return self.folder
        return download(self.hub_id, ["model*.safetensors", "model.safetensors.index.json"])


def read_json(file: Path) -> dict[str, Any]:
    """Read a JSON object from a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return value


def copy_for_transformers(origin: Path, names: Iterable[str | Path], target: Path) -> None:
    """Copy those files that exist. A byte order mark is dropped: transformers refuses it, or keeps it as text."""
    for name in names:
        if (origin / name).is_file():
            content = (origin / name).read_bytes().removeprefix(codecs.BOM_UTF8)
            (target / name).parent.mkdir(exist_ok=True)
            (target / name).write_bytes(content)


def download(hub_id: str, patterns: list[str]) -> Path:
    """Download the files of a hub repository that match the patterns, and return their folder in the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns))
    except HFValidationError:
        raise FileNotFoundError(f"{hub_id} is neither a folder nor a hub id; check the path") from None
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{hub_id} is not a folder and could not be downloaded ({reason}); "
            "check the name, or run `hf auth login` for a gated model"
        ) from error
