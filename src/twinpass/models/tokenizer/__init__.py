"""A model's tokenizer and the ids that end its texts."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ..checkpoint.names import (
    CHAT_TEMPLATE_FILE,
    GENERATION_CONFIG,
    PROCESSOR_TEMPLATE,
    TOKENIZER_CONFIG,
    TOKENIZER_PATTERNS,
    VOCABULARY_FILES,
    WORLD_VOCABULARY,
)
from ..checkpoint.small_files import copy_for_transformers, read_json, read_optional_json, refuse_lfs_pointer
from ..checkpoint.source import download
from ..config import transformers_has_model_type
from ..families import Config, family_of
from .world import EXTRA_EOS_IDS, world_tokenizer

_LETTERS_AND_MARKS = rb"[\\p{L}\\p{M}]+"  # a word in the regular expression of Qwen3.5's tokenizer, as JSON spells it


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
        folder = download(str(name), list(TOKENIZER_PATTERNS))
    tokenizer = load_tokenizer(folder, config)
    if tokenizer is None:
        raise FileNotFoundError(f"{name} has no tokenizer.json or {WORLD_VOCABULARY}")
    return tokenizer


def load_tokenizer(folder: Path, config: Config) -> Any:
    """Return the tokenizer in a model's or an adapter's folder, or None if there is none. No code from it is run."""
    settings = read_optional_json(folder / TOKENIZER_CONFIG)
    if any((folder / name).is_file() for name in VOCABULARY_FILES):
        return _load_with_transformers(folder, settings.get("tokenizer_class"), config)
    if not (folder / WORLD_VOCABULARY).is_file():
        return None
    template_file = folder / CHAT_TEMPLATE_FILE
    chat_template = template_file.read_text("utf-8-sig") if template_file.is_file() else settings.get("chat_template")
    eos_token = (read_optional_json(folder / "special_tokens_map.json") | settings).get("eos_token")
    if isinstance(eos_token, dict):
        eos_token = eos_token.get("content")
    return world_tokenizer(folder / WORLD_VOCABULARY, chat_template, eos_token)


def has_tokenizer(folder: Path) -> bool:
    """Return whether a folder has a vocabulary."""
    return any((folder / name).is_file() for name in (*VOCABULARY_FILES, WORLD_VOCABULARY))


def tokenizer_files(folder: Path) -> list[Path]:
    """Return the paths, within a folder, of its tokenizer's files and chat templates."""
    return [file.relative_to(folder) for pattern in TOKENIZER_PATTERNS for file in sorted(folder.glob(pattern))]


def eos_token_ids(folder: Path, config: Config, tokenizer: Any) -> set[int]:
    """Return the end-of-text ids of the config, the tokenizer and the folder's generation config together.

    Chat models often list theirs in only one of the three. The folder is a model's or an adapter's.
    """
    try:
        return set(stated_eos_token_ids(read_optional_json(folder / GENERATION_CONFIG), config, tokenizer))
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None


def stated_eos_token_ids(generation_config: dict[str, Any], config: Config, tokenizer: Any) -> list[int]:
    """Return the end-of-text ids that any of the three states, each once, with the generation config's first."""
    token_ids = []
    for stated in (
        generation_config.get("eos_token_id"),
        getattr(tokenizer, "eos_token_id", None),
        getattr(tokenizer, "init_kwargs", {}).get(EXTRA_EOS_IDS),
        config.eos_token_id,
    ):
        if isinstance(stated, list):
            token_ids += stated
        elif stated is not None:
            token_ids.append(stated)
    if not all(isinstance(token_id, int) for token_id in token_ids):
        raise ValueError(f"eos_token_id must be an integer or a list of integers, not {token_ids}")
    return list(dict.fromkeys(token_ids))


def is_mislabelled(folder: Path, class_name: Any) -> bool:
    """Return whether the named class would split texts by its own rules, which are not those of `tokenizer.json`.

    DeepSeek's R1-Distill-Llama names Llama 2's class for a byte-level vocabulary, which would lose every space. Qwen3.5
    names Qwen2's, which would cut the words of scripts such as Hindi and Thai at each combining mark.
    """
    file = folder / "tokenizer.json"
    if not file.is_file():
        return False
    if class_name in ("Qwen2Tokenizer", "Qwen2TokenizerFast"):
        return _LETTERS_AND_MARKS in file.read_bytes()  # parsing so large a file would slow every start
    if class_name in ("LlamaTokenizer", "LlamaTokenizerFast"):
        decoder = read_json(file).get("decoder") or {}
        return any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))
    return False


def _load_with_transformers(folder: Path, class_name: Any, config: Config) -> Any:
    """Have transformers load a copy of the tokenizer's files alone, in which they have no byte order marks."""
    import transformers

    names = tokenizer_files(folder)
    is_in_one_file = (folder / "tokenizer.json").is_file()
    for name in names:
        if not (is_in_one_file and name.name in ("tokenizer.model", "vocab.json", "merges.txt")):  # those go unread
            refuse_lfs_pointer(folder / name)
    try:
        with tempfile.TemporaryDirectory() as clean_folder:
            copy_for_transformers(folder, names, Path(clean_folder))
            if is_mislabelled(folder, class_name):
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(clean_folder)
            elif class_name in family_of(config).tokenizers:  # AutoTokenizer would import torch's compiler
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
    if tokenizer.chat_template is None:  # a multimodal model may have one for its processor alone
        tokenizer.chat_template = read_optional_json(folder / PROCESSOR_TEMPLATE).get("chat_template")
    return tokenizer
