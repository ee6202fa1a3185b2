"""A model's tokenizer and the ids that end its texts."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ..checkpoint.source import TOKENIZER_FILES, VOCABULARY, copy_for_transformers, download, read_json
from ..families import FAMILIES, Config, is_rwkv
from .world import world_tokenizer


def named_tokenizer(name: str | os.PathLike[str], config: Config) -> Any:
    """From a folder, a hub id or a World vocabulary file."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".json":
        return world_tokenizer(path)
    if path.suffix in (".txt", ".json") and not path.exists():
        raise FileNotFoundError(f"the tokenizer {name} does not exist")
    folder = path.parent if path.is_file() else path if path.is_dir() else download(str(name), list(TOKENIZER_FILES))
    if (tokenizer := load_tokenizer(folder, config)) is None:
        raise FileNotFoundError(f"{name} has no tokenizer.json or {VOCABULARY}")
    return tokenizer


def load_tokenizer(folder: Path, config: Config) -> Any:
    """A transformers tokenizer, or None if the folder holds none. Code that comes with a model is never run."""
    file, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings = read_json(file) if file.is_file() else {}
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        if not (folder / VOCABULARY).is_file():
            return None
        chat = template.read_text("utf-8-sig") if template.is_file() else settings.get("chat_template")
        return world_tokenizer(folder / VOCABULARY, chat)
    import transformers

    named = settings.get("tokenizer_class")
    templates = [file.relative_to(folder) for file in folder.glob("additional_chat_templates/*.jinja")]
    try:
        with tempfile.TemporaryDirectory() as clean:
            copy_for_transformers(folder, (*TOKENIZER_FILES, *templates), Path(clean))
            if named in FAMILIES[config.model_type].tokenizers:  # AutoTokenizer would import torch's compiler
                tokenizer = getattr(transformers, named).from_pretrained(clean)
            else:
                family = config if is_rwkv(config) else transformers.AutoConfig.for_model(config.model_type)
                tokenizer = transformers.AutoTokenizer.from_pretrained(clean, config=family, trust_remote_code=False)
        tokenizer.encode("a")  # some broken settings show only in use
    except Exception as error:  # tokenizers raises no narrower class
        reason = " ".join(str(error).split())
        raise ValueError(f"the tokenizer files in {folder} cannot be read: {reason}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"the tokenizer in {folder} needs a tokenizer.json; add one or use skip_tokenizer_init=True")
    tokenizer.name_or_path = str(folder)
    return tokenizer


def eos_token_ids(folder: Path, config: Config, tokenizer: Any) -> set[int]:
    """Those of the config, the generation config and the tokenizer: chat models often list theirs in one only."""
    file = folder / "generation_config.json"
    stated = [config.eos_token_id, getattr(tokenizer, "eos_token_id", None)]
    stated.append(read_json(file).get("eos_token_id") if file.is_file() else None)
    ids = [i for entry in stated if entry is not None for i in (entry if isinstance(entry, list) else [entry])]
    if not all(isinstance(i, int) for i in ids):
        raise ValueError(f"eos_token_id in {folder} must be an integer or a list of integers, not {ids}")
    return set(ids)
