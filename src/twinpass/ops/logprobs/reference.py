"""The twins of `logprobs` and `head_loss`."""

import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide
from .pieces import in_pieces, rows_at_once


def logprobs(logits: Tensor, ids: Tensor, temperature: Tensor | None = None) -> Tensor:
    """Return `log_softmax(logits[T, V] / temperature[T])` at `ids[T]` or `ids[T, k]`. A temperature of 0 means 1."""
    logits = wide(logits)
    if temperature is not None:
        logits = logits / temperature.where(temperature > 0, 1)[:, None]
    index = ids.long() if ids.ndim == 2 else ids.long()[:, None]
    return logits.log_softmax(1).gather(1, index).view(ids.shape)


def head_loss(hidden: Tensor, weight: Tensor, ids: Tensor, divisor: float) -> Tensor:
    """Return the mean cross-entropy of the logits `hidden[T, C] @ weight[V, C].T / divisor` against `ids[T]`."""

    def piece_logprobs(piece_hidden: Tensor, piece_ids: Tensor) -> Tensor:
        logits = F.linear(piece_hidden, weight)
        if divisor != 1:
            logits = wide(logits) / divisor
        return logprobs(logits, piece_ids)

    return -in_pieces(piece_logprobs, rows_at_once(len(weight)), hidden, ids).mean()
