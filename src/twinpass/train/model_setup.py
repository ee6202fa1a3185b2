"""Choosing, checking and building the model that a run trains, and its tokenizer."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import lora
from ..chat import set_chat_template, turn_end_token_ids
from ..layers import Attention, Linear
from ..layers.gated_delta import GatedDeltaNet
from ..layers.lora import LoRAWeights
from ..lora.reader import find_folder
from ..models import CausalLM
from ..models.checkpoint.names import MODEL_CONFIG
from ..models.config import context_length, context_remedy
from ..models.load import ModelLoader
from ..models.tokenizer import eos_token_ids, load_tokenizer, named_tokenizer
from .checkpoint import STATE_FILE
from .data import TrainingData, open_training_data
from .data.encoding import byte_tokenizer
from .data.preferences import PreferenceData
from .settings import Settings

logger = logging.getLogger(__name__)

# The configs that come with twinpass, by the names that `model` takes.
CONFIGS = {file.stem: file for file in sorted(Path(__file__).with_name("configs").glob("*.json"))}
_DEFAULT_SEQ_LEN = 512
_DEFAULT_PAIR_SEQ_LEN = 1024  # as in TRL
_VOCAB_MULTIPLE = 64  # to which a shipped config's vocabulary is padded
# The head's rows of tokens that pretraining never saw all move alike. They end within this share of their length of
# each other: the row of <|im_end|> is 1.4% from its neighbour in SmolLM2-135M, and 14% in its instruct model.
_UNTRAINED_ROW_DISTANCE = 0.05


class ModelSetup(NamedTuple):
    """All that is settled about a run's model before any weight is read."""

    loader: ModelLoader
    tokenizer: Any
    tokenizer_is_bundled: bool  # its files came with the model
    seq_len: int
    adapter_folder: Path | None = None  # of the saved adapter that is trained further

    @classmethod
    def from_settings(cls, settings: Settings, device: torch.device) -> "ModelSetup":
        """Read the config and the tokenizer, and check that they suit each other and the settings.

        A config file, or the name of a shipped config, stands for a new model with random weights.
        """
        path = Path(settings.model).expanduser()
        if (path / STATE_FILE).is_file() and not (path / MODEL_CONFIG).exists():
            raise ValueError(f"{path} is a checkpoint; pass --resume to go on with its run, or use `twinpass export`")
        shipped_config = None if path.exists() else CONFIGS.get(str(settings.model))
        is_new = shipped_config is not None or (path.is_file() and path.suffix == ".json")
        if is_new and settings.adapts:
            raise ValueError(
                f"{settings.model} is a config, whose weights would be random; LoRA needs a model's folder"
            )

        dtype = settings.dtype
        if dtype == "auto":
            dtype = "bfloat16" if device.type == "cuda" else "float32"
        loader = ModelLoader.read(
            shipped_config or settings.model,
            dtype=dtype,
            device=device,
            backend=settings.backend,
            exact=settings.exact,
            load_format="dummy" if is_new else "auto",
            overrides=dict(settings.config_overrides),
            revision=settings.revision,
            quantization=settings.quantization,
        )
        if loader.is_checkpoint_quantized and not settings.adapts:
            raise ValueError(
                f"{settings.model} has quantised weights, which are frozen; give a lora_rank to train an adapter on "
                "them, or tune a float checkpoint, such as load_model(...).dequantize().save_pretrained(...) writes"
            )
        loader = replace(loader, seed=settings.seed)
        if loader.dtype == torch.float16:
            raise ValueError("training takes bfloat16 or float32; in float16 small gradients would vanish")

        config = loader.config
        adapter_folder = None if settings.adapter is None else find_folder(settings.adapter)
        tokenizer, tokenizer_is_bundled = _choose_tokenizer(settings, loader, adapter_folder)
        if settings.chat_template is not None:
            set_chat_template(tokenizer, settings.chat_template)
        num_token_ids = max(tokenizer.get_vocab().values()) + 1
        if shipped_config is not None and "vocab_size" not in settings.config_overrides:
            config.vocab_size = math.ceil(num_token_ids / _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE
        if not _fits_vocabulary(tokenizer, config.vocab_size):
            raise ValueError(
                f"the tokenizer has {num_token_ids} ids and the model {config.vocab_size}; name one that fits"
            )
        if is_new and not tokenizer_is_bundled:
            config.bos_token_id = tokenizer.bos_token_id
            config.eos_token_id = tokenizer.eos_token_id

        max_seq_len = context_length(config)
        default_seq_len = _DEFAULT_PAIR_SEQ_LEN if settings.objective == "dpo" else _DEFAULT_SEQ_LEN
        seq_len = settings.seq_len or min(default_seq_len, max_seq_len)
        if seq_len > max_seq_len:
            raise ValueError(
                f"seq_len={seq_len} exceeds the model's context of {max_seq_len}; lower it, or {context_remedy(config)}"
            )
        return cls(loader, tokenizer, tokenizer_is_bundled, seq_len, adapter_folder)

    @property
    def is_pretraining(self) -> bool:
        """Whether the model starts from random weights."""
        return self.loader.dummy

    def open_data(self, settings: Settings, *, run_format: int) -> TrainingData[Any]:
        """Read the data that the settings name, and check it against this tokenizer and this model."""
        vocab_size = self.loader.config.vocab_size
        if settings.objective == "dpo":
            return PreferenceData(settings, self.tokenizer, self.seq_len, run_format, vocab_size)
        return open_training_data(settings, self.tokenizer, self.seq_len, run_format=run_format, vocab_size=vocab_size)

    def end_token_ids(self, has_conversations: bool) -> list[int]:
        """Return the tokens at which the trained model must stop: those that it had, and what ends a learnt turn."""
        token_ids = eos_token_ids(self.loader.source.folder, self.loader.config, self.tokenizer)
        if self.adapter_folder is not None:
            token_ids |= eos_token_ids(self.adapter_folder, self.loader.config, self.tokenizer)
        turn_ends = turn_end_token_ids(self.tokenizer) if has_conversations else []
        return list(dict.fromkeys([*turn_ends, *sorted(token_ids)]))

    def build_model(self, settings: Settings) -> CausalLM:
        """Read or draw the weights, and add the adapter and the activation checkpointing that the settings ask for."""
        model = self.loader.build()
        if not self.tokenizer_is_bundled:
            model.folder = None  # or saving would copy the files of another tokenizer from there
        if self.adapter_folder is not None:
            lora.load(model, self.adapter_folder)
        elif settings.lora_rank:
            _add_adapter(model, settings)
        if settings.checkpoint_activations:
            model.gradient_checkpointing_enable(recompute_attention=settings.recompute_attention)
        return model

    def check_new_adapter(self, settings: Settings) -> None:
        """Raise if the adapter that the settings describe does not fit the model. No weight is read."""
        if self.adapter_folder is None and settings.lora_rank:
            _add_adapter(self.loader.skeleton(), settings)

    def warn_of_untrained_turn_ends(self, model: CausalLM) -> None:
        """Warn if the LM head, which an adapter leaves as it is, cannot tell a turn's end from some other token."""
        head = model.lm_head.weight.detach()
        for token_id in turn_end_token_ids(self.tokenizer):
            row = head[token_id]
            distances = torch.cat([(rows - row).norm(dim=1) for rows in head.split(4096)])
            distances[token_id] = math.inf
            if distances.min() <= _UNTRAINED_ROW_DISTANCE * row.norm():
                logger.warning(
                    "Turns end with %s, which seems never to have been trained in this model. An adapter does not "
                    "change the LM head, so sampled answers may not stop. Start from the instruct model, tune all "
                    "weights, or give a --chat-template that ends turns with the model's own end token.",
                    self.tokenizer.decode([token_id]),
                )


def _fits_vocabulary(tokenizer: Any, vocab_size: int) -> bool:
    """Return whether the model has every token that a text can need.

    It may lack an added token, as Gemma 3 1B lacks that of images. A record that spells one out is refused.
    """
    needed_ids = set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys()
    needed_ids |= {tokenizer.bos_token_id, tokenizer.eos_token_id} - {None}
    return all(token_id < vocab_size for token_id in needed_ids)


def _add_adapter(model: CausalLM, settings: Settings) -> None:
    alpha = 2 * settings.lora_rank if settings.lora_alpha is None else settings.lora_alpha
    lora.add(
        model,
        rank=settings.lora_rank,
        alpha=alpha,
        targets=settings.lora_targets or None,
        dropout=settings.lora_dropout,
        expert_rank=settings.lora_expert_rank,
    )
    if settings.lora_targets:
        _warn_of_missed_mixers(model)


def _warn_of_missed_mixers(model: CausalLM) -> None:
    """Warn if the targets reach a hybrid's attention and none of its recurrent layers, as a recipe for Llama does."""
    recurrent = [module for module in model.modules() if isinstance(module, GatedDeltaNet)]
    attention = [module for module in model.modules() if isinstance(module, Attention)]
    if recurrent and any(map(_has_adapter, attention)) and not any(map(_has_adapter, recurrent)):
        projections = [name for name, module in recurrent[0].named_children() if isinstance(module, Linear)]
        logger.warning(
            "The LoRA targets reach attention, which only %d of %d layers have. To adapt the others' Gated DeltaNet "
            "too, add %s, or give no targets.",
            len(attention),
            len(attention) + len(recurrent),
            ", ".join(projections),
        )


def _has_adapter(sublayer: nn.Module) -> bool:
    return any(isinstance(module, LoRAWeights) for module in sublayer.modules())


def _choose_tokenizer(settings: Settings, loader: ModelLoader, adapter_folder: Path | None) -> tuple[Any, bool]:
    """Return the tokenizer, and whether it came with the model.

    The one that the settings name comes first, then that of a saved adapter, and then the model's. A new model with
    none gets the byte tokenizer.
    """
    if settings.tokenizer is not None:
        return named_tokenizer(loader.source.pin(settings.tokenizer), loader.config), False
    if adapter_folder is not None and (adapters := load_tokenizer(adapter_folder, loader.config)) is not None:
        return adapters, False
    bundled = load_tokenizer(loader.source.folder, loader.config)
    if bundled is not None:
        return bundled, True
    if not loader.dummy:
        raise FileNotFoundError(f"{settings.model} has no tokenizer; name one with --tokenizer")
    return byte_tokenizer(), False
