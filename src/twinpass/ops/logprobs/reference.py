import torch
from torch import Tensor

from ..runtime.backend import wide
from .pieces import in_pieces, rows_at_once


def logprobs(logits: Tensor, ids: Tensor, temperature: Tensor | None = None) -> Tensor:
    logits = wide(logits) if temperature is None else wide(logits) / temperature.where(temperature > 0, 1)[:, None]
    return logits.log_softmax(1).gather(1, ids.long() if ids.ndim == 2 else ids.long()[:, None]).view(ids.shape)


def head_loss(hidden: Tensor, weight: Tensor, ids: Tensor, divisor: float) -> Tensor:
    def score(rows: Tensor, own: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(rows, weight)
        return logprobs(logits if divisor == 1 else wide(logits) / divisor, own)

    return -in_pieces(score, rows_at_once(len(weight)), hidden, ids).mean()
