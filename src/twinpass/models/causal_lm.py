"""The decoder with its head, behind a transformers-like interface."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .. import ops
from ..layers import Linear, Packed
from ..layers.linear import is_plain_linear
from ..layers.lora import LoRAWeights
from ..layers.moe import Router, Routing, load_balancing_loss
from ..ops.logprobs.pieces import in_pieces, rows_at_once
from ..ops.runtime.backend import EXACT, wide_dtype
from .batches import Flat, flatten, temperatures
from .checkpoint import files as checkpoints
from .checkpoint.slices import WeightSlice
from .checkpoint.source import Source
from .decoder import Decoder
from .families import Config, is_rwkv, setting
from .rwkv_files import write_pth
from .rwkv_layouts import as_fla
from .tokenizer.token_ids import check_token_ids


@dataclass
class CausalLMOutput:
    logits: Tensor | None = None
    loss: Tensor | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None  # `[unmasked tokens, experts]` for each MoE layer


class CausalLM(nn.Module):
    def __init__(self, config: Config, backend: str, source: Source | None = None, exact: bool = False) -> None:
        super().__init__()
        self.config, self.backend, self.folder = config, backend, None if source is None else source.folder
        self.name_or_path = None if source is None else source.hub_id or str(source.folder)
        self.logits_scaling = setting(config, "logits_scaling", 1)
        self.exact = exact
        self.weight_slices: dict[str, WeightSlice] = {}  # of the weights, in one rank's part of a model
        self.model = Decoder(config, self.op_backend)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, backend=self.op_backend)

    @property
    def op_backend(self) -> str:
        return EXACT if self.exact and self.backend == "triton" else self.backend

    @property
    def device(self) -> torch.device:
        return self.model.embed_tokens.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.embed_tokens.weight.dtype

    @property
    def rows_at_once(self) -> int:
        """How many rows of logits to form at a time."""
        return rows_at_once(self.config.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        return logits if self.logits_scaling == 1 else logits / self.logits_scaling

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, *,
        position_ids: Tensor | None = None, output_router_logits: bool | None = None,
    ) -> CausalLMOutput:  # fmt: skip
        """`[B, T]` ids to `.logits [B, T, V]`, or with labels to `.loss`, the mean next-token cross-entropy.

        Tokens where the mask is 0 are dropped before the decoder, and their logits are zero. Labels are shifted here,
        and -100 is ignored. A new sequence begins wherever `position_ids` is 0. `output_router_logits`, by default the
        config's, adds the load-balancing loss.
        """
        batch = flatten(input_ids, attention_mask, labels, position_ids, self.config.vocab_size)
        if output_router_logits is None:
            output_router_logits = setting(self.config, "output_router_logits", False)
        if not output_router_logits:
            return self._predict(batch)
        routings: list[Routing] = []
        with ExitStack() as hooks:
            for router in (module for module in self.modules() if isinstance(module, Router)):
                hooks.enter_context(router.register_forward_hook(lambda _, __, y: routings.append(Routing(*y))))
            output = self._predict(batch)
        if not routings:
            raise ValueError("output_router_logits needs a model with experts")
        output.aux_loss, output.router_logits = load_balancing_loss(routings), tuple(own.logits for own in routings)
        if output.loss is not None:
            output.loss = output.loss + self.config.router_aux_loss_coef * output.aux_loss
        return output

    def _predict(self, batch: Flat) -> CausalLMOutput:
        seqs = Packed(batch.lengths, self.device, self.op_backend, batch.packed)
        hidden = self.model(self._moved(batch.tokens), seqs)
        if batch.rows is None or batch.targets is None:
            logits, real = self.logits(hidden), batch.real
            if len(logits) < real.numel():
                logits = logits.new_zeros(*real.shape, logits.shape[1]).index_put((self._moved(real),), logits)
            return CausalLMOutput(logits=logits.view(*real.shape, -1))
        hidden, targets = hidden.index_select(0, self._moved(batch.rows)), self._moved(batch.targets)
        if not is_plain_linear(self.lm_head):
            return CausalLMOutput(loss=-self._logprobs(hidden, targets).mean())
        weight = self.lm_head.weight
        return CausalLMOutput(loss=ops.head_loss(hidden, weight, targets, self.logits_scaling, backend=self.backend))

    def token_logprobs(
        self, sequences: Sequence[Sequence[int]], temperature: float | Sequence[float] = 1.0
    ) -> list[Tensor]:
        """For each list of ids, the log-probability of every token after the first. Differentiable.

        `temperature` is one number or one for each sequence. A greedy one counts as 1, as in the engine.
        """
        lists = [check_token_ids(ids, self.config.vocab_size, f"sequence {i}") for i, ids in enumerate(sequences)]
        heats, counts = temperatures(temperature, len(lists)), [len(ids) - 1 for ids in lists]
        if not lists:
            return []
        tokens = torch.from_numpy(np.concatenate(lists))
        rows = torch.from_numpy(np.delete(np.arange(len(tokens)), np.cumsum(counts) + np.arange(len(lists))))
        hidden = self.model(self._moved(tokens), Packed([len(ids) for ids in lists], self.device, self.op_backend))
        heat = torch.from_numpy(np.repeat(heats, counts)).to(wide_dtype(self.dtype))
        scored = hidden.index_select(0, self._moved(rows)), self._moved(tokens[rows + 1]), self._moved(heat)
        return list(self._logprobs(*scored).split(counts))

    def gradient_checkpointing_enable(self) -> None:
        """Keep only each layer's input, and compute the layer again in the backward pass."""
        self.model.recompute = True

    def gradient_checkpointing_disable(self) -> None:
        self.model.recompute = False

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        max_shard_size: int | str = "5GB",
        state_dict: dict[str, Tensor] | None = None,
    ) -> None:
        """Write a folder that transformers and twinpass load, with the tokenizer that came with the model."""
        state, layout = state_dict or self._own_weights(), as_fla if is_rwkv(self.config) else dict
        checkpoints.save(state, self.config, self.folder, Path(folder), max_shard_size, layout)

    def save_pth(self, file: str | os.PathLike[str]) -> None:
        """Write an RWKV model as its authors' code reads it."""
        if not is_rwkv(self.config):
            raise ValueError(f"save_pth is for RWKV models, not {self.config.model_type}; use save_pretrained")
        write_pth(self._own_weights(), self.config, Path(file).expanduser())

    def _own_weights(self) -> dict[str, Tensor]:
        if any(isinstance(module, LoRAWeights) for module in self.modules()):
            raise ValueError("the model has an adapter; save that with lora.save, or call lora.merge first")
        return self.state_dict(keep_vars=True)

    def _logprobs(self, hidden: Tensor, *further: Tensor) -> Tensor:
        def score(rows: Tensor, *own: Tensor) -> Tensor:
            return ops.logprobs(self.logits(rows), *own, backend=self.backend)

        return in_pieces(score, rows_at_once(self.config.vocab_size, self.backend == "triton"), hidden, *further)

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=tensor.is_cpu)
