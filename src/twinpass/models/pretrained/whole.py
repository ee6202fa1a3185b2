"""The class that a model without an adapter of ours has in a trainer, or under PEFT."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...layers.quantized import quantized_weights
from ..checkpoint.files import EMBEDDING, HEAD
from ..families import family_of
from .calling_trainer import CallingTrainer
from .conventions import TransformersConventions
from .inherited import hide_inherited
from .reference import check_same_as_folder


class PretrainedCausalLM(TransformersConventions, PreTrainedModel):
    """A `CausalLM` that is also a `PreTrainedModel`, which `Trainer` saves as a whole model."""

    def after_class_change(self) -> None:
        """Set what `__init__` would, and name a tied head as transformers does."""
        super().after_class_change()
        is_tied = self.lm_head.weight is self.model.embed_tokens.weight
        self._tied_weights_keys = {HEAD: EMBEDDING} if is_tied else {}
        self.all_tied_weights_keys = dict(self._tied_weights_keys)
        self._keys_to_ignore_on_save = list(self._tied_weights_keys)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute. PEFT sets `peft_config` once its layers are in place, which is when they can be checked."""
        super().__setattr__(name, value)
        if name == "peft_config" and isinstance(value, Mapping):
            from .peft_layers import correct_moe_layers

            self._is_taken = True
            for peft_config in value.values():
                correct_moe_layers(self, peft_config)

    @property
    def is_quantized(self) -> bool:
        """Whether the model has quantised weights and no adapter of PEFT's, for which `Trainer` refuses it."""
        return "peft_config" not in vars(self) and bool(quantized_weights(self))

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        is_main_process: bool = True,
        **options: Any,
    ) -> list[Path]:
        """Save as `CausalLM` does, with any changes to `generation_config`."""
        options.pop("safe_serialization", None)  # as in transformers 5, the files are always safetensors
        if self._has_peft_layers():
            raise ValueError("the model has PEFT's layers; save the PeftModel, or call its merge_and_unload first")
        if not is_main_process:
            return []
        files = super().save_pretrained(folder, **options)
        has_end_tokens = options.get("eos_token_ids") is not None
        return self._finish_saving(Path(folder).expanduser(), files, has_end_tokens)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load weights under the model's own names, or for a trainer, under those that `save_pretrained` gives them.

        `Trainer` resumes by passing a file's tensors with `strict=False`, and only warns of those that found no place.
        So this raises if some do not while weights are missing, rather than let training go on from the wrong ones.
        """
        if not self._check_if_taken():
            return super().load_state_dict(state_dict, strict, assign)
        weights = self.state_dict()
        renamed = self._under_own_names(state_dict, weights)
        unknown = [name for name in renamed if name not in weights]
        missing = [name for name in weights if name not in renamed and name not in self._tied_weights_keys]
        if unknown and missing and not strict:
            raise ValueError(
                f"the checkpoint has {unknown[0]}, which this model lacks, and no {missing[0]}; "
                "to start from weights in another layout, give their folder to load_model"
            )
        return super().load_state_dict(renamed, strict, assign)

    @torch.no_grad()
    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Change the size of the vocabulary, and return the embedding.

        A new row of the embedding or the head is the mean of the old ones, or without `mean_resizing` is random.
        """
        embedding = self.model.embed_tokens
        if not isinstance(self.lm_head.weight, Tensor):
            raise ValueError("a quantised LM head cannot be resized; call model.dequantize() first")
        vocab_size = self.config.vocab_size if new_num_tokens is None else new_num_tokens
        vocab_size += -vocab_size % (pad_to_multiple_of or 1)
        resized = {}
        for weight in dict.fromkeys([embedding.weight, self.lm_head.weight]):
            new_rows = weight.new_empty(max(vocab_size - len(weight), 0), weight.shape[1])
            if mean_resizing:
                new_rows.copy_(weight.mean(0))
            else:
                new_rows.normal_(std=getattr(self.config, "initializer_range", 0.02))
            resized[weight] = nn.Parameter(torch.cat([weight[:vocab_size], new_rows]), weight.requires_grad)
        self.lm_head.weight = resized[self.lm_head.weight]
        embedding.weight = resized[embedding.weight]
        if embedding.padding_idx is not None and embedding.padding_idx >= vocab_size:
            embedding.padding_idx = None
        embedding.num_embeddings = self.lm_head.out_features = self.config.vocab_size = vocab_size
        return embedding

    def add_adapter(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, since `Trainer` would save a model that has an adapter of this kind as a whole one."""
        raise NotImplementedError("call twinpass.lora.add or lora.load, or wrap the model with PEFT's get_peft_model")

    load_adapter = add_adapter

    def _has_peft_layers(self) -> bool:
        return any(hasattr(module, "base_layer") for module in self.modules())

    def _prepare_for_trainer(self, calling: CallingTrainer) -> None:
        """Raise if TRL is about to load a reference that is not this model."""
        uses_own_weights = "peft_config" in vars(self) or getattr(
            calling.trainer.args, "precompute_ref_log_probs", False
        )
        if calling.makes_reference and not uses_own_weights:
            check_same_as_folder(self, type(calling.trainer).__name__)

    def _under_own_names(self, tensors: Mapping[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
        """Rename and reshape saved tensors as the model's `weights` are, and leave out those that it does not run."""
        family = family_of(self.config)
        stored_names = family.stored_names(self.config)
        own_names = dict(zip(family.saved_tensors(weights), weights, strict=True))
        renamed = {}
        for key, tensor in tensors.items():
            if key in weights:
                renamed[key] = tensor
            elif (name := own_names.get(stored_names.without_wrapper(key))) is not None:
                renamed[name] = tensor.flatten() if weights[name].ndim == 1 else tensor
            elif not stored_names.is_unused(key):
                renamed[key] = tensor
        return renamed


hide_inherited(
    PretrainedCausalLM,
    working=(
        "dummy_inputs",
        "get_parameter_or_buffer",
        "is_custom_code",
        "is_remote_code",
        "loss_function",
        "push_to_hub",
    ),
)
