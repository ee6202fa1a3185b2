"""What transformers' `Trainer`, TRL and PEFT call on a causal language model, whether or not it has an adapter."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...layers.moe import Router, load_balancing_loss
from ...ops.logprobs.reference import IGNORED_LABEL
from ...ops.quantized.weight import all_weights
from ..batches import check_range
from ..causal_lm import CausalLM
from .calling_trainer import CallingTrainer, find_calling_trainer
from .class_change import GENERATE, combine_classes
from .padded import PaddedPass, run_padded
from .text_files import fold_special_tokens_map, read_generation_entries, write_generation_changes

logger = logging.getLogger(__name__)


class Backbone:
    """The `base_model`: a model without its head, which TRL calls so as to form the logits in pieces itself."""

    def __init__(self, model: "TransformersConventions") -> None:
        self.model = model  # `Trainer` finds the model inside a `PeftModel` as `base_model.model`

    def __call__(self, input_ids: Any = None, attention_mask: Any = None, **arguments: Any) -> MoeModelOutputWithPast:
        """Map `[B, T]` ids to `.last_hidden_state [B, T, hidden]`, which is zero for masked tokens."""
        arguments.pop("return_dict", None)
        decoded = run_padded(self.model, input_ids, attention_mask=attention_mask, **arguments)
        fields: dict[str, Any] = {
            "last_hidden_state": decoded.padded(decoded.hidden),
            "router_logits": decoded.router_logits() or None,
        }
        return MoeModelOutputWithPast(**fields)


class TransformersConventions(CausalLM):
    """A `CausalLM` that can also take and return what transformers' models do. `class_change` makes a model one.

    Until a trainer or PEFT has taken the model, each call that a plain `CausalLM` accepts does just what it does there.
    """

    plain_class = CausalLM
    loss_type = "ForCausalLM"  # by which `Trainer` knows not to count each row's first label
    main_input_name = "input_ids"
    input_modalities = "text"
    model_tags: Any = None
    _is_taken = False  # by a trainer or by PEFT
    _has_warned_of_labels = False

    def after_class_change(self) -> None:
        """Set what `__init__` would. This runs again when an adapter is added or merged."""
        # TRL loads the tokenizer and DPO's reference from here. A hub id would not say which commit.
        self.config._name_or_path = str(self.folder if self.commit else self.name_or_path or "")
        self._check_if_taken()

    @property
    def accepts_loss_kwargs(self) -> bool:
        """Whether `forward` takes `num_items_in_batch`. Every trainer asks as it is made, and is noticed here."""
        if (calling := find_calling_trainer(self)) is not None:
            self._prepare_for_trainer(calling)
            self._is_taken = True
        return True

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The settings for generation. Saving writes any changes to them."""
        return copy.deepcopy(self._loaded_generation_config)

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        output_router_logits: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logits_to_keep: int | Tensor = 0,
        skip_logits: bool | None = None,
        return_dict: bool | None = None,
        **arguments: Any,
    ) -> Any:
        """Map `[B, T]` ids to `.logits [B, T, V]`, and with labels to `.loss`, as transformers' models do.

        The loss is the sum over the labels divided by `num_items_in_batch`, or by their number. It never needs all the
        logits at once, so with labels those come only in eval mode without gradients, or if `skip_logits` is False.

        Before a trainer or PEFT has taken the model, a call with none of transformers' own arguments is `CausalLM`'s.
        """
        has_options = any(option is not None for option in (num_items_in_batch, skip_logits, return_dict))
        keeps_all_logits = isinstance(logits_to_keep, int) and logits_to_keep == 0
        if not (self._is_taken or arguments or has_options) and keeps_all_logits:
            return super().forward(
                input_ids, attention_mask, labels, position_ids=position_ids, output_router_logits=output_router_logits
            )

        # `Trainer` would expect this in every batch if the signature named it.
        next_labels = arguments.pop("shift_labels", None)
        if next_labels is None and labels is not None:
            next_labels = F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
        decoded = run_padded(
            self,
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            output_router_logits=output_router_logits,
            **arguments,
        )
        if skip_logits is None:
            skip_logits = next_labels is not None and (self.training or torch.is_grad_enabled())

        fields: dict[str, Any] = {}
        if next_labels is not None:
            fields["loss"] = self._scaled_loss(decoded, next_labels.to(self.device), num_items_in_batch)
        if not skip_logits:
            columns = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            hidden = decoded.padded(decoded.hidden)[:, columns]
            fields["logits"] = self.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        if decoded.routings:
            sigmoid = any(module.sigmoid for module in self.modules() if isinstance(module, Router))
            fields["aux_loss"] = load_balancing_loss(decoded.routings, sigmoid=sigmoid)
            fields["router_logits"] = decoded.router_logits()
            if next_labels is not None:
                fields["loss"] = fields["loss"] + self.config.router_aux_loss_coef * fields["aux_loss"]
        output = MoeCausalLMOutputWithPast(**fields)
        return output.to_tuple() if return_dict is False else output

    @property
    def base_model(self) -> Backbone:
        """The model without its head."""
        return Backbone(self)

    @property
    def vocab_size(self) -> int:
        """The number of rows of the embedding."""
        return self.config.vocab_size

    def get_input_embeddings(self) -> nn.Module:
        """Return the embedding."""
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        """Return the LM head."""
        return self.lm_head

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Count the weights, and quantised ones by their elements."""
        embedding = self.model.embed_tokens.weight if exclude_embeddings else None
        weights = [weight for weight in all_weights(self) if weight is not embedding]
        return sum(weight.numel() for weight in weights if weight.requires_grad or not only_trainable)

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """Return the bytes of the weights, quantised ones too, and with `return_buffers` of the other buffers."""
        tensors = [*self.parameters(), *self.buffers()] if return_buffers else all_weights(self)
        return sum(tensor.nbytes for tensor in tensors)

    def add_model_tags(self, tags: str | Sequence[str]) -> None:
        """Add tags for the model's card on the hub."""
        new_tags = [tags] if isinstance(tags, str) else tags
        self.model_tags = list(dict.fromkeys([*(self.model_tags or ()), *new_tags]))

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since a tied head is the embedding's own parameter, and loading copies into that."""

    def enable_input_require_grads(self) -> None:
        """Do nothing, since our checkpointing gives an adapter its gradients behind a frozen embedding."""

    def disable_input_require_grads(self) -> None:
        """Do nothing, as `enable_input_require_grads` does."""

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        every_n_layers: int = 1,
        *,
        offload: bool | None = None,
        recompute_attention: bool | None = None,
    ) -> None:
        """Turn our activation checkpointing on. The options of torch's, in the first argument, do not apply to it.

        Trainers turn it off and on as they go, so under one, the last two options stay as they were unless given.
        """
        if every_n_layers != 1:
            raise ValueError(f"twinpass checkpoints every layer or none, so every_n_layers cannot be {every_n_layers}")
        if self._check_if_taken():
            offload = self.model.offload_inputs if offload is None else offload
            recompute_attention = self.model.recompute_attention if recompute_attention is None else recompute_attention
        super().gradient_checkpointing_enable(offload=offload, recompute_attention=bool(recompute_attention))

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: dict[str, Any] | None = None, every_n_layers: int = 1, **options: Any
    ) -> None:
        """Call `gradient_checkpointing_enable`, which has this name from transformers 5.23."""
        self.gradient_checkpointing_enable(activation_checkpointing_kwargs, every_n_layers, **options)

    def activation_checkpointing_disable(self) -> None:
        """Call `gradient_checkpointing_disable`."""
        self.gradient_checkpointing_disable()

    @property
    def is_gradient_checkpointing(self) -> bool:
        """Whether the backward pass computes each layer again."""
        return self.model.recompute

    is_activation_checkpointing = is_gradient_checkpointing

    @classmethod
    def can_generate(cls) -> bool:
        """Return False, since sampling is the engine's job."""
        return False

    prepare_inputs_for_generation = GENERATE.refuse  # PEFT takes hold of this as it wraps a model

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle and copy the model by the parts of its class, since a user's combined class cannot be imported."""
        return _new_model, (self.plain_class, self._find_trainer_class), self.__getstate__()

    @cached_property
    def _loaded_generation_config(self) -> GenerationConfig:
        origins = [origin for origin in (self.folder, self.adapter_folder) if origin is not None]
        return GenerationConfig.from_dict(read_generation_entries(self.config, origins))

    def _check_if_taken(self) -> bool:
        """Return whether a trainer or PEFT has taken the model. A trainer's `model_init` gives it one unnoticed."""
        if not self._is_taken and find_calling_trainer(self) is not None:
            self._is_taken = True
        return self._is_taken

    def _prepare_for_trainer(self, calling: CallingTrainer) -> None:
        """Do what a trainer that is being made needs, or raise if it would train wrongly."""
        raise NotImplementedError

    def _get_name(self) -> str:
        """Give a trainer the name of transformers' class, without which label smoothing would not shift the labels."""
        if not self._is_taken:
            return self.plain_class.__name__
        return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.config.model_type, "LlamaForCausalLM")

    def _replicate_for_data_parallel(self) -> nn.Module:
        """Refuse `nn.DataParallel` to a trainer, which chooses it if one process sees several GPUs."""
        if self._is_taken:
            raise ValueError(
                "nn.DataParallel is not supported; start with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        return super()._replicate_for_data_parallel()

    def _scaled_loss(self, decoded: PaddedPass, next_labels: Tensor, num_items: Tensor | int | None) -> Tensor:
        """Return the cross-entropy of each token's next label `[B, T]`, summed and divided by `num_items`."""
        if next_labels.shape != decoded.is_kept.shape:
            raise ValueError(f"labels must have shape {list(decoded.is_kept.shape)}, not {list(next_labels.shape)}")
        if not self._has_warned_of_labels and (next_labels[~decoded.is_kept] != IGNORED_LABEL).any():
            self._has_warned_of_labels = True
            logger.warning(
                "Some labels follow a masked token, as a row's first does under left padding. They get no loss, where "
                "transformers would predict them from the padding. Set them to -100."
            )
        kept_labels = next_labels[decoded.is_kept]
        rows = (kept_labels != IGNORED_LABEL).nonzero()[:, 0]
        if len(rows) == 0:  # A micro-batch may be all prompt, and DDP still waits for every weight's gradient.
            return self.logits(decoded.hidden[:1]).float().sum() * 0
        targets = kept_labels[rows]
        check_range("labels", targets, self.config.vocab_size)
        mean = self._loss(decoded.hidden.index_select(0, rows), targets)
        return mean if num_items is None else mean * len(rows) / torch.as_tensor(num_items).to(mean.device)

    def _finish_saving(self, folder: Path, files: Sequence[Path], has_end_tokens: bool) -> list[Path]:
        """Add what a trainer or the user has changed in `generation_config` to a save, and return all its files."""
        loaded: dict[str, Any] = {}
        current: dict[str, Any] = {}
        if isinstance(vars(self).get("generation_config"), GenerationConfig):
            loaded = self._loaded_generation_config.to_diff_dict()
            current = self.generation_config.to_diff_dict()
        changes = {name: current.get(name) for name in loaded | current if current.get(name) != loaded.get(name)}
        if has_end_tokens:  # those that were given to this save win
            changes.pop("eos_token_id", None)
        if changes:
            files = [*files, write_generation_changes(folder, loaded, changes)]
        if self._check_if_taken():
            fold_special_tokens_map(folder)
        return [file for file in dict.fromkeys(files) if file.exists()]


def _new_model(plain_class: type, find_trainer_class: Callable[[], type]) -> Any:
    """Return an empty model, for `pickle` or `copy` to fill."""
    return object.__new__(combine_classes(plain_class, find_trainer_class()))
