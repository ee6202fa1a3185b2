"""The tokenizer's and the generation config's files in a folder that a trainer saves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.names import GENERATION_CONFIG, TOKENIZER_CONFIG
from ..checkpoint.small_files import read_json, read_optional_json, write_json
from ..families import Config

_SPECIAL_TOKENS_MAP = "special_tokens_map.json"


def read_generation_entries(config: Config, origins: Sequence[Path]) -> dict[str, Any]:
    """Return the generation config in the folders of a model and then its adapter, or else the config's token ids."""
    entries: dict[str, Any] = {}
    for origin in origins:
        entries |= read_optional_json(origin / GENERATION_CONFIG)
    return entries or {name: getattr(config, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}


def write_generation_changes(folder: Path, loaded: Mapping[str, Any], changes: Mapping[str, Any]) -> Path:
    """Apply changes to the folder's generation config, or if it has none, to the `loaded` one. Return the file."""
    file = folder / GENERATION_CONFIG
    entries = (read_optional_json(file) or dict(loaded)) | dict(changes)
    entries.pop("_from_model_config", None)  # with it, the model's config would win
    write_json(file, {name: value for name, value in entries.items() if value is not None})
    return file


def fold_special_tokens_map(folder: Path) -> None:
    """Move the entries of a copied `special_tokens_map.json` into the tokenizer's config, and remove the file.

    A trainer saves its own tokenizer over the copied one. It no longer writes that file, but loading still prefers it,
    so the source's end token and padding token would come back.
    """
    map_file = folder / _SPECIAL_TOKENS_MAP
    if not (map_file.is_file() and (folder / "tokenizer.json").is_file()):
        return
    settings = read_optional_json(folder / TOKENIZER_CONFIG)
    if "added_tokens_decoder" not in settings:  # with that entry, transformers does not read the file
        special_tokens = {name: _as_text(token) for name, token in read_json(map_file).items()}
        write_json(folder / TOKENIZER_CONFIG, settings | special_tokens)
    map_file.unlink()


def _as_text(token: Any) -> Any:
    """Return the text of a token, or of each in a list. How a token is matched is in `tokenizer.json`."""
    if isinstance(token, list):
        return [_as_text(listed) for listed in token]
    return token.get("content", token) if isinstance(token, dict) else token
