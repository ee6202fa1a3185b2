"""The decoder with its head, behind a transformers-like interface."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..layers import Linear, Packed
from ..ops.backend import wide
from . import checkpoints
from .decoder import Decoder
from .families import Config
from .token_ids import check_token_ids

IGNORED_LABEL = -100
LOGITS_AT_ONCE = 1 << 26  # elements: 441 rows of Qwen's vocabulary


@dataclass
class CausalLMOutput:
    logits: Tensor | None = None
    loss: Tensor | None = None


class CausalLM(nn.Module):
    def __init__(self, config: Config, backend: str, folder: Path | None = None) -> None:
        super().__init__()
        self.config, self.backend, self.folder = config, backend, folder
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

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None
    ) -> CausalLMOutput:
        """`[B, T]` ids to `.logits [B, T, V]`, or with labels to `.loss`, the mean next-token cross-entropy.

        Tokens where the mask is 0 are dropped before the decoder, and their logits are zero. Labels are shifted here,
        and -100 is ignored.
        """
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
            logits = self.lm_head(self.model(tokens, seqs))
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
        checkpoints.save(self.state_dict(keep_vars=True), self.config, self.folder, Path(folder), max_shard_size)

    def _logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Logits are formed a few rows at a time, and again in the backward pass."""

        def piece(rows: Tensor, ids: Tensor) -> Tensor:
            return wide(self.lm_head(rows)).log_softmax(1).gather(1, ids.long()[:, None])[:, 0]

        if len(hidden) <= self.rows_at_once:
            return piece(hidden, targets)
        pieces = zip(hidden.split(self.rows_at_once), targets.split(self.rows_at_once), strict=True)
        return torch.cat([checkpoint(piece, rows, ids, use_reentrant=False) for rows, ids in pieces])

    def _check_range(self, name: str, ids: Tensor) -> None:
        outside = ids[(ids < 0) | (ids >= self.config.vocab_size)]
        if len(outside):
            raise ValueError(f"{name} holds id {int(outside[0])}, outside the vocabulary of {self.config.vocab_size}")
