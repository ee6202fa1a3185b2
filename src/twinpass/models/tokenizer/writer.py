"""Writing the tokenizer, the chat template and the end tokens that go with a saved model or adapter."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..checkpoint.names import (
    CHAT_TEMPLATE_FILE,
    GENERATION_CONFIG,
    PROCESSOR_TEMPLATE,
    TOKENIZER_CONFIG,
    WORLD_VOCABULARY,
)
from ..checkpoint.saving import ADAPTER, MODEL, finish_interrupted_save
from ..checkpoint.small_files import copy_for_transformers, read_json, read_optional_json, write_json
from ..families import Config
from . import has_tokenizer, is_mislabelled, stated_eos_token_ids, tokenizer_files
from .token_ids import check_token_ids

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextFiles:
    """What a saved model or adapter needs to read and to end a text. Make one with `choose`."""

    tokenizer: Any  # or None, to copy the files in `tokenizer_folders`
    tokenizer_folders: Sequence[Path]  # the files of a later one replace those of an earlier
    generation_config: dict[str, Any]  # not written if it is empty

    @classmethod
    def choose(
        cls, config: Config, origins: Sequence[Path], *, tokenizer: Any, eos_token_ids: Iterable[int] | None
    ) -> "TextFiles":
        """Check what the user gave, and take the rest from `origins`, the folders of a model and then its adapter."""
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise ValueError(f"tokenizer must be a tokenizer of transformers, not {type(tokenizer).__name__}")
        generation_config: dict[str, Any] = {}
        for origin in origins:
            if tokenizer is None and not origin.is_dir():
                logger.warning("%s is gone, so no tokenizer is copied from there; pass tokenizer= to save one", origin)
            generation_config |= read_optional_json(origin / GENERATION_CONFIG)

        if eos_token_ids is not None:
            listed = sorted(eos_token_ids) if isinstance(eos_token_ids, set | frozenset) else eos_token_ids
            end_ids = check_token_ids(listed, config.vocab_size, "eos_token_ids")
        elif tokenizer is not None:
            end_ids = stated_eos_token_ids(generation_config, config, tokenizer)
        else:
            end_ids = []
        if end_ids:
            # Once there is a generation config, transformers no longer takes these two from the model's.
            other_ids = {name: getattr(config, name, None) for name in ("bos_token_id", "pad_token_id")}
            stated_ids = {name: token_id for name, token_id in other_ids.items() if token_id is not None}
            generation_config = stated_ids | generation_config | {"eos_token_id": list(dict.fromkeys(end_ids))}
            generation_config.pop("_from_model_config", None)  # with it, the model's config would win

        last_whole = max((index for index, origin in enumerate(origins) if has_tokenizer(origin)), default=0)
        return cls(tokenizer, origins[last_whole:], generation_config)

    def write(self, folder: Path) -> None:
        """Write the files into a folder that has none of them."""
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
            _respell_for_transformers_4(folder / TOKENIZER_CONFIG)
        else:
            for origin in self.tokenizer_folders:
                copy_for_transformers(origin, tokenizer_files(origin), folder)
                _copy_processors_template(origin, folder)
            _correct_label(folder)
        if self.generation_config:
            write_json(folder / GENERATION_CONFIG, self.generation_config)


class SaveHistory:
    """The folders that one model has been saved into, by which a user's tokenizer is told from another model's."""

    def __init__(self) -> None:
        self._stamps: set[tuple[int, int]] = set()

    def record(self, folder: Path) -> None:
        """Note that the model, or its adapter, has just been saved into the folder."""
        self._stamps |= _config_stamps(folder)

    def keep_users_tokenizer(self, text_files: TextFiles, folder: Path) -> TextFiles:
        """Return the files to save, with the folder's tokenizer if the user has saved that there for this model.

        So it is if the folder holds no model yet. So it is too if it holds this one, which came with no tokenizer.
        """
        finish_interrupted_save(folder)
        is_tokenizer = any((folder / name).is_file() for name in (TOKENIZER_CONFIG, "tokenizer.json", WORLD_VOCABULARY))
        if not (has_tokenizer(folder) and is_tokenizer):  # a vocab.json alone could be anything
            return text_files
        is_vacant = not (MODEL.is_in(folder) or ADAPTER.is_in(folder))
        holds_this_model = bool(self._stamps & _config_stamps(folder))
        brings_tokenizer = any(map(has_tokenizer, text_files.tokenizer_folders))
        if is_vacant or (holds_this_model and not brings_tokenizer):
            return replace(text_files, tokenizer_folders=[folder])
        return text_files


def _config_stamps(folder: Path) -> set[tuple[int, int]]:
    """Return the inode and the time of the folder's config, which any later save changes."""
    stamps = set()
    for kind in (MODEL, ADAPTER):
        with suppress(FileNotFoundError):
            status = (folder / kind.config_name).stat()
            stamps.add((status.st_ino, status.st_mtime_ns))
    return stamps


def _copy_processors_template(origin: Path, folder: Path) -> None:
    """Give a copied tokenizer the chat template that a multimodal model has for its processor, if it has none."""
    if (folder / CHAT_TEMPLATE_FILE).is_file() or read_optional_json(folder / TOKENIZER_CONFIG).get("chat_template"):
        return
    template = read_optional_json(origin / PROCESSOR_TEMPLATE).get("chat_template")
    if isinstance(template, str):
        (folder / CHAT_TEMPLATE_FILE).write_text(template, "utf-8")


def _correct_label(folder: Path) -> None:
    """Name the class that reads a copied vocabulary rightly, so that transformers gives the ids that we did."""
    settings = read_optional_json(folder / TOKENIZER_CONFIG)
    if is_mislabelled(folder, settings.get("tokenizer_class")):
        write_json(folder / TOKENIZER_CONFIG, settings | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _respell_for_transformers_4(settings_file: Path) -> None:
    """Rewrite a tokenizer's settings with the older names, which transformers 4 needs and 5 still reads."""
    settings = read_json(settings_file)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(settings_file, settings)
