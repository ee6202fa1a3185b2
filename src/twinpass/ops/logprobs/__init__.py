"""The log-probability of given tokens, with no fp32 copy of the logits, and the loss that never holds them all."""

import torch
from torch import Tensor

from ..runtime.backend import autocast_dtype, contiguous_or_none, expect, needs_grad, use_triton
from . import reference


def logprobs(logits: Tensor, ids: Tensor, temperature: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """`log_softmax(logits[T, V] / temperature[T])` at `ids`, which lie in `[0, V)`, in at least fp32.

    Differentiable in the logits for `ids[T]`, and not for `ids[T, k]`. A temperature of 0 counts as 1.
    """
    if logits.ndim != 2 or not logits.is_floating_point() or logits.shape[1] < 1:
        raise ValueError(f"logits must be floats [tokens, vocabulary], not {logits.dtype} {list(logits.shape)}")
    _check_ids(ids, (len(logits), *ids.shape[1:2]), logits)
    expect("temperature", temperature, logits.shape[:1], logits, None)
    if needs_grad(temperature) or (ids.ndim == 2 and needs_grad(logits)):
        raise ValueError("logprobs has no gradient for the temperature, or with several ids in a row")
    if not use_triton(backend, logits):
        return reference.logprobs(logits, ids, temperature)
    from .functions import Logprobs

    return Logprobs.apply(logits.contiguous(), ids.contiguous(), contiguous_or_none(temperature))


def head_loss(hidden: Tensor, weight: Tensor, ids: Tensor, divisor: float = 1.0, *, backend: str = "auto") -> Tensor:
    """The mean cross-entropy of `hidden[T, C] @ weight[V, C].T / divisor` against `ids[T]`. Differentiable.

    Logits exist for a few rows at a time. The kernels form the gradients meanwhile, so no product is repeated.
    """
    if hidden.ndim != 2 or not len(hidden) or not len(weight) or not divisor > 0:
        raise ValueError("head_loss takes hidden [tokens, channels] with a token, a vocabulary and a positive divisor")
    if (dtype := autocast_dtype(hidden)) is not None:
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    expect("weight", weight, (len(weight), hidden.shape[1]), hidden, hidden.dtype)
    _check_ids(ids, hidden.shape[:1], hidden)
    if not use_triton(backend, hidden):
        return reference.head_loss(hidden, weight, ids, divisor)
    from .functions import HeadLoss

    return HeadLoss.apply(hidden, weight, ids.contiguous(), divisor, torch.is_grad_enabled())


def _check_ids(ids: Tensor, shape: tuple[int, ...], beside: Tensor) -> None:
    if ids.is_floating_point():
        raise ValueError(f"ids must be integers, not {ids.dtype}")
    expect("ids", ids, shape, beside, None)
