"""The decoder with its head, behind a transformers-like interface."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import ops
from ..layers import Linear, Packed
from ..layers.lora import LowRank
from ..layers.moe import Router, Routing, load_balancing_loss
from . import checkpoints
from .decoder import Decoder
from .families import Config, is_rwkv, setting
from .rwkv_files import write_pth
from .rwkv_layouts import as_fla
from .source import Source
from .token_ids import check_token_ids

IGNORED_LABEL = -100
LOGITS_AT_ONCE = 1 << 26  # elements: 441 rows of Qwen's vocabulary


@dataclass
class CausalLMOutput:
    logits: Tensor | None = None
    loss: Tensor | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None  # `[unmasked tokens, experts]` for each MoE layer


class CausalLM(nn.Module):
    def __init__(self, config: Config, backend: str, source: Source | None = None) -> None:
        super().__init__()
        self.config, self.backend, self.folder = config, backend, None if source is None else source.folder
        self.name_or_path = None if source is None else source.hub_id or str(source.folder)
        self.logits_scaling = setting(config, "logits_scaling", 1)
        self.model = Decoder(config, backend)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, backend=backend)

    @property
    def device(self) -> torch.device:
        return self.model.embed_tokens.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.embed_tokens.weight.dtype

    @property
    def rows_at_once(self) -> int:
        """How many rows of logits to form at a time."""
        return max(1, LOGITS_AT_ONCE // self.config.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        return logits if self.logits_scaling == 1 else logits / self.logits_scaling

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, *,
        output_router_logits: bool | None = None,
    ) -> CausalLMOutput:  # fmt: skip
        """`[B, T]` ids to `.logits [B, T, V]`, or with labels to `.loss`, the mean next-token cross-entropy.

        Tokens where the mask is 0 are dropped before the decoder, and their logits are zero. Labels are shifted here,
        and -100 is ignored. `output_router_logits`, by default the config's, adds the load-balancing loss.
        """
        if not (
            setting(self.config, "output_router_logits", False)
            if output_router_logits is None
            else output_router_logits
        ):
            return self._predict(input_ids, attention_mask, labels)
        routings: list[Routing] = []
        with ExitStack() as hooks:
            for router in (module for module in self.modules() if isinstance(module, Router)):
                hooks.enter_context(router.register_forward_hook(lambda _, __, y: routings.append(Routing(*y))))
            output = self._predict(input_ids, attention_mask, labels)
        if not routings:
            raise ValueError("output_router_logits needs a model with experts")
        output.aux_loss, output.router_logits = load_balancing_loss(routings), tuple(own.logits for own in routings)
        if output.loss is not None:
            output.loss = output.loss + self.config.router_aux_loss_coef * output.aux_loss
        return output

    def _predict(self, input_ids: Tensor, attention_mask: Tensor | None, labels: Tensor | None) -> CausalLMOutput:
        if input_ids.ndim != 2 or input_ids.is_floating_point():
            raise ValueError(
                f"input_ids must be integers [batch, tokens], not {input_ids.dtype} {list(input_ids.shape)}"
            )
        for name, tensor in (("attention_mask", attention_mask), ("labels", labels)):
            if tensor is not None and tensor.shape != input_ids.shape:
                raise ValueError(f"{name} must have shape {list(input_ids.shape)}, not {list(tensor.shape)}")
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).to(self.device) != 0
        tokens = input_ids.to(self.device)[real]
        self._check_range("input_ids", tokens)
        seqs = Packed([length for length in real.sum(1).tolist() if length], self.device, self.backend)
        if labels is None:
            logits = self.logits(self.model(tokens, seqs))
            if len(tokens) < real.numel():
                logits = logits.new_zeros(*real.shape, logits.shape[1]).index_put((real,), logits)
            return CausalLMOutput(logits=logits.view(*real.shape, -1))
        targets = labels.to(self.device)[real]
        rows = ((targets != IGNORED_LABEL) & (seqs.positions > 0)).nonzero()[:, 0]
        if len(rows) == 0:
            raise ValueError("labels leave no token to predict: each is -100, masked or first in its row")
        self._check_range("labels", targets[rows])
        return CausalLMOutput(loss=-self._logprobs(self.model(tokens, seqs)[rows - 1], targets[rows]).mean())

    def token_logprobs(self, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each list of ids, the log-probability of every token after the first. Differentiable."""
        lists = [check_token_ids(ids, self.config.vocab_size, f"sequence {i}") for i, ids in enumerate(sequences)]
        if not lists:
            return []
        tokens = torch.tensor([token for ids in lists for token in ids], device=self.device)
        seqs = Packed([len(ids) for ids in lists], self.device, self.backend)
        rows = (seqs.positions > 0).nonzero()[:, 0]
        logprobs = self._logprobs(self.model(tokens, seqs)[rows - 1], tokens[rows])
        return list(logprobs.split([len(ids) - 1 for ids in lists]))

    def save_pretrained(self, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
        """Write a folder that transformers and twinpass load, with the tokenizer that came with the model."""
        state, layout = self._own_weights(), as_fla if is_rwkv(self.config) else dict
        checkpoints.save(state, self.config, self.folder, Path(folder), max_shard_size, layout)

    def save_pth(self, file: str | os.PathLike[str]) -> None:
        """Write an RWKV model as its authors' code reads it."""
        if not is_rwkv(self.config):
            raise ValueError(f"save_pth is for RWKV models, not {self.config.model_type}; use save_pretrained")
        write_pth(self._own_weights(), self.config, Path(file).expanduser())

    def _own_weights(self) -> dict[str, Tensor]:
        if any(isinstance(module, LowRank) for module in self.modules()):
            raise ValueError("the model has an adapter; save that with lora.save, or call lora.merge first")
        return self.state_dict(keep_vars=True)

    def _logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Logits are formed a few rows at a time, and again in the backward pass."""

        def piece(rows: Tensor, ids: Tensor) -> Tensor:
            return ops.logprobs(self.logits(rows), ids, backend=self.backend)

        most = self.rows_at_once * (4 if self.backend == "triton" else 1)  # the kernel makes no wider copies
        if len(hidden) <= most:
            return piece(hidden, targets)
        most = most // 256 * 256 or most  # whole tiles of the matmul
        pieces = zip(hidden.split(most), targets.split(most), strict=True)
        return torch.cat([checkpoint(piece, rows, ids, use_reentrant=False) for rows, ids in pieces])

    def _check_range(self, name: str, ids: Tensor) -> None:
        outside = ids[(ids < 0) | (ids >= self.config.vocab_size)]
        if len(outside):
            raise ValueError(f"{name} holds id {int(outside[0])}, outside the vocabulary of {self.config.vocab_size}")
