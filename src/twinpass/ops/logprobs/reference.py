"""The twins of `logprobs`, `logprobs_and_entropy` and `head_loss`."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ..activation import reference as activation
from ..runtime.backend import wide
from .pieces import in_pieces, rows_at_once

IGNORED_LABEL = -100  # a target that has no loss, as in torch and transformers


def logprobs(logits: Tensor, ids: Tensor, temperature: Tensor | None = None) -> Tensor:
    """Return `log_softmax(logits[T, V] / temperature[T])` at `ids[T]` or `ids[T, k]`. A temperature of 0 means 1."""
    return _at_ids(_log_softmax(logits, temperature), ids)


def logprobs_and_entropy(logits: Tensor, ids: Tensor, temperature: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the result of `logprobs`, and the entropy `[T]` of each row's softmax, which has no gradient."""
    all_logprobs = _log_softmax(logits, temperature)
    finite_logprobs = all_logprobs.detach().clamp(min=-1e4)  # or an impossible token would add `0 * -inf`
    entropy = -finite_logprobs.exp().mul_(finite_logprobs).sum(1)
    return _at_ids(all_logprobs, ids), entropy


def _log_softmax(logits: Tensor, temperature: Tensor | None) -> Tensor:
    logits = wide(logits)
    if temperature is not None:
        logits = logits / temperature.where(temperature > 0, 1)[:, None]
    return logits.log_softmax(1)


def _at_ids(all_logprobs: Tensor, ids: Tensor) -> Tensor:
    index = ids.long() if ids.ndim == 2 else ids.long()[:, None]
    return all_logprobs.gather(1, index).view(ids.shape)


def head_loss(hidden: Tensor, weight: Tensor, ids: Tensor, divisor: float, softcap: float | None = None) -> Tensor:
    """Return the mean cross-entropy of the logits `hidden[T, C] @ weight[V, C].T / divisor` against `ids[T]`."""

    def piece_logprobs(piece_hidden: Tensor, piece_ids: Tensor) -> Tensor:
        logits = F.linear(piece_hidden, weight)
        if divisor != 1:
            logits = wide(logits) / divisor
        if softcap is not None:
            logits = activation.soft_cap(wide(logits), softcap)
        return logprobs(logits, piece_ids)

    return mean_loss(partial(in_pieces, piece_logprobs, rows_at_once(len(weight)), hidden), ids)


def mean_loss(score: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """Return the mean of `-score(ids)` over the `ids[T]` that are not ignored. `score` gets only valid ids."""
    is_counted = ids != IGNORED_LABEL
    scores = score(ids.where(is_counted, 0))
    return -scores.where(is_counted, 0).sum() / is_counted.sum()
