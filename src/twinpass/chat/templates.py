"""Reads chat templates from files, models' folders and the hub."""

import json
import os
from pathlib import Path
from typing import Any

_TEMPLATE_FILE = "chat_template.jinja"
_NAMED_TEMPLATE_FILES = "additional_chat_templates/*.jinja"
_SETTINGS_FILES = ("tokenizer_config.json", "chat_template.json")  # where older models keep their templates

Templates = str | dict[str, str]  # one template, or several by name, as transformers keeps them


def set_chat_template(tokenizer: Any, source: str | os.PathLike[str]) -> None:
    """Give the tokenizer the template of a .jinja file, or of a model's folder or hub id. No token is added to it."""
    path = Path(source).expanduser()
    if path.is_file():
        templates = _read_settings(path) if path.suffix == ".json" else _read_text(path)
    elif path.is_dir():
        templates = read_chat_template(path)
    elif path.suffix in (".jinja", ".jinja2", ".j2", ".json"):
        raise FileNotFoundError(f"the chat template {source} does not exist")
    else:
        templates = read_chat_template(_download(str(source)))
    if not templates or (isinstance(templates, str) and "messages" not in templates):
        raise ValueError(f"{source} has no chat template, which is a Jinja text that writes `messages`")
    tokenizer.chat_template = templates


def read_chat_template(folder: Path) -> Templates | None:
    """Return the template in a model's or an adapter's folder, or None if there is none."""
    named = {file.stem: _read_text(file) for file in sorted(folder.glob(_NAMED_TEMPLATE_FILES))}
    if (folder / _TEMPLATE_FILE).is_file():
        default = _read_text(folder / _TEMPLATE_FILE)
        return {**named, "default": default} if named else default
    in_settings = (_read_settings(folder / name) for name in _SETTINGS_FILES if (folder / name).is_file())
    return named or next(filter(None, in_settings), None)


def _read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}); save it as UTF-8") from None


def _read_settings(file: Path) -> Templates | None:
    try:
        templates = json.loads(file.read_bytes()).get("chat_template")
        if isinstance(templates, list):
            return {entry["name"]: entry["template"] for entry in templates}
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not a JSON object with a tokenizer's settings: {error}") from None
    return templates


def _download(hub_id: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(hub_id, allow_patterns=[_TEMPLATE_FILE, _NAMED_TEMPLATE_FILES, *_SETTINGS_FILES]))
    except HFValidationError:
        raise FileNotFoundError(f"the chat template {hub_id} is not a file, a folder or a hub id") from None
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"the chat template {hub_id} is not a file or a folder, and could not be downloaded ({reason})"
        ) from error
