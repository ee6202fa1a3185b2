"""The model that a run trains, and its tokenizer."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import lora
from ..models import CausalLM
from ..models.config import context_length
from ..models.load import ModelLoader
from ..models.tokenizer import load_tokenizer, named_tokenizer
from .encoding import byte_tokenizer
from .settings import Settings

CONFIGS = {file.stem: file for file in sorted(Path(__file__).with_name("configs").glob("*.json"))}
SEQ_LEN = 512


class Subject(NamedTuple):
    loader: ModelLoader
    tokenizer: Any
    owns_tokenizer: bool  # its files came with the model
    seq_len: int

    @classmethod
    def read(cls, settings: Settings, device: torch.device) -> "Subject":
        """Reads no weight. A config file stands for a new model."""
        path = Path(settings.model).expanduser()
        shipped = None if path.exists() else CONFIGS.get(str(settings.model))
        is_new = shipped is not None or (path.is_file() and path.suffix == ".json")
        if is_new and settings.adapts:
            raise ValueError(
                f"{settings.model} is a config, whose weights would be random; LoRA needs a model's folder"
            )
        dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if device.type == "cuda" else "float32"
        given = shipped or settings.model, dtype, device, settings.backend, False, "dummy" if is_new else "auto"
        loader = replace(ModelLoader.read(*given, dict(settings.config_overrides)), seed=settings.seed)
        if loader.dtype == torch.float16:
            raise ValueError("training takes bfloat16 or float32; in float16 small gradients would vanish")
        config, named = loader.config, settings.tokenizer
        own = load_tokenizer(loader.source.folder, config) if named is None else None
        if own is None and named is None and not is_new:
            raise FileNotFoundError(f"{settings.model} has no tokenizer; name one with --tokenizer")
        tokenizer = own if own is not None else byte_tokenizer() if named is None else named_tokenizer(named, config)
        needed = max(tokenizer.get_vocab().values()) + 1
        if shipped is not None and "vocab_size" not in settings.config_overrides:
            config.vocab_size = -(-needed // 64) * 64
        if needed > config.vocab_size:
            raise ValueError(f"the tokenizer has {needed} ids and the model {config.vocab_size}; name one that fits")
        if is_new and own is None:
            config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        if (seq_len := settings.seq_len or min(SEQ_LEN, context_length(config))) > context_length(config):
            raise ValueError(f"seq_len={seq_len} exceeds the model's context of {context_length(config)}; lower it")
        return cls(loader, tokenizer, own is not None, seq_len)

    def build(self, settings: Settings) -> CausalLM:
        model = self.loader.build()
        model.folder = model.folder if self.owns_tokenizer else None
        if settings.adapter is not None:
            lora.load(model, settings.adapter)
        elif settings.lora_rank:
            alpha = 2 * settings.lora_rank if settings.lora_alpha is None else settings.lora_alpha
            lora.add(model, settings.lora_rank, alpha, settings.lora_targets or None, dropout=settings.lora_dropout)
        if settings.checkpoint_activations:
            model.gradient_checkpointing_enable()
        return model
