"""A model's tokenizer and the ids that end its texts."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ..checkpoint.source import TOKENIZER_FILES, WORLD_VOCABULARY, copy_for_transformers, download, read_json
from ..config import transformers_has_model_type
from ..families import Config, family_of
from .world import world_tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # transformers needs one of these


def named_tokenizer(name: str | os.PathLike[str], config: Config) -> Any:
    """Load the tokenizer that a user names: a folder, a JSON file in one, a hub id or a World vocabulary file."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".json":
        return world_tokenizer(path)
    if path.suffix in (".txt", ".json") and not path.exists():
        raise FileNotFoundError(f"the tokenizer {name} does not exist")
    if path.is_file():
        folder = path.parent
    elif path.is_dir():
        folder = path
    else:
        folder = download(str(name), list(TOKENIZER_FILES))
    tokenizer = load_tokenizer(folder, config)
    if tokenizer is None:
        raise FileNotFoundError(f"{name} has no tokenizer.json or {WORLD_VOCABULARY}")
    return tokenizer


def load_tokenizer(folder: Path, config: Config) -> Any:
    """Return a folder's tokenizer as transformers has it, or None if there is none. No code of the model's is run."""
    settings_file = folder / "tokenizer_config.json"
    settings = read_json(settings_file) if settings_file.is_file() else {}
    if any((folder / name).is_file() for name in _VOCABULARY_FILES):
        return _load_with_transformers(folder, settings.get("tokenizer_class"), config)
    if not (folder / WORLD_VOCABULARY).is_file():
        return None
    template_file = folder / "chat_template.jinja"
    chat_template = template_file.read_text("utf-8-sig") if template_file.is_file() else settings.get("chat_template")
    return world_tokenizer(folder / WORLD_VOCABULARY, chat_template)


def eos_token_ids(folder: Path, config: Config, tokenizer: Any) -> set[int]:
    """Return the end-of-text ids of the config, the tokenizer and the generation config together.

    Chat models often list theirs in only one of the three.
    """
    generation_file = folder / "generation_config.json"
    generation_config = read_json(generation_file) if generation_file.is_file() else {}
    token_ids = []
    for stated in (
        config.eos_token_id,
        getattr(tokenizer, "eos_token_id", None),
        generation_config.get("eos_token_id"),
    ):
        if isinstance(stated, list):
            token_ids += stated
        elif stated is not None:
            token_ids.append(stated)
    if not all(isinstance(token_id, int) for token_id in token_ids):
        raise ValueError(f"eos_token_id in {folder} must be an integer or a list of integers, not {token_ids}")
    return set(token_ids)


def _load_with_transformers(folder: Path, class_name: Any, config: Config) -> Any:
    """Have transformers load a copy of the tokenizer's files alone, in which they have no byte order marks."""
    import transformers

    templates = [file.relative_to(folder) for file in folder.glob("additional_chat_templates/*.jinja")]
    try:
        with tempfile.TemporaryDirectory() as clean_folder:
            copy_for_transformers(folder, (*TOKENIZER_FILES, *templates), Path(clean_folder))
            if class_name in family_of(config).tokenizers:  # AutoTokenizer would import torch's compiler
                tokenizer = getattr(transformers, class_name).from_pretrained(clean_folder)
            else:
                if transformers_has_model_type(config):  # then the type alone, and no other entry, picks the class
                    config = transformers.AutoConfig.for_model(config.model_type)
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    clean_folder, config=config, trust_remote_code=False
                )
        tokenizer.encode("a")  # some broken settings show only in use
    except Exception as error:  # tokenizers raises no narrower class
        reason = " ".join(str(error).split())
        raise ValueError(f"the tokenizer files in {folder} cannot be read: {reason}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"the tokenizer in {folder} needs a tokenizer.json; add one or use skip_tokenizer_init=True")
    tokenizer.name_or_path = str(folder)
    return tokenizer
