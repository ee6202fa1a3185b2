"""What a checkpoint has beside the text model that twinpass runs, kept so that a saved model comes back whole."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from .checkpoint.files import HEAD, list_tensors
from .checkpoint.names import (
    CHAT_TEMPLATE_FILE,
    MODEL_CONFIG,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    QUANTIZATION_CONFIG,
    TEXT_CONFIG,
)
from .checkpoint.small_files import copy_for_transformers, read_json, write_json
from .checkpoint.source import Source
from .config import find_wrapper_of
from .families import Config, family_of
from .families.common import MHC_SUFFIX
from .families.common.wrappers import WRAPPED_PREFIX
from .quantization.methods import file_format_of
from .quantization.reading import dequantize_tensors

_DECODER_PREFIX = "model."
_OLDER_WRAPPED_PREFIX = "language_model.model."  # in the published Gemma 3 and Mistral 3
_BLOCK_SCALES = "_scale_inv"  # follows the name of a weight in block FP8
# These follow the saved text model, since transformers and other tools read them from the wrapper's config.
_FOLLOWING_TEXT = ("dtype", "torch_dtype", "tie_word_embeddings", "transformers_version")


@dataclass(frozen=True)
class Remainder:
    """The rest of a model's checkpoint: a vision tower, layers that predict further tokens, a wrapper's config.

    The tensors are not held. They are read from `folder` when the model is saved.
    """

    folder: Path
    shapes: dict[str, list[int]]  # of the tensors that the model does not run, by their stored names
    wrapper_entries: dict[str, Any] | None  # the config of a multimodal checkpoint, less its text model's
    decoder_prefix: str = _DECODER_PREFIX  # how the saved names begin that in our model begin with "model."
    head_name: str = HEAD
    quantization_config: dict[str, Any] | None = None  # the checkpoint's, by which those tensors may be quantised too

    @classmethod
    def find(cls, source: Source, config: Config) -> "Remainder | None":
        """Describe the rest of a checkpoint that has been read, or return None if the model is all of it."""
        names = family_of(config).stored_names(config)
        if not names.unused:
            return None
        folder = source.fetch_weights()
        stored = list_tensors(folder)
        shapes = {tensor.key: list(tensor.shape) for tensor in stored if names.is_unused(tensor.key)}
        entries = read_json(source.config_file)
        describe = partial(cls, folder, shapes, quantization_config=getattr(config, QUANTIZATION_CONFIG, None))
        if find_wrapper_of(entries) is None:
            return describe(None) if shapes else None

        del entries[TEXT_CONFIG]
        if any(tensor.key.startswith(_OLDER_WRAPPED_PREFIX) for tensor in stored):
            return describe(entries, _OLDER_WRAPPED_PREFIX, f"language_model.{HEAD}")
        return describe(entries, WRAPPED_PREFIX)

    def check_numbering(self, config: Config) -> None:
        """Raise if the unused layers are numbered on from the model's last, and the model has another count by now."""
        names = family_of(config).stored_names(config)
        if misplaced := [key for key in self.shapes if not names.is_unused(key)]:
            raise ValueError(
                f"the model came with tensors that twinpass does not run, such as {misplaced[0]}, whose names do not "
                f"fit its {config.num_hidden_layers} layers; save with text_only=True"
            )

    def stored_name(self, name: str) -> str:
        """Return the name under which one of the model's weights is saved."""
        return self.head_name if name == HEAD else self.decoder_prefix + name.removeprefix(_DECODER_PREFIX)

    def spellings(self, module: str) -> list[str]:
        """Return the names that transformers and vLLM have for a module of the text model, given its stored name."""
        if self.wrapper_entries is None:
            return [module]
        if module == self.head_name.removesuffix(".weight"):
            return ["lm_head", "language_model.lm_head"]
        return [prefix + module.removeprefix(self.decoder_prefix) for prefix in (WRAPPED_PREFIX, _OLDER_WRAPPED_PREFIX)]

    def unused_tensors(self, dtype: torch.dtype, *, keep_quantized: bool = False) -> dict[str, Tensor]:
        """Return the tensors that the model does not run, by the names under which they are saved.

        Those that are quantised become floats of `dtype`, unless `keep_quantized` says that the format stays.
        """
        tensors = self._read_tensors()
        if not keep_quantized and (file_format := file_format_of(self.quantization_config)) is not None:
            tensors = dequantize_tensors(tensors, file_format, dtype)
        return {_outside_text_model(key): tensor for key, tensor in tensors.items()}

    def float_layers(self, *, keep_quantized: bool) -> list[str]:
        """Return the modules among `unused_tensors` that hold a matrix of floats."""
        matrices = [key for key, shape in self.shapes.items() if key.endswith(".weight") and len(shape) == 2]
        if keep_quantized:
            matrices = [key for key in matrices if key + _BLOCK_SCALES not in self.shapes]
        return [_outside_text_model(key).removesuffix(".weight") for key in matrices]

    def float_parts(self, config: Config, *, keep_quantized: bool) -> list[str]:
        """Return the outermost modules that the model does not run, but for those that are saved quantised."""
        names = family_of(config).stored_names(config)
        scales = [names.in_model(key) for key in self.shapes if keep_quantized and key.endswith(_BLOCK_SCALES)]
        prefixes = [prefix for prefix in names.unused if not any(prefix in key for key in scales)]
        return [prefix.removesuffix(".") for prefix in prefixes]

    def wrap(self, folder: Path, *, has_new_end_tokens: bool) -> None:
        """Make the text model's files in a folder into the multimodal model's: wrap the config, add the processor."""
        if self.wrapper_entries is None:
            return
        text_entries = read_json(folder / MODEL_CONFIG)
        following = list(_FOLLOWING_TEXT)
        if has_new_end_tokens or self.wrapper_entries.get("eos_token_id") is not None:  # which wins in loading
            following.append("eos_token_id")
        entries = self.wrapper_entries | {name: text_entries[name] for name in following if name in text_entries}
        if text_entries["model_type"].endswith(MHC_SUFFIX):
            entries |= {
                "model_type": entries["model_type"].removesuffix(MHC_SUFFIX) + MHC_SUFFIX,
                "architectures": None,
            }
        text_entries.pop("transformers_version", None)
        entries.pop(QUANTIZATION_CONFIG, None)  # the source's, which may no longer be true
        if QUANTIZATION_CONFIG in text_entries:
            entries[QUANTIZATION_CONFIG] = text_entries.pop(QUANTIZATION_CONFIG)
        write_json(folder / MODEL_CONFIG, entries | {TEXT_CONFIG: text_entries})

        copy_for_transformers(self.folder, PROCESSOR_FILES, folder)
        if not (folder / CHAT_TEMPLATE_FILE).is_file():  # the processor's older file would hide that template
            copy_for_transformers(self.folder, [PROCESSOR_TEMPLATE], folder)

    def _read_tensors(self) -> dict[str, Tensor]:
        """Map the unused tensors from the source's files, which a save into that folder may have sharded anew."""
        if not self.shapes:
            return {}
        try:
            found = [
                tensor for tensor in list_tensors(self.folder) if self.shapes.get(tensor.key) == list(tensor.shape)
            ]
        except FileNotFoundError:
            found = []
        if missing := sorted(self.shapes.keys() - {tensor.key for tensor in found}):
            raise FileNotFoundError(
                f"the model came with {len(missing)} tensors that twinpass does not run, such as {missing[0]}, and "
                f"they are no longer in {self.folder}; put its files back, or save with text_only=True"
            )
        tensors: dict[str, Tensor] = {}
        for file in dict.fromkeys(tensor.file for tensor in found):
            with safe_open(file, "pt") as shard:
                tensors |= {tensor.key: shard.get_tensor(tensor.key) for tensor in found if tensor.file == file}
        return tensors


def _outside_text_model(key: str) -> str:
    """Return an unused tensor's right name. transformers 5.4 and 5.5 saved Qwen3.5's vision tower in its text model."""
    return _DECODER_PREFIX + key.removeprefix(WRAPPED_PREFIX) if key.startswith(WRAPPED_PREFIX) else key
