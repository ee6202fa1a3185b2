"""The decoder with its head, behind a transformers-like interface."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import ops
from ..layers import Linear, Packed
from ..layers.linear import is_plain_linear
from ..layers.lora import LoRAWeights
from ..layers.moe import Router, load_balancing_loss, recording_routings
from ..layers.quantized import is_transposed, quantized_weights, set_weight
from ..ops.activation import soft_cap
from ..ops.logprobs.pieces import in_pieces, rows_at_once
from ..ops.logprobs.reference import mean_loss
from ..ops.quantized import QuantizedWeight, Weight, dequantize
from ..ops.quantized.weight import FORMAT_KEY
from ..ops.runtime.backend import EXACT, wide_dtype
from .batches import FixedBatch, FlatBatch, check_temperatures, flatten
from .checkpoint.files import EMBEDDING, HEAD, write_tensors
from .checkpoint.names import QUANTIZATION_CONFIG
from .checkpoint.saving import MODEL, save_folder
from .checkpoint.slices import WeightSlice
from .checkpoint.source import Source
from .config import check_lengths, write_config
from .decoder import Decoder
from .families import Config, family_of
from .families.common import MHC_SUFFIX
from .pretrained.class_change import ClassChangingModule
from .quantization.writing import QuantizedWriter
from .quantization.writing.shards import write_shards
from .remainder import Remainder
from .tokenizer.token_ids import check_token_ids
from .tokenizer.writer import SaveHistory, TextFiles

logger = logging.getLogger(__name__)


@dataclass
class CausalLMOutput:
    """The result of a forward pass, which has the logits or, with labels, the loss."""

    logits: Tensor | None = None  # [batch, tokens, vocabulary]
    loss: Tensor | None = None
    aux_loss: Tensor | None = None  # the load-balancing loss, before its coefficient
    router_logits: tuple[Tensor, ...] | None = None  # [unmasked tokens, experts] for each MoE layer


class CausalLM(ClassChangingModule):
    """A language model of any family, with transformers' module and parameter names. `load_model` makes one."""

    def __init__(self, config: Config, backend: str, source: Source | None = None, exact: bool = False) -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        self.exact = exact
        self.folder = None if source is None else source.folder  # from which saving copies the tokenizer
        self.name_or_path = None if source is None else source.name
        self.commit = None if source is None else source.commit  # of a model from the hub
        self.adapter_folder: Path | None = None  # set by `lora.load`; its tokenizer and end tokens win over the model's
        self.remainder: Remainder | None = None  # what the checkpoint has beside this model, which saving copies
        self.quantization: str | None = None  # the argument of this name with which the model was loaded
        self.saves = SaveHistory()
        self.logits_scaling = family_of(config).logits_scaling(config)
        self.logits_soft_cap = family_of(config).logits_soft_cap(config)
        self.weight_slices: dict[str, WeightSlice] = {}  # by weight, if this is one rank's part of a model
        self.model = Decoder(config, self.op_backend)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, backend=self.op_backend)

    @property
    def op_backend(self) -> str:
        """The back end that the layers pass to the ops, for which exact mode is one of its own."""
        return EXACT if self.exact and self.backend == "triton" else self.backend

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.model.embed_tokens.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return self.model.embed_tokens.weight.dtype

    @property
    def rows_at_once(self) -> int:
        """How many rows of logits to form at a time."""
        return rows_at_once(self.config.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        """Map the decoder's output `[T, hidden]` to logits `[T, vocabulary]`."""
        logits = self.lm_head(hidden)
        if self.logits_scaling != 1:
            logits = logits / self.logits_scaling
        if self.logits_soft_cap is not None:
            logits = soft_cap(logits, self.logits_soft_cap, backend=self.backend)
        return logits

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        output_router_logits: bool | None = None,
    ) -> CausalLMOutput:
        """Map `[B, T]` ids to `.logits [B, T, V]`, or with labels to `.loss`, the mean next-token cross-entropy.

        Tokens where the mask is 0 are dropped before the decoder, and their logits are zero. Labels are shifted here,
        and -100 is ignored. A new sequence begins wherever `position_ids` is 0. `output_router_logits`, by default the
        config's, adds the load-balancing loss.
        """
        batch = flatten(
            input_ids,
            attention_mask=attention_mask,
            labels=labels,
            position_ids=position_ids,
            vocab_size=self.config.vocab_size,
        )
        if output_router_logits is None:
            output_router_logits = family_of(self.config).output_router_logits(self.config)
        predict = partial(self._predict, batch)
        return self._with_routing(predict) if output_router_logits else predict()

    def forward_fixed(self, batch: FixedBatch) -> CausalLMOutput:
        """Return the losses of `forward` for a batch of fixed shape. The host reads none of its values.

        Any `router_logits` have rows for the padding too.
        """

        def predict() -> CausalLMOutput:
            hidden = self.model(batch.tokens, batch.seqs)
            return CausalLMOutput(loss=self._loss(hidden.index_select(0, batch.predicting_rows), batch.targets))

        if family_of(self.config).output_router_logits(self.config):
            return self._with_routing(predict, batch.is_real)
        return predict()

    def token_logprobs(
        self, sequences: Sequence[Sequence[int]], temperature: float | Sequence[float] = 1.0
    ) -> list[Tensor]:
        """Return, for each list of ids, the differentiable log-probability of every token after the first.

        `temperature` is one number or one for each sequence. A greedy one counts as 1, as in the engine.
        """
        token_lists = [
            check_token_ids(token_ids, self.config.vocab_size, f"sequence {number}")
            for number, token_ids in enumerate(sequences)
        ]
        temperatures = check_temperatures(temperature, len(token_lists))
        if not token_lists:
            return []
        lengths = [len(token_ids) for token_ids in token_lists]
        check_lengths(self.config, lengths)
        num_scored = [length - 1 for length in lengths]
        tokens = torch.from_numpy(np.concatenate(token_lists))
        last_rows = np.cumsum(lengths) - 1
        predicting_rows = torch.from_numpy(np.delete(np.arange(len(tokens)), last_rows))

        hidden = self.model(self._to_device(tokens), Packed(lengths, self.device, self.op_backend))
        row_temperatures = torch.from_numpy(np.repeat(temperatures, num_scored)).to(wide_dtype(self.dtype))
        logprobs = self._logprobs(
            hidden.index_select(0, self._to_device(predicting_rows)),
            self._to_device(tokens[predicting_rows + 1]),
            self._to_device(row_temperatures),
        )
        return list(logprobs.split(num_scored))

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        *,
        offload: bool | None = None,
        recompute_attention: bool = False,
    ) -> None:
        """Keep only each layer's input and attention's output, and compute the rest again in the backward pass.

        With `offload` the inputs wait in pinned host memory. By default they do if they would fill 1/16 of the GPU.
        With `recompute_attention`, attention's output is not kept either. The first argument has options for torch's
        checkpointing, which scripts for transformers pass and which do not apply to ours.
        """
        self.model.recompute = True
        self.model.offload_inputs = offload
        self.model.recompute_attention = recompute_attention

    def gradient_checkpointing_disable(self) -> None:
        """Keep every activation that the backward pass needs, as is the default."""
        self.model.recompute = False

    def requires_grad_(self, requires_grad: bool = True) -> "CausalLM":
        """Freeze all weights, or make all trainable. Quantised ones cannot be, so for those it raises."""
        if requires_grad and quantized_weights(self):
            raise ValueError("quantised weights cannot be trained; call lora.add(model), or model.dequantize() first")
        return super().requires_grad_(requires_grad)

    def dequantize(self) -> "CausalLM":
        """Put a float parameter in the place of each quantised weight, one at a time, and return the model.

        The new parameters need gradients if all the others do, so a base that an adapter has frozen stays frozen.
        """
        requires_grad = all(parameter.requires_grad for parameter in self.parameters())
        for name in list(quantized_weights(self)):
            weight: Any = self.get_submodule(name)
            floats = dequantize(weight, backend=self.backend)
            floats = floats.mT if is_transposed(self, name) else floats
            set_weight(self, name, nn.Parameter(floats.contiguous(), requires_grad))
        self.config = _without_quantization(self.config)
        self.quantization = None
        return self

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        max_shard_size: int | str = "5GB",
        state_dict: dict[str, Tensor] | None = None,
        tokenizer: Any = None,
        eos_token_ids: Iterable[int] | None = None,
        text_only: bool = False,
        as_floats: Callable[[str], Tensor] | None = None,
    ) -> list[Path]:
        """Write a folder that transformers and twinpass load, in place of any model there. Return the files' paths.

        `state_dict` is saved in place of the model's weights. Its head is tied if it is the embedding's own tensor.
        `tokenizer`, with its chat template, and `eos_token_ids`, at which generation stops, take the place of those
        that came with the model or with its merged adapter. What the source has beside the text model, such as a vision
        tower, is copied from its folder, unless `text_only` is set. Quantised weights keep their values exactly, in a
        file format that holds them; a warning names any tool that cannot read it.

        `as_floats` is for saving a float model that would not fit in memory. It is called with the name of each
        quantised weight in turn, and returns the floats to write in its place.
        """
        remainder = None if text_only else self.remainder
        if remainder is not None:
            remainder.check_numbering(self.config)
        destination = Path(folder).expanduser()
        weights = self._with_quantized_weights(state_dict or self._weights_to_save())
        if missing := [name for name in (EMBEDDING, HEAD) if name not in weights]:
            raise ValueError(f"state_dict has no {missing[0]}; give the weights under this model's own names")
        origins = [origin for origin in (self.folder, self.adapter_folder) if origin is not None]
        text_files = TextFiles.choose(self.config, origins, tokenizer=tokenizer, eos_token_ids=eos_token_ids)
        text_files = self.saves.keep_users_tokenizer(text_files, destination)
        is_tied = weights[HEAD] is weights[EMBEDDING]
        config_changes: dict[str, Any] = {"dtype": weights[EMBEDDING].dtype, "tie_word_embeddings": is_tied}
        if getattr(self.config, "hc_streams", None):
            config_changes |= {"model_type": self.config.model_type + MHC_SUFFIX, "architectures": None}
        unused_layers_entry = family_of(self.config).unused_layers_entry
        if remainder is None and unused_layers_entry and hasattr(self.config, unused_layers_entry):
            config_changes[unused_layers_entry] = 0
        if eos_token_ids is not None:  # twinpass also stops at the config's, and some tools read nothing else
            end_ids = text_files.generation_config["eos_token_id"]
            config_changes["eos_token_id"] = end_ids if len(end_ids) > 1 else end_ids[0]
        distinct_weights = {name: weight for name, weight in weights.items() if name != HEAD or not is_tied}
        quantized = None
        if as_floats is None and any(isinstance(weight, QuantizedWeight) for weight in distinct_weights.values()):
            quantized = QuantizedWriter(self.config, distinct_weights, remainder, self.quantization)
            config_changes[QUANTIZATION_CONFIG] = quantized.config

        def write_files(scratch: Path) -> None:
            if quantized is not None:
                quantized.write(scratch, max_shard_size)
            elif as_floats is not None:
                write_shards(scratch, self._float_tensors(distinct_weights, remainder, as_floats), max_shard_size)
            else:
                write_tensors(scratch, dict(self._float_tensors(distinct_weights, remainder)), max_shard_size)
            write_config(_without_quantization(self.config), scratch, **config_changes)
            text_files.write(scratch)
            if remainder is not None:
                remainder.wrap(scratch, has_new_end_tokens=eos_token_ids is not None)

        files = save_folder(destination, MODEL, write_files)
        self.saves.record(destination)
        for tool, reason in ({} if quantized is None else quantized.obstacles).items():
            logger.warning("%s cannot read the model in %s: %s.", tool, folder, reason)
        return files

    def save_pth(self, file: str | os.PathLike[str]) -> None:
        """Write an RWKV model as its authors' code reads it."""
        if quantized_weights(self):
            raise ValueError("a .pth file holds floats alone; call dequantize() first")
        family_of(self.config).write_pth(self.config, self._weights_to_save, Path(file).expanduser())

    def _predict(self, batch: FlatBatch) -> CausalLMOutput:
        """Run the decoder, and return the loss if the batch has labels, or else the logits."""
        check_lengths(self.config, batch.lengths)
        seqs = Packed(batch.lengths, self.device, self.op_backend, batch.is_packed)
        hidden = self.model(self._to_device(batch.tokens), seqs)
        if batch.predicting_rows is None or batch.targets is None:
            return CausalLMOutput(logits=self._padded_logits(hidden, batch.is_kept))
        hidden = hidden.index_select(0, self._to_device(batch.predicting_rows))
        return CausalLMOutput(loss=self._loss(hidden, self._to_device(batch.targets)))

    def _loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy of the predictions from `hidden [N, hidden]`. A target of -100 is ignored."""
        if is_plain_linear(self.lm_head):
            return ops.head_loss(
                hidden,
                self.lm_head.weight,
                targets,
                self.logits_scaling,
                softcap=self.logits_soft_cap,
                backend=self.backend,
            )
        return mean_loss(partial(self._logprobs, hidden), targets)  # the head has hooks or an adapter, so it is called

    def _with_routing(self, predict: Callable[[], CausalLMOutput], is_real: Tensor | None = None) -> CausalLMOutput:
        """Predict while recording every router's output, and add the load-balancing loss of the real tokens."""
        routers = [module for module in self.modules() if isinstance(module, Router)]
        with recording_routings(routers) as routings:
            output = predict()
        if not routings:
            raise ValueError("output_router_logits needs a model with experts")
        output.aux_loss = load_balancing_loss(routings, is_real, sigmoid=routers[0].sigmoid is not None)
        output.router_logits = tuple(routing.logits for routing in routings)
        if output.loss is not None:
            output.loss = output.loss + self.config.router_aux_loss_coef * output.aux_loss
        return output

    def _padded_logits(self, hidden: Tensor, is_kept: Tensor) -> Tensor:
        """Map the kept tokens' `hidden [N, hidden]` to logits `[B, T, V]`, which are zero where `is_kept` is not."""
        logits = self.logits(hidden)
        if len(logits) < is_kept.numel():
            zeros = logits.new_zeros(*is_kept.shape, logits.shape[1])
            logits = zeros.index_put((self._to_device(is_kept),), logits)
        return logits.view(*is_kept.shape, -1)

    def _logprobs(self, hidden: Tensor, *per_row: Tensor) -> Tensor:
        """Return log-probabilities `[N]` from `hidden [N, hidden]`, forming only some rows of logits at a time.

        `per_row` are the targets `[N]` and, optionally, the temperatures `[N]`.
        """

        def score(hidden_rows: Tensor, *per_row_piece: Tensor) -> Tensor:
            return ops.logprobs(self.logits(hidden_rows), *per_row_piece, backend=self.backend)

        return in_pieces(score, rows_at_once(self.config.vocab_size, self.backend == "triton"), hidden, *per_row)

    def _weights_to_save(self) -> dict[str, Tensor]:
        """Return the parameters themselves, so that a tied head is seen to be the embedding."""
        if any(isinstance(module, LoRAWeights) for module in self.modules()):
            raise ValueError("the model has an adapter; save that with lora.save, or call lora.merge first")
        return self.state_dict(keep_vars=True)

    def _float_tensors(
        self, weights: dict[str, Weight], remainder: Remainder | None, as_floats: Callable[[str], Tensor] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of a float checkpoint by their stored names. `as_floats` makes its own in their turn."""
        if remainder is not None:
            yield from remainder.unused_tensors(weights[EMBEDDING].dtype).items()
        floats = {name: weight.detach() for name, weight in weights.items() if isinstance(weight, Tensor)}
        made = () if as_floats is None else ({name: as_floats(name)} for name in weights if name not in floats)
        for tensors in chain([floats], made):
            for name, tensor in family_of(self.config).saved_tensors(tensors).items():
                yield (name if remainder is None else remainder.stored_name(name)), tensor

    def _with_quantized_weights(self, state_dict: dict[str, Tensor]) -> dict[str, Weight]:
        """Return a state dict in which the tensors of each quantised weight have become that weight again."""
        weights: dict[str, Weight] = dict(state_dict)
        for name, weight in quantized_weights(self).items():
            keys = {buffer: f"{name}.{buffer}" for buffer, _ in weight.named_buffers()}
            if all(key in weights for key in keys.values()):
                if (record := weights.pop(f"{name}.{FORMAT_KEY}", None)) is not None:
                    assert isinstance(record, Tensor)
                    weight.check_format(record, name)
                weights[name] = weight.replace(**{buffer: weights.pop(key) for buffer, key in keys.items()})
            elif name not in weights:
                raise ValueError(f"state_dict has neither {name} nor all of {', '.join(keys.values())}")
        return weights

    def _to_device(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the model's device. An upload is not awaited, but a download must be."""
        return tensor.to(self.device, non_blocking=tensor.is_cpu)


def _without_quantization(config: Config) -> Config:
    """Return a config that says nothing of quantised weights. One that does is copied, since others may share it."""
    if QUANTIZATION_CONFIG not in vars(config):
        return config
    config = copy.copy(config)
    delattr(config, QUANTIZATION_CONFIG)
    return config
