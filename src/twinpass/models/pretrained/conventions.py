"""What transformers' `Trainer`, TRL and PEFT call on a causal language model, whether or not it has an adapter."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...layers.moe import MoE, Router, load_balancing_loss
from ...ops.logprobs.reference import IGNORED_LABEL
from ...ops.quantized.weight import all_weights
from ..batches import check_range
from ..causal_lm import CausalLM
from .adoption import NO_GENERATE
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
        decoded = run_padded(self.model, self.model.moe_layers, input_ids, attention_mask=attention_mask, **arguments)
        fields: dict[str, Any] = {
            "last_hidden_state": decoded.padded(decoded.hidden),
            "router_logits": decoded.router_logits() or None,
        }
        return MoeModelOutputWithPast(**fields)


class TransformersConventions(CausalLM):
    """A `CausalLM` that takes and returns what transformers' models do. A model becomes one by `adoption`."""

    unadopted_class = CausalLM
    accepts_loss_kwargs = True  # `forward` takes `num_items_in_batch`
    loss_type = "ForCausalLM"  # by which `Trainer` knows not to count each row's first label
    main_input_name = "input_ids"
    input_modalities = "text"
    model_tags: Any = None

    def on_adoption(self) -> None:
        """Set what `__init__` would. This runs again when an adapter is added or merged."""
        # TRL loads the tokenizer and DPO's reference from here. A hub id would not say which commit.
        self.config._name_or_path = str(self.folder if self.commit else self.name_or_path or "")
        self.moe_layers = [module for module in self.modules() if isinstance(module, MoE)]
        self._has_warned_of_labels = False
        if "generation_config" not in vars(self):
            origins = [origin for origin in (self.folder, self.adapter_folder) if origin is not None]
            self.generation_config = GenerationConfig.from_dict(read_generation_entries(self.config, origins))
            self._loaded_generation_entries = self.generation_config.to_diff_dict()

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logits_to_keep: int | Tensor = 0,
        skip_logits: bool | None = None,
        return_dict: bool | None = None,
        **arguments: Any,
    ) -> Any:
        """Map `[B, T]` ids to `.logits [B, T, V]`, and with labels to `.loss`, as transformers' models do.

        The loss is the sum over the labels divided by `num_items_in_batch`, or by their number. It never needs all the
        logits at once, so with labels those come only in eval mode without gradients, or if `skip_logits` is False.
        """
        # `Trainer` would expect this in every batch if the signature named it.
        next_labels = arguments.pop("shift_labels", None)
        if next_labels is None and labels is not None:
            next_labels = F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
        decoded = run_padded(
            self, self.moe_layers, input_ids, attention_mask=attention_mask, position_ids=position_ids, **arguments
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
            sigmoid = any(module.sigmoid for module in self.moe_layers[0].modules() if isinstance(module, Router))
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

    def add_model_tags(self, tags: str | Sequence[str]) -> None:
        """Add tags for the model's card on the hub."""
        new_tags = [tags] if isinstance(tags, str) else tags
        self.model_tags = list(dict.fromkeys([*(self.model_tags or ()), *new_tags]))

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since a tied head is the embedding's own parameter, and loading copies into that."""

    def enable_input_require_grads(self) -> None:
        """Do nothing, since our checkpointing gives an adapter its gradients behind a frozen embedding."""

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        every_n_layers: int = 1,
        *,
        offload: bool | None = None,
        recompute_attention: bool | None = None,
    ) -> None:
        """Turn our activation checkpointing on. The options of torch's, in the first argument, do not apply to it.

        Trainers turn it off and on as they go, so `offload` and `recompute_attention` stay as they were unless given.
        """
        if every_n_layers != 1:
            raise ValueError(f"twinpass checkpoints every layer or none, so every_n_layers cannot be {every_n_layers}")
        super().gradient_checkpointing_enable(
            offload=self.model.offload_inputs if offload is None else offload,
            recompute_attention=self.model.recompute_attention if recompute_attention is None else recompute_attention,
        )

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

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, and say what to sample with."""
        raise NotImplementedError(NO_GENERATE)

    prepare_inputs_for_generation = generate  # PEFT takes hold of this as it wraps a model

    def _get_name(self) -> str:
        """Return the name of transformers' class. For a name that it does not list, label smoothing would not shift."""
        return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.config.model_type, "LlamaForCausalLM")

    def _replicate_for_data_parallel(self) -> NoReturn:
        """Refuse `nn.DataParallel`, which `Trainer` chooses if one process sees several GPUs."""
        raise ValueError(
            "nn.DataParallel is not supported; start with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
        )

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
        loaded = self._loaded_generation_entries
        current = self.generation_config.to_diff_dict()
        changes = {name: current.get(name) for name in loaded | current if current.get(name) != loaded.get(name)}
        if has_end_tokens:  # those that were given to this save win
            changes.pop("eos_token_id", None)
        if changes:
            files = [*files, write_generation_changes(folder, loaded, changes)]
        fold_special_tokens_map(folder)
        return [file for file in dict.fromkeys(files) if file.exists()]
