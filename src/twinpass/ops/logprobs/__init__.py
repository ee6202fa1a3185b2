"""Log-probabilities of given tokens, and the cross-entropy of the LM head.

The logits are the largest activation of a language model. `logprobs` makes no fp32 copy of them, and `head_loss`
never holds all of them at once.
"""

import torch
from torch import Tensor

from ..activation import check_soft_cap
from ..runtime.backend import autocast_dtype, contiguous_or_none, expect, needs_grad, use_triton
from . import reference


def logprobs(logits: Tensor, ids: Tensor, temperature: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """Return `log_softmax(logits[T, V] / temperature[T])` at `ids`, in the shape of `ids` and in at least fp32.

    The ids lie in `[0, V)`. With `ids[T]` the result is differentiable in the logits, and with `ids[T, k]` it is not.
    A temperature of 0 counts as 1.
    """
    _check_logprobs_arguments(logits, ids, temperature)
    if not use_triton(backend, logits):
        return reference.logprobs(logits, ids, temperature)
    from .functions import LogprobsFunction

    return LogprobsFunction.apply(logits.contiguous(), ids.contiguous(), contiguous_or_none(temperature))


def logprobs_and_entropy(
    logits: Tensor, ids: Tensor, temperature: Tensor | None = None, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return the result of `logprobs`, with the same bits, and the entropy `[T]` of each row's softmax in nats.

    The entropy has no gradient. The kernel finds it in its one pass over the logits.
    """
    _check_logprobs_arguments(logits, ids, temperature)
    if not use_triton(backend, logits):
        return reference.logprobs_and_entropy(logits, ids, temperature)
    from .functions import LogprobsAndEntropyFunction

    return LogprobsAndEntropyFunction.apply(logits.contiguous(), ids.contiguous(), contiguous_or_none(temperature))


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    divisor: float = 1.0,
    *,
    softcap: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return the mean cross-entropy of the logits `hidden[T, C] @ weight[V, C].T / divisor` against `ids[T]`.

    With a `softcap`, those logits go through `softcap * tanh(logits / softcap)` first.

    As in torch, a row whose id is -100 is left out of the mean. The loss is differentiable. Logits exist for only a few
    rows at a time. The kernels compute the gradients while those logits are at hand, so that no matmul is repeated.
    """
    if hidden.ndim != 2 or not len(hidden) or not len(weight) or not divisor > 0:
        raise ValueError("head_loss takes hidden [tokens, channels] with a token, a vocabulary and a positive divisor")
    if softcap is not None:
        check_soft_cap(softcap)
    dtype = autocast_dtype(hidden)
    if dtype is not None:
        hidden = hidden.to(dtype)
        weight = weight.to(dtype)
    tokens, width = hidden.shape
    expect("weight", weight, (len(weight), width), hidden, hidden.dtype)
    _check_ids(ids, (tokens,), beside=hidden)
    if not use_triton(backend, hidden):
        return reference.head_loss(hidden, weight, ids, divisor, softcap)
    from .functions import HeadLossFunction

    return HeadLossFunction.apply(hidden, weight, ids.contiguous(), divisor, softcap, torch.is_grad_enabled())


def _check_logprobs_arguments(logits: Tensor, ids: Tensor, temperature: Tensor | None) -> None:
    if logits.ndim != 2 or not logits.is_floating_point() or logits.shape[1] < 1:
        raise ValueError(f"logits must be floats [tokens, vocabulary], not {logits.dtype} {list(logits.shape)}")
    tokens = len(logits)
    ids_shape = (tokens,) if ids.ndim < 2 else (tokens, ids.shape[1])
    _check_ids(ids, ids_shape, beside=logits)
    expect("temperature", temperature, (tokens,), logits, None)
    if needs_grad(temperature) or (ids.ndim == 2 and needs_grad(logits)):
        raise ValueError("logprobs has no gradient for the temperature, or with several ids in a row")


def _check_ids(ids: Tensor, shape: tuple[int, ...], beside: Tensor) -> None:
    """Raise unless the ids are integers of this shape, on the device of `beside`."""
    if ids.is_floating_point():
        raise ValueError(f"ids must be integers, not {ids.dtype}")
    expect("ids", ids, shape, beside, None)
